"""Summary statistics of one view. All are invariant to the order of its rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.data.columns.categories import get_source_column
from covary.fitting.sources.wide import MIN_STREAMED_CELL_COUNT
from covary.linalg.column_chunks import split_columns
from covary.linalg.masked import center_observed
from covary.summary.checks import find_skewed_and_inflated

MAX_MISSING_FRACTION = 0.5
_MAX_COLLINEARITY_FEATURES = 2_000
"""Collinearity is measured among at most this many features, evenly spaced."""
_RANK_TOLERANCE = 1e-12
"""Eigenvalues below this fraction of the largest are exact dependencies, which models ignore."""
_MIN_COMPLETE_ROWS_PER_FEATURE = 5


@dataclass(frozen=True)
class ViewProfile:
    """Summary statistics of one view.

    A feature is usable if it is not constant and is observed in at least half of the subjects.
    """

    subject_count: int
    """The number of subjects with at least one observed value."""
    feature_count: int
    usable_count: int
    incomplete_fraction: float
    """The fraction of subjects with at least one missing value."""
    mostly_missing_features: pd.Index
    """Features that are more than half missing. Empty if all other features are constant."""
    skewed_fraction: float
    """The fraction of usable features that are strongly skewed or zero-inflated."""
    typical_r: float
    """The root mean square correlation between features, corrected for sampling error."""
    largest_vif: float
    """The largest variance inflation factor. NaN if the view is wide."""
    rank: int
    """A lower bound on the rank of the view."""
    is_categorical: bool
    """Whether the view encodes one categorical variable, or is a single binary column."""
    is_design: bool
    """Whether each subject is in exactly one cell, and no cell has only one subject."""

    @classmethod
    def from_array(cls, name: str, values: Floats, columns: pd.Index) -> Self:
        """Profile `values` (n, p) in column chunks. `name` is used in error messages."""
        n, p = values.shape
        missing_fractions, row_missing_counts = np.zeros(p), np.zeros(n, np.intp)
        is_nonconstant, is_skewed = np.zeros((2, p), bool)
        for column_slice in split_columns(n, p):
            chunk = values[:, column_slice]
            missing_mask = np.isnan(chunk)
            missing_fractions[column_slice] = missing_mask.mean(axis=0)
            row_missing_counts += missing_mask.sum(axis=1)
            is_nonconstant[column_slice] = np.fmax.reduce(chunk) > np.fmin.reduce(chunk)
            is_skewed[column_slice] = np.logical_or(*find_skewed_and_inflated(chunk))
        if not is_nonconstant.any():
            raise InputError(f"No feature of view {name!r} varies. Choose other columns.")
        is_mostly_missing = missing_fractions > MAX_MISSING_FRACTION
        is_mostly_missing &= (is_nonconstant & ~is_mostly_missing).any()
        usable_indices = np.flatnonzero(is_nonconstant & ~is_mostly_missing)
        subject_count = int(np.sum(row_missing_counts < p))
        sampled_indices = usable_indices[:: -(-len(usable_indices) // _MAX_COLLINEARITY_FEATURES)]
        typical_r, vif, rank = _measure_collinearity(values, sampled_indices, subject_count)
        # Mean imputation hides collinearity, so also use the complete rows if there are enough.
        if row_missing_counts.any() and len(usable_indices) < subject_count:
            is_complete = ~np.isnan(values)[:, sampled_indices].any(axis=1)
            complete_rows = values[:, sampled_indices][is_complete]
            if len(complete_rows) >= _MIN_COMPLETE_ROWS_PER_FEATURE * len(sampled_indices):
                vif = max(vif, _compute_largest_vif(complete_rows))
        is_one_category = get_source_column(columns[0]) is not None
        is_one_category = is_one_category and len(set(map(get_source_column, columns))) == 1
        return cls(
            subject_count=subject_count,
            feature_count=p,
            usable_count=len(usable_indices),
            incomplete_fraction=float(np.mean(row_missing_counts > 0)),
            mostly_missing_features=columns[is_mostly_missing],
            skewed_fraction=float(is_skewed[usable_indices].mean()),
            typical_r=typical_r,
            largest_vif=vif if len(usable_indices) < subject_count else np.nan,
            rank=rank,
            is_categorical=is_one_category or (p == 1 and pd.Series(values[:, 0]).nunique() == 2),
            is_design=is_one_category and _is_valid_design(values),
        )

    @property
    def is_wide(self) -> bool:
        """Whether the view has at least as many usable features as subjects."""
        return self.usable_count >= self.subject_count

    @property
    def is_streamed(self) -> bool:
        """Whether the view is so large and wide that ranking or imputation slows every resample."""
        return self.is_wide and self.subject_count * self.feature_count >= MIN_STREAMED_CELL_COUNT


def _measure_collinearity(
    values: Floats, column_indices: NDArray[np.intp], subject_count: int
) -> tuple[float, float, int]:
    """Return the typical correlation, the largest VIF and the rank of the selected columns."""
    n, p = len(values), len(column_indices)
    normalized = np.empty((n, p), order="F")
    for column_slice in split_columns(n, p):
        chunk = values[:, column_indices[column_slice]]
        chunk = center_observed(chunk, np.isnan(chunk))[0]
        chunk /= np.abs(chunk).max(axis=0)  # avoids overflow in the sum of squares
        normalized[:, column_slice] = chunk / np.linalg.norm(chunk, axis=0)
    gram = normalized.T @ normalized if p < n else normalized @ normalized.T
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_nonzero = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
    excess_r_squared = vif = np.nan
    if p > 1:
        excess_r_squared = (np.sum(eigenvalues**2) - p) / (p * (p - 1)) - 1 / (subject_count - 1)
    if p < n:
        vif = np.max(eigenvectors[:, is_nonzero] ** 2 @ (1 / eigenvalues[is_nonzero]))
    return float(np.sqrt(np.maximum(excess_r_squared, 0))), float(vif), int(is_nonzero.sum())


def _compute_largest_vif(complete_rows: Floats) -> float:
    nonconstant_indices = np.flatnonzero(np.ptp(complete_rows, axis=0))
    if not len(nonconstant_indices):
        return 1.0
    return _measure_collinearity(complete_rows, nonconstant_indices, len(complete_rows))[1]


def _is_valid_design(values: Floats) -> bool:
    is_one_hot = np.isin(values, [0, 1]).all() and np.all(values.sum(axis=1) == 1)
    return bool(is_one_hot and np.all(values.sum(axis=0) != 1))
