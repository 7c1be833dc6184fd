"""Numba compilation of the inner loops."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import njit
from numba.core.caching import IndexDataCacheFile

_compile = partial(njit, nogil=True, fastmath={"reassoc", "contract", "nsz"})


class _CheckedCacheFile(IndexDataCacheFile):
    """A cache whose entries hold their key, which names the argument types and the CPU.

    Numba numbers its cache files without a lock. Two processes that compile one function at the
    same moment can therefore leave one's code under the other's key. Such an entry is a miss.
    """

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))  # type: ignore[no-untyped-call]

    def load(self, key: Any) -> Any:
        entry = super().load(key)  # type: ignore[no-untyped-call]
        return entry[1] if entry and entry[0] == key else None


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` with Numba, and cache the result if a cache directory is writable."""
    try:
        kernel: Any = _compile(cache=True)(function)
    except RuntimeError:  # Numba found no writable directory, as in a read-only container
        return _compile(cache=False)(function)
    kernel._cache._cache_file.__class__ = _CheckedCacheFile  # Numba has no option for this class
    return kernel
