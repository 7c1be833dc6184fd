"""Convert a `Views` to the numeric blocks on which the fitting engine operates."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.caching import locked_cached_property
from covary.data.views import Views
from covary.linalg.masked import Mask
from covary.linalg.sorted_columns import SortedColumns
from covary.preprocessing.confounds.absorption import get_level_codes
from covary.preprocessing.confounds.coding import AbsorbedLevels, ConfoundCoding, EarlyRemoval
from covary.preprocessing.confounds.expansion import ConfoundSteps
from covary.preprocessing.pipeline import PreprocessedSample, ViewSteps, fit_pipeline
from covary.preprocessing.steps.ranks import Ranks
from covary.preprocessing.steps.reduction import compute_sparse_axes
from covary.preprocessing.steps.row_steps import ConfoundBasis, RowSteps, fit_row_steps
from covary.preprocessing.view_parameters import ViewParameters
from covary.samples.levels import Codes, equalize_levels
from covary.samples.moment_table import compute_total_moments
from covary.samples.protocol import Block
from covary.samples.rows import RowSample


def code_confounds(
    data: Views,
) -> tuple[dict[str, Block], dict[Block, ConfoundCoding], dict[Block, NDArray[np.float64]]]:
    """Return each view's confound block, and the coding and coded values of each distinct block."""
    blocks_by_key: dict[object, Block] = {}
    blocks, codings, values = {}, {}, {}
    for view, frame in data.confounds.items():
        block = blocks[view] = blocks_by_key.setdefault(
            data.get_confound_key(view), ("confounds", view)
        )
        if block not in codings:
            codings[block] = ConfoundCoding.from_confounds(
                frame, data.formulas.get(view), data.get_terms(view)
            )
            values[block] = codings[block].encode_confounds(frame)
            if (codes := get_level_codes(data, view)) is not None:
                values[block] = equalize_levels(values[block], codes)
    return blocks, codings, values


