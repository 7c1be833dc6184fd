"""Alternative methods whose suitability depends on the research question, not on the data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from covary.core.formatting import format_list
from covary.estimators.designs.task_pls import BehavioralPLS, MultiblockPLS
from covary.estimators.multiview.bayesian import BayesianCCA
from covary.estimators.multiview.multiset import MultisetCCA
from covary.estimators.multiview.supervised_local import SupervisedLocalCCA
from covary.estimators.multiview.tensor import TensorCCA
from covary.estimators.nonlinear.deep import DeepCCA
from covary.estimators.nonlinear.kernel import KernelCCA
from covary.estimators.nonlinear.temporal import TemporalKernelCCA
from covary.estimators.sparse.sparse import SparseCCA
from covary.estimators.sparse.structured import StructuredSparseCCA
from covary.estimators.spectral.linear import CCA, PLS, RidgeCCA
from covary.estimators.spectral.mean_centered import MeanCenteredPLS
from covary.workflows.recommendation.data_profile import DataProfile
from covary.workflows.recommendation.method_rules import (
    compute_view_dimension_limit,
    find_high_dimensional_views,
    requires_regularization,
)
from covary.workflows.recommendation.options import ModelOption

_MAX_PCA_COMPONENTS = 20
_MIN_SPARSE_FEATURES = 10
_MAX_KERNEL_CONFOUND_FRACTION = 0.2
_MIN_KERNEL_SAMPLE_SIZE, _MIN_DEEP_SAMPLE_SIZE = 100, 10_000


def list_alternatives(profile: DataProfile, recommended: ModelOption) -> list[ModelOption]:
    """Return the alternatives to `recommended`, each with its preprocessing steps merged in."""
    candidates = [
        *_iter_linear_options(profile),
        *_iter_sparse_options(profile),
        *_iter_specialized_options(profile),
    ]
    options = [
        replace(option, prepare=recommended.prepare | option.prepare)
        for option in candidates
        if option.name != recommended.name
        # A design view has only indicator columns, so nonlinear models and PCA do not apply.
        and (
            recommended.estimator is not MeanCenteredPLS
            or option.estimator in (CCA, RidgeCCA, SparseCCA)
        )
    ]
    return options + _list_design_options(profile, recommended)


def _list_design_options(profile: DataProfile, recommended: ModelOption) -> list[ModelOption]:
    if not profile.label_factor_count:
        return []
    options = [
        ModelOption(BehavioralPLS, when="You ask how the views are related within each cell."),
        ModelOption(
            MultiblockPLS,
            when="You want one pattern that both differs between the cells and is related to the "
            "second view within them.",
        ),
    ]
    return [
        replace(option, prepare=adapt_preprocessing(recommended.prepare))
        for option in options
        if option.estimator is not recommended.estimator
    ]


def adapt_preprocessing(steps: dict[str, Any]) -> dict[str, Any]:
    """Return `steps` for a model with cells, which has no pairwise imputation."""
    return steps | {"missing": "impute"} if "missing" in steps else steps


def _iter_linear_options(profile: DataProfile) -> Iterator[ModelOption]:
    has_two_views, needs_regularization = len(profile.views) == 2, requires_regularization(profile)
    if not has_two_views:
        settings = {"shrinkage": "auto"} if needs_regularization else {}
        yield ModelOption(MultisetCCA, settings, when="You want only the shared variation.")
        yield ModelOption(
            BayesianCCA, when="You want to separate shared from view-specific factors."
        )
    elif profile.usable_feature_count > 2:
        yield ModelOption(
            PLS, when="You want broad patterns, with similar weights for correlated features."
        )
        if needs_regularization:
            yield ModelOption(
                RidgeCCA,
                when="The association may lie outside the leading components. Cross-validation "
                "chooses its shrinkage, and can choose PLS.",
            )
        else:
            yield ModelOption(
                RidgeCCA, when="You expect a weak association, which needs more subjects."
            )
            yield ModelOption(CCA, when="You interpret correlations and loadings, not the weights.")
    component_count = min(_MAX_PCA_COMPONENTS, compute_view_dimension_limit(profile))
    if needs_regularization and component_count > 1:
        pca = {
            view: component_count
            for view, view_profile in profile.views.items()
            if view_profile.usable_count > component_count
        }
        yield ModelOption(
            CCA if has_two_views else MultisetCCA,
            prepare={"pca": pca},
            variant=f"after PCA to {component_count}",
            when="You expect the association in the leading principal components, or you "
            "replicate a study that used PCA.",
        )


def _iter_sparse_options(profile: DataProfile) -> Iterator[ModelOption]:
    large_views = [
        view
        for view, view_profile in profile.views.items()
        if view_profile.usable_count >= _MIN_SPARSE_FEATURES
    ]
    if large_views:
        largest_view = max(large_views, key=lambda view: profile.views[view].usable_count)
        yield ModelOption(
            SparseCCA,
            grid={"l1_bound": {largest_view: [0.2, 0.4, 0.8]}},
            variant="with tuning",
            when=f"You expect few features of {largest_view!r} to matter, and want to select them.",
        )
    if profile.volume_views:
        yield ModelOption(
            StructuredSparseCCA,
            {
                "graph": dict.fromkeys(profile.volume_views, "grid"),
                "l1_bound": dict.fromkeys(profile.volume_views, 0.5),
            },
            when=(
                f"You expect compact clusters in {format_list(profile.volume_views)}. It is "
                "far slower."
            ),
        )
    if profile.array_views:
        yield ModelOption(
            TensorCCA,
            {"shrinkage": "auto"} if find_high_dimensional_views(profile) else {},
            when=(
                f"You expect weights in {format_list(profile.array_views)} that factorise along "
                "the axes."
            ),
        )


def _iter_specialized_options(profile: DataProfile) -> Iterator[ModelOption]:
    if profile.has_class_labels:
        yield ModelOption(SupervisedLocalCCA, when="You want fused features for a classifier.")
    if profile.is_time_series:
        yield ModelOption(
            TemporalKernelCCA,
            {"lags": 5},
            when="One view may lead the other. Set `lags` to the delays that you expect.",
        )
    if profile.categorical_views:
        return
    # The kernel test has low power with groups, or if confounds use many degrees of freedom.
    max_confound_rank = _MAX_KERNEL_CONFOUND_FRACTION * profile.subject_count
    has_power = profile.n_groups is None and profile.confound_rank <= max_confound_rank
    if (
        profile.effective_sample_size >= _MIN_KERNEL_SAMPLE_SIZE
        and has_power
        and not profile.wide_views
    ):
        yield ModelOption(
            KernelCCA, when="You expect a nonlinear association, and need no weights."
        )
    if profile.effective_sample_size >= _MIN_DEEP_SAMPLE_SIZE:
        yield ModelOption(DeepCCA, when="You expect a nonlinear association that no kernel fits.")
