"""Test whether the modes of two groups differ in strength or in pattern."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.diagnostics import resample_context
from covary.core.memory import check_memory
from covary.core.results import build_mode_index
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_count
from covary.data.views import Views
from covary.execution import resampling_job, run_resamples
from covary.execution.reducers import Concatenation
from covary.fitting.engine import count_degenerate_fits
from covary.fitting.loadings import transform_fisher
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.selection import select_source
from covary.inference.holdout import run_splits
from covary.inference.stability.site_pooling import compute_held_out_interval
from covary.inference.subgroups.comparison_result import GroupComparisonResult
from covary.inference.subgroups.differences import DifferenceTests, compute_fisher_z
from covary.inference.subgroups.paired_fits import Modes, PairedFitter
from covary.inference.subgroups.samples import (
    GroupSample,
    build_group_samples,
    build_joint_sampler,
)
from covary.nulls.corrections import select_correction
from covary.resampling.splits import SplitSampler
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.samples.draws import DrawBatch

_DEFAULT_COUNT, _COSTLY_DEFAULT_COUNT = 1_999, 499
_GROUP_COLUMNS = (
    "group",
    "n",
    "r_train",
    "r_common",
    "r_holdout",
    "r_holdout_low",
    "r_holdout_high",
)


@resampling_job()
def compare_groups(
    model: Any,
    data: Views,
    *,
    n_resamples: int | None = None,
    n_splits: int = 100,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> GroupComparisonResult:
    """Test whether each mode differs between the two groups in `data.labels`.

    Strength is the correlation of the variates, and pattern is the direction of the weights. Each
    group is preprocessed separately, so differences in mean and variance are not compared. The null
    distributions come from bootstrap samples within each group. Each feature's cross-loading is
    compared too, with a family-wise correction.

    Parameters
    ----------
    model : CCA, PLS or RidgeCCA
        It need not be fitted. Limit `n_components` to the modes that exist in both groups.
    data : Views
        Its `labels` must have two values, with at least 10 independent units each. Subjects with a
        missing confound are omitted.
    n_resamples : int
        The number of bootstrap samples. By default 1,999, or 499 for large wide data and with
        imputation, harmonization, normal scores or filters.
    n_splits : int
        The train-test splits for each group's held-out correlation. 0 skips them.
    random_state, n_jobs
        The seed, and the number of cores. The result does not depend on `n_jobs`.

    Examples
    --------
    >>> import numpy as np, covary
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 400, 3))
    >>> is_patient = np.arange(400) < 150
    >>> y = noise + x[:, :1] * np.where(is_patient, 0.4, 1.2)[:, None]
    >>> data = covary.Views({"x": x, "y": y}, labels=is_patient)
    >>> p = compare_groups(covary.PLS(1), data, random_state=0).p_values
    >>> bool(p["strength"][0] < 0.05), bool(p["pattern"][0] < 0.05)
    (True, False)
    """
    seed = resolve_seed(random_state)
    split_count = validate_count("n_splits", n_splits, minimum=0, maximum=MAX_RESAMPLE_COUNT)
    samples = build_group_samples(model, data)
    if n_resamples is None:
        is_costly = any(sample.source.is_costly for sample in samples)
        n_resamples = _COSTLY_DEFAULT_COUNT if is_costly else _DEFAULT_COUNT
    count = validate_count("n_resamples", n_resamples, minimum=2, maximum=MAX_RESAMPLE_COUNT)
    modes = build_mode_index(samples[0].source.mode_count)
    check_memory(
        12 * count * len(modes) * data.shape[1],
        f"{count:,} bootstrap samples of {len(modes):,} modes",
        "Use fewer resamples, modes or features.",
    )
    fitter, sampler = PairedFitter(samples), build_joint_sampler(data, samples, seed)
    fits, second_order = _fit_observed(fitter, samples, len(data))
    tests, observed_z = DifferenceTests(fits, samples), compute_fisher_z(fits)

    def compute_deviations(batch: range) -> dict[Any, Any]:
        resampled, is_degenerate = fitter.fit_draws(sampler.draw_samples(batch))
        return tests.compute_deviations(resampled) | {"is_degenerate": is_degenerate}

    deviations = run_resamples(
        compute_deviations, Concatenation(), count, fitter.batch_size, n_jobs, "Group comparison"
    )
    count_degenerate_fits(deviations["is_degenerate"], "bootstrap samples")
    p_values = {
        "strength": tests.compare_strengths(deviations),
        "pattern": tests.compare_patterns(deviations),
    }
    statistics, feature_p = tests.compare_features(
        deviations, select_correction("max", data), n_jobs
    )

    def build_tables(arrays: Any) -> dict[str, pd.DataFrame]:
        tables = zip(data.columns.items(), arrays, strict=True)
        return {view: pd.DataFrame(values, columns, modes) for (view, columns), values in tables}

    group_rows = [
        _summarize_group(model, sample, observed_z[0, :, index], order, split_count, seed, n_jobs)
        for index, (sample, order) in enumerate(
            zip(samples, (modes - 1, second_order), strict=True)
        )
    ]
    rows = [(mode, *group[mode - 1]) for mode in modes for group in group_rows]
    products = (a * b for a, b in zip(fits[0].weights, fits[1].weights, strict=True))
    return GroupComparisonResult(
        names=(samples[0].name, samples[1].name),
        titles=(samples[0].title, samples[1].title),
        p_values=p_values,
        correlations=pd.DataFrame(rows, columns=["mode", *_GROUP_COLUMNS]),
        similarities=np.mean([values[0].sum(axis=0) for values in products], axis=0),
        weights={s.name: build_tables(fits[i].get_reference()) for i, s in enumerate(samples)},
        cross_loadings={
            sample.name: build_tables(values[0, index] for values in fits[2].cross_loadings)
            for index, sample in enumerate(samples)
        },
        feature_statistics=build_tables(statistics.values()),
        feature_p_values=build_tables(feature_p.values()),
        n_resamples=count,
        seed=seed,
        spaces=dict(data.spaces),
    )


def _fit_observed(
    fitter: PairedFitter, samples: list[GroupSample], row_count: int
) -> tuple[list[Modes], NDArray[np.intp]]:
    """Return the matched fits to all subjects, and the ranks of the second group's modes."""
    (first, second, common), _ = fitter.fit_draws(
        DrawBatch.from_counts(np.ones((1, row_count), int))
    )
    source = samples[0].source
    signed = source.get_full_fit_arrays()
    first, _ = first.match_reference([signed["weight", view] for view in source.data.names])
    second, order = second.match_reference(first.get_reference())
    midpoint = [a + b for a, b in zip(first.get_reference(), second.get_reference(), strict=True)]
    return [first, second, common.match_reference(midpoint)[0]], order[0]


def _summarize_group(
    model: Any,
    sample: GroupSample,
    z: Floats,
    order: Any,
    split_count: int,
    seed: int,
    n_jobs: int | None,
) -> list[tuple[Any, ...]]:
    """Return by mode one group's `_GROUP_COLUMNS`. `order` has the rank of each of its modes.

    The splits refit `model` as it was passed, so that its tuning does not see their test subjects.
    """
    (separate, common), data = np.tanh(z), sample.source.data
    held_out = np.full((len(order), 3), np.nan)
    if split_count:
        splits = SplitSampler(data, 0.2, seed, allow_larger_test=True)
        with resample_context():  # the group's first fit has given the warnings
            source = select_source(model, data, warns_on_host=False)
        arrays = run_splits(source, splits, split_count, n_jobs, f"Splits of group {sample.name!r}")
        means = transform_fisher(arrays[HELD_OUT_CORRELATION].mean(axis=0)[order])
        for index, mean in enumerate(means):
            held_out[index] = compute_held_out_interval(
                mean, sample.unit_count - 3, separate[index]
            )
    rows = zip(separate, common, held_out, strict=True)
    return [(sample.name, len(data), *correlations, *limits) for *correlations, limits in rows]
