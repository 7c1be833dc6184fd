"""Select the curves, interactions and integer codes through which the confounds act.

Each view is tested against the candidate terms separately, so the selection does not depend on the
association between the views.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.confound_terms import Term, list_recoded_names
from covary.data.views import Views
from covary.linalg.masked import compute_unit_residuals
from covary.preprocessing.confounds.absorption import (
    count_absorbed_dof,
    get_level_codes,
    group_absorbed_levels,
)
from covary.preprocessing.confounds.candidate_pool import CandidatePool
from covary.preprocessing.confounds.candidates import HIGHER_ORDER_COUNT, Confound, list_candidates
from covary.preprocessing.confounds.coding import ConfoundCoding
from covary.preprocessing.principal_scores import compute_principal_scores, subsample_columns
from covary.preprocessing.steps.quantiles import compute_quantiles
from covary.samples.basis import build_orthonormal_basis
from covary.samples.levels import center_within, compute_level_means

SCREENED_ROW_COUNT = 10_000
"""Larger samples are screened on this many rows, or on a quarter of the rows if that is more."""

_ALPHA, _MIN_ROW_COUNT = 0.05, 20
_MAX_COLUMN_COUNT, _MAX_COMPONENT_COUNT = 512, 200
_MAX_ADDED_FRACTION = 0.25
"""The limit on the added columns, as a fraction of the rows."""


def draw_row_keys(start: int, count: int) -> NDArray[np.uint64]:
    """Return a fixed pseudo-random key for each row index. The smallest keys are screened."""
    return np.random.PCG64(0).advance(start).random_raw(count)


def select_screened_rows(data: Views) -> Views:
    """Return the subjects on which the terms are selected. They have no missing confound."""
    rows = np.flatnonzero(data.get_complete_confound_mask())
    if len(rows) > (count := max(SCREENED_ROW_COUNT, len(rows) // 4)):
        keys = row_keys = draw_row_keys(0, len(data))
        for codes in (get_level_codes(data, view) for view in data.names):
            if codes is not None:  # only whole levels have variance within them
                keys = row_keys[codes]
        rows = np.sort(rows[np.argpartition(keys[rows], count)[:count]])
    return data if len(rows) == len(data) else data[rows]


def select_terms(
    data: Views, distributions: Mapping[str, str | None], names: Collection[Any]
) -> dict[str, tuple[Term, ...]]:
    """Return, by view, the terms of `data` followed by those that either view needs too.

    `distributions` are those of `Prepare`, by view. Only the confounds in `names` give candidates.
    Views that share their confounds get the same terms.
    """
    views_by_key: dict[object, list[str]] = {}
    for view in (view for view in data.names if view in data.confounds):
        views_by_key.setdefault(data.get_confound_key(view), []).append(view)
    terms_by_view: dict[str, tuple[Term, ...]] = {}
    for views in views_by_key.values():
        terms = data.get_terms(views[0])
        if len(data) >= _MIN_ROW_COUNT:
            tables = [_transform_features(data.arrays[v], distributions.get(v)) for v in views]
            terms = _TermSelector(data, views[0], tables, names).extend_terms(terms)
        terms_by_view |= dict.fromkeys(views, terms)
    return terms_by_view


def _transform_features(values: Floats, distribution: str | None) -> Floats:
    values = subsample_columns(values, _MAX_COLUMN_COUNT)
    if distribution in ("rank", "inverse_normal"):
        return compute_quantiles(values, distribution, stores_state=False).values
    return values


class _TermSelector:
    """Forward selection for the views (`tables`) that share the confounds of `view`."""

    def __init__(
        self, data: Views, view: str, tables: Sequence[Floats], names: Collection[Any]
    ) -> None:
        self._frame, self._formula = data.confounds[view], data.formulas.get(view)
        self._tables, self._groups = tables, data.group_codes()
        self._levels = get_level_codes(data, view)
        self._absorbed_dof = count_absorbed_dof(data, view)
        if self._levels is not None:
            self._tables = [center_within(table, self._levels) for table in tables]
            self._groups = group_absorbed_levels(data).group_codes()
        self._names = [name for name in self._frame.columns if name in names]

    def extend_terms(self, terms: tuple[Term, ...]) -> tuple[Term, ...]:
        """Add the most significant candidate, and repeat while one is significant."""
        row_count = len(self._frame)
        if not (candidates := list_candidates(self._order_confounds(terms))):
            return terms
        coded = ConfoundCoding.from_confounds(self._frame, self._formula, terms).encode_confounds(
            self._frame
        )
        basis = build_orthonormal_basis([self._center_columns(coded)], row_count)
        residual_dof, added_terms = row_count - basis.shape[1] - self._absorbed_dof, list[Term]()
        scores = []
        for table in self._tables:
            components, singular_values = compute_principal_scores(
                compute_unit_residuals(table, basis), min(_MAX_COMPONENT_COUNT, residual_dof // 2)
            )
            scores.append(components * singular_values)
        pool = CandidatePool(candidates, self._frame, basis, self._center_columns, scores)
        threshold = _ALPHA / len(candidates) / len(scores)
        column_budget = min(int(_MAX_ADDED_FRACTION * row_count), residual_dof // 3)
        while True:
            best = pool.find_best(self._groups, residual_dof, threshold, column_budget)
            if best is None:
                return (*terms, *added_terms)
            term, columns = best
            if term.is_recoding:  # its levels give other candidates than its numbers did
                return self.extend_terms((*terms, Term((replace(term.factors[0], parameters=()),))))
            added_terms.append(term)
            pool.remove_columns(columns)
            residual_dof -= columns.shape[1]
            column_budget -= columns.shape[1]

    def _center_columns(self, columns: Floats) -> Floats:
        return columns if self._levels is None else center_within(columns, self._levels)

    def _order_confounds(self, terms: tuple[Term, ...]) -> list[Confound]:
        """Return the confounds that vary, by decreasing linear effect on any view."""
        recoded_names = list_recoded_names(terms)
        confounds = [
            Confound.from_column(name, self._frame[name], name in recoded_names)
            for name in self._names
        ]
        confounds = [confound for confound in confounds if len(confound.levels) > 1]
        if len(confounds) <= HIGHER_ORDER_COUNT:  # then all get the same candidates
            return confounds
        intercept = build_orthonormal_basis([], len(self._frame))
        numeric_values = [confound.values for confound in confounds if confound.values is not None]
        unit_values = compute_unit_residuals(
            np.reshape(numeric_values, (-1, len(self._frame))).T, intercept
        )
        is_numeric = np.array([confound.values is not None for confound in confounds])
        effects = np.empty((len(self._tables), len(confounds)))
        for view_effects, table in zip(effects, self._tables, strict=True):
            view = compute_unit_residuals(subsample_columns(table, 64), intercept)
            view_effects[is_numeric] = np.mean((unit_values.T @ view) ** 2, axis=1)
            for index in np.flatnonzero(~is_numeric):
                codes = confounds[index].codes
                squares = compute_level_means(view, codes) ** 2
                view_effects[index] = np.mean(np.bincount(codes) @ squares)
        return [confounds[index] for index in np.argsort(-effects.max(axis=0), kind="stable")]
