"""CCA by minibatch descent and full passes, for data that are read in chunks.

With A the linked views' covariances and B their metrics, the Eckart-Young loss -2 tr(W'AW) +
‖W'BW‖² needs no constraint, and its minimiser spans the leading modes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from scipy.linalg import block_diag

from covary.backend.arrays import Array, Floats
from covary.samples.rows import compute_principal_components
from covary.solvers.links import Link, get_linked_views
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.eigen import compute_leading_eigenpairs
from covary.solvers.multiview.fixed_point import build_block_slices
from covary.solvers.multiview.subspace import (
    EXTRA_VECTOR_COUNT,
    Subspace,
    solve_projected_problem,
    solve_subspace_modes,
)
from covary.solvers.spectral import compute_whitening_scales

ChunkSource = Callable[[], Iterable[Sequence[Array]]]
"""Each call iterates over all preprocessed rows, and yields one table per view for each chunk."""

_PILOT_ROW_COUNT, _WIDE_PILOT_ROW_COUNT, _PILOT_AXIS_COUNT = 4_096, 1_024, 512
_MIN_RELATIVE_VARIANCE, _MIN_ROW_COUNT = 1e-8, 32
_CONSTANT_RATE_STEP_COUNT, _WARMUP_STEP_COUNT, _RANK_TOLERANCE = 30, 400, 1e-5


class Preconditioner:
    """Whitens the leading principal axes of a pilot sample, which would limit the step size."""

    def __init__(self, rows: Array, shrinkage: float) -> None:
        rows = rows[
            : _WIDE_PILOT_ROW_COUNT if rows.shape[1] > _WIDE_PILOT_ROW_COUNT else _PILOT_ROW_COUNT
        ]
        axis_count = max(1, min(_PILOT_AXIS_COUNT, len(rows) // 2))
        axes = compute_principal_components(rows.astype(float), axis_count, is_regularized=True)[1]
        axis_count = max(
            1, int(np.sum(axes.variances > _MIN_RELATIVE_VARIANCE * axes.variances[0]))
        )
        self.is_ill_conditioned = not shrinkage and bool(
            np.any(axes.variances[axis_count:] > 1e-13 * axes.variances[0])
        )
        """Whether some axes have too little variance for single precision."""
        inverses = compute_whitening_scales(axes.variances[:axis_count], shrinkage) ** 2
        self._axes = axes.compute_vectors(axis_count).astype(np.float32)
        self._base_scale = np.float32(inverses[-1] or 1.0)
        self._axis_scales = (inverses - inverses[-1]).astype(np.float32)[:, None]

    def __call__(self, gradient: Array) -> Array:
        gradient = gradient.astype(np.float32, copy=False)
        return self._base_scale * gradient + self._axes @ (
            self._axis_scales * (self._axes.T @ gradient)
        )


def compute_gradients(
    tables: Sequence[Array],
    weights: Sequence[Array],
    shrinkages: Sequence[float],
    links: Sequence[Link],
) -> list[Array]:
    """Return a quarter of the gradient of the loss, by view.

    Each half of the rows estimates W'BW for the other half, which makes the gradient unbiased.
    """
    n, half = len(tables[0]), len(tables[0]) // 2
    scores = [table @ view_weights for table, view_weights in zip(tables, weights, strict=True)]
    views = list(zip(scores, weights, shrinkages, strict=True))
    first_metric, second_metric = (
        sum((1 - s) / len(z[rows]) * z[rows].T @ z[rows] + s * w.T @ w for z, w, s in views)
        for rows in (slice(half), slice(half, n))
    )
    view_gradients = []
    for view, (z, w, s) in enumerate(views):
        residuals = (1 - s) * np.vstack([z[:half] @ second_metric, z[half:] @ first_metric])
        residuals -= sum(scores[other] for other in get_linked_views(links, view))
        view_gradients.append(
            tables[view].T @ residuals / n + s * w @ (first_metric + second_metric) / 2
        )
    return view_gradients


class MinibatchDescent:
    """Preconditioned minibatch gradient descent, with a running mean of the weights."""

    def __init__(
        self,
        shrinkages: Sequence[float],
        links: Sequence[Link],
        mode_count: int,
        batch_size: int,
        seed: int,
    ) -> None:
        self._shrinkages, self._links, self._batch_size = shrinkages, links, batch_size
        self._width, self._rng = mode_count + EXTRA_VECTOR_COUNT, np.random.default_rng(seed)
        self._pilot_chunks: list[Sequence[Array]] | None = []
        self._pilot_row_count = self.step_count = 0
        self.preconditioners: list[Preconditioner] = []
        self._pending_rows: list[Array] = []
        self.weights: list[Array] = []
        self.mean_weights: list[Array] = []
        self._mode_count, self._products = mode_count, [np.zeros(1)] * (len(shrinkages) + 1)

    def _update_pilot(self, tables: Sequence[Array]) -> None:
        """Rebuild the preconditioners whenever the pilot sample doubles. Initialise the weights."""
        if self._pilot_chunks is None:
            return
        self._pilot_chunks.append([table[:_PILOT_ROW_COUNT].copy() for table in tables])
        if (row_count := sum(len(chunk[0]) for chunk in self._pilot_chunks)) >= min(
            2 * self._pilot_row_count, _PILOT_ROW_COUNT
        ):
            rows = map(np.vstack, zip(*self._pilot_chunks, strict=True))
            self.preconditioners = list(map(Preconditioner, rows, self._shrinkages))
            self._pilot_row_count = row_count
            self._pilot_chunks = self._pilot_chunks if row_count < _PILOT_ROW_COUNT else None
        for table, shrinkage in () if self.weights else zip(tables, self._shrinkages, strict=True):
            start = self._rng.standard_normal((table.shape[1], self._width)).astype(np.float32)
            squared_norms = (
                _compute_squared_norms(table[: self._batch_size], start, shrinkage) * self._width
            )
            self.mean_weights.append(
                start
                / np.sqrt(np.where(squared_norms > 0, squared_norms, start.size), dtype=np.float32)
            )
        self.weights = self.weights or [mean.copy() for mean in self.mean_weights]

    def run_steps(self, tables: Sequence[Array], max_step_count: int | None = None) -> None:
        """Take one step per random minibatch of `tables`, up to `max_step_count` in total."""
        self._update_pilot(tables)
        if self._pending_rows:
            tables = [*map(np.vstack, zip(self._pending_rows, tables, strict=True))]
            self._pending_rows = []
        if len(tables[0]) < min(_MIN_ROW_COUNT, self._batch_size):  # too few rows for a step
            self._pending_rows = list(tables)
            return
        order = self._rng.permutation(len(tables[0]))
        for rows in np.array_split(order, max(1, len(order) // self._batch_size)):
            if self.step_count == max_step_count:
                break
            self._take_step([table[rows] for table in tables])

    def _take_step(self, tables: Sequence[Array]) -> None:
        """Take one step. Its size comes from the minibatch's curvature, so no rate is tuned."""
        self.step_count += 1
        max_degree = max(len(get_linked_views(self._links, view)) for view in range(len(tables)))
        rate = min(1.0, _CONSTANT_RATE_STEP_COUNT / self.step_count) ** 0.5 / (2 * max_degree)
        for view, gradient in enumerate(
            compute_gradients(tables, self.weights, self._shrinkages, self._links)
        ):
            direction, shrinkage = self.preconditioners[view](gradient), self._shrinkages[view]
            curvature = _compute_squared_norms(tables[view], direction, shrinkage).sum(dtype=float)
            scores, weights = tables[view] @ self.weights[view], self.weights[view]
            metric = (1 - shrinkage) / len(scores) * scores.T @ scores
            metric = metric + shrinkage * weights.T @ weights
            max_eigenvalue = float(np.linalg.eigvalsh(metric)[-1])
            step = (
                rate
                * float(np.vdot(gradient, direction))
                / (curvature * max(0.5, 2 * max_eigenvalue) + 1e-30)
            )
            # The loss is a quartic, so a long step could overshoot by any amount.
            weights -= min(step, (max_eigenvalue / (curvature + 1e-30)) ** 0.5) * direction
            self.mean_weights[view] += (self.weights[view] - self.mean_weights[view]) * (
                3 / (self.step_count + 2)
            )

    def summarize_modes(
        self, tables: Sequence[Array], update_fraction: float
    ) -> tuple[MultiviewSolution, list[Floats], Floats]:
        """Return the current modes, each view's covariances with all variates, and the variates'.

        The covariances are running means, in which `tables` have the weight `update_fraction`. At
        the minimum of the loss, a mode's norm increases with its eigenvalue. The directions with
        the largest norms thus span the leading modes, and a small exact CCA separates them.
        """
        scores = np.hstack(
            [table @ mean for table, mean in zip(tables, self.mean_weights, strict=True)]
        )
        self._products = [
            (1 - update_fraction) * product + update_fraction / len(scores) * (scores.T @ table).T
            for product, table in zip(self._products, [*tables, scores], strict=True)
        ]
        (*products, score_covariance) = self._products
        slices = build_block_slices([self._width] * len(tables))
        metrics = [
            (1 - s) * score_covariance[block, block] + s * mean.T @ mean
            for s, block, mean in zip(self._shrinkages, slices, self.mean_weights, strict=True)
        ]
        leading_axes = compute_leading_eigenpairs(np.sum(metrics, axis=0), self._mode_count)[1].T
        cross_covariances = {
            (i, j): leading_axes.T @ score_covariance[slices[i], slices[j]] @ leading_axes
            for i, j in self._links
        }
        metrics = [leading_axes.T @ metric @ leading_axes for metric in metrics]
        values, _, units = solve_projected_problem(
            metrics, cross_covariances, self._mode_count, _RANK_TOLERANCE
        )
        weights = [
            mean @ leading_axes @ unit for mean, unit in zip(self.mean_weights, units, strict=True)
        ]
        rotation = block_diag(*(leading_axes @ unit for unit in units))
        return (
            MultiviewSolution(weights, values),
            [product @ rotation for product in products],
            rotation.T @ score_covariance @ rotation,
        )


