"""Regress out confounds, standardise and reduce the views of one sample or a batch of resamples."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.linalg.principal_axes import PrincipalAxes
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, SampleBatch
from covary.samples.regression import Regression, compute_scale_factors


@dataclass(frozen=True)
class ViewSteps:
    """The preprocessing steps to fit for one view."""

    confounds: Block | None
    scale: bool
    pca: float | None
    axes: Array | None = None
    """(features, axes): the leading principal axes, if they were already computed."""
    is_cell_design: bool = False
    """Whether the features are indicators of design cells, to be scaled to give cell means."""
    is_regularized: bool = False
    absorbed_fraction: float = 0.0
    """The degrees of freedom of an absorbed confound, as a fraction of the subjects."""
    scale_multipliers: Array | None = None
    """(..., features): they multiply the fitted scale factors. Zero drops a feature."""
    guide: Block | None = None
    """The labels or reference that guide the view's fit, once its confounds are regressed out."""
    label_indicators: Block | None = None
    """The indicators of the labels, from which no confound is regressed out."""

    @property
    def label_blocks(self) -> list[Block]:
        """The blocks that remain in the preprocessed sample, unchanged, beside the view."""
        return [block for block in (self.guide, self.label_indicators) if block is not None]


@dataclass(frozen=True)
class ViewTransform:
    """The fitted confound regression, scaling and principal axes of one view."""

    regression: Regression | None
    coefficients: Array | None
    """(..., confounds, features)."""
    scale_factors: Array
    """(..., features): the multiplier of each residual column. Zero for a constant feature."""
    axes: PrincipalAxes
    residual_dof: Array
    """(...): the number of subjects minus the rank of the confounds and the intercept."""
    guide_whitener: Array | None = None
    """(..., guide columns, axes): it whitens the residuals of the guide on the view's confounds."""


@dataclass(frozen=True)
class PreprocessedSample:
    """A sample after preprocessing, with the transform that was fitted to each view."""

    views: dict[str, ViewTransform]
    features: SampleBatch
    """The views after confound regression and scaling."""
    components: SampleBatch
    """`features`, rotated to their principal axes."""
    is_ill_conditioned: Array
    """(...): whether moments were too ill-conditioned for confounds or scaling."""

    def select_resample(self, index: int) -> "PreprocessedSample":
        """Return one resample of a batch of moments, without its confound regressions."""
        assert isinstance(self.features, MomentSample) and isinstance(self.components, MomentSample)
        views = {}
        for name, view in self.views.items():
            factors = tuple(factor[index] for factor in view.axes.factors)
            axes = PrincipalAxes(
                view.axes.variances[index], factors, view.axes.is_ill_conditioned[index]
            )
            views[name] = ViewTransform(
                None, None, view.scale_factors[index], axes, view.residual_dof[index]
            )
        samples = (sample.select_resample(index) for sample in (self.features, self.components))
        return PreprocessedSample(
            views, next(samples), next(samples), self.is_ill_conditioned[index]
        )


