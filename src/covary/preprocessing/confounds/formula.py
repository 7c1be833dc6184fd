"""Squares, splines and interactions of confounds, through formulaic."""

import ast
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT, smooth_order_statistics

_PRIVATE_KNOT_KEY = "has_private_knot"
"""A key that covary adds to the state of a spline. Model files store this string."""
_ALLOWED_FUNCTIONS = ("I", "C", "bs", "cr", "poly", "log", "exp", "sqrt", "center", "scale")
_ALLOWED_NODES = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Call, ast.keyword, ast.List),
    *(ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.USub),
)


def is_in_formula(name: object, formula: str | None) -> bool:
    """Return whether `formula` refers to the confound `name`."""
    return bool(re.search(rf"(?<!\w){re.escape(str(name))}(?!\w)", formula or ""))


@dataclass(frozen=True)
class FormulaExpansion:
    """A formula's design columns, with the knots and centres of the training data."""

    formula: str
    level_fractions: dict[Any, pd.Series]
    """By categorical confound: the fraction of the training subjects in each level."""
    states: dict[str, Any]
    """By term: the knots or the centre."""
    categories: dict[str, list[Any]]
    """By term: its levels."""
    column_names: list[str]
    recoded_names: tuple[Any, ...] = ()
    """The numeric confounds that the formula uses only as categories, as in C(site)."""

    @classmethod
    def from_formula(cls, formula: str, confounds: pd.DataFrame, smooths_knots: bool) -> Self:
        """Evaluate the formula on the training subjects.

        With `smooths_knots`, splines take their knots from smoothed order statistics.
        """
        remainder = re.sub(r"\bC\(\w+\)", "", formula)
        recoded_names = tuple(
            name
            for name in re.findall(r"\bC\((\w+)\)", formula)
            if name in confounds.select_dtypes("number")
            and not re.search(rf"\b{name}\b", remainder)
        )
        level_fractions = {
            name: column.astype("category")
            .cat.remove_unused_categories()
            .value_counts(normalize=True, sort=False)
            for name, column in confounds.items()
            if column.dtype == "category" or name in recoded_names
        }
        level_fractions = {
            name: fractions.set_axis(pd.Index(list(fractions.index)))
            for name, fractions in level_fractions.items()
        }
        levels = {name: fractions.index for name, fractions in level_fractions.items()}
        spec = _evaluate_formula(formula, confounds, levels, smooths_knots=smooths_knots).model_spec
        levels_by_term = {
            term: state.get("categories") for term, (_, state) in spec.encoder_state.items()
        }
        categories = {
            term: list(levels) for term, levels in levels_by_term.items() if levels is not None
        }
        states, names = dict(spec.transform_state), list(spec.column_names)
        return cls(formula, level_fractions, states, categories, names, recoded_names)

    def list_disclosures(self) -> list[str]:
        """Describe the splines that have a knot at an exact quantile, which can be one subject's
        value.
        """
        return [
            f"the knots of {term}"
            for term, state in self.states.items()
            if "knots" in state and state.get(_PRIVATE_KNOT_KEY, True)
        ]

    @property
    def _levels(self) -> dict[Any, pd.Index]:
        return {name: fractions.index for name, fractions in self.level_fractions.items()}

    def compute_columns(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return (subjects, columns). An unseen level gets the average over the training levels."""
        values = np.array(
            _evaluate_formula(self.formula, confounds, self._levels, self), dtype=float
        )
        for name, fractions in self.level_fractions.items():
            if not is_in_formula(name, self.formula):
                continue
            if (is_unseen := ~confounds[name].isin(self._levels[name]).to_numpy()).any():
                unseen_rows = confounds[is_unseen].astype({name: object})
                values[is_unseen] = 0
                for level, fraction in fractions.items():
                    unseen_rows[name] = level
                    values[is_unseen] += fraction * self.compute_columns(unseen_rows)
        if not np.isfinite(values).all():
            raise InputError(f"The formula {self.formula!r} is undefined for some subjects.")
        return values

    def compute_unseen_confounds(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return the columns that the formula has only for levels that were not seen in
        training.
        """
        levels = {
            name: training_levels.append(pd.Index(list(confounds[name].unique()))).unique()
            for name, training_levels in self._levels.items()
        }
        if all(
            len(levels[name]) == len(training_levels)
            for name, training_levels in self._levels.items()
        ):
            return np.empty((len(confounds), 0))
        matrix = _evaluate_formula(self.formula, confounds, levels, replace(self, categories={}))
        is_unseen = ~np.isin(matrix.model_spec.column_names, self.column_names)
        return np.asarray(matrix, dtype=float)[:, is_unseen]


def _evaluate_formula(
    formula: str,
    confounds: pd.DataFrame,
    levels: Mapping[Any, pd.Index],
    expansion: FormulaExpansion | None = None,
    smooths_knots: bool = False,
) -> Any:
    from formulaic import Formula, ModelSpec  # slow to import, and rarely needed
    from formulaic.errors import FormulaicError
    from formulaic.parser.types import Factor

    table = confounds.copy()
    for name, level_index in levels.items():
        table[name] = pd.Categorical.from_codes(level_index.get_indexer(table[name]), level_index)
    table.columns = table.columns.map(str)
    # With a column for every level, a level that a resample lacks shows as a constant column.
    options = {"output": "numpy", "na_action": "ignore", "ensure_full_rank": False}
    try:
        _check_power_syntax(formula)
        source = _validate_formula(Formula(formula), list(table.columns))
        if expansion is not None:
            kind, levels_by_term = Factor.Kind.CATEGORICAL, expansion.categories.items()
            encoders = {
                term: (kind, {"categories": term_levels}) for term, term_levels in levels_by_term
            }
            source = ModelSpec(
                source, transform_state=dict(expansion.states), encoder_state=encoders
            )
        with warnings.catch_warnings(action="ignore"):
            return source.get_model_matrix(table, context=_build_context(smooths_knots), **options)
    except (FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The formula {formula!r} cannot be used: {cause}") from None


def _check_power_syntax(formula: str) -> None:
    """Raise InputError for age**2 or age*age, which a formula would silently reduce to age."""
    top_level_text, replacement_count = re.sub(r"\{.*?\}", "()", formula), 1
    while replacement_count:
        top_level_text, replacement_count = re.subn(
            r"\w+\([^()]*\)|\([^()]*\)", "@", top_level_text
        )
    name_pattern = r"(?<![\w`])(\w+|`[^`]+`)\s*"
    if match := re.search(name_pattern + r"(\*\*|\^|[*:]\s*\1(?!\w))", top_level_text):
        raise InputError(
            f"In a formula, write a power as I({match[1]}**2); without I() it is dropped."
        )


def _build_context(smooths_knots: bool) -> dict[str, Any]:
    from formulaic.transforms import TRANSFORMS, stateful_transform

    def build_spline(name: str) -> Any:
        def compute_basis(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
            # New subjects may lie outside the range of the training subjects.
            transform = partial(TRANSFORMS[name], _state=_state, extrapolation="extend")
            if not _state:
                values = np.sort(x[~np.isnan(x)])
                bounds = _compute_bounds(values) if name == "bs" else {}
                source = smooth_order_statistics(values) if smooths_knots else values
                transform(source, *args, **bounds | options)
                counts = np.sum(values == np.c_[_state["knots"]], axis=1)
                is_private = np.any((counts > 0) & (counts < MIN_SUBJECT_COUNT))
                _state[_PRIVATE_KNOT_KEY] = bool(is_private and not smooths_knots)
            return transform(x, *args, **options)

        return stateful_transform(compute_basis)

    return {"bs": build_spline("bs"), "cr": build_spline("cr"), "sqrt": np.sqrt}


def _compute_bounds(values: NDArray[np.float64]) -> dict[str, float]:
    """Return boundary knots outside `values`. Any such knots span the same B-splines."""
    mean, deviation = values.mean(), values.std() or 1.0
    half_width = deviation * (1 + np.floor(np.abs(values - mean).max() / deviation))
    return {"lower_bound": mean - half_width, "upper_bound": mean + half_width}


def _validate_formula(formula: Any, valid_names: Collection[object]) -> Any:
    """Return `formula`, or raise InputError unless it has only arithmetic on `valid_names`.

    formulaic evaluates terms as Python code, and study files are shared between users.
    """
    from formulaic import SimpleFormula

    if not isinstance(formula, SimpleFormula):
        raise InputError("Give a formula's right side alone, as in 'I(age**2) + age:sex'.")
    for factor in (factor for term in formula for factor in term.factors):
        names = [factor.expr] if factor.eval_method.value == "lookup" else []
        if factor.eval_method.value == "python":
            names = re.findall(r"`([^`]*)`", factor.expr)
            nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "0", factor.expr), mode="eval")))
            called_nodes = [node.func for node in nodes if isinstance(node, ast.Call)]
            is_arithmetic = all(isinstance(node, _ALLOWED_NODES) for node in nodes)
            is_arithmetic = is_arithmetic and set("'\"#").isdisjoint(factor.expr)
            if not is_arithmetic or any(
                getattr(name, "id", None) not in _ALLOWED_FUNCTIONS for name in called_nodes
            ):
                raise InputError(
                    f"The formula's term {factor.expr!r} is not allowed. Use arithmetic, and the "
                    f"functions {format_list(_ALLOWED_FUNCTIONS, 20)}."
                )
            names += [n.id for n in nodes if isinstance(n, ast.Name) and n not in called_nodes]
        for name in names:
            if name not in valid_names:
                raise InputError(
                    f"The formula names {name!r}, which is not a confound. "
                    + suggest_name(name, valid_names)
                )
    return formula
