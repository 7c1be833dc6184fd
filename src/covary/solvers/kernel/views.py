"""The forms in which the solver multiplies one view's kernel."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import blas, cho_factor, cho_solve

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import Float32Array, split_columns
from covary.linalg.regression import residualize_columns
from covary.solvers.kernel.factors import apply_preconditioner, factorize_preconditioner
from covary.solvers.kernel.products import multiply_transposed, multiply_triangle, multiply_vectors
from covary.solvers.multiview.subspace import Subspace

_CHUNK_VALUE_COUNT = 2**22

type KernelView = FeatureView | DualView


class FeatureView:
    """One view's kernel features, which are the columns of `table`.

    `table` is overwritten with its residuals on the confound `basis`, and all large products have
    its precision.
    """

    def __init__(self, table: Floats, basis: Floats) -> None:
        self.table, self.dtype = table, table.dtype
        self._basis, self._confound_coefficients = basis, multiply_transposed(table, basis)
        coefficients = self._confound_coefficients.T.astype(self.dtype)
        for rows in split_columns(table.shape[1], len(table)):
            table[rows] -= basis[rows].astype(self.dtype) @ coefficients
        self.row_count, self.divisor, self.shrinkage = len(table), max(1, len(table) - 1), 0.0

    def _map_to_features(self, products: Floats) -> Floats:
        """Return `products` with the columns of `table` converted to features, in place."""
        return products

    def _map_to_columns(self, weights: Floats) -> Floats:
        return weights

    def compute_scores(self, weights: Floats) -> Floats:
        """Return the scores of the residual features, (subjects, weight vectors)."""
        return multiply_vectors(self.table, self._map_to_columns(weights))

    def compute_raw_scores(self, weights: Floats) -> Floats:
        """Return the scores of the features before confound regression."""
        effects = self._confound_coefficients.T @ self._map_to_columns(weights)
        return self.compute_scores(weights) + self._basis @ effects

    def compute_covariances(self, scores: Floats) -> Floats:
        """Return the covariances of the features with `scores`, (features, score columns)."""
        products = multiply_transposed(self.table, scores)
        return self._map_to_features(products.T).T / self.divisor

    def compute_cross_covariance(self, other: Self) -> Floats:
        """Return the covariances of the features with those of `other`."""
        products = self._map_to_features(other.table.T @ self.table).T
        return np.divide(other._map_to_features(products), self.divisor, dtype=float)

    def _compute_covariance(self) -> Floats:
        """Return the covariance matrix as a new array."""
        return self.compute_cross_covariance(self)

    @cached_property
    def variance(self) -> float:
        """The total variance of the features."""
        return float(np.vecdot(self.table, self.table).sum(dtype=float)) / self.divisor

    @cached_property
    def metric(self) -> Floats:
        """The shrunk covariance matrix. `shrinkage` must not change after it is read."""
        metric = self._compute_covariance()
        metric *= 1 - self.shrinkage
        np.fill_diagonal(metric, metric.diagonal() + self.shrinkage)
        return metric

    def factorize_metric(self) -> Float32Array:
        """Return the preconditioner's Cholesky factor, computed from `metric`."""
        scaled_metric = self.metric / (np.trace(self.metric) or 1.0)
        return factorize_preconditioner(scaled_metric.astype(np.float32).T)

    @cached_property
    def _metric_factor(self) -> Any:
        """The metric's Cholesky factor, in single precision since it is only a preconditioner."""
        scale, width = (1 - self.shrinkage) * self.variance + self.shrinkage, self.table.shape[1]
        metric = np.zeros((width, width), np.float32, "F")
        weight = (1 - self.shrinkage) / self.divisor
        for rows in split_columns(width, len(self.table), _CHUNK_VALUE_COUNT):
            chunk = np.multiply(self.table[rows], (weight / scale) ** 0.5, dtype=np.float32)
            blas.ssyrk(1.0, chunk.T, 1.0, metric, lower=True, overwrite_c=True)
        np.fill_diagonal(metric, metric.diagonal() + self.shrinkage / scale)
        return factorize_preconditioner(metric)

    def precondition_residuals(self, residuals: Floats) -> Floats:
        """Return the approximate inverse metric times `residuals`, up to each column's scale."""
        return apply_preconditioner(self._metric_factor, residuals)

    def build_subspace(
        self, weights: Floats, scores: Floats, linked_scores: Mapping[int, Floats]
    ) -> Subspace:
        """Return the subspace of `weights`, given their `scores` and those of the linked views."""
        products = self.compute_covariances(np.hstack([scores, *linked_scores.values()]))
        within_product, *cross_products = np.hsplit(products, 1 + len(linked_scores))
        metric = (1 - self.shrinkage) * within_product + self.shrinkage * weights
        return Subspace(weights, metric, dict(zip(linked_scores, cross_products, strict=True)))


