"""Select the resampling scheme, which draws the null transforms, for a model and its data."""

from dataclasses import dataclass
from itertools import combinations
from math import exp, log
from typing import Any, get_args

import numpy as np

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.scheme_names import Scheme
from covary.core.tags import StatisticKind
from covary.core.validation import validate_choice
from covary.data.spatial.region_rows import drop_spatial_blocks
from covary.data.time_series import get_run_codes
from covary.data.views import Views
from covary.fitting.arrangement import list_data_arrangements
from covary.fitting.wrappers import get_tags
from covary.linalg.masked import compute_unit_residuals
from covary.nulls.noise_strata import stratify_by_noise
from covary.nulls.prewhitening import prewhiten_series
from covary.nulls.regions.selection import (
    SPATIAL_SCHEMES,
    check_spatial_model,
    select_spatial_scheme,
)
from covary.preprocessing.confounds.absorption import (
    drop_absorption,
    has_split_levels,
    is_nested,
    list_level_codes,
    remove_absorbed,
)
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.preprocessing.principal_scores import subsample_columns
from covary.resampling.permutations import (
    PermutationScheme,
    ResamplingScheme,
    SignFlipScheme,
    SuppliedScheme,
)
from covary.resampling.surrogates import SURROGATE_SCHEMES
from covary.solvers.null_statistics.flip_variance import compute_variance_floor

_MIN_DISTINCT_COUNT = 1_000
_MAX_COLUMN_COUNT = 512


@dataclass(frozen=True)
class DataArrangement:
    """An arrangement of the data, with the resampling scheme that draws its null transforms."""

    data: Views
    resampling_scheme: ResamplingScheme


def select_data_arrangements(
    model: Any, data: Views, scheme: Scheme, seed: int, permutations: Any = None
) -> list[DataArrangement]:
    """Return the samples whose nulls a test must all reject. `permutations` apply to the first."""
    arrangements = []
    data = data if data.coordinates is None else drop_spatial_blocks(data)
    for index, sample in enumerate(list_data_arrangements(model, data)):
        supplied = None if index else permutations
        resampling_scheme = select_resampling_scheme(model, sample, scheme, supplied, seed)
        if list_level_codes(sample) and not _allows_absorption(
            model, sample, resampling_scheme, scheme if supplied is None else "permute"
        ):
            sample = drop_absorption(sample)
        arrangements.append(DataArrangement(sample, resampling_scheme))
        if scheme == "auto" and resampling_scheme.scheme == "spin":
            # Spun parcels are less smooth than the original, so spins alone reject too often.
            variogram = select_spatial_scheme(model, sample, "variogram", seed)
            arrangements.append(DataArrangement(sample, variogram))
    return arrangements


def _allows_absorption(
    model: Any, data: Views, resampling_scheme: ResamplingScheme, scheme: Scheme
) -> bool:
    """Return whether the null can do without indicator columns for the absorbed levels."""
    if resampling_scheme.repeats_rows:
        return False
    if resampling_scheme.is_time_series:  # prewhitening filters indicators that vary within a run
        return all(is_nested(get_run_codes(data), codes) for codes in list_level_codes(data))
    is_split = has_split_levels(data)
    if is_split and data.groups is not None:  # a group's leverage depends on its part of a level
        return False
    if scheme != "permute":
        return not is_split
    tags = get_tags(model)
    kinds = {tags.null_statistic, tags.cross_product_statistic}
    # The multiset statistic does not subtract the level means again after a permutation.
    return len(data.names) == 2 and not kinds & {StatisticKind.MULTISET, StatisticKind.HELD_OUT}


def prewhiten_sample(
    model: Any, sample: DataArrangement, scheme: Scheme, seed: int
) -> DataArrangement:
    """Return `sample` with prewhitened features if its scheme draws surrogates."""
    if not sample.resampling_scheme.is_time_series:
        return sample
    data = prewhiten_series(
        model, sample.data
    )  # this may drop rows, so the scheme is selected again
    return DataArrangement(data, select_resampling_scheme(model, data, scheme, None, seed))


