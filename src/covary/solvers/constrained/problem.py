"""Maximise the correlation of two variates under arbitrary constraints."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, minimize

from covary.backend.arrays import Floats

_FEASIBILITY_TOLERANCE, _MAX_ITERATION_COUNT = 1e-6, 500
_MAX_ASCENT_PRODUCT_COUNT = 10**7
"""Coordinate ascent gives way to L-BFGS-B after this many multiplications."""
FINE_TOLERANCE, RESAMPLE_TOLERANCE = 1e-13, 1e-10
"""The change of the correlation at which an optimiser stops."""


@dataclass(frozen=True)
class ConstrainedProblem:
    """A constrained CCA problem. One vector holds the weights of both views, concatenated."""

    covariance: Floats
    first_view_width: int
    lower: Floats
    upper: Floats
    constraints: Sequence[LinearConstraint | NonlinearConstraint]

    @cached_property
    def _view_masks(self) -> NDArray[np.bool_]:
        """The masks of each view's features, (2, features)."""
        is_first_view = np.arange(len(self.covariance)) < self.first_view_width
        return np.array([is_first_view, ~is_first_view])

    def _split_weights(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return each view's zero-padded weights (2, features), and those times the covariance."""
        padded_weights = weights * self._view_masks
        return padded_weights, padded_weights @ self.covariance

    def compute_correlation(self, weights: Floats) -> tuple[float, Floats]:
        """Return the correlation of the two variates, and its gradient."""
        # The optimiser calls this hundreds of times, so it computes with floats where it can.
        padded, products = self._split_weights(weights)
        (first, cross), (_, second) = (padded @ products.T).tolist()
        first, second = max(first, 1e-200), max(second, 1e-200)
        scale, width = first**-0.5 * second**-0.5, self.first_view_width
        coefficients = [-scale * cross / first, scale], [scale, -scale * cross / second]
        gradients = np.dot(coefficients, products)
        gradients[0, width:] = gradients[1, width:]
        return cross * scale, gradients[0]

    def compute_variances(self, weights: Floats) -> Floats:
        """Return the variances of the two variates."""
        return np.vecdot(*self._split_weights(weights))

    def compute_within_view_covariances(self, weights: Floats) -> Floats:
        """Return each view's zero-padded covariances with its variate, (2, features)."""
        return self._split_weights(weights)[1] * self._view_masks

    def build_unit_variance_constraint(self) -> NonlinearConstraint:
        """Return the constraint that both variates have unit variance."""
        return NonlinearConstraint(
            self.compute_variances, 1, 1, lambda w: 2 * self.compute_within_view_covariances(w)
        )

    def rescale_weights(self, weights: Floats, views: Iterable[int] = (0, 1)) -> Floats:
        """Return `weights` scaled so that the variates of `views` have unit variance."""
        scale_factors = np.where(
            np.isin([0, 1], list(views)),
            np.maximum(self.compute_variances(weights), 1e-200) ** -0.5,
            1,
        )
        return weights * (scale_factors @ self._view_masks)

    def is_feasible(self, weights: Floats) -> bool:
        """Return whether `weights` satisfy all bounds and constraints."""
        checks = [(weights, self.lower, self.upper)]
        for constraint in self.constraints:
            values = (
                constraint.A @ weights
                if isinstance(constraint, LinearConstraint)
                else constraint.fun(weights)
            )
            checks.append((np.asarray(values), constraint.lb, constraint.ub))
        return all(
            np.all(
                (v >= np.subtract(a, _FEASIBILITY_TOLERANCE))
                & (v <= np.add(b, _FEASIBILITY_TOLERANCE))
            )
            for v, a, b in checks
        )

    def _clip_to_bounds(self, start: Floats) -> Floats:
        """Clip `start` to the bounds, after negating any view that clipping would set to zero."""
        is_zeroed = self.compute_variances(np.clip(start, self.lower, self.upper)) < 1e-12
        signs = np.where(is_zeroed, -1, 1) @ self._view_masks
        return np.clip(start * signs, self.lower, self.upper)

    def _find_local_optimum(self, start: Floats, tolerance: float) -> Floats:
        """Ascend from `start`. With bounds alone, only ill-conditioned views need SciPy."""
        method: dict[str, Any] = {"method": "SLSQP", "constraints": list(self.constraints)}
        method["options"] = {"maxiter": _MAX_ITERATION_COUNT, "ftol": tolerance}
        if not self.constraints:  # avoids the cost of SLSQP, which is cubic in the features
            # Numba is slow to import.
            from covary.solvers.constrained.coordinate_ascent import ascend_coordinates

            arguments = self.covariance, self.first_view_width, self.lower, self.upper
            weights, sweep_count = (
                start.copy(),
                max(1, _MAX_ASCENT_PRODUCT_COUNT // len(start) ** 2),
            )
            if ascend_coordinates(*arguments, weights, tolerance / 100, min(sweep_count, 5_000)):
                return weights
            method = {"method": "L-BFGS-B", "options": {"ftol": tolerance / 10, "gtol": 1e-9}}
        with warnings.catch_warnings(action="ignore"):  # SciPy warns of steps beyond a bound
            objective, bounds = (
                _negate_objective(self.compute_correlation),
                Bounds(self.lower, self.upper),
            )
            return np.asarray(minimize(objective, start, jac=True, bounds=bounds, **method).x)

    def maximize_correlation(self, starts: Iterable[Floats], tolerance: float) -> Floats | None:
        """Return the best feasible local optimum, with unit variances if feasible, or None."""
        best_weights, best_correlation = None, -np.inf
        for start in starts:
            weights = self._find_local_optimum(self._clip_to_bounds(start), tolerance)
            has_variance = (
                np.isfinite(weights).all() and self.compute_variances(weights).min() > 1e-12
            )
            if (
                has_variance
                and self.is_feasible(weights)
                and (r := self.compute_correlation(weights)[0]) > best_correlation + 1e-9
            ):
                best_weights, best_correlation = weights, r
        if best_weights is None:
            return None
        best_weights = np.where(
            np.abs(best_weights) < 1e-9 * np.abs(best_weights).max(), 0, best_weights
        )
        rescalings = (self.rescale_weights(best_weights, views) for views in ((0, 1), (0,), (1,)))
        return next(filter(self.is_feasible, rescalings), best_weights)

    def solve_modes(self, mode_count: int, start_count: int, tolerance: float) -> Floats:
        """Return the weights (modes, features), which are zero from an infeasible mode on."""
        modes, problem = np.zeros((mode_count, len(self.covariance))), self
        for mode in range(mode_count):
            if mode:
                covariances = self.compute_within_view_covariances(modes[mode - 1])
                constraints = [*problem.constraints, LinearConstraint(covariances, 0, 0)]
                problem = replace(self, constraints=constraints)
            starts = islice(self.generate_starts(mode), start_count)
            if (weights := problem.maximize_correlation(starts, tolerance)) is None:
                break
            modes[mode] = weights
        return modes

    def generate_starts(self, previous_mode_count: int) -> Iterator[Floats]:
        """Yield starts: unconstrained CCA modes and equal weights in both signs, then random ones.

        The first `previous_mode_count` CCA modes are skipped.
        """
        view_slices = slice(self.first_view_width), slice(self.first_view_width, None)
        roots = [
            _compute_inverse_root(self.covariance[view_slice, view_slice])
            for view_slice in view_slices
        ]
        left, _, right = np.linalg.svd(
            roots[0] @ self.covariance[view_slices] @ roots[1], full_matrices=False
        )
        modes = np.roll(
            np.hstack([(roots[0] @ left).T, right @ roots[1]]), -previous_mode_count, axis=0
        )
        equal_weights = self.rescale_weights(np.ones(len(self.lower)))
        rng = np.random.default_rng(0)
        for weights in (modes[0], equal_weights, *modes[1:2]):
            yield from (weights, -weights) if weights.sum() >= 0 else (-weights, weights)
        while True:
            yield self.rescale_weights(rng.standard_normal(len(equal_weights)))


def _negate_objective(function: Callable[[Floats], tuple[float, Floats]]) -> Any:
    def compute_negative(weights: Floats) -> tuple[float, Floats]:
        value, gradient = function(weights)
        return -value, -gradient

    return compute_negative


def _compute_inverse_root(covariance: Floats) -> Floats:
    variances, axes = np.linalg.eigh(covariance)
    return axes * np.maximum(variances, 1e-10 * variances[-1] + 1e-300) ** -0.5 @ axes.T
