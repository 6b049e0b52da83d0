"""Many small dense Gaussian problems under a sum of radial kernels times real matrices, without the GIL.

Block b has the rows `starts[b]:starts[b + 1]` of every array, and is conditioned on the first
`conditioning_counts[b]` of them. Its entries are the pairs (row, output) with a finite noise variance. Square
workspaces hold a lower triangle in Fortran order.
"""
cimport cython
from libc.math cimport INFINITY, log
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from scipy.linalg.cython_blas cimport daxpy, ddot, dgemm, dsyr2k, dsyrk, dtrsm
from scipy.linalg.cython_lapack cimport dpotrf

from rkspaces._core.gram cimport Profile, fill_tile
from rkspaces._core.tiles cimport Formula

import numpy as np

cdef enum:
    STRIP_ROWS = 32  # the vector width of the Gram loops, so that no strip of a triangle is padded twice
    QUERY_ROWS = 64  # the number of queries whose cross-covariances are held at once

cdef enum Status:
    SUCCESS = 0
    SINGULAR = 1
    OUT_OF_MEMORY = -1

cdef struct TermView:
    const Formula* formula
    const Formula* slope_formula
    Py_ssize_t dimension
    const double* points
    const double* queries
    const double* matrix
    double* matrix_gradient
    double* moments
    double* point_gradient  # NULL unless it is requested


cdef bint check_status(int status) except -1:
    """Return whether `status` is SUCCESS, or raise a MemoryError if an allocation failed."""
    if status == OUT_OF_MEMORY:
        raise MemoryError("could not allocate the workspace of a Gram tile")
    return status == SUCCESS


cdef int fill_triangle(const Formula* formula, const double* points, Py_ssize_t n, double* out) noexcept nogil:
    """Write the lower triangle of the Gram matrix of `n` `points` to `out`."""
    cdef Py_ssize_t first = 0
    cdef const double* strip
    while first < n:
        strip = points + first * formula.dimension
        if fill_tile(formula, strip, min(STRIP_ROWS, n - first), strip, n - first, out + first * (n + 1), n):
            return OUT_OF_MEMORY
        first += STRIP_ROWS
    return SUCCESS


cdef inline void solve_triangle(
    const double* lower, int order, char* transpose, double* columns, int column_count
) noexcept nogil:
    """Multiply `columns` by the inverse of the triangle `lower`, or with "T" by that of its transpose."""
    cdef double one = 1
    dtrsm("L", "L", transpose, "N", &order, &column_count, &one, <double*>lower, &order, columns, &order)


cdef inline double compute_dot(const double* x, const double* y, int count) noexcept nogil:
    cdef int step = 1
    return ddot(&count, <double*>x, &step, <double*>y, &step)


cdef inline void add_multiple(double factor, const double* x, double* y, int count) noexcept nogil:
    cdef int step = 1
    daxpy(&count, &factor, <double*>x, &step, y, &step)


@cython.final
cdef class RadialTerm:
    """A radial `profile` at the (r, e) `points` and optional `queries`, times a symmetric (T, T) `matrix`."""

    cdef TermView view
    cdef list owners

    def __init__(
        self, Profile profile, const double[:, ::1] points, const double[:, ::1] matrix,
        const double[:, ::1] queries=None,
    ):
        self.owners = [profile, points, matrix, queries]
        self.view.formula = &profile.formula
        self.view.dimension = points.shape[1]
        self.view.points = &points[0, 0]
        self.view.matrix = &matrix[0, 0]
        if queries is not None:
            self.view.queries = &queries[0, 0]

    def request_gradient(
        self, Profile slope_profile, double[:, ::1] matrix_gradient, double[::1] moments, double[:, ::1] point_gradient
    ):
        """Set the arrays to which `differentiate_blocks` adds its sums over the lower triangles.

        With the gradient W by the covariance (halved on the diagonal), and S the `slope_profile` times W summed against
        the matrix, they are the sums of W k for each pair of outputs, of S (x - z)² for each input, and of S (x - z)
        for each point x. `point_gradient` may be None.
        """
        self.owners += [slope_profile, matrix_gradient, moments, point_gradient]
        self.view.slope_formula = &slope_profile.formula
        self.view.matrix_gradient = &matrix_gradient[0, 0]
        self.view.moments = &moments[0]
        if point_gradient is not None:
            self.view.point_gradient = &point_gradient[0, 0]


