"""The block ascent loop: each view's weights are optimised given the other views' variates."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, get_namespace
from covary.backend.devices import copy_to_device_of, copy_to_host
from covary.solvers.ascent.penalties import (
    BlockStep,
    SharedSupportBound,
    compute_norms,
    project_to_unit_norm,
)
from covary.solvers.ascent.problem import AscentProblem, PenalizedView

MAX_ITERATION_COUNT = 1_000
_MAX_INNER_STEP_COUNT, _INNER_TOLERANCE = 40, 0.02
"""Under a metric, a block step ends once its squared change is this fraction of the first."""
_DEVICE_CHECK_INTERVAL = 4
"""The iterations between reads of the convergence mask, each of which synchronises a device.

Masks freeze whatever has converged in between, so the results do not depend on this interval.
"""


class AscentResult(NamedTuple):
    """The final state of each start."""

    weights: list[Array]
    objective: Array
    converged: Array
    """Shape (problems, starts), like `objective`."""

    def select_best_starts(self, group_size: int) -> "AscentResult":
        """Return the best of every `group_size` consecutive starts. Ties go to the first."""
        xp, (problem_count, start_count) = get_namespace(self.objective), self.objective.shape
        objectives = xp.reshape(self.objective, (problem_count, -1, group_size))
        maxima = xp.max(objectives, axis=-1, keepdims=True)
        is_best = xp.astype(objectives >= maxima - 1e-6 * xp.abs(maxima), xp.int8)
        offsets = xp.arange(0, start_count, group_size, device=maxima.device)
        indices = xp.argmax(is_best, axis=-1) + offsets
        weights = [xp.take_along_axis(w, indices[:, None, :, None], axis=2) for w in self.weights]
        return AscentResult(weights, *(xp.take_along_axis(v, indices, axis=1) for v in self[1:]))


class _ActiveSet:
    """The problems and starts that are still iterated, and the final weights of the others."""

    def __init__(self, problem: AscentProblem, initial_weights: Sequence[Array]) -> None:
        self.problem, reference = problem, problem.reference
        self.xp = xp = get_namespace(reference)
        self.shape = shape = *problem.shape, initial_weights[0].shape[2]
        zeros = xp.zeros((*shape, 1), dtype=reference.dtype, device=reference.device)
        self.weights = [zeros + xp.astype(w, reference.dtype, copy=False) for w in initial_weights]
        self.states = [dict[Any, Array]() for _ in self.weights]
        self.is_active = zeros[..., 0] == 0
        self.start_indices = np.arange(shape[2])
        self._row_ids = np.arange(prod(shape)).reshape(shape)
        self._final_ids: list[NDArray[np.intp]] = []
        self._final_rows: list[list[Array]] = []

    def _copy_indices(self, indices: NDArray[np.intp]) -> Array:
        return copy_to_device_of(indices, self.is_active)

    def _store_rows(self, is_final: NDArray[np.bool_]) -> None:
        xp, indices = self.xp, self._copy_indices(np.flatnonzero(is_final))
        tables = (xp.reshape(weights, (is_final.size, -1)) for weights in self.weights)
        self._final_rows.append([xp.take(table, indices, axis=0) for table in tables])
        self._final_ids.append(self._row_ids[is_final])

    def drop_converged(self, is_active: NDArray[np.bool_]) -> None:
        """Remove the problems and the starts that have converged, if there are enough of either."""
        problem_mask, start_mask = is_active.any(axis=(1, 2)), is_active.any(axis=(0, 1))
        problems, starts = np.flatnonzero(problem_mask), np.flatnonzero(start_mask)
        if len(problems) >= 0.7 * len(problem_mask) and len(starts) >= 0.9 * len(start_mask):
            return
        is_retained = problem_mask[:, None, None] & start_mask
        self._store_rows(~is_retained.repeat(self.shape[1], axis=1))
        self._row_ids = self._row_ids[problems][..., starts]
        self.start_indices = self.start_indices[starts]
        for axis, mask in ((0, problem_mask), (2, start_mask)):
            if mask.all():
                continue
            indices = self._copy_indices(np.flatnonzero(mask))
            select = partial(self.xp.take, axis=axis)
            self.is_active = select(self.is_active, indices)
            self.weights = [select(weights, indices) for weights in self.weights]
            self.states = [{k: select(v, indices) for k, v in s.items()} for s in self.states]
            self.problem = self.problem if axis else self.problem.select_problems(indices)

    def collect_results(self, is_active: NDArray[np.bool_]) -> tuple[list[Array], Array]:
        """Return the weights of all problems and starts, and whether they have converged."""
        xp, weights, converged = self.xp, self.weights, np.ones(self.shape, bool)
        converged.flat[self._row_ids[is_active]] = False
        if self._final_ids:
            self._store_rows(np.ones_like(is_active))
            order = self._copy_indices(np.argsort(np.concatenate(self._final_ids)))
            weights = [
                xp.reshape(xp.take(xp.concat(parts), order, axis=0), (*self.shape, -1))
                for parts in zip(*self._final_rows, strict=True)
            ]
        return weights, copy_to_device_of(converged[:, 0], self.is_active)


def _get_check_interval(reference: Array) -> int:
    return 1 if isinstance(reference, np.ndarray) else _DEVICE_CHECK_INTERVAL


def run_block_ascent(
    problem: AscentProblem, initial_weights: Sequence[Array], tolerance: float
) -> AscentResult:
    """Update the views in turn, until each start's relative change is at most `tolerance`."""
    active = _ActiveSet(problem, initial_weights)
    xp, interval = active.xp, _get_check_interval(problem.reference)
    for iteration in range(1, MAX_ITERATION_COUNT + 1):
        changes, weights = [], active.weights
        for index, (view, state) in enumerate(
            zip(active.problem.views, active.states, strict=True)
        ):
            gradient, is_updated = active.problem.compute_gradient(weights, index), active.is_active
            if iteration == 1:  # a view retains its initial weights until the others have weights
                is_updated = is_updated & xp.any(gradient != 0, axis=(1, 3))[:, None, :]
            step = BlockStep(active.start_indices, is_updated, state, gradient)
            weights[index], view_changes = _update_view_weights(view, weights[index], step)
            changes.append(view_changes)
        if iteration > 1:
            has_changed = reduce(xp.maximum, changes) > tolerance**2
            if active.shape[1] > 1:
                has_changed = xp.any(has_changed, axis=1, keepdims=True)
            active.is_active = active.is_active & has_changed
        if iteration > 1 and iteration % interval == 0:
            if not (is_active := copy_to_host(active.is_active)).any():
                break
            active.drop_converged(is_active)
    else:
        is_active = copy_to_host(active.is_active)
    weights, converged = active.collect_results(is_active)
    return AscentResult(weights, problem.compute_objective(weights), converged)


