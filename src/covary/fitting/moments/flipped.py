"""The moments of split halves of null data in which the residuals of one view change sign."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import Device, copy_to_device_of
from covary.core.caching import get_or_compute
from covary.data.views import Views
from covary.resampling.permutations import ResamplingScheme
from covary.samples.draws import Masks
from covary.samples.moment_table import MomentTable
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block

type _StepCache = dict[Hashable, tuple[tuple[Any, ...], Any]]
"""By block and step: the last arguments, and their result."""


@dataclass(frozen=True)
class FlippedVariants:
    """Null data sets whose `view` is `fitted_values` plus `residuals` with flipped signs."""

    view: str
    fitted_values: Floats
    residuals: Floats
    resampling_scheme: ResamplingScheme
    batch: range
    iterate_data: Callable[[range], Iterator[Views]]
    """It yields the data sets of some flips, for a storage that requires their rows."""
    cache: dict[Hashable, Any]
    """All batches of the same null share it."""

    def __iter__(self) -> Iterator[Views]:
        return self.iterate_data(self.batch)


@dataclass(frozen=True)
class _VariantMoments(MomentSample):
    """The moments of variants, which reuse the preprocessing of each block that none changes."""

    flipped_view: Block
    step_cache: _StepCache

    def _evaluate_step[T](self, block: Block, step: Callable[..., T], *arguments: Any) -> T:
        if block == self.flipped_view:
            return step(*arguments)
        entry = self.step_cache.get((block, step))
        if entry is None or not all(map(_are_equal, entry[0], arguments)):
            entry = self.step_cache[block, step] = arguments, step(*arguments)
        return cast(T, entry[1])


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two arrays or two options."""
    if first is second or not hasattr(first, "shape"):
        return first is second
    return first.shape == second.shape and bool(get_namespace(first).all(first == second))


class FlippedHalves:
    """The products of both halves of some splits, in every variant, without any variant's rows.

    Let A be the rows of `blocks`, which have the fitted values as the view, and R the residuals. A
    variant's product is A′A, plus R′R in the view's block, plus R′SA in the view's rows and its
    transpose in the view's columns. Only R′SA depends on the signs S, and it is linear in them.
    """

    def __init__(
        self,
        blocks: Mapping[Block, Floats],
        device: Device,
        variants: FlippedVariants,
        half_masks: Masks,
    ) -> None:
        self._table = table = MomentTable(blocks, device)
        self._xp = xp = get_namespace(table.rows)
        self._view = variants.view
        self._unflipped: dict[int, tuple[MomentSample, _StepCache]] = {}
        self._columns = columns = table.column_slices[variants.view]
        residuals = copy_to_device_of(variants.residuals, table.rows)
        masked = (residuals[copy_to_device_of(mask, residuals)] for mask in half_masks)
        constants = table.compute_products(half_masks)
        constants[:, columns, columns] += xp.stack([rows.mT @ rows for rows in masked])
        total = table.total_product * 1.0
        total[columns, columns] += residuals.mT @ residuals
        self._constants = xp.concat([constants, total - constants])
        # A variant's rounding error scales with its values, which include the residuals.
        table.total_product = total

        self._scheme, self._half_masks = variants.resampling_scheme, half_masks
        self._multiply = self._scheme.build_cross_products(table.rows, residuals, np.float64)
        table.rows = table.rows[:1, :] * 1.0  # `_multiply` may hold a copy, so free this one

    def iterate_moments(self, batch: range, step: int) -> Iterator[MomentSample]:
        """Yield the halves of `step` variants at a time, ordered as in `DrawBatch.from_halves`."""
        xp, flips = self._xp, self._scheme.draw_transforms(batch)
        totals = self._multiply(flips)[:, None, ...]
        first_halves = xp.stack([self._multiply(flips * m) for m in self._half_masks], axis=1)
        for start in range(0, len(batch), step):
            part = slice(start, min(start + step, len(batch)))
            halves = first_halves[part, ...]
            yield self._build_moments(xp.concat([halves, totals[part, ...] - halves], axis=1))

    def _build_unflipped(self, variant_count: int) -> tuple[MomentSample, _StepCache]:
        products = self._xp.concat([self._constants] * variant_count)
        return self._table.build_moments(products), {}

    def _build_moments(self, flipped_products: Array) -> MomentSample:
        """Add R′SA (variants, halves, view's columns, all columns) to the view's covariances."""
        xp, view, columns = self._xp, self._view, self._columns
        variant_count = flipped_products.shape[0]
        unflipped, step_cache = get_or_compute(
            self._unflipped, variant_count, partial(self._build_unflipped, variant_count)
        )
        counts, slices = self._constants[:, :1, :1], self._table.column_slices
        sizes, divisors = xp.clip(counts, min=1.0), xp.clip(counts - 1, min=1.0)
        sums = flipped_products[..., :1]
        changes = flipped_products - sums * (self._constants[:, :1, :] / sizes)
        block_changes = changes[..., columns]
        changes[..., columns] = block_changes + block_changes.mT - sums * sums.mT / sizes
        changes = xp.reshape(changes / divisors, (-1, *changes.shape[2:]))
        covariances = dict(unflipped.covariances)
        for block, block_columns in slices.items():
            covariance = covariances[view, block] + changes[..., block_columns]
            covariances[block, view], covariances[view, block] = covariance.mT, covariance
        shifts = xp.reshape(sums / sizes, changes.shape[:2])
        means = {**unflipped.means, view: unflipped.means[view] + shifts}
        magnitudes = unflipped.squared_magnitudes
        return _VariantMoments(
            unflipped.subject_count, means, magnitudes, covariances, view, step_cache
        )
