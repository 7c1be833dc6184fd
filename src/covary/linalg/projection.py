"""Regression on a few columns and the levels of a factor, with leave-one-out corrections."""

from copy import copy
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.linalg.regression import residualize_columns

_TOLERANCE = 1e-9


class Design(NamedTuple):
    """The predictors of a regression. They span the intercept."""

    columns: Floats
    """(..., rows, columns), of any rank."""
    levels: NDArray[np.intp] | None = None
    """(..., rows): codes from 0, each of which acts as an indicator column."""

    def select_rows(self, rows: NDArray[np.intp]) -> "Design":
        """Return the designs of the samples `rows` (..., rows) of an unbatched design."""
        return Design(self.columns[rows], None if self.levels is None else self.levels[rows])


class _LevelBasis:
    """The normalised indicators of all samples' levels, as one sparse block-diagonal matrix."""

    def __init__(self, levels: NDArray[np.intp], row_scales: Floats) -> None:
        self.codes, self.row_scales = levels, row_scales
        self._shape, samples = levels.shape, levels.reshape(-1, levels.shape[-1])
        level_count = int(levels.max()) + 1
        cells = (samples + level_count * np.arange(len(samples))[:, None]).ravel()
        sizes = np.bincount(cells, row_scales.ravel() ** 2, len(samples) * level_count)
        inverse_norms = compute_inverse_sqrt(sizes, sizes > 0)
        entries = row_scales.ravel() * inverse_norms[cells]
        self.matrix = csr_array(
            (entries, cells, np.arange(len(cells) + 1)), (len(cells), len(sizes))
        )
        self._inverse_norms = inverse_norms.reshape(*levels.shape[:-1], level_count, 1)
        self.leverages = entries.reshape(levels.shape) ** 2
        self.rank = np.count_nonzero(self._inverse_norms, axis=(-2, -1))

    def _compute_coordinates(self, values: Floats) -> Floats:
        width = values.shape[-1]
        rows = np.broadcast_to(values, (*self._shape, width)).reshape(self.matrix.shape[0], width)
        return self.matrix.T @ rows

    def compute_means(self, values: Floats) -> Floats:
        """Return (..., levels, columns), with 0 for a level that a sample lacks."""
        shape = (*self._inverse_norms.shape[:-1], values.shape[-1])
        return self._compute_coordinates(values).reshape(shape) * self._inverse_norms

    def compute_residuals(self, values: Floats) -> Floats:
        fitted_values = self.matrix @ self._compute_coordinates(values)
        return values - fitted_values.reshape(*self._shape, values.shape[-1])