def _update_view_weights(
    view: PenalizedView, weights: Array, step: BlockStep
) -> tuple[Array, Array]:
    """Return the weights after one block step, which may overwrite `weights`, and their relative
    squared changes.
    """
    xp = get_namespace(weights)
    if any(isinstance(penalty, SharedSupportBound) for penalty in view.penalties):
        # Every visit has the same influence on the selection of features.
        step.gradient /= compute_norms(step.gradient)[..., None]
    if view.has_identity_metric:
        new_weights = _apply_penalties(view, step.gradient, step)
        squared_norms = xp.vecdot(new_weights, new_weights)
    else:
        inverse = view.curvature.inverse
        new_weights = (
            _run_proximal_gradient(view, weights, step)
            if inverse is None
            else step.gradient @ inverse
        )
        squared_norms = xp.vecdot(new_weights, _multiply_by_metric(view, new_weights))
    return project_to_unit_norm(new_weights, squared_norms, weights, step.is_active)


def _apply_penalties(view: PenalizedView, values: Array, step: BlockStep) -> Array:
    for penalty in view.penalties:
        values = penalty(values, step)
    return values


def _multiply_by_metric(view: PenalizedView, values: Array) -> Array:
    matrix = view.curvature.matrix
    return view.apply_metric(values) if matrix is None else values @ matrix


def _run_proximal_gradient(view: PenalizedView, weights: Array, step: BlockStep) -> Array:
    """Approximate the minimiser of b'Bb / 2 - a'b + penalties, by accelerated proximal gradients.

    Its direction is the block's optimum under b'Bb = 1. The momentum persists between iterations.
    Each problem stops by its own criterion, so its result does not depend on the batch.
    """
    xp, state, is_active = get_namespace(weights), step.state, step.is_active
    step.step_size, interval = view.curvature.step_size, _get_check_interval(weights)
    if "point" not in state:
        lengths = xp.vecdot(weights, step.gradient)
        state["point"] = weights * xp.where(lengths > 0, lengths, 0.0)[..., None]
        state["momentum_point"], state["momentum_age"] = state["point"], xp.zeros_like(lengths)
    point, momentum_point, age = state["point"], state["momentum_point"], state["momentum_age"]
    min_change = is_running = None
    for step_index in range(1, _MAX_INNER_STEP_COUNT + 1):
        new_point = step.gradient - _multiply_by_metric(view, momentum_point)
        new_point *= step.step_size[..., None]
        new_point += momentum_point
        new_point = _apply_penalties(view, new_point, step)
        displacement, residual = new_point - point, new_point - momentum_point
        new_age = xp.where(xp.vecdot(residual, displacement) >= 0, age + 1, 0.0)  # adaptive restart
        displacement *= (new_age / (new_age + 3))[..., None]
        displacement += new_point
        if is_running is None or weights.shape[0] == interval == 1:
            point, momentum_point, age = new_point, displacement, new_age
        else:
            point = xp.where(is_running[..., None], new_point, point)
            momentum_point = xp.where(is_running[..., None], displacement, momentum_point)
            age = xp.where(is_running, new_age, age)
        change = xp.vecdot(residual, residual)
        min_change = _INNER_TOLERANCE * change if min_change is None else min_change
        is_running = xp.any((change > min_change) & step.is_active, axis=(1, 2), keepdims=True)
        if step_index % interval == 0 and not copy_to_host(is_running).any():
            break
        step.is_active = is_active & is_running
    step.is_active = is_active
    # Converged starts are not penalised, so their state is zeroed to prevent overflow.
    state["point"] = xp.where(is_active[..., None], point, 0.0)
    state["momentum_point"] = xp.where(is_active[..., None], momentum_point, 0.0)
    state["momentum_age"] = age
    return point
