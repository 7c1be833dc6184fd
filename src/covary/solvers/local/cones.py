"""Maximise (z'α)² / α'Gα, with z'α > 0, over a cone of weights.

This is the projection of a target onto the cone: a least-squares fit with non-negative coefficients
on its rays. The rays are never enumerated. An active set starts empty, and adds the ray that has
the largest product with the residual, so one loop serves every exponent p.

Index 0 is the centre voxel, whose weight is 1 in every ray. The other weights, divided by their
`radii`, have a p-norm of at most 1. A radius of 0 excludes a neighbour. `p = NONNEGATIVE_ORTHANT`
allows all non-negative weights.
"""

# mypy: disable-error-code="untyped-decorator"
from typing import Any

import numpy as np

from covary.solvers.compilation import compile_kernel

NONNEGATIVE_ORTHANT = 0.0
_MAX_STEP_COUNT, _MAX_REWEIGHTING_COUNT, _COLLINEARITY_TOLERANCE = 2_000, 50, 1e-11
_MAX_START_NEIGHBOR_COUNT = 4
"""A non-convex cone is also searched from its 2, 3, ... neighbours with the largest weights."""


def allocate_workspace(member_count: int) -> Any:
    """Allocate the rays, their images under G, their Gram matrix, its factor and work vectors."""
    return np.zeros((5, max(member_count + 1, 10), member_count + 1))


@compile_kernel
def copy_values(source: Any, target: Any, count: int) -> None:
    """Copy the first `count` values in a loop, since a slice assignment takes seconds to
    compile.
    """
    for k in range(count):
        target[k] = source[k]


@compile_kernel
def find_best_ray(gradient: Any, radii: Any, p: float, ray: Any) -> float:
    """Return the largest product of `gradient` with a ray, and write that ray to `ray`."""
    m, max_product, best_index = len(radii), 0.0, 0
    for k in range(1, m):
        ray[k] = 0.0
        if gradient[k] * radii[k] > max_product:
            max_product, best_index = gradient[k] * radii[k], k
    ray[0] = 1.0
    if best_index == 0 or (p == NONNEGATIVE_ORTHANT and gradient[0] >= max_product):
        return float(gradient[0])
    if p == NONNEGATIVE_ORTHANT:
        ray[0], ray[best_index] = 0.0, 1.0
        return float(gradient[best_index])
    if p <= 1:  # below 1, the ray is that of the convex hull
        ray[best_index] = radii[best_index]
        return float(gradient[0] + max_product)
    total, exponent = 0.0, 1 / (p - 1)
    for k in range(1, m):
        fraction = gradient[k] * radii[k] / max_product
        if fraction > 0:
            ray[k] = 1.0 if p == np.inf else fraction if p == 2 else fraction**exponent
            total += fraction * ray[k]
    scale = total ** (-1 / p)
    for k in range(1, m):
        ray[k] *= radii[k] * scale
    return float(gradient[0] + max_product * total * scale)


@compile_kernel
def compute_norm_lower_bound(gram: Any, radii: Any, p: float, scratch: Any) -> float:
    """Bound √(α'Gα) from below for a centre weight of 1, by each ray's product with the centre."""
    for k in range(len(radii)):
        scratch[4, 0, k] = -gram[0, k]
    return (
        0.0
        if p == NONNEGATIVE_ORTHANT
        else max(0.0, -find_best_ray(scratch[4, 0], radii, p, scratch[0, 0]))
    )


@compile_kernel
def _extend_cholesky(scratch: Any, row: int) -> bool:
    """Add `row` to the factor, whose diagonal is stored inverted. Return False if collinear."""
    for j in range(row + 1):
        remainder = scratch[2, row, j]
        for i in range(j):
            remainder -= scratch[3, row, i] * scratch[3, j, i]
        if j < row:
            scratch[3, row, j] = remainder * scratch[3, j, j]
        elif remainder > _COLLINEARITY_TOLERANCE * scratch[2, row, row]:
            scratch[3, row, row] = 1 / np.sqrt(remainder)
        else:
            return False
    return True


@compile_kernel
def _solve_active_set(scratch: Any, ray_count: int, m: int) -> int:
    """Run Lawson and Hanson's inner loop, which drops rays with negative coefficients."""
    targets, coefficients, trial = 1, 2, 3
    while True:
        for i in range(ray_count):
            remainder = scratch[4, targets, i]
            for j in range(i):
                remainder -= scratch[3, i, j] * scratch[4, trial, j]
            scratch[4, trial, i] = remainder * scratch[3, i, i]
        step, blocker = 1.0, -1
        for i in range(ray_count - 1, -1, -1):
            remainder = scratch[4, trial, i]
            for j in range(i + 1, ray_count):
                remainder -= scratch[3, j, i] * scratch[4, trial, j]
            scratch[4, trial, i] = remainder = remainder * scratch[3, i, i]
            current = scratch[4, coefficients, i]
            if remainder < 0 and current <= step * (current - remainder):
                step, blocker = current / (current - remainder), i
        for i in range(ray_count):
            scratch[4, coefficients, i] += step * (
                scratch[4, trial, i] - scratch[4, coefficients, i]
            )
        if blocker < 0:
            return ray_count
        ray_count -= 1  # the last ray replaces the blocking ray
        for k in range(m):
            scratch[0, blocker, k], scratch[1, blocker, k] = (
                scratch[0, ray_count, k],
                scratch[1, ray_count, k],
            )
        for j in range(ray_count):
            scratch[2, blocker, j] = scratch[2, j, blocker] = scratch[2, ray_count, j]
        scratch[2, blocker, blocker] = scratch[2, ray_count, ray_count]
        scratch[4, targets, blocker] = scratch[4, targets, ray_count]
        scratch[4, coefficients, blocker] = scratch[4, coefficients, ray_count]
        for row in range(blocker, ray_count):
            _extend_cholesky(scratch, row)


