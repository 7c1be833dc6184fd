"""Separable weights: the outer product of one vector for each axis of a view's array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.solvers.links import Link, get_linked_views
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.eigen import compute_leading_eigenpairs
from covary.solvers.multiview.fixed_point import (
    UpdateCycle,
    add_random_starts,
    build_block_slices,
    find_best_fixed_points,
    normalize_blocks,
    normalize_rows,
)

_POWER_ITERATION_COUNT = 4
_RIDGE, _MIN_TOLERANCE = 1e-9, 1e-6
"""Deflation can leave a direction with zero variance, whose rounding error limits precision."""


def solve_separable_modes(
    arrays: Sequence[Floats],
    shrinkages: Sequence[Floats],
    links: Sequence[Link],
    mode_count: int,
    start_count: int,
    tolerance: float,
) -> tuple[MultiviewSolution, list[list[Floats]]]:
    """Return the modes, and their factors (problems, length, modes) by view and axis.

    `arrays` are shaped (problems, rows, ...), and the products of their rows sum to covariances.
    They may be overwritten. `shrinkages` are (problems, 1). Each variate is regressed out of its
    view.
    """
    count, tables = len(arrays[0]), list(map(_flatten_entries, arrays))
    factors = [[np.zeros((count, n, mode_count)) for n in array.shape[2:]] for array in arrays]
    arrays = [table.reshape(array.shape) for table, array in zip(tables, arrays, strict=True)]
    weights, coefficients = (
        [np.zeros((count, table.shape[2], mode_count)) for table in tables] for _ in range(2)
    )
    objectives, converged = np.zeros((count, mode_count)), True
    min_norms = [1e-7 * np.linalg.matrix_norm(table) for table in tables]
    for mode in range(mode_count):
        has_mode = np.greater(list(map(np.linalg.matrix_norm, tables)), min_norms).all(axis=0)
        if not has_mode.any():
            break
        solver = _ModeSolver.from_arrays(arrays, shrinkages, links)
        result = find_best_fixed_points(
            solver.select_cycle,
            solver.build_initial_weights(start_count),
            max(tolerance, _MIN_TOLERANCE),
        )
        objectives[:, mode], converged = result.objective * has_mode, converged and result.converged
        solution = (result.weights * has_mode[:, None])[:, None]
        for view, table in enumerate(tables):
            vectors = [solution[..., block] for block in solver.axis_slices[view]]
            for target, vector in zip(factors[view], vectors, strict=True):
                target[..., mode] = vector[:, 0]
            flat_weights = _compute_outer_product(vectors)
            scores, scales = solver.normalize_scores(view, flat_weights @ table.mT)
            undeflated = flat_weights - flat_weights @ coefficients[view] @ weights[view].mT
            weights[view][..., mode] = scales * undeflated[:, 0]
            squares = np.vecdot(scores, scores)
            coefficients[view][..., mode] = (scores @ table)[:, 0] / np.where(squares, squares, 1)
            if mode + 1 < mode_count:
                table -= scores.mT * coefficients[view][:, None, :, mode]
    return MultiviewSolution(weights, objectives, converged), factors


def _flatten_entries(array: Floats) -> Floats:
    return array.reshape(*array.shape[:2], -1)


def _compute_outer_product(vectors: Sequence[Floats]) -> Floats:
    """Return the flattened outer product of `vectors`, each (problems, starts, length)."""
    return reduce(lambda a, b: _flatten_entries(a[..., None] * b[:, :, None]), vectors)


def _contract_other_axes(array: Floats, vectors: Sequence[Floats], axis: int) -> Floats:
    """Contract `array` with `vectors` on all axes but `axis`: (problems, starts, rows, length)."""
    (count, row_count, *shape), before, after = array.shape, vectors[:axis], vectors[axis + 1 :]
    if not after:
        matrices = array.reshape(count, row_count, -1, shape[axis])
        return (_compute_outer_product(before)[:, None] @ matrices).swapaxes(1, 2)
    right = _compute_outer_product(after)
    partial = right @ array.reshape(count, -1, right.shape[-1]).mT
    partial = partial.reshape(*right.shape[:2], row_count, -1, shape[axis])
    if before:
        partial = _compute_outer_product(before)[:, :, None, None] @ partial
    return partial[..., 0, :]


def _compute_metric(table: Floats, shrinkage: Floats) -> Floats:
    """Return the shrunk covariance of `table`, (problems, starts, rows, columns)."""
    metric = table.mT @ table * (1 - shrinkage[..., None, None])
    diagonal = np.einsum("...ii->...i", metric)
    ridge = shrinkage[..., None] + _RIDGE * diagonal
    diagonal += ridge + _RIDGE**2 * ridge.max(axis=-1, keepdims=True) + 1e-200
    return metric


@dataclass(frozen=True)
class _ModeSolver:
    """Alternating ridge regression of the linked views' variates, for one vector at a time."""

    arrays: Sequence[Floats]
    shrinkages: Sequence[Floats]
    links: Sequence[Link]
    inverses: dict[int, Floats]
    """For each view with a single axis, the inverse of its metric."""

    @classmethod
    def from_arrays(
        cls, arrays: Sequence[Floats], shrinkages: Sequence[Floats], links: Sequence[Link]
    ) -> Self:
        inverses = {
            view: np.linalg.inv(_compute_metric(array[:, None], shrinkages[view]))[:, 0]
            for view, array in enumerate(arrays)
            if array.ndim == 3
        }
        return cls(arrays, shrinkages, links, inverses)

    def select_cycle(self, problems: NDArray[np.intp]) -> UpdateCycle:
        """Return the update cycle of a subset of the problems."""
        if len(problems) == len(self.arrays[0]):
            return self._run_cycle
        subset = replace(
            self,
            arrays=[array[problems] for array in self.arrays],
            shrinkages=[values[problems] for values in self.shrinkages],
            inverses={view: inverse[problems] for view, inverse in self.inverses.items()},
        )
        return subset._run_cycle

    @cached_property
    def _block_slices(self) -> list[slice]:
        return build_block_slices([length for x in self.arrays for length in x.shape[2:]])

    @cached_property
    def axis_slices(self) -> list[list[slice]]:
        """By view and axis, the slice of the concatenated weights."""
        view_slices = build_block_slices([array.ndim - 2 for array in self.arrays])
        return [self._block_slices[axes] for axes in view_slices]

    def _sum_linked_scores(self, view: int, scores: Sequence[Floats]) -> Floats:
        return reduce(np.add, (scores[other] for other in get_linked_views(self.links, view)))

    def normalize_scores(self, view: int, scores: Floats) -> tuple[Floats, Floats]:
        """Return `scores` rescaled for weights of unit norm in the metric, and the scales."""
        shrinkage = self.shrinkages[view]
        squares = (1 - shrinkage) * np.vecdot(scores, scores) + shrinkage
        scales = (squares > 0) / np.sqrt(squares + 1e-300)
        return scores * scales[..., None], scales

    def _run_cycle(self, weights: Floats) -> tuple[Floats, Floats]:
        weights, scores = normalize_blocks(weights, self._block_slices), [np.empty(0)]
        # The first view's scores are not read before its update.
        for view, array in enumerate(self.arrays[1:], 1):
            flat_weights = _compute_outer_product([weights[..., b] for b in self.axis_slices[view]])
            scores.append(self.normalize_scores(view, flat_weights @ _flatten_entries(array).mT)[0])
        for view, (array, slices) in enumerate(zip(self.arrays, self.axis_slices, strict=True)):
            target = self._sum_linked_scores(view, scores)
            if view in self.inverses:
                weights[..., slices[0]] = normalize_rows(target @ array @ self.inverses[view])
                variates = weights[..., slices[0]] @ array.mT
            else:
                for axis, block in enumerate(slices):
                    table = _contract_other_axes(array, [weights[..., b] for b in slices], axis)
                    metric = _compute_metric(table, self.shrinkages[view])
                    solution = np.linalg.solve(metric, table.mT @ target[..., None])
                    weights[..., block] = normalize_rows(solution[..., 0])
                variates = np.matvec(table, weights[..., slices[-1]])
            scores[view] = self.normalize_scores(view, variates)[0]
        return weights, np.mean([np.vecdot(scores[i], scores[j]) for i, j in self.links], axis=0)

    def build_initial_weights(self, start_count: int) -> Floats:
        """Return starts: half near the PLS solutions of the flattened views, and half random."""
        tables = list(map(_flatten_entries, self.arrays))
        # Random variates, unlike random rows, do not depend on the storage of the sample.
        probed = _flatten_entries(max(self.arrays, key=np.ndim))
        probes = np.random.default_rng(0).standard_normal(((start_count + 1) // 2, probed.shape[2]))
        scores = [probes @ probed.mT] * len(tables)
        for _ in range(_POWER_ITERATION_COUNT):
            for view, table in enumerate(tables):
                product = table @ (self._sum_linked_scores(view, scores) @ table).mT
                scores[view] = np.linalg.qr(product)[0].mT
        vectors = []
        for view, (array, table) in enumerate(zip(self.arrays, tables, strict=True)):
            patterns = (scores[view] @ table).reshape(-1, *array.shape[2:])
            for axis in range(1, patterns.ndim):
                unfolded = _flatten_entries(np.moveaxis(patterns, axis, 1))
                leading = compute_leading_eigenpairs(unfolded @ unfolded.mT, 1)[1]
                vectors.append(leading.reshape(len(array), -1, unfolded.shape[1]))
        return add_random_starts(np.concatenate(vectors, axis=-1), start_count)