def fit_pipeline(
    sample: SampleBatch,
    steps_by_view: Mapping[str, ViewSteps],
    unrotated_views: Collection[str] = (),
    oblique_views: Collection[str] = (),
) -> PreprocessedSample:
    """Fit and apply the steps of every view. A sample that is stored as rows is overwritten.

    A view without PCA can skip its principal axes in two ways. `unrotated_views` keep their
    features, which suffices for PLS. `oblique_views` get an arbitrary basis of uncorrelated axes,
    which suffices for CCA.
    """
    xp = get_namespace(sample.subject_count)
    blocks = dict.fromkeys(steps.confounds for steps in steps_by_view.values())
    regressions = {
        block: Regression.from_sample(sample, block) for block in blocks if block is not None
    }
    is_ill_conditioned = all_false = xp.zeros_like(sample.subject_count, dtype=xp.bool)
    coefficients, scale_factors = {}, {}
    cell_factors = {
        view: _compute_cell_scale_factors(sample, view)
        for view, steps in steps_by_view.items()
        if steps.is_cell_design
    }
    guide_whiteners: dict[Block, Array] = {}
    for view, steps in steps_by_view.items():
        if steps.guide is not None and steps.guide not in guide_whiteners:
            guide = _decompose_guide(sample, steps.guide, regressions.get(steps.confounds))
            guide_whiteners[steps.guide] = guide.whitener
            is_ill_conditioned = is_ill_conditioned | guide.is_ill_conditioned
        if steps.confounds is not None:
            sample, coefficients[view] = regressions[steps.confounds].residualize_block(
                sample, view
            )
            is_ill_conditioned = (
                is_ill_conditioned | regressions[steps.confounds].is_ill_conditioned
            )
    label_blocks = [block for steps in steps_by_view.values() for block in steps.label_blocks]
    sample = sample.select_blocks(*steps_by_view, *dict.fromkeys(label_blocks))
    for view, steps in steps_by_view.items():
        factors, is_imprecise = compute_scale_factors(sample, view)
        scale_factors[view] = factors if steps.scale else xp.astype(factors > 0, factors.dtype)
        if steps.is_cell_design:
            scale_factors[view] = xp.astype(factors > 0, factors.dtype) * cell_factors[view]
        if steps.scale_multipliers is not None:
            scale_factors[view] = scale_factors[view] * steps.scale_multipliers
        sample = sample.scale_block_in_place(view, scale_factors[view])
        is_ill_conditioned = is_ill_conditioned | is_imprecise

    components, views = sample, {}
    for view, steps in steps_by_view.items():
        if view in unrotated_views:
            axes = PrincipalAxes(sample.compute_variances(view), (), all_false)
        elif view in oblique_views:
            components, axes = components.decorrelate_block(view)
        elif steps.axes is not None:
            basis = steps.axes
            if steps.is_cell_design:
                basis = _exclude_empty_cells(basis, cell_factors[view] == 0)
            components, axes = components.project_block(view, basis, view).rotate_block(view)
            axes = replace(axes, factors=(basis, *axes.factors))
        else:
            components, axes = components.rotate_block(view, steps.pca, steps.is_regularized)
        regression = regressions.get(steps.confounds)
        residual_dof = (
            xp.astype(sample.subject_count, xp.int64) - 1 - (regression.rank if regression else 0)
        )
        if steps.absorbed_fraction:
            residual_dof -= xp.astype(
                xp.round(sample.subject_count * steps.absorbed_fraction), xp.int64
            )
        views[view] = ViewTransform(
            regression,
            coefficients.get(view),
            scale_factors[view],
            axes,
            residual_dof,
            guide_whiteners.get(steps.guide),
        )
    return PreprocessedSample(views, sample, components, is_ill_conditioned)


def _decompose_guide(sample: SampleBatch, guide: Block, confounds: Regression | None) -> Regression:
    """Return the regression on the residuals of `guide`, without overwriting `sample`."""
    if confounds is not None:
        slopes = confounds.compute_coefficients(sample, guide)
        sample = sample.map_block(
            guide, lambda get: get(guide) - get(confounds.predictors) @ slopes
        )
    return Regression.from_sample(sample, guide)


def _exclude_empty_cells(contrasts: Array, is_empty: Array) -> Array:
    """Project `contrasts` onto those that are 0 in the cells that a resample lacks.

    An empty cell would otherwise enter the mean over the cells with a mean of 0.
    """
    xp = get_namespace(contrasts)
    if not bool(xp.any(is_empty)):
        return contrasts
    empty_rows = contrasts * xp.astype(is_empty, contrasts.dtype)[..., None]
    _, norms, directions = xp.linalg.svd(empty_rows, full_matrices=False)
    directions = directions * xp.astype(norms > 1e-9, norms.dtype)[..., None]
    return contrasts - contrasts @ directions.mT @ directions


def _compute_cell_scale_factors(sample: SampleBatch, view: str) -> Array:
    """Return (n - 1) / cell size, which turns an indicator's covariances into cell means."""
    n = sample.subject_count[..., None]
    sizes = (n - 1) * sample.compute_variances(view) + n * sample.means[view] ** 2
    return (n - 1) * compute_inverse_sqrt(sizes, sizes > 1e-6) ** 2
