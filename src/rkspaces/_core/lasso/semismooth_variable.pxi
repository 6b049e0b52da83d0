# A variable that takes proximal steps: the coefficients C, or the residuals E.

cdef const double SQUARED_ROUNDING_RTOL = 1e-30  # the square of a few units in the last place


cdef class ProximalVariable:
    """A variable with `image` = prox(`argument`), where argument = `center` + step * step_scales * correlations.

    The correlations are D'U for C, and U for E. `direction` is their change along the Newton direction. The argument
    is updated incrementally, since recomputing it would multiply each new rounding error by a long step.
    """

    cdef ProximalMap prox
    cdef Py_ssize_t length
    cdef double step
    cdef const double[::1] step_scales
    cdef double[::1] center, argument, image, direction, jacobian
    cdef double[::1] argument_offset, linearized_image, trial_argument, trial_image

    def __init__(self, ProximalMap prox, center, correlations, step_scales, double step):
        self.prox = prox
        self.length = center.size
        self.step_scales = step_scales
        self.step = step
        self.center = center.flatten()
        self.argument = center.ravel() + step * step_scales * correlations.ravel()
        self.image, self.direction = np.zeros((2, self.length))
        self.argument_offset, self.linearized_image, self.trial_argument, self.trial_image = np.zeros((4, self.length))
        self.jacobian = np.empty(prox.block_size ** 2)

    cdef int update_image(self) except -1 nogil:
        return self.prox.apply_map(&self.argument[0], self.step, &self.image[0])

    cdef int prepare_jacobian(self) except -1 nogil:
        return self.prox.prepare_jacobian(&self.argument[0], &self.image[0], self.step)

    cdef void apply_jacobian(self, const double* change, double* out) noexcept nogil:
        """Set `out` to the Jacobian times a `change` in the argument."""
        cdef Py_ssize_t i, start
        cdef int k, block_size = self.prox.block_size
        cdef const double* diagonal = self.prox.get_diagonal_jacobian()
        if diagonal != NULL:
            for i in range(self.length):
                out[i] = diagonal[i] * change[i]
            return
        if self.prox.apply_jacobian(&self.argument[0], change, out):
            return
        for i in range(self.prox.block_count):
            start = i * block_size
            self.prox.compute_jacobian(i, &self.argument[start], &self.image[start], &self.jacobian[0])
            for k in range(block_size):
                out[start + k] = compute_dot_product(&self.jacobian[k * block_size], change + start, block_size)

    cdef double compute_curvature(self) noexcept nogil:
        """Return this variable's term of the second derivative along `direction`."""
        cdef Py_ssize_t i
        for i in range(self.length):
            self.trial_argument[i] = self.step * self.step_scales[i] * self.direction[i]
        self.apply_jacobian(&self.trial_argument[0], &self.trial_image[0])
        return compute_dot_product(&self.direction[0], &self.trial_image[0], self.length)

    cdef double evaluate_trial(self, double t) except? -1 nogil:
        """Map the argument after a step of `t` times `direction`. Return the change in the directional derivative."""
        cdef Py_ssize_t i
        for i in range(self.length):
            self.trial_argument[i] = self.argument[i] + t * self.step * self.step_scales[i] * self.direction[i]
        self.prox.apply_map(&self.trial_argument[0], self.step, &self.trial_image[0])
        return self.compute_derivative_change(&self.image[0], &self.trial_image[0])

    cdef double compute_derivative_change(self, const double* old_image, const double* new_image) noexcept nogil:
        """Return the change in the derivative along `direction` from `old_image` to `new_image`."""
        cdef Py_ssize_t i
        cdef double total = 0
        for i in range(self.length):
            total += self.direction[i] * (new_image[i] - old_image[i])
        return total

    cdef void accept_trial(self) noexcept nogil:
        memcpy(&self.argument[0], &self.trial_argument[0], self.length * sizeof(double))
        memcpy(&self.image[0], &self.trial_image[0], self.length * sizeof(double))

    cdef int move_center(self, double growth) except -1 nogil:
        """Move the center to the image, and multiply the step by `growth`.

        Until `restore_argument`, `argument` is the point that maps to the center, and the true argument is
        `argument` + `argument_offset`. `linearized_image` is the first-order estimate of the true image.
        """
        cdef Py_ssize_t i
        for i in range(self.length):
            self.argument_offset[i] = growth * (self.image[i] - self.center[i])
            self.argument[i] = self.image[i] + growth * (self.argument[i] - self.image[i])
            self.center[i] = self.image[i]
        self.step *= growth
        self.update_image()
        self.prepare_jacobian()
        self.apply_jacobian(&self.argument_offset[0], &self.linearized_image[0])
        for i in range(self.length):
            self.linearized_image[i] += self.image[i]
        return 0

    cdef double restore_argument(self) except? -1 nogil:
        """Map the true argument. Return the change in the directional derivative from that at `linearized_image`."""
        cdef Py_ssize_t i
        for i in range(self.length):
            self.argument[i] += self.argument_offset[i]
        self.update_image()
        return self.compute_derivative_change(&self.linearized_image[0], &self.image[0])

    cdef int scale_step(self, double factor) except -1 nogil:
        """Multiply the step by `factor`, with the same center and correlations."""
        cdef Py_ssize_t i
        for i in range(self.length):
            self.argument[i] = self.center[i] + factor * (self.argument[i] - self.center[i])
        self.step *= factor
        return self.update_image()

    cdef inline double compute_subgradient_error(self, Py_ssize_t i) noexcept nogil:
        """Return entry `i` of the correlations minus a subgradient at the image."""
        return (self.image[i] - self.center[i]) / (self.step * self.step_scales[i])

    cdef double compute_squared_step_norm(self) noexcept nogil:
        """Return the squared norm of `image` - `center`, in the metric of the proximal step."""
        cdef Py_ssize_t i
        cdef double total = 0
        for i in range(self.length):
            total += self.compute_subgradient_error(i) * (self.image[i] - self.center[i])
        return total

    cdef double estimate_squared_rounding_error(self) noexcept nogil:
        """Return the squared norm of the error in the gradient that is due to the rounding of `image`."""
        cdef Py_ssize_t i
        cdef double total = 0
        for i in range(self.length):
            if self.image[i]:
                total += self.argument[i] * self.argument[i] / self.step_scales[i]
        return SQUARED_ROUNDING_RTOL * total
