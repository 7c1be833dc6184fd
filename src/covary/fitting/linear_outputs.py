"""The outputs of a linear `Fit`, on moments or rows, for one sample or a batch."""

from collections.abc import Mapping
from typing import Any

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt, get_namespace
from covary.backend.devices import copy_to_host
from covary.data.connections import ConnectionGraph
from covary.fitting.engine import Output
from covary.fitting.loadings import (
    add_variates,
    compute_correlations,
    compute_loadings,
    compute_variate_correlations,
)
from covary.fitting.mode_arrays import (
    IS_DEGENERATE,
    METRIC_TERMS,
    PREPROCESSED_WEIGHT,
    ModeArrays,
    stack_metric_terms,
)
from covary.fitting.protocol import Fit
from covary.fitting.regression.errors import recenter_sample, score_predictions
from covary.fitting.scoring import HeldOutVariates, SplitVariates
from covary.linalg.masked import Mask
from covary.preprocessing.pipeline import ViewTransform
from covary.samples.draws import Masks
from covary.samples.protocol import Block, SampleBatch

_TRAINING_OUTPUTS = Output.MODES | Output.PREPROCESSED_WEIGHTS | Output.VARIATE_CORRELATIONS
_VARIATE_OUTPUTS = _TRAINING_OUTPUTS & ~(Output.WEIGHTS | Output.PREPROCESSED_WEIGHTS)


def compute_fit_arrays(
    fit: Fit, links: ConnectionGraph, is_standardized: Mapping[str, bool], outputs: Output
) -> ModeArrays:
    """Return `IS_DEGENERATE`, and the `outputs` that depend on the training subjects alone.

    The weights of a view that is not standardised are for its original units.
    """
    arrays = {IS_DEGENERATE: fit.solution.is_degenerate}
    if not outputs & _TRAINING_OUTPUTS:
        return arrays
    layout, prepared, weights = fit.train.layout, fit.train.prepared, fit.compute_weights()
    for view, values in weights.items():
        if Output.PREPROCESSED_WEIGHTS in outputs:
            arrays[PREPROCESSED_WEIGHT, view] = values
        if Output.WEIGHTS in outputs:
            factors = (
                1
                if is_standardized[view]
                else layout.compute_scale_factors(prepared, view)[..., None]
            )
            arrays["weight", view] = values * factors
    if outputs & _VARIATE_OUTPUTS:
        arrays |= compute_sample_arrays(
            add_variates(prepared.features, weights), links, outputs, layout.missing_masks
        )
    for view, setting in fit.train.shrinkage_settings.items():
        if isinstance(setting, str) and setting == "cv" and Output.CORRELATIONS in outputs:
            variances = _compute_variate_variances(fit, view)
            arrays[METRIC_TERMS, view] = stack_metric_terms(variances, fit.train.shrinkages[view])
    return arrays


def _compute_variate_variances(fit: Fit, view: str) -> Array:
    variances = fit.train.prepared.views[view].axes.variances
    squares = variances[..., None] * fit.solution.coefficients[view] ** 2
    return get_namespace(squares).sum(squares, axis=-2)


def compute_sample_arrays(
    sample: SampleBatch, links: ConnectionGraph, outputs: Output, missing_masks: Mapping[str, Mask]
) -> ModeArrays:
    """Return the loadings and correlations among `outputs`, from a sample with its variates."""
    arrays: ModeArrays = {}
    if outputs & (Output.LOADINGS | Output.CROSS_LOADINGS):
        arrays |= compute_loadings(sample, links, missing_masks, Output.CROSS_LOADINGS in outputs)
    if Output.CORRELATIONS in outputs:
        arrays |= compute_correlations(sample, links)
    if Output.VARIATE_CORRELATIONS in outputs:
        arrays |= compute_variate_correlations(sample, links)
    return arrays


def compute_residual_weights(fit: Fit) -> dict[str, Array]:
    """Return by view the weights on the unscaled residuals of the layout's blocks."""
    views = fit.train.prepared.views
    return {
        name: views[name].scale_factors[..., None] * w for name, w in fit.compute_weights().items()
    }


def find_unseen_confounds(fit: Fit, has_drift: bool) -> dict[str, Array]:
    """Return by view a mask of the confound columns whose effect training could not estimate.

    If the confounds drift over time, no estimated effect carries over to the test subjects.
    """
    masks = {
        name: view.regression.is_constant | has_drift
        for name, view in fit.train.prepared.views.items()
        if view.regression is not None
    }
    return {view: mask for view, mask in masks.items() if bool(get_namespace(mask).any(mask))}


