"""The null moments that a fitted CCA stores for `parametric_test`, in place of its rows."""

from typing import Any

import numpy as np

from covary.backend.arrays import Floats
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.preprocessing.serial_dependence import has_serial_dependence
from covary.solvers.null_statistics.flip_moments import compute_flip_moments

_MAX_CHECKED_ROW_COUNT = 1_000


def measure_null_moments(
    layout: Layout, prepared: PreprocessedSample, coefficients: dict[str, Floats]
) -> Floats | str:
    """Return `compute_flip_moments` of the fit, or the reason why they do not apply.

    `coefficients` are the weights on each view's principal axes. The views share their confounds.
    """
    data, row_count = layout.data, len(layout)
    if has_serial_dependence(
        data if row_count <= _MAX_CHECKED_ROW_COUNT else data[:_MAX_CHECKED_ROW_COUNT]
    ):
        return "adjacent rows are autocorrelated"
    blocks, means = layout.compute_ranked_blocks(), prepared.features.means
    leverages, weights = np.full(row_count, 1 / row_count), {}
    if absorbed := next(iter(layout.absorbed.values()), None):
        leverages = 1 / np.bincount(absorbed.codes)[absorbed.codes]
    confounds = np.empty((row_count, 0))
    if regression := next(iter(prepared.views.values())).regression:
        confounds = blocks[regression.predictors] - means[regression.predictors]
        whitened = confounds @ regression.whitener
        leverages += np.vecdot(whitened, whitened) / (row_count - 1)
    for view, steps in prepared.views.items():
        roots = np.sqrt(steps.axes.variances)[:, None]
        rotation = np.linalg.qr(coefficients[view] * roots, "complete")[0]
        expanded = steps.axes.map_to_features(rotation / roots) / np.sqrt(row_count - 1)
        weights[view] = steps.scale_factors[:, None] * expanded
    offsets = {view: means[view] @ matrix for view, matrix in weights.items()}
    confound_coefficients = {
        view: steps.coefficients @ weights[view]
        for view, steps in prepared.views.items()
        if steps.coefficients is not None
    }

    def get_variates(rows: Any) -> list[Floats]:
        variates = {view: blocks[view][rows] @ matrix for view, matrix in weights.items()}
        for view, scores in variates.items():
            scores -= offsets[view]
            if view in confound_coefficients:
                scores -= confounds[rows] @ confound_coefficients[view]
        return list(variates.values())

    return compute_flip_moments(get_variates, leverages)
