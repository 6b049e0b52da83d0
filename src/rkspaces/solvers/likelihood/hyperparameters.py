"""The free parameters of a kernel and its noise, and their encoding as one coordinate vector."""

from collections.abc import Collection, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._resources import require_memory
from ...data.cells import CellKind
from ...data.conversion import convert_per_output, convert_with_kinds
from ...data.problem import Problem
from ...kernels.base import Atom, Kernel, Sum, Term, bind_names
from ...kernels.labeled import LabeledArray, split_labels
from ...kernels.parameters import build_prefixes
from ...kernels.terms import collect_parameters
from ...records import Array
from .input_maps import (
    COLUMN_NORM_RANGE,
    FRACTION_RANGE,
    InputMatrixTransform,
    LogitTransform,
    propose_map_starts,
)
from .priors import Prior, build_length_scale_prior, build_noise_prior
from .scales import compute_input_spreads, compute_median_weights, compute_target_scales
from .transforms import LinearTransform, LogTransform, SemidefiniteTransform, Transform

MATRIX = "matrix"
NOISE = "noise"
NOISE_TERM = -1
"""The term index of the noise variances, which belong to no term of the kernel."""

NOISE_FLOOR = 1e-11
"""The minimum ratio of the noise variance to the kernel's variance. Below it the likelihood is rounding error."""

NOISE_RANGE = (1e-8, 1e8)
VARIANCE_RANGE = (1e-22, 1e22)
POSITIVE_RANGE = (1e-8, 1e5)
"""The default bounds, relative to the data's scale, of the noise level, the amplitudes and the other parameters."""

POSITIVE_BOUND_KINDS = {CellKind.NUMBER, CellKind.DURATION}
"""A duration bounds a length scale or a period in seconds. It would be misread as the bound of a frequency."""

STEPS_PER_REAL_PARAMETER = 10
"""A real parameter such as a frequency is measured in this many steps of its initial magnitude."""

DIAGONAL_SAMPLE_SIZE = 500
"""The number of points over which the variance of an atom is averaged."""

BYTES_PER_HESSIAN_ENTRY = 64
"""A Newton step holds about eight matrices of the size of the Hessian."""


class Hyperparameter(NamedTuple):
    """A parameter of the atom of a `term`, that term's `MATRIX` or amplitude, or the `NOISE` variances.

    `transform` maps the entries `coordinates` of the coordinate vector to its value.
    """

    term: int
    name: str
    transform: Transform | InputMatrixTransform
    coordinates: slice

    @property
    def is_noise(self) -> bool:
        return self.term == NOISE_TERM

    @property
    def is_variance(self) -> bool:
        return self.is_noise or self.name == MATRIX


class Model(NamedTuple):
    """A `kernel`, and the (T,) or (1,) `noise_variances` of an observation of weight 1."""

    kernel: Kernel
    noise_variances: Array


def matches_parameter(pattern: Any, name: str) -> bool:
    """Return whether a key of `fixed` or `bounds` refers to the parameter `name`.

    A parameter's own name refers to it in every term and factor, and a term's name to all of its parameters.
    """
    if not isinstance(pattern, str):
        return False
    return name == pattern or name.endswith("__" + pattern) or name.startswith(pattern + "__")


