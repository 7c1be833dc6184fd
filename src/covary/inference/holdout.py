"""Held-out correlations from repeated train-test splits, with all steps refitted in each."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.results import Result, build_mode_index
from covary.core.seeds import RandomState, resolve_seed
from covary.data.connections import ConnectionGraph
from covary.data.views import Views
from covary.execution import resampling_job, run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.arrangement import arrange_data, arrange_for_sites
from covary.fitting.engine import (
    FitOptions,
    Output,
    SampleSource,
    count_degenerate_fits,
    fit_batch,
)
from covary.fitting.mode_arrays import CORRELATION, IS_DEGENERATE, ModeArrays
from covary.fitting.scoring import (
    COMPONENT_COUNT,
    GUIDE_CORRELATIONS,
    HELD_OUT_CORRELATION,
    HELD_OUT_COVARIANCE,
    HELD_OUT_Q2,
    PAIR_CORRELATIONS,
)
from covary.fitting.sources.selection import select_source
from covary.inference.stability.site_pooling import pool_site_correlations
from covary.resampling.splits import DistanceSampler, SiteSampler, SplitSampler

MIN_POSITIVE_FRACTION = 0.95
"""A replicable mode has a positive held-out correlation in at least this fraction of splits."""


@dataclass(frozen=True, repr=False, eq=False)
class HoldoutResult(Result):
    """The outcome of `holdout`."""

    correlations: NDArray[np.float64]
    """(splits, modes), signed. Zero where a variate did not vary among the test subjects."""
    singular_values: NDArray[np.float64]
    """(splits, modes), signed: the predicted singular values, the covariances of those variates."""
    sites: pd.Series | None
    """With `leave_out`: the size of the site that each split tested, by its name."""
    n_forced: int
    """The number of splits with too few training subjects for CCA (minimum-norm solution)."""
    test_size: float
    seed: int
    pairs: pd.DataFrame | None = None
    """With three or more views: `first, second, mode, r_holdout, share_positive`."""
    guide: pd.DataFrame | None = None
    """For a model guided by a reference or labels: `view, mode, r_holdout, share_positive`.

    Each variate is correlated with its prediction from the guide, as fitted to the training set.
    """
    pooled: pd.DataFrame | None = None
    """With `leave_out`: `mode, r_pooled, r_pooled_low, r_pooled_high`.

    This is the random-effects mean of the sites' correlations, with its 95% confidence interval.
    """
    is_by_distance: bool = False
    """Whether each split tested the regions that are farthest from a source region."""
    q2: NDArray[np.float64] | None = None
    """For `PLSRegression`, (splits, components): Q² of the prediction from the first k components.

    With "auto", no column uses more components than its split chose, and the last uses all of them.
    """
    component_counts: NDArray[np.intp] | None = None
    """For `PLSRegression`, (splits,): the number of components in each split's fit."""

    @property
    def n_resamples(self) -> int:
        """The number of splits."""
        return len(self.correlations)

    def to_frame(self) -> pd.DataFrame:
        """Return by mode the mean, the middle 95% of the splits, and the fraction that is positive.

        Splits overlap, so that range is not a confidence interval. With `leave_out`, the table also
        has the columns of `pooled`, whose limits are one.
        """
        low, high = np.quantile(self.correlations, [0.025, 0.975], axis=0)
        columns = {
            "r_holdout": self.correlations.mean(axis=0),
            "r_holdout_low": low,
            "r_holdout_high": high,
            "share_positive": np.mean(self.correlations > 0, axis=0),
            "singular_value_holdout": self.singular_values.mean(axis=0),
        }
        if self.q2 is not None:
            q2_low, q2_high = np.quantile(self.q2, [0.025, 0.975], axis=0)
            columns |= {"q2": self.q2.mean(axis=0), "q2_low": q2_low, "q2_high": q2_high}
        table = pd.DataFrame(columns, build_mode_index(len(low))).reset_index()
        return table if self.pooled is None else self.pooled.merge(table, on="mode")

    def by_site(self) -> pd.DataFrame:
        """Return the table `site, n, mode, r_holdout`. This requires `leave_out`."""
        if self.sites is None:
            raise InputError(
                "by_site requires a result of holdout with leave_out, but it was None."
            )
        mode_count = self.correlations.shape[1]
        table = self.sites.repeat(mode_count).reset_index()
        modes = np.tile(build_mode_index(mode_count), len(self.sites))
        return table.assign(mode=modes, r_holdout=self.correlations.ravel())

    def _format_title(self) -> str:
        if self.sites is not None:
            return f"Held-out correlations: each of {len(self.sites):,} sites left out in turn"
        return (
            f"Held-out correlations: {self.n_resamples:,} splits, each testing on "
            f"{'the farthest ' * self.is_by_distance}{self.test_size:.0%} (seed {self.seed})"
        )


