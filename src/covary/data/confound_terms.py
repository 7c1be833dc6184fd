"""Nonlinear functions of the confounds, which are removed together with the confounds."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray


@dataclass(frozen=True)
class Factor:
    """A basis of one confound."""

    name: Any
    kind: Literal["linear", "square", "spline", "levels", "absorbed"]
    parameters: tuple[Any, ...]
    """The centre for "linear" and "square", the knots for "spline", and else the coded levels."""

    def compute_columns(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return the basis, shaped (subjects, columns), with each column contiguous."""
        if self.kind == "levels":
            codes, levels = pd.factorize(confounds[self.name], use_na_sentinel=False)
            indicators = [[level == coded for coded in self.parameters] for level in levels]
            table = np.array(indicators, float).reshape(len(levels), len(self.parameters))
            return table.T.take(codes, axis=1).T
        values = np.ascontiguousarray(confounds[self.name].to_numpy(float))
        if self.kind == "spline":
            return _compute_restricted_cubic_basis(values, np.array(self.parameters))
        return (values[:, None] - self.parameters[0]) ** (2 if self.kind == "square" else 1)


@dataclass(frozen=True)
class Term:
    """All products of one column from each of `factors`."""

    factors: tuple[Factor, ...]

    @property
    def is_recoding(self) -> bool:
        """Whether the term makes a numeric confound categorical, for `ConfoundCoding`."""
        return [factor.kind for factor in self.factors] == ["levels"]

    @property
    def is_absorption(self) -> bool:
        """Whether the term declares that a confound is removed through its level means."""
        return self.factors[0].kind == "absorbed"

    @property
    def has_level_slopes(self) -> bool:
        """Whether the term is an interaction with a categorical confound."""
        return not self.is_recoding and any(factor.kind == "levels" for factor in self.factors)

    def compute_columns(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return the term's columns, shaped (subjects, columns)."""
        return multiply_bases([factor.compute_columns(confounds) for factor in self.factors])

    def include_all_levels(self, confounds: pd.DataFrame) -> "Term":
        """Return the term with a column for every level, including the reference and small ones."""
        factors = [
            replace(factor, parameters=tuple(confounds[factor.name].dropna().unique().tolist()))
            if factor.kind == "levels" and not self.is_recoding
            else factor
            for factor in self.factors
        ]
        return Term(tuple(factors))

    def format_name(self) -> str:
        """Return a name such as "age² × sex"."""
        templates = {"square": "{}²", "spline": "a spline of {}"}
        name = " × ".join(
            templates.get(factor.kind, "{}").format(
                f"confound {factor.name + 1}" if isinstance(factor.name, int) else factor.name
            )
            for factor in self.factors
        )
        return f"{name} as categories" if self.is_recoding else name


def multiply_bases(bases: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    """Return the row-wise Kronecker product of arrays shaped (subjects, columns)."""

    def multiply_pair(first: Any, second: Any) -> NDArray[np.float64]:
        products = first.T[:, None, :] * second.T
        return products.reshape(first.shape[1] * second.shape[1], len(first)).T

    return reduce(multiply_pair, bases)


def list_recoded_names(terms: tuple[Term, ...]) -> list[Any]:
    """Return the numeric confounds that `terms` declare categorical."""
    return [term.factors[0].name for term in terms if term.is_recoding]


def get_absorbed_name(terms: tuple[Term, ...]) -> Any:
    """Return the confound that `terms` absorb, or None."""
    return next((term.factors[0].name for term in terms if term.is_absorption), None)


def format_terms(terms: tuple[Term, ...]) -> list[str]:
    """Return the distinct names of the `terms` that add to the given confounds."""
    return list(dict.fromkeys(term.format_name() for term in terms if not term.is_absorption))


def _compute_restricted_cubic_basis(
    values: NDArray[np.float64], knots: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the len(knots) - 2 nonlinear columns. They are linear beyond the outer knots."""
    cubes = (values - knots[:, None]) / (knots[-1] - knots[0])
    np.maximum(cubes, 0, out=cubes)
    cubes *= cubes * cubes
    weights = (knots[-1] - knots[:-2, None]) / (knots[-1] - knots[-2])
    return (cubes[:-2] - cubes[-2] * weights + cubes[-1] * (weights - 1)).T
