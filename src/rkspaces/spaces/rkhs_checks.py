"""Checks that a kernel defines a Hilbert space for some data, and that the fields of a loaded fit are consistent."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checks import check_count, check_number
from ..data.conversion import check_entries, check_finite
from ..data.problem import Problem
from ..kernels.base import Kernel
from ..records import Array, Report
from ..solvers.ridge.problem import lift_kernel
from ..solvers.ridge.restricted_posterior import RestrictedPosterior
from .refinement_record import Selection

SAMPLE_GRAM_ORDER = 200
"""The order of the Gram matrix on which a kernel of unknown definiteness is tested."""
SYMMETRY_RTOL = 1e-10
EIGENVALUE_RTOL = 1e-9
"""Asymmetry and negative eigenvalues below these fractions of the Gram matrix's size count as rounding error."""

OPTIONAL_FIELD_TYPES: dict[str, type] = {
    "report": Report,
    "posterior": RestrictedPosterior,
    "selection": Selection,
    "known_log_likelihood": float,
}


def check_kernel_for_problem(kernel: Kernel, problem: Problem, stride: int = 1) -> Kernel:
    """Return `kernel` bound to the inputs of `problem`, if it is positive semi-definite and has its output count."""
    kernel = kernel.bind_inputs(problem.X)
    kernel.check_outputs(problem.Y.shape[1] // stride, problem.X.shape[1])
    check_definite(kernel, problem.X)
    return kernel


def check_definite(kernel: Kernel, X: Array) -> None:
    """Refuse a kernel that is known to be indefinite, or that is indefinite on a sample of the points `X`."""
    dimension = X.shape[1]
    kernel.check_definite(dimension)
    if not len(X) or all(atom.definite(dimension) for atom, _ in kernel.terms):
        return
    step = len(X) * kernel.get_block_size(dimension) // SAMPLE_GRAM_ORDER + 1
    gram = kernel.compute_gram(X[::step])
    if abs(gram - gram.conj().T).max() > SYMMETRY_RTOL * abs(gram).max():
        raise ValueError(f"{kernel!r} is not symmetric (Hermitian) at these points, as an RKHS requires; use an RKBS")
    eigenvalues = np.linalg.eigvalsh(gram)
    if eigenvalues[0] < -EIGENVALUE_RTOL * eigenvalues[-1]:
        raise ValueError(
            f"a Gram matrix of {kernel!r} has the eigenvalue {eigenvalues[0]:.3g}, but in an RKHS the kernel must be "
            "positive semi-definite"
        )


def check_fit_fields(fields: Mapping[str, Any], stride: int) -> None:
    """Refuse the `fields` of an `RKHSFunction` if no fit could have produced them. Those of `Function` are valid."""
    for name, field_type in OPTIONAL_FIELD_TYPES.items():
        if not isinstance(fields[name], field_type | None):
            raise ValueError(f"{name} is {fields[name]!r}, but must be a {field_type.__name__}")
    if not isinstance(fields["fits_intercept"], bool):
        raise ValueError(f"fits_intercept is {fields['fits_intercept']!r}, but must be True or False")
    center_count, output_count = fields["coef"].shape
    dimension = fields["centers"].shape[1]
    if fields["gradient_coef"] is not None:
        gradient_coef = check_array_field(
            fields, "gradient_coef", ["f8", "c16"], [(center_count, output_count, dimension)]
        )
        check_finite(gradient_coef, "gradient_coef")
        lift_kernel(fields["kernel"], stride)  # refuses a kernel without derivatives
    if fields["unit_noise"] is not None:
        unit_noise = check_array_field(fields, "unit_noise", ["f8"], [(output_count,)])
        check_entries(unit_noise < 0, unit_noise, "unit_noise", "a standard deviation must not be negative")
    if fields["posterior"] is not None:
        fields["posterior"].check_fields(dimension, output_count * stride)
    if fields["neighbors"] is not None:
        check_count(fields["neighbors"], "neighbors")
    if fields["reg"] is not None:
        check_number(fields["reg"], "reg", ends="[)")
        if fields["report"] is not None and not fields["report"].restricted:
            _check_data_fields(fields, stride)


def check_array_field(fields: Mapping[str, Any], name: str, dtypes: list[str], shapes: list[tuple[int, ...]]) -> Array:
    """Return the field `name` if it is an array with one of the `dtypes` and one of the `shapes`."""
    value = fields[name]
    allowed_dtypes = [np.dtype(dtype) for dtype in dtypes]
    is_array = isinstance(value, np.ndarray)
    if is_array and value.dtype in allowed_dtypes and value.shape in shapes:
        return value
    actual = f"{value.dtype} {value.shape}" if is_array else repr(value)
    expected = f"{' or '.join(map(str, allowed_dtypes))} of shape {' or '.join(map(str, shapes))}"
    raise ValueError(f"{name} is {actual}, but must be {expected}")


def _check_data_fields(fields: Mapping[str, Any], stride: int) -> None:
    """Check the fields from which the training data of an exact fit is recovered."""
    center_count, output_count = shape = fields["coef"].shape
    row_count = check_count(fields["given_rows"], "given_rows", max(center_count, 1))
    support = check_array_field(fields, "support", ["i8", "i4"], [(center_count,)])
    invalid_mask = (np.diff(support, prepend=-1) <= 0) | (support >= row_count)
    check_entries(invalid_mask, support, "support", f"it must increase from 0 to below given_rows, {row_count}")
    observed_mask = np.ones(shape, bool)
    if fields["weights"] is not None:
        weights = check_array_field(
            fields, "weights", ["f8"], [(center_count, 1), (center_count, output_count * stride)]
        )
        check_finite(weights, "weights")
        invalid_mask = (weights < 0) | ~weights.any(axis=1, keepdims=True)
        check_entries(invalid_mask, weights, "weights", "each row needs a positive weight, and none may be negative")
        observed_mask &= weights[:, ::stride] > 0
    if fields["known_noise"] is not None:
        noise = np.broadcast_to(
            check_array_field({"noise": fields["known_noise"]}, "noise", ["f8"], [(output_count,), shape]), shape
        )
        valid_mask = (noise > 0) & (noise < np.inf)
        check_entries(observed_mask & ~valid_mask, noise, "noise", "a standard deviation must be positive")