@resampling_job()
def holdout(
    model: Any,
    data: Views,
    *,
    n_resamples: int | None = None,
    test_size: float = 0.2,
    leave_out: Any = None,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
    device: str | None = None,
) -> HoldoutResult:
    """Fit to a training set and correlate the variates in the test set, for many splits.

    Groups are not split, and each stratum is split in proportion. A confound level that only the
    test rows have is removed from their variates.

    With `coordinates`, each region in turn is the source of a split, or a random `n_resamples` of
    them. The regions nearest to the source train, and the farthest `test_size` test.

    Parameters
    ----------
    model : estimator
        It need not be fitted. Any estimator on `Views` works, such as a `Pipeline`.
    data : Views
    n_resamples : int
        By default 1,000 for CCA, PLS and ridge CCA. It is at most 100 for other estimators, for
        large wide data, and with imputation, normal scores or filters.
    test_size : float
        The fraction of the subjects, or of the groups, to hold out.
    leave_out : a confound's name, or one label per subject
        Hold out each site in turn, instead of drawing splits. The result also has a pooled
        correlation with a confidence interval.
    random_state, n_jobs
        The seed, and the number of cores. The result does not depend on `n_jobs`.
    device : "cpu" or "cuda"
        Where CCA, PLS, ridge and sparse CCA run. A GPU requires PyTorch; results are NumPy arrays.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(2000, correlations=[0.6], random_state=0).data
    >>> holdout(covary.CCA(1), data, random_state=0).correlations.mean(axis=0).round(1)
    array([0.6])
    """
    seed, site_sizes, pooled = resolve_seed(random_state), None, None
    if leave_out is None:
        data = arrange_data(model, data)
    else:
        data, sites = arrange_for_sites(model, data, leave_out)
    source = select_source(model, data)
    if data.coordinates is not None:
        regions = DistanceSampler(data, test_size, seed, source.resolve_resample_count(n_resamples))
        arrays = run_splits(source, regions, len(regions.source_rows), n_jobs, "Held-out splits")
    elif leave_out is None:
        splits = SplitSampler(data, test_size, seed)
        arrays = run_splits(
            source, splits, source.resolve_resample_count(n_resamples), n_jobs, "Held-out splits"
        )
        source.held_out_correlations = splits.sequence_id, arrays[HELD_OUT_CORRELATION]
    else:
        site_sizes, test_size = sites.sizes, sites.sizes.mean() / len(data)
        arrays = run_splits(source, sites, len(site_sizes), n_jobs, "Sites left out")
        pooled = _pool_sites(source, sites, arrays[HELD_OUT_CORRELATION])
    n_forced = count_degenerate_fits(arrays[IS_DEGENERATE], "splits")
    pairs = _summarize_by_mode(
        arrays.get(PAIR_CORRELATIONS),
        ConnectionGraph.from_connections(data.names).pairs,
        ["first", "second"],
    )
    guide = _summarize_by_mode(
        arrays.get(GUIDE_CORRELATIONS), [(view,) for view in data.names], ["view"]
    )
    return HoldoutResult(
        arrays[HELD_OUT_CORRELATION],
        arrays[HELD_OUT_COVARIANCE],
        site_sizes,
        n_forced,
        float(test_size),
        seed,
        pairs,
        guide,
        pooled,
        data.coordinates is not None,
        arrays.get(HELD_OUT_Q2),
        arrays.get(COMPONENT_COUNT),
    )


def _pool_sites(source: SampleSource, sites: SiteSampler, correlations: Any) -> pd.DataFrame:
    groups, is_scored = source.data.group_codes(), source.data.get_complete_confound_mask()
    test_masks = ~sites.draw_splits(range(len(correlations))).counts
    group_counts = np.array([len(np.unique(groups[mask & is_scored])) for mask in test_masks])
    # A model that does not report its training correlations is taken to overfit completely.
    training = np.ones(correlations.shape[1])
    with suppress(InputError):
        reported = source.get_full_fit_arrays()[CORRELATION][: len(training)]
        training[: len(reported)] = reported
    return pool_site_correlations(correlations, group_counts, training)


def _summarize_by_mode(
    correlations: Any, keys: Sequence[tuple[str, ...]], key_columns: list[str]
) -> pd.DataFrame | None:
    """Return a row for each key and mode of `correlations`, which are (splits, keys, modes)."""
    if correlations is None:
        return None
    rows = [(*key, mode) for key in keys for mode in build_mode_index(correlations.shape[-1])]
    return pd.DataFrame(rows, columns=[*key_columns, "mode"]).assign(
        r_holdout=correlations.mean(axis=0).ravel(),
        share_positive=np.mean(correlations > 0, axis=0).ravel(),
    )


def run_splits(
    source: SampleSource,
    splits: SplitSampler | SiteSampler | DistanceSampler,
    split_count: int,
    n_jobs: int | None,
    label: str,
) -> ModeArrays:
    """Fit the training set and score the test set of the first `split_count` splits."""

    def score_splits(batch: range) -> ModeArrays:
        return fit_batch(source, splits.draw_splits(batch), FitOptions(Output.HELD_OUT))

    batch_size = source.streaming_batch_size
    is_prefix_stable = not isinstance(splits, DistanceSampler)  # its sources depend on their count
    return run_resamples(
        score_splits, Concatenation(), split_count, batch_size, n_jobs, label, is_prefix_stable
    )
