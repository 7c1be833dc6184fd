"""A sample-size curve, and the sizes from which it replicates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtrit

from covary.backend.arrays import Floats
from covary.core.results import Result, build_feature_table
from covary.inference.dropped_features import DROPPED
from covary.nulls.distribution import ALPHA

MIN_POWER, MIN_SIMILARITY = 0.8, 0.85
"""The power at which the correlation replicates, and the similarity at which loadings do."""


@dataclass(frozen=True, eq=False)
class CohortCurve:
    """One cohort's fits. Correlations and similarities are (repeats, sizes, modes)."""

    n_subjects: int
    test_count: float
    sizes: NDArray[np.intp]
    features: dict[str, pd.Index]
    train_correlations: Floats
    test_correlations: Floats
    null_train_correlations: Floats
    null_test_correlations: Floats
    similarity: dict[str, Floats]
    """By view: the absolute cosine with the loadings of a separate fit to the held-out half."""
    loading_moments: dict[str, Floats]
    """By view, (real and null, mean and mean square, sizes, features, modes), of the loadings."""
    is_degenerate: NDArray[np.bool_]

    @cached_property
    def null_standard_deviation(self) -> Floats:
        """(modes,): the SD of a held-out correlation if the views are unrelated."""
        return np.maximum(
            np.sqrt(np.mean(self.null_test_correlations**2, axis=(0, 1))), self.test_count**-0.5
        )

    @cached_property
    def power(self) -> Floats:
        """(sizes, modes): the probability that a new sample of the same size confirms a fit.

        The held-out half already contributes part of that sample's variance, so only the remainder
        is added. The size at which a cohort replicates therefore does not depend on the cohort's
        size.
        """
        ratio = np.maximum(self.test_count / self.sizes, 1)[:, None]
        z_excess = (
            np.arctanh(np.clip(self.test_correlations, -0.999, 0.999))
            / self.null_standard_deviation
        )
        z_excess -= ndtri(1 - ALPHA) * np.sqrt(ratio)
        return np.mean(ndtr(z_excess / np.sqrt(np.maximum(ratio - 1, 1e-12))), axis=0)

    @cached_property
    def replication_masks(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """(sizes, modes) twice: whether the correlation, and loadings, replicate from a size on."""
        correlation = _is_met_from_size_on(self.power >= MIN_POWER)
        min_similarity = np.min(
            [values.mean(axis=0) for values in self.similarity.values()], axis=0
        )
        return correlation, _is_met_from_size_on(min_similarity >= MIN_SIMILARITY) & correlation[
            :, : min_similarity.shape[1]
        ]

    def summarize_loadings(self, view: str) -> dict[str, NDArray[Any]]:
        """Return (sizes, features, modes) arrays: mean, SD, 95% null band and significance."""
        (mean, square), (null_mean, null_square) = self.loading_moments[view]
        repeat_count = len(self.test_correlations)
        standard_deviation, null_standard_deviation = (
            np.sqrt(np.maximum(second - first**2, 0) * repeat_count / max(1, repeat_count - 1))
            for first, second in ((mean, square), (null_mean, null_square))
        )
        half_width = np.full_like(mean, 2.0)
        if repeat_count > 1:
            half_width = (
                stdtrit(repeat_count - 1, 1 - ALPHA / 2)
                * np.sqrt(1 + 1 / repeat_count)
                * null_standard_deviation
            )
        is_replicated = self.replication_masks[0][:, None, : mean.shape[-1]]
        return {
            "loading": mean,
            "sd": standard_deviation,
            "null_low": np.maximum(null_mean - half_width, -1),
            "null_high": np.minimum(null_mean + half_width, 1),
            "significant": (np.abs(mean - null_mean) > half_width + 1e-9) & is_replicated,
        }

    def find_dropped_features(self, view: str) -> NDArray[np.bool_]:
        """Return (sizes, features): whether a feature is dropped or constant in all fits of a
        size.
        """
        return ~self.loading_moments[view][0, 1].any(axis=-1)

    def tabulate_fits(self) -> pd.DataFrame:
        """Return one row per size, repeat and mode."""
        repeat_count, _, mode_count = self.test_correlations.shape
        levels = [self.sizes, range(1, repeat_count + 1), range(1, mode_count + 1)]
        columns = {
            "r_train": self.train_correlations,
            "r_test": self.test_correlations,
            "inflation": self.train_correlations - self.test_correlations,
            "r_train_null": self.null_train_correlations,
            "r_test_null": self.null_test_correlations,
        }
        index = pd.MultiIndex.from_product(levels, names=["size", "repeat", "mode"])
        return pd.DataFrame(
            {n: v.swapaxes(0, 1).ravel() for n, v in columns.items()}, index
        ).reset_index()

    def tabulate_summary(self) -> pd.DataFrame:
        """Return one row per size and mode."""
        mode_count = self.test_correlations.shape[-1]
        low, high = np.quantile(self.test_correlations, [0.025, 0.975], axis=0)
        columns: dict[str, NDArray[Any]] = {
            "r_train": self.train_correlations.mean(axis=0),
            "r_test": self.test_correlations.mean(axis=0),
            "inflation": np.mean(self.train_correlations - self.test_correlations, axis=0),
            "r_test_low": low,
            "r_test_high": high,
            "r_train_null": self.null_train_correlations.mean(axis=0),
            "r_test_null_high": np.quantile(self.null_test_correlations, 1 - ALPHA, axis=0),
            "power": self.power,
        }
        for view, similarities in self.similarity.items():
            pad_widths = [(0, 0), (0, mode_count - similarities.shape[-1])]
            columns[f"similarity_{view}"] = np.pad(
                similarities.mean(axis=0), pad_widths, constant_values=np.nan
            )
        columns["n_forced"] = np.repeat(self.is_degenerate.sum(axis=0)[:, None], mode_count, axis=1)
        index = pd.MultiIndex.from_product(
            [self.sizes, range(1, mode_count + 1)], names=["size", "mode"]
        )
        return pd.DataFrame({name: v.ravel() for name, v in columns.items()}, index).reset_index()

    def tabulate_features(self) -> pd.DataFrame:
        """Return one row per size, view, feature and mode."""
        columns_by_view = {view: self.summarize_loadings(view) for view in self.features}
        for view, columns in columns_by_view.items():
            is_dropped = np.broadcast_to(
                self.find_dropped_features(view)[..., None], columns["loading"].shape
            )
            for name in ("loading", "sd", "null_low", "null_high"):
                columns[name] = np.where(is_dropped, np.nan, columns[name])
            columns |= {"significant": columns["significant"] & ~is_dropped, DROPPED: is_dropped}
        tables = {
            size: build_feature_table(
                self.features,
                {
                    v: {n: x[index] for n, x in arrays.items()}
                    for v, arrays in columns_by_view.items()
                },
            )
            for index, size in enumerate(self.sizes)
        }
        return _concatenate_tables(tables, "size")

    def tabulate_smallest_sizes(self) -> pd.DataFrame:
        """Return one row per mode that has loadings."""
        correlation, loadings = self.replication_masks
        has_significant = [
            self.summarize_loadings(view)["significant"].any(axis=1) for view in self.features
        ]
        conditions = {
            "correlation": correlation[:, : loadings.shape[1]],
            "loadings": loadings,
            "significant_loadings": _is_met_from_size_on(np.all(has_significant, axis=0)),
        }
        columns = {
            name: pd.array(
                [self.sizes[mask][0] if mask.any() else None for mask in is_met.T], "Int64"
            )
            for name, is_met in conditions.items()
        }
        modes = np.arange(1, loadings.shape[1] + 1)
        return pd.DataFrame({"mode": modes, **columns, "largest_tried": self.sizes[-1]})


def _is_met_from_size_on(is_met: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.logical_and.accumulate(is_met[::-1], axis=0)[::-1]


def _concatenate_tables(tables: dict[Any, pd.DataFrame], key_name: str) -> pd.DataFrame:
    return pd.concat(tables, names=[key_name]).reset_index(level=0).reset_index(drop=True)


@dataclass(frozen=True, repr=False, eq=False)
class CurveResult(Result):
    """The outcome of `sample_size_curve`."""

    cohorts: dict[str, CohortCurve]
    seed: int

    def _tabulate_cohorts(
        self, tabulate_cohort: Callable[[CohortCurve], pd.DataFrame]
    ) -> pd.DataFrame:
        return _concatenate_tables(
            {name: tabulate_cohort(curve) for name, curve in self.cohorts.items()}, "cohort"
        )

    @property
    def n_resamples(self) -> int:
        """The number of repeats."""
        return len(next(iter(self.cohorts.values())).test_correlations)

    def to_frame(self) -> pd.DataFrame:
        """`cohort, size, repeat, mode, r_train, r_test`, their `inflation`, and their nulls."""
        return self._tabulate_cohorts(CohortCurve.tabulate_fits)

    @property
    def summary(self) -> pd.DataFrame:
        """By cohort, size and mode: mean correlations, `power`, and each view's `similarity`."""
        return self._tabulate_cohorts(CohortCurve.tabulate_summary)

    @property
    def loadings(self) -> pd.DataFrame:
        """By cohort, size, view, feature and mode: mean loading, null band, significance.

        A feature that all fits of a size filtered out, or found constant, is `dropped` there.
        """
        return self._tabulate_cohorts(CohortCurve.tabulate_features)

    @property
    def smallest(self) -> pd.DataFrame:
        """By cohort and mode, the size from which the `correlation`, and the `loadings`, replicate.

        `significant_loadings` is the size from which both views have one. Missing means no size.
        """
        return self._tabulate_cohorts(CohortCurve.tabulate_smallest_sizes)

    def _format_title(self) -> str:
        return (
            f"Smallest sizes that replicate, from {self.n_resamples:,} repeats (seed {self.seed}). "
            "See also .summary, .loadings and .to_frame()."
        )

    def _build_display_table(self) -> pd.DataFrame:
        return self.smallest
