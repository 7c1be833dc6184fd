"""Davidson's method for the joint eigenproblem of views that are too large to whiten.

It maximises the covariances of linked views, subject to the views' squared norms in their metrics
summing to 1. For two views this is ridge CCA. Each iteration solves the problem exactly in every
view's subspace, and extends the subspace by the preconditioned residuals.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.solvers.links import Link
from covary.solvers.multiview.deflation import MultiviewSolution, build_block_matrix
from covary.solvers.multiview.eigen import compute_leading_eigenpairs
from covary.solvers.multiview.fixed_point import build_block_slices, normalize_blocks

EXTRA_VECTOR_COUNT = 7
"""Extra vectors speed up the convergence of the requested ones, at little cost per pass."""
_MAX_BLOCK_COUNT = 6


class Subspace(NamedTuple):
    """Directions in one view, its metric times them, and its covariances with other views'
    scores.
    """

    directions: Floats
    metric_products: Floats
    cross_products: Mapping[int, Floats]
    """By linked view, with a column for each of that view's directions."""
    dual_coefficients: Floats | None = None
    """If the other fields are in a kernel's dual form, the coefficients that give `directions`."""

    def append_directions(self, other: Self) -> "Subspace":
        """Return the subspace extended by the directions of `other`."""
        cross_products = {
            view: np.hstack([product, other.cross_products[view]])
            for view, product in self.cross_products.items()
        }
        directions, metric_products = map(np.hstack, zip(self[:2], other[:2], strict=True))
        duals = None
        if self.dual_coefficients is not None and other.dual_coefficients is not None:
            duals = np.hstack([self.dual_coefficients, other.dual_coefficients])
        return Subspace(directions, metric_products, cross_products, duals)

    def combine_directions(self, view: int, coefficients: Sequence[Floats]) -> "Subspace":
        """Return the subspace with each view's directions multiplied by its `coefficients`."""
        cross_products = {
            other: product @ coefficients[other] for other, product in self.cross_products.items()
        }
        return Subspace(
            self.directions @ coefficients[view],
            self.metric_products @ coefficients[view],
            cross_products,
            None if self.dual_coefficients is None else self.dual_coefficients @ coefficients[view],
        )

    def compute_weights(self, coefficients: Floats) -> Floats:
        """Return the view's weights for a combination of the directions."""
        duals = self.dual_coefficients
        return (self.directions if duals is None else duals) @ coefficients


type SubspaceExpansion = Callable[[list[Floats]], Sequence[Subspace]]
"""Converts each view's residuals into new directions."""


def solve_projected_problem(
    metrics: Sequence[Floats],
    covariances: Mapping[Link, Floats],
    mode_count: int,
    rank_tolerance: float,
) -> tuple[Floats, list[Floats], list[Floats]]:
    """Return the eigenvalues, each view's block of the eigenvectors, and those blocks at unit norm.

    Combinations of directions whose relative squared norm is below `rank_tolerance` are dropped.
    """
    bases = []
    for metric in metrics:
        scales = compute_inverse_sqrt(squares := np.diagonal(metric), squares > 0)
        values, vectors = np.linalg.eigh(scales[:, None] * (metric + metric.T) / 2 * scales)
        bases.append(
            scales[:, None] * vectors * compute_inverse_sqrt(values, values > rank_tolerance)
        )
    slices = build_block_slices([len(basis) for basis in bases])
    values, vectors = compute_leading_eigenpairs(build_block_matrix(covariances, bases), mode_count)
    vectors = np.pad(vectors, [(0, mode_count - len(values)), (0, 0)])
    values = np.pad(values, (0, mode_count - len(values)))
    vectors[values <= rank_tolerance * values[0]] = 0
    view_vectors, unit_vectors = (
        [basis @ joint_vectors[:, block].T for basis, block in zip(bases, slices, strict=True)]
        for joint_vectors in (vectors, normalize_blocks(vectors, slices))
    )
    return np.maximum(values, 0), view_vectors, unit_vectors


def solve_subspace_modes(
    initial_subspaces: Sequence[Subspace],
    expand_subspaces: SubspaceExpansion,
    mode_count: int,
    tolerance: float,
    rank_tolerance: float,
    max_iteration_count: int,
) -> MultiviewSolution:
    """Iterate until the relative increase of the sum of the eigenvalues is at most `tolerance`."""
    subspaces = list(initial_subspaces)
    width = mode_count + EXTRA_VECTOR_COUNT
    previous_vectors = list[Floats]()
    previous_sum = -np.inf
    for iteration in range(max_iteration_count + 1):
        covariances = {
            (i, j): subspace.directions.T @ product
            for i, subspace in enumerate(subspaces)
            for j, product in subspace.cross_products.items()
            if i < j
        }
        metrics = [subspace.directions.T @ subspace.metric_products for subspace in subspaces]
        values, vectors, unit_vectors = solve_projected_problem(
            metrics, covariances, width, rank_tolerance
        )
        eigenvalue_sum = values[:mode_count].sum()
        if (
            converged := eigenvalue_sum - previous_sum <= tolerance * eigenvalue_sum
        ) or iteration == max_iteration_count:
            break
        residuals = [
            sum(product @ vectors[j] for j, product in subspace.cross_products.items())
            - subspace.metric_products @ vector * values
            for subspace, vector in zip(subspaces, vectors, strict=True)
        ]
        if (
            previous_vectors and len(vectors[0]) >= _MAX_BLOCK_COUNT * width
        ):  # restart from the last step
            steps = [
                current * (np.arange(len(current)) >= len(previous))[:, None]
                for current, previous in zip(vectors, previous_vectors, strict=True)
            ]
            vectors = [np.hstack(pair) for pair in zip(vectors, steps, strict=True)]
            subspaces = [
                subspace.combine_directions(view, vectors)
                for view, subspace in enumerate(subspaces)
            ]
            vectors = [np.eye(2 * width, width)] * len(subspaces)
        subspaces = [
            subspace.append_directions(extension)
            for subspace, extension in zip(subspaces, expand_subspaces(residuals), strict=True)
        ]
        previous_vectors, previous_sum = vectors, eigenvalue_sum
    weights = [
        subspace.compute_weights(vector[:, :mode_count])
        for subspace, vector in zip(subspaces, unit_vectors, strict=True)
    ]
    return MultiviewSolution(weights, values[:mode_count], bool(converged))
