"""Solve the first mode of a sparse model for many bounds in one batch."""

from collections.abc import Mapping, Sequence
from math import ceil, sqrt

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_device_of
from covary.estimators.sparse.penalty_terms import Bounds, ViewStructure, build_penalties
from covary.solvers.ascent.initialization import COARSE_TOLERANCE, build_initial_weights
from covary.solvers.ascent.loop import run_block_ascent
from covary.solvers.ascent.problem import AscentProblem

_BATCH_VALUE_COUNT = 2**23


class BoundSweep:
    """A few anchors, spread over the grid of `bounds`, try all starts.

    The other candidates are warm-started from the nearest anchor.
    """

    def __init__(
        self,
        bounds: Sequence[Mapping[str, Bounds]],
        structures: Mapping[str, ViewStructure],
        start_count: int,
        feature_count: int,
    ) -> None:
        self._bounds, self._structures, self._start_count = bounds, structures, start_count
        self._anchors, self._nearest = _select_anchors(
            np.log([np.ravel(list(by_view.values())) for by_view in bounds])
        )
        self._batch_size = max(1, _BATCH_VALUE_COUNT // feature_count)

    def solve_problem(self, problem: AscentProblem) -> list[Array]:
        """Return each view's solver weights, with the candidates on axis 2."""
        xp, start_count, count = (
            get_namespace(problem.reference),
            self._start_count,
            len(self._bounds),
        )
        cold_starts = build_initial_weights(problem, start_count)
        batch_count = ceil(len(self._anchors) * start_count / max(self._batch_size, start_count))
        parts = [
            self._solve_candidates(
                problem,
                batch,
                [xp.tile(s, (1, 1, len(batch), 1)) for s in cold_starts],
                start_count,
            )
            for batch in np.array_split(self._anchors, batch_count)
        ]
        if len(self._anchors) < count:
            anchor_weights = _join_candidates(parts)
            parts = [
                self._solve_candidates(
                    problem, batch, _select_starts(anchor_weights, self._nearest[batch]), 1
                )
                for batch in np.array_split(np.arange(count), ceil(count / self._batch_size))
            ]
        return _join_candidates(parts)

    def _solve_candidates(
        self,
        problem: AscentProblem,
        indices: NDArray[np.intp],
        starts: list[Array],
        start_count: int,
    ) -> list[Array]:
        bounds = [self._bounds[index] for index in indices.repeat(start_count).tolist()]
        views = zip(problem.views, self._structures.items(), strict=True)
        candidates = problem.replace_penalties(
            build_penalties(structure, view.is_nonnegative, [item[name] for item in bounds])
            for view, (name, structure) in views
        )
        result = run_block_ascent(candidates, starts, COARSE_TOLERANCE)
        return result.select_best_starts(start_count).weights


def _join_candidates(parts: Sequence[Sequence[Array]]) -> list[Array]:
    return [get_namespace(batch[0]).concat(batch, axis=2) for batch in zip(*parts, strict=True)]


def _select_starts(weights: Sequence[Array], indices: NDArray[np.intp]) -> list[Array]:
    xp, device_indices = get_namespace(weights[0]), copy_to_device_of(indices, weights[0])
    return [xp.take(view_weights, device_indices, axis=2) for view_weights in weights]


def _select_anchors(points: Floats) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of mutually distant `points`, and each point's nearest anchor."""
    anchors = [int(points.sum(axis=1).argmin())]
    while True:
        distances = np.linalg.norm(points[:, None] - points[anchors], axis=-1)
        if len(anchors) >= sqrt(len(points)) or not distances.min(axis=1).any():
            return np.array(anchors), distances.argmin(axis=1)
        anchors.append(int(distances.min(axis=1).argmax()))
