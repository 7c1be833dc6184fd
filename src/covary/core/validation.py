"""Parameter checks, which raise `InputError` with the parameter's name and value."""

from collections.abc import Collection
from importlib import import_module
from math import inf
from numbers import Integral, Real
from typing import Any

from covary.core.errors import InputError


def validate_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    """Raise `InputError` unless the parameter `name` has one of the values in `choices`."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def validate_count(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise `InputError` unless it is an integer in the range."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        value_text = value if isinstance(value, Real) else repr(value)
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value_text}.")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"{name} is {int(value):,}, but the limit is {maximum:,}.")
    return int(value)


def validate_nonnegative(name: str, value: object) -> float:
    """Return `value` as a float, or raise `InputError` unless it is finite and at least 0."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < inf:
        raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
    return float(value)


def check_fitted(model: object, attribute: str) -> None:
    """Raise `InputError` if `model` lacks `attribute`, which its `fit` method sets."""
    if not hasattr(model, attribute):
        raise InputError(f"This {type(model).__name__} is not fitted. Call fit first.")


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise `InputError` with the command that installs the `extra`."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{purpose}, run: pip install 'covary[{extra}]'") from None
