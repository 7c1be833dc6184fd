"""Limit the threads of BLAS and OpenMP to the cores that a run may use."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from threading import Lock

from threadpoolctl import ThreadpoolController

from covary.core.diagnostics import is_inside_resample


@lru_cache(1)
def _create_controller(loaded_libraries: tuple[bool, ...]) -> ThreadpoolController:
    return ThreadpoolController()


def _get_controller() -> ThreadpoolController:
    """Return the controller, which is recreated when a library with a thread pool is imported."""
    return _create_controller(
        tuple(name in sys.modules for name in ("scipy.linalg", "sklearn", "torch"))
    )


def limit_threads(max_count: int) -> AbstractContextManager[object]:
    """Lower each thread pool to `max_count` threads, and leave smaller pools unchanged."""
    files = [
        pool.filepath for pool in _get_controller().lib_controllers if pool.num_threads > max_count
    ]
    return (
        _get_controller().select(filepath=files).limit(limits=max_count) if files else nullcontext()
    )


class _SharedThreadLimit:
    """A reference-counted limit. Threads that each restored a separate limit would leak it."""

    def __init__(self) -> None:
        self._lock, self._reference_count, self._limit = Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._reference_count:
                self._limit.enter_context(limit_threads(1))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if not self._reference_count:
                    self._limit.close()


limit_to_one_thread = _SharedThreadLimit()


def limit_thread_openmp() -> AbstractContextManager[object]:
    """Limit the calling thread's OpenMP, a per-thread setting, until the result is exited."""
    return _get_controller().select(user_api="openmp").limit(limits=1)


def limit_scipy_blas() -> AbstractContextManager[object]:
    """Limit SciPy's BLAS to one thread if it is separate from NumPy's, and competes for cores."""
    pools = (
        [] if is_inside_resample() else _get_controller().select(user_api="blas").lib_controllers
    )
    files = [pool.filepath for pool in pools if "scipy" in Path(pool.filepath).parent.name]
    if not files or len(files) == len(pools):
        return nullcontext()
    return _get_controller().select(filepath=files).limit(limits=1)
