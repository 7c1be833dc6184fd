"""Split a data set into the two groups of its labels, and draw bootstrap samples within them."""

import re
from copy import copy
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.base import clone

from covary.core.diagnostics import collect_warnings, emit_warning, resample_context
from covary.core.errors import InputError, prefix_errors
from covary.core.formatting import format_count, format_list
from covary.core.tags import ModelTags
from covary.data.columns.categories import cells
from covary.data.spatial.region_rows import check_subject_rows
from covary.data.views import Views, check_views
from covary.fitting.arrangement import arrange_data, nest_absorbed_levels
from covary.fitting.protocol import Fit, is_batch_model
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.selection import can_reuse_layout
from covary.fitting.wrappers import check_no_cells, check_not_marker, clone_with_modes
from covary.resampling.bootstraps import BootstrapSampler
from covary.samples.draws import Masks

MIN_UNIT_COUNT = 10
"""The smallest effective number of independent units in a group."""
_MAX_MISSINGNESS_DIFFERENCE = 0.2


@dataclass(frozen=True)
class GroupSample:
    """One of the two groups, with the source that fits its resamples."""

    name: str
    title: str
    row_mask: Masks
    """Its rows among those of both groups."""
    source: LayoutSource
    unit_count: float
    """The effective number of independent units."""
    deviation_factor: float
    """The small-sample correction of its bootstrap deviations, as for a 95% interval."""


def get_unsupported_reason(model: Any) -> str | None:
    """Return why groups cannot be compared with `model`, or None if they can."""
    tags = model.get_tags() if is_batch_model(model) else ModelTags()
    if not (tags.is_spectral and tags.supports_batch_fit) or tags.has_design:
        return (
            f"compare_groups requires CCA, PLS or RidgeCCA, but got {type(model).__name__}. Pass "
            "any preprocessing as the estimator's `prepare`."
        )
    if model.get_preprocessing().has_sparse_reduction:
        return (
            "compare_groups does not support lasso or pca_l1_bound, because the bootstrap is not "
            "valid for a selection of features."
        )
    return None


def encode_two_groups(data: Views) -> pd.Categorical:
    """Return each subject's group, or raise InputError unless `labels` has exactly two values."""
    if data.labels is None or data.labels.shape[1] != 1:
        raise InputError(
            "compare_groups reads the two groups from one column of labels. Pass it as "
            "Views(..., labels=diagnosis). The parameter `groups` is for families and visits."
        )
    groups = pd.Categorical(cells(data.labels).iloc[:, 0])
    if len(groups.categories) != 2:
        raise InputError(
            f"compare_groups requires exactly two groups, but the labels have "
            f"{format_count(len(groups.categories), 'value')}. Select the subjects of two groups."
        )
    return groups


def build_group_samples(
    model: Any, data: Views, mode_count: int | None = None
) -> list[GroupSample]:
    """Validate `model` and `data`, and fit one model with equal settings to each group."""
    check_not_marker(model)
    if reason := get_unsupported_reason(model):
        raise InputError(reason)
    if check_views(data).is_time_series:
        raise InputError("compare_groups requires subjects as rows, but got a time series.")
    check_subject_rows(data, "compare_groups")
    groups = encode_two_groups(data)
    model = model if mode_count is None else clone_with_modes(model, mode_count)
    if missing_count := int(groups.isna().sum()):
        emit_warning(
            f"The comparison omits {format_count(missing_count, 'subject')} without a label."
        )
    is_complete = data.get_complete_confound_mask()
    if model.get_preprocessing().missing == "error":
        data[~groups.isna()].check_finite()
    masks = {name: np.asarray(groups == name) & is_complete for name in groups.categories}
    subsets, fits = {}, {}
    for name, mask in masks.items():
        with prefix_errors(f"Group {name!r}"), collect_warnings() as notes:
            subsets[name] = _arrange_group(model, data[mask])
            fits[name] = clone(model).solve_full_sample(subsets[name])
        for note in notes:
            emit_warning(f"Group {name!r}: {note}")
    common_model = _equalize_settings(model, list(fits.values()))
    is_unshared = _find_unshared_features(list(fits.values()), data)
    _warn_of_unequal_missingness(list(subsets.values()))
    samples = []
    for name, subset in subsets.items():
        if is_unshared:
            subset = subset.with_values(
                {v: np.where(mask, 0.0, subset.arrays[v]) for v, mask in is_unshared.items()}
            )
        if is_unshared or common_model is not model:
            with resample_context():  # the first fit has given the warnings
                fits[name] = clone(common_model).solve_full_sample(subset)
        sampler = BootstrapSampler(subset, 0)
        factor = sampler.compute_multiplier(0.975) / NormalDist().inv_cdf(0.975)
        source = LayoutSource(common_model, subset, fits[name])
        samples.append(
            GroupSample(
                name,
                _format_title(name, data),
                masks[name],
                source,
                sampler.effective_count,
                factor,
            )
        )
    return samples


def _format_title(name: str, data: Views) -> str:
    """Return `name`, preceded by the name of the labels if it is only a code."""
    assert data.labels is not None
    column, is_code = data.labels.columns[0], re.fullmatch(r"[-\d.]+|True|False", name)
    return f"{column} = {name}" if is_code and isinstance(column, str) else name


