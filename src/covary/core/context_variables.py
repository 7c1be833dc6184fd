"""Set a context variable for the duration of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


@contextmanager
def set_context_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` inside the block, and restore it afterwards."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
