"""Find the subjects on whom a mode's correlation depends."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.connections import ConnectionGraph

_MAX_REMOVED_COUNT, _MIN_RELATIVE_DROP = 5, 0.25
_MIN_FRACTION, _GAUSSIAN_MARGIN = 0.25, 2.0


@dataclass(frozen=True)
class Influence:
    """A correlation with and without some rows."""

    rows: NDArray[np.intp]
    r: float
    r_without_rows: float


def standardize_scores(values: Floats) -> Floats:
    """Return `values` centred and scaled to length 1."""
    centered = values - values.mean()
    return centered / (np.linalg.norm(centered) or 1.0)


def count_removed_rows(row_count: int) -> int:
    """Return the number of rows that `find_influential_rows` removes."""
    return min(_MAX_REMOVED_COUNT, max(1, row_count // 50))


def _compute_products(scores: Mapping[str, Floats], links: ConnectionGraph) -> Floats:
    """Return each row's term of the mean correlation over the linked pairs."""
    units = {view: standardize_scores(values) for view, values in scores.items()}
    return np.mean([units[first] * units[second] for first, second in links.pairs], axis=0)


def _measure_influence(
    scores: Mapping[str, Floats], links: ConnectionGraph, rows: NDArray[np.intp]
) -> Influence:
    remaining = {view: np.delete(values, rows) for view, values in scores.items()}
    return Influence(rows, *(_compute_products(part, links).sum() for part in (scores, remaining)))


def find_influential_rows(scores: Mapping[str, Floats], links: ConnectionGraph) -> Influence | None:
    """Return the few rows without which the correlation falls more than in Gaussian data."""
    products = _compute_products(scores, links)
    r, row_count = products.sum(), len(products)
    squares = np.mean([standardize_scores(values) ** 2 for values in scores.values()], axis=0)
    count = count_removed_rows(row_count)
    influence = _measure_influence(scores, links, np.argsort(r * squares - products)[:count])
    gaussian_drop = count * np.log(row_count) / row_count * (1 - r**2)
    min_drop = max(_MIN_RELATIVE_DROP * r, 1.5 * gaussian_drop)
    return influence if r > 0 and r - influence.r_without_rows > min_drop else None


def find_dominant_group(
    scores: Mapping[str, Floats], links: ConnectionGraph, group_codes: NDArray[np.intp]
) -> Influence | None:
    """Return the rows of a subject or group that contributes over a quarter of the covariance.

    This is for in-sample scores. Held-out scores hide a single outlier, because the model that
    scores it was fitted without it.
    """
    products = _compute_products(scores, links)
    totals, sizes, r = np.bincount(group_codes, products), np.bincount(group_codes), products.sum()
    # The largest of m products of Gaussian scores is about (1 + r) log m.
    gaussian_maxima = (1 + r) * np.log(len(sizes)) * sizes / len(products)
    excess = totals - np.maximum(_MIN_FRACTION * r, _GAUSSIAN_MARGIN * gaussian_maxima)
    if r <= 0 or excess.max() <= 0:
        return None
    return _measure_influence(scores, links, np.flatnonzero(group_codes == excess.argmax()))
