"""The rows of one resample of a layout, with its ranks and row steps fitted again."""

from dataclasses import replace

import numpy as np

from covary.backend.arrays import Floats
from covary.preprocessing.confounds.coding import AbsorbedLevels
from covary.preprocessing.layout import Layout
from covary.preprocessing.steps.ranks import select_sorted_columns
from covary.samples.basis import build_orthonormal_basis
from covary.samples.draws import Counts, DrawBatch, Masks, list_rows
from covary.samples.levels import equalize_levels
from covary.samples.moment_table import MomentTable
from covary.samples.protocol import Block


class ResampleRows:
    """One resample. Its confounds keep the coding of the full data."""

    def __init__(self, full_layout: Layout, counts: Counts, has_new_rows: bool) -> None:
        """Set `has_new_rows` if `transform_rows` will be called."""
        self._arrays, self._sorted_columns = full_layout.data.arrays, full_layout.sorted_columns
        self._blocks = full_layout.compute_ranked_blocks(counts)
        rows, data = list_rows(counts), full_layout.data
        view_parameters = {
            view: replace(parameters, stores_state=has_new_rows)
            for view, parameters in full_layout.row_step_parameters.items()
        }
        blocks = {name: x[rows] for name, x in self._blocks.items() if name not in view_parameters}
        if full_layout.has_partial_levels(counts):
            blocks |= {
                name: equalize_levels(blocks[name], codes[rows])
                for name, codes in full_layout.level_codes.items()
                if name in blocks
            }
        reads_labels = full_layout.has_label_blocks or any(
            parameters.lasso for parameters in view_parameters.values()
        )
        layout = replace(
            full_layout,
            blocks=blocks,
            ranks={},
            row_step_parameters=view_parameters,
            data=data[rows] if reads_labels else data,
            absorbed={
                view: AbsorbedLevels(levels.codes[rows], levels.coded[rows])
                for view, levels in full_layout.absorbed.items()
                if view in view_parameters
            },
        )
        self.layout = layout.with_row_steps(
            {view: self._arrays[view].take(rows, axis=0) for view in view_parameters},
            {view: select_sorted_columns(x, counts) for view, x in self._sorted_columns.items()},
        )
        """Its blocks hold the resample's rows. Its `data` may still hold all subjects."""

    def transform_rows(self, mask: Masks | None, is_test: bool) -> dict[Block, Floats]:
        """Apply the resample's ranks and row steps to the subjects in `mask`, or to all.

        For test subjects, `score_batch` removes the confounds that were constant in training from
        the variates. Their effect must therefore leave each feature before it is imputed.
        """
        row_steps, rows = self.layout.row_steps, slice(None) if mask is None else mask
        blocks = {name: x[rows] for name, x in self._blocks.items() if name not in row_steps}
        for view, steps in row_steps.items():
            values = self._arrays[view][rows]
            block, basis, coded = self.layout.steps_by_view[view].confounds, None, None
            if block is not None:
                coded, train_coded = blocks[block], self.layout.blocks[block]
                is_unseen = np.ptp(train_coded, axis=0) == 0
                if not is_test:
                    coded = self.layout.codings[block].average_unseen_levels(coded, train_coded)
                elif (is_unseen := is_unseen | self.layout.data.has_drifting_confounds).any():
                    basis = build_orthonormal_basis([coded[:, is_unseen]], len(values))
            columns = self._sorted_columns[view] if steps.quantile_map else None
            if columns and mask is not None:
                columns = select_sorted_columns(columns, mask)
            blocks[view] = steps.transform_with_coded_confounds(values, coded, basis, columns)
        return blocks


class RowStepProducts:
    """Products with the columns and offsets of `table`, which holds all subjects of `layout`."""

    def __init__(self, layout: Layout, table: MomentTable) -> None:
        self._layout, self._table = layout, table

    def compute_products(self, draws: DrawBatch, has_test: bool) -> tuple[Floats, Floats | None]:
        """Return (batch, d, d) products of the training rows and, if `has_test`, the test rows."""
        test_masks, train_products, test_products = draws.test_masks if has_test else None, [], []
        for index, counts in enumerate(draws.counts):
            resample = ResampleRows(self._layout, counts, test_masks is not None)
            train_products.append(self._table.multiply_blocks(resample.layout.blocks))
            if test_masks is not None:
                blocks = resample.transform_rows(test_masks[index], is_test=True)
                test_products.append(self._table.multiply_blocks(blocks))
        return np.stack(train_products), np.stack(test_products) if test_products else None