@dataclass(frozen=True)
class Layout:
    """The arrays of the views and their coded confounds, with the steps to fit for each view."""

    blocks: Mapping[Block, NDArray[np.float64]]
    steps_by_view: Mapping[str, ViewSteps]
    codings: Mapping[Block, ConfoundCoding]
    ranks: Mapping[str, Ranks]
    early_removals: Mapping[str, EarlyRemoval]
    """For the views whose confounds were regressed out before ranking."""
    data: Views
    """The input data, with imputed confounds and any derived confound columns."""
    confound_steps: Mapping[str, ConfoundSteps]
    row_step_parameters: Mapping[str, ViewParameters]
    """For the views that require row steps. Their `blocks` hold the output for all subjects."""
    row_steps: Mapping[str, RowSteps]
    missing_masks: Mapping[str, Mask]
    """For the views that had missing values."""
    absorbed: Mapping[str, AbsorbedLevels] = field(default_factory=dict)
    """For the views that have an absorbed confound. Their blocks have equal level means."""

    def __len__(self) -> int:
        return len(next(iter(self.blocks.values())))

    @property
    def column_count(self) -> int:
        """The number of columns in all blocks."""
        return sum(values.shape[1] for values in self.blocks.values())

    @property
    def unreduced_views(self) -> list[str]:
        """The views that have neither PCA nor predefined axes."""
        return [
            view for view, steps in self.steps_by_view.items() if steps.pca is steps.axes is None
        ]

    @property
    def has_label_blocks(self) -> bool:
        """Whether `blocks` include labels or a reference."""
        return any(steps.label_blocks for steps in self.steps_by_view.values())

    @property
    def guide_blocks(self) -> dict[str, Block]:
        """By view, the block of any guide."""
        return {
            v: steps.guide for v, steps in self.steps_by_view.items() if steps.guide is not None
        }

    @property
    def is_preprocessed(self) -> bool:
        """Whether the row steps gave the final features, none of them constant or imputed."""
        return not (self.absorbed or self.missing_masks) and all(
            view in self.row_steps
            and view in self.unreduced_views
            and self.row_steps[view].scale_factors.all()
            for view in self.steps_by_view
        )

    @property
    def is_wide(self) -> bool:
        """Whether a view has more features than subjects, so that its covariance is not
        computed.
        """
        return any(self.blocks[view].shape[1] > len(self) for view in self.steps_by_view)

    @property
    def has_extreme_values(self) -> bool:
        """Whether a column has outliers so large that its sums lose the precision of other rows."""
        for block, values in self.blocks.items():
            if block in self.ranks or not values.size:
                continue
            subsample = values[:: max(1, len(self) // 100)]
            lower, upper = np.quantile(subsample, [0.05, 0.95], axis=0)
            limits = np.where(upper > lower, 1e5 * (upper - lower), np.inf)
            # The range of the whole block is several times faster, and usually decides.
            if np.any(np.ptp(values) > limits) and np.any(np.ptp(values, axis=0) > limits):
                return True
        return False

    @locked_cached_property
    def sorted_columns(self) -> dict[str, SortedColumns]:
        """For the views whose row steps require sorting, so that resamples share one sort."""
        return {
            view: SortedColumns.from_table(self.data.arrays[view])
            for view, parameters in self.row_step_parameters.items()
            if parameters.requires_sorting
        }

    @property
    def level_codes(self) -> dict[Block, Codes]:
        """The absorbed level of each row, for the blocks that are centred within levels."""
        return {
            block: levels.codes
            for view, levels in self.absorbed.items()
            for block in (view, self.steps_by_view[view].confounds, self.steps_by_view[view].guide)
            if block is not None
        }

    def has_partial_levels(self, counts: NDArray[Any]) -> bool:
        """Return whether the (..., rows) `counts` differ between the rows of an absorbed level."""
        for levels in self.absorbed.values():
            row_by_level = np.empty(levels.codes.max() + 1, np.intp)
            row_by_level[levels.codes] = np.arange(len(self))
            if not np.array_equal(counts.take(row_by_level[levels.codes], axis=-1), counts):
                return True
        return False

    def compute_ranked_blocks(
        self, counts: NDArray[Any] | None = None
    ) -> dict[Block, NDArray[np.float64]]:
        """Return all rows of all blocks, after any rank transform.

        The ranks refer to a resample that has each row `counts` times, or by default to all rows.
        """
        blocks = dict(self.blocks)
        for view, ranks in self.ranks.items():
            blocks[view] = ranks.compute_ranks(counts)
        return blocks

    def transform_distributions(self) -> Views:
        """Return the data after any ranks, normal scores and harmonization, and no other step."""
        blocks, transformed_arrays = self.compute_ranked_blocks(), {}
        for view, steps in self.row_steps.items():
            values = steps.transform_distribution(self.data.arrays[view])
            if steps.harmonization:
                values = steps.harmonization.transform_values(values, self.data.confounds[view])
            # Zero a dropped feature: a null transform would break its ties and pass the filter.
            transformed_arrays[view] = np.where(steps.is_dropped, 0.0, values)
        return self.data.with_values(
            transformed_arrays | {view: blocks[view] for view in self.ranks}
        )

    def compute_scale_factors(self, prepared: PreprocessedSample, view: str) -> Floats:
        """Return the product of all scale factors that were applied to the residuals of `view`."""
        steps = self.row_steps.get(view)
        return prepared.views[view].scale_factors * (steps.scale_factors if steps else 1)

    def with_row_steps(
        self,
        values: Mapping[str, Floats],
        sorted_columns: Mapping[str, SortedColumns] | None = None,
        cell_indicators: Floats | None = None,
    ) -> "Layout":
        """Return the layout with the row steps fitted to `values`, which are arrays by view.

        Any `sorted_columns` of those save a sort, and are overwritten. Any `cell_indicators`
        (rows, cells) are covariates of ComBat, whose effects remain in the harmonized views.
        """
        blocks = dict(self.blocks)
        steps_by_view = dict(self.steps_by_view)
        row_steps = dict(self.row_steps)
        missing_masks = {
            view: mask for view, mask in self.missing_masks.items() if view not in values
        }
        parameters_by_view = {
            view: parameters
            for view, parameters in self.row_step_parameters.items()
            if view in values
        }
        bases = {
            block: ConfoundBasis.from_coded(self.codings[block], blocks[block])
            for block in {steps_by_view[view].confounds for view in parameters_by_view} - {None}
        }
        for view, parameters in parameters_by_view.items():
            confounds = bases.get(steps_by_view[view].confounds)
            if confounds and cell_indicators is not None and parameters.site_name is not None:
                coded = confounds.coding.encode_confounds(self.data.confounds[view])
                confounds = ConfoundBasis.from_coded(confounds.coding, coded, cell_indicators)
            columns = sorted_columns.get(view) if sorted_columns else None
            result = fit_row_steps(
                values[view], parameters, confounds, self.absorbed.get(view), columns
            )
            blocks[view], row_steps[view] = result.table, result.steps
            axes = (
                compute_sparse_axes(result.table, parameters, self.data.labels)
                if parameters.has_sparse_reduction
                else result.axes
            )
            steps_by_view[view] = replace(steps_by_view[view], axes=axes)
            missing_masks |= {view: result.missing_mask} if result.missing_mask.any() else {}
        return replace(
            self,
            blocks=blocks,
            steps_by_view=steps_by_view,
            row_steps=row_steps,
            missing_masks=missing_masks,
        )

    def with_guides(self, guides: Mapping[str, Floats]) -> "Layout":
        """Return the layout with each view's guide. Views with the same confounds share a block."""
        blocks, steps_by_view = dict(self.blocks), dict(self.steps_by_view)
        names: dict[int, Block] = {}
        for view, columns in guides.items():
            name = names.setdefault(id(columns), ("guide", view))
            blocks[name] = columns if columns.size else np.zeros((len(self), 1))
            steps_by_view[view] = replace(steps_by_view[view], guide=name)
        return replace(self, blocks=blocks, steps_by_view=steps_by_view)

    def with_label_indicators(self, indicators: Floats) -> "Layout":
        """Return the layout with `indicators` (subjects, labels) as a block of all views."""
        name = "labels", "indicators"
        steps = {v: replace(s, label_indicators=name) for v, s in self.steps_by_view.items()}
        return replace(self, blocks={**self.blocks, name: indicators}, steps_by_view=steps)

    def with_views(self, arrays: Mapping[str, NDArray[np.float64]]) -> "Layout":
        """Return the same layout with the values of some views replaced by `arrays`.

        The block of a view with row steps is stale until those are fitted again from `data`.
        """
        blocks = dict(self.blocks)
        for view in arrays.keys() - self.row_step_parameters.keys():
            levels = self.absorbed.get(view)
            blocks[view] = equalize_levels(arrays[view], levels.codes) if levels else arrays[view]
        ranks = {view: Ranks(arrays[view]) for view in self.ranks}
        data = self.data.with_values(arrays) if self.row_step_parameters else self.data
        return replace(self, blocks=blocks, ranks=ranks, data=data)

    def preprocess_all_rows(self, as_rows: bool = False, rotate: bool = True) -> PreprocessedSample:
        """Fit the pipeline to all subjects, on moments unless those are too large or
        ill-conditioned.

        If `rotate` is false, the result is stored as rows, and unreduced views keep their features.
        """
        blocks = self.compute_ranked_blocks()
        if not rotate:
            return fit_pipeline(
                RowSample.from_blocks(blocks),
                self.steps_by_view,
                unrotated_views=self.unreduced_views,
            )
        if not (as_rows or self.is_wide):
            prepared = fit_pipeline(compute_total_moments(blocks), self.steps_by_view)
            if not (
                prepared.is_ill_conditioned
                or any(v.axes.is_ill_conditioned for v in prepared.views.values())
            ):
                return prepared
        return fit_pipeline(RowSample.from_blocks(blocks), self.steps_by_view)
