"""Fit Bayesian factors to preprocessed views, and determine the views in which each is active."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri

from covary.backend.arrays import Floats
from covary.estimators.multiview.problem import MultiviewProblem
from covary.samples.protocol import SampleBatch
from covary.solvers.bayesian.variational_bayes import (
    LoadingPosterior,
    Posterior,
    StackedViews,
    fit_best_posterior,
)
from covary.solvers.links import Link
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.fixed_point import FINE_TOLERANCE, normalize_rows

_SIGNIFICANCE_LEVEL, _MIN_VARIANCE_FRACTION = 1e-3, 0.01
"""A factor is active in a view if its loadings are significant, and explain this fraction of its
variance or the variance of one feature."""
_TOLERANCE = 0.02
_MIN_LARGE_RESAMPLE_DOF, _MIN_VARIATE_AGREEMENT = 2_000, 0.999
"""In a resample of this size, starts are equivalent if all their variates have this correlation.
They then differ in weak private factors, on which no output of a resample is computed."""


class FactorModelOptions(NamedTuple):
    """The `structures` of a factor model's problem."""

    is_reduced: list[bool]
    seed: int
    effective_fraction: float
    """The weight of a row. At full weight, a bootstrap's repeated rows produce spurious factors."""


class FeaturePosterior(NamedTuple):
    """One view's posterior. Features times `evidence` are the factors times their precision."""

    means: Floats
    variances: Floats
    noise: Floats
    evidence: Floats
    information: Floats
    """The view's contribution to the factors' posterior precision."""


@dataclass(frozen=True)
class Factors:
    """Shared factors come first. Loadings are for the views' axes, in their units."""

    loadings: list[LoadingPosterior]
    variance_fractions: Floats
    is_active: NDArray[np.bool_]
    """Like the variance fractions, (views, factors)."""
    shared_fractions: Floats
    """The mean, over the pairs of views, of the geometric mean of their variance fractions."""
    bound: float
    converged: bool

    @property
    def shared_count(self) -> int:
        """The number of factors that are active in several views."""
        return int(np.count_nonzero(self.shared_fractions))

    def build_modes(self, mode_count: int) -> MultiviewSolution:
        """Return `mode_count` modes, padded with zeros after the shared factors."""
        shared_count, weights = min(mode_count, self.shared_count), []
        for loadings, is_active in zip(self.loadings, self.is_active, strict=True):
            precision = np.eye(len(is_active)) + loadings.information
            matrix = loadings.precisions * loadings.means @ np.linalg.inv(precision) * is_active
            weights.append(
                np.pad(matrix[:, :shared_count], [(0, 0), (0, mode_count - shared_count)])
            )
        return MultiviewSolution(
            weights,
            np.pad(self.shared_fractions[:shared_count], (0, mode_count - shared_count)),
            self.converged,
        )

    def iterate_feature_posteriors(
        self, problem: MultiviewProblem, features: SampleBatch
    ) -> Iterator[FeaturePosterior]:
        """Yield each view's posterior, mapped to its features through any rotation or reduction."""
        views = zip(
            self.loadings, problem.views.items(), problem.structures.is_reduced, strict=True
        )
        for loadings, (name, view), is_reduced in views:
            variances, noise = loadings.compute_entry_variances(), 1 / loadings.precisions
            if is_reduced:  # the discarded variance is also noise
                squares = view.axes.map_to_features(np.eye(len(loadings.means))) ** 2
                variances, noise = (
                    squares @ np.broadcast_to(v, (len(loadings.means), v.shape[1]))
                    for v in (variances, noise)
                )
                retained = squares @ view.axes.variances
                noise += np.maximum(features.compute_variances(name) - retained, 0)[:, None]
            is_nonconstant = (view.scale_factors > 0)[:, None]
            yield FeaturePosterior(
                view.axes.map_to_features(loadings.means) * is_nonconstant,
                variances * is_nonconstant,
                (noise * is_nonconstant)[:, 0],
                view.axes.map_to_features(loadings.precisions * loadings.means),
                loadings.information,
            )


