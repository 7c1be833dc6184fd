"""Select the statistics of a permutation test from a model's tags."""

from functools import partial
from typing import Any

from covary.core.errors import InputError
from covary.core.scheme_names import ModeStatistic, Scheme
from covary.core.tags import ModelTags, StatisticKind
from covary.data.views import Views
from covary.fitting.protocol import is_batch_model
from covary.fitting.wrappers import fit_clone, get_base_estimator, get_tags, unwrap_with_data
from covary.nulls.cells.statistics import CELL_STATISTICS
from covary.nulls.null_data import list_permuted_view_groups
from covary.nulls.scheme_selection import select_refit_scheme
from covary.nulls.statistics.first_mode import FirstModeStatistic
from covary.nulls.statistics.multiset import (
    MultisetStatistic,
    build_held_out_statistic,
    build_multiset_statistic,
)
from covary.nulls.statistics.protocol import NullStatistic
from covary.nulls.statistics.refit import (
    GuideStatistic,
    ObjectiveStatistic,
    RefitStatistic,
    TuningStatistic,
)
from covary.nulls.statistics.stepwise import build_spectral_statistic
from covary.resampling.permutations import ResamplingScheme

_REFIT_STATISTICS: dict[StatisticKind, type[RefitStatistic]] = {
    StatisticKind.OBJECTIVE: ObjectiveStatistic,
    StatisticKind.TUNING: TuningStatistic,
    StatisticKind.REFIT: RefitStatistic,
}


def select_statistic_kind(tags: ModelTags, data: Views) -> StatisticKind:
    """Return the statistic that needs no refit if it is valid, and else the general one."""
    is_narrow = data.shape[1] <= (tags.max_cross_product_features or data.shape[1])
    if tags.cross_product_statistic and is_narrow and not tags.uses_labels:
        return tags.cross_product_statistic
    return tags.null_statistic


def build_statistics(
    model: Any,
    data: Views,
    resampling_scheme: ResamplingScheme,
    scheme: Scheme,
    seed: int,
    statistic: ModeStatistic = "auto",
    has_split_rank_test: bool = False,
) -> list[NullStatistic]:
    """Return the statistics of the modes. A test must reject the null of each one.

    `has_split_rank_test` is whether that test can take the modes that the statistics omit.
    """
    kind = select_statistic_kind(get_tags(model), data)
    if kind is StatisticKind.STEPWISE and get_tags(model).predicts_targets:
        mode_count = fit_clone(model, data).n_components_
        first = build_spectral_statistic(
            model.build_first_mode_model(), data, resampling_scheme, statistic, False
        )
        build_refits = partial(_build_refit_statistic, model, data, resampling_scheme, scheme, seed)
        return [FirstModeStatistic(first, mode_count, build_refits)]
    if kind is StatisticKind.STEPWISE:
        return [
            build_spectral_statistic(model, data, resampling_scheme, statistic, has_split_rank_test)
        ]
    if statistic != "auto":
        raise InputError(
            f"statistic={statistic!r} requires the stepwise test of CCA, PLS or RidgeCCA, which "
            f"does not apply to {model!r} with these data. Use statistic='auto'."
        )
    if kind in CELL_STATISTICS:
        return [CELL_STATISTICS[kind](model, data, resampling_scheme)]
    if kind is StatisticKind.MULTISET:
        return [build_multiset_statistic(model, data, resampling_scheme, tests_modes=True)]
    if kind is StatisticKind.HELD_OUT:
        return [build_held_out_statistic(model, data, resampling_scheme, scheme, seed)]
    resampling_scheme = select_refit_scheme(data, resampling_scheme, scheme, seed)
    return [
        _REFIT_STATISTICS[kind](model, data, resampling_scheme, view_groups)
        for view_groups in list_permuted_view_groups(model, data, resampling_scheme)
    ]


def _build_refit_statistic(
    model: Any, data: Views, resampling_scheme: ResamplingScheme, scheme: Scheme, seed: int
) -> RefitStatistic:
    resampling_scheme = select_refit_scheme(data, resampling_scheme, scheme, seed)
    view_groups = list_permuted_view_groups(model, data, resampling_scheme)[0]
    return RefitStatistic(model, data, resampling_scheme, view_groups)


def build_secondary_statistics(
    model: Any, data: Views, resampling_scheme: ResamplingScheme, main_statistic: NullStatistic
) -> tuple[MultisetStatistic | None, GuideStatistic | None]:
    """Return the statistic of the pairs of views and that of the guide, where they apply."""
    pair_statistic = main_statistic if isinstance(main_statistic, MultisetStatistic) else None
    guide_statistic = None
    if isinstance(main_statistic, RefitStatistic):
        estimator, transformed_data = unwrap_with_data(main_statistic.source.model, data)
        # A search's best candidate depends on the pairs, and a pipeline's steps may use labels.
        base_estimator = get_base_estimator(model)
        is_unsupervised = transformed_data is data or not main_statistic.source.tags.uses_labels
        if len(data.names) > 2 and is_batch_model(base_estimator) and is_unsupervised:
            pair_statistic = build_multiset_statistic(
                base_estimator, transformed_data, resampling_scheme, tests_modes=False
            )
        if (
            is_batch_model(estimator)
            and (guide := estimator.build_guide(transformed_data)) is not None
        ):
            guide_statistic = GuideStatistic(model, data, resampling_scheme, guide)
    return pair_statistic if len(data.names) > 2 else None, guide_statistic
