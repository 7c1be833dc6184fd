"""User-defined missing-value codes and replacements, with counts of the cells that they change."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from covary.core.formatting import format_count, format_list
from covary.data.columns.labels import NUMBER, normalize_value
from covary.io.tables.raw_table import MISSING_MARKERS, Table

CellValue = str | int | float
RuleKey = tuple[str | None, str]
"""The column that a rule applies to (None for all), and the `normalize_value` that it matches."""


class RecodingRules:
    """The `missing` and `replace` rules. A rule such as `age=99` applies to that column only."""

    def __init__(self, missing: Collection[CellValue], replace: Mapping[Any, CellValue]) -> None:
        self._rules: dict[RuleKey, tuple[CellValue, CellValue | None]] = {}
        for old, new in [*((code, None) for code in missing), *replace.items()]:
            scope_match = re.fullmatch(r"(.*\w[^=<>]*)=(.+)", str(old))
            column, value = (
                (scope_match[1].strip().lower(), scope_match[2]) if scope_match else (None, old)
            )
            self._rules[column, normalize_value(value)] = value, new
        self._change_counts: dict[RuleKey, dict[tuple[Table, int], int]] = {}
        self.has_missing_marker_rule = any(key in MISSING_MARKERS for _, key in self._rules)

    def find_rule(self, cell: object, column: str) -> RuleKey | None:
        """Return the rule that matches `cell` in `column`, or None."""
        rules = ((name, normalize_value(cell)) for name in (column.lower(), None) if self._rules)
        return next((rule for rule in rules if rule in self._rules), None)

    def iterate_numeric_rules(self, column: str) -> Iterator[tuple[RuleKey, float]]:
        """Yield each rule that matches a number in `column`, with that number."""
        for rule in self._rules:
            if NUMBER.fullmatch(rule[1]) and self.find_rule(rule[1], column) == rule:
                yield rule, float(rule[1])

    def get_replacement(self, rule: RuleKey) -> CellValue | None:
        """Return the replacement value of `rule`, or None for missing."""
        return self._rules[rule][1]

    def record_changes(
        self, rule: RuleKey, table: Table, column_index: int, cell_count: int
    ) -> None:
        """Record the number of cells that `rule` changed in a column."""
        self._change_counts.setdefault(rule, {})[table, column_index] = cell_count

    def describe_changes(self) -> list[str]:
        """Return a sentence for each applied rule, and one that lists the unused rules."""
        sentences = []
        for rule, columns in self._change_counts.items():
            old, new = self._rules[rule]
            names = format_list(dict.fromkeys(table.header[index] for table, index in columns))
            replacement = "missing" if new is None else str(new)
            cells = format_count(sum(columns.values()), "cell")
            sentences.append(f"The value {old} was read as {replacement} in {cells} of {names}.")
        if unused_values := [
            old for rule, (old, _) in self._rules.items() if rule not in self._change_counts
        ]:
            sentences.append(f"The rules for {format_list(unused_values)} matched no cell.")
        return sentences
