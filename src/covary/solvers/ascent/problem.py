"""The objective: the covariances of linked views, with unit norm in each view's metric."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.backend.decompositions import decompose_symmetric
from covary.backend.devices import copy_to_device_of
from covary.solvers.ascent.penalties import (
    NonNegativity,
    Penalty,
    compute_norms,
    multiply_sparse,
)
from covary.solvers.links import Link, get_linked_views

_MAX_DENSE_FEATURE_COUNT, _POWER_ITERATION_COUNT = 400, 25
"""Up to this many features, the metric is computed as a dense matrix."""
_RANK_TOLERANCE = 1e-12


def _select_problems(values: Any, indices: Array) -> Any:
    """Return the problems `indices` of an array or of nested tuples. Shared arrays are retained."""
    if isinstance(values, tuple):
        return tuple(_select_problems(item, indices) for item in values)
    if values is None or values.shape[0] == 1:
        return values
    if isinstance(values, np.ndarray):  # `take` would first copy a strided array
        return values[indices]
    return get_namespace(values).take(values, indices, axis=0)


def _multiply_by_factor(weights: Array, factor: Array) -> Array:
    """Return `weights @ factor`. PyTorch would copy a shared `factor` for each problem."""
    return weights @ (factor[0, 0, ...] if factor.shape[:2] == (1, 1) else factor)


def draw_probes(shape: tuple[int, ...], reference: Array) -> Array:
    """Return normal values from a fixed seed, with the dtype and the device of `reference`."""
    probes = copy_to_device_of(np.random.default_rng(0).standard_normal(shape), reference)
    return get_namespace(reference).astype(probes, reference.dtype)


def _append_rows(tables: tuple[Array, ...], *rows: Array) -> tuple[Array, ...]:
    if not tables:
        return rows
    xp = get_namespace(rows[0])
    return tuple(xp.concat(pair, axis=-2) for pair in zip(tables, rows, strict=True))


def compute_divisor(rows: Array, subject_counts: Array | None) -> Any:
    """Return the divisor of the covariances of `rows`: by default, one subject for each row."""
    if subject_counts is None:
        return max(1, rows.shape[-2] - 1)
    return get_namespace(rows).clip(subject_counts - 1, min=1.0)


class Curvature(NamedTuple):
    """The quantities of a metric that block steps use."""

    matrix: Array | None
    inverse: Array | None
    """None unless the view is unpenalised and `matrix` is computed."""
    step_size: Array
    """The reciprocal of the metric's largest eigenvalue, (problems, visits, 1)."""


