"""The leading modes of kernel views, by a direct solution or by Davidson's method."""

from collections.abc import Sequence

import numpy as np

from covary.backend.arrays import Floats
from covary.solvers.kernel.factors import apply_preconditioner
from covary.solvers.kernel.products import multiply_transposed
from covary.solvers.kernel.views import FeatureView, KernelView
from covary.solvers.links import Link, get_linked_views
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.subspace import (
    EXTRA_VECTOR_COUNT,
    Subspace,
    SubspaceExpansion,
    solve_projected_problem,
    solve_subspace_modes,
)

_RANK_TOLERANCE, _FLOAT32_RANK_TOLERANCE = 1e-9, 1e-5
_MAX_DIRECT_WIDTH, _MAX_ITERATION_COUNT, _MIN_TOLERANCE = 300, 100, 1e-12
_MAX_MOMENT_WIDTH = 1_500
"""Up to this many features, second moments cost at most about 15 iterations on the rows."""


def _solve_directly(
    views: Sequence[FeatureView], links: Sequence[Link], mode_count: int
) -> MultiviewSolution:
    covariances = {(i, j): views[i].compute_cross_covariance(views[j]) for i, j in links}
    values, _, unit_weights = solve_projected_problem(
        [view.metric for view in views], covariances, mode_count, 1e-13
    )
    return MultiviewSolution(unit_weights, values)


def _build_row_expansion(views: Sequence[KernelView], links: Sequence[Link]) -> SubspaceExpansion:
    """Return an expansion that multiplies the views' features or kernels in each iteration."""

    def expand_subspaces(residuals: list[Floats]) -> list[Subspace]:
        directions = [
            view.precondition_residuals(residual)
            for view, residual in zip(views, residuals, strict=True)
        ]
        scores = [s.compute_scores(w) for s, w in zip(views, directions, strict=True)]
        return [
            view.build_subspace(
                directions[i], scores[i], {j: scores[j] for j in get_linked_views(links, i)}
            )
            for i, view in enumerate(views)
        ]

    return expand_subspaces


def _build_moment_expansion(
    views: Sequence[FeatureView], links: Sequence[Link]
) -> SubspaceExpansion:
    """Return an expansion on second moments, whose cost does not depend on the number of rows."""
    metrics = [view.metric for view in views]
    factors = [view.factorize_metric() for view in views]
    covariances = {(i, j): views[i].compute_cross_covariance(views[j]) for i, j in links}
    covariances |= {(j, i): covariance.T for (i, j), covariance in covariances.items()}

    def expand_subspaces(residuals: list[Floats]) -> list[Subspace]:
        directions = list(map(apply_preconditioner, factors, residuals))
        return [
            Subspace(
                directions[i],
                multiply_transposed(metric, directions[i]),
                {
                    j: multiply_transposed(covariances[j, i], directions[j])
                    for j in get_linked_views(links, i)
                },
            )
            for i, metric in enumerate(metrics)
        ]

    return expand_subspaces


def solve_kernel_modes(
    views: Sequence[KernelView],
    links: Sequence[Link],
    mode_count: int,
    tolerance: float,
) -> MultiviewSolution:
    """Fit `mode_count` modes. `tolerance` applies to weights, and its square to eigenvalues.

    The solution can be unconverged only if a view is a `DualView` or is float32.
    """
    feature_views = [view for view in views if isinstance(view, FeatureView)]
    has_float32 = any(view.dtype == np.float32 for view in views)
    has_dual_view = len(feature_views) < len(views)
    can_solve_directly = not (has_dual_view or has_float32)
    width = max((view.table.shape[1] for view in feature_views), default=0)
    if can_solve_directly and width <= _MAX_DIRECT_WIDTH:
        return _solve_directly(feature_views, links, mode_count)
    if has_dual_view or width > min(_MAX_MOMENT_WIDTH, views[0].row_count / 2):
        expand_subspaces = _build_row_expansion(views, links)
    else:
        expand_subspaces = _build_moment_expansion(feature_views, links)
    start = np.random.default_rng(0).standard_normal(
        (views[0].row_count, mode_count + EXTRA_VECTOR_COUNT)
    )
    initial_subspaces = expand_subspaces([view.compute_covariances(start) for view in views])
    solution = solve_subspace_modes(
        initial_subspaces,
        expand_subspaces,
        mode_count,
        max(tolerance**2, _MIN_TOLERANCE),
        _FLOAT32_RANK_TOLERANCE if has_float32 else _RANK_TOLERANCE,
        _MAX_ITERATION_COUNT,
    )
    if solution.converged or not can_solve_directly:
        return solution
    return _solve_directly(feature_views, links, mode_count)  # near zero shrinkage, modes tie
