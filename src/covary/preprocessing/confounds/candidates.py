"""The nonlinear confound terms among which `screening` selects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, permutations
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.confound_terms import Factor, Term

_MAX_CODE_COUNT, _MIN_ROWS_PER_CODE = 100, 5
_MIN_CELL_SIZE = 5
"""A level gets a separate slope only if it has twice this many subjects."""
_MAX_SLOPE_COUNT = 200
"""A confound with more such levels has no interactions."""
_PAIRED_COUNT, HIGHER_ORDER_COUNT = 16, 6
"""This many leading confounds get two-way products; and third-order terms and finer splines."""
_KNOT_QUANTILES = (0.05, 0.275, 0.5, 0.725, 0.95)
_FINE_KNOT_QUANTILES = (0.005, 0.025, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.975, 0.995)
_MIN_ROWS_FOR_FINE_KNOTS, _KNOT_WINDOW = 200, 5


@dataclass(frozen=True)
class Confound:
    """One column of confounds."""

    name: Any
    codes: NDArray[np.intp]
    """Each row's index among `levels`. It is empty if `values` is not None."""
    levels: pd.Index
    values: Floats | None
    """None for a categorical confound, and for one with two values."""
    sorted_values: Floats | None = None

    @classmethod
    def from_column(cls, name: Any, column: pd.Series, is_recoded: bool) -> Self:
        """Classify `column`. `is_recoded` treats its numbers as categories."""
        if not (is_recoded or column.dtype == "category"):
            values = np.ascontiguousarray(column.to_numpy(float))
            sorted_values = np.sort(values)
            distinct_values = sorted_values[np.append(True, np.diff(sorted_values) > 0)]
            if len(distinct_values) > 2:
                levels = pd.Index(distinct_values, copy=False)
                return cls(name, np.empty(0, np.intp), levels, values, sorted_values)
        codes, levels = pd.factorize(column, sort=True)
        return cls(name, codes, levels, None)

    @cached_property
    def mean(self) -> float:
        """The mean of a numeric confound."""
        assert self.values is not None
        return float(self.values.mean())

    def build_power(self, kind: Any) -> Factor:
        """Return the centred "linear" or "square" factor of a numeric confound."""
        return Factor(self.name, kind, (self.mean,))

    def build_indicators(self, is_eligible: NDArray[np.bool_]) -> Factor | None:
        """Return indicators of the eligible levels but the largest, which is the reference."""
        indices = np.flatnonzero(is_eligible)
        indices = indices[np.argsort(np.bincount(self.codes)[indices], kind="stable")[:-1]]
        levels = tuple(self.levels[np.sort(indices)].tolist())
        return Factor(self.name, "levels", levels) if 0 < len(levels) <= _MAX_SLOPE_COUNT else None


def list_candidates(confounds: Sequence[Confound]) -> list[Term]:
    """Return the candidate terms. `confounds` are ordered by the size of their linear effect."""
    leading = confounds[:HIGHER_ORDER_COUNT]
    products: list[Sequence[Factor | None]] = []
    for index, confound in enumerate(confounds):
        products += [[factor] for factor in _list_nonlinear_factors(confound, index < len(leading))]
    products += [_build_pair(*pair) for pair in combinations(confounds[:_PAIRED_COUNT], 2)]
    leading = [item for item in leading if item.values is not None or len(item.levels) == 2]
    products += [
        [first.build_power("square"), _build_interaction_factor(second)]
        for first, second in permutations(leading, 2)
        if first.values is not None
    ]
    products += [
        list(map(_build_interaction_factor, triple))
        for triple in combinations(leading, 3)
        if sum(confound.values is None for confound in triple) <= 1
    ]
    return [Term(tuple(filter(None, factors))) for factors in products if all(factors)]


def _list_nonlinear_factors(confound: Confound, allows_fine_knots: bool) -> Iterator[Factor]:
    if (values := confound.sorted_values) is None:
        return
    yield confound.build_power("square")
    is_fine = allows_fine_knots and len(values) >= _MIN_ROWS_FOR_FINE_KNOTS
    for quantiles in (_KNOT_QUANTILES, _FINE_KNOT_QUANTILES)[: 1 + is_fine]:
        knots = _compute_knots(values, quantiles)
        if 3 <= len(knots) < len(confound.levels):
            yield Factor(confound.name, "spline", knots)
    max_count = min(_MAX_CODE_COUNT, len(values) // _MIN_ROWS_PER_CODE)
    if len(confound.levels) <= max_count and np.all(values % 1 == 0):
        yield Factor(confound.name, "levels", tuple(confound.levels.tolist()))


def _compute_knots(sorted_values: Floats, quantiles: Sequence[float]) -> tuple[float, ...]:
    """Return means of five adjacent order statistics, so that no knot is one subject's value."""
    row_count = len(sorted_values)
    starts = np.round(np.multiply(quantiles, row_count - 1)).astype(int) - _KNOT_WINDOW // 2
    windows = np.clip(starts, 0, row_count - _KNOT_WINDOW)[:, None] + np.arange(_KNOT_WINDOW)
    return tuple(sorted(set(sorted_values[windows].mean(axis=1).tolist())))


def _build_interaction_factor(confound: Confound) -> Factor | None:
    """Return the factor with which `confound` multiplies a numeric one."""
    if confound.values is not None:
        return confound.build_power("linear")
    return confound.build_indicators(np.bincount(confound.codes) >= 2 * _MIN_CELL_SIZE)


def _build_pair(first: Confound, second: Confound) -> list[Factor | None]:
    if first.values is not None or second.values is not None:
        pair = sorted((first, second), key=lambda confound: confound.values is None)
        return list(map(_build_interaction_factor, pair))
    binary, other = sorted((first, second), key=lambda confound: len(confound.levels))
    if len(binary.levels) != 2:
        return [None]
    cell_sizes = np.bincount(2 * other.codes + binary.codes, minlength=2 * len(other.levels))
    is_eligible = cell_sizes.reshape(-1, 2).min(axis=1) >= _MIN_CELL_SIZE
    return [_build_interaction_factor(binary), other.build_indicators(is_eligible)]
