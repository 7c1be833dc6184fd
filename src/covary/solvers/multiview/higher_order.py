"""The best rank-one approximation of the views' covariance tensor.

The tensor is computed once if it is small. Otherwise each iteration passes over the rows.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate, combinations
from math import prod

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import split_columns
from covary.solvers.multiview.deflation import build_block_matrix
from covary.solvers.multiview.eigen import compute_leading_eigenpairs
from covary.solvers.multiview.fixed_point import (
    FixedPointResult,
    UpdateCycle,
    add_random_starts,
    build_block_slices,
    find_best_fixed_points,
    normalize_blocks,
    normalize_rows,
)

_MAX_ENTRIES_PER_COLUMN, _MIN_ROW_COMPRESSION = 800, 8
"""The tensor is computed if it has at most this many entries per column of the tables, and if the
tables are this many times larger. It then costs less than about 20 iterations on the rows."""


class ProductMoments:
    """The mean products of one column from each of `tables`, for all modes.

    `tables` are (subjects, axes), or a batch with a leading axis of samples.
    """

    def __init__(self, tables: Sequence[Floats]) -> None:
        self._batch_shape, row_count = tables[0].shape[:-2], tables[0].shape[-2]
        self._tables = tables = self._add_batch_axis(tables)
        self._divisor, widths = max(1, row_count - 1), [table.shape[-1] for table in tables]
        self._cross_products = {
            (i, j): tables[i].mT @ tables[j] for i, j in combinations(range(len(tables)), 2)
        }
        max_size = sum(widths) * min(_MAX_ENTRIES_PER_COLUMN, row_count / _MIN_ROW_COMPRESSION)
        self._tensor = None
        if 0 < prod(widths) <= max_size:
            self._tensor = np.stack(list(map(_sum_outer_products, zip(*tables, strict=True))))

    def _add_batch_axis(self, arrays: Sequence[Floats]) -> list[Floats]:
        return [array if self._batch_shape else array[None] for array in arrays]

    def maximize_moment(
        self, bases: Sequence[Floats], start_count: int, tolerance: float
    ) -> FixedPointResult:
        """Return unit vectors in the whitening `bases` that maximise the variates' mean product."""
        bases = self._add_batch_axis(bases)
        # A source shared by all views also appears in pairwise covariances, which give the starts.
        cross = build_block_matrix(self._cross_products, bases)
        starts = compute_leading_eigenpairs(cross, (start_count + 1) // 2)[1]
        if self._tensor is None:
            tables = [table @ basis for table, basis in zip(self._tables, bases, strict=True)]
            select_cycle = partial(_build_row_cycle, tables, self._divisor)
        else:
            tensor = reduce(_contract_first_axis, bases, self._tensor)
            select_cycle = partial(_build_tensor_cycle, tensor / self._divisor)
        weights, objectives, converged = find_best_fixed_points(
            select_cycle, add_random_starts(starts, start_count), tolerance
        )
        index = slice(None) if self._batch_shape else 0
        return FixedPointResult(weights[index], objectives[index], converged)


def _contract_first_axis(tensors: Floats, bases: Floats) -> Floats:
    """Return each tensor with its first axis in its basis, and moved to the end."""
    products = tensors.reshape(*tensors.shape[:2], -1).mT @ bases
    return products.reshape(len(tensors), *tensors.shape[2:], -1)


def _compute_row_kronecker(left: Floats, right: Floats) -> Floats:
    """Return the Kronecker product of each row of `left` with the same row of `right`."""
    return np.einsum("...j,...k->...jk", left, right).reshape(*left.shape[:-1], -1)


def _sum_outer_products(tables: Sequence[Floats]) -> Floats:
    """Return the sum over rows of the outer product of `tables`, with an axis for each table."""
    widths = [table.shape[1] for table in tables]
    other_widths, others = list(widths), list(tables)
    widest = others.pop(widest_index := int(np.argmax(widths)))
    del other_widths[widest_index]
    total = np.zeros((widest.shape[1], prod(other_widths)))
    for rows in split_columns(total.shape[1], len(widest)):
        total += widest[rows].T @ reduce(_compute_row_kronecker, (table[rows] for table in others))
    return np.moveaxis(total.reshape(-1, *other_widths), 0, widest_index)


def _build_tensor_cycle(tensors: Floats, samples: NDArray[np.intp]) -> UpdateCycle:
    slices, tensors = build_block_slices(tensors.shape[1:]), tensors[samples]
    unfoldings = [
        np.moveaxis(tensors, axis, -1).reshape(len(samples), -1, tensors.shape[axis])
        for axis in range(1, tensors.ndim)
    ]

    def run_cycle(weights: Floats) -> tuple[Floats, Floats]:
        weights = normalize_blocks(weights, slices)
        for view, (block, unfolding) in enumerate(zip(slices, unfoldings, strict=True)):
            others = (weights[..., other] for index, other in enumerate(slices) if index != view)
            gradient = reduce(_compute_row_kronecker, others) @ unfolding
            weights[..., block] = normalize_rows(gradient)
        return weights, np.vecdot(weights[..., block], gradient)

    return run_cycle


def _build_row_cycle(
    tables: Sequence[Floats], divisor: int, samples: NDArray[np.intp]
) -> UpdateCycle:
    slices = build_block_slices([table.shape[-1] for table in tables])
    tables = [table if len(samples) == len(table) else table[samples] for table in tables]

    def run_cycle(weights: Floats) -> tuple[Floats, Floats]:
        weights = normalize_blocks(weights, slices)
        later_views = zip(slices[:0:-1], tables[:0:-1], strict=True)
        scores = [weights[..., block] @ table.mT for block, table in later_views]
        # The products of the variates of the updated views, and of the views that follow.
        prefix, suffixes = np.ones_like(scores[0]), list(accumulate(scores, np.multiply))[::-1]
        for block, table, suffix in zip(slices, tables, [*suffixes, 1.0], strict=True):
            weights[..., block] = normalize_rows(prefix * suffix @ table)
            prefix *= weights[..., block] @ table.mT
        return weights, prefix.sum(axis=-1) / divisor

    return run_cycle
