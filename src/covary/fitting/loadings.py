"""Loadings and correlations, from a sample that holds the features and their variates."""

from collections.abc import Mapping

import numpy as np

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt, get_namespace
from covary.data.connections import ConnectionGraph
from covary.fitting.mode_arrays import (
    CORRELATION,
    SINGULAR_VALUE,
    VARIATE_CORRELATION,
    VARIATES,
    ModeArrays,
)
from covary.linalg.masked import Mask, compute_observed_correlations
from covary.linalg.signs import compute_mode_signs
from covary.samples.protocol import SampleBatch
from covary.samples.regression import correlate_blocks
from covary.samples.rows import RowSample


def add_variates(features: SampleBatch, weights: Mapping[str, Array]) -> SampleBatch:
    """Return the sample with a block (view, VARIATES) for each view."""
    for view, view_weights in weights.items():
        features = features.project_block(view, view_weights, output_block=(view, VARIATES))
    return features


def compute_loadings(
    sample: SampleBatch,
    links: ConnectionGraph,
    missing_masks: Mapping[str, Mask],
    include_cross: bool = True,
    observed_factors: Mapping[tuple[str, str], Array] | None = None,
) -> ModeArrays:
    """Return the loadings and cross-loadings of each view.

    A view with missing values uses each feature's observed rows, since imputed values would bias
    its correlations. On moments, `observed_factors[view, other]` convert the correlations of
    `view` with the variates of `other` to those on the observed rows.
    """
    arrays = {}
    for view in links.views:
        names = [view, *(links.get_neighbors(view) if include_cross else ())]
        if view in missing_masks:
            assert isinstance(sample, RowSample)
            variates = np.hstack([sample.blocks[name, VARIATES] for name in names])
            table = compute_observed_correlations(
                sample.blocks[view], missing_masks[view], variates
            )
            by_variate = dict(zip(names, np.hsplit(table, len(names)), strict=True))
        else:
            variances = sample.compute_variances(view)
            by_variate = {
                n: correlate_blocks(sample, view, (n, VARIATES), variances) for n in names
            }
            if observed_factors:
                by_variate = {
                    n: np.clip(x * observed_factors[view, n], -1, 1) for n, x in by_variate.items()
                }
        arrays["loading", view] = by_variate[view]
        if include_cross:
            arrays["cross_loading", view] = links.average_neighbor_scores(by_variate, view)
    return arrays


def compute_correlations(sample: SampleBatch, links: ConnectionGraph) -> ModeArrays:
    """Return `CORRELATION` and `SINGULAR_VALUE`."""
    xp = get_namespace(sample.subject_count)
    blocks = [((first, VARIATES), (second, VARIATES)) for first, second in links.pairs]
    matrices = {
        CORRELATION: [correlate_blocks(sample, *pair) for pair in blocks],
        SINGULAR_VALUE: [sample.compute_covariance(*pair) for pair in blocks],
    }
    return {key: sum(map(xp.linalg.diagonal, m)) / len(blocks) for key, m in matrices.items()}


def compute_variate_correlations(sample: SampleBatch, links: ConnectionGraph) -> ModeArrays:
    """Return each view's `VARIATE_CORRELATION`."""
    return {
        (VARIATE_CORRELATION, view): correlate_blocks(sample, (view, VARIATES), (view, VARIATES))
        for view in links.views
    }


def compute_all_variate_correlations(sample: SampleBatch, views: list[str]) -> Floats:
    """Return (views, views, modes, modes), for one sample."""
    blocks = [(view, VARIATES) for view in views]
    variances = np.array([sample.compute_variances(block) for block in blocks])
    factors = compute_inverse_sqrt(variances, variances > 0)
    covariances = np.array([[sample.compute_covariance(a, b) for b in blocks] for a in blocks])
    return np.clip(covariances * factors[:, None, :, None] * factors[:, None], -1, 1)


def compute_pair_correlations(unit_scores: Mapping[str, Floats], links: ConnectionGraph) -> Floats:
    """Return (connected pairs, modes), from centred subjects x modes scores of length 1."""
    return np.clip([np.vecdot(unit_scores[a].T, unit_scores[b].T) for a, b in links.pairs], -1, 1)


def choose_mode_signs(arrays: ModeArrays, has_fixed_signs: bool) -> Floats:
    """Return the signs that make each mode's strongest loading positive, unless signs are fixed."""
    signs = compute_mode_signs(
        [values for (name, _), values in arrays.items() if name == "loading"]
    )
    return np.abs(signs) if has_fixed_signs else signs


def transform_fisher(values: Array) -> Array:
    """Return correlations on Fisher's scale, where their errors are nearly symmetric."""
    xp = get_namespace(values)
    limit = 1 - max(1e-12, float(xp.finfo(values.dtype).eps))
    if not isinstance(values, np.ndarray):
        return xp.atanh(xp.clip(values, -limit, limit))
    clipped = np.clip(values, -limit, limit)
    return np.arctanh(clipped, out=clipped)
