"""Compiled inner loops, which update the active rows of a 2-D array in place."""

# mypy: disable-error-code="untyped-decorator"
from typing import Any

import numpy as np

from covary.solvers.compilation import compile_kernel

_MAX_PASS_COUNT = 200
_OVER_RELAXATION = 1.7
"""Over-relaxation propagates a difference across a fused region in far fewer sweeps."""


@compile_kernel
def _sum_excess(values: Any, multiplicities: Any, threshold: Any) -> tuple[float, float, float]:
    """Return the count of |values| above `threshold`, and the sums of the excess and its square."""
    count = excess_sum = square_sum = 0.0
    if len(multiplicities):
        for j in range(len(values)):
            excess = max(np.float64(abs(values[j])) - threshold, 0.0)
            count += multiplicities[j] * (excess > 0)
            excess_sum += multiplicities[j] * excess
            square_sum += multiplicities[j] * excess * excess
    else:
        for j in range(len(values)):
            excess = max(np.float64(abs(values[j])) - threshold, 0.0)
            count += 1.0 if excess > 0 else 0.0
            excess_sum += excess
            square_sum += excess * excess
    return count, excess_sum, square_sum


@compile_kernel
def _find_threshold(
    values: Any, multiplicities: Any, bound: float, initial_threshold: float
) -> float:
    """Return the smallest soft threshold after which the L1 norm is at most `bound` L2 norms.

    Between two consecutive sorted values, the threshold is the root of a quadratic. Solving it for
    the values above the current estimate finds the right interval in a few passes, without a sort.
    """
    low = 0.0
    high = np.inf
    threshold = initial_threshold
    previous_count = -1.0
    has_tried_zero = False
    for _ in range(_MAX_PASS_COUNT):
        count, excess_sum, square_sum = _sum_excess(values, multiplicities, threshold)
        dispersion = count * square_sum - excess_sum * excess_sum
        has_tried_zero = has_tried_zero or threshold == 0
        is_feasible = excess_sum * excess_sum <= bound * bound * square_sum
        if count == previous_count or (threshold == 0 and is_feasible):
            return threshold
        if count > 0 and dispersion <= 1e-13 * count * square_sum and count >= bound * bound:
            return threshold  # only the largest values remain, and they are tied
        low, high = (low, threshold) if is_feasible else (threshold, high)
        root, previous_count = -1.0, -1.0
        if count > bound * bound:
            step = (
                excess_sum - bound * np.sqrt(max(dispersion, 0.0) / (count - bound * bound))
            ) / count
            root = threshold + step + 1e-13 * (threshold + abs(step))
        if low <= root <= high:
            threshold, previous_count = root, count
        else:
            threshold = (low + high) / 2 if has_tried_zero or low > 0 else 0.0
    return low


@compile_kernel
def apply_soft_threshold(
    rows: Any,
    multiplicities: Any,
    bounds: Any,
    thresholds: Any,
    is_active: Any,
    max_fraction: float,
) -> None:
    """Soft-threshold each active row to its L1/L2 bound in `bounds`.

    `thresholds` holds initial estimates and receives the results, which are at most `max_fraction`
    of the row's largest magnitude. Each value counts `multiplicities` times, unless that array is
    empty.
    """
    for r in range(len(rows)):
        if is_active[r]:
            values = rows[r]
            threshold = _find_threshold(values, multiplicities, bounds[r], thresholds[r])
            thresholds[r] = threshold = (
                threshold
                if max_fraction == 1
                else min(threshold, max_fraction * np.abs(values).max())
            )
            for j in range(len(values)):
                value = np.float64(values[j])
                values[j] = value - min(max(value, -threshold), threshold)


@compile_kernel
def denoise_total_variation(
    rows: Any, edges: Any, penalty_levels: Any, duals: Any, is_active: Any, sweep_count: int
) -> None:
    """Approximate the total-variation denoising of each row, by coordinate descent on its dual.

    `duals` (rows, edges) are the dual variables, as fractions of the penalty level. They are the
    warm start of the next call.
    """
    for r in range(len(rows)):
        values, row_duals, penalty_level = rows[r], duals[r], penalty_levels[r]
        if not is_active[r] or penalty_level <= 0:
            continue
        for e in range(len(edges)):
            values[edges[e, 0]] -= penalty_level * row_duals[e]
            values[edges[e, 1]] += penalty_level * row_duals[e]
        step_size = _OVER_RELAXATION / (2 * penalty_level)
        for _ in range(sweep_count):
            max_step = 0.0
            for e in range(len(edges)):
                i, j = edges[e, 0], edges[e, 1]
                step = (
                    min(max(row_duals[e] + step_size * (values[i] - values[j]), -1.0), 1.0)
                    - row_duals[e]
                )
                row_duals[e] += step
                values[i] -= penalty_level * step
                values[j] += penalty_level * step
                max_step = max(max_step, abs(step))
            if max_step < 1e-9:
                break


@compile_kernel
def store_normalized_rows(new_rows: Any, squared_norms: Any, old_rows: Any, is_active: Any) -> Any:
    """Write `new_rows / sqrt(squared_norms)` to `old_rows`. Return the relative squared changes."""
    changes = np.zeros(len(new_rows))
    for r in range(len(new_rows)):
        if is_active[r]:
            scale = 1 / np.sqrt(squared_norms[r]) if squared_norms[r] > 0 else 0.0
            squared_change = 0.0
            squared_norm = 1e-300
            source, target = new_rows[r], old_rows[r]
            for j in range(len(source)):
                value = source[j] * scale
                squared_change += (value - target[j]) ** 2
                squared_norm += value * value
                target[j] = value
            changes[r] = squared_change / squared_norm
    return changes