class MappedFeatureView(FeatureView):
    """Kernel features that are the product of `table` with an upper `triangle`.

    The triangle multiplies the second moments instead of the rows. That is faster for a tall
    `table`, but it squares the condition number.
    """

    def __init__(self, table: Floats, basis: Floats, triangle: Floats) -> None:
        super().__init__(table, basis)
        self._triangle = triangle

    def _map_to_features(self, products: Floats) -> Floats:
        return multiply_triangle(products, self._triangle)

    def _map_to_columns(self, weights: Floats) -> Floats:
        return multiply_vectors(self._triangle, weights)

    @cached_property
    def _covariance(self) -> Floats:
        return super()._compute_covariance()

    def _compute_covariance(self) -> Floats:
        return self._covariance.copy()

    @cached_property
    def variance(self) -> float:
        """The total variance of the features."""
        return float(np.trace(self._covariance))

    @cached_property
    def _metric_factor(self) -> Any:
        return self.factorize_metric()


class DualView:
    """One view's kernel K, with a weight for each subject, so that K is never factorised.

    A vector a represents the function with the values Ka, and the inner product is a'Kb. This
    requires a ridge that is not tiny, and a kernel that is not of low rank.

    `approximation` has low-rank features of K, for the preconditioner.
    """

    def __init__(self, kernel: Floats, basis: Floats, approximation: FeatureView) -> None:
        self._kernel, self._basis, self._approximation = kernel, basis, approximation
        self.row_count, self.divisor, self.shrinkage = len(basis), approximation.divisor, 0.0
        self.dtype = kernel.dtype
        trace = np.trace(kernel, dtype=float) - np.vdot(basis, self.compute_raw_scores(basis))
        self.variance = float(trace) / self.divisor

    def compute_raw_scores(self, weights: Floats) -> Floats:
        """Return K times `weights`."""
        return multiply_transposed(self._kernel, weights)

    def compute_scores(self, weights: Floats) -> Floats:
        """Return the residual scores of `weights`, which must be orthogonal to the confounds."""
        return residualize_columns(self.compute_raw_scores(weights), self._basis)

    def compute_covariances(self, scores: Floats) -> Floats:
        """Return the dual form of the features' covariances with `scores`."""
        return residualize_columns(scores, self._basis) / self.divisor

    @cached_property
    def _metric_factor(self) -> Any:
        self._approximation.shrinkage = self.shrinkage
        return cho_factor(self._approximation.metric, check_finite=False)

    def precondition_residuals(self, residuals: Floats) -> Floats:
        """Return the approximation's inverse metric times `residuals`, up to each column's scale.

        This is the Woodbury identity.
        """
        scaled = residuals / (np.abs(residuals).max(axis=0) + 1e-300)
        covariances = self._approximation.compute_covariances(scaled)
        weights = cho_solve(self._metric_factor, covariances, check_finite=False)
        fitted = self._approximation.compute_scores(weights)
        return residualize_columns(scaled - (1 - self.shrinkage) * fitted, self._basis)

    def build_subspace(
        self, weights: Floats, scores: Floats, linked_scores: Mapping[int, Floats]
    ) -> Subspace:
        """Return the subspace of `weights`, given their `scores` and those of the linked views."""
        metric = (1 - self.shrinkage) / self.divisor * scores + self.shrinkage * weights
        products = {view: self.compute_covariances(x) for view, x in linked_scores.items()}
        return Subspace(scores, metric, products, weights)
