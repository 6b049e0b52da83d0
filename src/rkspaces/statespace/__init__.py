"""State-space models of kernels in one input, and their Kalman filter."""
