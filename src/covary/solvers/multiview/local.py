"""Supervised local CCA: covariances between neighbouring subjects, and between group means."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Floats
from covary.samples.rows import compute_principal_components
from covary.solvers.links import Link
from covary.solvers.multiview.deflation import (
    MultiviewSolution,
    build_block_matrix,
    compute_whitening_basis,
)
from covary.solvers.multiview.eigen import compute_leading_eigenpairs
from covary.solvers.multiview.fixed_point import build_block_slices, normalize_blocks


class TermWeights(NamedTuple):
    """The weights of the neighbours from other groups, and of the between-group covariance."""

    separation: float
    discrimination: float


def build_neighbor_graph(
    points: Floats, group_codes: NDArray[np.intp], neighbor_count: int, separation: float
) -> csr_array:
    """Return the symmetrised signed nearest-neighbour graph of `points`.

    A row averages the subject's nearest neighbours in its group, minus `separation` times the
    average of those in other groups. A subject is its own nearest neighbour.
    """
    from covary.solvers.multiview.neighbors import find_nearest_neighbors  # Numba is slow to import

    indices = find_nearest_neighbors(points, group_codes, neighbor_count)
    is_present = indices >= 0
    counts = is_present.sum(axis=2)
    weights = ([1.0, -separation] / np.maximum(counts, 1)).repeat(counts.ravel())
    row_offsets = np.append(0, counts.sum(axis=1).cumsum())
    graph = csr_array((weights, indices[is_present], row_offsets), shape=(len(points),) * 2)
    return (graph + graph.T) / 2


def solve_local_modes(
    tables: Sequence[Floats],
    shrinkages: Sequence[float],
    links: Sequence[Link],
    group_codes: NDArray[np.intp],
    levels: Sequence[tuple[int, int]],
    term_weights: TermWeights,
) -> MultiviewSolution:
    """Fit `levels` of (neighbour count, mode count), each to the scores of the previous level.

    `tables` must be centred, with uncorrelated columns.
    """
    weights: list[Floats] = []
    for neighbor_count, mode_count in levels:
        axes = []
        if weights:
            components = list(map(compute_principal_components, tables))
            tables = [scores for scores, _ in components]
            axes = [principal.compute_vectors() for _, principal in components]
        level_weights, values = _solve_level(
            tables, shrinkages, links, group_codes, neighbor_count, mode_count, term_weights
        )
        tables = [table @ rotation for table, rotation in zip(tables, level_weights, strict=True)]
        weights = [
            w @ a @ rotation for w, a, rotation in zip(weights, axes, level_weights, strict=False)
        ] or level_weights
    return MultiviewSolution(weights, values)


def _solve_level(
    tables: Sequence[Floats],
    shrinkages: Sequence[float],
    links: Sequence[Link],
    group_codes: NDArray[np.intp],
    neighbor_count: int,
    mode_count: int,
    term_weights: TermWeights,
) -> tuple[list[Floats], Floats]:
    divisor, group_sizes = max(1, len(group_codes) - 1), np.bincount(group_codes)
    variances = [np.vecdot(table.T, table.T) / divisor for table in tables]
    # Every view has the same influence on the distances.
    points = np.hstack([table / (np.linalg.norm(table) or 1.0) for table in tables])
    graph = build_neighbor_graph(points, group_codes, neighbor_count, term_weights.separation)
    neighbor_means = {j: graph @ tables[j] for j in {j for _, j in links}}
    bases = list(map(compute_whitening_basis, variances, shrinkages))
    matrix = build_block_matrix(
        {(i, j): tables[i].T @ neighbor_means[j] / (2 * divisor) for i, j in links}, bases
    )
    slices = build_block_slices([basis.shape[1] for basis in bases])
    indicators = csr_array(
        (group_sizes[group_codes] ** -0.5, (group_codes, np.arange(len(group_codes))))
    )
    for table, basis, block in zip(tables, bases, slices, strict=True):
        means = indicators @ table @ basis
        matrix[block, block] = term_weights.discrimination / divisor * means.T @ means
    values, vectors = compute_leading_eigenpairs(matrix, mode_count)
    vectors = np.pad(normalize_blocks(vectors, slices), [(0, mode_count - len(values)), (0, 0)])
    weights = [basis @ vectors[:, block].T for basis, block in zip(bases, slices, strict=True)]
    return weights, np.pad(values, (0, mode_count - len(values)))
