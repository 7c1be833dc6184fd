"""Iterate a cycle of block updates to its fixed point, from several starts in parallel."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats

UpdateCycle = Callable[[Floats], tuple[Floats, Floats]]
"""Maps weights (starts, concatenated blocks) to improved weights and their objectives."""
BatchUpdateCycle = Callable[[NDArray[np.intp]], UpdateCycle]
"""Maps problem indices to their update cycle, whose arrays have a leading axis of problems."""

COARSE_TOLERANCE, FINE_TOLERANCE = 1e-3, 1e-9
_MAX_EXTRAPOLATION_COUNT = 300


class FixedPointResult(NamedTuple):
    """The best optimum over all starts, of one problem or of each problem of a batch."""

    weights: Floats
    objective: Any
    converged: bool


def build_block_slices(widths: Sequence[int]) -> list[slice]:
    """Return the slices of consecutive blocks with these `widths`."""
    return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]


def compress_rows(tables: Sequence[Floats]) -> list[Floats]:
    """Return `tables` with fewer rows if they are tall, and with the same cross-products."""
    widths = [table.shape[-1] for table in tables]
    if tables[0].shape[-2] <= 2 * sum(widths):
        return list(tables)
    triangular: Any = np.linalg.qr(np.concatenate(tables, axis=-1), "r")
    return [triangular[..., column_slice].copy() for column_slice in build_block_slices(widths)]


def normalize_rows(weights: Floats) -> Floats:
    """Scale each row of `weights` to unit norm. Zero rows stay zero."""
    return weights / (np.sqrt(np.vecdot(weights, weights))[..., None] + 1e-300)


def normalize_blocks(weights: Floats, block_slices: Sequence[slice]) -> Floats:
    """Scale each block of each row of `weights` to unit norm. Zero blocks stay zero."""
    return np.concatenate([normalize_rows(weights[..., block]) for block in block_slices], axis=-1)


def add_random_starts(initial_weights: Floats, start_count: int) -> Floats:
    """Return `start_count` starts: `initial_weights`, then random rows from a fixed seed."""
    *batch_shape, initial_count, width = initial_weights.shape
    shape = max(0, start_count - initial_count), width
    random_weights = np.random.default_rng(0).standard_normal(shape)
    parts = initial_weights[..., :start_count, :], np.tile(random_weights, (*batch_shape, 1, 1))
    return np.concatenate(parts, axis=-2)


def find_best_fixed_points(
    select_cycle: BatchUpdateCycle, initial_weights: Floats, tolerance: float
) -> FixedPointResult:
    """Iterate all starts to the coarse tolerance, and then each problem's best to `tolerance`.

    `initial_weights` has the shape (problems, starts, concatenated blocks).
    """
    problems = np.arange(len(initial_weights))
    weights, objectives, converged = _iterate_with_extrapolation(
        select_cycle, select_cycle(problems)(initial_weights)[0], COARSE_TOLERANCE
    )
    maxima = objectives.max(axis=1, keepdims=True)
    best = problems, np.argmax(objectives >= maxima - 1e-9 * np.abs(maxima), axis=1), None
    weights, objectives = weights[best], objectives[best]
    if tolerance < COARSE_TOLERANCE:
        weights, objectives, converged = _iterate_with_extrapolation(
            select_cycle, weights, tolerance
        )
    return FixedPointResult(weights[:, 0], objectives[:, 0], converged)


def _iterate_with_extrapolation(
    select_cycle: BatchUpdateCycle, weights: Floats, tolerance: float
) -> tuple[Floats, Floats, bool]:
    """Iterate with squared extrapolation (SQUAREM), accepted if the objective does not fall."""
    weights, objectives = weights.copy(), np.zeros(weights.shape[:2])
    is_active, problems = np.ones(weights.shape[:2], bool), np.arange(len(weights))
    run_cycle = select_cycle(problems)
    for _ in range(_MAX_EXTRAPOLATION_COUNT):
        # Each problem's active starts come first. Converged ones only pad it, and are not stored.
        order = np.argsort(~is_active[problems], axis=1, kind="stable")
        indices = problems[:, None], order[:, : is_active.sum(axis=1).max()]
        start, is_updated = weights[indices], is_active[indices]
        first = run_cycle(start)[0]
        second, objective = run_cycle(first)
        step, curvature = first - start, second - 2 * first + start
        step_norms, curvature_norms = (np.sqrt(np.vecdot(x, x)) for x in (step, curvature))
        step_length = np.clip(step_norms / (curvature_norms + 1e-300), 1, 1e3)[..., None]
        extrapolated, extrapolated_objective = run_cycle(
            start + 2 * step_length * step + step_length**2 * curvature
        )
        is_accepted = extrapolated_objective >= objective - 1e-14 * np.abs(objective)
        updated = np.where(is_accepted[..., None], extrapolated, second)
        objective = np.where(is_accepted, extrapolated_objective, objective)
        weights[indices] = np.where(is_updated[..., None], updated, start)
        objectives[indices] = np.where(is_updated, objective, objectives[indices])
        is_active[indices] = is_updated & (step_norms > tolerance)
        if not len(remaining := np.flatnonzero(is_active.any(axis=1))):
            break
        if len(remaining) < len(problems):
            problems, run_cycle = remaining, select_cycle(remaining)
    return weights, objectives, not is_active.any()
