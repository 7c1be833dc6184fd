"""The second moments of resamples whose missing values are imputed from the confounds.

`fit_row_steps` regresses each feature on the confounds in its observed rows, and sets its missing
residuals to zero. A regression on all rows has the same residuals once each missing value is
replaced by its prediction. That replacement is a sparse update of a fixed table's products.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Floats
from covary.fitting.moments.resamples import ResampleMoments
from covary.linalg.masked import RIDGE, Mask, center_observed, group_missing_patterns
from covary.preprocessing.layout import Layout
from covary.preprocessing.steps.row_steps import ConfoundBasis, filter_by_observed_counts
from covary.samples.draws import Counts, DrawBatch, Masks
from covary.samples.protocol import Block

_RANK_TOLERANCE = 1e-10
"""Between those of `select_leading_axes`: a resample for which it matters is ill-conditioned."""


def has_sparse_imputation(layout: Layout) -> bool:
    """Return whether mean imputation of residuals is the only step that depends on rows."""
    parameters = layout.row_step_parameters.values()
    return (
        bool(parameters)
        and not (layout.ranks or layout.absorbed)
        and not any(p.is_pairwise or p.distribution or p.requires_rows for p in parameters)
        and all(np.ptp(layout.blocks[block], axis=0).all() for block in _list_confounds(layout))
    )


def _list_confounds(layout: Layout) -> list[Block]:
    blocks = dict.fromkeys(steps.confounds for steps in layout.steps_by_view.values())
    return [block for block in blocks if block is not None]


class _Pattern(NamedTuple):
    """Features of one view that are missing in the same rows."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    """Their indices in the table."""


class ImputedMoments:
    """A layout that `has_sparse_imputation`, as a table of raw values and whitened confounds."""

    def __init__(self, layout: Layout) -> None:
        self.source_layout, blocks, masks = layout, dict(layout.blocks), {}
        for block in _list_confounds(layout):
            basis = ConfoundBasis.from_coded(layout.codings[block], blocks[block]).basis
            blocks[block] = basis[:, 1:] * len(layout) ** 0.5
        for view in layout.row_step_parameters:
            values = layout.data.arrays[view]
            masks[view] = np.isnan(values)
            blocks[view] = np.where(masks[view], center_observed(values, masks[view])[1], values)
        self.layout = replace(
            layout, blocks=blocks, row_step_parameters={}, row_steps={}, missing_masks={}
        )
        self._moments = ResampleMoments(self.layout)
        self.table = table = self._moments.table
        indices, slices = np.arange(table.rows.shape[1]), table.column_slices
        self.predictor_columns = {
            view: np.append(0, indices[slices.get(layout.steps_by_view[view].confounds, slice(0))])
            for view in masks
        }
        """By view, the intercept and the confounds."""
        self.basis_columns = np.unique(np.concatenate(list(self.predictor_columns.values())))
        self.basis = table.rows.take(self.basis_columns, axis=1)
        self._patterns = {
            view: [
                _Pattern(rows, slices[view].start + np.array(columns))
                for rows, columns in group_missing_patterns(mask)
            ]
            for view, mask in masks.items()
        }
        missing_mask = np.zeros(table.rows.shape, bool)
        for view, mask in masks.items():
            missing_mask[:, slices[view]] = mask
        self.cells = csr_array(missing_mask).astype(float)
        """(subjects, table columns): 1 for each missing cell."""
        self.cell_indices = self.cells.indptr.astype(np.uintp), self.cells.indices.astype(np.uintp)
        self.placeholders = np.zeros(len(indices))
        """The value that a column's missing cells have in the table: zero, up to rounding."""
        self.placeholders[self.cells.indices] = table.rows[missing_mask]

    def fit_imputation(self, draws: DrawBatch, has_test: bool) -> "ImputedBatch":
        """Fit the regressions of every feature in every resample, and impute."""
        train, test = self._moments.compute_products(draws, has_test)
        counts = np.ascontiguousarray(draws.counts)
        coefficients = np.zeros((len(draws), train.shape[-1], len(self.basis_columns)))
        observed_counts = np.repeat(train[:, 0, :1], train.shape[-1], axis=1)
        steps_by_view, lacks_confound = dict(self.layout.steps_by_view), np.zeros(len(draws), bool)
        for view, parameters in self.source_layout.row_step_parameters.items():
            rank = self._fit_view(view, train, counts, coefficients, observed_counts)
            lacks_confound |= rank < len(self.predictor_columns[view])
            n, observed = train[:, 0, :1], observed_counts[:, self.table.column_slices[view]]
            is_dropped, is_undersampled = filter_by_observed_counts(
                observed, n, rank[:, None], parameters
            )
            # The variance of a feature refers to its observed rows.
            ratios = np.maximum(1, observed - 1) / np.maximum(1, n - 1) if parameters.scale else 1
            steps_by_view[view] = replace(
                steps_by_view[view],
                scale=bool(parameters.scale),
                scale_multipliers=np.sqrt(ratios) * ~(is_dropped | is_undersampled),
            )
        layout = replace(self.layout, steps_by_view=steps_by_view)
        batch = ImputedBatch(
            self, layout, counts, coefficients, observed_counts, lacks_confound, train, test
        )
        batch.update_products(draws.test_masks)
        return batch

    def _fit_view(
        self, view: str, products: Floats, counts: Counts, out: Floats, observed_counts: Floats
    ) -> NDArray[np.intp]:
        """Set the view's coefficients in `out` and its `observed_counts`. Return the ranks."""
        predictors = self.predictor_columns[view]
        positions = np.searchsorted(self.basis_columns, predictors)
        basis, cross_products = self.basis.take(positions, axis=1), products[:, predictors]
        gram = cross_products[..., predictors]
        squares, axes = np.linalg.eigh(gram)
        is_spanned = squares > _RANK_TOLERANCE * squares[:, -1:]
        penalty = (axes * np.where(is_spanned, RIDGE * squares, 1)[:, None]) @ axes.mT
        for rows, columns in self._patterns[view]:
            missing_basis = basis.take(rows, axis=0)
            weighted = counts.take(rows, axis=1)[:, None] * np.ascontiguousarray(missing_basis.T)
            missing_gram = (weighted.reshape(-1, len(rows)) @ missing_basis).reshape(gram.shape)
            observed_gram, placeholders = gram - missing_gram, self.placeholders[columns]
            sums = cross_products[..., columns] - missing_gram[..., :1] * placeholders
            observed_counts[:, columns] = observed_gram[:, 0, :1]
            # The minimum-norm solution depends on the origin, which is the observed mean.
            means = sums[:, :1] / np.maximum(1, observed_gram[:, :1, :1])
            solution = np.linalg.solve(
                observed_gram + penalty, sums - observed_gram[..., :1] * means
            )
            solution[:, :1] += means - placeholders
            out[:, columns[:, None], positions] = solution.mT
        return np.count_nonzero(is_spanned, axis=1)