@compile_kernel
def _project_convex(
    gram: Any, z: Any, radii: Any, p: float, limits: Any, scratch: Any, weights: Any
) -> float:
    m, ray_count, value, max_effect = len(radii), 0, 0.0, 0.0
    (tolerance, min_norm, cutoff), gradient = limits, scratch[4, 0]
    for k in range(m):
        gradient[k], max_effect = z[k], max(max_effect, abs(z[k]) * (k == 0 or radii[k] > 0))
    for _ in range(_MAX_STEP_COUNT):
        max_product = find_best_ray(gradient, radii, p, scratch[0, ray_count])
        # No point of the cone exceeds the current root by more than max_product / min_norm.
        if min_norm > 0 and np.sqrt(value) + max(max_product, 0.0) / min_norm < cutoff:
            return 0.0
        if max_product <= 0 or ray_count == m:
            break
        for j in range(m):
            scratch[1, ray_count, j] = 0.0
        target = 0.0
        for k in range(m):
            ray_weight = scratch[0, ray_count, k]
            if ray_weight != 0:
                target += ray_weight * z[k]
                for j in range(m):
                    scratch[1, ray_count, j] += ray_weight * gram[k, j]
        for i in range(ray_count + 1):
            product = 0.0
            for k in range(m):
                product += scratch[0, i, k] * scratch[1, ray_count, k]
            scratch[2, ray_count, i] = scratch[2, i, ray_count] = product
        if max_product**2 <= (tolerance * max_effect) ** 2 * scratch[2, ray_count, ray_count]:
            break
        if not _extend_cholesky(scratch, ray_count):
            break
        scratch[4, 1, ray_count], scratch[4, 2, ray_count] = target, 0.0
        ray_count, previous_value, value = _solve_active_set(scratch, ray_count + 1, m), value, 0.0
        for k in range(m):
            gradient[k] = z[k]
        for i in range(ray_count):
            value += scratch[4, 2, i] * scratch[4, 1, i]
            for k in range(m):
                gradient[k] -= scratch[4, 2, i] * scratch[1, i, k]
        if value <= previous_value:  # converged to rounding error
            break
    for k in range(m):
        weights[k] = 0.0
    for i in range(ray_count):
        for k in range(m):
            weights[k] += scratch[4, 2, i] * scratch[0, i, k]
    return value


@compile_kernel
def _project_nonconvex(
    gram: Any, z: Any, radii: Any, p: float, limits: Any, scratch: Any, weights: Any
) -> float:
    """Project for p < 1. The p-norm is below its tangent, which gives an inner convex cone."""
    m, hull, trial, tangent = len(radii), scratch[4, 4], scratch[4, 5], scratch[4, 6][: len(radii)]
    best_value = _project_convex(gram, z, radii, 1.0, limits, scratch, hull)
    ranks, active_count = scratch[4, 9], 0
    for k in range(1, m):
        active_count, ranks[k] = active_count + (hull[k] > 0), 0.0
        for j in range(1, m):
            ranks[k] += hull[j] > hull[k]
    copy_values(hull, weights, m)
    if best_value == 0 or active_count < 2:
        return best_value
    best_value, exact_limits = 0.0, (limits[0], 0.0, 0.0)
    for start in range(1 - m, min(active_count, _MAX_START_NEIGHBOR_COUNT) + 1):
        for k in range(1, m):  # start from one neighbour, the hull's weights or its largest few
            is_selected = k == -start if start < 0 else ranks[k] < start and hull[k] > 0
            trial[k] = hull[k] if start == 0 else radii[k] * is_selected
        value = 0.0
        for _ in range(1 if start < 0 else _MAX_REWEIGHTING_COUNT):
            total = 0.0
            for k in range(1, m):
                tangent[k] = trial[k] / radii[k] if trial[k] > 0 else 0.0
                total += tangent[k] ** p if tangent[k] else 0.0
            for k in range(1, m):
                if tangent[k]:
                    tangent[k] = radii[k] * (tangent[k] ** p / total) ** (1 / p - 1)
            value, previous_value = (
                _project_convex(gram, z, tangent, 1.0, exact_limits, scratch, trial),
                value,
            )
            if value <= previous_value * (1 + limits[0]):
                break
        if value > best_value:
            best_value = value
            copy_values(trial, weights, m)
    return best_value


@compile_kernel
def project_onto_cone(
    gram: Any,
    z: Any,
    radii: Any,
    p: float,
    nonconvex_flag: Any,
    limits: Any,
    scratch: Any,
    weights: Any,
) -> float:
    """Return the maximum, and write `weights` scaled so that α'Gα and z'α both equal it.

    `limits` holds the tolerance, the result of `compute_norm_lower_bound`, and a cutoff. The
    function returns 0 as soon as the root of the maximum is known to be below the cutoff.
    `nonconvex_flag` is None unless 0 < p < 1, so that Numba compiles the non-convex search only
    when it is used.
    """
    if nonconvex_flag is not None:
        return _project_nonconvex(gram, z, radii, p, limits, scratch, weights)
    return _project_convex(gram, z, radii, p, limits, scratch, weights)
