"""The second moments of resamples of complete data whose only row step is ComBat.

ComBat's regression comes from the moments of a whole batch. One pass over each resample's rows then
scales the residuals by site, and the pipeline does the second regression on their products.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.fitting.moments.resamples import ResampleMoments
from covary.linalg.regression import VARIANCE_TOLERANCE
from covary.preprocessing.layout import Layout
from covary.preprocessing.steps.harmonization import (
    decode_sites,
    estimate_site_scales,
    find_site_columns,
)
from covary.samples.draws import DrawBatch
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block
from covary.samples.regression import Regression


def has_only_harmonization(layout: Layout) -> bool:
    """Return whether ComBat of complete data is the only step that depends on rows."""
    parameters = layout.row_step_parameters
    return (
        bool(parameters)
        and not (layout.ranks or layout.absorbed)
        and all(p.site_name is not None for p in parameters.values())
        and not any(p.distribution or p.has_other_row_steps for p in parameters.values())
        and not any(np.isnan(layout.data.arrays[view]).any() for view in parameters)
    )


class HarmonizedMoments:
    """A layout that `has_only_harmonization`, as a table of raw values."""

    def __init__(self, layout: Layout) -> None:
        parameters = layout.row_step_parameters
        self.layout = replace(
            layout,
            blocks={**layout.blocks, **{view: layout.data.arrays[view] for view in parameters}},
            steps_by_view={
                view: replace(steps, scale=bool(parameters[view].scale))
                if view in parameters
                else steps
                for view, steps in layout.steps_by_view.items()
            },
            row_step_parameters={},
            row_steps={},
        )
        """Its steps scale the features as the row steps of each resample would."""
        self._site_names = {view: p.site_name for view, p in parameters.items()}
        self._moments = ResampleMoments(self.layout)
        self.table = self._moments.table

    def compute_products(self, draws: DrawBatch, has_test: bool) -> tuple[Floats, Floats | None]:
        """Return (batch, d, d) products of the training rows and, if `has_test`, the test rows."""
        from covary.preprocessing.steps.kernels import scale_by_site, sum_site_squares

        table, test_masks = self.table, draws.test_masks if has_test else None
        train = self._moments.compute_products(draws, False)[0]
        test = None if test_masks is None else np.empty_like(train)
        sample = table.build_moments(train)
        views = [
            _ViewRegression(self.layout, table.column_slices, sample, view, site_name)
            for view, site_name in self._site_names.items()
        ]
        for index, counts in enumerate(draws.counts):
            train_rows = np.flatnonzero(counts)
            test_rows = train_rows[:0] if test_masks is None else np.flatnonzero(test_masks[index])
            rows, weights = np.append(train_rows, test_rows), counts[train_rows].astype(float)
            values, split = table.rows.take(rows, axis=0), len(train_rows)
            for view in views:
                residuals, sites = view.compute_residuals(index, rows, values), view.sites[rows]
                squares = np.zeros((view.site_count, residuals.shape[1]))
                sum_site_squares(residuals[:split], sites, weights, squares)
                sizes = np.bincount(sites[:split], weights, view.site_count)
                factors = view.estimate_factors(index, sizes, squares)
                scale_by_site(residuals, sites, factors, values, view.columns.start)
            if counts.dtype != bool:
                values[:split] *= np.sqrt(weights)[:, None]
            train[index] = values[:split].T @ values[:split]
            if test is not None:
                test[index] = values[split:].T @ values[split:]
        return train, test


class _ViewRegression:
    """The regression of one view on its confounds, in each resample of a batch."""

    def __init__(
        self,
        layout: Layout,
        slices: dict[Block, slice],
        sample: MomentSample,
        view: str,
        site_name: object,
    ) -> None:
        block = layout.steps_by_view[view].confounds
        self._coding, self._coded = layout.codings[block], layout.blocks[block]
        self._site_columns = find_site_columns(self._coding, site_name)
        self.columns, self.sites = slices[view], decode_sites(self._coding, site_name, self._coded)
        self.site_count = len(self._coding.levels[site_name])
        regression = Regression.from_sample(sample, block)
        self._coefficients = regression.compute_coefficients(sample, view)
        self._is_absent = regression.is_constant & (sample.means[block] < 0.5)
        self._coded_means, self._magnitudes = sample.means[block], sample.squared_magnitudes[view]
        # The table's columns are centred on all subjects.
        predictions = (self._coded_means - self._coded.mean(axis=0))[:, None] @ self._coefficients
        self._intercepts = sample.means[view] - layout.blocks[view].mean(axis=0) - predictions[:, 0]
        self._confound_columns = slices[block]

    def compute_residuals(self, index: int, rows: NDArray[np.intp], values: Floats) -> Floats:
        """Return the residuals of `values`, the table's `rows`, under resample `index`."""
        coefficients = self._coefficients[index]
        predictions = values[:, self._confound_columns] @ coefficients
        if (is_absent := self._is_absent[index]).any():
            is_unseen = self._coded[:, is_absent][rows].any(axis=1)
            coded, means = self._coded[rows[is_unseen]], self._coded_means[index] * ~is_absent
            averaged = self._coding.average_unseen_levels(coded, means[None])
            predictions[is_unseen] += (averaged - coded) @ coefficients
        predictions += self._intercepts[index]
        return np.subtract(values[:, self.columns], predictions, out=predictions)

    def estimate_factors(self, index: int, sizes: Floats, squares: Floats) -> Floats:
        """Return (sites, features) for sites of these `sizes` and sums of squared residuals."""
        tolerances = VARIANCE_TOLERANCE * (sizes.sum() - 1) * self._magnitudes
        counts = np.outer(sizes, squares.sum(axis=0) > tolerances)
        site_effects = self._coefficients[index, self._site_columns]
        return estimate_site_scales(counts, site_effects, squares)[0]
