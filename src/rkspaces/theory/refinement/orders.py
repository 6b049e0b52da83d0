"""The order on matrices and on discrete measures (section 4), and refinement by augmentation (section 3)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...data.conversion import convert_finite, convert_points, copy_readonly
from ...kernels.base import Kernel, Sum, Term, check_is_kernel
from ...kernels.custom import Features, check_callable
from ...kernels.domains import Domain, check_is_domain
from ...kernels.matrices import ROUNDING_RTOL, convert_matrices, convert_matrix
from ...kernels.parameters import format_setting
from ...kernels.waves import Fourier
from ...records import Array, Verdict
from .decide import require_refinement
from .matrix_pairs import MatrixPair, ScaledEigensystem, is_pair_ordered
from .ranks import INCONCLUSIVE_REASON, MARGIN, bound_rank, compute_conjunction
from .regions import Region

type Node = tuple[float, ...]


def _convert_semidefinite_matrix(values: Any, name: str) -> Array:
    """Return the Hermitian part of `values`, which must be positive semi-definite up to rounding errors."""
    matrix = np.atleast_2d(convert_matrix(values, name))
    scale = np.sqrt(abs(matrix.diagonal()))
    hermitian_part = (matrix + matrix.conj().T) / 2
    if (abs(matrix - hermitian_part) > MARGIN * ROUNDING_RTOL * np.outer(scale, scale)).any():
        raise ValueError(
            f"{name} is {format_setting(matrix)}, but must be symmetric (Hermitian) and positive semi-definite"
        )
    # The scaled eigensystem ignores rows with a zero diagonal entry, which must be zero.
    if ScaledEigensystem(hermitian_part).is_semidefinite is False or hermitian_part[scale == 0].any():
        min_eigenvalue = np.linalg.eigvalsh(hermitian_part)[0]
        raise ValueError(f"{name} has the eigenvalue {min_eigenvalue:.3g}, but must be positive semi-definite")
    return hermitian_part


def matrix_order(A: ArrayLike, B: ArrayLike) -> Verdict:
    """Decide whether ``k * B`` refines ``k * A`` for every scalar kernel k.

    That holds exactly if ``B - A`` is positive semi-definite and ``rank B = rank A + rank(B - A)`` (Proposition 4.4).

    Parameters
    ----------
    A : float or array-like of shape (n_outputs, n_outputs)
        The positive semi-definite matrix of the smaller space.
    B : float or array-like of shape (n_outputs, n_outputs)
        The positive semi-definite matrix of the larger space.

    Returns
    -------
    Verdict
        `holds` is True or False, or None if an eigenvalue is too close to the rounding error to determine a rank.

    Raises
    ------
    ValueError
        If `A` or `B` is not Hermitian and positive semi-definite, or their shapes differ.

    See Also
    --------
    is_refinement : Decide the same order for two kernels.

    Notes
    -----
    The cost is O(n_outputs^3). The matrices are equilibrated, so the units of the outputs have no effect.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.matrix_order([[1, 0], [0, 0]], [[2, 1], [1, 1]]).holds
    True
    >>> rk.matrix_order([[1, 0], [0, 0]], [[2, 0], [0, 1]]).holds
    False
    """
    old = _convert_semidefinite_matrix(A, "A")
    new = _convert_semidefinite_matrix(B, "B")
    if old.shape != new.shape:
        raise ValueError(f"A has shape {old.shape} and B has shape {new.shape}, but they must agree")
    pair = MatrixPair.from_matrices(old, new)
    holds = is_pair_ordered(pair)
    if holds is None:
        return Verdict(None, INCONCLUSIVE_REASON)
    if pair.difference_eigensystem.is_semidefinite is False:
        return Verdict(False, f"B - A has the eigenvalue {np.linalg.eigvalsh(pair.difference)[0]:.3g}")
    eigensystems = (pair.old_eigensystem, pair.difference_eigensystem, pair.new_eigensystem)
    ranks = ", ".join(str(bound_rank([eigensystem.range]).low) for eigensystem in eigensystems)
    conclusion = "which are additive" if holds else "so the ranges of A and B - A intersect"
    return Verdict(holds, f"B - A is positive semi-definite, and A, B - A and B have the ranks {ranks}, {conclusion}")


def _unpack_node(node: Node) -> Any:
    """Return `node` as a user's function receives it: a float if it has one coordinate, and otherwise an array."""
    return node[0] if len(node) == 1 else np.array(node)


@dataclass(frozen=True)
class _NodeFeatures:
    """The function phi(., node). Unlike a closure, it compares equal to another with the same `phi` and `node`."""

    phi: Callable[[Array, Any], Any]
    node: Node

    def __call__(self, X: Array) -> Any:
        return self.phi(X, _unpack_node(self.node))


