"""Kettenring's five criteria on Φ, the covariance matrix of one variate from each whitened view."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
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

Criterion = Literal["sumcor", "ssqcor", "maxvar", "minvar", "genvar"]

_EIGENVECTOR_START_COUNT = 3
_DIAGONAL = 1 + 1e-12
"""The diagonal of Φ exceeds 1, which keeps Φ invertible if two views have the same variate."""


def optimize_criterion(
    criterion: Criterion,
    cross: Floats,
    slices: Sequence[slice],
    guides: Sequence[Floats],
    start_count: int,
    tolerance: float,
) -> FixedPointResult:
    """Return the optimal unit vectors and their `criterion`. The diagonal blocks of `cross` are 0.

    With `guides`, one matrix H for each view, the sum of ‖H'w‖² is added to the objective.
    `cross` and `guides` may have a batch axis.
    """
    if cross.ndim == 2:
        guides = [guide[None] for guide in guides]
        result = optimize_criterion(criterion, cross[None], slices, guides, start_count, tolerance)
        return result._replace(weights=result.weights[0], objective=float(result.objective[0]))
    widths = [block.stop - block.start for block in slices]
    widest = int(np.argmax(widths))
    if guides or widths[widest] <= (other_width := sum(widths) - widths[widest]):
        return _optimize_batch(criterion, cross, slices, guides, start_count, tolerance)
    # The widest view's optimum lies in the span of its covariances with the other views' axes.
    block, widths[widest] = slices[widest], other_width
    others = np.r_[: block.start, block.stop : cross.shape[-1]]
    basis, triangular = np.linalg.qr(cross[:, block][..., others])
    reduced_slices = build_block_slices(widths)
    span = reduced_slices[widest]
    indices = np.r_[: span.start, span.stop : 2 * other_width]
    reduced = np.zeros((len(cross), 2 * other_width, 2 * other_width))
    reduced[:, indices[:, None], indices] = cross[:, others[:, None], others]
    reduced[:, span, indices], reduced[:, indices, span] = triangular, triangular.mT
    result = _optimize_batch(criterion, reduced, reduced_slices, guides, start_count, tolerance)
    before, coordinates, after = np.split(result.weights, [span.start, span.stop], axis=1)
    weights = np.hstack([before, (basis @ coordinates[..., None])[..., 0], after])
    return result._replace(weights=weights)


def _optimize_batch(
    criterion: Criterion,
    cross: Floats,
    slices: Sequence[slice],
    guides: Sequence[Floats],
    start_count: int,
    tolerance: float,
) -> FixedPointResult:
    def select_cycle(problems: NDArray[np.intp]) -> UpdateCycle:
        subset = slice(None) if len(problems) == len(cross) else problems
        return partial(_run_cycle, criterion, cross[subset], slices, [x[subset] for x in guides])

    matrix = -cross if criterion == "minvar" else cross.copy() if guides else cross
    for block, guide in zip(slices, guides, strict=False):
        matrix[:, block, block] = guide @ guide.mT
    # With two views, all criteria are monotonic in the single covariance.
    is_closed_form = criterion in ("maxvar", "minvar") or (len(slices) == 2 and not guides)
    vector_count = 1 if is_closed_form else min(start_count, _EIGENVECTOR_START_COUNT)
    vectors = normalize_blocks(compute_leading_eigenpairs(matrix, vector_count)[1], slices)
    result = FixedPointResult(vectors[:, 0], 0.0, True)
    if not is_closed_form:
        starts = add_random_starts(vectors, start_count)
        result = find_best_fixed_points(select_cycle, starts, tolerance)
    weights = result.weights[:, None]
    phi = _compute_phi(_compute_axis_covariances(cross, slices, weights), slices, weights)[:, 0]
    if criterion == "sumcor" and is_closed_form:
        phi = np.abs(phi)
    return result._replace(objective=evaluate_criterion(criterion, phi))


def evaluate_criterion(criterion: Criterion, phi: Floats) -> Any:
    """Return the value of `criterion` for each `phi`. Sums count each pair of views once."""
    if criterion in ("sumcor", "ssqcor"):
        return np.sum(np.triu(phi, 1) ** (1 + (criterion == "ssqcor")), axis=(-2, -1))
    eigenvalues = np.linalg.eigvalsh(phi)
    if criterion == "genvar":
        return eigenvalues.prod(axis=-1)
    return eigenvalues[..., -1 if criterion == "maxvar" else 0]


def _compute_axis_covariances(cross: Floats, slices: Sequence[slice], weights: Floats) -> Floats:
    """Return each variate's covariances with the other views' axes, (..., starts, views, axes)."""
    return np.stack([weights[..., block] @ cross[:, block] for block in slices], axis=-2)


def _compute_phi(covariances: Floats, slices: Sequence[slice], weights: Floats) -> Floats:
    columns = [np.vecdot(covariances[..., block], weights[..., None, block]) for block in slices]
    return np.stack(columns, axis=-1) + _DIAGONAL * np.eye(len(slices))


def _run_cycle(
    criterion: Criterion,
    cross: Floats,
    slices: Sequence[slice],
    guides: Sequence[Floats],
    weights: Floats,
) -> tuple[Floats, Floats]:
    """Update each view's weights to the normalised gradient. Return them and the objectives.

    The sum, the sum of squares and -ln det Φ are convex in one view's weights, so this update never
    decreases the objective.
    """
    weights, objectives = normalize_blocks(weights, slices), np.zeros(weights.shape[:-1])
    if not (is_linear := criterion == "sumcor"):
        covariances = _compute_axis_covariances(cross, slices, weights)
        phi = _compute_phi(covariances, slices, weights)
    for view, block in enumerate(slices):
        if is_linear:  # the covariances with the updated views are part of the objective
            earlier = weights[..., : block.start] @ cross[:, : block.start, block]
            later = weights[..., block.stop :] @ cross[:, block.stop :, block]
            half_gradient = (earlier + later) / 2
        else:
            coefficients = (phi if criterion == "ssqcor" else -np.linalg.inv(phi))[..., [view], :]
            half_gradient = (coefficients @ covariances[..., block])[..., 0, :]
        if guides:
            half_gradient += weights[..., block] @ guides[view] @ guides[view].mT
        weights[..., block] = updated = normalize_rows(half_gradient + 1e-100 * weights[..., block])
        objectives += np.sum((updated @ guides[view]) ** 2, axis=-1) if guides else 0
        if is_linear:
            objectives += np.vecdot(earlier, updated) + _DIAGONAL / 2
            continue
        covariances[..., view, :] = updated @ cross[:, block]
        phi[..., view, :] = phi[..., view] = np.vecdot(
            covariances[..., block], updated[..., None, :]
        )
        phi[..., view, view] = _DIAGONAL
    if criterion == "genvar":
        return weights, objectives - np.linalg.slogdet(phi)[1]
    return weights, objectives if is_linear else objectives + np.sum(phi**2, axis=(-2, -1)) / 2
