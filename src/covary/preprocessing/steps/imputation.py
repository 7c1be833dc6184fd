"""Impute missing values by their conditional mean, given the subject's other features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from covary.backend.arrays import Floats
from covary.linalg.masked import Mask, compute_pairwise_covariance
from covary.linalg.principal_axes import select_leading_axes
from covary.samples.rows import RowSample

_MIN_NOISE_FRACTION = 1e-3
"""As a fraction of the mean variance. It bounds a pairwise covariance's condition number."""
_MAX_COVARIANCE_WIDTH = 2_000
_BATCH_VALUE_COUNT = 2**18


@dataclass(frozen=True)
class ConditionalMeanImputer:
    """Imputes conditional means under a covariance of leading axes plus isotropic noise."""

    factors: Floats
    """(features, axes): each axis times the square root of its non-noise fraction of variance."""

    @classmethod
    def from_table(
        cls, table: Floats, missing_mask: Mask, pca: float | None
    ) -> tuple[Self, Floats]:
        """Return an imputer fitted to the pairwise covariance of `table`, and its leading axes.

        Small and negative eigenvalues are raised to the noise variance, which makes the covariance
        positive definite. For a very wide table, the covariance matrix is not computed, and the
        axes are those of the zero-filled table.
        """
        (n, p), nonconstant_count = table.shape, max(1, int(np.count_nonzero(table.any(axis=0))))
        if p > max(n, _MAX_COVARIANCE_WIDTH):
            sample = RowSample.from_blocks({"table": table})
            axes = sample.rotate_block("table", pca)[1]
            total_variance = sample.compute_variances("table").sum()
            min_eigenvalue = 0
        else:
            variances, vectors = np.linalg.eigh(compute_pairwise_covariance(table, missing_mask))
            min_eigenvalue, variances = variances[0], np.maximum(variances[::-1], 0)
            axes = select_leading_axes(variances, vectors[:, ::-1].copy(), pca)
            total_variance = variances.sum()
        vectors = axes.compute_vectors()
        discarded_variance = (total_variance - axes.variances.sum()) / max(
            1, nonconstant_count - len(axes.variances)
        )
        noise = (
            max(
                discarded_variance,
                -min_eigenvalue,
                _MIN_NOISE_FRACTION * total_variance / nonconstant_count,
            )
            or 1.0
        )
        return cls(vectors * np.sqrt(1 - noise / np.maximum(axes.variances, noise))), vectors

    def impute_in_place(self, table: Floats, missing_mask: Mask) -> None:
        """Set the missing entries of each row x of `table` to (I - GG')⁻¹ GU'x.

        U is `factors`, and G its rows for the missing features. Subjects with the same number of
        missing values are solved together.
        """
        rows, columns = np.divmod(np.flatnonzero(missing_mask), missing_mask.shape[1])
        feature_count, axis_count = self.factors.shape
        counts, projections = np.bincount(rows, minlength=len(table)), table @ self.factors
        starts = np.cumsum(counts) - counts
        # GG' is gathered from UU' if that is smaller than all the matrices G together.
        has_gram = feature_count**2 <= min(len(rows) * axis_count, _MAX_COVARIANCE_WIDTH**2)
        if has_gram:
            complement = np.eye(feature_count) - self.factors @ self.factors.T
            predictions = projections @ self.factors.T
        for count in np.flatnonzero(np.bincount(counts)[1:]) + 1:
            matching_rows = np.flatnonzero(counts == count)
            for batch_rows in np.array_split(
                matching_rows, -(-len(matching_rows) * count * axis_count // _BATCH_VALUE_COUNT)
            ):
                missing_columns = columns[starts[batch_rows, None] + np.arange(count)]
                cells = batch_rows[:, None], missing_columns
                if has_gram and count <= axis_count:
                    pairs = missing_columns[:, :, None] * feature_count + missing_columns[:, None]
                    imputed = np.linalg.solve(complement.take(pairs), predictions[cells][..., None])
                else:
                    g = self.factors.take(missing_columns, axis=0)
                    imputed = _solve_factored(g, projections[batch_rows, :, None])
                table[cells] = imputed[..., 0]


def _solve_factored(g: Floats, z: Floats) -> Floats:
    """Return (I - GG')⁻¹ Gz for a batch, from the smaller of two equivalent systems."""
    row_count, column_count = g.shape[1:]
    if row_count <= column_count:
        return np.linalg.solve(np.eye(row_count) - g @ g.mT, g @ z)
    return g @ np.linalg.solve(np.eye(column_count) - g.mT @ g, z)