def project_test_sample(fit: Fit, sample: SampleBatch, has_drift: bool = False) -> HeldOutVariates:
    """Apply the fitted preprocessing and weights to `sample`, which holds the layout's blocks."""
    views, train_variances = fit.train.prepared.views, {}
    scores = {} if fit.solution.regression is None else _score_regression(fit, sample, has_drift)
    for name, weights in compute_residual_weights(fit).items():
        sample = _project_view(sample, name, views[name], weights)
        train_variances[name] = _compute_variate_variances(fit, name)
    sample, unseen_confounds = _select_unseen_confounds(fit, sample, has_drift)
    variates = HeldOutVariates(sample, train_variances, unseen_confounds, prediction_scores=scores)
    if guides := fit.train.layout.guide_blocks:
        train = add_variates(fit.train.prepared.components, fit.solution.coefficients)
        return variates.with_guide_predictions(train, guides)
    return variates


def _select_unseen_confounds(
    fit: Fit, sample: SampleBatch, has_drift: bool
) -> tuple[SampleBatch, dict[str, Block]]:
    """Return `sample` with only the views, guides and unseen confounds, and the last's blocks."""
    xp, blocks = get_namespace(sample.subject_count), {}
    for name, mask in find_unseen_confounds(fit, has_drift).items():
        block = blocks[name] = fit.train.layout.steps_by_view[name].confounds
        sample = sample.scale_block(block, xp.astype(mask, xp.float64))
    other_blocks = {*blocks.values(), *fit.train.layout.guide_blocks.values()}
    return sample.select_blocks(*fit.train.view_names, *other_blocks), blocks


def _score_regression(fit: Fit, sample: SampleBatch, has_drift: bool) -> ModeArrays:
    """Return `score_predictions` for `sample`, which holds the layout's blocks."""
    prepared, components = fit.train.prepared, fit.solution.regression
    assert components is not None
    (predictors, predictor_view), (targets, target_view) = prepared.views.items()
    if not has_drift:  # otherwise the intercept is refitted with the confounds
        sample = recenter_sample(sample, prepared.features.means)
    rotations = predictor_view.axes.map_to_features(components.rotations)
    weights = predictor_view.scale_factors[..., None] * rotations
    sample = _project_view(sample, predictors, predictor_view, weights)
    if (regression := target_view.regression) is not None:
        confounds, slopes = regression.predictors, target_view.coefficients
        sample = sample.map_block(targets, lambda get: get(targets) - get(confounds) @ slopes)
    variances = prepared.features.compute_variances(targets)
    factors = compute_inverse_sqrt(variances, variances > 0)
    sample = sample.scale_block(targets, target_view.scale_factors * factors)
    sample, unseen_confounds = _select_unseen_confounds(fit, sample, has_drift)
    return score_predictions(
        HeldOutVariates(sample, {}, unseen_confounds),
        fit.train.view_names,
        factors[..., None] * target_view.axes.map_to_features(components.target_loadings),
        fit.train.mode_count,
    )


def project_split(
    fit: Fit, index: Any, blocks: Mapping[Block, Floats], test_mask: Masks, has_drift: bool
) -> SplitVariates:
    """Apply the resample `index` of `fit` to `blocks`, which hold the rows of all subjects."""
    train, test = {}, {}
    steps_by_view, views = fit.train.layout.steps_by_view, fit.train.prepared.views
    for name, weights in copy_to_host(compute_residual_weights(fit)).items():
        scores = blocks[name] @ weights[index]
        if views[name].regression is not None:
            offsets = copy_to_host(views[name].coefficients)[index] @ weights[index]
            scores -= blocks[steps_by_view[name].confounds] @ offsets
        scores -= scores[~test_mask].mean(axis=0)
        train[name], test[name] = scores[~test_mask], scores[test_mask]
    unseen_confounds = {
        name: blocks[steps_by_view[name].confounds][test_mask][:, mask[index]]
        for name, mask in copy_to_host(find_unseen_confounds(fit, has_drift)).items()
    }
    return SplitVariates(test_mask, train, test, unseen_confounds)


def _project_view(
    sample: SampleBatch, name: str, view: ViewTransform, weights: Array
) -> SampleBatch:
    if view.regression is None:
        return sample.project_block(name, weights, output_block=name)
    confounds, offsets = view.regression.predictors, view.coefficients @ weights
    return sample.map_block(name, lambda get: get(name) @ weights - get(confounds) @ offsets)
