"""The stored records of fitted estimators in format 2.

Field names and `kind` values are part of the file format and never change. They do not depend on
the names of covary's internal classes or private attributes: `codecs` converts between the two.
Every `dict[str, ...]` field of a state record is keyed by view name.
"""

from typing import Annotated, Literal

import pandas as pd
from pydantic import Field

from covary.persistence.schema_preprocessing import (
    Array,
    ConfoundEffectRecord,
    Record,
    RowDigestsRecord,
    ScanScalingRecord,
    SpaceRecord,
    Value,
    ViewRecord,
)


class PrepareRecord(Record):
    """The state of a `Prepare` that was fitted as a transformer."""

    kind: Literal["prepare"] = "prepare"
    views: dict[str, ViewRecord]
    components: dict[str, pd.DataFrame]


class LinearRecord(Record):
    """The state of an estimator that computes variates from views."""

    kind: Literal["linear"] = "linear"
    views: dict[str, ViewRecord]
    subject_count: int
    mode_count: int
    input_feature_count: int
    """The number of features in the first view."""
    weights: dict[str, Array]
    """(features, modes), for preprocessed features."""
    variate_variances: dict[str, Array]
    predictor_correlations: dict[str, Array]
    """(modes, modes), by predicted view: the mean correlation of its predictors' variates."""
    feature_standard_deviations: dict[str, Array]
    is_target_vector: bool
    """Whether `fit` received a one-dimensional `y`."""
    row_digests: RowDigestsRecord | None


class SpectralRecord(Record):
    """The inputs of `parametric_test`."""

    kind: Literal["spectral"] = "spectral"
    is_degenerate: bool
    canonical_roots: Array
    residual_dof: int
    parametric_unsupported_reason: str | None
    null_moments: Array | str
    """(modes, 3): mean, variance and skewness; or the reason why they are not available."""


class CellsRecord(Record):
    """What the variates of a model for groups and conditions require of each cell."""

    kind: Literal["cells"] = "cells"
    names: pd.Index
    means: dict[str, Array]
    scale_factors: dict[str, Array]
    """Like `means`: (cells, features), for each view that is standardised within the cells."""
    weights: Array
    """(cells, features of the second view, modes)."""
    offsets: Array
    """(cells, modes): the mean of the second view's variates."""
    has_private_values: bool


class IterativeRecord(Record):
    """The state of an estimator with an iterative solver."""

    kind: Literal["iterative"] = "iterative"
    is_degenerate: bool


class BayesianRecord(Record):
    """Each view's contribution to the posterior of a subject's factor scores."""

    kind: Literal["bayesian"] = "bayesian"
    evidence_weights: dict[str, Array]
    precisions: dict[str, Array]


class VariateAdjustmentRecord(Record):
    """The conversion of a nonlinear function's outputs to variates."""

    means: Array
    confound_effect: ConfoundEffectRecord | None
    signs: Array


class NonlinearRecord(Record):
    """The steps before and after a nonlinear function."""

    kind: Literal["nonlinear"] = "nonlinear"
    input_axes: dict[str, Array | None]
    variate_adjustments: dict[str, VariateAdjustmentRecord]


class LandmarksRecord(Record):
    """The training subjects with which a kernel compares new subjects."""

    view_name: str
    rows: Array
    """Their preprocessed values, or their column indices in a precomputed kernel."""
    kernel_parameters: dict[str, Value]
    feature_minima: Array | None


class KernelRecord(Record):
    """The functions of a kernel model. A view with a linear kernel has no landmarks."""

    kind: Literal["kernel"] = "kernel"
    landmarks: dict[str, LandmarksRecord | None]
    dual_coefficients: dict[str, Array]


class TemporalRecord(Record):
    """The standardization of the lagged features."""

    kind: Literal["temporal"] = "temporal"
    means: dict[str, Array]
    scale_factors: dict[str, Array]


class DeepRecord(Record):
    """The trained networks."""

    kind: Literal["deep"] = "deep"
    input_scale_factors: dict[str, float]
    network_parameters: dict[str, dict[str, Array]]
    """Each network's `state_dict`, in the order of its layers."""
    custom_network_views: list[str]
    output_weights: dict[str, Array]


