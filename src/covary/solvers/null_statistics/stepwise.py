"""Stepwise statistics for a batch of null transforms, from their cross-products.

One view is fixed and the other is permuted. Both are scores in the basis of the fitted modes,
completed to span the view, so that step k tests the columns from k on. The confounds are regressed
out of the permuted scores again after each transform. The transforms apply to `null_rows`: the
permuted view's scores, optionally corrected for the leverage of the confounds.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace, pad_modes, sum_squares
from covary.backend.decompositions import invert_lower_triangular
from covary.solvers.null_statistics.step_roots import compute_gram, compute_step_roots

_JITTER = 1e-8
"""Keeps a correlation of 1 from breaking the Cholesky factor."""
_TALL_RATIO = 50
"""From this many subjects per dimension, all removed dimensions have nearly the same effect."""
_MIN_FLOAT32_PIVOT = 0.05
"""Below this, the logarithm magnifies the error of a float32 product too much."""


class StepwiseStatistic(ABC):
    """Statistics of each step, from the products of the transformed columns with `targets`.

    Their shape is (batch, statistics, steps). The first statistic is a sum over the step's roots.
    Unless `root_steps` is empty, the second is the largest root in those steps, and 0 in the
    others.
    """

    name: str
    """The name of the first statistic."""
    combined_name: str
    """The name of the maximum of the statistics, short enough for an axis label."""
    targets: Array
    """The fixed scores, an orthonormal confound basis and any others, (subjects, columns)."""

    @abstractmethod
    def compute_observed(self, root_steps: range) -> Array:
        """Return the statistics of the untransformed scores, as a batch of one."""

    @abstractmethod
    def compute_null(self, products: Array, root_steps: range) -> Array:
        """Return the null statistics, with NaN where float32 is too inaccurate."""


def _mask_ill_conditioned(statistics: Array, products: Array, is_ill_conditioned: Array) -> Array:
    xp = get_namespace(products)
    if products.dtype == xp.float64:
        return statistics
    is_ill_conditioned = xp.any(is_ill_conditioned, axis=-1)[:, None, None]
    return xp.where(is_ill_conditioned, xp.full_like(statistics, xp.nan), statistics)


class WilksStatistic(StepwiseStatistic):
    """-ln Λ of the trailing columns, for orthonormal scores.

    Order the joint covariance from the last pair of columns to the first. Each step's Λ is then a
    leading minor of it, divided by the matching minor of the permuted view's covariance. One
    Cholesky factor of each matrix thus gives all steps. The largest root is -ln(1 - r²).
    """

    name = "-ln Wilks' lambda"
    combined_name = f"{name} or largest root"

    def __init__(
        self,
        permuted: Array,
        null_rows: Array,
        fixed: Array,
        confounds: Array,
        roots: Array,
        dof: int,
    ) -> None:
        self._xp = xp = get_namespace(permuted)
        self.targets = xp.concat([fixed, confounds], axis=1)
        self._fixed_width, q = fixed.shape[1], permuted.shape[1]
        self._mode_count = k = min(self._fixed_width, q)
        self._correction = compute_lawley_correction(roots, self._fixed_width, q, dof)
        jitter = _JITTER * xp.eye(q, dtype=permuted.dtype, device=permuted.device)
        self._null_covariance = null_rows.mT @ null_rows + jitter
        # Index the joint matrix into: permuted x permuted, permuted x fixed, 0 and 1.
        cross = q * q + np.arange(q * k).reshape(q, k)
        identity = q * q + q * k + np.eye(k, dtype=int)
        indices = np.block([[np.arange(q * q).reshape(q, q), cross], [cross.T, identity]])
        order = [*range(k, q), *(i for mode in reversed(range(k)) for i in (mode, q + mode))]
        self._joint_indices = xp.asarray(
            indices[np.ix_(order, order)].ravel(), device=permuted.device
        )
        self._products = (permuted.mT @ self.targets)[None, ...]
        self._covariance = permuted.mT @ permuted + jitter

    def compute_observed(self, root_steps: range) -> Array:
        return self._compute_statistics(self._products, self._covariance, root_steps)

    def compute_null(self, products: Array, root_steps: range) -> Array:
        statistics = self._compute_statistics(products, self._null_covariance, root_steps)
        return statistics * self._correction

    def _compute_statistics(self, products: Array, covariance: Array, root_steps: range) -> Array:
        xp, k, (batch_size, q, _) = self._xp, self._mode_count, products.shape
        confounds, extra = products[..., self._fixed_width :], products[..., k : self._fixed_width]
        residual_covariance = covariance - compute_gram(confounds)
        # The fixed view's columns past the last mode are in every step: a Schur complement.
        extra_gram = compute_gram(extra)
        reduced = residual_covariance - extra_gram
        constants = xp.asarray([0.0, 1.0], dtype=xp.float64, device=products.device)
        entries = [
            xp.reshape(reduced, (batch_size, -1)),
            xp.reshape(xp.astype(products[..., :k], xp.float64), (batch_size, -1)),
            xp.broadcast_to(constants, (batch_size, 2)),
        ]
        joint = xp.take(xp.concat(entries, axis=1), self._joint_indices, axis=1)
        joint_factors = xp.linalg.cholesky(xp.reshape(joint, (batch_size, q + k, q + k)))
        pivots = xp.linalg.diagonal(joint_factors) ** 2
        joint_minors = xp.cumulative_sum(xp.log(pivots), axis=-1)[:, q - k + 1 :: 2]
        factors = xp.linalg.cholesky(xp.flip(residual_covariance, axis=(-2, -1)))
        view_minors = xp.cumulative_sum(2 * xp.log(xp.linalg.diagonal(factors)), axis=-1)
        statistics = [xp.flip(view_minors[:, q - k :] - joint_minors, axis=-1)]
        if root_steps:
            cross, subject_count = products[..., : self._fixed_width], self.targets.shape[0]
            roots = compute_step_roots(cross, root_steps, subject_count, None, factors, extra_gram)
            unexplained = xp.clip(1 - roots, min=_JITTER)
            pivots = xp.concat([pivots, unexplained], axis=-1)
            statistics.append(pad_modes(-xp.log(unexplained), k))
        is_ill_conditioned = pivots < _MIN_FLOAT32_PIVOT
        return _mask_ill_conditioned(xp.stack(statistics, axis=1), products, is_ill_conditioned)


def compute_lawley_correction(roots: Array, p: int, q: int, dof: int) -> Array:
    """Return the factor (modes,) by which each step's -ln Λ exceeds its null value by chance.

    The trailing columns of both views are orthogonal to the earlier variates, and so lie in fewer
    dimensions than permuted columns do. By Lawley's correction, each mode removes 2 - 1/r²
    dimensions. That is negative for weak modes, but it is clipped at 0 because the estimate is
    imprecise.
    """
    xp = get_namespace(roots)
    lost_dof = 2 - 1 / xp.clip(roots, 0.5, 1.0)
    steps = xp.arange(roots.shape[0], dtype=roots.dtype, device=roots.device)
    multiplier = max(1.0, dof - (p + q + 1) / 2) + steps
    return multiplier / (multiplier - (xp.cumulative_sum(lost_dof) - lost_dof))


class SumOfSquaresStatistic(StepwiseStatistic):
    """The sum of the squared singular values of the trailing columns, for PLS and ridge CCA.

    The fixed view's trailing columns are orthogonal to the confounds, and to the permuted view's
    earlier variates. The variance that a null transform moves into those directions is lost, so
    each permuted column is rescaled to its original norm. Correcting for the confounds only would
    produce spurious modes in wide views.
    """

    name = "sum of squared singular values"
    combined_name = "sum of squares or largest root"

    def __init__(
        self, permuted: Array, null_rows: Array, fixed: Array, confounds: Array, step_count: int
    ) -> None:
        self._xp = xp = get_namespace(permuted)
        # In a tall sample, the earlier variates remove their expected fraction without a product.
        is_tall = permuted.shape[0] >= _TALL_RATIO * fixed.shape[1]
        earlier_variates = (
            permuted[:, :0]
            if is_tall or step_count == 1
            else xp.linalg.qr(permuted[:, : step_count - 1])[0]
        )
        average_loss = xp.asarray(
            is_tall * np.arange(step_count) / permuted.shape[0], device=permuted.device
        )
        self.targets = xp.concat([fixed, confounds, earlier_variates], axis=1)
        # The squared products that each step sums: those of the statistic, and those removed.
        removed = np.vstack(
            [
                np.ones((confounds.shape[1], step_count)),
                1 - np.tri(earlier_variates.shape[1], step_count),
            ]
        )
        self._included_matrix = xp.asarray(np.tri(step_count), device=permuted.device)
        self._removed_matrix = xp.asarray(removed, device=permuted.device)
        self._trailing_mask = xp.asarray(
            np.tri(permuted.shape[1], step_count), device=permuted.device
        )
        squared_norms = xp.sum(permuted * permuted, axis=0)[:, None]
        self._inverse_squares = (
            self._trailing_mask * compute_inverse_sqrt(squared_norms, squared_norms > 0) ** 2
        )
        self._retained_fractions = (
            xp.sum(null_rows * null_rows, axis=0)[:, None] * self._inverse_squares
            + (1 - self._trailing_mask)
            - average_loss
        )
        self._step_count, self._fixed_width = step_count, fixed.shape[1]
        self._roots = xp.sum(permuted[:, :step_count] * fixed[:, :step_count], axis=0) ** 2
        self._products = (permuted.mT @ self.targets)[None, ...]

    def _split_squares(self, products: Array) -> tuple[Array, Array]:
        xp, (batch_size, q, _), k = self._xp, products.shape, self._step_count

        def sum_by_step(columns: Array, matrix: Array) -> Array:
            squares = xp.reshape(columns * columns, (batch_size * q, columns.shape[-1]))
            sums = squares @ xp.astype(matrix, products.dtype, copy=False)
            return xp.reshape(xp.astype(sums, xp.float64, copy=False), (batch_size, q, k))

        included = sum_by_step(products[..., :k], self._included_matrix)
        tail = products[..., k : self._fixed_width]  # these columns are in every step
        included += xp.astype(sum_squares(tail, 2), xp.float64, copy=False)[..., None]
        removed = sum_by_step(products[..., self._fixed_width :], self._removed_matrix)
        return included * self._trailing_mask, removed * self._inverse_squares

    def compute_observed(self, root_steps: range) -> Array:
        included = self._split_squares(self._products)[0]
        return self._compute_statistics(
            self._products, included, self._xp.ones_like(included), root_steps
        )

    def compute_null(self, products: Array, root_steps: range) -> Array:
        xp, (included, removed) = self._xp, self._split_squares(products)
        remaining = self._retained_fractions - removed
        statistics = self._compute_statistics(
            products, included, xp.clip(remaining, min=_JITTER), root_steps
        )
        is_ill_conditioned = xp.reshape(remaining, (products.shape[0], -1)) < _MIN_FLOAT32_PIVOT
        return _mask_ill_conditioned(statistics, products, is_ill_conditioned)

    def _compute_statistics(
        self, products: Array, included: Array, remaining: Array, root_steps: range
    ) -> Array:
        """`remaining` is the fraction of each permuted column's squared norm in each step."""
        xp = self._xp
        statistics = [xp.sum(included / remaining, axis=-2)]
        if root_steps:
            roots = self._compute_roots(products, remaining, root_steps)
            statistics.append(pad_modes(roots, self._step_count))
        return xp.stack(statistics, axis=1)

    def _compute_roots(self, products: Array, remaining: Array, root_steps: range) -> Array:
        row_scales = 1 / self._xp.sqrt(remaining[..., : root_steps.stop])
        cross = products[..., : self._fixed_width]
        return compute_step_roots(cross, root_steps, self.targets.shape[0], row_scales)

    def compute_root_exceedances(self, products: Array, step_count: int, factor: float) -> Array:
        """Return whether `factor` times each step's largest term is at least its observed root.

        The shape is (batch, step_count). An earlier step's largest term bounds the later ones,
        which avoids most decompositions.
        """
        xp, exceedances, last_exact_step, largest = self._xp, [], 0, None
        removed = self._split_squares(products)[1]
        remaining = xp.clip(self._retained_fractions - removed, min=_JITTER)
        for k in range(step_count):
            growth = xp.max(remaining[:, k:, last_exact_step] / remaining[:, k:, k], axis=-1)
            if largest is None or xp.any(factor * largest * growth >= self._roots[k]):
                largest = self._compute_roots(products, remaining, range(k, k + 1))[:, k]
                last_exact_step, growth = k, 1
            exceedances.append(factor * largest * growth >= self._roots[k])
        return xp.stack(exceedances, axis=1)