@cython.final
cdef class BlockSolver:
    """The blocks of the sum of `terms`, with (r, T) `noise` variances and (r, T, k) right-hand sides `rhs`.

    A pivot below `pivot_rtol` times its diagonal entry counts as singular.
    """

    cdef list terms
    cdef TermView* views
    cdef Py_ssize_t term_count, output_count
    cdef int column_count
    cdef double pivot_rtol
    cdef const Py_ssize_t[::1] starts, conditioning_counts
    cdef const double[:, ::1] noise
    cdef const double[:, :, ::1] rhs

    # The current block
    cdef Py_ssize_t first_row
    cdef int row_count, order, conditioning_order
    cdef Py_ssize_t[::1] entry_rows, entry_outputs
    cdef double[:, ::1] tiles
    cdef double[::1] lower, diagonal, solution, marginal

    # Workspaces that only some methods allocate
    cdef double[::1] columns, cross_tile, weights, row_weights, slopes, coordinates, sums

    def __init__(
        self, terms, const Py_ssize_t[::1] starts, const Py_ssize_t[::1] conditioning_counts,
        const double[:, ::1] noise, const double[:, :, ::1] rhs, double pivot_rtol,
    ):
        cdef Py_ssize_t index
        self.terms = list(terms)
        self.term_count = len(self.terms)
        self.views = <TermView*>calloc(self.term_count, sizeof(TermView))
        if self.views == NULL:
            raise MemoryError("could not allocate the terms of a kernel")
        for index in range(self.term_count):
            self.views[index] = (<RadialTerm?>self.terms[index]).view
        self.starts = starts
        self.conditioning_counts = conditioning_counts
        self.noise = noise
        self.rhs = rhs
        self.pivot_rtol = pivot_rtol
        self.output_count = noise.shape[1]
        self.column_count = rhs.shape[2]

        max_row_count = np.diff(starts).max()
        observed_counts = np.isfinite(noise).sum(axis=1)
        max_order = np.add.reduceat(observed_counts, starts[:starts.shape[0] - 1]).max()
        self.entry_rows = np.empty(max_order, np.intp)
        self.entry_outputs = np.empty(max_order, np.intp)
        self.tiles = np.empty((self.term_count, max_row_count**2))
        self.lower = np.empty(max_order**2)
        self.diagonal = np.empty(max_order)
        self.solution = np.empty(max_order * max(self.column_count, 1))
        self.marginal = np.empty(max_order * max(self.column_count, 1))

    def __dealloc__(self):
        free(self.views)

    cdef void list_entries(self, Py_ssize_t block) noexcept nogil:
        """Make `block` the current one."""
        cdef Py_ssize_t row, output
        self.first_row = self.starts[block]
        self.row_count = self.starts[block + 1] - self.first_row
        self.order = 0
        self.conditioning_order = 0
        for row in range(self.row_count):
            for output in range(self.output_count):
                if self.noise[self.first_row + row, output] < INFINITY:
                    self.entry_rows[self.order] = row
                    self.entry_outputs[self.order] = output
                    self.order += 1
            if row < self.conditioning_counts[block]:
                self.conditioning_order = self.order

    cdef inline bint has_scalar_entries(self) noexcept nogil:
        """Return whether the entries of the current block are its rows."""
        return self.output_count == 1 and self.order == self.row_count

    cdef void add_term(self, const double* tile, const double* matrix) noexcept nogil:
        """Add the observed entries of kron(`tile`, `matrix`) to the covariance."""
        cdef Py_ssize_t order = self.order
        cdef const Py_ssize_t* rows = &self.entry_rows[0]
        cdef const Py_ssize_t* outputs = &self.entry_outputs[0]
        cdef const double* tile_column
        cdef const double* matrix_column
        cdef double* column
        cdef Py_ssize_t i, j
        for j in range(order):
            column = &self.lower[j * order]
            tile_column = tile + rows[j] * self.row_count
            if self.has_scalar_entries():
                add_multiple(matrix[0], tile_column + j, column + j, order - j)
                continue
            matrix_column = matrix + outputs[j] * self.output_count
            for i in range(j, order):
                column[i] += tile_column[rows[i]] * matrix_column[outputs[i]]

    cdef int factorize_block(self, Py_ssize_t block) noexcept nogil:
        """Write the Cholesky factor of the covariance of `block` to `lower`."""
        cdef Py_ssize_t index, j
        cdef TermView* term
        cdef int info = 0
        self.list_entries(block)
        cdef Py_ssize_t order = self.order
        cdef double* lower = &self.lower[0]
        memset(lower, 0, order * order * sizeof(double))
        for index in range(self.term_count):
            term = &self.views[index]
            if fill_triangle(
                term.formula, term.points + self.first_row * term.dimension, self.row_count, &self.tiles[index, 0]
            ):
                return OUT_OF_MEMORY
            self.add_term(&self.tiles[index, 0], term.matrix)
        for j in range(order):
            lower[j * (order + 1)] += self.noise[self.first_row + self.entry_rows[j], self.entry_outputs[j]]
            self.diagonal[j] = lower[j * (order + 1)]
        dpotrf("L", &self.order, lower, &self.order, &info)
        if info:
            return SINGULAR
        for j in range(order):
            if not lower[j * (order + 1)] * lower[j * (order + 1)] > self.pivot_rtol * self.diagonal[j]:
                return SINGULAR
        return SUCCESS

    cdef void solve_block(self, bint needs_marginal) noexcept nogil:
        """Write the conditional precision times `rhs` to `solution`, and the marginal one times it to `marginal`."""
        cdef Py_ssize_t order = self.order
        cdef Py_ssize_t i, k
        if not self.column_count:
            return
        for i in range(order):
            for k in range(self.column_count):
                self.solution[k * order + i] = self.rhs[self.first_row + self.entry_rows[i], self.entry_outputs[i], k]
        solve_triangle(&self.lower[0], order, "N", &self.solution[0], self.column_count)
        memset(&self.marginal[0], 0, order * self.column_count * sizeof(double))
        for k in range(self.column_count):
            for i in range(self.conditioning_order):
                self.marginal[k * order + i] = self.solution[k * order + i]
                self.solution[k * order + i] = 0
        solve_triangle(&self.lower[0], order, "T", &self.solution[0], self.column_count)
        if needs_marginal:
            solve_triangle(&self.lower[0], order, "T", &self.marginal[0], self.column_count)

    cdef void store_columns(self, const double* columns, double[:, :, ::1] out) noexcept nogil:
        """Copy `columns` to the observed entries of the current block in `out`."""
        cdef Py_ssize_t i, k
        for i in range(self.order):
            for k in range(self.column_count):
                out[self.first_row + self.entry_rows[i], self.entry_outputs[i], k] = columns[k * self.order + i]

    def solve_blocks(self, double[:, :, ::1] solution, double[:, :, ::1] marginal):
        """Write both results of `solve_block` for every block; `marginal` may be None.

        Return the sum of the conditional log-determinants, or None if a block is singular.
        """
        cdef bint needs_marginal = marginal is not None
        cdef double log_determinant = 0
        cdef int status = SUCCESS
        cdef Py_ssize_t block, j
        with nogil:
            for block in range(self.conditioning_counts.shape[0]):
                status = self.factorize_block(block)
                if status:
                    break
                for j in range(self.conditioning_order, self.order):
                    log_determinant += 2 * log(self.lower[j * (self.order + 1)])
                self.solve_block(needs_marginal)
                self.store_columns(&self.solution[0], solution)
                if needs_marginal:
                    self.store_columns(&self.marginal[0], marginal)
        return log_determinant if check_status(status) else None

    cdef int explain_queries(self, Py_ssize_t first, Py_ssize_t count, double* out) noexcept nogil:
        """Write the variance that the current block explains of each output at `count` queries to `out`."""
        cdef Py_ssize_t order = self.order
        cdef Py_ssize_t output_count = self.output_count
        cdef double* tile = &self.cross_tile[0]
        cdef const double* matrix_row
        cdef double* column
        cdef TermView* term
        cdef Py_ssize_t index, query, output, i
        memset(&self.columns[0], 0, count * output_count * order * sizeof(double))
        for index in range(self.term_count):
            term = &self.views[index]
            if fill_tile(
                term.formula, term.queries + first * term.dimension, count,
                term.points + self.first_row * term.dimension, self.row_count, tile, self.row_count,
            ):
                return OUT_OF_MEMORY
            for query in range(count):
                for output in range(output_count):
                    column = &self.columns[(query * output_count + output) * order]
                    matrix_row = term.matrix + output * output_count
                    for i in range(order):
                        column[i] += (
                            tile[query * self.row_count + self.entry_rows[i]] * matrix_row[self.entry_outputs[i]]
                        )
        solve_triangle(&self.lower[0], order, "N", &self.columns[0], count * output_count)
        for i in range(count * output_count):
            out[i] = compute_dot(&self.columns[i * order], &self.columns[i * order], order)
        return SUCCESS

    def explain_variances(
        self, const Py_ssize_t[::1] query_starts, double[:, :, ::1] solution, double[:, ::1] variances
    ):
        """Write each block's `solution`, and the `variances` that it explains at its queries; False if singular."""
        cdef int status = SUCCESS
        cdef Py_ssize_t block, first, stop
        self.columns = np.empty(QUERY_ROWS * self.output_count * self.diagonal.shape[0])
        self.cross_tile = np.empty(QUERY_ROWS * np.diff(self.starts).max())
        with nogil:
            for block in range(self.conditioning_counts.shape[0]):
                status = self.factorize_block(block)
                first = query_starts[block]
                stop = query_starts[block + 1]
                while first < stop and not status:
                    status = self.explain_queries(first, min(QUERY_ROWS, stop - first), &variances[first, 0])
                    first += QUERY_ROWS
                if status:
                    break
                self.solve_block(False)
                self.store_columns(&self.solution[0], solution)
        return check_status(status)

    cdef void compute_weights(self, double count) noexcept nogil:
        """Write the gradient of `count` log det + rhs' P rhs by the covariance to `weights`, for the precision P."""
        cdef Py_ssize_t order = self.order
        cdef int target_count = self.order - self.conditioning_order
        cdef double* inverse_rows = &self.columns[0]
        cdef double zero = 0
        cdef double one = 1
        cdef double minus_one = -1
        cdef Py_ssize_t j
        memset(inverse_rows, 0, order * target_count * sizeof(double))
        for j in range(target_count):
            inverse_rows[j * (order + 1) + self.conditioning_order] = 1
        solve_triangle(&self.lower[0], order, "T", inverse_rows, target_count)
        dsyrk(
            "L", "N", &self.order, &target_count, &count, inverse_rows, &self.order, &zero, &self.weights[0],
            &self.order,
        )
        # With the solution e and the marginal m, (m + e)(m + e)' - m m' = e h' + h e' for h = m + e / 2.
        self.solve_block(True)
        add_multiple(0.5, &self.solution[0], &self.marginal[0], self.order * self.column_count)
        dsyr2k(
            "L", "N", &self.order, &self.column_count, &minus_one, &self.solution[0], &self.order, &self.marginal[0],
            &self.order, &one, &self.weights[0], &self.order,
        )

    cdef void contract_weights(self, TermView* term, const double* tile) noexcept nogil:
        """Add to the gradient of the matrix of `term`, and multiply `slopes` by the gradient of its `tile`."""
        cdef Py_ssize_t order = self.order
        cdef Py_ssize_t n = self.row_count
        cdef const Py_ssize_t* rows = &self.entry_rows[0]
        cdef const Py_ssize_t* outputs = &self.entry_outputs[0]
        cdef const double* weights = &self.weights[0]
        cdef double* row_weights = &self.row_weights[0]
        cdef double* slopes = &self.slopes[0]
        cdef double amplitude = term.matrix[0]
        cdef Py_ssize_t i, j, row_pair, output_pair
        if self.has_scalar_entries():
            for j in range(n):
                term.matrix_gradient[0] += compute_dot(weights + j * (n + 1), tile + j * (n + 1), n - j)
                for i in range(j * (n + 1), (j + 1) * n):
                    slopes[i] *= amplitude * weights[i]
            return
        memset(row_weights, 0, n * n * sizeof(double))
        for j in range(order):
            for i in range(j, order):
                row_pair = rows[j] * n + rows[i]
                output_pair = outputs[j] * self.output_count + outputs[i]
                term.matrix_gradient[output_pair] += weights[j * order + i] * tile[row_pair]
                row_weights[row_pair] += weights[j * order + i] * term.matrix[output_pair]
        for j in range(n):
            for i in range(j * (n + 1), (j + 1) * n):
                slopes[i] *= row_weights[i]

    cdef void add_moments(self, TermView* term, Py_ssize_t axis) noexcept nogil:
        """Add `slopes` times the squared differences of the `coordinates` in `axis` to the moments of `term`."""
        cdef Py_ssize_t n = self.row_count
        cdef const double* x = &self.coordinates[0]
        cdef double* sums = &self.sums[0]
        cdef const double* slopes
        cdef double z
        cdef Py_ssize_t i, j
        memset(sums, 0, n * sizeof(double))
        for j in range(n):
            slopes = &self.slopes[j * n]
            z = x[j]
            for i in range(j + 1, n):
                sums[i] += slopes[i] * (x[i] - z) * (x[i] - z)
        for i in range(n):
            term.moments[axis] += sums[i]

    cdef void add_point_gradient(self, TermView* term, Py_ssize_t axis) noexcept nogil:
        """Add `slopes` times the differences of the `coordinates` in `axis` to the point gradient of `term`."""
        cdef Py_ssize_t n = self.row_count
        cdef const double* x = &self.coordinates[0]
        cdef double* sums = &self.sums[0]
        cdef double product, total
        cdef Py_ssize_t i, j
        memset(sums, 0, n * sizeof(double))
        for j in range(n):
            total = 0
            for i in range(j + 1, n):
                product = self.slopes[j * n + i] * (x[i] - x[j])
                sums[i] += product
                total += product
            term.point_gradient[(self.first_row + j) * term.dimension + axis] += sums[j] - total

    cdef int differentiate_term(self, Py_ssize_t index) noexcept nogil:
        """Add the contribution of the current block to the gradient of the term at `index`."""
        cdef TermView* term = &self.views[index]
        cdef const double* points = term.points + self.first_row * term.dimension
        cdef Py_ssize_t axis, i
        if fill_triangle(term.slope_formula, points, self.row_count, &self.slopes[0]):
            return OUT_OF_MEMORY
        self.contract_weights(term, &self.tiles[index, 0])
        for axis in range(term.dimension):
            for i in range(self.row_count):
                self.coordinates[i] = points[i * term.dimension + axis]
            self.add_moments(term, axis)
            if term.point_gradient != NULL:
                self.add_point_gradient(term, axis)
        return SUCCESS

    def differentiate_blocks(self, double count, double[:, ::1] noise_gradient):
        """Add to the arrays of `request_gradient` and write `noise_gradient`. Return False if a block is singular."""
        cdef int status = SUCCESS
        cdef Py_ssize_t block, index, j
        cdef double* weight
        self.columns = np.empty(self.lower.shape[0])
        self.weights = np.empty(self.lower.shape[0])
        self.row_weights = np.empty(self.tiles.shape[1])
        self.slopes = np.empty(self.tiles.shape[1])
        self.coordinates = np.empty(np.diff(self.starts).max())
        self.sums = np.empty(self.coordinates.shape[0])
        with nogil:
            for block in range(self.conditioning_counts.shape[0]):
                status = self.factorize_block(block)
                if status:
                    break
                self.compute_weights(count)
                for j in range(self.order):
                    weight = &self.weights[j * (self.order + 1)]
                    noise_gradient[self.first_row + self.entry_rows[j], self.entry_outputs[j]] = weight[0]
                    weight[0] /= 2
                for index in range(self.term_count):
                    status |= self.differentiate_term(index)
                if status:
                    break
        return check_status(status)