class TunedRecord(Record):
    """The selected estimator of a parameter search."""

    kind: Literal["tuned"] = "tuned"
    best_estimator: "EstimatorRecord"


class MarkerRecord(Record):
    """The state of a diagnostic marker."""

    kind: Literal["marker"] = "marker"
    view_name: str
    feature_names: pd.Index
    space: SpaceRecord | None
    subject_count: int
    input_feature_count: int
    scan_scaling: ScanScalingRecord
    weights: Array
    score_mean: float
    score_standard_deviation: float
    held_out_control_mean: float
    outcome_coefficients: Array | None
    """The slope and intercept that predict a continuous label from the score."""
    row_digests: RowDigestsRecord | None


class CleanerRecord(Record):
    """The channels and frequency band of an artefact cleaner."""

    kind: Literal["cleaner"] = "cleaner"
    channel_names: pd.Index
    sampling_frequency: float | None
    highpass_frequency: float | None
    notch_frequencies: list[float]


class SourceSeparationRecord(Record):
    """The additional state of `BSSCCA`."""

    kind: Literal["source_separation"] = "source_separation"
    bandwidth: float


class ReferenceCleanerRecord(Record):
    """The additional state of `ReferenceCleaner`."""

    kind: Literal["reference_cleaner"] = "reference_cleaner"
    reference_names: pd.Index


class LaggedRecord(Record):
    """The state of `LaggedCCA`."""

    kind: Literal["lagged"] = "lagged"
    stimulus_channel_names: pd.Index
    response_channel_names: pd.Index


class RunRecord(Record):
    """The general linear model of one fMRI run, whitened and in the cosine basis."""

    column_names: pd.Index
    design: Array
    basis: Array
    design_to_basis: Array
    """(columns, rank): `design @ design_to_basis` is the orthonormal `basis`."""
    coefficients: Array
    """(voxels, rank)."""


class ActivationRecord(Record):
    """The state of an fMRI activation model. Neighbourhoods are recomputed from it."""

    kind: Literal["activation"] = "activation"
    space: SpaceRecord
    repetition_time: float | None
    frame_times: list[Array]
    runs: list[RunRecord]
    residuals: Array


type StateRecord = (
    PrepareRecord
    | LinearRecord
    | SpectralRecord
    | CellsRecord
    | IterativeRecord
    | BayesianRecord
    | NonlinearRecord
    | KernelRecord
    | TemporalRecord
    | DeepRecord
    | TunedRecord
    | MarkerRecord
    | CleanerRecord
    | SourceSeparationRecord
    | ReferenceCleanerRecord
    | LaggedRecord
    | ActivationRecord
)


class EstimatorRecord(Record):
    """A fitted estimator."""

    class_name: str
    module_name: str | None
    """The module of a third-party class, which is never imported. None for covary's classes."""
    parameters: dict[str, Value]
    attributes: dict[str, Value]
    """The documented fitted attributes, and those that a third-party class adds."""
    state: list[Annotated[StateRecord, Field(discriminator="kind")]]


DOCUMENTED_ATTRIBUTES = frozenset(
    """
    active_ autocorrelations_ axis_weights_ best_params_ bound_ conditions_ controls_ correlations_
    correlogram_ cross_loadings_ design_matrices_ dropped_ explained_share_ factor_loadings_
    factor_loadings_sd_ feature_ filters_ gamma_ held_out_ history_ ica_guide_ ica_maps_ ica_mixing_
    line_frequencies_ loadings_ mixing_ n_components_ n_removed_ noise_variances_
    nonlinear_loadings_ objective_ p_value_ pair_correlations_ patients_ pattern_ patterns_
    peak_lags_ rank_ redundancy_ removed_ shift_ shift_correlations_ shrinkage_ singular_values_
    t_map_ threshold_ tuning_ unmixing_ variance_explained_ variance_shares_ visit_correlations_
    vip_ visit_weights_ weights_ z_map_ _sklearn_output_config
    """.split()  # noqa: SIM905
)
"""The attributes that are stored by name. The last is scikit-learn's record of `set_output`."""

OMITTED_MARKER_ATTRIBUTES = frozenset({"scores_", "left_out_scores_", "roc_"})
"""A marker's scores of its training subjects, which are never stored."""
