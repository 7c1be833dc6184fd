"""Train-test splits that keep groups intact and sample every stratum in proportion."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.diagnostics import emit_warning, is_inside_resample
from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name
from covary.data.splitter import StratifiedGroups, assign_folds
from covary.data.views import Views
from covary.resampling.buckets import build_bucket_weights, count_buckets
from covary.resampling.streams import RandomStream, draw_random_orders, draw_random_words
from covary.samples.buckets import BucketWeights
from covary.samples.draws import DrawBatch, Masks

_MIN_SUBJECT_COUNT = 3
"""A correlation of fewer subjects is always 1, -1 or undefined."""
_MIN_PART_BUCKET_COUNT = 10
"""A training or test set of fewer buckets would round `test_size` too coarsely."""


def count_split_buckets(data: Views, test_size: float) -> int:
    """Return `count_buckets`, or 0 if the training or the test set would have too few buckets."""
    bucket_count = count_buckets(data)
    test_count = round(test_size * bucket_count)
    has_enough = min(test_count, bucket_count - test_count) >= _MIN_PART_BUCKET_COUNT
    return bucket_count if has_enough else 0


def _validate_test_size(test_size: object) -> None:
    if not isinstance(test_size, int | float | np.floating) or not 0 < test_size < 1:
        raise InputError(f"test_size must be a fraction between 0 and 1, not {test_size!r}.")


def _check_part_sizes(data: Views, test_count: float, test_size: float) -> None:
    if min(test_count, len(data) - test_count) < _MIN_SUBJECT_COUNT:
        raise InputError(
            f"test_size={test_size:g} with {len(data)} {data.row_noun}s leaves fewer than "
            f"{_MIN_SUBJECT_COUNT} in the training or test set, too few for a correlation. "
            "Change test_size."
        )


class DistanceSampler:
    """Splits of regions: those nearest to a source region train, and the farthest ones test.

    Every region is a source in turn, or a random `max_count` of them (Hansen et al. 2022).
    """

    def __init__(self, data: Views, test_size: float, seed: int, max_count: int) -> None:
        _validate_test_size(test_size)
        self._points = np.asarray(data.coordinates)
        self._train_count = int((1 - test_size) * len(data) + 1e-9)
        _check_part_sizes(data, len(data) - self._train_count, test_size)
        classes = np.zeros(len(data), np.intp)
        (order,) = draw_random_orders(seed, RandomStream.SPLITS, range(1), classes)
        self.source_rows = np.sort(order[:max_count])

    def draw_splits(self, batch: range) -> DrawBatch:
        """Return the training sets with their test sets."""
        sources = self._points[self.source_rows[batch.start : batch.stop]]
        distances = np.linalg.norm(sources[:, None] - self._points, axis=-1)
        ranks = np.argsort(np.argsort(distances, axis=1, kind="stable"), axis=1)
        return DrawBatch.from_splits(ranks >= self._train_count)


class SplitSampler:
    """An indexed sequence of random train-test splits."""

    def __init__(
        self,
        data: Views,
        test_size: float,
        seed: int,
        stream: RandomStream = RandomStream.SPLITS,
        allow_larger_test: bool = False,
    ) -> None:
        _validate_test_size(test_size)
        self._seed, self._groups, self._strata = seed, data.group_codes(), data.get_group_strata()
        self._stream = stream
        self._is_time_series = data.is_time_series
        group_count = len(self._strata)
        if allow_larger_test:  # very small samples need a larger fraction
            test_size = min(0.5, max(test_size, _MIN_SUBJECT_COUNT / max(1, len(data))))
        if group_count < 2:
            raise InputError("All subjects are in one group, so none can be held out.")
        self._test_group_count = min(group_count - 1, max(1, round(test_size * group_count)))
        test_count = len(data) * self._test_group_count / group_count
        _check_part_sizes(data, test_count, test_size)
        self._bucket_count = count_split_buckets(data, test_size)
        self._test_bucket_count = round(test_size * self._bucket_count)

    @property
    def sequence_id(self) -> Hashable:
        """Samplers of the same data draw the same splits if this is equal."""
        counts = self._test_group_count, self._bucket_count, self._test_bucket_count
        return self._seed, self._stream, counts

    def draw_batch(self, batch: range) -> Masks:
        """Return the masks of the test rows, (batch, subjects)."""
        drawn = self._draw_test_sets(batch)
        return drawn.expand_to_rows() if isinstance(drawn, BucketWeights) else drawn

    def draw_splits(self, batch: range) -> DrawBatch:
        """Return the training sets with their test sets."""
        return DrawBatch.from_splits(self._draw_test_sets(batch))

    def draw_halves(self, batch: range) -> DrawBatch:
        """Return the test sets, followed by their complements, as training sets."""
        return DrawBatch.from_halves(self._draw_test_sets(batch))

    def _draw_test_sets(self, batch: range) -> Masks | BucketWeights:
        return self._draw_buckets(batch) if self._bucket_count else self._draw_groups(batch)

    def _draw_buckets(self, batch: range) -> BucketWeights:
        """Take one bucket from each run of consecutive ones, which keeps strata in proportion."""
        count = self._bucket_count
        drawn_count = min(self._test_bucket_count, count - self._test_bucket_count)
        bounds = np.arange(drawn_count + 1) * count // drawn_count
        words = draw_random_words(self._seed, RandomStream.BUCKET_WEIGHTS, batch, drawn_count + 1)
        offsets = (words % np.append(np.diff(bounds), count).astype(np.uint64)).astype(np.intp)
        positions = (bounds[:-1] + offsets[:, :-1] + offsets[:, -1:]) % count
        draws_test_set = drawn_count == self._test_bucket_count
        is_test = np.full((len(batch), count), not draws_test_set)
        np.put_along_axis(is_test, positions, draws_test_set, axis=1)
        return build_bucket_weights(
            self._seed, self._stream, batch, is_test, self._strata, self._groups
        )

    def _draw_groups(self, batch: range) -> Masks:
        group_count = len(self._strata)
        orders = draw_random_orders(self._seed, self._stream, batch, self._strata)
        # Systematic sampling from a random start represents every stratum in proportion.
        start = draw_random_words(self._seed, RandomStream.STARTS, batch, 1) % np.uint64(
            group_count
        )
        positions = (
            np.arange(self._test_group_count) * group_count + start.astype(np.int64)
        ) // self._test_group_count
        if self._is_time_series:  # one contiguous block of time, which may wrap around
            orders = (np.arange(group_count) + orders[:, :1] + start.astype(np.int64)) % group_count
            positions = np.tile(np.arange(self._test_group_count), (len(batch), 1))
        is_test = np.zeros(orders.shape, dtype=bool)
        np.put_along_axis(is_test, np.take_along_axis(orders, positions, axis=1), True, axis=1)
        if self._test_group_count < _MIN_SUBJECT_COUNT:
            for row, order in zip(is_test, orders, strict=True):
                self._extend_test_set(row, order)
        return is_test.take(self._groups, axis=1)

    def _extend_test_set(self, is_test: NDArray[np.bool_], order: NDArray[np.int64]) -> None:
        """Add groups to `is_test` in place, until the test set has enough subjects."""
        sizes = np.bincount(self._groups)
        for group in order:
            if sizes @ is_test < _MIN_SUBJECT_COUNT <= sizes @ ~is_test - sizes[group]:
                is_test[group] = True


class FoldSampler:
    """Repeated k-fold splits of whole groups, indexed consecutively across repeats."""

    def __init__(self, data: StratifiedGroups, fold_count: int, seed: int) -> None:
        self._seed, self._groups, self._strata = seed, data.group_codes(), data.get_group_strata()
        if len(self._strata) < fold_count and not is_inside_resample():
            raise InputError(
                f"{fold_count} folds require at least {fold_count} groups or subjects, but the "
                f"data have {len(self._strata)}."
            )
        self.fold_count = fold_count

    def draw_batch(self, batch: range) -> NDArray[np.bool_]:
        """Return the masks of each fold's rows, (batch, subjects)."""
        repeats = range(batch.start // self.fold_count, (batch.stop - 1) // self.fold_count + 1)
        orders = draw_random_orders(self._seed, RandomStream.FOLDS, repeats, self._strata)
        folds = assign_folds(orders, self.fold_count)
        repeat, fold = np.divmod(batch, self.fold_count)
        return (folds[repeat - repeats.start] == fold[:, None]).take(self._groups, axis=1)


def resolve_labels(data: Views, labels: Any, parameter_name: str) -> pd.Series:
    """Return one label per subject. A string names a confound, stratum or group column."""
    if isinstance(labels, str):
        tables = [*data.confounds.values(), data.strata, data.groups]
        columns = {name: t[name] for t in tables if t is not None for name in t.columns}
        if labels not in columns:  # column names are case-insensitive
            labels = next((n for n in columns if str(n).lower() == labels.lower()), labels)
        if labels not in columns:
            hint = suggest_name(labels, columns) if columns else "Give one label per subject."
            raise InputError(f"{parameter_name} names {labels!r}, which is not a confound. {hint}")
        labels = columns[labels]
    return data.align_table(labels, parameter_name).iloc[:, 0]


class SiteSampler:
    """Leave-one-site-out splits. A group that spans sites is assigned to its first member's
    site.
    """

    def __init__(self, data: Views, sites: Any) -> None:
        labels = resolve_labels(data, sites, "leave_out")
        if labels[data.get_complete_confound_mask()].isna().any():
            raise InputError(
                f"leave_out has no value for {format_list(data.index[labels.isna()])}."
            )
        groups = data.group_codes()
        group_first_rows = np.unique(groups, return_index=True)[1][groups]
        self._codes, names = pd.factorize(labels.to_numpy()[group_first_rows], sort=True)
        sizes = np.bincount(self._codes[self._codes >= 0])
        # Each term with a slope per level takes a degree of freedom from a left-out site.
        min_size = _MIN_SUBJECT_COUNT + max(
            sum(term.has_level_slopes for term in data.get_terms(view)) for view in data.names
        )
        self._test_sites = np.flatnonzero(
            (sizes >= min_size) & (sizes <= len(data) - _MIN_SUBJECT_COUNT)
        )
        if not len(self._test_sites):
            raise InputError(
                f"leave_out needs several sites with at least {min_size} subjects each."
            )
        if len(small_sites := names[sizes < min_size]):
            emit_warning(
                f"Sites with under {min_size} subjects are never left out: "
                f"{format_list(small_sites)}."
            )
        self.sizes = pd.Series(sizes, pd.Index(names, name="site"), name="n").iloc[self._test_sites]

    def draw_splits(self, batch: range) -> DrawBatch:
        """Return the training sets, each with one site as its test set."""
        sites = self._test_sites[batch.start : batch.stop, None]
        return DrawBatch.from_splits(sites == self._codes)

    def splits_any_level(self, level_codes: NDArray[np.intp]) -> bool:
        """Return whether the subjects of some level belong to more than one site."""
        return bool(pd.Series(self._codes).groupby(level_codes).nunique().max() > 1)
