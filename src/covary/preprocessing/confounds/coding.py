"""Encode a table of confounds as numeric columns."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning, skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.memory import check_memory
from covary.data.columns.labels import find_name_indices
from covary.data.confound_terms import Term, get_absorbed_name, list_recoded_names
from covary.data.longitudinal.analysis import SUBJECT
from covary.execution import memoize_per_batch
from covary.preprocessing.confounds.formula import FormulaExpansion, is_in_formula
from covary.preprocessing.confounds.indicator_limits import check_level_count
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT
from covary.samples.levels import Codes, compute_level_means
from covary.samples.regression import Regression
from covary.samples.rows import RowSample

_MAX_SINGLE_LOOKUP_COUNT = 6


@dataclass(frozen=True)
class ConfoundCoding:
    """One column per numeric confound, and one indicator per level, with no reference level."""

    numeric_names: pd.Index
    constant_names: pd.Index
    """The numeric confounds that did not vary in training."""
    levels: dict[object, pd.Series]
    """By categorical confound: the fraction of the training subjects in each level."""
    formula_expansion: FormulaExpansion | None
    subject_count: int
    terms: tuple[Term, ...] = ()
    """The selected nonlinear terms. A recoded confound is among the `levels`."""
    constant_term_columns: tuple[int, ...] = ()
    """The indices of the terms' columns that did not vary in training."""

    @classmethod
    @memoize_per_batch
    def from_confounds(
        cls,
        confounds: pd.DataFrame,
        formula: str | None = None,
        terms: tuple[Term, ...] = (),
        smooths_knots: bool = False,
    ) -> Self:
        """Record the levels in `confounds`. For `smooths_knots`, see
        `FormulaExpansion.from_formula`.
        """
        is_categorical, levels = _find_categorical_columns(confounds), {}
        for name in confounds.columns[is_categorical] if formula else ():
            if is_in_formula(name, formula):  # evaluating the formula builds its indicators
                check_level_count(name, confounds[name].nunique(), formula, None, is_refitted=False)
        expansion = (
            FormulaExpansion.from_formula(formula, confounds, smooths_knots) if formula else None
        )
        if recoded_names := _list_all_recoded_names(terms, expansion):
            is_categorical = is_categorical | confounds.columns.isin(recoded_names)
        for name in compress(confounds.columns, is_categorical):
            column = _as_categorical(confounds[name])
            counts = np.bincount(column.codes[column.codes >= 0], minlength=len(column.categories))
            fractions = pd.Series(counts / len(column), column.categories, copy=False)
            levels[name] = fractions if counts.all() else fractions[counts > 0]
        numeric_names, n = confounds.columns[~is_categorical], len(confounds)
        absorbed_name = get_absorbed_name(terms)
        if level_counts := {name: len(levels[name]) for name in levels if name != absorbed_name}:
            largest_name = max(level_counts, key=level_counts.__getitem__)
            for name, level_count in level_counts.items():
                check_level_count(name, level_count, formula, absorbed_name, is_refitted=False)
            column_count = sum(level_counts.values())
            task_description = (
                f"Coding the {level_counts[largest_name]:,} levels of the confound {largest_name!r}"
            )
            hint = "Remove it if it holds ids, or make it numeric if it is a measurement."
            check_memory(8 * column_count * (3 * n + 5 * column_count), task_description, hint)
        constant_names = numeric_names[
            np.ptp(_extract_columns(confounds, numeric_names), axis=0) == 0
        ]
        is_constant = np.ptp(compute_term_columns(confounds, terms), axis=0) == 0
        constant_term_columns = tuple(np.flatnonzero(is_constant).tolist())
        return cls(
            numeric_names, constant_names, levels, expansion, n, terms, constant_term_columns
        )

    def average_unseen_levels(self, coded: Floats, train_coded: Floats) -> Floats:
        """Return `coded` with the training fractions for the levels that `train_coded` lacks.

        That is how a coding that was fitted on the rows of `train_coded` alone would code them.
        """
        coded, start = coded.copy(), len(self.numeric_names)
        for name, levels in self.levels.items():
            columns = slice(start, start + (1 if name == self.absorbed_name else len(levels)))
            fractions, start = train_coded[:, columns].mean(axis=0), columns.stop
            coded[coded[:, columns] @ (fractions == 0) > 0, columns] = fractions
        return coded

    @property
    def categorical_names(self) -> list[object]:
        """The confounds that were given as categories, without the recoded ones."""
        recoded_names = _list_all_recoded_names(self.terms, self.formula_expansion)
        return [name for name in self.levels if name not in recoded_names]

    @property
    def absorbed_name(self) -> object:
        """The confound that has level means in place of indicator columns, or None."""
        return get_absorbed_name(self.terms)

    def find_levels(self, confounds: pd.DataFrame, name: object) -> NDArray[np.intp]:
        """Return each row's index among the `levels` of `name`, or -1 for an unseen level."""
        column = _as_categorical(confounds[name])
        if (levels := self.levels[name].index) is column.categories:
            return column.codes.astype(np.intp)
        return np.append(levels.get_indexer(column.categories), -1)[column.codes]

    def find_unseen_absorbed(self, confounds: pd.DataFrame) -> NDArray[np.intp] | None:
        """Return codes for the unseen absorbed levels and 0 for the others, or None without any."""
        if (name := self.absorbed_name) is None:
            return None
        is_unseen = self.find_levels(confounds, name) < 0
        return (2 + pd.factorize(confounds[name])[0]) * is_unseen if is_unseen.any() else None

    def list_disclosures(self) -> list[str]:
        """Describe the levels that have so few subjects that their effect reveals their values."""
        return [
            f"the effect of a level of {name!r} that has fewer than {MIN_SUBJECT_COUNT} subjects"
            for name, fractions in self.levels.items()
            if len(fractions) > 1 and fractions.min() * self.subject_count < MIN_SUBJECT_COUNT - 0.5
        ]

    def match_training_names(self, confounds: pd.DataFrame) -> pd.DataFrame:
        """Return new subjects' `confounds`, with columns and levels spelled as in training."""
        names, frame = pd.Index([*self.numeric_names, *self.levels]), confounds.copy()
        for name, index in zip(names, find_name_indices(confounds.columns, names), strict=True):
            if index >= 0 and name in self.categorical_names:
                column = pd.Categorical(confounds.iloc[:, index])
                training_levels = self.levels[name].index
                pairs = zip(
                    column.categories,
                    find_name_indices(training_levels, column.categories),
                    strict=True,
                )
                matched_levels = pd.Index(
                    [training_levels[p] if p >= 0 else level for level, p in pairs]
                )
                frame[name] = pd.Categorical(
                    matched_levels.astype(object).append(pd.Index([None])).take(column.codes),
                    matched_levels.unique(),
                )
            elif index >= 0:
                frame[name] = confounds.iloc[:, index]
        return frame

    def _check_columns(self, confounds: pd.DataFrame) -> None:
        if missing_names := [
            name for name in (*self.numeric_names, *self.levels) if name not in confounds
        ]:
            raise InputError(
                f"The model removes the confounds {format_list(missing_names)}; provide them, even "
                "if one is the same for all subjects. On the command line, that requires a study "
                "file with [confounds]."
            )

    @memoize_per_batch
    def encode_confounds(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return (subjects, coded columns). An unseen level is coded as the training average."""
        self._check_columns(confounds)
        numeric_names = [
            *self.numeric_names,
            *_list_all_recoded_names(self.terms, self.formula_expansion),
        ]
        if mistyped_names := [
            n
            for n in compress(confounds.columns, _find_categorical_columns(confounds))
            if n in numeric_names
        ]:
            raise InputError(
                f"The confounds {format_list(mistyped_names)} were numbers in training."
            )
        parts = [_extract_columns(confounds, self.numeric_names)]
        for name, fractions in self.levels.items():
            if name == self.absorbed_name:  # a constant, so that there is always a column
                parts.append(np.ones((len(confounds), 1)))
                continue
            indices = self.find_levels(confounds, name)
            parts.append((indices[:, None] == np.arange(len(fractions))).astype(float))
            parts[-1][indices < 0] = fractions.to_numpy()
        if self.formula_expansion is not None:  # duplicates of the columns above are harmless
            parts.append(self.formula_expansion.compute_columns(confounds))
        parts.append(compute_term_columns(confounds, self.terms))
        (coded := np.hstack(parts)).flags.writeable = False
        return coded

    def find_unseen_levels(self, confounds: pd.DataFrame) -> dict[str, NDArray[np.bool_]]:
        """Return a row mask for each level that training lacked, under keys like 'site = Oslo'."""
        recoded_names = _list_all_recoded_names(self.terms, self.formula_expansion)
        return {
            f"{name} = {level}": (confounds[name] == level).to_numpy()
            for name, fractions in self.levels.items()
            if name != self.absorbed_name and (self.find_levels(confounds, name) < 0).any()
            for level in confounds[name].array.unique().tolist()
            # A fractional code was imputed, and is not a level.
            if level not in fractions.index and not (name in recoded_names and level % 1)
        }

    @memoize_per_batch
    def compute_unseen_confounds(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return the columns whose effect was not estimated: new levels, and training constants."""
        self._check_columns(confounds)
        terms = (
            []
            if self.formula_expansion is None
            else [self.formula_expansion.compute_unseen_confounds(confounds)]
        )
        if self.constant_term_columns:
            terms.append(compute_term_columns(confounds, self.terms)[:, self.constant_term_columns])
        constant_columns = _extract_columns(confounds, self.constant_names)
        return np.column_stack(
            [constant_columns, *self.find_unseen_levels(confounds).values(), *terms]
        )


class AbsorbedLevels(NamedTuple):
    """The training rows of a view that has an absorbed confound."""

    codes: Codes
    """Each row's index among the confound's `ConfoundCoding.levels`."""
    coded: NDArray[np.float64]
    """The coded confounds, before they are centered within the levels."""


@dataclass(frozen=True)
class ConfoundEffect:
    """The effect of the confounds on one view's features."""

    coding: ConfoundCoding
    means: NDArray[np.float64]
    coefficients: NDArray[np.float64]
    level_effects: NDArray[np.float64] | None = None
    """(levels, features), for an absorbed confound."""

    def compute_effects(self, confounds: pd.DataFrame) -> NDArray[np.float64]:
        """Return (subjects, features), relative to the average training subject."""
        coded = self.coding.encode_confounds(confounds)
        _warn_of_unseen_levels(self.coding, confounds)
        effects = (coded - self.means) @ self.coefficients
        if self.level_effects is not None:
            indices = self.coding.find_levels(confounds, self.coding.absorbed_name)
            effects += self.level_effects[indices] * (indices >= 0)[:, None]
        return effects

    def add_level_effects(self, deviations: NDArray[np.float64], levels: AbsorbedLevels) -> Self:
        """Return the effect with the level means of the regression residuals of `deviations`."""
        residuals = deviations - (levels.coded - self.means) @ self.coefficients
        return replace(self, level_effects=compute_level_means(residuals, levels.codes))


@skip_in_resample
def _warn_of_unseen_levels(coding: ConfoundCoding, confounds: pd.DataFrame) -> None:
    levels = coding.find_unseen_levels(confounds)
    if unseen := [level for level in levels if not level.startswith(SUBJECT)]:
        emit_warning(
            f"Not seen in training, so adjusted as the average level: {format_list(unseen)}."
        )


def predict_features(
    means: NDArray[np.float64], effect: ConfoundEffect | None, confounds: pd.DataFrame
) -> NDArray[np.float64]:
    """Return the features that `confounds` predict, or `means` if there is no `effect`."""
    return means + effect.compute_effects(confounds) if effect else means


@dataclass(frozen=True)
class EarlyRemoval:
    """A confound regression that precedes the rank transform."""

    effect: ConfoundEffect
    resolution: NDArray[np.float64]
    """Residuals are rounded to multiples of this, so that rounding errors do not break ties."""

    @classmethod
    def from_values(
        cls, values: NDArray[np.float64], coding: ConfoundCoding, coded: NDArray[np.float64]
    ) -> Self:
        """Regress `values` on the `coded` confounds."""
        sample = RowSample.from_blocks({"values": values, "coded": coded})
        coefficients = Regression.from_sample(sample, "coded").compute_coefficients(
            sample, "values"
        )
        resolution = 1e-9 * np.sqrt(sample.squared_magnitudes["values"])
        return cls(
            ConfoundEffect(coding, sample.means["coded"], coefficients),
            np.where(resolution > 0, resolution, 1.0),
        )

    def remove_confounds(
        self, values: NDArray[np.float64], confounds: pd.DataFrame
    ) -> NDArray[np.float64]:
        """Return the residuals of `values`, plus the feature means."""
        return (
            np.round((values - self.effect.compute_effects(confounds)) / self.resolution)
            * self.resolution
        )


@memoize_per_batch
def compute_term_columns(confounds: pd.DataFrame, terms: tuple[Term, ...]) -> NDArray[np.float64]:
    """Return the columns of all `terms` that have any, side by side."""
    columns = [
        t.compute_columns(confounds) for t in terms if not (t.is_recoding or t.is_absorption)
    ]
    return np.hstack([np.empty((len(confounds), 0)), *columns])


def _list_all_recoded_names(
    terms: tuple[Term, ...], expansion: FormulaExpansion | None
) -> list[object]:
    return [*list_recoded_names(terms), *(expansion.recoded_names if expansion else ())]


def _as_categorical(column: pd.Series) -> pd.Categorical:
    return column.array if isinstance(column.array, pd.Categorical) else pd.Categorical(column)


@memoize_per_batch
def _find_categorical_columns(confounds: pd.DataFrame) -> NDArray[np.bool_]:
    return np.array(
        [isinstance(dtype, pd.CategoricalDtype) for dtype in confounds.dtypes], dtype=bool
    )


def _extract_columns(confounds: pd.DataFrame, names: pd.Index) -> NDArray[np.float64]:
    if len(names) <= _MAX_SINGLE_LOOKUP_COUNT:  # pandas is faster with single columns
        return (
            np.array([confounds[name].to_numpy() for name in names], float)
            .reshape(len(names), len(confounds))
            .T
        )
    selected_columns = confounds if names.equals(confounds.columns) else confounds.loc[:, names]
    return selected_columns.to_numpy(dtype=np.float64)