@dataclass(frozen=True, eq=False, init=False)
class DiscreteMeasure:
    """Represent a measure with a positive semi-definite matrix at each of finitely many nodes.

    Parameters
    ----------
    nodes : array-like of shape (n_nodes,) or (n_nodes, n_coordinates)
        The support of the measure. Equal nodes are merged, and their matrices are added.
    matrices : array-like of shape (n_nodes,) or (n_nodes, n_outputs, n_outputs)
        The nonnegative number or positive semi-definite matrix at each node.

    Attributes
    ----------
    nodes : ndarray of shape (n_distinct_nodes, n_coordinates)
        The distinct nodes, in order of first appearance.
    matrices : ndarray of shape (n_distinct_nodes,) or (n_distinct_nodes, n_outputs, n_outputs)
        The total mass at each distinct node.

    Raises
    ------
    ValueError
        If the shapes of `nodes` and `matrices` do not agree, or a matrix is not positive semi-definite.

    See Also
    --------
    measure_order : Compare two measures.

    Notes
    -----
    Validating the matrices costs O(n_nodes n_outputs^3).

    Examples
    --------
    >>> import rkspaces as rk
    >>> mu = rk.DiscreteMeasure([1.0, 3.0, 1.0], [1.0, 2.0, 0.5])
    >>> mu.matrices.tolist()
    [1.5, 2.0]
    """

    nodes: Array
    matrices: Array

    def __init__(self, nodes: ArrayLike, matrices: ArrayLike) -> None:
        points = convert_points(nodes, "nodes")
        masses: dict[Node, Array] = {}
        for index, (point, matrix) in enumerate(zip(points.tolist(), convert_matrices(matrices, len(points)))):
            node = tuple(point)
            mass = _convert_semidefinite_matrix(matrix, f"matrices[{index}]").reshape(matrix.shape)
            masses[node] = masses.get(node, 0) + mass
        object.__setattr__(self, "nodes", copy_readonly(np.array(list(masses))))
        object.__setattr__(self, "matrices", copy_readonly(np.array(list(masses.values()))))

    @property
    def masses(self) -> dict[Node, Array]:
        """The matrix at each node, keyed by the tuple of its coordinates."""
        return dict(zip(map(tuple, self.nodes.tolist()), self.matrices))

    def kernel(self, family: Callable[[Any], Kernel] | None = None) -> Kernel:
        """Integrate a family of scalar kernels against the measure.

        The result is the sum over the nodes t of ``family(t)`` times the matrix at t, as in equation (4.6).

        Parameters
        ----------
        family : callable, optional
            Maps a node (a float, or an array of shape (n_coordinates,)) to a scalar kernel. The default is the kernel
            ``exp(i t·(x - z))``.

        Returns
        -------
        Kernel
            The sum, with one term for each node.

        Raises
        ------
        TypeError
            If `family` is not callable or does not return a kernel.

        Notes
        -----
        `family` is called once for each node, and the cost of evaluating the result is linear in their number.

        Examples
        --------
        >>> import rkspaces as rk
        >>> mu = rk.DiscreteMeasure([1.0, 3.0], [1.0, 2.0])
        >>> mu.kernel(rk.Cosine) == rk.Cosine(1.0) + 2 * rk.Cosine(3.0)
        True
        """
        if family is None:
            return Fourier(self.nodes, self.matrices)
        check_callable(family, "family")
        terms: list[Term] = []
        for node, matrix in self.masses.items():
            scalar_kernel = check_is_kernel(family(_unpack_node(node)), "family(t)")
            terms.extend((scalar_kernel * matrix).summands)
        return Sum(tuple(terms))

    def feature_kernel(self, phi: Callable[[Array, Any], Any]) -> Kernel:
        """Integrate the products of a family of features against the measure.

        The result is the sum over the nodes t of ``phi(x, t) phi(z, t)*`` times the matrix at t, as in equations (4.4)
        and (4.12).

        Parameters
        ----------
        phi : callable
            Maps points of shape (n_samples, n_features) and a node to an array of shape (n_samples,) or
            (n_samples, rank). If the masses are numbers, the shape may also be (n_samples, n_outputs, rank).

        Returns
        -------
        Kernel
            The finite-dimensional kernel, with one term for each node.

        Raises
        ------
        TypeError
            If `phi` is not callable.

        Notes
        -----
        The cost of evaluating the result is linear in the number of nodes.

        Examples
        --------
        >>> import rkspaces as rk
        >>> mu = rk.DiscreteMeasure([0, 2], [1.0, 0.5])
        >>> K = mu.feature_kernel(lambda X, t: X[:, 0] ** t)
        >>> K([1.0], [2.0]).tolist()
        [[3.0]]
        """
        check_callable(phi, "phi")

        def build_node_kernel(node: Any) -> Kernel:
            coordinates = tuple(np.atleast_1d(node).tolist())
            return Features(_NodeFeatures(phi, coordinates))

        return self.kernel(build_node_kernel)

    def __repr__(self) -> str:
        return f"DiscreteMeasure({format_setting(self.nodes)}, {format_setting(self.matrices)})"


