"""Remove an absorbed confound again after a null transform that moves rows between its levels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_device_of
from covary.resampling.permutations import CrossProducts, ResamplingScheme, apply_transforms
from covary.samples.levels import Codes


class LevelProducts:
    """The products of the transformed `rows` with the normalised indicators of `level_codes`.

    A statistic reads the products with confounds only through their Gram matrix. A square root of
    that matrix therefore replaces them if it has fewer columns.
    """

    def __init__(self, rows: Floats, level_codes: Codes, scheme: ResamplingScheme) -> None:
        sizes = np.bincount(level_codes)
        cells = level_codes, np.arange(len(rows))
        self._basis = csr_array((sizes[level_codes] ** -0.5, cells))
        # The intercept is a separate confound.
        self._rows, self._scheme = scheme.to_coefficients(rows - rows.mean(axis=0)), scheme
        self.width = min(len(sizes), rows.shape[1])

    def _compute_root(self, transform: NDArray[Any]) -> Floats:
        rows = self._scheme.from_coefficients(apply_transforms(self._rows, transform))
        products = (self._basis @ rows).T
        if products.shape[1] == self.width:
            return products
        eigenvalues, vectors = np.linalg.eigh(products @ products.T)
        return vectors * np.sqrt(np.maximum(eigenvalues, 0))

    def fill_placeholders(
        self, multiply: CrossProducts, start: int, transforms: NDArray[Any]
    ) -> Array:
        """Return `multiply(transforms)`, with these products in `width` columns from `start`."""
        products = multiply(transforms)
        roots = copy_to_device_of(np.array([*map(self._compute_root, transforms)]), products)
        products[..., start : start + self.width] = get_namespace(products).astype(
            roots, products.dtype
        )
        return products
