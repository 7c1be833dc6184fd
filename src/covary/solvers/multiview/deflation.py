"""Fit modes sequentially, regressing each view's earlier variates out of that view.

Arrays may have a leading batch axis. A basis then has zero columns where a sample has fewer axes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.solvers.links import Link
from covary.solvers.multiview.fixed_point import FixedPointResult, build_block_slices
from covary.solvers.spectral import compute_whitening_scales

Covariances = Mapping[Link, Floats]
"""The covariances of linked views, by pair of view indices."""

_RANK_TOLERANCE = 1e-12


class MultiviewSolution(NamedTuple):
    """The result of a multiview solver. Modes beyond the rank of the sample are zero."""

    weights: list[Floats]
    """By view, (..., axes, modes)."""
    objectives: Floats
    converged: bool = True


def build_block_matrix(covariances: Covariances, bases: Sequence[Floats]) -> Floats:
    """Return the block matrix of the linked `covariances` in `bases`. Other blocks are zero."""
    slices = build_block_slices([basis.shape[-1] for basis in bases])
    matrix = np.zeros((*bases[0].shape[:-2], slices[-1].stop, slices[-1].stop))
    for (i, j), covariance in covariances.items():
        matrix[..., slices[i], slices[j]] = block = bases[i].mT @ covariance @ bases[j]
        matrix[..., slices[j], slices[i]] = block.mT
    return matrix


def _select_columns(basis: Floats, is_retained: NDArray[np.bool_]) -> Floats:
    """Return the columns that any sample retains, with zeros in the samples that do not."""
    if is_retained.all():
        return basis
    columns = is_retained.any(axis=tuple(range(is_retained.ndim - 1)))
    return basis[..., columns] * is_retained[..., None, columns]


def _build_diagonal(values: Floats) -> Floats:
    return values[..., None] * np.eye(values.shape[-1])


def compute_whitening_basis(variances: Floats, shrinkage: float | Floats) -> Floats:
    """Return a basis (axes, non-constant axes) that is orthonormal in the shrunk covariance."""
    scales = compute_whitening_scales(variances, shrinkage)
    return _select_columns(_build_diagonal(scales), variances > 0)


def solve_with_deflation(
    variances: Sequence[Floats],
    shrinkages: Sequence[float | Floats],
    mode_count: int,
    solve_mode: Callable[[list[Floats]], FixedPointResult],
) -> MultiviewSolution:
    """Fit `mode_count` modes to views whose principal axes have these `variances`.

    `solve_mode` takes a whitening basis of each deflated view, and returns unit vectors in those
    bases.
    """
    weights = [np.zeros((*view_variances.shape, mode_count)) for view_variances in variances]
    objectives, converged = np.zeros((*variances[0].shape[:-1], mode_count)), True
    for mode in range(mode_count):
        views = zip(variances, shrinkages, weights, strict=True)
        bases = [
            _compute_deflated_basis(view_variances, shrinkage, previous_weights[..., :mode])
            for view_variances, shrinkage, previous_weights in views
        ]
        has_mode = np.all([basis.any(axis=(-2, -1)) for basis in bases], axis=0)
        if not has_mode.any():
            break
        result = solve_mode(bases)
        objectives[..., mode] = result.objective * has_mode
        converged = converged and result.converged
        vectors = (result.weights * has_mode[..., None])[..., None]
        slices = build_block_slices([basis.shape[-1] for basis in bases])
        for view_weights, basis, block in zip(weights, bases, slices, strict=True):
            view_weights[..., mode, None] = basis @ vectors[..., block, :]
    return MultiviewSolution(weights, objectives, converged)


def _compute_deflated_basis(
    variances: Floats, shrinkage: float | Floats, previous_weights: Floats
) -> Floats:
    """Return a whitening basis of the residuals. As in RGCCA, shrinkage acts on their weights."""
    previous_weights = _select_columns(previous_weights, previous_weights.any(axis=-2))
    if not previous_weights.size:
        return compute_whitening_basis(variances, shrinkage)
    covariances = variances[..., None] * previous_weights
    if not np.any(shrinkage):
        basis = compute_whitening_basis(variances, shrinkage)
        complement = np.linalg.qr(basis.mT @ covariances, "complete")[0]
        return basis @ complement[..., previous_weights.shape[-1] :]
    squared_norms = np.vecdot(previous_weights.mT, covariances.mT)[..., None, :]
    coefficients = covariances / np.where(squared_norms > 0, squared_norms, 1)
    residual_variances, axes = np.linalg.eigh(
        _build_diagonal(variances) - coefficients @ covariances.mT
    )
    basis = _select_columns(
        axes * compute_whitening_scales(residual_variances, shrinkage)[..., None, :],
        residual_variances > _RANK_TOLERANCE * variances.max(axis=-1, keepdims=True),
    )
    return basis - previous_weights @ (coefficients.mT @ basis)
