"""The codecs of `Prepare` and the estimators for views."""

from typing import Any

from covary.estimators.base import LinearModel
from covary.estimators.designs.base import CellModel, CellState
from covary.estimators.iterative import IterativeModel
from covary.estimators.multiview.bayesian import BayesianCCA
from covary.estimators.nonlinear.base import NonlinearModel, VariateAdjustment
from covary.estimators.nonlinear.deep import DeepCCA
from covary.estimators.nonlinear.kernel import KernelCCA
from covary.estimators.nonlinear.kernel_functions import Landmarks
from covary.estimators.nonlinear.temporal import TemporalKernelCCA
from covary.estimators.spectral.base import SpectralModel
from covary.persistence import schema
from covary.persistence.codecs.preprocessing import (
    decode_effect,
    decode_row_digests,
    decode_view,
    encode_effect,
    encode_view,
    map_optional,
)
from covary.persistence.codecs.protocol import Codec, EncodingContext, encode_optional_digests
from covary.persistence.redaction import redact_linear, redact_prepare
from covary.preprocessing.parameters import Prepare


def _encode_prepare(model: Prepare, context: EncodingContext) -> schema.PrepareRecord:
    views = {
        name: encode_view(view, context.disclosures) for name, view in model.fitted_views_.items()
    }
    return schema.PrepareRecord(views=views, components=model.components_)


def _restore_prepare(model: Prepare, record: schema.PrepareRecord) -> None:
    model.fitted_views_ = {name: decode_view(view) for name, view in record.views.items()}
    model.components_ = record.components


def _encode_linear(model: LinearModel, context: EncodingContext) -> schema.LinearRecord:
    views = {
        name: encode_view(view, context.disclosures) for name, view in model.fitted_views_.items()
    }
    return schema.LinearRecord(
        views=views,
        subject_count=model.n_subjects_,
        mode_count=model.n_components_,
        input_feature_count=model.n_features_in_,
        weights=model._weights,
        variate_variances=model._variances,
        predictor_correlations=model._predictor_correlations,
        feature_standard_deviations=model._feature_standard_deviations,
        is_target_vector=model._is_target_vector,
        row_digests=encode_optional_digests(model._row_digests, context),
    )


def _restore_linear(model: LinearModel, record: schema.LinearRecord) -> None:
    model.fitted_views_ = {name: decode_view(view) for name, view in record.views.items()}
    model.n_subjects_ = record.subject_count
    model.n_components_ = record.mode_count
    model.n_features_in_ = record.input_feature_count
    model._weights = record.weights
    model._variances = record.variate_variances
    model._predictor_correlations = record.predictor_correlations
    model._feature_standard_deviations = record.feature_standard_deviations
    model._is_target_vector = record.is_target_vector
    model._row_digests = map_optional(decode_row_digests, record.row_digests)


def _encode_spectral(model: SpectralModel, _: EncodingContext) -> schema.SpectralRecord:
    return schema.SpectralRecord(
        is_degenerate=model.is_degenerate_,
        canonical_roots=model.canonical_roots_,
        residual_dof=model.residual_dof_,
        parametric_unsupported_reason=model.parametric_unsupported_reason_,
        null_moments=model._null_moments,
    )


def _restore_spectral(model: SpectralModel, record: schema.SpectralRecord) -> None:
    model.is_degenerate_ = record.is_degenerate
    model.canonical_roots_ = record.canonical_roots
    model.residual_dof_ = record.residual_dof
    model.parametric_unsupported_reason_ = record.parametric_unsupported_reason
    model._null_moments = record.null_moments


def _encode_cells(model: CellModel, context: EncodingContext) -> schema.CellsRecord:
    if model._cells.has_private_values:
        context.disclosures.append("the statistics of a cell that depend on very few subjects")
    return schema.CellsRecord(**vars(model._cells))


def _restore_cells(model: CellModel, record: schema.CellsRecord) -> None:
    model._cells = CellState(**{name: value for name, value in record if name != "kind"})


def _encode_iterative(model: IterativeModel, _: EncodingContext) -> schema.IterativeRecord:
    return schema.IterativeRecord(is_degenerate=model.is_degenerate_)


def _restore_iterative(model: IterativeModel, record: schema.IterativeRecord) -> None:
    model.is_degenerate_ = record.is_degenerate


def _encode_bayesian(model: BayesianCCA, _: EncodingContext) -> schema.BayesianRecord:
    return schema.BayesianRecord(
        evidence_weights=model._evidence_weights, precisions=model._precisions
    )