def measure_order(mu: DiscreteMeasure, nu: DiscreteMeasure) -> Verdict:
    """Decide whether the matrices of two measures satisfy `matrix_order` at every node.

    If the scalar kernels of the nodes are linearly independent on the domain, this is equivalent to the kernel of `nu`
    refining that of `mu` (Theorems 4.1 and 4.5). `is_refinement` on the two kernels also checks the independence.

    Parameters
    ----------
    mu : DiscreteMeasure
        The measure of the smaller space.
    nu : DiscreteMeasure
        The measure of the larger space. At a node that it lacks, its matrix is zero.

    Returns
    -------
    Verdict
        The conjunction over the nodes of `mu`. `parts` maps each node, as a string, to its own verdict.

    Raises
    ------
    TypeError
        If `mu` or `nu` is not a `DiscreteMeasure`.
    ValueError
        If the shapes of their nodes or of their matrices differ.

    Notes
    -----
    The cost is O(n_nodes n_outputs^3). Nodes are compared exactly.

    Examples
    --------
    >>> import rkspaces as rk
    >>> mu = rk.DiscreteMeasure([1.0], [2.0])
    >>> rk.measure_order(mu, rk.DiscreteMeasure([1.0, 3.0], [2.0, 5.0])).holds
    True
    >>> rk.measure_order(mu, rk.DiscreteMeasure([1.0], [3.0])).holds
    False
    """
    for name, measure in (("mu", mu), ("nu", nu)):
        if not isinstance(measure, DiscreteMeasure):
            raise TypeError(f"{name} is {measure!r}, but must be a rk.DiscreteMeasure")
    old_shapes = (mu.nodes.shape[1:], mu.matrices.shape[1:])
    new_shapes = (nu.nodes.shape[1:], nu.matrices.shape[1:])
    if old_shapes != new_shapes:
        raise ValueError(
            f"a node and its matrix have the shapes {old_shapes} in mu and {new_shapes} in nu, but must agree"
        )
    new_masses = nu.masses
    parts = {}
    for node, old_mass in mu.masses.items():
        new_mass = new_masses.get(node, np.zeros_like(old_mass))
        parts[str(_unpack_node(node))] = matrix_order(old_mass, new_mass)
    holds = compute_conjunction(verdict.holds for verdict in parts.values())
    if holds:
        return Verdict(True, "the matrices satisfy the matrix order at every node", parts=parts)
    label = next(label for label, verdict in parts.items() if verdict.holds is holds)
    return Verdict(holds, f"at the node {label}, with A from mu and B from nu, {parts[label].reason}", parts=parts)


def _convert_coupling(coupling: Any, old_count: int, new_count: int) -> Array:
    """Return `coupling` as a matrix with a row for each old feature and a column for each new one; None is zero."""
    expected_shape = (old_count, new_count)
    if coupling is None:
        return np.zeros(expected_shape)
    matrix = convert_finite(coupling, "coupling")
    if matrix.shape != expected_shape:
        raise ValueError(
            f"coupling has shape {matrix.shape}, but must be {expected_shape}: (old features, new features)"
        )
    return matrix


