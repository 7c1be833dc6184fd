"""The F statistic of every voxel in a chunk, for the observed data or a batch of surrogates.

`gram` holds the correlations of a neighbourhood's residuals. `effects` holds the products of its
series with orthonormal regressors, the contrast first, in units of the residuals' norms. The fit
therefore never reads a time series.
"""

# mypy: disable-error-code="untyped-decorator"
from typing import Any, NamedTuple

import numpy as np

from covary.backend.arrays import Floats
from covary.solvers.compilation import compile_kernel
from covary.solvers.local.cones import (
    NONNEGATIVE_ORTHANT,
    allocate_workspace,
    compute_norm_lower_bound,
    copy_values,
    find_best_ray,
    project_onto_cone,
)

_ACTIVE_WEIGHT_FRACTION = 1e-4
"""A weight above this fraction of the largest weight costs one degree of freedom."""
_MAX_ALTERNATION_COUNT, _DUPLICATE_COSINE = 200, 0.999


class WeightCone(NamedTuple):
    """The cone of feasible weights."""

    p: float
    radius: float
    exclusion_threshold: float
    """Neighbours whose effect exceeds the centre's by this many standard errors are excluded."""
    tolerance: float


@compile_kernel
def compute_neighbor_products(series: Any, neighbors: Any, start: int) -> Any:
    """Return the products of the voxels from `start` on with their `neighbors` (-1 for none)."""
    products, voxel_series = np.empty(neighbors.shape), np.empty(series.shape[1])
    for voxel in range(len(neighbors)):
        for t in range(len(voxel_series)):
            voxel_series[t] = series[start + voxel, t]
        for offset in range(neighbors.shape[1]):
            total, neighbor = 0.0, neighbors[voxel, offset]
            if neighbor >= 0:
                for t in range(len(voxel_series)):
                    total += voxel_series[t] * series[neighbor, t]
            products[voxel, offset] = total
    return products


@compile_kernel
def assemble_grams(products: Any, members: Any, offsets: Any) -> Any:
    """Return the Gram matrices (voxels, m, m) from the result of `compute_neighbor_products`.

    `offsets[i, j]` is the column of `products` that pairs member i with a later member j.
    """
    voxel_count, m = members.shape
    grams = np.zeros((voxel_count, m, m))
    for voxel in range(voxel_count):
        for i in range(m):
            row = members[voxel, i]
            if row >= 0:
                for j in range(m):
                    if offsets[i, j] >= 0 and members[voxel, j] >= 0:
                        grams[voxel, i, j] = grams[voxel, j, i] = products[row, offsets[i, j]]
    return grams


@compile_kernel
def _project_both_signs(
    gram: Any,
    z: Any,
    radii: Any,
    cone: WeightCone,
    nonconvex_flag: Any,
    limits: Any,
    scratch: Any,
    weights: Any,
) -> float:
    """Fit one regressor. The centre's sign is tried first, and usually excludes the other."""
    m, best_value, signed_z, trial = len(radii), 0.0, scratch[4, 7], scratch[4, 8]
    sign = 1.0 if z[0] >= 0 else -1.0
    for _ in range(2):
        for k in range(m):
            signed_z[k] = sign * z[k]
        raised_limits = (limits[0], limits[1], max(limits[2], np.sqrt(best_value)))
        value = project_onto_cone(
            gram, signed_z, radii, cone.p, nonconvex_flag, raised_limits, scratch, trial
        )
        if value > best_value:
            best_value = value
            copy_values(trial, weights, m)
        sign = -sign
    return best_value


@compile_kernel
def _combine_effects(effects: Any, weights: Any, combined_effects: Any) -> float:
    """Write the effects of the weighted series to `combined_effects`. Return their squared norm."""
    square_sum = 0.0
    for j in range(len(effects)):
        combined_effects[j] = 0.0
        for k in range(effects.shape[1]):
            combined_effects[j] += effects[j, k] * weights[k]
        square_sum += combined_effects[j] ** 2
    return square_sum


