"""Settings of the test process itself."""

import os
import signal

from threadpoolctl import threadpool_limits

import rkspaces  # noqa: F401  (loads both BLAS libraries, so that the limit below reaches them)

# A shell starts a background job with SIGINT ignored, and the tests that send it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already occupy every core
    threadpool_limits(1)
