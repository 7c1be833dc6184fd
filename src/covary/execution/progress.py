"""Report the progress of resampling loops to a callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from covary.core.context_variables import set_context_variable

ProgressCallback = Callable[[str, int, int], None]
"""Receives a loop's label, its number of completed resamples, and its total number."""

_callback: ContextVar[ProgressCallback | None] = ContextVar("progress_callback", default=None)


@contextmanager
def report_progress_to(progress_callback: ProgressCallback) -> Iterator[None]:
    """Call `progress_callback` after each batch of every resampling loop in this block."""
    with set_context_variable(_callback, progress_callback):
        yield


def get_progress_callback() -> ProgressCallback:
    """Return the current progress callback, or one that does nothing."""
    return _callback.get() or (lambda *_: None)
