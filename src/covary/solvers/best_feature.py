"""Select the feature that correlates most with a label: for two groups, the largest t statistic."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.linalg.column_chunks import ChunkedResiduals, split_columns
from covary.linalg.projection import Projection

_CONSTANT_TOLERANCE, _ROUNDING_MARGIN = 1e-11, 1e-4


class FeatureSelection(NamedTuple):
    """The feature that is selected in one sample."""

    feature_index: int
    weight: float
    """The reciprocal of the feature's SD, signed so that the score increases with the label."""
    correlations: Floats
    left_out_scores: Floats
    """Each left-out subject's score on the feature that is selected without that subject."""


def _compute_selection_score(correlations: Floats, direction: int) -> Floats:
    return direction * correlations if direction else np.abs(correlations)


def select_best_feature(
    table: Floats,
    labels: Floats,
    projection: Projection,
    direction: int,
    left_out_rows: NDArray[np.intp],
    reference: Floats,
) -> FeatureSelection:
    """Select the best column of `table` after regressing out the design of `projection`.

    `direction` is the required sign of the correlation, or 0 for either sign. The scores of
    `left_out_rows` are relative to the mean of the other subjects whose `reference` is 1.
    """
    row_indices = np.arange(len(left_out_rows))
    labels, residual_dof = (
        projection.compute_residuals(labels[:, None])[:, 0],
        projection.residual_dof,
    )
    inflation = projection.compute_leave_one_out_factors(left_out_rows)[:, None]
    row_weights, sum_weights = projection.compute_leave_one_out_contrast(left_out_rows, reference)
    correlations, inverse_norms = np.empty((2, table.shape[1]))
    best_criteria, scores = np.full(len(left_out_rows), -np.inf), np.zeros(len(left_out_rows))
    for column_slice in split_columns(len(table), table.shape[1], 2**15):
        residuals = projection.compute_residuals(values := table[:, column_slice])
        squares, cross = np.einsum("ij,ij->j", residuals, residuals), labels @ residuals
        floor = _CONSTANT_TOLERANCE * np.einsum("ij,ij->j", values, values)
        inverse_norms[column_slice] = compute_inverse_sqrt(squares, squares > floor)
        correlations[column_slice] = cross * inverse_norms[column_slice]

        rows = residuals[left_out_rows]
        left_out_squares = squares - inflation * rows**2
        left_out_scales = (left_out_squares > floor) / np.sqrt(np.maximum(left_out_squares, 1e-300))
        left_out_correlations = (
            cross - inflation * labels[left_out_rows, None] * rows
        ) * left_out_scales
        best = (
            row_indices,
            _compute_selection_score(left_out_correlations, direction).argmax(axis=1),
        )
        offsets = row_weights * rows[best] - sum_weights * (reference @ residuals)[best[1]]
        signs = direction or np.sign(left_out_correlations[best])
        criteria = _compute_selection_score(left_out_correlations[best], direction)
        scores = np.where(criteria > best_criteria, signs * offsets * left_out_scales[best], scores)
        best_criteria = np.maximum(best_criteria, criteria)
    feature_index = int(_compute_selection_score(correlations, direction).argmax())
    weight = (
        (direction or np.sign(correlations[feature_index]))
        * inverse_norms[feature_index]
        * np.sqrt(residual_dof)
    )
    correlations /= np.linalg.norm(labels) or 1.0
    return FeatureSelection(feature_index, weight, correlations, scores * np.sqrt(residual_dof - 1))


def screen_candidate_features(
    column_chunks: ChunkedResiduals,
    rows: NDArray[np.intp],
    is_included: NDArray[np.bool_],
    labels: Floats,
    projection: Projection,
    direction: int,
    left_out_count: int,
) -> Iterator[NDArray[np.intp]]:
    """Yield, for each sample, the features that can be best with all its rows or without one.

    `rows`, `is_included` and `labels` are (batch, rows), and `projection` has no levels. Only the
    first `left_out_count` rows are omitted. That changes a feature's correlation r to a multiple of
    (r - au) / sqrt(1 - u²), where a and u are the row's standardised residuals in the label and the
    feature. This is at least sqrt(r² - a²), and a bound on u gives an upper bound.
    """
    batch_size, (row_count, feature_count) = len(rows), column_chunks.shape

    def scatter_rows(values: Floats) -> NDArray[np.float32]:
        """Return `values` (batch, k, rows) as (batch x k, all rows of the table)."""
        result = np.zeros((*values.shape[:2], row_count), np.float32)
        np.put_along_axis(result, rows[:, None, : values.shape[2]], values, axis=2)
        return result.reshape(-1, row_count)

    def compute_maxima(values: Floats) -> NDArray[np.float32]:
        return values.max(axis=1, keepdims=True, initial=0).astype(np.float32)

    residuals = projection.compute_residuals(labels[..., None])
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-300
    directions = scatter_rows(np.concatenate([residuals, projection.basis], axis=2).mT)
    sample_masks = scatter_rows(is_included[:, None].astype(float))
    left_out_masks = scatter_rows(np.ones((batch_size, 1, left_out_count)))
    inflation = projection.compute_leave_one_out_factors(np.arange(left_out_count))
    max_label = compute_maxima(np.sqrt(inflation) * np.abs(residuals[:, :left_out_count, 0]))
    value_factor, fit_factor = (np.sqrt(compute_maxima(inflation - shift)) for shift in (0, 1))
    upper, best = np.empty((batch_size, feature_count), np.float32), np.zeros(batch_size)
    for column_slice, chunk in column_chunks:
        products = (directions @ chunk).reshape(batch_size, -1, chunk.shape[1])
        cross = np.maximum(_compute_selection_score(products[:, 0], direction), 0)
        fitted_squares = np.einsum("bkj,bkj->bj", products[:, 1:], products[:, 1:])
        raw_squares = sample_masks @ (powers := np.square(chunk))
        squares, margin = raw_squares - fitted_squares, _ROUNDING_MARGIN * raw_squares + 1e-20
        best = np.maximum(best, np.max(cross / np.sqrt(squares + margin), axis=1))
        squares -= margin
        if left_out_count:
            # The 4-norm of the omitted values bounds the largest, and is not much larger.
            max_residuals = np.sqrt(np.sqrt(left_out_masks @ np.square(powers, out=powers)))
            max_residuals *= value_factor
            max_residuals += fit_factor * np.sqrt(fitted_squares)
            cross += max_label * max_residuals
            squares -= np.square(max_residuals)
        upper[:, column_slice] = cross / np.sqrt(np.maximum(squares, 1e-30))
    thresholds = np.sqrt(np.maximum(best**2 - max_label[:, 0] ** 2, 0)) - _ROUNDING_MARGIN
    for upper_bounds, threshold in zip(upper, thresholds, strict=True):
        yield np.flatnonzero(upper_bounds >= threshold)
