"""Second moments of lagged time series, computed without a column for each lag."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.validation import validate_count

type Lags = NDArray[np.intp]
"""At a lag of k, row t holds sample t - k."""

MAX_LAG_COUNT, _CHUNK_ELEMENT_COUNT = 2_000, 2**17


def parse_lags(name: str, value: Any, is_symmetric: bool = False) -> Lags:
    """Return the sorted lags. An integer k means 0 to k, or -k to k if `is_symmetric`."""
    if not isinstance(value, list | tuple | range | np.ndarray):
        max_lag = validate_count(
            f"{name}, in samples,", value, 0, MAX_LAG_COUNT // (1 + is_symmetric)
        )
        return np.arange(-max_lag * is_symmetric, max_lag + 1)
    validate_count(f"The number of {name}", len(value), maximum=MAX_LAG_COUNT)
    return np.unique(
        [validate_count(f"Each of {name}, in samples,", lag, -(10**9), 10**9) for lag in value]
    )


def center_segment(segment: Floats) -> Floats:
    """Return `segment` minus its mean. A constant channel becomes exactly zero."""
    centered = segment - segment[0]
    centered -= centered.mean(axis=0)
    return centered


def convolve_segment(segment: Floats, lags: Lags, filters: Floats) -> Floats:
    """Apply `filters` of shape (lags, channels, outputs), and return (samples, outputs).

    Samples outside `segment` count as 0.
    """
    output, n = np.zeros((len(segment), filters.shape[2])), len(segment)
    for lag, coefficients in zip(lags, filters, strict=True):
        if abs(lag) < n:
            output[max(lag, 0) : n + min(lag, 0)] += (
                segment[max(-lag, 0) : n - max(lag, 0)] @ coefficients
            )
    return output


class LagEmbedding:
    """The centred trials of several views, concatenated with zero padding between them.

    The valid rows are the samples whose lags from `min_lag` to `max_lag` all lie within the trial.
    Summed over all samples, the product of two lagged copies depends only on the difference of
    their lags. Each difference is therefore multiplied once, and the products of the few rows at
    the edges of the trials are then subtracted.
    """

    def __init__(self, views: Sequence[Sequence[Floats]], min_lag: int, max_lag: int) -> None:
        start_margin, end_margin = max(max_lag, 0), max(-min_lag, 0)
        trial_indices = [
            i for i, trial in enumerate(views[0]) if len(trial) > start_margin + end_margin
        ]
        lengths = np.array([len(views[0][i]) for i in trial_indices], int)
        padding = start_margin + end_margin
        if not trial_indices:
            raise InputError(
                f"The lags span {padding:,} samples, but the longest trial or fold has "
                f"{max(map(len, views[0])):,}."
            )
        starts = 2 * padding + np.cumsum(lengths + padding) - lengths - padding
        self._padded_views = [
            np.zeros((starts[-1] + lengths[-1] + 2 * padding, trials[0].shape[1]))
            for trials in views
        ]
        is_valid_row = np.zeros(len(self._padded_views[0]), bool)
        for i, start, length in zip(trial_indices, starts, lengths, strict=True):
            is_valid_row[start + start_margin : start + length - end_margin] = True
            for padded_view, view in zip(self._padded_views, views, strict=True):
                centered = padded_view[start : start + length]
                np.subtract(view[i], view[i][0], out=centered)
                centered -= np.ones(length) @ centered / length
        self._rows = np.flatnonzero(is_valid_row)
        self._edge_rows = padding + np.flatnonzero(
            ~is_valid_row[padding : len(is_valid_row) - padding]
        )
        self.row_count, self._padding = len(self._rows), padding
        self._product_cache: dict[tuple[int, int], dict[int, Floats]] = {}

    def _build_lagged_rows(self, rows: NDArray[np.intp], lags: Sequence[Lags]) -> Floats:
        """Return the lagged columns of all views at `rows`, followed by a column of ones."""
        lagged_views = zip(self._padded_views, lags, strict=True)
        blocks = [
            table[rows[:, None] - view_lags].reshape(len(rows), -1)
            for table, view_lags in lagged_views
        ]
        return np.hstack([*blocks, np.ones((len(rows), 1))])

    def _compute_gram_of_rows(self, rows: NDArray[np.intp], lags: Sequence[Lags]) -> Any:
        chunks = (
            self._build_lagged_rows(rows[i : i + 4_096], lags) for i in range(0, len(rows), 4_096)
        )
        return sum(chunk.T @ chunk for chunk in chunks)

    def _compute_cross_products(self, a: int, b: int, delays: list[int]) -> Floats:
        """Return the cross-products of view `a` with view `b` delayed by each of `delays`."""
        wide_view, narrow_view = self._padded_views[a], self._padded_views[b]
        if (wide_view.shape[1], a) < (narrow_view.shape[1], b):
            return self._compute_cross_products(b, a, [-delay for delay in delays]).mT
        cache = self._product_cache.setdefault((a, b), {})
        new_delays = np.array(
            [
                delay
                for delay in delays
                if delay not in cache and (a != b or delay >= 0 or -delay not in delays)
            ],
            int,
        )
        if len(new_delays):
            # The narrower view is lagged chunk by chunk, so that the wider view is read only once.
            chunk_length = max(64, _CHUNK_ELEMENT_COUNT // (len(new_delays) * narrow_view.shape[1]))
            products = 0
            for start in range(self._padding, len(wide_view) - self._padding, chunk_length):
                rows = np.arange(start, min(start + chunk_length, len(wide_view) - self._padding))
                if len(new_delays) == 1:
                    lagged = narrow_view[start - new_delays[0] : start - new_delays[0] + len(rows)]
                else:
                    lagged = narrow_view.take(rows[:, None] - new_delays, axis=0).reshape(
                        len(rows), -1
                    )
                products += wide_view[start : start + len(rows)].T @ lagged
            cache.update(
                zip(
                    new_delays.tolist(),
                    np.hsplit(np.asarray(products), len(new_delays)),
                    strict=True,
                )
            )
        return np.array([cache[delay] if delay in cache else cache[-delay].T for delay in delays])

    def _compute_gram_block(self, a: int, b: int, lags: Sequence[Lags]) -> Floats:
        delays, delay_indices = np.unique(lags[b] - lags[a][:, None], return_inverse=True)
        products = self._compute_cross_products(a, b, delays.tolist())
        block = products[delay_indices.reshape(len(lags[a]), -1)].swapaxes(1, 2)
        return block.reshape(len(lags[a]) * block.shape[1], -1)

    def precompute_products(self, lags: Sequence[Lags]) -> None:
        """Cache the two views' cross-products at all `lags` in one pass, for `compute_gram`."""
        if len(self._edge_rows) < self.row_count:
            self._compute_cross_products(0, 1, np.unique(lags[1] - lags[0][:, None]).tolist())

    def compute_gram(self, lags: Sequence[Lags]) -> Floats:
        """Return the Gram matrix of all views' lagged columns and a final column of ones."""
        if len(self._edge_rows) >= self.row_count:
            return self._compute_gram_of_rows(self._rows, lags)
        view_indices = range(len(lags))
        gram = np.pad(
            np.block(
                [[self._compute_gram_block(a, b, lags) for b in view_indices] for a in view_indices]
            ),
            (0, 1),
        )
        gram -= self._compute_gram_of_rows(self._edge_rows, lags)
        gram[-1, -1] = self.row_count
        return gram


