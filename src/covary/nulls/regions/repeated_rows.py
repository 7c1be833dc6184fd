"""Cross-products under row indices with repeats, after which a view is standardised again.

A permutation keeps a view's means and covariance, as the null statistics assume. Repeats do not.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt, sum_squares
from covary.backend.devices import copy_to_device_of, copy_to_host
from covary.resampling.bootstraps import count_indices
from covary.resampling.permutations import CrossProducts
from covary.samples.cross_products import CrossProductBatch

_TOLERANCE, _JITTER = 1e-6, 1e-9
_MAX_SLICE_VALUE_COUNT = 2**21


class RestandardizedProducts:
    """The products of `fixed` with `permuted[order]`, centred and with its original norms."""

    def __init__(self, fixed: Array, permuted: Array, dtype: Any) -> None:
        self._template, self._dtype = fixed, dtype
        self._fixed, self._rows = (copy_to_host(table) for table in (fixed, permuted))
        self._fixed = self._fixed - self._fixed.mean(axis=0)  # equivalent to centring the rows
        self._squares = self._rows**2
        self._squared_norms = self._squares.sum(axis=0)
        self._multiply: CrossProducts = (
            CrossProductBatch(self._fixed, self._rows, dtype)
            if self._rows.shape[1] <= max(16, self._fixed.shape[1])
            else self._multiply_transposed
        )
        values_per_order = self._rows.shape[1] * max(self._fixed.shape[1], 4)
        self._slice_size = max(1, _MAX_SLICE_VALUE_COUNT // values_per_order)

    def __call__(self, orders: NDArray[np.int64]) -> Array:
        parts = []
        for start in range(0, len(orders), self._slice_size):
            selected = orders[start : start + self._slice_size]
            counts = count_indices(selected.copy(), orders.shape[1]).astype(float)
            parts.append(self._rescale_products(self._multiply(selected), counts))
        products = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return copy_to_device_of(products.astype(self._dtype, copy=False), self._template)

    def _multiply_transposed(self, orders: NDArray[np.int64]) -> Floats:
        """Add the rows of the narrower table `fixed` at `orders`, instead of indexing the other."""
        batch_size, row_count = orders.shape
        targets = (orders * batch_size + np.arange(batch_size)[:, None]).ravel()
        sources = np.tile(np.arange(row_count), batch_size)
        shape = (orders.size, row_count)
        sums = csr_array((np.ones(orders.size), (targets, sources)), shape) @ self._fixed
        products = self._rows.T @ sums.reshape(row_count, -1)
        return np.asarray(products.reshape(len(products), batch_size, -1).swapaxes(0, 1))

    def _rescale_products(self, products: Floats, counts: Floats) -> Floats:
        """Return `products` of the standardised columns. `counts` are (batch, rows)."""
        squares = counts @ self._squares - (counts @ self._rows) ** 2 / len(self._rows)
        factors = np.sqrt(self._squared_norms) * compute_inverse_sqrt(
            squares, squares > _TOLERANCE * self._squared_norms
        )
        products *= factors.astype(products.dtype)[..., None]
        return products


class RewhitenedProducts(RestandardizedProducts):
    """For orthonormal `permuted`. The whitening is triangular, so each step keeps its span."""

    def _rescale_products(self, products: Floats, counts: Floats) -> Floats:
        rows = self._rows[:, ::-1]
        sums = (counts @ rows)[:, None]
        grams = (rows.T * counts[:, None]) @ rows - sums.mT * sums / len(rows)
        factors = np.linalg.cholesky(grams + _JITTER * np.eye(rows.shape[1]))
        return np.asarray(np.linalg.inv(factors)[:, ::-1, ::-1] @ products)


class RestandardizedFeatureProducts(RestandardizedProducts):
    """The products of the scores `features @ rotation`, after the features are standardised."""

    def __init__(self, fixed: Array, features: Floats, rotation: Floats, dtype: Any) -> None:
        super().__init__(fixed, features, dtype)
        self._rotation = rotation

    def _rescale_products(self, products: Floats, counts: Floats) -> Floats:
        products = super()._rescale_products(products, counts).astype(float, copy=False)
        rotated = self._rotation.T @ products
        if len(self._rotation) == self._rotation.shape[1]:
            return rotated
        # Rescaled features leave the span of the scores. The result is the nearest matrix to
        # `rotated` that has the singular values of `products`.
        left, _, right = np.linalg.svd(rotated, full_matrices=False)
        roots, axes = np.linalg.eigh(products.mT @ products)
        return np.asarray(left @ right @ (axes * np.sqrt(roots.clip(0))[:, None]) @ axes.mT)


def build_score_products(
    fixed: Array, scores: Array, dtype: Any, features: Floats | None
) -> CrossProducts:
    """Return the products of a view's `scores`, as a refit to the repeated rows would have them.

    Scores that are a rotation of `features` are those of PLS, and orthonormal ones those of CCA.
    Any others keep their norms.
    """
    table = copy_to_host(scores)
    if features is not None:
        features = features * np.linalg.norm(table) / np.linalg.norm(features)
        rotation = np.linalg.lstsq(features, table)[0]
        if _is_orthonormal(rotation):
            return RestandardizedFeatureProducts(fixed, features, rotation, dtype)
    is_whitened = table.shape[1] > 1 and _is_orthonormal(table)
    return (RewhitenedProducts if is_whitened else RestandardizedProducts)(fixed, scores, dtype)


def _is_orthonormal(table: Floats) -> bool:
    if not np.allclose(sum_squares(table, 0), 1, atol=_TOLERANCE):
        return False
    return np.allclose(table.T @ table, np.eye(table.shape[1]), atol=_TOLERANCE)
