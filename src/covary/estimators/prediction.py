"""Input validation, and the variates, correlations and predictions of new subjects."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.results import build_mode_index
from covary.core.validation import validate_choice
from covary.data.alignment.subjects import is_indexed
from covary.data.views import Views
from covary.estimators.summary import SummaryMixin
from covary.fitting.scoring import HELD_OUT_CORRELATION, HeldOutVariates, score_batch

_CHUNK_VALUE_COUNT = 2**22
"""Wide data are scored in chunks of rows that have this number of values."""


class PredictionMixin(SummaryMixin):
    """Applies a fitted `LinearModel` to new subjects."""

    accepts_tensors = False
    """Whether `X` in `fit(X, y)` may have more than two dimensions."""

    def _validate_table(self, X: Any, allows_vector: bool) -> Any:
        """Return `X` of `fit(X, y)`, after scikit-learn's `check_array` unless it has an index."""
        if is_indexed(X):
            return X
        if type(X) is np.ndarray and X.ndim == 2 and X.dtype == np.float64 and X.size:
            return X  # `check_array` would return it too, but slowly
        if getattr(X, "ndim", None) == 1 and allows_vector:
            X = np.asarray(X)[:, None]
        return check_array(X, ensure_all_finite=False, allow_nd=self.accepts_tensors)

    def _validate_training_data(self, X: Any, y: Any) -> Views:
        if isinstance(X, Views):
            return X
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. Call "
                "fit(X, Y) with two tables, or fit(data) with a covary.Views."
            )
        return Views({"X": self._validate_table(X, getattr(y, "ndim", 1) == 2), "Y": y})

    def _validate_new_data(self, X: Any, y: Any = None) -> Views:
        check_is_fitted(self)
        if not isinstance(X, Views):
            first, second = list(self.fitted_views_)[:2]
            X = self._validate_table(X, self.n_features_in_ == 1)
            feature_count = prod(X.shape[1:])
            if not is_indexed(X) and feature_count != self.n_features_in_:  # scikit-learn's wording
                raise InputError(
                    f"X has {feature_count} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input."
                )
            X = Views({first: X} if y is None else {first: X, second: y})
        X.check_finite(allow_missing=self.get_preprocessing().missing != "error")
        return X

    def _compute_variates(self, data: Views, views: list[str]) -> dict[str, Floats]:
        chunk_size = max(1, _CHUNK_VALUE_COUNT // data.shape[1])
        is_single_chunk = (
            len(data) <= chunk_size or data.shape[1] <= len(data) or bool(data.sorted_columns)
        )
        is_single_chunk = is_single_chunk or self.get_tags().is_time_series
        parts = [
            self.apply_weights(
                {view: self.fitted_views_[view].transform_features(chunk) for view in views}, chunk
            )
            for chunk in (
                [data]
                if is_single_chunk
                else (data[i : i + chunk_size] for i in range(0, len(data), chunk_size))
            )
        ]
        return {view: np.vstack([part[view] for part in parts]) for view in views}

    def apply_weights(self, features: Mapping[str, Floats], data: Views) -> dict[str, Floats]:
        """Return by view the (subjects, modes) variates of the preprocessed `features`."""
        return {view: values @ self._weights[view] for view, values in features.items()}

    def variates(self, X: Any, y: Any = None) -> dict[str, pd.DataFrame]:
        """Return subjects x modes scores for each view in the input, using only the fitted
        state.
        """
        data = self._validate_new_data(X, y)
        present_views = [view for view in self.fitted_views_ if view in data.arrays] or list(
            self.fitted_views_
        )
        return {
            view: pd.DataFrame(scores, data.index, build_mode_index(self.n_components_))
            for view, scores in self._compute_variates(data, present_views).items()
        }

    def correlate(self, X: Any, y: Any = None) -> Floats:
        """Return the signed correlation of the variates in these subjects, with shape (modes,).

        Confound levels that were absent in training are first regressed out of both variates.
        Subjects with a missing confound are excluded, because its effect cannot be removed.
        """
        data = self._validate_new_data(X, y)
        if not (is_complete := data.get_complete_confound_mask()).all():
            data = data[is_complete]
        if not len(data):
            return np.zeros(self.n_components_)
        variates = HeldOutVariates.from_rows(*self.transform_scorable_rows(data), self._variances)
        return score_batch(variates, self.get_connections(self.fitted_views_))[
            HELD_OUT_CORRELATION
        ][0]

    def transform_held_out(self, data: Views) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Return by view the variates, and the confound columns still to be removed from them."""
        features, unseen_confounds = {}, {}
        for view, fitted_view in self.fitted_views_.items():
            features[view], unseen_confounds[view] = fitted_view.transform_held_out(data)
        return self.apply_weights(features, data), unseen_confounds

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `correlate` over the modes."""
        return float(np.mean(self.correlate(X, y)))

    def predict(self, X: Any, view: str | None = None) -> Floats:
        """Predict `view` (by default the last) in original units from the other views' variates."""
        data, target = self._validate_new_data(X), self._resolve_target_view(view)
        sources = self.get_connections(self.fitted_views_).get_neighbors(target)
        if missing_views := [name for name in sources if name not in data.arrays]:
            raise InputError(
                f"Predicting {target!r} needs {format_list(missing_views)}; got "
                f"{format_list(data.names)}."
            )
        mean_variates = np.mean(
            [
                scores / np.sqrt(np.where(self._variances[name] > 0, self._variances[name], 1))
                for name, scores in self._compute_variates(data, sources).items()
            ],
            axis=0,
        )
        correlations = self._predictor_correlations[target]
        coefficients = np.linalg.pinv(correlations) @ self.cross_loadings_[target].to_numpy().T
        return self._restore_units(
            mean_variates @ coefficients * self._feature_standard_deviations[target], target, data
        )

    def _resolve_target_view(self, view: str | None) -> str:
        target = list(self.fitted_views_)[-1] if view is None else view
        validate_choice("view", target, list(self.fitted_views_))
        return target

    def _restore_units(self, features: Floats, view: str, data: Views) -> Floats:
        values = self.fitted_views_[view].inverse_transform(features, data)
        return values[:, 0] if self._is_target_vector and values.shape[1] == 1 else values