def augment_matrix(A: ArrayLike, weights: ArrayLike, coupling: ArrayLike | None = None) -> Array:
    """Compute the coefficient matrix of a refinement that adds features to a finite-dimensional kernel.

    With W = `weights` and C = `coupling`, the result is ``B = [[A + C W C*, C W], [W C*, W]]``. `A` is the Schur
    complement of W in B, so the leading block of the inverse of B is the inverse of `A`. Every finite-dimensional
    refinement has this form (Proposition 3.5).

    Parameters
    ----------
    A : array-like of shape (n_old, n_old)
        The positive semi-definite coefficient matrix of the old features.
    weights : array-like of shape (n_new,) or (n_new, n_new)
        The positive semi-definite matrix W of the new features, or its diagonal.
    coupling : array-like of shape (n_old, n_new), optional
        The matrix C. The default is zero.

    Returns
    -------
    ndarray of shape (n_old + n_new, n_old + n_new)
        The matrix B, with the old features first.

    Raises
    ------
    ValueError
        If `A` or `weights` is not positive semi-definite, or `coupling` has the wrong shape.

    See Also
    --------
    augment : Construct the kernel with this matrix.

    Notes
    -----
    The cost is O((n_old + n_new)^3).

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.augment_matrix([[1.0]], weights=[1.0], coupling=[[1.0]]).tolist()
    [[2.0, 1.0], [1.0, 1.0]]
    """
    old_matrix = _convert_semidefinite_matrix(A, "A")
    weight_matrix = convert_finite(weights, "weights")
    if weight_matrix.ndim == 1:
        weight_matrix = np.diag(weight_matrix)
    weight_matrix = _convert_semidefinite_matrix(weight_matrix, "weights")
    new_count = len(weight_matrix)
    embedding = np.vstack([_convert_coupling(coupling, len(old_matrix), new_count), np.eye(new_count)])
    increment = embedding @ weight_matrix @ embedding.conj().T
    return np.pad(old_matrix, (0, new_count)) + (increment + increment.conj().T) / 2


@dataclass(frozen=True, eq=False)
class _CoupledFeatures:
    """The features of `new_kernel` plus those of `old_kernel` times `coupling`."""

    old_kernel: Kernel
    new_kernel: Kernel
    coupling: Array

    def __call__(self, X: Array) -> Array:
        old_features = self.old_kernel.features(X)
        new_features = self.new_kernel.features(X)
        assert old_features is not None and new_features is not None
        values = new_features.values + old_features.values @ self.coupling
        return values.reshape(len(X), -1, len(new_features.weights))


def augment(
    K: Kernel, phi: Callable[[Array], Any], domain: Domain, *, weights: Any = None, coupling: ArrayLike | None = None
) -> Kernel:
    """Refine a finite-dimensional kernel by adding features.

    The result has the coefficient matrix ``augment_matrix(A, weights, coupling)`` on the features of `K` followed by
    the new features. ``K.features(X)`` gives the features of `K` and their matrix A.

    Parameters
    ----------
    K : Kernel
        A positive semi-definite kernel with n_old features.
    phi : callable
        Maps points of shape (n_samples, n_features) to new features of shape (n_samples, n_new) or
        (n_samples, n_outputs, n_new), as in `Features`.
    domain : Box, Reals or Points
        The set on which the new features must be linearly independent of the old ones.
    weights : array-like of shape (n_new,) or (n_new, n_new), optional
        The positive semi-definite matrix of the new features, or its diagonal. The default is the identity.
    coupling : array-like of shape (n_old, n_new), optional
        The coefficients of the old features that are added to each new feature. The default is zero.

    Returns
    -------
    Kernel
        A kernel that is proved to refine `K` on `domain`.

    Raises
    ------
    TypeError
        If `K` is not a kernel, `phi` is not callable, or `domain` is not a domain.
    ValueError
        If `K` is not finite-dimensional, a shape is wrong, or the independence of the features is not proved.

    See Also
    --------
    refinements : Refine any kernel by built-in terms.

    Notes
    -----
    The proof is one call of `is_refinement`, which costs O((n_old + n_new)^3) on a `Box` or `Reals`.

    Examples
    --------
    >>> import numpy as np
    >>> import rkspaces as rk
    >>> G = rk.augment(rk.Polynomial(1), np.abs, rk.Box(-1, 1), weights=[2.0])
    >>> G([-1.0], [1.0]).tolist()
    [[2.0]]
    """
    domain = check_is_domain(domain)
    sample = Region.from_domain(domain).draw_points(2)
    K = check_is_kernel(K, "K").bind_inputs(sample, "the domain")
    old_features = K.features(sample)
    if old_features is None:
        raise ValueError(f"K is {K!r}, but must be finite-dimensional; use rk.refinements for other kernels")
    increment = Features(phi, weights).bind_inputs(sample, "the domain")
    if coupling is not None:
        new_features = increment.features(sample)
        assert new_features is not None
        if len(new_features.values) != len(old_features.values):
            output_count = K.get_block_size(domain.dimension)
            raise ValueError(f"phi must return features for the {output_count} outputs of K when coupling is given")
        coupling_matrix = _convert_coupling(coupling, len(old_features.weights), len(new_features.weights))
        coupled_phi = _CoupledFeatures(K, increment, copy_readonly(coupling_matrix))
        increment = Features(coupled_phi, weights).bind_inputs(sample, "the domain")
    G = K + increment
    require_refinement(K, G, domain, "the features of phi must be independent of those of K")
    return G
