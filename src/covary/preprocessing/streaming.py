"""Fit the preprocessing in one pass over chunks of rows."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any, NamedTuple, Self

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.memory import check_memory
from covary.data.alignment.features import align_features
from covary.data.alignment.visits import GroupOrigin
from covary.data.digests import RowDigests
from covary.data.views import Views
from covary.linalg.regression import VARIANCE_TOLERANCE
from covary.preprocessing.confounds.coding import (
    ConfoundEffect,
)
from covary.preprocessing.confounds.streamed_design import CodedBlock, StreamedDesign
from covary.preprocessing.disclosure.rare_feature_levels import LevelCounter
from covary.preprocessing.fitted import FittedView
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, compute_squared_magnitudes
from covary.samples.regression import Regression


def find_multipass_step(prepare: Prepare, first_chunk: Views) -> str | None:
    """Return a description of a step that requires all rows at once, or None."""
    view_parameters = prepare.resolve_view_parameters(first_chunk.names).values()
    is_used_by_step = {
        "Ranking": any(parameters.distribution for parameters in view_parameters),
        "Imputation of missing values": prepare.missing != "error",
        "Harmonization": any(parameters.site_name for parameters in view_parameters),
        "A filter, robust scaling or a sparse reduction": any(
            r.requires_rows for r in view_parameters
        ),
        "A formula, or a derived confound column,": bool(first_chunk.formulas)
        or prepare.square_confounds
        or prepare.normalize_confounds,
    }
    return next((step for step, is_used in is_used_by_step.items() if is_used), None)


def check_single_pass(multipass_step: str | None) -> None:
    """Raise InputError if `find_multipass_step` returned a step."""
    if multipass_step:
        raise InputError(f"{multipass_step} needs all rows at once. Remove it, or call fit.")


class _BlockSums(NamedTuple):
    """What the products with a `StreamedDesign` show about a view or a block of confounds."""

    center: Floats
    centered_products: Floats
    """(design columns, columns), after `center` is subtracted."""
    levels: list[int]
    """The design columns of the levels that are absorbed."""
    level_means: Floats
    """(levels, columns), relative to `center`."""

    @classmethod
    def from_products(cls, products: Floats, levels: list[int], design: StreamedDesign) -> Self:
        center = products[0] / design.column_sums[0]
        centered = products - np.outer(design.column_sums, center)
        return cls(center, centered, levels, centered[levels] / design.column_sums[levels, None])

    def compute_level_product(self, other: Self, design: StreamedDesign, ndim: int) -> Any:
        """Return the part of the product with `other` that absorption removes from it.

        If `ndim` is 1, only the diagonal is returned.
        """
        subscripts, total = "li,lj->ij" if ndim == 2 else "li,li->i", 0
        if self.levels:
            level_sums = other.centered_products[self.levels]
            if other.levels:
                counts = design.count_shared_rows(self.levels, other.levels)
                level_sums -= counts @ other.level_means
            total += np.einsum(subscripts, self.level_means, level_sums, optimize=True)
        if other.levels:
            level_sums = self.centered_products[other.levels]
            total += np.einsum(subscripts, level_sums, other.level_means, optimize=True)
        return total


class StreamingMoments:
    """Accumulated sums of products, centred on the first chunk's means.

    Any chunk may add levels to a confound. Unless `stores_covariance` is true, only the sums of
    squares of the features are accumulated.
    """

    def __init__(self, first_layout: Layout, stores_covariance: bool) -> None:
        data, self._stores_covariance, self.row_count = first_layout.data, stores_covariance, 0
        self.row_digests: RowDigests | None = None
        if stores_covariance:
            task_description = f"The covariances of {data.shape[1]:,} features"
            check_memory(48 * data.shape[1] ** 2, task_description, "Use StochasticCCA.")
        self._offsets = {view: values.mean(axis=0) for view, values in data.arrays.items()}
        self._baselines = {
            view: np.median(values[:3], axis=0) for view, values in data.arrays.items()
        }
        self._deviation_counts = {
            view: np.zeros(len(row), int) for view, row in self._baselines.items()
        }
        self._level_counter = LevelCounter(data)
        first_rows = {block: values[:3] for block, values in first_layout.blocks.items()}
        self._first_layout = replace(
            first_layout,
            blocks={b: values.copy() for b, values in first_rows.items()},
            data=data[:3],
            absorbed={},
        )
        self._design = StreamedDesign(first_layout)
        pairs = combinations_with_replacement(data.names, 2)
        self._products: dict[Any, Any] = {
            (a, b): 0.0 for a, b in pairs if stores_covariance or a == b
        }

    def add_chunk(self, data: Views) -> None:
        """Add the rows of `data` to the sums."""
        data.check_finite()
        first_data, arrays = self._first_layout.data, {}
        for view, columns in first_data.columns.items():  # validate before modifying any state
            arrays[view] = align_features(data, view, columns, first_data.spaces.get(view))
            if len(data.columns[view]) > len(columns):
                raise InputError(
                    f"View {view!r} has columns that the first chunk lacks: "
                    f"{format_list(data.columns[view].difference(columns))}. Every chunk must have "
                    "the same columns, with an indicator for every level of a category."
                )
        structures = {
            (chunk.groups is None or chunk.group_origin is GroupOrigin.IDS, chunk.strata is None)
            for chunk in (data, first_data)
        }
        if len(structures) > 1:
            raise InputError("Give groups and strata with every chunk, or with none.")
        tables = {view: values - self._offsets[view] for view, values in arrays.items()}
        self._design.add_chunk(data, tables)
        for view, values in arrays.items():
            is_undecided = self._deviation_counts[view] < 2
            self._deviation_counts[view][is_undecided] += np.sum(
                values[:, is_undecided] != self._baselines[view][is_undecided], axis=0
            )
        for a, b in self._products:
            centered = tables[a]
            self._products[a, b] += (
                centered.T @ tables[b]
                if self._stores_covariance
                else np.vecdot(centered.T, centered.T)
            )
        self.row_count += len(data)
        self._level_counter.add_chunk(data, arrays)
        digests = self.row_digests
        self.row_digests = digests.add_rows(arrays) if digests else RowDigests.from_arrays(arrays)

    def build_layout(self) -> Layout:
        """Return the layout of the first three rows, with the confound codings of all chunks."""
        blocks, steps_by_view = self._design.build_coded_blocks(), {}
        for view, steps in self._first_layout.steps_by_view.items():
            level_count = len(blocks[steps.confounds].absorbed_columns) if steps.confounds else 0
            fraction = max(level_count - 1, 0) / self.row_count
            steps_by_view[view] = replace(steps, absorbed_fraction=fraction)
        codings = {block: coded.coding for block, coded in blocks.items()}
        return replace(self._first_layout, codings=codings, steps_by_view=steps_by_view)

    def _summarize_blocks(self, coded_blocks: Mapping[Block, CodedBlock]) -> dict[Any, _BlockSums]:
        """Return the products of each block of confounds, and then each view, with the design."""
        sums = {}
        for block, coded in coded_blocks.items():
            products = self._design.multiply_columns(coded.columns)
            sums[block] = _BlockSums.from_products(products, coded.absorbed_columns, self._design)
        for view, steps in self._first_layout.steps_by_view.items():
            levels = coded_blocks[steps.confounds].absorbed_columns if steps.confounds else []
            sums[view] = _BlockSums.from_products(self._design.products[view], levels, self._design)
        return sums

    def compute_moments(self) -> MomentSample:
        """Return the moments. Without `stores_covariance`, only within-view diagonals are valid.

        The covariances are those after the means of any absorbed levels are subtracted.
        """
        n, coded_blocks = self.row_count, self._design.build_coded_blocks()
        sums = self._summarize_blocks(coded_blocks)
        products: dict[Any, Floats] = {
            (a, b): block_sums.centered_products[coded.columns]
            for a, coded in coded_blocks.items()
            for b, block_sums in sums.items()
        }
        for (a, b), product in self._products.items():
            outer = np.outer if product.ndim == 2 else np.multiply
            products[a, b] = product - n * outer(sums[a].center, sums[b].center)
        offsets = {block: coded.offsets for block, coded in coded_blocks.items()} | self._offsets
        means = {block: offset + sums[block].center for block, offset in offsets.items()}
        pairs: dict[Any, Floats] = {}
        sizes = {}
        for (a, b), product in products.items():
            shape = len(means[a]), len(means[b])
            if a == b:
                variances = np.diagonal(np.broadcast_to(product, shape)) / max(1, n - 1)
                sizes[a] = compute_squared_magnitudes(means[a], variances + sums[a].center ** 2)
            product = product - sums[a].compute_level_product(sums[b], self._design, product.ndim)
            pairs[a, b] = np.broadcast_to(product / max(1, n - 1), shape)
            pairs[b, a] = pairs[a, b].T
        return MomentSample(np.asarray(float(n)), means, sizes, pairs)

    def fit_views(self) -> tuple[dict[str, FittedView], dict[str, Floats]]:
        """Return the fitted steps, without any PCA, and the variances of the preprocessed features.

        No covariance matrix of a view is computed.
        """
        sample = self.compute_moments()
        layout = self.build_layout()
        fitted_views = {}
        variances = {}
        for view, steps in layout.steps_by_view.items():
            residual_variances, effect = sample.compute_variances(view), None
            if (block := steps.confounds) is not None:
                coefficients = Regression.from_sample(sample, block).compute_coefficients(
                    sample, view
                )
                residual_variances = residual_variances - np.vecdot(
                    coefficients.T, sample.compute_covariance(view, block)
                )
                effect = ConfoundEffect(layout.codings[block], sample.means[block], coefficients)
            is_nonconstant = (
                residual_variances > VARIANCE_TOLERANCE * sample.squared_magnitudes[view]
            )
            scale_factors = (
                compute_inverse_sqrt(residual_variances, is_nonconstant)
                if steps.scale
                else 1.0 * is_nonconstant
            )
            columns, space = layout.data.columns[view], layout.data.spaces.get(view)
            fitted_views[view] = FittedView(
                view,
                columns,
                None,
                None,
                None,
                None,
                sample.means[view],
                effect,
                scale_factors,
                space,
            )
            variances[view] = residual_variances * scale_factors**2
        return self.complete_views(fitted_views), variances

    def complete_views(self, fitted_views: Mapping[str, FittedView]) -> dict[str, FittedView]:
        """Return `fitted_views` with what the moments lack.

        That is the effects of absorbed levels, the rare levels and the single-subject features.
        """
        effects = {view: fitted_view.confound_effect for view, fitted_view in fitted_views.items()}
        for view, effect in effects.items():
            if effect and effect.coding.absorbed_name is not None:
                sums = self._summarize_blocks(self._design.build_coded_blocks())
                confound_means = sums[self._first_layout.steps_by_view[view].confounds].level_means
                level_effects = sums[view].level_means - confound_means @ effect.coefficients
                effects[view] = replace(effect, level_effects=level_effects)
        return {
            view: replace(
                fitted_view,
                private_features=dict.fromkeys(self._level_counter.find_rare_levels(view), 0.0)
                | {
                    index: float(self._baselines[view][index])
                    for index in np.flatnonzero(self._deviation_counts[view] == 1).tolist()
                },
                public_view=None,
                confound_effect=effects[view],
            )
            for view, fitted_view in fitted_views.items()
        }
