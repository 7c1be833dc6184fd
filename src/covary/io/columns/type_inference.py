"""Infer whether a column is numeric or categorical, and detect its missing values."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.data.columns.absent_regions import count_absent_regions
from covary.data.columns.column_types import is_measurement_text
from covary.data.columns.labels import NUMBER, normalize_label
from covary.data.columns.missing_codes import (
    CODES,
    COHORT_ID_NAMES,
    describe_codes,
    find_missing_codes,
    find_negative_codes,
)
from covary.io.columns.messages import (
    PLACEHOLDER,
    format_categorical_hint,
    format_code_error,
    format_decimal_hint,
    format_text_error,
)
from covary.io.columns.numbers import (
    AMBIGUOUS_NUMBER,
    infer_decimal_mark,
    parse_column,
    parse_number,
)
from covary.io.columns.recoding import CellValue, RecodingRules, RuleKey
from covary.io.tables.raw_table import Cells, Table, is_missing_marker

_NONRESPONSE_LABEL = re.compile(
    r"\W*(missing|refus\w+|declined?|unknown|n/a|(do not|don.?t) know|no answer|prefer not"
    r"|not (applicable|answered|asked|assessed|available))\b",
    re.IGNORECASE,
)


class AmbiguousColumnError(InputError):
    """Raised for a column whose interpretation requires a setting from the user."""

    def __init__(self, message: str, values: Floats | None = None) -> None:
        super().__init__(message)
        self.values = values
        """The parsed numbers, if the only ambiguity is a code that `Views` also rejects."""


class ColumnParser:
    """Parses columns under the user's `missing`, `replace` and `decimal` settings."""

    def __init__(
        self, missing: Collection[CellValue], replace: Mapping[Any, CellValue], decimal: str | None
    ) -> None:
        self.rules, self._decimal = RecodingRules(missing, replace), decimal
        self._inferred_marks: dict[Table, str | None] = {}
        self._cohort_ids: dict[Table, str | None] = {}
        self._zero_counts: dict[tuple[Table, int], int] = {}

    def describe_absent_regions(self) -> list[str]:
        """Return a sentence on the FreeSurfer zeros that were read as missing, if any."""
        if not self._zero_counts:
            return []
        names = dict.fromkeys(table.header[column] for table, column in self._zero_counts)
        return [
            "FreeSurfer writes 0 for a region that it did not measure, so 0 was read as missing in "
            f"{format_count(sum(self._zero_counts.values()), 'cell')} of {format_list(names)}."
        ]

    def get_decimal_mark(self, table: Table) -> str:
        """Return the decimal mark of `table`."""
        if table not in self._inferred_marks:
            self._inferred_marks[table] = infer_decimal_mark(table.get_preview_strings())
        return self._inferred_marks[table] or self._decimal or "."

    def load_columns(
        self, table: Table, numeric_columns: Collection[int], text_columns: Collection[int]
    ) -> None:
        """Load columns in one pass, and reload as text the numeric ones with irregular cells."""
        table.load_columns(numeric_columns, text_columns, self.get_decimal_mark(table))
        irregular_columns = [
            column_index
            for column_index in numeric_columns
            if self._needs_text(table, column_index)
        ]
        table.load_columns((), irregular_columns, self.get_decimal_mark(table))

    def read_cells(self, table: Table, column_index: int) -> Cells:
        """Return a column as unparsed text, which is empty in summary rows."""
        cells = table.read_cells(column_index, self.get_decimal_mark(table))
        return _fill_summary_rows(cells, table, "")

    def read_numeric(self, table: Table, column_index: int) -> Floats:
        """Return a column that must be numeric, with NaN for missing values."""
        values = self.read_inferred(table, column_index, requires_numeric=True)
        assert isinstance(values, np.ndarray)
        return values

    def read_categorical(
        self, table: Table, column_index: int, check_codes: bool = True
    ) -> pd.Categorical:
        """Return a column as categories, each in its most frequent spelling."""
        codes, counts, recoded = self._recode_cells(table, column_index)
        try:
            table.check_integer_precision(column_index)
        except InputError as error:
            raise AmbiguousColumnError(str(error)) from None
        value_labels = {
            normalize_label(code): name
            for code, name in table.value_labels.get(column_index, {}).items()
        }
        spelling_counts: Counter[str] = Counter()
        for count, value in zip(counts, recoded, strict=True):
            if value is not None:
                spelling_counts[str(value)] += count
        labels: dict[str, str] = {}
        for label in sorted(
            spelling_counts, key=lambda spelling: (-spelling_counts[spelling], spelling)
        ):
            labels.setdefault(
                normalize_label(label), value_labels.get(normalize_label(label), label)
            )
        categories = [
            None if value is None else labels[normalize_label(value)] for value in recoded
        ]
        column = pd.Categorical(categories).take(codes)
        for label in _find_coded_labels(column, table, column_index) if check_codes else ():
            if not self._find_rule(label, table, column_index):
                description = f"{label} in {format_count((column == label).sum(), 'row')}"
                raise AmbiguousColumnError(
                    format_code_error(table, column_index, [label], description)
                )
        return column

    def read_inferred(
        self,
        table: Table,
        column_index: int,
        requires_numeric: bool = False,
        integers_are_codes: bool = False,
        allows_categorical_setting: bool = True,
    ) -> Floats | pd.Categorical:
        """Return numbers if the majority of cells are numeric, and otherwise categories.

        A numeric column that contains text raises AmbiguousColumnError. If `integers_are_codes`, as
        in a column of sites, only a column with fractions is numeric. `allows_categorical_setting`
        is whether the user can list the column in `categorical`.
        """
        if column_index in table.categorical_columns and not requires_numeric:
            return self.read_categorical(table, column_index)
        if (values := self._read_numeric_fast(table, column_index)) is None:
            inverse_indices, counts, recoded = self._recode_cells(table, column_index)
            parsed = self._parse_column(recoded, table)
            text_counts: Counter[str] = Counter()
            for count, value, number in zip(counts, recoded, parsed, strict=True):
                text_counts.update({str(value): count} if number is None else {})
            if text_counts:
                observed_count = sum(
                    c for c, v in zip(counts, recoded, strict=True) if v is not None
                )
                numeric_count = observed_count - text_counts.total()
                spellings = {str(v) for v in recoded if v}
                if integers_are_codes or not (
                    requires_numeric
                    or numeric_count > observed_count / 2
                    or is_measurement_text(spellings)
                ):
                    return self.read_categorical(table, column_index)
                row = np.argmax(
                    inverse_indices
                    == [str(v) for v in recoded].index(text_counts.most_common(1)[0][0])
                )
                message = format_text_error(
                    table, column_index, text_counts, int(row), numeric_count, requires_numeric
                )
                raise AmbiguousColumnError(
                    message
                    if requires_numeric
                    else message
                    + format_categorical_hint(table, column_index, allows_categorical_setting)
                )
            values = np.array(parsed, dtype=float)[inverse_indices]
        if integers_are_codes and not np.any(values % 1 > 0):
            return self.read_categorical(table, column_index)
        if labels := table.value_labels.get(column_index):
            self._check_nonresponse_codes(values, table, column_index)
            if not requires_numeric and np.isin(values[~np.isnan(values)], list(labels)).all():
                return self.read_categorical(table, column_index)
        self._check_thousands_separators(values, table, column_index)
        values = self._mask_absent_regions(values, table, column_index)
        missing_codes = find_missing_codes(
            values, table.header[column_index], self._get_cohort_id(table)
        )
        if missing_codes := [
            code for code in missing_codes if not self._find_rule(code, table, column_index)
        ]:
            code_labels = [f"{code:.10g}" for code in missing_codes]
            description = describe_codes(values, missing_codes)
            raise AmbiguousColumnError(
                format_code_error(table, column_index, code_labels, description), values
            )
        return values

    def _get_cohort_id(self, table: Table) -> str | None:
        if table not in self._cohort_ids:
            self._cohort_ids[table] = _find_cohort_id(table)
        return self._cohort_ids[table]

    def _mask_absent_regions(self, values: Floats, table: Table, column: int) -> Floats:
        """Replace FreeSurfer's zeros with NaN, unless a rule covers 0."""
        zero_count = count_absent_regions(values, table.header[column], table.header[0])
        if not zero_count or self._find_rule(0, table, column):
            return values
        self._zero_counts[table, column] = zero_count
        return np.where(values == 0, np.nan, values)

    def _find_rule(self, value: object, table: Table, column_index: int) -> RuleKey | None:
        return self.rules.find_rule(value, table.header[column_index])

    def _needs_text(self, table: Table, column_index: int) -> bool:
        values = table.get_numbers(column_index)
        return (
            values is None
            or not self._can_use_loaded_values(values)
            or self._may_be_thousands(values, table)
        )

    def _can_use_loaded_values(self, values: Floats) -> bool:
        return not (
            np.isinf(values).any()
            or (self.rules.has_missing_marker_rule and np.isnan(values).any())
        )

    def _read_numeric_fast(self, table: Table, column_index: int) -> Floats | None:
        """Return a column of only standard numbers and missing values, or None for any other
        column.
        """
        if (values := table.get_numbers(column_index)) is None and self.get_decimal_mark(
            table
        ) == ".":
            with suppress(ValueError):
                cells = self.read_cells(table, column_index)
                if "_" not in "".join(cells):  # float() reads 1_2 as 12
                    values = cells.astype(float)
        if values is None or not self._can_use_loaded_values(values):
            return None
        recoded_values = values = _fill_summary_rows(values, table, np.nan)
        for rule, number in self.rules.iterate_numeric_rules(table.header[column_index]):
            if (is_matched := values == number).any():
                if (
                    replacement := self._parse_value(self.rules.get_replacement(rule), table)
                ) is None:
                    return None
                recoded_values = np.where(is_matched, replacement, recoded_values)
                self.rules.record_changes(rule, table, column_index, int(is_matched.sum()))
        return recoded_values

    def _recode_cells(
        self, table: Table, column_index: int
    ) -> tuple[Cells, list[int], list[CellValue | None]]:
        """Return each row's index into the unique cells, and their counts and recoded values."""
        inverse_indices, unique_cells = pd.factorize(self.read_cells(table, column_index))
        counts = np.bincount(inverse_indices).tolist()
        has_decimal_comma = self.get_decimal_mark(table) == ","
        recoded: list[CellValue | None] = []
        rule_counts: Counter[RuleKey] = Counter()
        for cell, count in zip(unique_cells, counts, strict=True):
            normalized_cell = cell.replace(",", ".") if has_decimal_comma else cell
            if rule := self._find_rule(cell, table, column_index) or self._find_rule(
                normalized_cell, table, column_index
            ):
                rule_counts[rule] += count
                recoded.append(self.rules.get_replacement(rule))
            else:
                recoded.append(None if is_missing_marker(cell) else cell.strip())
        for rule, count in rule_counts.items():
            self.rules.record_changes(rule, table, column_index, count)
        return inverse_indices, counts, recoded

    def _parse_value(self, value: CellValue | None, table: Table) -> float | None:
        """Return `value` as a number, NaN if it is missing, or None if it is text."""
        if not isinstance(value, str):
            return np.nan if value is None else value
        return parse_number(value, self.get_decimal_mark(table), self._decimal is not None)

    def _parse_column(self, values: list[CellValue | None], table: Table) -> list[float | None]:
        """Parse the unique `values` of a column, with the return convention of `_parse_value`."""
        cells = [value for value in values if isinstance(value, str)]
        mark = self.get_decimal_mark(table)
        is_mark_inferred = self._inferred_marks[table] is not None
        numbers = iter(parse_column(cells, mark, self._decimal is not None, is_mark_inferred))
        return [
            next(numbers) if isinstance(v, str) else self._parse_value(v, table) for v in values
        ]

    def _may_be_thousands(self, values: Floats, table: Table) -> bool:
        """Return whether points may separate thousands, as for 1.012 in a column with 986."""
        if self._decimal or table.row_unit != "line" or not np.fmax.reduce(values) >= 50:
            return False
        fractions = values[values > np.floor(values)]
        are_fractions_small = len(fractions) and np.nanmax(values) >= 50 * fractions.max()
        return bool(are_fractions_small and fractions.min() >= 1)

    def _check_thousands_separators(self, values: Floats, table: Table, column_index: int) -> None:
        if not self._may_be_thousands(values, table):
            return
        cells = self.read_cells(table, column_index).tolist()
        cells_with_points = [cell.strip() for cell in cells if "." in cell.strip(" .")]
        if cells_with_points and all(map(AMBIGUOUS_NUMBER.fullmatch, cells_with_points)):
            raise InputError(
                f"{table.name}, column {table.header[column_index]!r}, holds "
                f"{cells_with_points[0]} and {np.nanmax(values):g}, so its points "
                f"may separate thousands. {format_decimal_hint()}"
            )

    def _check_nonresponse_codes(self, values: Floats, table: Table, column_index: int) -> None:
        """Raise an error for a code that the file labels as nonresponse but does not declare
        missing.
        """
        for code, label in table.value_labels[column_index].items():
            count = int(np.sum(values == code))
            if (
                count
                and _NONRESPONSE_LABEL.match(label)
                and not self._find_rule(code, table, column_index)
            ):
                description = f"{code:g} in {format_count(count, 'row')}, labelled {label!r}"
                raise AmbiguousColumnError(
                    format_code_error(table, column_index, [f"{code:g}"], description)
                )


def _fill_summary_rows(column: Cells, table: Table, fill_value: object) -> Cells:
    if table.summary_rows:
        column = column.copy()
        column[table.summary_rows] = fill_value
    return column


def _find_cohort_id(table: Table) -> str | None:
    return next(filter(table.find_columns, COHORT_ID_NAMES), None)


def _find_coded_labels(column: pd.Categorical, table: Table, index: int) -> list[str]:
    """Return the categories that are placeholders or negative missing codes."""
    labels = column.categories.tolist()
    # A word counts as a positive level, so that -4 among "Male" and "Female" is a code.
    levels = np.array(
        [float(label) if NUMBER.fullmatch(label) else 1.0 + n for n, label in enumerate(labels)]
    )
    values = levels[column.codes[column.codes >= 0]]
    codes = find_negative_codes(
        values, table.header[index], _find_cohort_id(table), is_categorical=True
    )
    is_coded = np.isin(levels, [*CODES[CODES < 0], *codes])
    return [label for n, label in enumerate(labels) if is_coded[n] or PLACEHOLDER.fullmatch(label)]
