"""Features in which one subject differs from all the others, such as the rim of a lesion."""

import numpy as np

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import split_columns

_PREVIEW_ROW_COUNT = 200
"""Two differing rows among these first ones rule out a column, before all its rows are read."""


def find_private_features(values: Floats, min_observed_count: int) -> dict[int, float]:
    """Return the columns whose summaries describe single subjects, with the others' common value.

    In those, one row differs from all the others, or fewer than `min_observed_count` rows are not
    NaN. The value of the latter is 0.
    """
    baselines: dict[int, float] = {}
    for span in split_columns(*values.shape) if len(values) > 2 else ():
        table, indices = values[:, span], np.arange(span.start, span.stop)
        first, second, third = table[:3]
        # A column whose first rows are observed has enough rows, whatever follows them.
        if (has_missing := np.isnan(table[: max(3, min_observed_count)]).any(axis=0)).any():
            is_observed = ~np.isnan(table[:, has_missing])
            rows = np.argsort(~is_observed, axis=0, kind="stable")[:3]
            first, second, third = head = table[:3].copy()
            head[:, has_missing] = np.take_along_axis(table[:, has_missing], rows, axis=0)
            is_scarce = is_observed.any(axis=0) & (is_observed.sum(axis=0) < min_observed_count)
            baselines |= dict.fromkeys(indices[has_missing][is_scarce].tolist(), 0.0)
        if not (is_tied := (first == second) | (first == third) | (second == third)).any():
            continue
        candidates, common = np.flatnonzero(is_tied), np.where(second == third, second, first)
        for part, min_count in ((table[:_PREVIEW_ROW_COUNT], 0), (table, 1)):
            counts = np.sum(np.abs(part[:, candidates] - common[candidates]) > 0, axis=0)
            candidates = candidates[(min_count <= counts) & (counts <= 1)]
        pairs = zip(indices[candidates].tolist(), common[candidates].tolist(), strict=True)
        baselines = dict(pairs) | baselines
    return baselines


def describe_private_features(count: int, view: str) -> list[str]:
    """Describe the disclosure that `count` single-subject features of `view` cause, if any."""
    features = (
        f"{count:,} of the features of {view!r}, in each of which just one subject stands out"
    )
    return [f"the values of {features}"] if count else []
