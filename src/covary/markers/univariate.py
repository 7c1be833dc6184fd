"""The best-voxel marker, which is the baseline for a covariance pattern."""

from typing import Literal

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.validation import validate_choice
from covary.execution import choose_batch_size
from covary.fitting.mode_arrays import ModeArrays
from covary.linalg.column_chunks import ChunkedResiduals
from covary.linalg.projection import Projection
from covary.markers.base import DerivedMarker, Marker
from covary.markers.outcome import Target
from covary.markers.source import LEFT_OUT_SCORES, SCORES, DerivationSamples, MarkerSource
from covary.markers.subjects import SubjectInfo
from covary.markers.threshold import Threshold
from covary.preprocessing.layout_builder import Missing
from covary.preprocessing.steps.scaling_selection import RequestedScaling
from covary.solvers.best_feature import screen_candidate_features, select_best_feature

_SIGNS = {"either": 0, "decrease": -1, "increase": 1}
_MIN_SCREENED_FEATURE_COUNT = 200
_EVALUATION_COST = 200
"""The time to evaluate a feature in one scan, in multiplications of the screening's products."""


class UnivariateMarker(Marker):
    """The one feature in which two groups differ most by a t-test, or that predicts a score best.

    Parameters
    ----------
    direction : "either", "decrease" or "increase"
        The direction in which the patients differ from the controls.
    scaling, missing, specificity, threshold, patients, target
        As for `PatternMarker`. The feature is chosen anew for each leave-one-out score.

    Attributes
    ----------
    feature_ : its name
    t_map_ : series by feature
        The t statistic of patients minus controls, with pooled variance.

    Examples
    --------
    >>> import numpy as np
    >>> scans, patient = np.random.default_rng(0).normal(10, 1, (40, 200)), np.arange(40) % 2
    >>> scans[:, 7] -= 3 * patient
    >>> UnivariateMarker().fit(scans, patient).feature_
    7
    """

    # A feature that is selected by chance stays selected as controls are left out, and lowers their
    # scores together. Without this margin a specificity of 95% came out as 93 to 94%.
    threshold_margin = 1.0

    def __init__(
        self,
        direction: Literal["either", "decrease", "increase"] = "either",
        *,
        scaling: RequestedScaling = "auto",
        missing: Missing = "error",
        expand_confounds: bool = True,
        specificity: float = 0.95,
        threshold: Threshold = "leave_one_out",
        patients: object = None,
        target: Target = "auto",
    ) -> None:
        self.direction = direction
        self.scaling = scaling
        self.missing = missing
        self.expand_confounds = expand_confounds
        self.specificity = specificity
        self.threshold = threshold
        self.patients = patients
        self.target = target

    def _get_direction_sign(self) -> int:
        validate_choice("direction", self.direction, _SIGNS)
        return _SIGNS[self.direction]

    def build_source(self, table: Floats, subjects: SubjectInfo, sample_size: int) -> MarkerSource:
        self._check_sample_size(sample_size, subjects)
        return _FeatureSource(table, subjects, self._get_direction_sign(), sample_size)

    def _derive_weights(
        self, table: Floats, subjects: SubjectInfo, features: pd.Index
    ) -> DerivedMarker:
        outcome, weights, n = subjects.outcome, np.zeros(table.shape[1]), len(table)
        self._check_sample_size(n, subjects)
        selection = select_best_feature(
            table,
            outcome.values,
            Projection(subjects.design),
            self._get_direction_sign(),
            np.arange(n),
            outcome.reference,
        )
        weights[selection.feature_index], r = selection.weight, selection.correlations
        (self.feature_,) = features[[selection.feature_index]].tolist()
        t = r * np.sqrt((n - 2 - subjects.confound_rank) / np.maximum(1 - r**2, 1e-15))
        self.t_map_ = pd.Series(t, features, name="t")
        return DerivedMarker(weights, selection.left_out_scores)

    def _check_sample_size(self, sample_size: int, subjects: SubjectInfo) -> None:
        if sample_size - subjects.confound_rank < 3:
            raise InputError(
                f"{sample_size} derivation scans are too few for {subjects.confound_rank} confound "
                "columns."
            )


class _FeatureSource(MarkerSource):
    """The scans as they are. A derivation sample may contain each of them at most once."""

    def __init__(self, table: Floats, subjects: SubjectInfo, sign: int, sample_size: int) -> None:
        (row_count, feature_count), (basis, levels) = table.shape, subjects.design
        sample_bytes = 4 * feature_count + 16 * row_count * (basis.shape[1] + 1)
        super().__init__(subjects, choose_batch_size(sample_bytes, 32))
        is_screened = (
            levels is None
            and feature_count >= _MIN_SCREENED_FEATURE_COUNT
            and row_count * (basis.shape[1] + 3) <= _EVALUATION_COST * sample_size
        )
        self._column_chunks = ChunkedResiduals(table, basis) if is_screened else None
        # Screening selects scattered columns, which are read 3 times faster if they are contiguous.
        self._table, self._sign = np.asfortranarray(table) if is_screened else table, sign

    def solve_samples(self, samples: DerivationSamples, left_out_count: int) -> ModeArrays:
        table, is_included = self._table, samples.row_scales > 0
        scores = np.empty((len(is_included), len(table)))
        left_out_scores = np.empty((len(is_included), left_out_count))
        candidate_columns = self._column_chunks and screen_candidate_features(
            self._column_chunks,
            samples.rows,
            is_included,
            samples.labels,
            samples.projection,
            self._sign,
            left_out_count,
        )
        for index, mask in enumerate(is_included):
            rows = samples.rows[index, mask]
            columns = next(candidate_columns) if candidate_columns else np.arange(table.shape[1])
            selection = select_best_feature(
                table[rows, columns[:, None]].T if candidate_columns else table[rows],
                samples.labels[index, mask],
                samples.projection.select_sample(index, mask),
                self._sign,
                np.arange(left_out_count),
                samples.reference[index, mask],
            )
            scores[index] = table[:, columns[selection.feature_index]] * selection.weight
            left_out_scores[index] = selection.left_out_scores
        return {SCORES: scores, LEFT_OUT_SCORES: left_out_scores}
