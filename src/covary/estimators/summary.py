"""The fitted attributes that summarise a solution: weights, loadings and correlations."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import skip_in_resample
from covary.core.results import build_mode_index
from covary.data.confound_terms import format_terms
from covary.data.connections import ConnectionGraph
from covary.data.digests import RowDigests
from covary.fitting.engine import Output
from covary.fitting.linear_outputs import compute_sample_arrays
from covary.fitting.loadings import (
    add_variates,
    choose_mode_signs,
    compute_all_variate_correlations,
)
from covary.fitting.mode_arrays import CORRELATION, ModeArrays
from covary.fitting.protocol import BatchModel
from covary.linalg.masked import Mask
from covary.preprocessing.fitted import FittedView, build_fitted_views
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.samples.protocol import SampleBatch


@lru_cache
def _build_pair_index(pairs: tuple[tuple[str, str], ...]) -> pd.MultiIndex:
    """Return the index of `pairs` of views. Building it takes a tenth of a small fit's time."""
    return pd.MultiIndex.from_tuples(pairs, names=["first", "second"])


class SummaryMixin(BatchModel):
    """Computes the fitted attributes of `LinearModel` from the weights of its solver."""

    singular_values_: Floats

    @property
    def confound_terms_(self) -> dict[str, list[str]]:
        """By view, the names of the confound terms that `expand_confounds` added."""
        return {
            view: format_terms(fitted_view.terms)
            for view, fitted_view in self.fitted_views_.items()
        }

    def _record_summary(
        self, layout: Layout, prepared: PreprocessedSample, weights: Mapping[str, Floats], y: Any
    ) -> Floats:
        """Set the fitted attributes from the features' weights. Return the signs of the modes."""
        fitted_views = build_fitted_views(layout, prepared)
        weights = {
            view: matrix * (fitted_views[view].scale_factors > 0)[:, None]
            for view, matrix in weights.items()
        }
        scale_factors = {view: layout.compute_scale_factors(prepared, view) for view in weights}
        sample = self._add_variates(prepared.features, weights)
        self._row_digests = None
        self._record_row_digests(layout)
        return self._record_sample(
            fitted_views, sample, weights, scale_factors, layout.missing_masks, y
        )

    @skip_in_resample
    def _record_row_digests(self, layout: Layout) -> None:
        self._row_digests = RowDigests.from_arrays(layout.data.arrays)

    def _add_variates(self, features: SampleBatch, weights: Mapping[str, Floats]) -> SampleBatch:
        return add_variates(features, weights)

    def _compute_mode_arrays(
        self, sample: SampleBatch, missing_masks: Mapping[str, Mask], graph: ConnectionGraph
    ) -> ModeArrays:
        return compute_sample_arrays(sample, graph, Output.MODES, missing_masks)

    def _record_sample(
        self,
        fitted_views: dict[str, FittedView],
        sample: SampleBatch,
        weights: Mapping[str, Floats],
        scale_factors: Mapping[str, Floats],
        missing_masks: Mapping[str, Mask],
        y: Any,
    ) -> Floats:
        """Set the fitted attributes from a `sample` that holds the variates, and return the modes'
        signs.

        `scale_factors` are the products of all scaling steps, by view.
        """
        views, graph = list(weights), self.get_connections(weights)
        arrays = self._compute_mode_arrays(sample, missing_masks, graph)
        loadings, cross_loadings = (
            {v: arrays[q, v] for v in views} for q in ("loading", "cross_loading")
        )
        signs = choose_mode_signs(arrays, self.get_tags().has_fixed_signs)
        modes = build_mode_index(len(signs))
        is_standardized = self.get_standardized_views(views)

        def build_tables(values: Mapping[str, Floats]) -> dict[str, pd.DataFrame]:
            return {
                v: pd.DataFrame(values[v] * signs, fitted_views[v].columns, modes, copy=False)
                for v in views
            }

        def compute_mean_squares(values: Mapping[str, Floats]) -> dict[str, Floats]:
            nonconstant_counts = {
                view: max(1, int(np.count_nonzero(fitted_views[view].scale_factors)))
                for view in views
            }
            return {
                view: np.sum(values[view] ** 2, axis=0) / nonconstant_counts[view] for view in views
            }

        self.fitted_views_ = fitted_views
        self.n_subjects_, self.n_components_ = int(sample.subject_count), len(modes)
        self.n_features_in_ = len(fitted_views[views[0]].columns)
        self.loadings_, self.cross_loadings_ = build_tables(loadings), build_tables(cross_loadings)
        self.variance_explained_ = compute_mean_squares(loadings)
        self.redundancy_ = compute_mean_squares(cross_loadings)
        self.weights_ = build_tables(
            {
                v: weights[v] * (1 if is_standardized[v] else scale_factors[v][:, None])
                for v in views
            }
        )
        self.dropped_ = {view: fitted_views[view].dropped_columns for view in views}
        self.correlations_ = arrays[CORRELATION]
        self._weights = {view: weights[view] * signs for view in views}
        self._variances = {
            view: sample.compute_variances((view, "variates")).copy() for view in views
        }
        # By predicted view: the covariance of its predictors' mean variate.
        correlations = compute_all_variate_correlations(sample, views) * signs * signs[:, None]
        self._predictor_correlations = {}
        for target in views:
            sources = list(map(views.index, graph.get_neighbors(target)))
            pair_sums = correlations[sources][:, sources].sum(axis=(0, 1))
            self._predictor_correlations[target] = pair_sums / len(sources) ** 2
        self.__dict__.pop("pair_correlations_", None)
        if len(views) > 2:
            complete_graph = ConnectionGraph.from_connections(views)
            self.pair_correlations_ = pd.DataFrame(
                np.array([np.diagonal(correlations[pair]) for pair in complete_graph.index_pairs]),
                _build_pair_index(tuple(complete_graph.pairs)).copy(),
                modes,
            )
        self._feature_standard_deviations = {
            view: np.sqrt(np.abs(sample.compute_variances(view))) for view in views
        }
        self._is_target_vector = y is not None and np.asarray(y).ndim == 1
        return signs

    def _record_covariances(self) -> dict[str, Floats]:
        """Set `singular_values_`, and return the variates' SDs."""
        deviations = {
            view: np.sqrt(np.abs(variances)) for view, variances in self._variances.items()
        }
        pair_correlations = (
            self.pair_correlations_.to_numpy() if len(deviations) > 2 else [self.correlations_]
        )
        r = dict(zip(combinations(deviations, 2), pair_correlations, strict=True))
        products = [
            r[a, b] * deviations[a] * deviations[b]
            for a, b in self.get_connections(deviations).pairs
        ]
        self.singular_values_ = np.mean(products, axis=0)
        return deviations