class RidgeGridStatistic(SumOfSquaresStatistic):
    """The sum and the largest root of step 1, for each of several scalings of the columns.

    `scalings` holds pairs of factors, for the permuted and the fixed columns. The fraction that a
    column loses to the confounds does not depend on its scale, so one product serves all pairs.
    """

    def __init__(
        self,
        permuted: Array,
        null_rows: Array,
        fixed: Array,
        confounds: Array,
        scalings: Sequence[tuple[Array, Array]],
    ) -> None:
        super().__init__(permuted, null_rows, fixed, confounds, 1)
        self._scalings = scalings

    def _compute_statistics(
        self, products: Array, included: Array, remaining: Array, root_steps: range
    ) -> Array:
        if not root_steps:
            return super()._compute_statistics(products, included, remaining, root_steps)
        xp, statistics = self._xp, []
        for permuted_scales, fixed_scales in self._scalings:
            cross = products[..., : self._fixed_width] * xp.astype(fixed_scales, products.dtype)
            divisors = remaining / permuted_scales[:, None] ** 2
            squares = xp.astype(sum_squares(cross, 2), xp.float64)[..., None]
            statistics.append(xp.sum(squares / divisors, axis=-2))
            statistics.append(self._compute_roots(cross, divisors, root_steps))
        return xp.stack(statistics, axis=1)