def _arrange_group(model: Any, data: Views) -> Views:
    _check_unit_count(data)
    if 2 * len(np.unique(data.get_stratum_codes())) > len(data):
        raise InputError(
            "The strata have fewer than two of its subjects on average, so removing them would "
            "leave no variance. Pass matched pairs as `groups`, not as `strata`."
        )
    check_no_cells(model, "compare_groups")
    data = nest_absorbed_levels(arrange_data(model, data), "auto")
    _check_unit_count(data)
    if not can_reuse_layout(model, data):
        raise InputError(
            "compare_groups does not support normalize_confounds or 'rank_residuals', nor a "
            "confound with very many levels together with ranks, filters or missing values."
        )
    return data


def _check_unit_count(data: Views) -> None:
    count = BootstrapSampler(data, 0).effective_count if len(data) else 0
    if count < MIN_UNIT_COUNT:
        units = "subjects with all confounds" if data.groups is None else "groups of equal size"
        raise InputError(
            f"A comparison requires at least {MIN_UNIT_COUNT} independent {units}, but the data "
            f"are equivalent to {int(count)}."
        )


def _equalize_settings(model: Any, fits: list[Fit]) -> Any:
    """Return `model` with common values for the settings that were estimated in each group.

    Otherwise the smaller group would get more shrinkage, for example, and hence other weights.
    """
    trains, settings = [fit.train for fit in fits], dict[str, Any]()
    views, sizes = trains[0].view_names, [len(train.layout) for train in trains]
    if len(mode_counts := {train.mode_count for train in trains}) > 1:
        settings["n_components"] = min(mode_counts)
    if any(isinstance(setting, str) for setting in model.get_shrinkages(views).values()):
        values = {view: [train.shrinkages[view] for train in trains] for view in views}
        settings["shrinkage"] = {
            view: min(1.0, float(np.average(pair, weights=sizes))) for view, pair in values.items()
        }
    parameters = model.get_preprocessing().resolve_view_parameters(views)
    if any(isinstance(parameters[view].pca, float) for view in views):
        settings["prepare__pca"] = {
            view: parameters[view].pca and max(train.ranks[view] for train in trains)
            for view in views
        }
    return clone(model).set_params(**settings) if settings else model


def _find_unshared_features(fits: list[Fit], data: Views) -> dict[str, Masks]:
    """Return by view a mask of any features that only one group can fit, and warn about them."""
    masks = {}
    for view, columns in data.columns.items():
        first, second = (fit.train.prepared.views[view].scale_factors > 0 for fit in fits)
        if not np.any(first & second):
            raise InputError(f"No feature of {view!r} varies in both groups.")
        if np.any(first != second):
            masks[view] = first != second
            emit_warning(
                f"The comparison omits the features {format_list(columns[masks[view]])} of "
                f"{view!r}, which are constant or dropped in one group."
            )
    return masks


def _warn_of_unequal_missingness(subsets: list[Views]) -> None:
    """Imputation weakens a feature's correlations, and more so in the group that lacks more."""
    for view, columns in subsets[0].columns.items():
        first, second = (np.isnan(subset.arrays[view]).mean(axis=0) for subset in subsets)
        if np.any(is_unequal := np.abs(first - second) > _MAX_MISSINGNESS_DIFFERENCE):
            emit_warning(
                f"The groups' missing fractions differ by over {_MAX_MISSINGNESS_DIFFERENCE:.0%} "
                f"in {format_list(columns[is_unequal])} of {view!r}. Imputation weakens "
                "correlations, so that alone can produce a difference between the groups."
            )


def build_joint_sampler(data: Views, samples: list[GroupSample], seed: int) -> BootstrapSampler:
    """Return a sampler of all rows of `data` that draws within each group and stratum.

    A family with members in both groups is drawn as one unit, among other such families.
    """
    units = _merge_units(data, samples)
    is_member = [np.bincount(units, sample.row_mask)[units] > 0 for sample in samples]
    compositions = is_member[0] + 2 * is_member[1]
    strata = compositions + 4 * (1 + data.get_stratum_codes())
    unit_strata = strata[np.unique(units, return_index=True)[1]]
    is_small = np.bincount(unit_strata)[unit_strata] < MIN_UNIT_COUNT
    joint = copy(data)
    joint.groups = pd.DataFrame(units, data.index)
    joint.strata = pd.DataFrame(
        np.where(is_small[units], compositions, unit_strata[units]), data.index
    )
    return BootstrapSampler(joint, seed)


def _merge_units(data: Views, samples: list[GroupSample]) -> NDArray[np.intp]:
    """Return the finest partition that splits no unit of `data` or of a group's arrangement."""
    partitions = [(np.arange(len(data)), data.group_codes())]
    partitions += [(np.flatnonzero(s.row_mask), s.source.data.group_codes()) for s in samples]
    edges = np.hstack(
        [[rows, rows[np.unique(codes, return_index=True)[1]][codes]] for rows, codes in partitions]
    )
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(len(data), len(data)))
    return np.asarray(connected_components(graph, directed=False)[1], np.intp)
