"""The exception and warning classes of covary."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """The data or parameters cannot be analysed. The message names the cause and how to fix it."""


class CovaryWarning(UserWarning):
    """The analysis completed, but a condition may affect how its results are interpreted."""


@contextmanager
def prefix_errors(prefix: str | None) -> Iterator[None]:
    """Prepend `prefix`, if it is not empty, to any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise (InputError(f"{prefix}: {error}") if prefix else error) from None
