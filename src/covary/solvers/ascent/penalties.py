"""Penalties, as proximal maps that a block step applies in sequence.

Each penalty adapts its level to the data, so that its parameter is independent of units and sample
size. A solution is thus a stationary point of the penalised problem at the final levels.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_device_of

_SWEEP_COUNT = 10


@cache
def load_kernels() -> Any:
    """Import the compiled kernels on first use, because Numba is slow to import."""
    return import_module("covary.solvers.ascent.kernels")


def compute_norms(values: Array) -> Array:
    """Return the Euclidean norms along the last axis, as divisors: a norm of 0 becomes 1e-30."""
    xp = get_namespace(values)
    squares = xp.vecdot(values, values)
    return xp.where(squares > 0, xp.sqrt(squares), 1e-30)


@dataclass
class BlockStep:
    """The context of the block step in which a penalty is applied."""

    start_indices: NDArray[np.intp]
    """The indices of the starts that have not converged, on the host."""
    is_active: Array
    """Shape (problems, visits, starts)."""
    state: dict[Any, Array]
    """Arrays with the leading axes (problems, visits, starts), which persist between steps."""
    gradient: Array
    step_size: Any = 1.0
    """A number, or an array of shape (problems, visits, 1)."""


class Penalty(ABC):
    """A penalty on the weights of one view."""

    @abstractmethod
    def __call__(self, values: Array, step: BlockStep) -> Array:
        """Return the proximal map of `values`, which may be overwritten."""


class NonNegativity(Penalty):
    """The constraint that all weights are non-negative."""

    def __call__(self, values: Array, step: BlockStep) -> Array:
        return get_namespace(values).where(values > 0, values, 0.0)


@dataclass(frozen=True, eq=False)
class LassoBound(Penalty):
    """A lasso penalty that limits the L1 norm to a fraction of √p times the L2 norm."""

    bound_fractions: Floats
    """One fraction, or one for each start."""
    max_threshold_fraction: float = field(default=1.0, kw_only=True)
    """The upper limit of the threshold, as a fraction of the largest magnitude."""

    def __call__(self, values: Array, step: BlockStep) -> Array:
        return self._apply_threshold(values, np.empty(0), values.shape[-1], step)

    def _apply_threshold(
        self, values: Array, multiplicities: Floats, feature_count: float, step: BlockStep
    ) -> Array:
        xp, shape = get_namespace(values), values.shape[:-1]
        if (self, "bounds") not in step.state:
            indices = step.start_indices if len(self.bound_fractions) > 1 else slice(None)
            bounds = np.empty(shape)
            bounds[...] = np.maximum(self.bound_fractions[indices] * np.sqrt(feature_count), 1.0)
            step.state[self, "bounds"] = copy_to_device_of(bounds, values)
            step.state[self] = xp.zeros_like(step.state[self, "bounds"])
        bounds = step.state[self, "bounds"]
        if not isinstance(values, np.ndarray):
            # Only groups and fusion set the other parameters, and they run on the host.
            return apply_sorted_threshold(values, bounds)
        rows = values.reshape(-1, values.shape[-1])
        load_kernels().apply_soft_threshold(
            rows,
            multiplicities,
            bounds.ravel(),
            step.state[self].reshape(-1),
            step.is_active[:, : shape[1]].ravel(),
            self.max_threshold_fraction,
        )
        return rows.reshape(values.shape)


@dataclass(frozen=True, eq=False)
class GroupLassoBound(LassoBound):
    """A group lasso, with Σ √|g| ‖w_g‖ in place of the L1 norm."""

    membership: csr_array
    """The indicator matrix (features, groups), with one 1 in each row."""

    def __call__(self, values: Array, step: BlockStep) -> Array:
        group_sizes = np.bincount(self.membership.indices).astype(float)
        squares = multiply_sparse(values * values, self.membership)
        group_norms = np.sqrt(squares / group_sizes)
        shrunk_norms = self._apply_threshold(
            group_norms.copy(), group_sizes, group_sizes.sum(), step
        )
        values *= (shrunk_norms / np.maximum(group_norms, 1e-300)).take(
            self.membership.indices, axis=-1
        )
        return values


class SharedSupportBound(LassoBound):
    """A group lasso in which a group is one feature's weights at all visits."""

    def __call__(self, values: Array, step: BlockStep) -> Array:
        feature_norms = get_namespace(values).linalg.vector_norm(values, axis=1, keepdims=True)
        divisors = get_namespace(values).where(feature_norms > 0, feature_norms, 1.0)
        values *= super().__call__(feature_norms, step) / divisors
        return values


