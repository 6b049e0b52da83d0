"""Operations on the pairs (atom, matrix) of a kernel: the normal form, its checks and its parameter names."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..linalg.arrays import EPS
from ..records import Array
from .matrices import ONE, are_close, convert_matrix, expand_matrix, is_hermitian, is_semidefinite
from .parameters import build_prefixes, format_setting
from .protocol import AtomProtocol, Terms

PROPORTIONALITY_RTOL = 4 * EPS
"""The rounding error of one division and one multiplication, by which two proportional matrices may differ."""


def merge_terms[A: AtomProtocol](summands: Sequence[tuple[A, Array]]) -> list[tuple[A, Array]]:
    """Return the normal form: add the matrices of equal atoms and drop the terms that are zero."""
    if len(summands) == 1:
        return list(summands) if summands[0][1].any() else []
    merged: dict[Hashable, tuple[A, Array]] = {}
    for atom, matrix in summands:
        key = atom.key
        if key in merged:
            first_atom, total = merged[key]
            merged[key] = first_atom, _add_matrices(total, matrix)
        else:
            merged[key] = atom, matrix
    return [(atom, matrix) for atom, matrix in merged.values() if matrix.any()]


def _add_matrices(first: Array, second: Array) -> Array:
    """Add two term matrices, either of which may be a 0-d multiple of the identity."""
    smaller, larger = sorted((first, second), key=np.ndim)
    if larger.ndim:
        smaller = expand_matrix(smaller, len(larger))
    return convert_matrix(larger + smaller)


def is_self_conjugate(terms: Terms) -> bool:
    """Test whether the conjugate of each term is one of the `terms`, so that their sum is real."""
    matrices = {atom.key: matrix for atom, matrix in terms}
    for atom, matrix in terms:
        conjugate = atom.conjugate()
        if conjugate is None or conjugate.key not in matrices:
            return False
        if not are_close(matrices[conjugate.key], matrix.conj()):
            return False
    return True


def factor_common_matrix(terms: Terms) -> tuple[list[Array], Array] | None:
    """Return (amplitudes, A) such that each term's matrix is its 0-d amplitude times A, or None if there is no A."""
    full_matrices = [matrix for _, matrix in terms if matrix.ndim]
    if not full_matrices:
        return [matrix for _, matrix in terms], ONE
    common = full_matrices[0]
    if len({atom.scalar for atom, _ in terms}) > 1 or any(matrix.shape != common.shape for matrix in full_matrices):
        return None
    pivot = np.argmax(abs(common))
    amplitudes = []
    for _, matrix in terms:
        expanded = expand_matrix(matrix, len(common))
        ratio = 1.0 if expanded is common else expanded.flat[pivot] / common.flat[pivot]
        if not (abs(expanded - ratio * common) <= PROPORTIONALITY_RTOL * abs(expanded)).all():
            return None
        amplitudes.append(convert_matrix(ratio))
    return amplitudes, common


def _has_fixed_size(atom: AtomProtocol, matrix: Array) -> bool:
    """Test whether a term serves exactly one number of outputs."""
    return bool(matrix.ndim) or not atom.is_repeatable


def compute_block_size(terms: Terms, dimension: int) -> int:
    """Return the order of the matrix K(x, z), and raise a ValueError if the `terms` disagree on it."""
    sizes = [atom.width(dimension) * (len(matrix) if matrix.ndim else 1) for atom, matrix in terms]
    block_size = max(sizes, default=1)
    for term, size in zip(terms, sizes):
        if size != block_size and (_has_fixed_size(*term) or block_size % size):
            raise ValueError(
                f"the kernel's terms must serve the same number of outputs, but serve {size} and {block_size}"
            )
    return block_size


def check_output_count(terms: Terms, output_count: int, dimension: int) -> None:
    """Raise a ValueError unless the sum of the `terms` serves `output_count` outputs."""
    block_size = compute_block_size(terms, dimension)
    if output_count == block_size:
        return
    if output_count % block_size or any(_has_fixed_size(*term) for term in terms):
        raise ValueError(
            f"the kernel's values are {block_size} x {block_size} matrices, "
            f"but {output_count} outputs need {output_count} x {output_count}"
        )


def check_semidefinite(terms: Terms, dimension: int) -> None:
    """Raise a ValueError if an atom is known to be indefinite, or a matrix is not positive semi-definite."""
    for atom, matrix in terms:
        if atom.definite(dimension) is False:
            raise ValueError(f"{atom!r} is not positive semi-definite, as an RKHS requires; an RKBS accepts any kernel")
        if not is_hermitian(matrix):
            raise ValueError(
                f"the matrix of {atom!r} is {format_setting(matrix)}, but in an RKHS it must be symmetric (Hermitian) "
                "and positive semi-definite"
            )
        if not is_semidefinite(matrix):
            min_eigenvalue = np.linalg.eigvalsh(np.atleast_2d(matrix))[0]
            raise ValueError(
                f"the matrix of {atom!r} has the eigenvalue {min_eigenvalue:.3g}, "
                "but in an RKHS it must be positive semi-definite, with none below 0"
            )


def get_matrix_name(matrix: Array) -> str:
    """Return the parameter name of a term's `matrix`."""
    return "matrix" if matrix.ndim else "amplitude"


def collect_parameters(terms: Terms) -> dict[str, Any]:
    """Return the parameters of each atom and its matrix, with the prefix of their term."""
    parameters: dict[str, Any] = {}
    for prefix, (atom, matrix) in zip(build_prefixes("term", len(terms)), terms):
        term_parameters = atom.parameters | {get_matrix_name(matrix): matrix if matrix.ndim else matrix[()]}
        parameters |= {prefix + name: value for name, value in term_parameters.items()}
    return parameters
