"""CCA under user-defined bounds and constraints."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count, suggest_name
from covary.core.tags import ModelTags
from covary.core.validation import validate_count
from covary.data.per_view import broadcast_to_views
from covary.data.spatial.feature_structure import align_to_features
from covary.data.views import Views
from covary.estimators.iterative import MAX_START_COUNT, IterativeModel
from covary.fitting.protocol import TrainingBatch
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.solvers.constrained.problem import (
    FINE_TOLERANCE,
    RESAMPLE_TOLERANCE,
    ConstrainedProblem,
)

_MAX_FEATURE_COUNT = 500


class ConstrainedCCA(IterativeModel):
    """The largest correlation of two views' variates that the constraints allow.

    Constraints apply to one vector: the first view's `weights_` and then the second's.

    Parameters
    ----------
    n_components : int
        Later variates are uncorrelated with the earlier ones, and get no p-value.
    bounds : dict of view -> (lower, upper), or as for `scipy.optimize.minimize`
        Limits in the dict are numbers, None, or one for each feature.
    constraints : one or a list
        SciPy's `LinearConstraint`, `NonlinearConstraint` or dicts with "type" and "fun"; or linear
        ones by name, as in {"weights": {"brain": {"lh_*": 1, "rh_*": -1}}, "min": 0, "max": 0}.
    unit_variance : bool
        Also require variates of variance 1. A correlation ignores scale, so without this any
        weights can shrink to meet a bound on their size.
    starts : int
        The number of deterministic starts.
    prepare : Prepare or None

    Examples
    --------
    >>> from sklearn.datasets import load_linnerud
    >>> model = ConstrainedCCA(bounds={"X": (0, None)}).fit(*load_linnerud(return_X_y=True))
    >>> bool(model.weights_["X"][1].min() >= 0), model.correlations_.round(2)
    (True, array([0.68]))
    """

    max_view_count = 2
    method_name = "constrained canonical correlation analysis"
    method_references = ("zhuang2020",)
    citation_prefix = "see"

    def __init__(
        self,
        n_components: int = 1,
        *,
        bounds: Any = None,
        constraints: Any = (),
        unit_variance: bool = False,
        starts: int = 4,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.bounds = bounds
        self.constraints = constraints
        self.unit_variance = unit_variance
        self.starts = starts
        self.prepare = prepare

    def get_tags(self) -> ModelTags:
        has_constraints = self.bounds is not None or bool(self.constraints)
        return replace(
            super().get_tags(),
            supports_batch_fit=True,
            requires_rows=False,
            has_fixed_signs=has_constraints,
        )

    def get_shrinkages(self, views: list[str]) -> dict[str, Any]:
        return dict.fromkeys(views, 0.0)

    def _build_constraints(self, data: Views) -> list[LinearConstraint | NonlinearConstraint]:
        setting = self.constraints
        items = setting if isinstance(setting, list | tuple) else [setting]
        return [_parse_constraint(item, data) for item in items if item is not None]

    def build_layout(self, data: Views, stores_state: bool = False) -> Layout:
        layout = super().build_layout(data, stores_state)
        if data.shape[1] > _MAX_FEATURE_COUNT:
            raise InputError(
                f"ConstrainedCCA takes at most {_MAX_FEATURE_COUNT} features, not "
                f"{data.shape[1]:,}. SparseCCA has non-negative weights for any number."
            )
        _parse_bounds(self.bounds, data)
        self._build_constraints(data)
        return layout

    def _solve_sample(self, train: TrainingBatch) -> dict[str, Floats]:
        if any(view.axes.factors for view in train.prepared.views.values()):
            raise InputError("Constraints are on the features, so `prepare` cannot reduce them.")
        data, names = train.layout.data, train.view_names
        start_count = validate_count("starts", self.starts, maximum=MAX_START_COUNT)
        bounds, constraints = _parse_bounds(self.bounds, data), self._build_constraints(data)
        tolerance = RESAMPLE_TOLERANCE if train.is_resample else FINE_TOLERANCE
        covariances = np.block([[train.compute_covariance(a, b) for b in names] for a in names])
        weights = np.zeros((*covariances.shape[:-1], train.mode_count))
        first_view_width = len(data.columns[names[0]])
        for index in np.ndindex(covariances.shape[:-2]):
            covariance = covariances[index]
            lower, upper = np.where(covariance.diagonal() > 0, bounds, 0)
            problem = ConstrainedProblem(covariance, first_view_width, lower, upper, constraints)
            if self.unit_variance:
                unit_variance = problem.build_unit_variance_constraint()
                problem = replace(problem, constraints=[*constraints, unit_variance])
            weights[index] = problem.solve_modes(train.mode_count, start_count, tolerance).T
        if not train.is_resample:
            _check_modes(problem, weights.T)
        return dict(zip(names, np.split(weights, [first_view_width], axis=-2), strict=True))

    def _solve_resamples(self, train: TrainingBatch) -> dict[str, Floats]:
        return self._solve_sample(train)

    def describe_method(self, data: Views) -> Iterator[str]:
        count = len(self.constraints) if isinstance(self.constraints, list | tuple) else 1
        limits = ["bounds"] * (self.bounds is not None)
        limits += [format_count(count, "constraint")] * bool(count and self.constraints is not None)
        yield (
            f"The correlation was maximised under {' and '.join(limits) or 'no constraint'} on the "
            f"weights, by local optimisation from {format_count(self.starts, 'start')}."
        )
        yield from super().describe_method(data)


def _check_modes(problem: ConstrainedProblem, modes: Floats) -> None:
    """Raise InputError for an infeasible mode, and warn if the constraints only rescale mode 1."""
    if len(empty_modes := np.flatnonzero(~modes.any(axis=1))):
        mode = empty_modes[0]
        raise InputError(
            f"No weights were found for mode {mode + 1} that meet the constraints"
            + (", and are uncorrelated with the earlier modes." if mode else ". Do they conflict?")
        )
    weights = modes[0]
    unconstrained_r = problem.compute_correlation(next(problem.generate_starts(0)))[0]
    is_unconstrained = problem.compute_correlation(weights)[0] > unconstrained_r - 1e-9
    if is_unconstrained and not problem.is_feasible(problem.rescale_weights(weights)):
        emit_warning(
            "The constraints changed only the scale of the CCA weights. See `unit_variance`."
        )


def _parse_bounds(bounds: Any, data: Views) -> Floats:
    """Return the lower and upper bounds of all weights, with shape (2, features)."""

    def broadcast_limits(pair: Any, features: pd.Index) -> Floats:
        limits = (align_to_features(limit, features, "A bound") for limit in pair)
        values = np.array([np.broadcast_to(limit, len(features)) for limit in limits])
        return np.where(np.isnan(values), [[-np.inf], [np.inf]], values)

    try:
        if isinstance(bounds, Mapping | None):
            pairs = broadcast_to_views("bounds", bounds or {}, data.names, (None, None))
            parsed_bounds = np.hstack(
                [broadcast_limits(values, data.columns[view]) for view, values in pairs.items()]
            )
        else:
            pair = (
                (bounds.lb, bounds.ub) if isinstance(bounds, Bounds) else np.array(bounds, float).T
            )
            parsed_bounds = broadcast_limits(pair, pd.RangeIndex(data.shape[1]))
    except InputError:
        raise
    except (TypeError, ValueError):
        parsed_bounds = np.empty(0)
    if len(parsed_bounds) != 2 or (parsed_bounds[0] > parsed_bounds[1]).any():
        raise InputError(
            "bounds must be (lower, upper) by view, as in {'brain': (0, None)}, or such a pair for "
            f"each of the {data.shape[1]} features."
        )
    return parsed_bounds


def _parse_constraint(constraint: Any, data: Views) -> LinearConstraint | NonlinearConstraint:
    keys = set(constraint) if isinstance(constraint, Mapping) else set()
    if "weights" in keys and keys & {"min", "max"} and keys <= {"weights", "min", "max"}:
        row = _build_constraint_row(constraint["weights"], data)
        limits = align_to_features(
            [constraint.get("min"), constraint.get("max")], pd.Index([]), "A constraint's limit"
        )
        constraint = LinearConstraint(row, *np.where(np.isnan(limits), [-np.inf, np.inf], limits))
    elif "fun" in keys and constraint.get("type") in ("eq", "ineq"):
        fun, jac = (
            partial(_call_with_arguments, constraint.get(key), constraint.get("args", ()))
            for key in ("fun", "jac")
        )
        upper = 0 if constraint["type"] == "eq" else np.inf
        constraint = NonlinearConstraint(fun, 0, upper, jac if "jac" in keys else "2-point")
    if not isinstance(constraint, LinearConstraint | NonlinearConstraint):
        raise InputError(
            "A constraint is one of SciPy's, or has `weights` by view and a `min` or a `max`; not "
            f"{constraint!r}."
        )
    if isinstance(constraint, LinearConstraint) and constraint.A.shape[1] != data.shape[1]:
        raise InputError(
            f"A constraint has {constraint.A.shape[1]} columns, but the two views have "
            f"{data.shape[1]}."
        )
    return constraint


def _call_with_arguments(function: Any, arguments: Any, weights: Floats) -> Any:
    return function(weights, *arguments)


def _build_constraint_row(terms: Any, data: Views) -> Floats:
    if not (
        isinstance(terms, Mapping)
        and all(isinstance(factors, Mapping) for factors in terms.values())
    ):
        raise InputError("A constraint's weights are by view and feature: {'brain': {'lh_*': 1}}.")
    rows = []
    for view, factors in broadcast_to_views("A constraint", terms, data.names, {}).items():
        names = [str(name).lower() for name in data.columns[view]]
        rows.append(np.zeros(len(names)))
        for pattern, factor in factors.items():
            query = str(pattern).lower()
            if not any(matches := [n == query or fnmatchcase(n, query) for n in names]):
                hint = suggest_name(pattern, data.columns[view])
                raise InputError(f"No feature of {view!r} matches {pattern!r}. {hint}")
            if not isinstance(factor, int | float):
                raise InputError(f"The factor of {pattern!r} must be a number, not {factor!r}.")
            rows[-1] += factor * np.array(matches)
    return np.concatenate(rows)