@dataclass(frozen=True, eq=False)
class FusionPenalty(Penalty):
    """The total variation along `edges`, weighted by `strength` times the RMS gradient."""

    strength: float
    edges: NDArray[np.int32]

    def __call__(self, values: Array, step: BlockStep) -> Array:
        mean_squares = np.vecdot(step.gradient, step.gradient) / values.shape[-1]
        penalty_levels = (
            (self.strength * np.sqrt(mean_squares) * step.step_size).astype(float).ravel()
        )
        if self not in step.state:
            step.state[self] = np.zeros((*values.shape[:-1], len(self.edges)), values.dtype)
        rows, duals = (v.reshape(len(penalty_levels), -1) for v in (values, step.state[self]))
        load_kernels().denoise_total_variation(
            rows, self.edges, penalty_levels, duals, step.is_active.ravel(), _SWEEP_COUNT
        )
        return rows.reshape(values.shape)


def apply_sorted_threshold(values: Array, bounds: Array) -> Array:
    """Return `values`, soft-thresholded to the L1/L2 `bounds`: `apply_soft_threshold` for devices.

    A sort yields the sums of the excess over every magnitude at once, so no loop depends on the
    data. The threshold is the root of a quadratic, below the last magnitude that is feasible.
    """
    xp, size = get_namespace(values), values.shape[-1]
    precise = xp.astype(values, xp.float64, copy=False)
    upper = xp.sort(xp.abs(precise), axis=-1, descending=True, stable=False)
    lower = xp.concat([upper[..., 1:], xp.zeros_like(upper[..., :1])], axis=-1)
    counts = xp.arange(1, size + 1, dtype=xp.float64, device=values.device)
    # The sums at the threshold `lower` have no negative terms, so no digits cancel.
    widths, bounds = upper - lower, bounds[..., None]
    sums = xp.cumulative_sum(increments := counts * widths, axis=-1)
    square_sums = xp.cumulative_sum(widths * (2 * sums - increments), axis=-1)
    # Tied largest values count as feasible, since no threshold separates them.
    is_tied = (squared_sums := sums * sums) >= (1 - 1e-13) * counts * square_sums
    is_feasible = is_tied | (squared_sums <= bounds * bounds * square_sums)
    feasible_count = xp.max(xp.where(is_feasible, counts, 1.0), axis=-1, keepdims=True)
    indices = xp.astype(xp.where(feasible_count < size, feasible_count, size - 1.0), xp.int64)
    upper, lower, sums, square_sums = (
        xp.take_along_axis(table, indices, axis=-1) for table in (upper, lower, sums, square_sums)
    )
    count = feasible_count + 1
    dispersion, slack = count * square_sums - sums * sums, count - bounds * bounds
    steps = (sums - bounds * xp.sqrt(xp.abs(dispersion) / xp.where(slack > 0, slack, 1.0))) / count
    roots = xp.minimum((lower + steps) * (1 + 1e-13), upper)
    thresholds = xp.where(feasible_count < size, roots, 0.0)
    shrunk = precise - xp.minimum(xp.maximum(precise, -thresholds), thresholds)
    return xp.astype(shrunk, values.dtype, copy=False)


def project_to_unit_norm(
    values: Array, squared_norms: Array, weights: Array, is_active: Array
) -> tuple[Array, Array]:
    """Return `weights` with the active rows set to `values / sqrt(squared_norms)`, and the relative
    squared changes. This last proximal map of a block step may overwrite `weights`.
    """
    if isinstance(values, np.ndarray):
        rows, targets = (table.reshape(is_active.size, -1) for table in (values, weights))
        changes = load_kernels().store_normalized_rows(
            rows, squared_norms.ravel(), targets, is_active.ravel()
        )
        return targets.reshape(weights.shape), changes.reshape(is_active.shape)
    xp = get_namespace(values)
    scales = xp.where(squared_norms > 0, squared_norms, xp.inf) ** -0.5
    updated = xp.where(is_active[..., None], values * scales[..., None], weights)
    differences = updated - weights
    return updated, xp.vecdot(differences, differences) / (xp.vecdot(updated, updated) + 1e-30)


def multiply_sparse(values: Array, matrix: csr_array) -> Array:
    """Return `values @ matrix` for a sparse `matrix` and `values` with any number of axes."""
    product = values.reshape(-1, values.shape[-1]) @ matrix
    return np.ascontiguousarray(product, values.dtype).reshape(*values.shape[:-1], -1)
