"""The loadings and training correlations of any fitted model, with or without `loadings_`."""

from typing import Any

import numpy as np

from covary.data.views import Views
from covary.fitting.loadings import compute_pair_correlations
from covary.fitting.mode_arrays import CORRELATION, ModeArrays
from covary.fitting.protocol import BatchModel, is_batch_model
from covary.fitting.wrappers import (
    compute_variates,
    get_connection_graph,
    get_final_estimator,
    unwrap_with_data,
)
from covary.linalg.masked import (
    compute_observed_correlations,
    compute_observed_residuals,
    compute_unit_residuals,
)
from covary.preprocessing.confounds.absorption import center_scores, remove_absorbed
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.samples.draws import Masks


def derive_loadings(model: Any, data: Views, train_mask: Masks | bool = True) -> ModeArrays:
    """Return `CORRELATION` and each view's loadings, for a model fitted to `data[train_mask]`.

    They are computed from the variates if the estimator has no `loadings_` for the features of
    `data`, as after a pipeline step that reduces or imputes them.
    """
    estimator = get_final_estimator(model)
    if is_batch_model(estimator) and _has_loadings_for(estimator, data):
        arrays = {("loading", view): x.to_numpy() for view, x in estimator.loadings_.items()}
        return arrays | {CORRELATION: estimator.correlations_}
    train_data = data[data.get_complete_confound_mask() & train_mask]
    links = get_connection_graph(model, data.names)
    model, transformed_data = unwrap_with_data(model, train_data)
    bases = ConfoundBases(remove_absorbed(transformed_data)).compute_bases()
    arrays, unit_scores = {}, {}
    for view, variates in compute_variates(model, transformed_data).items():
        scores = center_scores(transformed_data, view, variates)
        values = center_scores(transformed_data, view, train_data.arrays[view])
        unit_scores[view] = compute_unit_residuals(scores, bases[view])
        residuals = compute_observed_residuals(values, bases[view])
        arrays["loading", view] = compute_observed_correlations(residuals, np.isnan(values), scores)
    return arrays | {CORRELATION: compute_pair_correlations(unit_scores, links).mean(axis=0)}


def _has_loadings_for(estimator: BatchModel, data: Views) -> bool:
    if estimator.get_preprocessing().missing == "error" and data.has_missing_values():
        return False
    return all(estimator.loadings_[v].index.equals(names) for v, names in data.columns.items())
