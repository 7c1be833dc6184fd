"""Warnings, and the resample context in which warnings and input checks are skipped."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any

from covary.core.context_variables import set_context_variable
from covary.core.errors import CovaryWarning

_warning_messages: ContextVar[list[str] | None] = ContextVar("warning_messages", default=None)
_batch_cache: ContextVar[dict[Any, Any] | None] = ContextVar("batch_cache", default=None)
"""The cache of the current batch of resamples, or None outside a resample."""


@contextmanager
def resample_context() -> Iterator[None]:
    """Mark the fits in this block as resamples, which skip input checks and warnings."""
    with set_context_variable(_batch_cache, _batch_cache.get() or {}):
        yield


def is_inside_resample() -> bool:
    """Return whether the current fit was started by covary, and not by the user."""
    return _batch_cache.get() is not None


def skip_in_resample[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Run a validation or diagnostic `function` only in a fit that the user started."""

    @wraps(function)
    def run_unless_resampling(*args: P.args, **kwargs: P.kwargs) -> None:
        if not is_inside_resample():
            function(*args, **kwargs)

    return run_unless_resampling


def get_batch_cache() -> dict[Any, Any] | None:
    """Return the cache of the current batch of resamples, or None outside a resample."""
    return _batch_cache.get()


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the block's distinct warning messages instead of issuing them."""
    messages: list[str] = []
    with set_context_variable(_warning_messages, messages):
        yield messages


@skip_in_resample
def emit_warning(message: str) -> None:
    """Issue a `CovaryWarning` at the user's line of code, unless inside a resample."""
    if (messages := _warning_messages.get()) is not None:
        messages += [] if message in messages else [message]
        return
    frame = inspect.currentframe()
    stack_level = 1
    package_directory = str(Path(__file__).parents[1])
    while frame is not None and frame.f_code.co_filename.startswith(package_directory):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, CovaryWarning, stacklevel=stack_level)