@compile_kernel
def _fit_alternating(
    gram: Any,
    effects: Any,
    radii: Any,
    cone: WeightCone,
    nonconvex_flag: Any,
    limits: Any,
    scratch: Any,
    weights: Any,
) -> float:
    """Fit several regressors, by alternately optimising the target and the weights.

    Each member voxel is one start. Return α'Gα.
    """
    (n, m), best_value, z, trial = effects.shape, 0.0, scratch[4, 7], scratch[4, 8]
    target = np.empty(n)
    optima = np.empty((m, n))
    optimum_count = 0
    exact_limits = (limits[0], limits[1], 0.0)
    for start in range(m):
        if start and radii[start] == 0:
            continue
        for k in range(m):
            trial[k] = 0.0
        trial[0], trial[start] = 1.0 * (cone.p > 0), radii[start] if start else 1.0
        value = 0.0
        for _ in range(_MAX_ALTERNATION_COUNT):
            scale = 1 / np.sqrt(_combine_effects(effects, trial, target) + 1e-300)
            for j in range(n):
                target[j] *= scale
            is_duplicate = False
            for other in range(optimum_count):
                cosine = 0.0
                for j in range(n):
                    cosine += optima[other, j] * target[j]
                is_duplicate |= cosine > _DUPLICATE_COSINE
            if is_duplicate:  # an earlier start converged to this optimum
                break
            for k in range(m):
                z[k] = 0.0
                for j in range(n):
                    z[k] += target[j] * effects[j, k]
            value, previous_value = (
                project_onto_cone(
                    gram, z, radii, cone.p, nonconvex_flag, exact_limits, scratch, trial
                ),
                value,
            )
            if value > best_value:
                best_value = value
                copy_values(trial, weights, m)
            if value <= previous_value * (1 + max(limits[0], 1e-9)):
                copy_values(target, optima[optimum_count], n)
                optimum_count += 1
                break
    return best_value


@compile_kernel
def _bound_explained_fraction(
    effects: Any, radii: Any, p: float, min_norm: float, scratch: Any
) -> float:
    """Return an upper bound on the fraction of a weighted series that all regressors explain."""
    for k in range(effects.shape[1]):
        total = 0.0
        for j in range(len(effects)):
            total += effects[j, k] ** 2
        scratch[4, 7, k] = np.sqrt(total)
    return min(1.0, find_best_ray(scratch[4, 7], radii, p, scratch[4, 8]) / (min_norm + 1e-9)) ** 2


@compile_kernel
def _compute_signed_f(
    effects: Any, weights: Any, squared_norm: float, dof: int, is_surrogate: bool, combined: Any
) -> float:
    residual_squares = squared_norm - is_surrogate * _combine_effects(effects, weights, combined)
    max_weight = 0.0
    active_count = 0
    for k in range(effects.shape[1]):
        max_weight = max(max_weight, weights[k])
    for k in range(effects.shape[1]):
        active_count += weights[k] > _ACTIVE_WEIGHT_FRACTION * max_weight
    return (
        (dof + 1 - active_count)
        * combined[0]
        * abs(combined[0])
        / max(residual_squares, 1e-12 * squared_norm)
    )