def convert_gram_to_covariance(gram: Floats) -> Floats:
    """Return the covariance matrix for a result of `LagEmbedding.compute_gram`, or for a stack."""
    row_count, column_sums = gram[..., -1:, -1:], gram[..., :-1, -1:]
    scatter = gram[..., :-1, :-1] - column_sums * column_sums.mT / row_count
    return scatter / np.maximum(row_count - 1, 1)


def split_into_folds(
    views: Sequence[Sequence[Floats]],
    fold_count: int,
    lag_range: tuple[int, int],
    keeps_trials_intact: bool = True,
) -> list[list[list[Floats]]]:
    """Return the segments by fold and view, omitting trials that are too short for `lag_range`.

    A fold consists of consecutive trials, or of contiguous blocks of them if there is only one
    trial or `keeps_trials_intact` is false.
    """
    margin = max(lag_range[1], 0) + max(-lag_range[0], 0)
    trial_indices = [i for i, trial in enumerate(views[0]) if len(trial) > margin + 1] or [0]
    views = [[view[i] for i in trial_indices] for view in views]
    if len(trial_indices) == 1 or not keeps_trials_intact:
        sample_count = sum(map(len, views[0]))
        block_counts = [
            min(len(trial), max(1, round(fold_count * len(trial) / sample_count)))
            for trial in views[0]
        ]
        views = [
            [
                block
                for trial, n in zip(view, block_counts, strict=True)
                for block in np.array_split(trial, n)
            ]
            for view in views
        ]
    folds = np.array_split(np.arange(len(views[0])), min(fold_count, len(views[0])))
    return [[[view[i] for i in fold] for view in views] for fold in folds]
