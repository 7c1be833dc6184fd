"""Batched principal component regression of a label, with leave-one-out scores."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.linalg.projection import Projection
from covary.solvers.downdating import downdate_eigenpairs

Counts = NDArray[np.intp]

_RANK_TOLERANCE = 1e-9
"""A component with less than this fraction of the first one's variance is not used."""
_CHUNK_VALUE_COUNT = 2**17


@dataclass(frozen=True)
class ComponentRule:
    """The number of components: `max_count`, or the number up to it that minimises the AIC."""

    max_count: int
    uses_aic: bool

    def compute_aic(
        self, squares: Floats, cross: Floats, total_squares: Floats, n: Counts
    ) -> Floats:
        """Return the small-sample AIC of the regressions on the first 1, 2, ... components."""
        residual_squares = total_squares[..., None] - np.cumsum(
            cross**2 * _invert_squares(squares), axis=-1
        )
        n = n[..., None]
        term_counts = np.arange(1, cross.shape[-1] + 1) + 2
        penalty = 2 * term_counts + 2 * term_counts * (term_counts + 1) / np.maximum(
            n - term_counts - 1, 1e-3
        )
        return (
            n * np.log(np.maximum(residual_squares, 1e-12 * total_squares[..., None] + 1e-300) / n)
            + penalty
        )

    def fit_coefficients(
        self, squares: Floats, cross: Floats, total_squares: Floats, n: Counts
    ) -> tuple[Floats, NDArray[np.intp]]:
        """Return unit-norm regression coefficients, and the number of components.

        `squares` are the components' sums of squares, `cross` their products with the centred
        label, and `total_squares` the label's sum of squares. `n` is the number of subjects minus
        the number of confounds.
        """
        counts = np.full(total_squares.shape, cross.shape[-1])
        if self.uses_aic:
            counts = 1 + self.compute_aic(squares, cross, total_squares, n).argmin(axis=-1)
        coefficients = (
            cross * _invert_squares(squares) * (np.arange(cross.shape[-1]) < counts[..., None])
        )
        squared_norms = np.vecdot(coefficients, coefficients)
        return coefficients * compute_inverse_sqrt(squared_norms, squared_norms > 0)[
            ..., None
        ], counts


def _invert_squares(squares: Floats) -> Floats:
    return compute_inverse_sqrt(squares, squares > _RANK_TOLERANCE * squares[..., :1]) ** 2


class ComponentRegression:
    """The regressions of `labels` (batch, subjects) on `rows` (batch, subjects, dimensions).

    The design of `projection` is first regressed out of both.
    """

    def __init__(
        self, rows: Floats, labels: Floats, projection: Projection, rule: ComponentRule
    ) -> None:
        self._projection = projection
        residuals, (_, n, r) = projection.compute_residuals(rows), rows.shape
        squares, vectors = np.linalg.eigh(
            residuals @ residuals.mT if n < r else residuals.mT @ residuals
        )
        squares, vectors = np.maximum(squares[:, ::-1], 0), vectors[..., ::-1].copy()
        self._rule, self._labels = rule, projection.compute_residuals(labels[..., None])[..., 0]
        self.squares = squares
        self.scores = vectors * np.sqrt(squares)[:, None] if n < r else residuals @ vectors
        self._cross = (self._labels[:, None] @ self.scores)[:, 0]
        self._total_squares, k = np.vecdot(self._labels, self._labels), min(rule.max_count, n, r)
        self._max_component_count, self._effective_count = k, projection.residual_dof + 1
        coefficients, self.component_counts = rule.fit_coefficients(
            squares[:, :k], self._cross[:, :k], self._total_squares, self._effective_count
        )
        if n < r:
            duals = (
                vectors[..., :k]
                @ (coefficients * np.sqrt(_invert_squares(squares[:, :k])))[..., None]
            )
            self.patterns = (residuals.mT @ duals)[..., 0]
        else:
            self.patterns = (vectors[..., :k] @ coefficients[..., None])[..., 0]

    def get_leading_components(self) -> tuple[Floats, Floats]:
        """Return the first sample's residual label and component scores (subjects, components)."""
        is_nonconstant = _invert_squares(self.squares[0, : self._max_component_count]) > 0
        return self._labels[0], self.scores[0, :, : self._max_component_count] * is_nonconstant

    def compute_left_out_scores(self, left_out_rows: NDArray[np.intp], reference: Floats) -> Floats:
        """Return each left-out subject's score on the pattern fitted without it, (batch, rows).

        Scores are relative to the mean of the other subjects whose `reference` (subjects,) is 1.
        """
        batch_size, _, axis_count = self.scores.shape
        sums, score_chunks = (reference @ self.scores)[:, None], []
        chunk_size = max(
            1, _CHUNK_VALUE_COUNT // (batch_size * self._max_component_count * axis_count)
        )
        for start in range(0, len(left_out_rows), chunk_size):
            chunk_rows = left_out_rows[start : start + chunk_size]
            rows, labels = self.scores[:, chunk_rows], self._labels[:, chunk_rows]
            inflation = self._projection.compute_leave_one_out_factors(chunk_rows)
            scaled = rows * np.sqrt(inflation)[..., None]
            squares, vectors = downdate_eigenpairs(self.squares, scaled, self._max_component_count)
            cross = self._cross[:, None] - rows * (inflation * labels)[..., None]
            total_squares = self._total_squares[:, None] - inflation * labels**2
            squares *= squares > _RANK_TOLERANCE * self.squares[:, None, :1]
            coefficients = self._rule.fit_coefficients(
                squares,
                np.vecdot(vectors, cross[:, :, None]),
                total_squares,
                self._effective_count[:, None] - 1,
            )[0]
            row_weights, sum_weights = self._projection.compute_leave_one_out_contrast(
                chunk_rows, reference
            )
            offsets = row_weights[..., None] * rows - sum_weights[..., None] * sums
            score_chunks.append(np.vecdot(coefficients, np.vecdot(vectors, offsets[:, :, None])))
        return np.concatenate(score_chunks, axis=1)


def compute_adaptive_statistic(sums: Floats, variances: Floats) -> Floats:
    """Return the maximum over k of the sum of the first k components' z², minus 2(k - 1).

    `sums` (..., components) are the components' products with the label, and `variances` are their
    robust variance estimates. R² would mistake a small group's larger variance for a mean
    difference.
    """
    squares = (sums * compute_inverse_sqrt(variances, variances > 0)) ** 2
    return (np.cumsum(squares, axis=-1) - 2 * np.arange(sums.shape[-1])).max(axis=-1)
