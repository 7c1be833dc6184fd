"""Variational Bayes for group factor analysis, with group-wise automatic relevance determination.

A view is Y = ZW' + noise. The rows of Z are N(0, I), and column k of W is N(0, I / alpha_k).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.solvers.multiview.fixed_point import compress_rows

_MIN_EXPLAINED_FRACTION, _MAX_ITERATION_COUNT = 1e-5, 1_000
_FIRST_PRUNING_ITERATION, _PRUNING_INTERVAL = 10, 5
_CONFIRMING_START_COUNT, _BOUND_TOLERANCE = 3, 0.5
"""The search stops once this many starts confirm the best. The tolerance is on the bound."""
_REFERENCE_DOF = 500
"""Above this many degrees of freedom, tolerances on the bound grow in proportion."""


class StackedViews(NamedTuple):
    """Views whose features have a mean variance of 1, with their columns stacked as rows.

    With a shared noise variance, a view may be any rotation of its features, without its
    zero-variance axes.
    """

    columns: Floats
    column_squares: Floats
    """Each column's sum of squares."""
    offsets: NDArray[np.intp]
    """The index of each view's first column, and then the number of columns."""
    feature_counts: Floats
    has_feature_noise: bool
    dof: float
    """The number of independent rows."""

    @classmethod
    def from_tables(
        cls,
        tables: Sequence[Floats],
        feature_counts: Sequence[int],
        has_feature_noise: bool,
        dof: float,
    ) -> Self:
        """Stack `tables`. Tall ones are reduced to fewer rows with the same cross-products."""
        columns = np.ascontiguousarray(_compress_tables(tables).T, float)
        return cls(
            columns,
            np.vecdot(columns, columns),
            np.cumsum([0, *(table.shape[1] for table in tables)]),
            np.array(feature_counts, float),
            bool(has_feature_noise),
            float(dof),
        )


def _compress_tables(tables: Sequence[Floats]) -> Floats:
    """Return `tables` side by side, with fewer rows if they are tall, and the same cross-products.

    The updates read only cross-products, so a Cholesky factor of those is as accurate as QR.
    """
    stacked = np.hstack(tables)
    if len(stacked) > 2 * stacked.shape[1]:
        with suppress(np.linalg.LinAlgError):  # raised for collinear columns
            return np.linalg.cholesky(stacked.T @ stacked, upper=True)
    return compress_rows([stacked])[0]


@dataclass(frozen=True)
class LoadingPosterior:
    """The posterior of one view's W. Row d has the covariance axes diag(axis_variances[d])
    axes'.
    """

    means: Floats
    axes: Floats
    axis_variances: Floats
    precisions: Floats
    """The noise precisions, as a column. Like `axis_variances`, one row if the noise is shared."""
    information: Floats
    """The expectation of W' diag(precisions) W."""

    def compute_entry_variances(self) -> Floats:
        """Return the variance of each entry of W, with the rows of `axis_variances`."""
        return self.axis_variances @ self.axes.T**2

    def transform_factors(self, rotation: Floats) -> Self:
        """Return the posterior of W @ `rotation`."""
        return replace(
            self,
            means=self.means @ rotation,
            axes=rotation.T @ self.axes,
            information=rotation.T @ self.information @ rotation,
        )


class Posterior(NamedTuple):
    """The variational posterior after one iteration, with the inputs of the next."""

    bound: float
    """The evidence lower bound, up to a constant. An inactive factor contributes 0."""
    alphas: Floats
    """The ARD precisions, (views, factors)."""
    precisions: Floats
    """The noise precision of each stacked column."""
    score_gram: Floats
    """The expectation of Z'Z."""
    products: Floats
    """Y'Z."""
    explained_fractions: Floats
    """The fraction of each factor's variance that the data explain."""
    rotation: Floats
    """Each factor as a row of weights on the factors of `unrotated_loadings`."""
    unrotated_loadings: tuple[Floats, ...]
    """The fields of `LoadingPosterior`, for the stacked views."""

    def select_factors(self, mask: NDArray[np.bool_]) -> "Posterior":
        """Return the posterior of the factors that `mask` selects."""
        return self._replace(
            alphas=self.alphas.compress(mask, 1),
            score_gram=self.score_gram[mask].compress(mask, 1),
            products=self.products.compress(mask, 1),
            explained_fractions=self.explained_fractions[mask],
            rotation=self.rotation[mask],
        )

    def iterate_loadings(self, views: StackedViews) -> Iterator[LoadingPosterior]:
        """Yield the posterior of each view's W."""
        means, axes, axis_variances, precisions, informations = self.unrotated_loadings
        for view, (start, stop) in enumerate(pairwise(views.offsets)):
            noise_rows = slice(start, stop if views.has_feature_noise else start + 1)
            yield LoadingPosterior(
                means[start:stop],
                axes[view].T,
                axis_variances[noise_rows],
                precisions[noise_rows, None],
                informations[view],
            ).transform_factors(self.rotation.T)


