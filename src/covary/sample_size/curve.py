"""`sample_size_curve`: how a model's correlation and loadings converge as the sample grows."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError, prefix_errors
from covary.core.formatting import format_count, format_list
from covary.core.memory import check_memory
from covary.core.scheme_names import Scheme
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_count
from covary.data.spatial.region_rows import check_subject_rows
from covary.data.views import Views, check_views
from covary.execution import resampling_job
from covary.execution.executor import run_resamples
from covary.execution.reducers import Summation
from covary.fitting.arrangement import arrange_data, nest_absorbed_levels
from covary.fitting.mode_arrays import CORRELATION, IS_DEGENERATE, stack_arrays
from covary.fitting.protocol import is_batch_model
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.wrappers import check_no_cells, get_tags
from covary.nulls.missing_values import drop_missing_confounds
from covary.nulls.scheme_selection import select_resampling_scheme
from covary.resampling.halves import HalfSampler
from covary.resampling.splits import resolve_labels
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.sample_size.curve_result import CohortCurve, CurveResult
from covary.sample_size.curve_statistic import TEST_COUNT, CurveStatistic, align_signs

ALL_COHORT_NAME = "all"

_DEFAULT_SIZE_COUNT, _MAX_SIZE_COUNT, _DEFAULT_REPEAT_COUNT = 12, 1_000, 100
_DEFAULT_FIRST_SIZE, _MIN_SIZE = 50, 5


@resampling_job()
def sample_size_curve(
    model: Any,
    data: Views | Mapping[str, Views],
    *,
    sizes: int | Iterable[int] | None = None,
    cohorts: Any = None,
    n_resamples: int | None = None,
    scheme: Scheme = "auto",
    random_state: RandomState = None,
    n_jobs: int | None = -1,
    device: str | None = None,
) -> CurveResult:
    """Fit to samples of growing size, and score each fit on a held-out half of the cohort.

    Each repeat draws new halves of whole groups. As in `replicate`, the held-out half's
    confounds are removed from its scores. The procedure is repeated with a null transform of one
    view in both halves, which gives a null distribution at each size.

    Parameters
    ----------
    model : any estimator on `Views`
    data : Views, or a dict of cohort name -> Views
    sizes : list of int, or how many
        By default 12, log-spaced from 50 to half of the largest cohort. Each cohort uses the
        sizes up to half of its subjects.
    cohorts : a confound's name, one label per subject, or a dict of name -> mask
        Cohorts within `data`. Masks may overlap.
    n_resamples : int
        The number of repeats; by default 100.
    scheme, random_state, n_jobs
        As for `permutation_test`.
    device : "cpu" or "cuda"
        The device on which CCA, PLS and ridge CCA are resampled. A GPU requires PyTorch. The
        results are NumPy arrays on either device.

    Examples
    --------
    >>> import covary
    >>> data = covary.simulate(2000, (10, 5), [0.4], random_state=0).data
    >>> curve = sample_size_curve(covary.CCA(1), data, sizes=[30, 300, 1000], random_state=0)
    >>> curve.smallest["correlation"].tolist()
    [300]
    """
    check_no_cells(model, "sample_size_curve")
    seed = resolve_seed(random_state)
    for cohort_data in (input_cohorts := _split_cohorts(data, cohorts)).values():
        check_subject_rows(check_views(cohort_data), "sample_size_curve")
    data_by_cohort = {
        name: _select_fitted_subjects(
            model, nest_absorbed_levels(arrange_data(model, cohort_data, scheme), scheme)
        )
        for name, cohort_data in input_cohorts.items()
    }
    repeat_count = n_resamples
    if repeat_count is None:
        repeat_count = get_tags(model).max_refit_count or _DEFAULT_REPEAT_COUNT
    validate_count("The number of repeats", repeat_count, maximum=MAX_RESAMPLE_COUNT)
    grid = _resolve_sizes(sizes, {name: len(views) for name, views in data_by_cohort.items()})
    statistics, has_cohorts = {}, len(data_by_cohort) > 1
    for name, cohort_data in data_by_cohort.items():  # all are validated before any is resampled
        with prefix_errors(f"Cohort {name!r}" if has_cohorts else None):
            halves = HalfSampler(cohort_data, seed)
            null_scheme = select_resampling_scheme(model, cohort_data, scheme, None, seed)
            statistics[name] = CurveStatistic(model, cohort_data, halves, null_scheme)
    description = f"{repeat_count:,} repeats of {len(grid):,} sizes"
    mode_count = sum(statistic.mode_count for statistic in statistics.values())
    check_memory(200 * repeat_count * len(grid) * mode_count, description, "Ask for fewer.")

    curves, first_loadings = {}, next(iter(statistics.values())).loadings
    for name, cohort_data in data_by_cohort.items():
        statistic = statistics.pop(name)
        shapes = {key: values.shape for key, values in first_loadings.items()}
        if all(shapes.get(key) == values.shape for key, values in statistic.loadings.items()):
            statistic.loadings = align_signs(statistic.loadings, first_loadings)
        cohort_sizes = [size for size in grid if size <= len(cohort_data) // 2]
        label = f"Curve of {name}" if has_cohorts else "Curve"
        curves[name] = _compute_curve(statistic, cohort_sizes, repeat_count, n_jobs, label)
    if degenerate_sizes := [
        int(c.sizes[c.is_degenerate.any(axis=0)].max())
        for c in curves.values()
        if c.is_degenerate.any()
    ]:
        degenerate_count = sum(curve.is_degenerate.sum() for curve in curves.values())
        emit_warning(
            f"At sizes up to {max(degenerate_sizes):,}, {degenerate_count:,} fits had too few "
            "subjects for CCA, and the minimum-norm solution was used."
        )
    return CurveResult(curves, seed)


def _split_cohorts(data: Any, cohorts: Any) -> dict[str, Views]:
    if isinstance(data, Mapping):
        if cohorts is not None:
            raise InputError("Give the cohorts as a dict of Views, or as `cohorts`, but not both.")
        data_by_cohort = {str(name): check_views(views) for name, views in data.items()}
    elif cohorts is None:
        data_by_cohort = {ALL_COHORT_NAME: check_views(data)}
    elif isinstance(cohorts, Mapping):
        data_by_cohort = {
            str(name): _apply_mask(check_views(data), mask, name) for name, mask in cohorts.items()
        }
    else:
        labels = resolve_labels(check_views(data), cohorts, "cohorts")
        codes, names = pd.factorize(labels, sort=True)
        data_by_cohort = {str(name): data[codes == code] for code, name in enumerate(names)}
    if not data_by_cohort:
        raise InputError("There is no cohort.")
    return data_by_cohort


def _apply_mask(data: Views, mask: Any, name: object) -> Views:
    values = data.align_table(mask, f"The mask of {name!r}").iloc[:, 0]
    if not values.isin([0, 1, False, True]).all():
        raise InputError(f"The mask of {name!r} must be true or false for every subject.")
    return data[values.to_numpy(dtype=bool)]


def _select_fitted_subjects(model: Any, data: Views) -> Views:
    """Return the subjects that `model` is fitted to, since sizes count only those."""
    complete_data = drop_missing_confounds(model, data)
    return (
        data if is_batch_model(model) and model.get_preprocessing().fit_imputed else complete_data
    )


def _resolve_sizes(
    sizes: int | Iterable[int] | None, subject_counts: Mapping[str, int]
) -> list[int]:
    min_half, max_half = min(subject_counts.values()) // 2, max(subject_counts.values()) // 2
    if isinstance(sizes, Iterable) and not isinstance(sizes, str):
        grid = sorted({validate_count("Each size", size, _MIN_SIZE) for size in sizes})
        validate_count("The number of sizes", len(grid), maximum=_MAX_SIZE_COUNT)
        if grid[-1] > max_half:
            raise InputError(
                f"Half of the subjects are held out, so a size can be at most {max_half:,}, not "
                f"{grid[-1]:,}."
            )
    else:
        size_count = _DEFAULT_SIZE_COUNT
        if sizes is not None:
            size_count = validate_count("The number of sizes", sizes, maximum=_MAX_SIZE_COUNT)
        first_size = max(_MIN_SIZE, min(_DEFAULT_FIRST_SIZE, min_half // 4))
        spaced_sizes = np.geomspace(max(first_size, max_half), first_size, size_count)
        grid = sorted({round(size) for size in spaced_sizes})
    if small_cohorts := [name for name, count in subject_counts.items() if count // 2 < grid[0]]:
        subjects = format_count(subject_counts[small_cohorts[0]], "subject")
        raise InputError(
            f"The cohort {format_list(small_cohorts)} has {subjects}: too few to "
            f"train on {grid[0]} and hold out as many. Leave it out, or give smaller sizes."
        )
    return grid


def _compute_curve(
    statistic: CurveStatistic, sizes: list[int], repeat_count: int, n_jobs: int | None, label: str
) -> CohortCurve:
    data, task = statistic.data, partial(statistic.compute_batch, sizes)
    sums, batches = run_resamples(
        task, Summation(), repeat_count, statistic.batch_size, n_jobs, label, True
    )
    arrays = stack_arrays(chain.from_iterable(batches))
    return CohortCurve(
        n_subjects=len(data),
        test_count=max(1.0, float(arrays[TEST_COUNT].mean())),
        sizes=np.array(sizes),
        features=dict(data.columns),
        train_correlations=arrays[CORRELATION],
        test_correlations=arrays[HELD_OUT_CORRELATION],
        null_train_correlations=arrays["null", CORRELATION[0]],
        null_test_correlations=arrays["null", HELD_OUT_CORRELATION[0]],
        similarity={view: arrays["similarity", view] for view in data.names},
        loading_moments={view: values / repeat_count for view, values in sums.items()},
        is_degenerate=arrays[IS_DEGENERATE],
    )