def multiply_blocks(
    Profile profile, const double[:, ::1] queries, const Py_ssize_t[::1] query_starts, const double[:, ::1] points,
    const Py_ssize_t[::1] starts, const double[:, ::1] V, double[:, ::1] out,
):
    """Write k(queries, points) V to `out` for each block, whose queries are those between two `query_starts`."""
    cdef double[::1] tile = np.empty(QUERY_ROWS * np.diff(starts).max())
    cdef int column_count = V.shape[1]
    cdef double zero = 0
    cdef double one = 1
    cdef int status = SUCCESS
    cdef int row_count, query_count
    cdef Py_ssize_t block, first
    with nogil:
        for block in range(starts.shape[0] - 1):
            row_count = starts[block + 1] - starts[block]
            first = query_starts[block]
            while first < query_starts[block + 1]:
                query_count = min(QUERY_ROWS, query_starts[block + 1] - first)
                status |= fill_tile(
                    &profile.formula, &queries[first, 0], query_count, &points[starts[block], 0], row_count, &tile[0],
                    row_count,
                )
                dgemm(
                    "N", "N", &column_count, &query_count, &row_count, &one, <double*>&V[starts[block], 0],
                    &column_count, &tile[0], &row_count, &zero, &out[first, 0], &column_count,
                )
                first += query_count
    check_status(status)
