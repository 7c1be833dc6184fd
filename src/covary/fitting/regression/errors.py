"""The prediction errors of a regression on components, from the moments or rows of a test set."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.fitting.mode_arrays import ModeArrays
from covary.fitting.scoring import (
    COMPONENT_COUNT,
    HELD_OUT_Q2,
    HeldOutVariates,
)
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, SampleBatch
from covary.samples.rows import RowSample
from covary.samples.weighted_rows import WeightedRows


def recenter_sample(sample: SampleBatch, centers: Mapping[Block, Floats]) -> SampleBatch:
    """Return `sample`, which holds original blocks, with its moments taken about `centers`.

    A prediction is centred on the training means, so its errors include the test set's offset.
    """
    if isinstance(sample, RowSample | WeightedRows):
        shifts = {block: (x - centers[block])[..., None, :] for block, x in sample.means.items()}
        blocks = {block: values + shifts[block] for block, values in sample.blocks.items()}
        return replace(sample, blocks=blocks)
    assert isinstance(sample, MomentSample)
    count = sample.subject_count[..., None]
    factors = np.sqrt(count / np.maximum(1, count - 1))
    offsets = {block: (means - centers[block]) * factors for block, means in sample.means.items()}
    covariances = {
        (a, b): covariance + offsets[a][..., :, None] * offsets[b][..., None, :]
        for (a, b), covariance in sample.covariances.items()
    }
    return replace(sample, covariances=covariances)


def compute_explained_variances(
    sample: SampleBatch, scores: Block, targets: Block, target_loadings: Floats
) -> Floats:
    """Return (..., components): by how much the first k `scores` reduce the squared error."""
    products = np.vecdot(sample.compute_covariance(scores, targets), target_loadings.mT)
    squares = sample.compute_covariance(scores, scores) * (target_loadings.mT @ target_loadings)
    increments = 2 * (products - np.tril(squares, -1).sum(axis=-1)) - np.linalg.diagonal(squares)
    return np.asarray(increments.cumsum(axis=-1))


def score_predictions(
    held_out: HeldOutVariates, views: list[str], target_loadings: Floats, mode_count: int
) -> ModeArrays:
    """Return `HELD_OUT_Q2` and `COMPONENT_COUNT`, with the leading axes of `target_loadings`.

    Under the names of `views`, `held_out` has the scores and the standardised targets, about their
    training means. The last of the `mode_count` columns of Q² uses all components of the fit.
    """
    sample, (scores, targets) = held_out.remove_unseen_confounds(), views
    total = sample.compute_variances(targets).sum(axis=-1, keepdims=True)
    q2 = compute_explained_variances(sample, scores, targets, target_loadings)
    q2 *= compute_inverse_sqrt(total, total > 1e-20) ** 2
    last_index = q2.shape[-1] - 1
    columns = np.append(np.minimum(np.arange(mode_count - 1), last_index), last_index)
    return {
        HELD_OUT_Q2: q2[..., columns],
        COMPONENT_COUNT: np.asarray(target_loadings.any(axis=-2).sum(axis=-1)),
    }


def score_prediction_rows(
    blocks: Mapping[str, Floats],
    unseen_confounds: Mapping[str, Floats],
    target_loadings: Floats,
    mode_count: int,
    has_drift: bool,
) -> ModeArrays:
    """Return `score_predictions` for tables of the scores and the targets, in that order."""
    held_out = HeldOutVariates.from_rows(blocks, unseen_confounds)
    if not has_drift:
        centers = {block: 0 * means for block, means in held_out.sample.means.items()}
        held_out = replace(held_out, sample=recenter_sample(held_out.sample, centers))
    return score_predictions(held_out, list(blocks), target_loadings, mode_count)


def score_empty_test_set(mode_count: int) -> ModeArrays:
    """Return `score_predictions` for a split in which no test subject has all confounds."""
    return {HELD_OUT_Q2: np.zeros(mode_count), COMPONENT_COUNT: np.asarray(0)}
