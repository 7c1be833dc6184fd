"""Error messages and hints for columns whose interpretation is ambiguous."""

import re
from collections import Counter

from covary.core.formatting import format_count, format_list
from covary.data.columns.labels import NUMBER
from covary.io.columns.numbers import ACCOUNTING_NEGATIVE, AMBIGUOUS_NUMBER, COMMA_NUMBER
from covary.io.hints import format_setting_hint
from covary.io.tables.raw_table import Table

PLACEHOLDER = re.compile(r"[-?_–—]+|#[A-Z/0]+[!?]")
"""Placeholders and spreadsheet errors, which are not categories."""


def format_decimal_hint() -> str:
    """Return a hint on how to specify the decimal mark."""
    return (
        f"If the decimal mark is a comma, {format_setting_hint('decimal', ',')} If it is a point, "
        'say ".".'
    )


def format_code_error(table: Table, column: int, codes: list[str], description: str) -> str:
    """Return the message for a column with `codes` that may denote missing values."""
    name = table.header[column]
    scoped_rules = {f"{name}={code}": code for code in codes}
    # 99 or 999 can be a real value in another column, and -999 cannot.
    missing_rules = [
        rule if NUMBER.fullmatch(code) and float(code) > -100 else code
        for rule, code in scoped_rules.items()
    ]
    condition = "that code means" if len(codes) == 1 else "these codes mean"
    message = (
        f"{table.name}, column {name!r}, holds {description}. If {condition} missing, "
        f"{format_setting_hint('missing', missing_rules)} If {'it' if len(codes) == 1 else 'each'} "
        f"is a real value, {format_setting_hint('replace', scoped_rules)}"
    )
    if "-10" in codes:
        message += " In UK Biobank, -10 means less than one: replace it with a number such as 0.5."
    return message


def format_text_error(
    table: Table,
    column_index: int,
    text_counts: Counter[str],
    row: int,
    numeric_count: int,
    requires_numeric: bool,
) -> str:
    """Return the message for text in a numeric column. `row` has the most frequent text."""
    name, value = table.header[column_index], text_counts.most_common(1)[0][0]
    description = (
        f"{table.name}, column {name!r}, holds text where numbers are expected: "
        f"{format_list(dict(text_counts.most_common()), 3)} in "
        f"{format_count(text_counts.total(), 'row')} (see {table.format_location(row)})."
    )
    if COMMA_NUMBER.fullmatch(value) or AMBIGUOUS_NUMBER.fullmatch(value):
        hint = format_decimal_hint()
    elif ACCOUNTING_NEGATIVE.fullmatch(value):
        hint = "If it is a negative number, save the file with a leading minus sign."
    elif numeric_count:
        hint = f"If it means missing, {format_setting_hint('missing', [value])}"
        if (digits := re.search(r"-?[0-9]+(\.[0-9]+)?", value)) and not PLACEHOLDER.fullmatch(
            value
        ):
            number = float(digits[0]) if digits[1] else int(digits[0])
            hint += f" If it means a number, {format_setting_hint('replace', {value: number})}"
        elif text_counts.total() == 1 and row == 0:
            hint += (
                f" If {table.format_location(0)} is a second header row or a row of units, "
                "delete it."
            )
    else:
        hint = "Use only numbers in it, give each value a number with `replace`, or choose "
        hint += "the columns to use without it."
        hint += " Categories can be listed as `categorical`." * requires_numeric
    return f"{description} {hint}"


def format_categorical_hint(
    table: Table, column_index: int, allows_categorical_setting: bool
) -> str:
    """Return a hint on how to declare a column categorical, with a leading space."""
    hint = format_setting_hint("categorical", [table.header[column_index]], "with the confounds")
    hint = hint if allows_categorical_setting else "write them all as words."
    return f" If its values are categories, {hint}"
