"""Test all candidate confound terms against the views at once, during forward selection."""

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import fdtrc

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.data.confound_terms import Factor, Term, multiply_bases
from covary.linalg.regression import residualize_and_normalize, residualize_columns
from covary.preprocessing.principal_scores import decompose_gram
from covary.solvers.null_statistics.flip_variance import compute_flip_variance

_LEADING_COMPONENT_COUNT = 20
_MIN_RESIDUAL_FRACTION = 1e-4
"""Downdating is too imprecise for a column that retains less of its sum of squares."""


class CandidatePool:
    """The second moments of the candidate terms' residuals on `basis`, with the views' `scores`.

    The scores are orthogonal to `basis`. Each regression downdates the moments, so the candidates'
    residuals are computed only for a term that passes the first test.
    """

    def __init__(
        self,
        candidates: Sequence[Term],
        frame: pd.DataFrame,
        basis: Floats,
        center_columns: Callable[[Floats], Floats],
        scores: Sequence[Floats],
    ) -> None:
        self._terms, self._stacks = _stack_candidates(candidates, frame, center_columns)
        """There is one stack for each width of term, shaped (candidates, width, subjects)."""
        self._scores, self._basis = list(scores), basis
        targets = np.hstack([basis, *scores])
        ends = np.cumsum([basis.shape[1], *(table.shape[1] for table in scores)])
        self._view_slices = list(map(slice, ends[:-1] - ends[0], ends[1:] - ends[0]))
        self._grams, self._cross_products, self._scale_factors = [], [], []
        for stack, products in zip(self._stacks, self._multiply_stacks(targets), strict=True):
            grams, projections = stack @ stack.mT, products[..., : ends[0]]
            min_squares = _MIN_RESIDUAL_FRACTION * np.linalg.diagonal(grams)
            grams -= projections @ projections.mT
            for index in np.flatnonzero(np.any(np.linalg.diagonal(grams) < min_squares, axis=1)):
                stack[index] = rows = residualize_and_normalize(stack[index].T, basis)[0].T
                grams[index], products[index] = rows @ rows.T, rows @ targets
            squares = np.linalg.diagonal(grams)
            self._scale_factors.append(compute_inverse_sqrt(squares, squares > 0))
            self._grams.append(grams)
            self._cross_products.append(products[..., ends[0] :])

    def _multiply_stacks(self, table: Floats) -> list[Floats]:
        """Return by stack the (candidates, width, columns of `table`) products."""
        return [
            (stack.reshape(-1, len(table)) @ table).reshape(*stack.shape[:2], -1)
            for stack in self._stacks
        ]

    def remove_columns(self, columns: Floats) -> None:
        """Regress the `columns` that `find_best` returned out of the candidates and the scores."""
        coefficients = np.hstack([columns.T @ table for table in self._scores])
        for index, projections in enumerate(self._multiply_stacks(columns)):
            self._grams[index] -= projections @ projections.mT
            self._cross_products[index] -= projections @ coefficients
        self._scores = [residualize_columns(table, columns) for table in self._scores]
        self._basis = np.hstack([self._basis, columns])

    def find_best(
        self, groups: NDArray[np.intp], residual_dof: int, threshold: float, max_rank: int
    ) -> tuple[Term, Floats] | None:
        """Return the most significant term with p < `threshold`, and its orthonormal columns."""
        whiteners = list(map(_compute_whiteners, self._grams, self._scale_factors))
        ranks = np.concatenate([matrices.any(axis=-1).sum(axis=-1) for matrices in whiteners])
        rotations, tests = {}, []
        for view, table in enumerate(self._scores):
            vectors, singular_values = decompose_gram(table.T @ table, table.shape[1])
            if not (component_count := len(singular_values)):
                continue
            rotations[view] = vectors / singular_values
            squares = [
                np.square(matrices @ products[..., self._view_slices[view]] @ rotations[view])
                for matrices, products in zip(whiteners, self._cross_products, strict=True)
            ]
            traces = np.vstack([part.sum(axis=1) for part in squares]).cumsum(axis=1)
            leading_count = min(_LEADING_COMPONENT_COUNT, max(1, residual_dof // 5))
            counts = {1, min(leading_count, component_count), component_count}
            level = threshold / len(counts)
            for count in counts:
                f, p = _test_pillai_trace(traces[:, count - 1], count, ranks, residual_dof)
                for index in np.flatnonzero((p < level) & (ranks <= max_rank)):
                    tests.append((p[index] / level, -f[index], index, level, view, count))
        if not tests:
            return None
        views = {view: self._scores[view] @ rotation for view, rotation in rotations.items()}
        pairs = zip(whiteners, self._stacks, strict=True)
        members = [member for pair in pairs for member in zip(*pair, strict=True)]
        for *_, index, level, view, count in sorted(tests, key=lambda test: test[:3]):
            whitener, rows = members[index]
            columns = self._orthonormalize_term(whitener, rows)
            p_value = _compute_robust_p(columns, views[view][:, :count], groups, residual_dof)
            if p_value < level and not any(_spans_feature(columns, v) for v in views.values()):
                return self._terms[index], columns
        return None

    def _orthonormalize_term(self, whitener: Floats, rows: Floats) -> Floats:
        columns = residualize_columns(rows.T @ whitener[whitener.any(axis=1)].T, self._basis)
        # Whitening again removes the rounding error of a downdated Gram matrix.
        vectors, singular_values = decompose_gram(columns.T @ columns, columns.shape[1])
        return columns @ (vectors / singular_values)


def _stack_candidates(
    candidates: Sequence[Term], frame: pd.DataFrame, center_columns: Callable[[Floats], Floats]
) -> tuple[list[Term], list[Floats]]:
    """Return the candidates in the order of their stacks, and the stacks of their columns."""

    @cache
    def compute_factor(factor: Factor) -> Floats:
        return factor.compute_columns(frame)

    terms_by_width: dict[int, list[Term]] = {}
    for term in candidates:
        width = prod(compute_factor(factor).shape[1] for factor in term.factors)
        terms_by_width.setdefault(width, []).append(term)
    stacks = []
    for width, terms in terms_by_width.items():
        stack = np.empty((len(terms), width, len(frame)))
        for rows, term in zip(stack, terms, strict=True):
            rows[...] = multiply_bases(list(map(compute_factor, term.factors))).T
        columns = stack.reshape(-1, len(frame)).T
        columns[...] = center_columns(columns)
        stacks.append(stack)
    return [term for terms in terms_by_width.values() for term in terms], stacks


def _compute_whiteners(grams: Floats, scale_factors: Floats) -> Floats:
    """Return matrices that orthonormalize each candidate, with zero rows past its rank.

    The rank is that of the columns times `scale_factors`, which gave the first residuals norm 1.
    """
    row_factors = scale_factors[:, None, :]
    eigenvalues, vectors = np.linalg.eigh(grams * row_factors * row_factors.mT)
    inverse_roots = compute_inverse_sqrt(eigenvalues, eigenvalues > 1e-9)
    return inverse_roots[..., None] * vectors.mT * row_factors


def _test_pillai_trace(
    trace: Any, component_count: int, rank: Any, residual_dof: int
) -> tuple[Floats, Floats]:
    """Return the F approximation and its p for `rank` predictors of `component_count` columns."""
    rank = np.maximum(rank, 1)
    root_count = np.minimum(component_count, rank)
    df1 = component_count * rank
    df2 = root_count * np.maximum(residual_dof - rank - component_count + root_count, 1)
    f = trace / np.maximum(root_count - trace, 1e-12) * df2 / df1
    return f, fdtrc(df1, df2, f)


def _compute_robust_p(
    columns: Floats, components: Floats, groups: NDArray[np.intp], residual_dof: int
) -> float:
    """Return p after deflating the trace for outliers, unequal variances and dependent rows."""
    expected_trace = columns.shape[1] * components.shape[1] / residual_dof
    inflation = max(1.0, compute_flip_variance(columns, components, groups) / expected_trace)
    trace = np.sum((columns.T @ components) ** 2) / inflation
    return float(_test_pillai_trace(trace, components.shape[1], columns.shape[1], residual_dof)[1])


def _spans_feature(columns: Floats, components: Floats) -> bool:
    """Return whether the term is itself a feature, as an interaction of a design's factors is."""
    return bool(components.size and np.linalg.norm(columns.T @ components, 2) > 1 - 1e-8)