def fit_best_posterior(
    views: StackedViews,
    factor_count: int,
    start_count: int,
    seed: int,
    tolerance: float,
    are_equivalent: Callable[[Posterior, Posterior], bool] | None = None,
) -> tuple[Posterior, bool]:
    """Return the posterior with the highest bound over all starts, and whether it converged.

    The first start is near the views' joint PCA. A start has converged once its bound increases by
    less than `tolerance` in `_PRUNING_INTERVAL` iterations. A start confirms the best one if it
    has about the same bound, or if they `are_equivalent`.
    """
    rng, results = np.random.default_rng(seed), []
    # The bound grows with the sample size, and so does the increase that changes no loading.
    tolerance, bound_tolerance = (
        value * max(1, views.dof / _REFERENCE_DOF) for value in (tolerance, _BOUND_TOLERANCE)
    )
    stacked = views.columns.T / np.sqrt(views.feature_counts).repeat(np.diff(views.offsets))
    for start in range(start_count):
        scores = stacked @ rng.standard_normal((stacked.shape[1], factor_count))
        for _ in range(3 if start == 0 else 0):
            scores = stacked @ (stacked.T @ np.linalg.qr(scores)[0])
        scores = np.linalg.svd(scores, full_matrices=False)[0] * np.sqrt(views.dof)
        bounds = [-np.inf] * _PRUNING_INTERVAL
        for posterior in iterate_posteriors(views, scores):
            if converged := posterior.bound - bounds[-_PRUNING_INTERVAL] < tolerance:
                break
            bounds.append(posterior.bound)
        results.append((posterior, converged))
        best, has_converged = max(results, key=lambda result: result[0].bound)
        confirming_count = sum(
            other.bound > best.bound - bound_tolerance
            or (are_equivalent is not None and are_equivalent(other, best))
            for other, _ in results
        )
        if confirming_count >= _CONFIRMING_START_COUNT:
            break
    return best, has_converged


def iterate_posteriors(views: StackedViews, scores: Floats) -> Iterator[Posterior]:
    """Yield the posterior after each iteration from the initial `scores`.

    A noise factor decays slowly in a large sample. The weakest factor is therefore removed
    periodically, and the removal is accepted unless it lowers the bound.
    """
    from covary.solvers.bayesian.updates import run_iteration  # Numba is slow to import

    def update_posterior(state: Posterior) -> Posterior:
        inputs = state.alphas, state.precisions, state.score_gram, state.products
        state = Posterior(*run_iteration(*views, *inputs))
        is_active = state.explained_fractions > _MIN_EXPLAINED_FRACTION
        return state if is_active.all() else state.select_factors(is_active)

    factor_count = scores.shape[1]
    state = Posterior(
        bound=-np.inf,
        alphas=np.full((len(views.feature_counts), factor_count), 1.0 * factor_count),
        # With less initial noise, the factors could fit a view with few features exactly.
        precisions=np.full(len(views.columns), 2.0),
        score_gram=scores.T @ scores,
        products=views.columns @ scores,
        explained_fractions=np.ones(factor_count),
        rotation=np.eye(factor_count),
        unrotated_loadings=(),
    )
    for iteration in range(_MAX_ITERATION_COUNT):
        state = update_posterior(state)
        while (
            iteration >= _FIRST_PRUNING_ITERATION
            and iteration % _PRUNING_INTERVAL == 0
            and len(state.explained_fractions)
        ):
            pruned = state.select_factors(
                np.arange(len(state.explained_fractions)) != state.explained_fractions.argmin()
            )
            state, pruned = update_posterior(state), update_posterior(pruned)
            if pruned.bound < state.bound:
                break
            state = pruned
        yield state