def compute_mean_diagonal(atom: Atom, X: Array, sample_size: int) -> Array:
    """Return the diagonal of atom(x, x), averaged over at most `sample_size` evenly spaced rows of `X`."""
    sample = X[:: len(X) // sample_size + 1]
    return np.einsum("itt->t", atom.compute_diagonal_blocks(sample)).real / len(sample)


def _find_conjugate_terms(kernel: Kernel) -> dict[int, int]:
    """Map the index of each summand that is the conjugate of an earlier summand to the index of the earlier one."""
    conjugates: dict[int, int] = {}
    unpaired: dict[int, Atom | None] = {}
    for index, (atom, _) in enumerate(kernel.summands):
        partner = next((earlier for earlier, conjugate in unpaired.items() if conjugate == atom), None)
        if partner is not None:
            conjugates[index] = partner
            del unpaired[partner]
        elif not atom.real:
            unpaired[index] = atom.conjugate()
    return conjugates


class Hyperparameters:
    """The parameters that are not `fixed`, within their `bounds`. A real kernel for real data stays real.

    `noise_count` is the number of noise variances to estimate: 0, 1 or T. `low` and `high` bound the coordinates.
    With a `stride` above 1, `kernel` is lifted to derivatives, and T counts their columns too.
    """

    def __init__(
        self,
        kernel: Kernel,
        problem: Problem,
        noise_count: int,
        fixed: Collection[str],
        bounds: Mapping[str, Any],
        *,
        has_priors: bool = False,
        stride: int = 1,
    ) -> None:
        self.stride = stride
        self.kernel = kernel
        self.problem = problem
        self.noise_count = noise_count
        self.fixed = fixed
        self.bounds = bounds
        self.is_complex = problem.Y.dtype.kind == "c" or not kernel.is_real
        self.conjugates = {} if self.is_complex else _find_conjugate_terms(kernel)
        self._check_patterns()

        variances = compute_target_scales(problem, stride) ** 2
        default_variance = variances[variances > 0].min() if variances.any() else 1.0
        self.target_variances = np.where(variances > 0, variances, default_variance)
        atoms = [atom for atom, _ in kernel.summands]
        self.atom_variances = [compute_mean_diagonal(atom, problem.X, DIAGONAL_SAMPLE_SIZE) for atom in atoms]
        if stride > 1:
            self.atom_variances = list(map(self._match_derivative_variances, self.atom_variances))
        self.input_spreads = [compute_input_spreads(atom, problem.X) for atom in atoms]
        self.map_starts = [self._propose_map_starts(term) for term in range(len(atoms))]
        weights = compute_median_weights(problem)
        self._median_weights = weights
        self.noise_floor = 0.0 if NOISE in bounds else NOISE_FLOOR
        # The noise variances at which the targets would be noise alone.
        self.noise_scales = (weights * self.target_variances).reshape(max(noise_count, 1), -1).mean(axis=1)

        self.entries = list[Hyperparameter]()
        self.low = np.empty(0)
        self.high = np.empty(0)
        for term in range(len(atoms)):
            if term not in self.conjugates:
                self._add_atom_parameters(term)
                self._add_matrix(term)
        if noise_count:
            self._add_noise()
        self.prior = Prior(np.zeros(len(self.low)), np.zeros(len(self.low)))
        if has_priors:
            self._add_priors()
        hessian_bytes = BYTES_PER_HESSIAN_ENTRY * len(self.low) ** 2
        require_memory(hessian_bytes, f"learning {len(self.low):,} parameters", "list the matrices in fixed=")

    def _match_derivative_variances(self, atom_variances: Array) -> Array:
        """Give the derivatives the targets' variance ratios, since those of the initial length scales are arbitrary."""
        target_variances = self.target_variances.reshape(-1, self.stride).mean(axis=0)
        return np.outer(atom_variances[:: self.stride], target_variances / target_variances[0]).ravel()

    def _add_priors(self) -> None:
        for term, name, _, coordinates in self.entries:
            if term == NOISE_TERM:
                prior = build_noise_prior(self.noise_scales)
            elif name in self.input_spreads[term]:
                prior = build_length_scale_prior(self.input_spreads[term][name])
            else:
                continue
            self.prior.means[coordinates] = prior.means
            self.prior.precisions[coordinates] = prior.precisions

    def _check_patterns(self) -> None:
        """Raise ValueError if a key of `fixed` or `bounds` refers to no parameter, or misuses `NOISE`."""
        names = [*collect_parameters(self.kernel.summands), NOISE]
        for option, patterns in ("fixed", self.fixed), ("bounds", self.bounds):
            for pattern in patterns:
                if not any(matches_parameter(pattern, name) for name in names):
                    raise ValueError(f"{option} contains {pattern!r}, but the parameters are {names}")
        if self.noise_count and NOISE in self.fixed:
            raise ValueError("fixed must not contain 'noise'; pass noise=<standard deviation> to fix it")
        if not self.noise_count and NOISE in self.bounds:
            raise ValueError("bounds must not contain 'noise' when noise= is given")

    def _list_public_names(self, term: int, name: str) -> list[str]:
        """Return a parameter's name in `kernel.parameters`, followed by that of its conjugate if it has one."""
        if term == NOISE_TERM:
            return [name]
        if name == MATRIX and not self.kernel.summands[term].matrix.ndim:
            name = "amplitude"
        term_prefixes = build_prefixes("term", len(self.kernel.summands))
        conjugate_terms = [conjugate for conjugate, original in self.conjugates.items() if original == term]
        return [term_prefixes[index] + name for index in [term, *conjugate_terms]]

    def _find_patterns(self, patterns: Collection[str], term: int, name: str) -> list[str]:
        """Return those of `patterns` that refer to a parameter or to its conjugate."""
        names = self._list_public_names(term, name)
        return [pattern for pattern in patterns if any(matches_parameter(pattern, public) for public in names)]

    def _find_input_order(self, term: int, name: str, labels: tuple[Hashable, ...]) -> Array:
        """Return the index in `labels` of each entry of a per-input parameter, whose kernel may read some inputs only.

        The kernel matches the names itself, in a copy whose parameter holds the positions of the `labels`, from 1.
        """
        public_name = self._list_public_names(term, name)[0]
        positions = LabeledArray.from_labels(np.arange(1.0, len(labels) + 1), labels)
        kernel = self.kernel.with_parameters(**{public_name: positions})
        kernel = bind_names(kernel, self.problem.columns, None, self.problem.X.shape[1])
        return np.asarray(kernel.parameters[public_name], np.intp) - 1

    def _convert_bounds(
        self, pattern: str, term: int, name: str, shape: tuple[int, ...], min_value: float
    ) -> tuple[Array, Array]:
        """Convert `bounds[pattern]` to two arrays of the given `shape`. None becomes `min_value` or infinity."""
        label = f"bounds[{pattern!r}]"
        pair = self.bounds[pattern]
        message = f"{label} is {pair!r}, but must be (low, high), each None, a real number or of shape {shape}"
        try:
            low, high = pair
        except TypeError, ValueError:
            raise ValueError(message) from None

        def convert_bound(side: Any, default: float) -> Array:
            if side is None:
                return np.full(shape, default)
            if name in (NOISE, MATRIX):
                values = convert_per_output(side, label, self.problem.output_names)
                if name == NOISE and values.ndim == 1 and self.noise_count > 1:
                    values = values.repeat(self.stride)
            else:
                cells, input_labels = split_labels(side)
                values, kinds = convert_with_kinds(cells, label, allow_mixed=True)
                if input_labels is not None and values.ndim == 1 and values.shape == shape:
                    values = values[self._find_input_order(term, name, input_labels)]
                allowed_kinds = POSITIVE_BOUND_KINDS if min_value == 0 else {CellKind.NUMBER}
                if any(column_kinds - allowed_kinds for column_kinds in kinds):
                    raise ValueError(f"{label} is {pair!r}, but only a length may be a duration, and nothing a date")
            if values.dtype.kind == "c":
                raise ValueError(message)
            try:
                return np.broadcast_to(values, shape)
            except ValueError:
                raise ValueError(message) from None

        low = convert_bound(low, min_value)
        high = convert_bound(high, np.inf)
        if not ((low <= high) & (low < np.inf)).all():
            raise ValueError(f"{label} is {pair!r}, but must satisfy low <= high with a finite low")
        if min_value == 0 and ((low < 0) | (high == 0)).any():
            raise ValueError(f"{label} is {pair!r}, but must satisfy 0 <= low <= high and 0 < high")
        return low, high

    def _resolve_positive_bounds(
        self, term: int, name: str, shape: tuple[int, ...], default_low: Any, default_high: Any
    ) -> tuple[Any, Any]:
        """Return the bounds of the longest matching key of `bounds`, with the defaults on its open sides."""
        patterns = self._find_patterns(self.bounds, term, name)
        if not patterns:
            return default_low, default_high
        low, high = self._convert_bounds(max(patterns, key=len), term, name, shape, 0)
        low = np.where(low > 0, low, np.minimum(default_low, high))
        high = np.where(high < np.inf, high, np.maximum(default_high, low))
        return low, high

    def _resolve_real_bounds(self, term: int, name: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
        """Return the bounds of the longest matching key of `bounds`, negated if it refers to the conjugate term."""
        patterns = self._find_patterns(self.bounds, term, name)
        if not patterns:
            return -np.inf, np.inf
        pattern = max(patterns, key=len)
        low, high = self._convert_bounds(pattern, term, name, shape, -np.inf)
        if matches_parameter(pattern, self._list_public_names(term, name)[0]):
            return low, high
        return -high, -low

    def _add_entry(self, term: int, name: str, transform: Transform | InputMatrixTransform) -> None:
        low, high = transform.compute_bounds()
        start = len(self.low)
        self.entries.append(Hyperparameter(term, name, transform, slice(start, start + len(low))))
        self.low = np.concatenate([self.low, low])
        self.high = np.concatenate([self.high, high])

    def _propose_map_starts(self, term: int) -> list[Atom]:
        """Return the variants of a term's atom whose free input maps suit the data; none if it has no such map."""
        atom = self.kernel.summands[term].atom
        fixed_names = {name for name in atom.learnable if self._find_patterns(self.fixed, term, name)}
        return propose_map_starts(atom, self.problem.X, fixed_names)

    def _list_reference_values(self, term: int, name: str) -> list[Array]:
        """Return the typical magnitudes of a positive parameter: for the initial atom, and for its `map_starts`."""
        values = [self.input_spreads[term].get(name, self.kernel.summands[term].atom.parameters[name])]
        for atom in self.map_starts[term]:
            values.append(compute_input_spreads(atom, self.problem.X).get(name, atom.parameters[name]))
        return values

    def _add_input_matrix(self, term: int, name: str, is_triangular: bool) -> None:
        """Add the matrix of a linear input map. Its `bounds` apply to the Euclidean norm of each column."""
        atoms = [self.kernel.summands[term].atom, *self.map_starts[term]]
        matrices = np.array([atom.parameters[name] for atom in atoms])
        norms = np.linalg.norm(matrices, axis=1)
        low = COLUMN_NORM_RANGE[0] * norms.min(axis=0)
        high = COLUMN_NORM_RANGE[1] * norms.max(axis=0)
        low, high = self._resolve_positive_bounds(term, name, low.shape, low, high)
        self._add_entry(term, name, InputMatrixTransform.from_matrix(matrices[0], is_triangular, low, high))

    def _add_fraction(self, term: int, name: str, shape: tuple[int, ...]) -> None:
        low, high = self._resolve_positive_bounds(term, name, shape, *FRACTION_RANGE)
        if np.any(low > 1):
            raise ValueError(f"bounds has the lower bound {np.max(low):g} for {name}, which cannot exceed 1")
        self._add_entry(term, name, LogitTransform(shape, *np.clip([low, high], *FRACTION_RANGE)))

    def _add_atom_parameters(self, term: int) -> None:
        atom = self.kernel.summands[term].atom
        for name, kind in atom.learnable.items():
            if self._find_patterns(self.fixed, term, name):
                continue
            value = np.asarray(atom.parameters[name], float)
            if kind in ("metric", "invertible"):
                self._add_input_matrix(term, name, is_triangular=kind == "metric")
                continue
            if kind == "fraction":
                self._add_fraction(term, name, value.shape)
                continue
            if kind == "positive":
                scales = np.array(self._list_reference_values(term, name))
                low = np.minimum(POSITIVE_RANGE[0] * scales.min(axis=0), value)
                high = np.maximum(POSITIVE_RANGE[1] * scales.max(axis=0), value)
                low, high = self._resolve_positive_bounds(term, name, value.shape, low, high)
                self._add_entry(term, name, LogTransform(value.shape, low, high))
                continue
            must_stay_real = atom.real and not self.is_complex
            if must_stay_real and not atom.with_parameters(**{name: (value + 1)[()]}).real:
                continue
            input_range = np.ptp(self.problem.X, axis=0).max() or 1
            unit = np.where(value, abs(value), 1 / input_range) / STEPS_PER_REAL_PARAMETER
            low, high = self._resolve_real_bounds(term, name, value.shape)
            self._add_entry(term, name, LinearTransform(value.shape, low, high, unit))

    def _add_matrix(self, term: int) -> None:
        if self._find_patterns(self.fixed, term, MATRIX):
            return
        atom, matrix = self.kernel.summands[term]
        scales = self.compute_matching_diagonal(term)
        shape = matrix.shape[:1]
        low = VARIANCE_RANGE[0] * (scales if shape else scales.min())
        high = VARIANCE_RANGE[1] * (scales if shape else scales.max())
        diagonal = LogTransform(shape, *self._resolve_positive_bounds(term, MATRIX, shape, low, high))
        is_complex = self.is_complex or not atom.real
        self._add_entry(term, MATRIX, SemidefiniteTransform(diagonal, is_complex) if shape else diagonal)

    def _add_noise(self) -> None:
        shape = (self.noise_count,)
        std = np.sqrt(self.noise_scales)
        low, high = self._resolve_positive_bounds(NOISE_TERM, NOISE, shape, std * NOISE_RANGE[0], std * NOISE_RANGE[1])
        self._add_entry(NOISE_TERM, NOISE, LogTransform(shape, low**2, high**2))

    @cached_property
    def variance_mask(self) -> Array:
        """The mask of the coordinates that are logarithms of variances."""
        mask = np.zeros(len(self.low), bool)
        for entry in self.entries:
            if isinstance(entry.transform, SemidefiniteTransform):
                mask[entry.coordinates][: entry.transform.diagonal.shape[0]] = True
            else:
                mask[entry.coordinates] = entry.is_variance
        return mask

    def compute_matching_diagonal(self, term: int) -> Array:
        """Return the diagonal of a matrix with which `term` alone has the variance of the targets."""
        atom_variances = self.atom_variances[term]
        return self.target_variances.reshape(-1, len(atom_variances)).mean(axis=1) / (atom_variances.mean() or 1)

    def clip_coordinates(self, x: Array) -> Array:
        """Project `x` onto the bounds."""
        return np.minimum(np.maximum(x, self.low), self.high)

    def encode_model(self, model: Model) -> Array:
        """Return the coordinates of a `model` of the same form, projected onto the bounds."""
        x = np.empty(len(self.low))
        for entry in self.entries:
            if entry.is_noise:
                value = model.noise_variances
            elif entry.name == MATRIX:
                value = model.kernel.summands[entry.term].matrix
            else:
                value = model.kernel.summands[entry.term].atom.parameters[entry.name]
            x[entry.coordinates] = entry.transform.encode_value(value)
        return self.clip_coordinates(x)

    def decode_model(self, x: Array) -> Model:
        """Return the model at the coordinates `x`. Its noise variances include the floor."""
        terms = list(self.kernel.summands)
        noise_variances = np.ones(1)
        for term, name, transform, coordinates in self.entries:
            value = transform.decode_value(x[coordinates])
            if term == NOISE_TERM:
                noise_variances = value
            elif name == MATRIX:
                terms[term] = Term(terms[term].atom, np.asarray(value))
            else:
                terms[term] = Term(terms[term].atom.with_parameters(**{name: value[()]}), terms[term].matrix)
        for conjugate, original in self.conjugates.items():
            atom, matrix = terms[original]
            terms[conjugate] = Term(atom.conjugate() or terms[conjugate].atom, matrix.conj())
        if self.noise_count:
            floors = [self.compute_noise_floors(term, matrix[None])[0] for term, (_, matrix) in enumerate(terms)]
            noise_variances = noise_variances + sum(floors)
        return Model(Sum(tuple(terms)), noise_variances)

    @cached_property
    def _floor_maps(self) -> list[Array]:
        """For each term, the linear map from its matrix's diagonal to the weighted variances of the noise groups."""
        floor_maps = []
        for (_, matrix), atom_variances in zip(self.kernel.summands, self.atom_variances):
            copy_count = len(self.target_variances) // len(atom_variances)
            order = copy_count if matrix.ndim else 1
            output_map = np.kron(np.eye(order), np.tile(atom_variances, copy_count // order)) * self._median_weights
            floor_maps.append(output_map.reshape(order, self.noise_count, -1).mean(axis=2))
        return floor_maps

    def compute_noise_floors(self, term: int, matrices: Array) -> Array:
        """Return the (p, noise_count) variances that each of p matrices or amplitudes of `term` adds to the noise."""
        floor_map = self._floor_maps[term]
        if matrices.ndim == 1:
            return matrices.real[:, None] * (self.noise_floor * floor_map.sum(axis=0))
        return self.noise_floor * (matrices.diagonal(axis1=1, axis2=2).real @ floor_map)