def fit_factors(
    problem: MultiviewProblem, max_count: int, has_feature_noise: bool, start_count: int
) -> Factors:
    """Fit at most `max_count` factors. `problem.structures` holds the `FactorModelOptions`."""
    reduced_flags, seed, row_weight = problem.structures
    tables, counts, scales, masks = [], [], [], []
    for table, view, is_reduced in zip(
        problem.tables, problem.views.values(), reduced_flags, strict=True
    ):
        mask = (view.axes.variances > 0) | (not view.axes.variances.any())
        counts.append(
            max(int(mask.sum()), 0 if is_reduced else int(np.count_nonzero(view.scale_factors)))
        )
        scales.append(np.sqrt(view.axes.variances.sum() / counts[-1]) or 1.0)
        tables.append(table[:, mask] * (row_weight**0.5 / scales[-1]))
        masks.append(mask)
    residual_dof = row_weight * max(1, *(int(view.residual_dof) for view in problem.views.values()))
    views = StackedViews.from_tables(tables, counts, has_feature_noise, residual_dof)
    factor_count = min(max_count, max(1, int(residual_dof)), len(views.columns))
    build_factors = partial(_build_factors, views, masks, scales, problem.graph.index_pairs)

    def have_same_modes(first: Posterior, second: Posterior) -> bool:
        return _have_same_variates(build_factors(first), build_factors(second), views, masks)

    is_large_resample = (
        problem.tolerance > FINE_TOLERANCE and residual_dof >= _MIN_LARGE_RESAMPLE_DOF
    )
    are_equivalent = have_same_modes if is_large_resample else None
    return build_factors(
        *fit_best_posterior(views, factor_count, start_count, seed, _TOLERANCE, are_equivalent)
    )


def _have_same_variates(
    first: Factors, second: Factors, views: StackedViews, masks: Sequence[NDArray[np.bool_]]
) -> bool:
    """Return whether both have the same shared factors, in the same order and views."""
    if (mode_count := first.shared_count) != second.shared_count:
        return False
    weights = (factors.build_modes(mode_count).weights for factors in (first, second))
    view_columns = np.split(views.columns, views.offsets[1:-1])
    for columns, mask, a, b in zip(view_columns, masks, *weights, strict=True):
        # The rows may be compressed, so the variates must not be centred.
        correlations = np.vecdot(*(normalize_rows(w[mask].T @ columns) for w in (a, b)))
        if np.any((np.abs(correlations) < _MIN_VARIATE_AGREEMENT) & (a.any(0) | b.any(0))):
            return False
    return True


def _build_factors(
    views: StackedViews,
    masks: Sequence[NDArray[np.bool_]],
    scales: Sequence[float],
    links: Sequence[Link],
    posterior: Posterior,
    converged: bool = True,
) -> Factors:
    """Return the factors of `posterior`, ordered, and in the units that `scales` restore."""
    loadings, feature_counts = (
        list(posterior.iterate_loadings(views)),
        views.feature_counts[:, None],
    )
    squared_norms = np.array([np.sum(item.means**2, axis=0) for item in loadings])
    variances = np.array([item.compute_entry_variances().mean(axis=0) for item in loadings])
    fractions = squared_norms / feature_counts
    is_significant = feature_counts + squared_norms / variances > chdtri(
        feature_counts, _SIGNIFICANCE_LEVEL
    )
    is_active = is_significant & (
        fractions >= np.minimum(_MIN_VARIANCE_FRACTION, 1 / feature_counts)
    )
    roots = np.sqrt(fractions * is_active)
    shared_fractions = np.mean([roots[i] * roots[j] for i, j in links], axis=0)
    order = np.lexsort((-fractions.sum(axis=0), -shared_fractions))
    loadings = [
        _restore_view_units(item.transform_factors(np.eye(len(order))[:, order]), mask, scale)
        for item, mask, scale in zip(loadings, masks, scales, strict=True)
    ]
    bound = posterior.bound
    return Factors(
        loadings,
        fractions[:, order],
        is_active[:, order],
        shared_fractions[order],
        bound,
        converged,
    )


def _restore_view_units(
    loadings: LoadingPosterior, mask: NDArray[np.bool_], scale: float
) -> LoadingPosterior:
    """Return `loadings` in the view's units, with rows for the constant features outside `mask`."""

    def pad_rows(values: Floats, fill: float) -> Floats:
        padded = np.full((len(mask), values.shape[1]), fill)
        padded[mask] = values
        return padded

    loadings = replace(
        loadings, means=pad_rows(loadings.means, 0.0) * scale, axes=loadings.axes * scale
    )
    if len(loadings.precisions) > 1:
        loadings = replace(
            loadings,
            axis_variances=pad_rows(loadings.axis_variances, 0.0),
            precisions=pad_rows(loadings.precisions, 1.0),
        )
    return replace(loadings, precisions=loadings.precisions / scale**2)