def _compute_squared_norms(table: Array, weights: Array, shrinkage: float) -> Array:
    """Return the squared norm of each column of `weights` in the shrunk covariance."""
    scores = table @ weights
    variances = (1 - shrinkage) / len(table) * np.vecdot(scores.T, scores.T)
    return variances + shrinkage * np.vecdot(weights.T, weights.T)


def compute_score_covariances(
    chunks: Iterable[Sequence[Array]], weights: Sequence[Array]
) -> Iterator[Floats]:
    """Return each view's covariances with the concatenated scores of all views, in one pass."""
    totals, row_count = [0.0] * len(weights), 0
    for tables in chunks:
        pairs = zip(tables, weights, strict=True)
        scores = np.vstack([w.T.astype(table.dtype) @ table.T for table, w in pairs]).T
        totals = [
            t + (scores.T @ table).T.astype(float) for t, table in zip(totals, tables, strict=True)
        ]
        row_count += len(scores)
    return (np.asarray(total) / max(1, row_count - 1) for total in totals)


def solve_stochastic_modes(
    chunks: ChunkSource,
    descent: MinibatchDescent,
    shrinkages: Sequence[float],
    links: Sequence[Link],
    mode_count: int,
    tolerance: float,
    max_pass_count: int,
) -> MultiviewSolution:
    """Approach the solution with minibatch steps, then remove their noise with full passes."""
    for tables in chunks():
        descent.run_steps(tables, _WARMUP_STEP_COUNT)
        if descent.step_count == _WARMUP_STEP_COUNT:
            break

    def build_subspaces(directions: Sequence[Array]) -> list[Subspace]:
        subspaces, directions = [], [w / (np.abs(w).max(axis=0) + 1e-30) for w in directions]
        for view, products in enumerate(compute_score_covariances(chunks(), directions)):
            blocks = np.hsplit(products, len(directions))
            view_directions = directions[view].astype(float)
            metric = (1 - shrinkages[view]) * blocks[view] + shrinkages[view] * view_directions
            cross_products = {other: blocks[other] for other in get_linked_views(links, view)}
            subspaces.append(Subspace(view_directions, metric, cross_products))
        return subspaces

    def expand_subspaces(residuals: list[Floats]) -> list[Subspace]:
        return build_subspaces(
            [p(residual) for p, residual in zip(descent.preconditioners, residuals, strict=True)]
        )

    solution = solve_subspace_modes(
        build_subspaces(descent.mean_weights),
        expand_subspaces,
        mode_count,
        tolerance,
        _RANK_TOLERANCE,
        max_pass_count,
    )
    is_ill_conditioned = any(
        preconditioner.is_ill_conditioned for preconditioner in descent.preconditioners
    )
    return solution._replace(converged=solution.converged and not is_ill_conditioned)
