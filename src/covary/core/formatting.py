"""Format lists, counts and p-values for messages and reports."""

from collections.abc import Iterable
from decimal import ROUND_CEILING, Context
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `covary --help` imports this module, and must not load pandas
    import pandas as pd

_P_COLUMNS = ("p", "p_uncorrected", "p_fwe", "p_pair", "p_split_half")


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Quote the first `max_count` items, and append the number of remaining items."""
    names = [repr(str(item)) for item in items]
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_enumeration(items: Iterable[object], max_count: int = 12) -> str:
    """Return "a, b and c". Items beyond `max_count` are replaced by their count."""
    names = [str(item) for item in items]
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest_name(name: object, valid_names: Iterable[object]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or lists them all."""
    names_by_key = {str(option).casefold(): str(option) for option in valid_names}
    matches = get_close_matches(str(name).casefold(), names_by_key, n=1)
    matches = matches or [key for key in names_by_key if key.startswith(f"{name}_".casefold())]
    if matches:
        return f"Did you mean {names_by_key[matches[0]]!r}?"
    return f"Choose from {format_list(names_by_key.values(), 12)}."


def _is_bound(p: float, minimum_p: float) -> bool:
    return p <= minimum_p * (1 + 1e-6)


def format_p(p: float, minimum_p: float = 0.0) -> str:
    """Format `p` with enough digits to show on which side of 0.05 it lies.

    At `minimum_p` the result is a bound such as "≤ 0.005", which is rounded up.
    """
    if p != p:
        return "–"
    digits = 2 if p < 0.045 or p >= 0.055 else 3
    is_bound = minimum_p > 0 and _is_bound(p, minimum_p)
    context = Context(digits, ROUND_CEILING)
    rounded = context.create_decimal(f"{p:.7g}") if is_bound else f"{p:.{digits}g}"
    text = f"{float(rounded):.8f}".rstrip("0").ljust(4, "0")
    return ("≤ " if is_bound else "") + (f"{p:.6f}" if p < 0.05 <= float(text) else text)


def format_p_relation(p: float, minimum_p: float) -> str:
    """Return "p = 0.02" or "p ≤ 0.005", for use in a sentence."""
    text = format_p(p, minimum_p)
    return f"p {text}" if text.startswith("≤") else f"p = {text}"


def format_p_columns(table: "pd.DataFrame", minimum_p: float) -> "pd.DataFrame":
    """Return `table` with its p-value columns as text.

    A corrected `p` is also a bound in the rows where `p_uncorrected` is at `minimum_p`.
    """
    columns = {}
    for name in (name for name in _P_COLUMNS if name in table):
        raw_values = table.get("p_uncorrected", table[name]) if name == "p" else table[name]
        columns[name] = [
            format_p(p, p if _is_bound(raw_p, minimum_p) else minimum_p)
            for p, raw_p in zip(table[name], raw_values, strict=True)
        ]
    return table.assign(**columns)