class Projection:
    """Least squares on `design`, in one sample or a batch. The cost is linear in its levels.

    With `row_scales` (..., rows), the square roots of the rows' multiplicities, the rows of all
    values must be multiplied by them too.
    """

    def __init__(self, design: Design, row_scales: Floats | None = None) -> None:
        row_scales = np.ones(design.columns.shape[:-1]) if row_scales is None else row_scales
        self._columns = columns = design.columns * row_scales[..., None]
        threshold = _TOLERANCE * np.sum(columns**2, axis=-2).max(axis=-1, keepdims=True, initial=0)
        self._levels = None if design.levels is None else _LevelBasis(design.levels, row_scales)
        if self._levels:
            columns = self._levels.compute_residuals(columns)
        eigenvalues, self._vectors = np.linalg.eigh(columns.mT @ columns)
        self._is_estimable = eigenvalues > threshold
        inverse_roots = compute_inverse_sqrt(eigenvalues, self._is_estimable)
        self._whitener = self._vectors * inverse_roots[..., None, :]
        self.basis = columns @ self._whitener
        """Orthonormal or zero columns. With the indicators of any levels, they span the design."""
        rank = self._is_estimable.sum(axis=-1) + (self._levels.rank if self._levels else 0)
        self.residual_dof = np.rint(np.vecdot(row_scales, row_scales)).astype(np.intp) - rank

    def select_sample(self, index: int, rows: NDArray[np.bool_]) -> Self:
        """Return one sample of a batch. `rows` must include all of those with a nonzero scale."""
        sample, cells = copy(self), (index, rows)
        sample.basis, sample._columns = self.basis[cells], self._columns[cells]
        sample._vectors, sample._whitener = self._vectors[index], self._whitener[index]
        sample._is_estimable = self._is_estimable[index]
        sample.residual_dof = self.residual_dof[index]
        if self._levels:
            sample._levels = _LevelBasis(self._levels.codes[cells], self._levels.row_scales[cells])
        return sample

    def compute_residuals(self, values: Floats) -> Floats:
        """Return the residuals of `values` (..., rows, columns)."""
        if self._levels is None:
            return residualize_columns(values, self.basis)
        return residualize_columns(self._levels.compute_residuals(values), self.basis, None, True)

    def predict_rows(self, values: Floats, full_design: Design) -> Floats:
        """Regress `values` (batch, rows), and return (batch, all rows) fitted values.

        The samples are rows of `full_design`, whose columns are orthonormal and centered within its
        levels. Of the fits that a sample cannot distinguish, the one of least norm is returned.
        """
        coefficients = self._whitener @ (self.basis.mT @ values[..., None])
        if self._levels is None or full_design.levels is None:
            return coefficients[..., 0] @ full_design.columns.T
        column_means = self._levels.compute_means(self._columns)
        value_means = self._levels.compute_means(values[..., None])
        # The level effects add to the norm, so the inestimable coefficients need not be zero.
        level_sizes = np.bincount(full_design.levels)
        weighted_means = column_means.mT * level_sizes[: column_means.shape[1]]
        identity = np.eye(column_means.shape[-1])
        hessian = identity + weighted_means @ column_means
        null_space = self._vectors * ~self._is_estimable[:, None]
        coefficients += null_space @ np.linalg.solve(
            null_space.mT @ hessian @ null_space + identity * self._is_estimable[:, None],
            null_space.mT @ (weighted_means @ value_means - hessian @ coefficients),
        )
        effects = np.zeros((len(values), len(level_sizes)))
        effects[:, : column_means.shape[1]] = (value_means - column_means @ coefficients)[..., 0]
        return coefficients[..., 0] @ full_design.columns.T + effects[:, full_design.levels]

    def compute_fitted_squares(self, vectors: csr_array) -> Floats:
        """Return the squared norm of one sample's fit to each of `vectors` (count, rows)."""
        coordinates = vectors @ self.basis
        squares = np.vecdot(coordinates, coordinates)
        if self._levels:
            squares += (vectors @ self._levels.matrix).power(2).sum(axis=1)
        return squares

    def compute_leave_one_out_factors(self, row_indices: NDArray[np.intp]) -> Floats:
        """Return (..., row_indices): 1 / (1 - leverage), or 0 for a row that is fitted exactly.

        This factor converts a row's residual to its leave-one-out residual. Omitting the row lowers
        each sum of products of residuals by the factor times the row's product.
        """
        basis_rows = self.basis[..., row_indices, :]
        one_minus_leverage = 1 - np.vecdot(basis_rows, basis_rows)
        if self._levels:
            one_minus_leverage -= self._levels.leverages[..., row_indices]
        return compute_inverse_sqrt(one_minus_leverage, one_minus_leverage > _TOLERANCE) ** 2

    def compute_leave_one_out_contrast(
        self, row_indices: NDArray[np.intp], reference: Floats
    ) -> tuple[Floats, Floats]:
        """Return the weights that compare each left-out row with the other `reference` rows.

        Both arrays are (..., row_indices). In the fit without a row, its residual minus the mean
        reference residual equals the first weight times its residual in the full fit, minus the
        second weight times the sum of the reference residuals in the full fit.
        """
        other_counts = reference.sum() - reference[row_indices]
        reference_residuals = self.compute_residuals(reference[:, None])[..., row_indices, 0]
        row_weights = self.compute_leave_one_out_factors(row_indices) * (
            1 + reference_residuals / other_counts
        )
        return row_weights, np.broadcast_to(1 / other_counts, row_weights.shape)