@compile_kernel
def _fit_voxels(
    grams: Any, table: Any, rows: Any, cone: WeightCone, nonconvex_flag: Any,
    multivariate_flag: Any, dof: int, is_surrogate: bool, sampling: Any, max_statistics: Any,
    statistics: Any, weights: Any, buffers: Any,
) -> None:  # fmt: skip
    (voxel_count, m), (_, series_count, n), (offset, stride) = rows.shape, table.shape, sampling
    scratch, effects, gram, voxel_weights, combined, scales, margins, radii, bounds = buffers
    for voxel in range(voxel_count):
        for k in range(m):
            is_nonconstant = grams[voxel, k, k] > 0
            scales[k], radii[k] = (
                1 / np.sqrt(grams[voxel, k, k]) if is_nonconstant else 0.0,
                cone.radius * is_nonconstant,
            )
        for k in range(m):
            for j in range(m):
                gram[k, j] = grams[voxel, k, j] * scales[k] * scales[j]
        for k in range(m):
            margins[k] = cone.exclusion_threshold * np.sqrt(2 * max(1 - gram[0, k], 1e-12) / dof)
            margins[k] = margins[k] if scales[k] else -1.0
        min_norm = compute_norm_lower_bound(gram, radii, cone.p, scratch)
        # For p <= 1, the strongest neighbour bounds the effect, which skips most fits.
        can_screen = (
            multivariate_flag is None and NONNEGATIVE_ORTHANT < cone.p <= 1 and min_norm > 0
        )
        for k in range(m - 1 if can_screen else -1, -1, -1):
            row = table[rows[voxel, k]].ravel()
            scale = np.float32(scales[k] * (cone.radius if k else 1))
            for index in range(series_count):
                effect = abs(row[index]) * scale
                bound = bounds[index] if k < m - 1 else np.float32(0)
                bounds[index] = max(bound, effect) if k else bound + effect
        next_sampled = -(offset + voxel) % stride
        for index in range(series_count):
            ratio, is_sampled = max_statistics[index] / dof, index == next_sampled
            if is_sampled:
                ratio, next_sampled = 0.0, next_sampled + stride
            if multivariate_flag is None:
                ratio /= 1 + is_surrogate * ratio
            if can_screen and bounds[index] ** 2 < 0.999 * ratio * min_norm**2:
                continue
            for k in range(m):
                for j in range(n):
                    effects[j, k] = table[rows[voxel, k], index, j] * scales[k]
            for k in range(m):
                excess = abs(effects[0, k]) - (
                    effects[0, 0] if effects[0, k] > 0 else -effects[0, 0]
                )
                radii[k] = cone.radius * (excess <= margins[k])
            if multivariate_flag is not None:
                ratio *= 1 - _bound_explained_fraction(effects, radii, cone.p, min_norm, scratch)
            limits, value = (cone.tolerance, min_norm, np.sqrt(ratio)), 0.0
            squared_norm = _project_both_signs(
                gram, effects[0], radii, cone, nonconvex_flag, limits, scratch, voxel_weights
            )
            if squared_norm > ratio:
                if multivariate_flag is not None:
                    squared_norm = _fit_alternating(
                        gram, effects, radii, cone, nonconvex_flag, limits, scratch, voxel_weights
                    )
                value = _compute_signed_f(
                    effects, voxel_weights, squared_norm, dof, is_surrogate, combined
                )
            max_statistics[index] = max(max_statistics[index], abs(value))
            if is_sampled:
                statistics[voxel, index // stride] = value
            if len(weights) and value:
                copy_values(voxel_weights, weights[voxel], m)


def _allocate_and_fit(
    grams: Any,
    table: Any,
    rows: Any,
    cone: WeightCone,
    dof: int,
    is_surrogate: bool,
    *arguments: Any,
) -> None:
    sampling, max_statistics, statistics, weights = arguments
    m, (_, series_count, n) = rows.shape[1], table.shape
    vectors = (np.zeros(size) for size in (m + 1, n, m, m, m))
    buffers = (
        allocate_workspace(m),
        np.zeros((n, m)),
        np.zeros((m, m)),
        *vectors,
        np.zeros(series_count, "f4"),
    )
    nonconvex_flag = True if NONNEGATIVE_ORTHANT < cone.p < 1 else None
    multivariate_flag = True if n > 1 else None
    _fit_voxels(
        grams,
        np.ascontiguousarray(table),
        np.ascontiguousarray(rows),
        cone,
        nonconvex_flag,
        multivariate_flag,
        dof,
        is_surrogate,
        sampling,
        max_statistics,
        statistics,
        weights,
        buffers,
    )


def fit_observed(
    grams: Any, table: Any, rows: Any, cone: WeightCone, dof: int
) -> tuple[Floats, Floats]:
    """Return each voxel's F with the sign of its effect, and its weights, which sum to 1.

    `table` holds the effects as (series, 1, regressors). `rows` (voxels, m) indexes its series.
    """
    statistics, weights = np.zeros((len(rows), 1)), np.zeros(rows.shape)
    _allocate_and_fit(
        grams, table, rows, cone, dof, False, (0, 1), np.zeros(1), statistics, weights
    )
    return statistics[:, 0], weights / (weights.sum(axis=1, keepdims=True) + 1e-300)


def fit_surrogates(
    grams: Any,
    table: Any,
    rows: Any,
    cone: WeightCone,
    dof: int,
    sampling: Any,
    max_statistics: Floats,
) -> Floats:
    """Fit the effects (series, surrogates, regressors) of regressors in the residual space.

    `max_statistics`, each surrogate's largest |F|, is updated in place, and a fit stops early once
    it cannot exceed it. `sampling` is (offset, stride). A fit is always completed if its voxel
    index, surrogate index and offset sum to a multiple of the stride. Those statistics are returned
    as (voxels, sampled surrogates), padded with NaN.
    """
    statistics = np.full((len(rows), -(-table.shape[1] // sampling[1])), np.nan)
    _allocate_and_fit(
        grams, table, rows, cone, dof, True, sampling, max_statistics, statistics, np.empty((0, 0))
    )
    return statistics
