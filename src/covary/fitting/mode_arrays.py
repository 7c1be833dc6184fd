"""The arrays that describe the modes of one fit or of a batch, and the keys that name them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from covary.backend.arrays import Array, Floats, get_namespace
from covary.linalg.column_chunks import ColumnChunks

type ModeArrays = dict[tuple[str, str], Array]
"""By quantity and view, (..., features, modes). Quantities of all views have the view ""."""

QUANTITIES = ("weight", "loading", "cross_loading")
PREPROCESSED_WEIGHT = "preprocessed_weight"
VARIATES = "variates"
"""The quantity of a view's (..., subjects, modes) scores."""
VARIATE_CORRELATION = "variate_correlation"
"""The quantity of a view's (..., modes, modes) correlations between its variates."""
CORRELATION, SINGULAR_VALUE = ("correlation", ""), ("singular_value", "")
"""(..., modes): the training variates' mean correlation and covariance over connected pairs."""
METRIC_TERMS = "metric_terms"
"""The quantity of `stack_metric_terms`, for a view whose shrinkage each resample chooses."""
IS_DEGENERATE = ("is_degenerate", "")
"""(...): whether a correlation is 1 by construction."""


@dataclass(frozen=True)
class StreamedArray:
    """A (batch, features, modes) array of a wide view, computed a few features at a time."""

    factors: tuple[Floats, ...]
    """Small arrays (batch, ..., modes), from which `expand` computes the chunks."""
    expand: Callable[..., ColumnChunks]

    def map_factors(self, function: Callable[[Floats], Floats]) -> Self:
        """Return the array that results from applying `function` to each factor."""
        return replace(self, factors=tuple(map(function, self.factors)))


def iterate_chunks(values: Array) -> ColumnChunks:
    """Yield the column slices of a dense or streamed array, each with (batch, modes, features)."""
    if isinstance(values, StreamedArray):
        return values.expand(*values.factors)
    return iter([(slice(None), values.mT)])


def _concatenate_values(parts: list[Array]) -> Array:
    if not isinstance(parts[0], StreamedArray):
        return get_namespace(parts[0]).concat(parts)

    def concatenate_chunks() -> ColumnChunks:
        for chunks in zip(*map(iterate_chunks, parts), strict=True):
            yield chunks[0][0], get_namespace(chunks[0][1]).concat([chunk for _, chunk in chunks])

    return StreamedArray((), concatenate_chunks)


def concatenate_arrays(parts: Sequence[ModeArrays]) -> ModeArrays:
    """Join the arrays of consecutive batches. Joined streamed arrays can only be iterated."""
    if len(parts) == 1:
        return parts[0]
    return {key: _concatenate_values([part[key] for part in parts]) for key in parts[0]}


def stack_arrays(parts: Iterable[ModeArrays]) -> ModeArrays:
    """Join the arrays of single fits into those of a batch."""
    fits = list(parts)
    return {key: np.stack([fit[key] for fit in fits]) for key in fits[0]}


def stack_metric_terms(variances: Floats, shrinkage: Floats | float) -> Floats:
    """Return (..., 2, modes): a'Σa, which is `variances`, and a'a, if a'((1 - s)Σ + sI)a = 1."""
    return np.stack([variances, np.maximum(0, 1 - (1 - shrinkage) * variances) / shrinkage], -2)


def select_matching_targets(reference: ModeArrays) -> ModeArrays:
    """Return the weights and loadings of `reference`, by which modes are matched to it."""
    return {key: values for key, values in reference.items() if key[0] in ("weight", "loading")}