def compute_leading_correlations(
    products: Array, ridge: Array, permuted: Array, fixed: Array, shrinkage: float, mode_count: int
) -> Array:
    """Return the in-sample correlation of the first mode that each step would fit, (batch, modes).

    `products` are with the fixed scores and then the confounds. `permuted` and `fixed` are the
    covariances of the scores. `ridge` is the term that `shrinkage` adds to the permuted view's
    covariance.
    """
    xp, width = get_namespace(products), fixed.shape[0]
    removed = products[..., width:] @ products[..., width:].mT
    identity = xp.eye(permuted.shape[0], dtype=permuted.dtype, device=permuted.device)
    covariance = permuted - removed
    metric = (1 - shrinkage) * covariance + ridge + _JITTER * identity
    # In reversed order, the trailing blocks of one triangular matrix whiten all steps.
    reversed_root = xp.linalg.cholesky(xp.flip(metric, axis=(-2, -1)))
    whitener = xp.flip(invert_lower_triangular(reversed_root), axis=(-2, -1)) * 1.0
    all_whitened, correlations = whitener @ products[..., :width], []
    for k in range(mode_count):
        cross, whitened = products[:, k:, k:width], all_whitened[:, k:, k:]
        leading_vector = xp.linalg.eigh(whitened @ whitened.mT)[1][..., -1:]
        a, b = whitener[:, k:, k:].mT @ leading_vector, whitened.mT @ leading_vector
        variances = (a.mT @ covariance[:, k:, k:] @ a) * (b.mT @ fixed[k:, k:] @ b)
        correlations.append(
            ((a.mT @ cross @ b) * compute_inverse_sqrt(variances, variances > 0))[:, 0, 0]
        )
    return xp.clip(xp.stack(correlations, axis=1), 0.0, 1.0)