@dataclass(frozen=True)
class PenalizedView:
    """One view. Its weights have unit norm in the metric ridge I + laplacian + Σ fraction F'F.

    It has `rows` or a `covariance`. Without either, its covariance is the identity.
    """

    rows: Array | None
    """The centred data, (problems, visits, subjects, features)."""
    feature_count: int
    penalties: tuple[Penalty, ...] = ()
    ridge: Array = None
    factors: tuple[tuple[Array, Array], ...] = ()
    laplacian: csr_array | None = None
    deflation_factors: tuple[Array, ...] = ()
    """The weights of the variates that were regressed out, and the regression coefficients."""
    covariance: Array | None = None
    """(problems, visits, features, features)."""
    covariance_fraction: Array | None = None
    """The weight of `covariance` in the metric, if it is not zero."""

    @property
    def has_identity_metric(self) -> bool:
        """Whether the metric is the identity."""
        return not self.factors and self.laplacian is None and self.covariance_fraction is None

    @property
    def is_nonnegative(self) -> bool:
        """Whether the weights are constrained to be non-negative."""
        return any(isinstance(penalty, NonNegativity) for penalty in self.penalties)

    def undeflate_weights(self, weights: Array) -> Array:
        """Convert `weights` on the deflated features to weights on the original features."""
        return (
            weights - weights @ self.deflation_factors[1].mT @ self.deflation_factors[0]
            if self.deflation_factors
            else weights
        )

    def deflate_covariances(self, covariances: Array) -> Array:
        """Convert `covariances` with the original features to those with the deflated features."""
        if not self.deflation_factors:
            return covariances
        explained = covariances @ self.deflation_factors[0].mT @ self.deflation_factors[1]
        return covariances - explained

    def multiply_gram(self, weights: Array) -> Array:
        """Return `weights` times a positive multiple of the covariance of the original features."""
        if self.covariance is not None:
            return weights @ self.covariance
        return weights if self.rows is None else weights @ self.rows.mT @ self.rows

    def apply_metric(self, weights: Array) -> Array:
        """Return `weights` times the metric, without computing the metric matrix."""
        product, undeflated = self.ridge * weights, self.undeflate_weights(weights)
        for fraction, factor in self.factors:
            scores = _multiply_by_factor(undeflated, factor.mT) * fraction
            product = product + self.deflate_covariances(_multiply_by_factor(scores, factor))
        if self.covariance_fraction is not None:
            product = product + self.deflate_covariances(
                self.multiply_gram(undeflated) * self.covariance_fraction
            )
        return (
            product
            if self.laplacian is None
            else product + multiply_sparse(weights, self.laplacian)
        )

    @cached_property
    def curvature(self) -> Curvature:
        """The curvature of a metric other than the identity."""
        xp, size = get_namespace(self.ridge), self.feature_count
        matrix = inverse = None
        if size <= _MAX_DENSE_FEATURE_COUNT:
            identity = xp.eye(size, dtype=self.ridge.dtype, device=self.ridge.device)
            matrix = self.apply_metric(identity[None, None, ...])
            if self.penalties and isinstance(matrix, np.ndarray):
                values = np.linalg.eigvalsh(matrix)
            else:
                values, vectors = decompose_symmetric(matrix)
            max_eigenvalue = values[..., -1:]
            if not self.penalties:
                roots = compute_inverse_sqrt(values, values > _RANK_TOLERANCE * max_eigenvalue)
                inverse = vectors * roots[..., None, :] ** 2 @ vectors.mT
        else:
            probe = draw_probes((1, 1, 1, size), self.ridge)
            for _ in range(_POWER_ITERATION_COUNT):
                probe = self.apply_metric(probe)
                probe /= (max_eigenvalue := compute_norms(probe))[..., None]
            max_eigenvalue *= 1.15  # power iteration underestimates the eigenvalue
        return Curvature(matrix, inverse, 1 / xp.clip(max_eigenvalue, min=1e-30))

    def select_problems(self, indices: Array, retains_data: bool) -> Self:
        """Return the view for a subset of problems. Without `retains_data`, only for the loop."""
        names = ["deflation_factors"]
        has_curvature = not (retains_data or self.has_identity_metric)
        if retains_data or (has_curvature and self.curvature.matrix is None):
            names += ["ridge", "factors", "covariance", "covariance_fraction"]
        names += ["rows"] * retains_data
        subset = replace(self, **{n: _select_problems(getattr(self, n), indices) for n in names})
        if has_curvature:
            vars(subset)["curvature"] = Curvature(*_select_problems(self.curvature, indices))
        return subset