def _restore_bayesian(model: BayesianCCA, record: schema.BayesianRecord) -> None:
    model._evidence_weights = record.evidence_weights
    model._precisions = record.precisions


def _encode_nonlinear(model: NonlinearModel, context: EncodingContext) -> schema.NonlinearRecord:
    adjustments = {
        view: schema.VariateAdjustmentRecord(
            means=step.means,
            confound_effect=map_optional(encode_effect, step.confounds, context.disclosures),
            signs=step.signs,
        )
        for view, step in model._variate_adjustments.items()
    }
    return schema.NonlinearRecord(input_axes=model._input_axes, variate_adjustments=adjustments)


def _restore_nonlinear(model: NonlinearModel, record: schema.NonlinearRecord) -> None:
    model._input_axes = record.input_axes
    model._variate_adjustments = {
        view: VariateAdjustment(
            means=step.means,
            confounds=map_optional(decode_effect, step.confound_effect),
            signs=step.signs,
        )
        for view, step in record.variate_adjustments.items()
    }


def _encode_landmarks(landmarks: Landmarks, disclosures: list[str]) -> schema.LandmarksRecord:
    disclosures += landmarks.list_disclosures()
    return schema.LandmarksRecord(
        view_name=landmarks.view,
        rows=landmarks.rows,
        kernel_parameters=dict(landmarks.settings),
        feature_minima=landmarks.feature_minima,
    )


def _decode_landmarks(record: schema.LandmarksRecord) -> Landmarks:
    return Landmarks(
        view=record.view_name,
        rows=record.rows,
        settings=record.kernel_parameters,
        feature_minima=record.feature_minima,
    )


def _encode_kernel(model: KernelCCA, context: EncodingContext) -> schema.KernelRecord:
    landmarks_by_view = {
        view: map_optional(_encode_landmarks, landmarks, context.disclosures)
        for view, landmarks in model._landmarks.items()
    }
    return schema.KernelRecord(
        landmarks=landmarks_by_view, dual_coefficients=model._dual_coefficients
    )


def _restore_kernel(model: KernelCCA, record: schema.KernelRecord) -> None:
    model._landmarks = {
        view: map_optional(_decode_landmarks, landmarks)
        for view, landmarks in record.landmarks.items()
    }
    model._dual_coefficients = record.dual_coefficients


def _encode_temporal(model: TemporalKernelCCA, _: EncodingContext) -> schema.TemporalRecord:
    return schema.TemporalRecord(
        means={view: means for view, (means, _) in model._scaling.items()},
        scale_factors={view: factors for view, (_, factors) in model._scaling.items()},
    )


def _restore_temporal(model: TemporalKernelCCA, record: schema.TemporalRecord) -> None:
    model._scaling = {
        view: (means, record.scale_factors[view]) for view, means in record.means.items()
    }


def _encode_deep(model: DeepCCA, _: EncodingContext) -> schema.DeepRecord:
    return schema.DeepRecord(
        input_scale_factors=model._input_scale_factors,
        network_parameters=model._network_parameters,
        custom_network_views=model._custom_views,
        output_weights=model._output_weights,
    )


def _restore_deep(model: DeepCCA, record: schema.DeepRecord) -> None:
    model._input_scale_factors = record.input_scale_factors
    model._network_parameters = record.network_parameters
    model._custom_views = record.custom_network_views
    model._output_weights = record.output_weights


CODECS: tuple[Codec[Any, Any], ...] = (
    Codec(Prepare, schema.PrepareRecord, _encode_prepare, _restore_prepare, redact_prepare),
    Codec(LinearModel, schema.LinearRecord, _encode_linear, _restore_linear, redact_linear),
    Codec(SpectralModel, schema.SpectralRecord, _encode_spectral, _restore_spectral),
    Codec(CellModel, schema.CellsRecord, _encode_cells, _restore_cells),
    Codec(IterativeModel, schema.IterativeRecord, _encode_iterative, _restore_iterative),
    Codec(BayesianCCA, schema.BayesianRecord, _encode_bayesian, _restore_bayesian),
    Codec(NonlinearModel, schema.NonlinearRecord, _encode_nonlinear, _restore_nonlinear),
    Codec(KernelCCA, schema.KernelRecord, _encode_kernel, _restore_kernel),
    Codec(TemporalKernelCCA, schema.TemporalRecord, _encode_temporal, _restore_temporal),
    Codec(DeepCCA, schema.DeepRecord, _encode_deep, _restore_deep),
)
