"""Thread and memory limits, and the thread pool."""

import enum
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache

from threadpoolctl import ThreadpoolController

from ._checks import check_count, check_number

ENVIRONMENT_VARIABLES = {"threads": "RKSPACES_THREADS", "memory": "RKSPACES_MEMORY"}
"""`set_limits` exports each limit under this name, so that worker processes inherit it."""

WINDOWS_MEMORY_LIMIT = 4 << 30
"""The default in bytes on Windows, which has no `os.sysconf`."""

MIN_CHECKED_BYTES = 1 << 20
"""Smaller allocations are never refused, so small calls skip the lookup of the limit."""


class _Default(enum.Enum):
    UNCHANGED = enum.auto()

    def __repr__(self) -> str:
        return "<unchanged>"


def _read_environment_count(variable: str) -> int | None:
    """Return the positive integer in an environment variable (the first, in an OpenMP list), or None."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    if text.isdecimal() and int(text):
        return int(text)
    return None


def _read_inherited_limits() -> dict[str, int]:
    """Return the limits that the parent process exported."""
    inherited = {}
    for name, variable in ENVIRONMENT_VARIABLES.items():
        if value := _read_environment_count(variable):
            inherited[name] = value
    openmp_threads = _read_environment_count("OMP_NUM_THREADS")
    if openmp_threads and "threads" in inherited:  # joblib and Dask divide the cores among workers by this variable
        inherited["threads"] = min(inherited["threads"], openmp_threads)
    return inherited


_process_limits = _read_inherited_limits()
_context_limits: ContextVar[dict[str, int]] = ContextVar("limits")


def _check_limits(threads: object, memory: object) -> dict[str, int]:
    """Return the validated limits by name, without those that are None or unchanged."""
    checked = {}
    if threads is not None and threads is not _Default.UNCHANGED:
        checked["threads"] = check_count(threads, "threads")
    if memory is not None and memory is not _Default.UNCHANGED:
        checked["memory"] = int(check_number(memory, "memory", 1, ends="[)"))
    return checked


def _get_limit(name: str) -> int | None:
    return _context_limits.get({}).get(name, _process_limits.get(name))


def set_limits(
    *, threads: int | _Default | None = _Default.UNCHANGED, memory: float | _Default | None = _Default.UNCHANGED
) -> None:
    """Set the thread and memory limits of this process, and of the processes that it starts afterwards.

    A limit that is omitted keeps its current value. A call without arguments restores both defaults.

    Parameters
    ----------
    threads : int or None, optional
        Maximum number of threads for kernel evaluation. None restores the default.
    memory : float or None, optional
        Maximum working memory of one call, in bytes. None restores the default.

    Raises
    ------
    ValueError
        If a limit is less than 1. Neither limit is changed then.

    See Also
    --------
    limits : Set the limits inside a `with` block.

    Notes
    -----
    Child processes, such as joblib's workers, inherit the limits through the environment variables `RKSPACES_THREADS`
    and `RKSPACES_MEMORY`. Workers that are already running keep their limits.

    Examples
    --------
    >>> import rkspaces as rk
    >>> rk.set_limits(memory=1e9)
    >>> rk.set_limits(threads=1)
    >>> rk.memory_limit()
    1000000000
    >>> rk.set_limits()
    """
    if threads is _Default.UNCHANGED and memory is _Default.UNCHANGED:
        threads = memory = None
    checked = _check_limits(threads, memory)
    for name, value in {"threads": threads, "memory": memory}.items():
        if value is None:
            _process_limits.pop(name, None)
            os.environ.pop(ENVIRONMENT_VARIABLES[name], None)
        elif name in checked:
            _process_limits[name] = checked[name]
            os.environ[ENVIRONMENT_VARIABLES[name]] = str(checked[name])


@contextmanager
def limits(*, threads: int | None = None, memory: float | None = None) -> Iterator[None]:
    """Set the thread and memory limits of the calling thread inside a `with` block.

    Parameters
    ----------
    threads : int, optional
        Maximum number of threads for kernel evaluation. By default it is unchanged.
    memory : float, optional
        Maximum working memory of one call, in bytes. By default it is unchanged.

    Yields
    ------
    None
        The previous limits are restored when the block ends.

    Raises
    ------
    ValueError
        If a limit is less than 1.

    See Also
    --------
    set_limits : Set the limits of the process and its workers.

    Examples
    --------
    >>> import rkspaces as rk
    >>> with rk.limits(threads=1, memory=2e9):
    ...     rk.thread_limit(), rk.memory_limit()
    (1, 2000000000)
    """
    token = _context_limits.set(_context_limits.get({}) | _check_limits(threads, memory))
    try:
        yield
    finally:
        _context_limits.reset(token)


def thread_limit() -> int:
    """Return the maximum number of threads for kernel evaluation.

    Returns
    -------
    int
        The limit that was set, else `OMP_NUM_THREADS`, else `os.process_cpu_count()`.

    Examples
    --------
    >>> import rkspaces as rk
    >>> with rk.limits(threads=3):
    ...     rk.thread_limit()
    3
    """
    return _get_limit("threads") or _read_environment_count("OMP_NUM_THREADS") or os.process_cpu_count() or 1


def memory_limit() -> int:
    """Return the maximum working memory of one call.

    Returns
    -------
    int
        The limit in bytes that was set, else half of the physical memory (4 GiB on Windows).

    Examples
    --------
    >>> import rkspaces as rk
    >>> with rk.limits(memory=1e6):
    ...     rk.memory_limit()
    1000000
    """
    return _get_limit("memory") or _compute_default_memory_limit()


@cache
def _compute_default_memory_limit() -> int:
    """Return half of the physical memory. The result is cached because the system call would slow small fits."""
    if sys.platform == "win32":
        return WINDOWS_MEMORY_LIMIT
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def require_memory(byte_count: float, description: str, alternative: str) -> None:
    """Raise a `MemoryError` that suggests the `alternative` if `byte_count` exceeds the memory limit."""
    if byte_count > MIN_CHECKED_BYTES and byte_count > (limit := memory_limit()):
        raise MemoryError(
            f"{description} needs {int(byte_count):,} bytes, but the limit is {limit:,}: {alternative}, "
            "or raise the limit with rk.set_limits(memory=...)"
        )


def split_range(count: int, size: int) -> list[slice]:
    """Return consecutive slices of at most `size` elements that cover `range(count)`."""
    size = max(size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


class _SingleThreadedBlas:
    """A context manager that limits BLAS to one thread, for tasks that already occupy the cores.

    The setting is process-wide, so overlapping uses are counted, and the last one to exit restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._exit_stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._exit_stack.close()


single_threaded_blas = _SingleThreadedBlas()


def run_tasks[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Map `function` over `tasks` on a thread pool.

    A task should take 1 to 50 ms, because Ctrl-C is handled between tasks. The pool is shut down before the call
    returns, so forking is safe.
    """
    thread_count = min(thread_limit(), len(tasks)) if len(tasks) > 1 else 1
    if thread_count == 1:
        return [function(task) for task in tasks]
    with limits(threads=1):
        context = copy_context()
    with single_threaded_blas, ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda task: context.copy().run(function, task), tasks))