@dataclass(frozen=True)
class AscentProblem:
    """The views and their cross-covariances."""

    views: Sequence[PenalizedView]
    covariance_factors: Mapping[Link, tuple[Array, ...]]
    """For each link (i, j), factors whose product is the covariance of i's features with j's."""
    removed_factors: Mapping[Link, tuple[Array, ...]] = field(default_factory=dict)
    """For each link, two factors of the matrix that deflation has subtracted."""

    @classmethod
    def from_views(
        cls, views: Sequence[PenalizedView], links: Iterable[Link], subject_counts: Array = None
    ) -> Self:
        """Build the problem from rows. A covariance that would be larger stays factorised.

        `subject_counts` (problems, 1, 1, 1) is required if the rows are weighted or padded.
        """
        factors: dict[Link, tuple[Array, ...]] = {}
        for link in links:
            i, j = sorted(link, key=lambda view_index: views[view_index].feature_count)
            narrow, wide = views[i].rows, views[j].rows
            assert narrow is not None and wide is not None
            xp = get_namespace(narrow)
            count = narrow.shape[-2] if subject_counts is None else int(xp.max(subject_counts))
            scaled = narrow.mT / compute_divisor(narrow, subject_counts)
            if narrow.shape[-1] > count:
                factors[i, j] = scaled, wide
            elif wide.shape[:2] == (1, 1):  # one product serves all problems
                flat = xp.reshape(scaled, (-1, scaled.shape[-1])) @ wide[0, 0, ...]
                factors[i, j] = (xp.reshape(flat, (*scaled.shape[:-1], -1)),)
            else:
                factors[i, j] = (scaled @ wide,)
        return cls(views, factors)

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of problems and of visits."""
        return np.broadcast_shapes(
            *(f.shape[:2] for factors in self.covariance_factors.values() for f in factors)
        )

    @property
    def reference(self) -> Array:
        """An array with the dtype and the device of all arithmetic."""
        return next(iter(self.covariance_factors.values()))[0]

    def get_linked_views(self, view: int) -> list[int]:
        """Return the indices of the views that are linked to `view`."""
        return get_linked_views(self.covariance_factors, view)

    def multiply_covariance(self, weights: Array, source: int, target: int) -> Array:
        """Return the covariances of the features of `target` with the variates of `source`."""
        is_forward = (source, target) in self.covariance_factors
        link = (source, target) if is_forward else (target, source)
        factors = (
            self.covariance_factors[link]
            if is_forward
            else [factor.mT for factor in self.covariance_factors[link][::-1]]
        )
        covariances = reduce(
            _multiply_by_factor, factors, self.views[source].undeflate_weights(weights)
        )
        if pair := self.removed_factors.get(link):
            first, second = pair if is_forward else pair[::-1]
            covariances -= weights @ first.mT @ second
        return self.views[target].deflate_covariances(covariances)

    def compute_gram(self, source: int, target: int) -> Array:
        """Return MM', where M is the dense covariance of `source` with `target`."""
        is_forward = (source, target) in self.covariance_factors
        (covariance,) = self.covariance_factors[
            link := (source, target) if is_forward else (target, source)
        ]
        if link in self.removed_factors:
            covariance = (
                covariance - self.removed_factors[link][0].mT @ self.removed_factors[link][1]
            )
        covariance = self.views[target].deflate_covariances(
            covariance if is_forward else covariance.mT
        )
        deflate = self.views[source].deflate_covariances
        return deflate(deflate(covariance @ covariance.mT).mT)

    def compute_gradient(self, weights: Sequence[Array], view: int) -> Array:
        """Return the gradient of the objective with respect to the weights of `view`."""
        return reduce(
            add,
            (self.multiply_covariance(weights[n], n, view) for n in self.get_linked_views(view)),
        )

    def compute_variate_covariance(self, weights: Sequence[Array], link: Link) -> Array:
        """Return the covariance of the variates of two linked views, (problems, visits, starts)."""
        return get_namespace(weights[0]).vecdot(
            self.multiply_covariance(weights[link[1]], link[1], link[0]), weights[link[0]]
        )

    def compute_objective(self, weights: Sequence[Array]) -> Array:
        """Return the mean covariance over links and visits, (problems, starts)."""
        covariances = [self.compute_variate_covariance(weights, n) for n in self.covariance_factors]
        return get_namespace(weights[0]).mean(reduce(add, covariances), axis=1) / len(covariances)

    def select_problems(self, indices: Array, retains_data: bool = False) -> Self:
        """Return the problems `indices`. Deflating the result requires `retains_data`."""
        return type(self)(
            [view.select_problems(indices, retains_data) for view in self.views],
            *(
                {link: _select_problems(factors, indices) for link, factors in by_link.items()}
                for by_link in (self.covariance_factors, self.removed_factors)
            ),
        )

    def replace_penalties(self, penalties: Iterable[tuple[Penalty, ...]]) -> Self:
        """Return a copy with new `penalties` for each view."""
        views = [
            replace(view, penalties=terms)
            for view, terms in zip(self.views, penalties, strict=True)
        ]
        return replace(self, views=views)

    def deflate_mode(self, weights: Sequence[Array], regressed_views: Collection[int]) -> Self:
        """Return the problem without the mode that has these `weights`.

        The variates are regressed out of `regressed_views`. If there are none, the mode's rank-one
        term is subtracted from each covariance.
        """
        if not regressed_views:
            removed, pairs = {}, zip(self.views, weights, strict=True)
            duals = [
                view_weights if view.has_identity_metric else view.apply_metric(view_weights)
                for view, view_weights in pairs
            ]
            for i, j in self.covariance_factors:
                rank_one_factors = (
                    duals[i] * self.compute_variate_covariance(weights, (i, j))[..., None],
                    duals[j],
                )
                removed[i, j] = _append_rows(
                    self.removed_factors.get((i, j), ()), *rank_one_factors
                )
            return replace(self, removed_factors=removed)
        views = list(self.views)
        for view_index in regressed_views:
            view = views[view_index]
            view_weights = view.undeflate_weights(weights[view_index])
            coefficients = view.multiply_gram(view_weights)
            variances = get_namespace(coefficients).vecdot(coefficients, view_weights)[..., None]
            coefficients = coefficients * compute_inverse_sqrt(variances, variances > 1e-20) ** 2
            views[view_index] = replace(
                view,
                deflation_factors=_append_rows(view.deflation_factors, view_weights, coefficients),
            )
        return replace(self, views=views)