@dataclass(frozen=True)
class ImputedBatch:
    """The imputation of a batch of resamples."""

    storage: ImputedMoments
    layout: Layout
    """Its steps scale and filter the features as the row steps of each resample would."""
    counts: Counts
    coefficients: Floats
    """(batch, table columns, basis columns): they predict what is added to a missing cell."""
    observed_counts: Floats
    """(batch, table columns)."""
    lacks_confound: Mask
    """(batch,): whether the confounds have a lower rank than in all subjects."""
    train_products: Floats
    test_products: Floats | None

    def _iterate_updates(self) -> Iterator[Floats]:
        """Yield for each resample what is added to each missing cell, in a reused buffer."""
        from covary.preprocessing.steps.kernels import predict_cells

        storage, updates = self.storage, np.empty(self.storage.cells.nnz)
        for coefficients in self.coefficients:
            predict_cells(storage.basis, coefficients, *storage.cell_indices, updates)
            yield updates

    def update_products(self, test_masks: Masks | None) -> None:
        """Change the products of the table to those of each resample's imputed rows."""
        from covary.preprocessing.steps.kernels import multiply_cell_updates

        rows, cell_indices = self.storage.table.rows, self.storage.cell_indices
        parts = [(self.train_products, self.counts)]
        if self.test_products is not None and test_masks is not None:
            parts.append((self.test_products, test_masks))
        for index, updates in enumerate(self._iterate_updates()):
            for products, counts in parts:
                change = np.zeros(products.shape[1:])
                weights = counts[index].astype(float)
                multiply_cell_updates(rows, weights, *cell_indices, updates, change)
                products[index] += change + change.T

    def iterate_scores(self, weights: Floats) -> Iterator[Floats]:
        """Yield each resample's imputed rows of all subjects, times its `weights` (columns, k).

        The scores are centred on the resample.
        """
        cells, sums = self.storage.cells.copy(), self.train_products[:, :1]
        weights = weights.copy()
        weights[:, :1] -= sums @ weights / np.maximum(1, sums[..., :1])
        for updates, resample_weights in zip(self._iterate_updates(), weights, strict=True):
            cells.data = updates
            scores = self.storage.table.rows @ resample_weights
            scores += cells @ resample_weights
            yield scores
