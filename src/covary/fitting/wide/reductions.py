"""Reduce a wide view, in each resample of a batch, to the few columns that determine its fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt, stack_padded
from covary.backend.devices import copy_to_host
from covary.fitting.wide.row_products import RowProjection, list_padded_rows, multiply_pairwise
from covary.fitting.wide.view import ResampledView
from covary.linalg.column_chunks import ColumnChunks
from covary.linalg.principal_axes import compute_principal_axes
from covary.linalg.regression import residualize_columns
from covary.samples.draws import Masks
from covary.solvers.shrinkage import compute_shrinkage_intensity

_EIGENVALUE_TOLERANCE = 1e-6
"""The rounding error of a single-precision product, relative to its largest eigenvalue."""


class WideReduction(ABC):
    """A batch of resamples of a wide view, on axes that span each resample's weights."""

    resamples: ResampledView
    scores: Floats
    """(batch, subjects, axes): the preprocessed features on the axes."""
    variances: Floats
    """(batch, axes), with zeros for the axes that a resample does not have."""
    duals: Floats
    """The coefficients, by resample, with which `iterate_weights` maps the axes to features."""

    def iterate_loadings(self, variates: Floats) -> ColumnChunks:
        """Yield the features' correlations with `variates` (batch, subjects, modes)."""
        unit_variates = variates * self.resamples.compute_normalizers(variates)
        return self.resamples.iterate_products(unit_variates, self.resamples.inverse_norms)

    def iterate_cross_loadings(self, variates: Floats, coefficients: Floats) -> ColumnChunks:
        """Yield the loadings on the other view's `variates`, with `coefficients` on its axes."""
        return self.iterate_loadings(variates)

    @abstractmethod
    def iterate_weights(self, duals: Floats) -> ColumnChunks:
        """Yield feature weights, where `duals` is `self.duals` times coefficients on the axes."""


class CrossCovarianceReduction(WideReduction):
    """The reduction for PLS, whose weights lie in the span of the cross-covariances.

    `other_scores` (batch, subjects, axes) holds the other view's uncorrelated scores. Weights and
    cross-loadings require `stores_products`. Scores are exact for the subjects in `scored_masks`.
    If those are not the drawn subjects, the drawn subjects get the projection of their scores on
    `other_scores`, which gives the same solution.
    """

    def __init__(
        self,
        resamples: ResampledView,
        other_scores: Floats,
        scored_masks: Masks,
        stores_products: bool,
    ) -> None:
        self.resamples = resamples
        self._other_normalizers = resamples.compute_normalizers(other_scores)
        unit_scores, rank = other_scores * self._other_normalizers, resamples.bases.shape[2]
        targets = resamples.residualize_values(unit_scores)
        self._cross_products: list[tuple[slice, Array]] = []
        scores_drawn_subjects = scored_masks[resamples.counts > 0].all()
        projection = RowProjection(resamples.view.chunks, scored_masks)
        product_sums: Array = 0.0
        for columns, chunk, products in resamples.scan_chunks(targets):
            cross_products = products[:, rank:, :]
            if stores_products:
                correlations = cross_products * resamples.inverse_norms[:, None, columns]
                self._cross_products.append((columns, correlations))
            weights = cross_products * resamples.compute_scale_factors(columns)[:, None, :] ** 2
            projection.add_chunk(chunk, weights)
            if not scores_drawn_subjects:
                inner_products = multiply_pairwise(resamples.view.chunks, products, weights)
                product_sums += resamples.xp.astype(inner_products, resamples.xp.float64)
        # Project the view on its cross-covariances, and orthonormalise those directions.
        if scores_drawn_subjects:
            raw_scores = resamples.residualize_values(projection.compute_scores())
            gram = (targets * resamples.counts[..., None]).mT @ raw_scores
        else:
            coefficients, gram = np.split(copy_to_host(product_sums), [rank], axis=1)
            raw_scores = np.where(
                (resamples.counts > 0)[..., None],
                unit_scores @ gram,
                projection.compute_scores() - resamples.bases @ coefficients,
            )
        eigenvalues, vectors = np.linalg.eigh(gram)
        is_nonzero = (eigenvalues > _EIGENVALUE_TOLERANCE * eigenvalues[:, -1:]) & (eigenvalues > 0)
        self.duals = vectors * compute_inverse_sqrt(eigenvalues, is_nonzero)[:, None, :]
        self.scores = raw_scores @ (self.duals * resamples.score_scales[:, None, None])
        squares = (resamples.counts[:, None] @ self.scores**2)[:, 0]
        self.variances = squares / resamples.divisors[:, None]

    def _combine_products(self, mixing: Floats) -> ColumnChunks:
        operand = self.resamples.view.chunks.convert_operand(mixing)
        return ((columns, operand @ products) for columns, products in self._cross_products)

    def iterate_weights(self, duals: Floats) -> ColumnChunks:
        resamples = self.resamples
        for columns, weights in self._combine_products(duals.mT):
            if not resamples.view.is_scaled:
                inverse_norms = resamples.xp.clip(resamples.inverse_norms[:, columns], min=1e-9)
                weights *= (resamples.view.device_norms[columns] / inverse_norms)[:, None, :]
            yield columns, weights

    def iterate_cross_loadings(self, variates: Floats, coefficients: Floats) -> ColumnChunks:
        norms = compute_inverse_sqrt(self._other_normalizers, self._other_normalizers > 0) ** 2
        return self._combine_products(
            coefficients.mT * norms * self.resamples.compute_normalizers(variates).mT
        )