def select_resampling_scheme(
    model: Any, data: Views, scheme: Scheme, permutations: Any, seed: int
) -> ResamplingScheme:
    """Return the scheme that `scheme` names or, for "auto", one that is valid for `model`."""
    validate_choice("scheme", scheme, get_args(Scheme))
    if not len(data):
        raise InputError("data has no subjects.")
    if permutations is not None:
        if scheme not in ("auto", "permute"):
            raise InputError(f"Supplied permutations cannot be used with scheme={scheme!r}.")
        if (supplied := SuppliedScheme(permutations, len(data))).repeats_rows:
            check_spatial_model(model, data, "A test with repeated indices in permutations")
        return supplied
    if scheme in SPATIAL_SCHEMES or (scheme == "auto" and data.coordinates is not None):
        return select_spatial_scheme(model, data, scheme, seed)
    tags = get_tags(model)
    if scheme == "auto" and (data.runs is not None or tags.is_time_series):
        # Only shifts keep a series' distribution, on which these models depend.
        scheme = "shift" if tags.is_time_series or tags.is_nonlinear else "phase"
    if scheme in SURROGATE_SCHEMES:
        return SURROGATE_SCHEMES[scheme](get_run_codes(data), seed)
    if scheme == "auto" and tags.is_nonlinear:  # flips would keep dependent magnitudes
        data.check_finite(allow_missing=True)
        resampling_scheme: ResamplingScheme = PermutationScheme(stratify_by_noise(data), seed)
        if data.confounds or data.has_missing_values():
            predictors = " and ".join(
                ["confounds"] * bool(data.confounds)
                + ["missing values"] * data.has_missing_values()
            )
            resampling_scheme.description = (
                f"permuting subjects among those whose {predictors} predict similar noise"
            )
        return _warn_if_few_transforms(resampling_scheme)
    # Permutations test independence, which a noise level that both views share already violates.
    return _warn_if_few_transforms(
        PermutationScheme(data, seed) if scheme == "permute" else SignFlipScheme(data, seed)
    )


def select_refit_scheme(
    data: Views, resampling_scheme: ResamplingScheme, scheme: Scheme, seed: int
) -> ResamplingScheme:
    """Return `resampling_scheme`, or permutations if sign flips would give too narrow a null.

    A refitted statistic cannot be rescaled by `compute_variance_floor`, as a cross-product is.
    """
    if scheme != "auto" or resampling_scheme.scheme != "flip":
        return resampling_scheme
    bases, squares = ConfoundBases(adjusted := remove_absorbed(data)).compute_bases(), {}
    for view, values in adjusted.arrays.items():
        table = compute_unit_residuals(subsample_columns(values, _MAX_COLUMN_COUNT), bases[view])
        squares[view] = np.vecdot(table, table)
    widths = {view: len(columns) for view, columns in data.columns.items()}
    floor = max(
        float(compute_variance_floor(squares[a], squares[b], widths[a] * widths[b]))
        for a, b in combinations(squares, 2)
    )
    return (
        _warn_if_few_transforms(PermutationScheme(data, seed)) if floor > 1 else resampling_scheme
    )


def join_descriptions(descriptions: list[str]) -> str:
    """Return the description of a test that takes the largest p of several nulls."""
    return ", and by ".join(descriptions) + " (taking the larger p)" * (len(descriptions) > 1)


def _warn_if_few_transforms(resampling_scheme: ResamplingScheme) -> ResamplingScheme:
    if resampling_scheme.log_distinct_count < log(_MIN_DISTINCT_COUNT):
        distinct_count = round(exp(resampling_scheme.log_distinct_count))
        emit_warning(
            f"There are only {distinct_count} different ways of {resampling_scheme.description}, "
            f"so p cannot fall below {1 / distinct_count:.2g}. Groups should be small units such "
            "as families; pass a site as a confound."
        )
    return resampling_scheme
