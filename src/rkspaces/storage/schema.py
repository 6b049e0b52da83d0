"""The class and field names of the file format, and the migrations from earlier versions.

A class is stored by name, so it can move between modules. A new class needs an entry in `STORED_FIELDS`. A new field
needs a default, which older files then get. Renaming either, or changing its meaning, needs a new `VERSION`, a
migration, and a new directory of files in tests/saved.
"""

from collections.abc import Callable
from types import UnionType
from typing import Any

import numpy as np

from .._checks import check_count, check_number
from ..records import Report, Storable, Validation

FORMAT = "rkspaces"
VERSION = 2

type FieldTypes = dict[str, type | UnionType]

_Real = float | int
_OptionalArray = np.ndarray | None


def _list_fields(*names: str) -> FieldTypes:
    """Return fields of any type, for a class that validates them itself."""
    return dict.fromkeys(names, object)


_FUNCTION_FIELDS: FieldTypes = {
    "kernel": Storable,
    "centers": np.ndarray,
    "coef": np.ndarray,
    "intercept": np.ndarray,
    "support": _OptionalArray,
    "reg": _Real | None,
    "report": Report | None,
    "flat": bool,
    "columns": tuple | None,
    "output_names": tuple | None,
    "date_columns": tuple,
}

STORED_FIELDS: dict[str, FieldTypes] = {
    # Functions
    "DualFunction": _FUNCTION_FIELDS | {"p": _Real},
    "SparseFunction": _FUNCTION_FIELDS
    | {"p": _Real, "loss": Storable | None, "penalty": Storable | None, "fits_intercept": bool},
    "RKHSFunction": _FUNCTION_FIELDS
    | {
        "gradient_coef": _OptionalArray,
        "weights": _OptionalArray,
        "fits_intercept": bool,
        "given_rows": int,
        "noise": _OptionalArray,
        "log_likelihood": _Real | None,
        "selection": Storable | None,
        "posterior": Storable | None,
        "shares_amplitude": bool,
    },
    # Records
    "Report": {
        "objective": _Real,
        "gap": _Real | None,
        "converged": bool,
        "iterations": int,
        "solver": str,
        "restricted": bool,
        "validation": Validation | None,
    },
    "Validation": {"method": str, "regs": np.ndarray, "errors": np.ndarray},
    "Selection": {"steps": tuple, "regs": np.ndarray, "errors": np.ndarray, "best": int, "method": str},
    "RestrictedPosterior": _list_fields("matrix", "centers", "picks", "root", "constants", "patterns", "scales")
    | {"kernel": Storable, "normals": object, "shift": _Real, "amplitude": _Real | _OptionalArray},
    # Losses and penalties
    "Huber": _list_fields("delta"),
    "NormLoss": _list_fields("q"),
    "Power": _list_fields("exponent"),
    # Kernels
    "Anisotropic": _list_fields("base", "matrix"),
    "BrownianBridge": _list_fields("t"),
    "Categorical": _list_fields("correlation", "labels"),
    "Constant": _list_fields(),
    "Cosine": _list_fields("frequency"),
    "CurlFree": _list_fields("base"),
    "Cusp": _list_fields("center", "exponent", "scale"),
    "DivergenceFree": _list_fields("base"),
    "Exponential": _list_fields("length_scale"),
    "Fourier": _list_fields("frequencies", "matrices"),
    "Gaussian": _list_fields("length_scale"),
    "Matern": _list_fields("nu", "length_scale"),
    "Monomial": _list_fields("exponent"),
    "Monomials": _list_fields("exponents", "matrices"),
    "Periodic": _list_fields("period", "length_scale"),
    "PoissonRadial": _list_fields("dim", "length_scale"),
    "Polynomial": _list_fields("degree", "offset", "max_power"),
    "Product": {"factors": tuple},
    "SelectedInputs": _list_fields("base", "inputs", "indices"),
    "Sinc": _list_fields("band"),
    "Spherical": _list_fields("base"),
    "Step": _list_fields(),
    "Sum": {"parts": tuple},
    "Transformed": _list_fields("base", "maps"),
    "Trend": _list_fields("degree", "center", "scale"),
    "Warped": _list_fields("base", "scale"),
    "Wave": _list_fields("frequency"),
    "Wendland": _list_fields("length_scale", "smoothness"),
    "WithGradient": _list_fields("base"),
}
"""Every class that a file may name, with the fields that it must have and their types."""

STORED_FIELDS["NeighborFunction"] = STORED_FIELDS["RKHSFunction"] | {"neighbors": int, "targets": np.ndarray}


def _check_curve(fields: dict[str, Any]) -> None:
    regs = fields["regs"]
    errors = fields["errors"]
    if regs.ndim != 1 or not regs.size or errors.shape != regs.shape:
        raise ValueError(f"regs and errors have the shapes {regs.shape} and {errors.shape}, but both must be (k,)")


def _check_norm_exponent(fields: dict[str, Any]) -> None:
    check_number(fields["p"], "p", 1, ends="[]")


def _check_monomial_exponent(fields: dict[str, Any]) -> None:
    for power in fields["exponent"]:
        check_count(power, "exponent", 0)


FIELD_CHECKS: dict[str, Callable[[dict[str, Any]], None]] = {
    "DualFunction": _check_norm_exponent,
    "Monomial": _check_monomial_exponent,
    "Selection": _check_curve,
    "SparseFunction": _check_norm_exponent,
    "Validation": _check_curve,
}
"""Checks of fields that their class does not validate, because only the library constructs it."""


def _migrate_format_1(model: dict[str, Any]) -> dict[str, Any]:
    """Add the label fields, and keep the error bars that the function had: one amplitude for all its outputs."""
    fields = model["fields"] | {"output_names": None, "date_columns": []}
    if model["class"] == "RKHSFunction":
        fields["shares_amplitude"] = True
    return model | {"fields": fields}


MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: _migrate_format_1}
"""For each earlier version, the function that converts its JSON tree of the model to the next version."""


def migrate_model(model: dict[str, Any], version: int) -> dict[str, Any]:
    """Convert the JSON tree of a model from `version` to the current version."""
    for source_version in range(version, VERSION):
        model = MIGRATIONS[source_version](model)
    return model