class GramReduction(WideReduction):
    """The reduction for any model: principal components from the subjects' Gram matrix.

    Scores are exact for the subjects that were drawn or are in `scored_masks`.
    """

    def __init__(
        self,
        resamples: ResampledView,
        pca: float | None,
        scored_masks: Masks,
        estimates_shrinkage: bool,
    ) -> None:
        self.resamples, self._estimates_shrinkage = resamples, estimates_shrinkage
        self._rows = list_padded_rows(scored_masks | (resamples.counts > 0))
        self._fourth_power_sums: Array = 0.0
        parts = [
            self._decompose_gram(index, gram, pca)
            for index, gram in enumerate(self._compute_grams())
        ]
        scores, duals, variances, sums = zip(*parts, strict=True)
        self.scores, self.duals = stack_padded(list(scores)), stack_padded(list(duals))
        self.variances = stack_padded([values[None] for values in variances])[:, 0]
        self._diagonal_sums, self._off_diagonal_sums = np.transpose(sums)

    def estimate_shrinkage(self) -> Floats:
        """Return (batch, 1). This requires `estimates_shrinkage` and a scaled view."""
        intensities = compute_shrinkage_intensity(
            self.resamples.counts.sum(axis=1),
            self._diagonal_sums - copy_to_host(self._fourth_power_sums),
            self._off_diagonal_sums,
        )
        return np.asarray(intensities)[:, None]

    def _iterate_unit_residuals(self, order: NDArray[np.intp]) -> Iterator[tuple[int, Array]]:
        """Scan the view. For each chunk, yield the resamples in `order`, each with its index.

        A resample is its `_rows` of the chunk, as residuals of norm 1.
        """
        resamples, xp = self.resamples, self.resamples.xp
        chunks, indices = resamples.view.chunks, (np.arange(len(order))[:, None], self._rows)
        rows = chunks.device.copy_to_device(self._rows)
        bases = chunks.convert_operand(resamples.bases[indices])
        counts = chunks.convert_operand(resamples.counts[indices])
        zeros = chunks.device.copy_to_device(np.zeros(len(order)))
        self._fourth_power_sums = zeros
        for columns, chunk, _ in resamples.scan_chunks():
            for index in order.tolist():
                residuals = xp.take(chunk, rows[index, :], axis=0)
                residualize_columns(residuals, bases[index, ...], counts[index, :], in_place=True)
                residuals *= resamples.inverse_norms[index, columns]
                if self._estimates_shrinkage:
                    squares = residuals * residuals
                    self._fourth_power_sums[index] += counts[index, :] @ xp.vecdot(squares, squares)
                yield index, residuals

    def _compute_grams(self) -> Floats:
        """Return (batch, rows, rows), for the `_rows` of each resample."""
        resamples, xp = self.resamples, self.resamples.xp
        if not resamples.view.is_scaled:
            for _ in resamples.scan_chunks():
                pass
            return self._select_unscaled_grams()
        grams: list[Array] = [0.0] * len(self._rows)
        for index, residuals in self._iterate_unit_residuals(np.arange(len(grams))):
            grams[index] += xp.astype(residuals @ residuals.mT, xp.float64)
        return np.asarray(copy_to_host(xp.stack(grams)))

    def _select_unscaled_grams(self) -> Floats:
        return self.resamples.view.gram[self._rows[:, :, None], self._rows[:, None, :]]

    def _decompose_gram(
        self, index: int, gram: Floats, pca: float | None
    ) -> tuple[Floats, Floats, Floats, tuple[float, float]]:
        """Return one resample's scores, duals, variances, and sums for the shrinkage estimate."""
        resamples, rows = self.resamples, self._rows[index]
        basis, counts = resamples.bases[index, rows], resamples.counts[index, rows]
        for _ in range(2):
            gram = residualize_columns(gram, basis, counts).T
        drawn, score_scale = np.flatnonzero(counts), resamples.score_scales[index]
        sqrt_counts = np.sqrt(counts[drawn])[:, None]
        weighted = sqrt_counts * gram[np.ix_(drawn, drawn)] * sqrt_counts.T
        axes = compute_principal_axes(weighted, pca)
        is_nonzero = axes.variances > _EIGENVALUE_TOLERANCE / 10 * axes.variances[0]
        vectors = axes.factors[0] * compute_inverse_sqrt(axes.variances, is_nonzero)
        scores, duals = np.zeros((2, resamples.counts.shape[1], vectors.shape[1]))
        duals[rows[drawn]] = vectors / sqrt_counts
        scores[rows] = gram[:, drawn] @ (vectors * sqrt_counts) * score_scale
        variances = axes.variances * is_nonzero * score_scale**2 / resamples.divisors[index]
        sums = counts @ np.diag(gram) ** 2, np.sum(weighted**2) - np.trace(weighted)
        return scores, duals, variances, sums

    def iterate_weights(self, duals: Floats) -> ColumnChunks:
        scale_factors = self.resamples.compute_scale_factors(slice(None))
        return self.resamples.iterate_products(duals, scale_factors)


