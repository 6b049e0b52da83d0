"""A batch whose outputs decouple, so that T outputs cost T factorizations in place of one of T times the order."""

from collections.abc import Sequence

import numpy as np

from ...kernels.base import Kernel, Term
from ...records import Array
from ..decoupling import Decoupling
from ..gradient import KernelGradient, TermGradient, sum_term_gradients
from ..system import System
from .blocks import BlockBatch, BlockSolution, Queries


def supports_decoupling(system: System) -> bool:
    """Test whether `DecoupledBatch` applies: complete data, and distinct real scalar atoms times real matrices."""
    kernel = system.kernel
    if system.output_count == 1 or not system.is_complete or len(kernel.terms) != len(kernel.summands):
        return False
    return all(atom.scalar and atom.real and matrix.dtype.kind != "c" for atom, matrix in kernel.summands)


def _expand_transform(transform: Array | None, order: int) -> Array:
    """Return a transform of a `Decoupling` as a square matrix."""
    if transform is None:
        return np.eye(order)
    return transform if transform.ndim == 2 else np.diag(transform)


class DecoupledBatch(BlockBatch):
    """One batch in `components` for each part of a `decoupling`."""

    def __init__(self, decoupling: Decoupling, components: Sequence[BlockBatch]) -> None:
        super().__init__(decoupling.system, components[0].layout)
        self.decoupling = decoupling
        self.components = components
        self.mixing = _expand_transform(decoupling.mixing, decoupling.channel_count)
        self.unmixing = _expand_transform(decoupling.unmixing, decoupling.channel_count)

    def solve_blocks(self, rhs: Array, *, needs_marginal: bool = False) -> BlockSolution:
        decoupling = self.decoupling
        pairs = zip(self.components, decoupling.split_rhs(rhs))
        solutions = [component.solve_blocks(piece, needs_marginal=needs_marginal) for component, piece in pairs]
        values = decoupling.join_coefficients([solution.values for solution in solutions])
        marginals = [solution.marginal for solution in solutions if solution.marginal is not None]
        marginal = decoupling.join_coefficients(marginals) if needs_marginal else None
        log_determinant = 2 * self.layout.target_mask.sum() * np.linalg.slogdet(self.mixing).logabsdet
        for part, solution in zip(decoupling.parts, solutions):
            log_determinant += len(part.channels) * solution.log_determinant
        return BlockSolution(values, marginal, log_determinant)

    def multiply_kernel(self, kernel: Kernel, coef: Array, queries: Queries | None = None) -> Array:
        return self.components[0].multiply_kernel(kernel, coef, queries)

    def multiply_term_changes(self, term: Term, perturbed_terms: Sequence[Term], coef: Array) -> Array:
        return self.components[0].multiply_term_changes(term, perturbed_terms, coef)

    def differentiate_blocks(self, rhs: Array, count: float) -> KernelGradient:
        """Combine the gradients of the channels.

        The gradient of the log-determinant by a matrix or by the noise is diagonal in the channels. That of the
        quadratic form is not, so it is added back to each channel's gradient and then subtracted for all outputs.
        """
        pairs = zip(self.components, self.decoupling.split_rhs(rhs))
        parts = zip(self.decoupling.parts, pairs)
        gradients = [batch.differentiate_blocks(piece, count * len(part.channels)) for part, (batch, piece) in parts]
        values, marginal, _ = self.solve_blocks(rhs, needs_marginal=True)
        assert marginal is not None
        partner = values + 2 * marginal  # the difference of the joint and marginal squares is `values` times this

        channel_squares = np.vecdot(self.mixing.T @ values, self.mixing.T @ partner)
        noise_traces = self._distribute_traces([gradient.noise[:, 0] for gradient in gradients], channel_squares.T)
        noise_gradient = (self.unmixing**2 @ noise_traces).T - np.vecdot(values, partner)

        terms = []
        atom_gradients = sum_term_gradients([gradient.terms for gradient in gradients])
        for index, (atom, matrix) in enumerate(self.system.kernel.summands):
            products = np.tensordot(self.multiply_kernel(atom, values), partner, axes=([0, 2], [0, 2]))
            squares = (products + products.T) / 2
            channel_squares = (self.mixing.T @ squares @ self.mixing).diagonal()
            traces = self._distribute_traces([gradient.terms[index].matrix for gradient in gradients], channel_squares)
            matrix_gradient = (self.unmixing * traces) @ self.unmixing.T - squares
            if not matrix.ndim:
                matrix_gradient = np.asarray(matrix_gradient.trace())
            terms.append(TermGradient(atom_gradients[index].atom, matrix_gradient))
        return KernelGradient(terms, noise_gradient)

    def _distribute_traces(self, part_gradients: Sequence[Array], channel_squares: Array) -> Array:
        """Return each channel's gradient of the log-determinant, given that of its quadratic form with a plus sign."""
        traces = np.empty(channel_squares.shape)
        for part, gradient in zip(self.decoupling.parts, part_gradients):
            traces[part.channels] = (gradient + channel_squares[part.channels].sum(axis=0)) / len(part.channels)
        return traces
