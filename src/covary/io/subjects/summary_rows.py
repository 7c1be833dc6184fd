"""Detect rows of totals and means among a table's subjects."""

import re
from collections.abc import Sequence

_STATISTICS = frozenset(
    {"total", "totals", "subtotal", "sum", "count", "mean", "means", "average", "averages", "avg"}
    | {"median", "variance", "sd", "std", "stdev", "stddev", "sem", "deviation", "dev"}
    | {"minimum", "maximum", "25%", "50%", "75%"}
    | {"summe", "gesamt", "mittelwert", "moyenne", "promedio", "gemiddelde", "totaal", "totale"}
)
_AMBIGUOUS_STATISTICS = frozenset(["n", "m", "se", "min", "max", "all", "overall", "range", "iqr"])
"""Summaries only among ids with digits, because they can also be names or initials."""
_QUALIFIERS = frozenset(
    ["grand", "group", "sample", "standard", "st", "of", *_AMBIGUOUS_STATISTICS]
)
_SAMPLE_SIZE = re.compile(r"(?<![a-z])n\s*=\s*\d+")
_COMPACT_ID = re.compile(r"sub-\S+|[^\s%=(]*\d[^\s%=]*")
_DIGIT = re.compile(r"\d")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_FOOTER_ROW_COUNT = 10


def find_summary_rows(ids: Sequence[str | None]) -> list[int]:
    """Return the rows whose id is a label such as "Total (n=60)" or "Group mean"."""
    # Most ids differ only in their digits, so that few distinct formats need a match.
    id_formats = set("\0".join(filter(None, ids)).translate(_DIGITS_TO_ZERO).split("\0"))
    if all(map(_COMPACT_ID.fullmatch, id_formats)):
        return []
    labels = {row: label for row, label in enumerate(ids) if label}
    phrases = {row: label for row, label in labels.items() if not _COMPACT_ID.fullmatch(label)}
    if 2 * len(phrases) < len(labels):
        return [
            row
            for row, words in zip(phrases, map(_split_words, phrases.values()), strict=True)
            if words & _STATISTICS or (words & _AMBIGUOUS_STATISTICS and words <= _QUALIFIERS)
        ]
    # The ids are themselves words, such as names, initials or regions.
    has_initials = len(ids[0] or "") <= 3
    has_numbered_ids = 2 * sum(map(bool, map(_DIGIT.search, labels.values()))) > len(labels)
    return [
        row
        for row, label in phrases.items()
        if row >= len(ids) - _FOOTER_ROW_COUNT
        and not (has_initials and len(label) <= 3)
        and (words := _split_words(label)) & _STATISTICS
        and (words <= _STATISTICS | _QUALIFIERS or (has_numbered_ids and not _DIGIT.search(label)))
    ]


def _split_words(label: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W\d_]+|\d+%", _SAMPLE_SIZE.sub("n", label.lower())))