class HalfGramReduction(GramReduction):
    """The reduction of split halves that are fitted many times, to variants of the other view.

    The batch holds the first halves, and then their complements. One Gram matrix of both halves'
    standardised rows gives all inner products of their loadings, so only it reads the features.
    """

    def _compute_grams(self) -> Floats:
        resamples, xp = self.resamples, self.resamples.xp
        split_count, row_count = len(self._rows) // 2, self._rows.shape[1]
        sums: list[Array] = [0.0] * split_count
        halves = self._iterate_unit_residuals(np.arange(2 * split_count).reshape(2, -1).T.ravel())
        for (index, first), (_, second) in zip(halves, halves, strict=True):
            residuals = xp.concat([first, second])
            sums[index] += xp.astype(residuals @ residuals.mT, xp.float64)
        grams = copy_to_host(xp.stack(sums))
        eigenvalues, vectors = np.linalg.eigh(grams)
        factors = vectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None]
        self._rotated_rows = np.concatenate([factors[:, :row_count], factors[:, row_count:]])
        if not resamples.view.is_scaled:
            return self._select_unscaled_grams()
        return np.concatenate([grams[:, :row_count, :row_count], grams[:, row_count:, row_count:]])

    def compute_rotated_loadings(self, variates: Floats) -> Floats:
        """Return (batch, axes, modes): the loadings on orthonormal axes that both halves share."""
        resamples = self.resamples
        row_vectors = resamples.weight_residuals(variates * resamples.compute_normalizers(variates))
        return (
            np.take_along_axis(row_vectors, self._rows[:, None], axis=2) @ self._rotated_rows
        ).mT
