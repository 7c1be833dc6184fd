"""Remove subjects' ids, rare levels and file paths from the text of a report.

Warnings and descriptions name subjects, because the terminal and the CSV files need that. Every
string that a template or a figure shows passes through a `Redactor`, so no message needs a second
wording for the report.
"""

import ast
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import get_args

import pandas as pd

from covary.core.scheme_names import Scheme
from covary.data.views import Views
from covary.preprocessing.disclosure.private_levels import find_private_rows
from covary.preprocessing.disclosure.rare_feature_levels import find_rare_levels
from covary.preprocessing.disclosure.repeated_rows import MAX_VISIT_COUNT
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT

WITHHELD = "[withheld]"

_OPTION_VALUES = {*get_args(Scheme), "rank", "cpu", "cuda"}
"""The settings that warnings quote."""

_LITERAL = r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*'(?:[^"\\]|\\.)*")(?!\w)"""
_LIST = rf"{_LITERAL}(?:, {_LITERAL})*(?: and [\d,]+ more)?"
"""The output of `format_list`, or of a single `repr`."""
_EXAMPLES = re.compile(
    rf"((?:subject|region|scan|row|group)s?) \({_LIST}\)"
    rf"|(ids) such as {_LIST}|(files) like [^\s:;,]+"
)
_RARE_REPLACEMENT = re.compile(
    rf"(?<=The value ).+? was read as (?!missing).+?(?= in [1-{MIN_SUBJECT_COUNT - 1}] cells? )"
)
_WORD = re.compile(r"""[^\s'"(),;:]*[^\s'"(),;:.]""")
_PATH = re.compile(r"(?!//)[~.]*[/\\].+[/\\].+|(?!//).*[/\\].*\.[a-z]\w*")
_SCAN_SUFFIXES = "nii|gii|mgh|mgz|img|hdr|edf|bdf|gdf|fif|set|fdt|vhdr|eeg|snirf"
_SCAN_FILE = re.compile(rf"[^*?]+\.({_SCAN_SUFFIXES})(\.gz)?", re.IGNORECASE)
_BIDS_SUBJECT = re.compile(r"\bsub-[A-Za-z]*\d[A-Za-z\d]*")
_TOKEN = re.compile(r"\d+\.\d+(?!\w)|[^\W_]+|\S")
_SVG_TEXT = re.compile(r"(<text\b[^>]*>)([^<]*)")
_MIN_ID_DIGITS, _MIN_ID_LETTERS = 5, 4


def list_public_levels(column: pd.Series, data: Views) -> list[object]:
    """Return the levels of a categorical column that do not single out subjects."""
    public_values = column[~find_private_rows(column, True, data)]
    return list(public_values.dropna().drop_duplicates().sort_values())


def _list_ids(index: pd.Index) -> Iterator[object]:
    """Yield the row labels, and of a MultiIndex also the levels that are not visits."""
    if isinstance(index, pd.RangeIndex):  # positions identify nobody
        return
    yield from index
    if isinstance(index, pd.MultiIndex):
        levels = [index.unique(number) for number in range(index.nlevels)]
        min_length = min(MAX_VISIT_COUNT, max(map(len, levels)))
        yield from (label for level in levels if len(level) >= min_length for label in level)


def _classify_names(data: Views) -> Iterator[tuple[str, bool]]:
    """Yield each view, column and level, and whether it describes enough subjects to be public."""
    for view, features in data.columns.items():
        yield view, True
        rare_indices = set(find_rare_levels(data, view))
        for index, feature in enumerate(() if view in data.spaces else features):
            yield str(feature), index not in rare_indices
    for table in (*data.confounds.values(), data.strata, data.labels, data.reference):
        for name, column in () if table is None else table.items():
            yield str(name), True
            if column.dtype.kind == "f":
                continue
            public_levels = set(list_public_levels(column, data))
            yield from ((str(level), True) for level in public_levels)
            for level in column.dropna().unique():
                yield f"{name} = {level}", level in public_levels


def _find_id_feature_collisions(samples: Sequence[Views], ids: set[str]) -> set[str]:
    """Return the features that equal an id by coincidence, such as the ERP component P300.

    In a view whose features are subjects, such as a distance matrix, most ids are features.
    """
    matches = [
        ids.intersection(map(str, features))
        for data in samples
        for features in data.columns.values()
    ]
    max_count = min(map(len, samples), default=0) / 2
    return {name for names in matches if len(names) < max_count for name in names}


def _is_distinctive(name: str) -> bool:
    """Whether `name` can be recognised without quotes, unlike a count or an ordinary word."""
    if re.fullmatch(r"[\W_]*[\d.]*[\W_]*", name):
        return len(name) >= _MIN_ID_DIGITS
    return not name.isalpha() or (len(name) >= _MIN_ID_LETTERS and not name.islower())


class Redactor:
    """Replaces what identifies the subjects of `samples`, and the `private_names`, in text."""

    def __init__(self, samples: Sequence[Views], private_names: Iterable[str] = ()) -> None:
        samples = list({id(data): data for data in samples}.values())
        names = [
            (spelling, is_public)
            for data in samples
            for name, is_public in _classify_names(data)
            for spelling in {name, data.variables.get_name(name)}
        ]
        ids = {str(label) for data in samples for label in _list_ids(data.index)}
        ids |= set(private_names)
        groups = {
            str(label)
            for data in samples
            if data.groups is not None
            for label in pd.unique(data.groups.to_numpy().ravel())
        }
        self._has_samples = bool(samples)
        public_names = _OPTION_VALUES | {name for name, is_public in names if is_public}
        self._public_names = public_names - (ids - _find_id_feature_collisions(samples, ids))
        self._private_names = (ids | groups | {name for name, _ in names}) - self._public_names
        self._names = self._private_names | self._public_names
        self._max_phrase_length = max(map(len, self._names), default=0)

    def redact_text(self, text: str) -> str:
        """Return `text` without ids, rare levels, paths and the names of scan files."""
        if text in self._public_names:
            return text
        text = _EXAMPLES.sub(lambda match: match[match.lastindex or 0], text)
        text = _RARE_REPLACEMENT.sub(f"{WITHHELD} was replaced", text)
        text = self._redact_phrases(self._redact_lists(text, requires_public=False))
        return _BIDS_SUBJECT.sub(WITHHELD, _WORD.sub(self._redact_file_name, text))

    def redact_note(self, note: str) -> str:
        """As `redact_text`, and keep a quoted name only if it is a view, column, level or option.

        A warning can quote what the samples do not contain, such as the id of a skipped file.
        """
        note = _EXAMPLES.sub(lambda match: match[match.lastindex or 0], note)
        return self.redact_text(self._redact_lists(note, requires_public=self._has_samples))

    def redact_svg(self, svg: bytes) -> bytes:
        """Return a figure with `redact_text` applied to its labels."""

        def redact_element(match: re.Match[str]) -> str:
            return match[1] + html.escape(self.redact_label(html.unescape(match[2])), quote=False)

        return _SVG_TEXT.sub(redact_element, svg.decode()).encode()

    def redact_label(self, label: str) -> str:
        """As `redact_text`, for the text of a figure, in which a name may be shortened."""
        return self.redact_text(self._redact_shortened_name(label))

    def _redact_shortened_name(self, label: str) -> str:
        """Replace a private name at the start of a label that `format_label` has shortened."""
        head, ellipsis, remainder = label.partition("…")
        tail = remainder[: len(head) - 1]

        def has_match(names: set[str]) -> bool:
            return any(name.startswith(head) and name.endswith(tail) for name in names)

        if ellipsis and has_match(self._private_names) and not has_match(self._public_names):
            return WITHHELD + remainder.removeprefix(tail)
        return label

    def _redact_lists(self, text: str, requires_public: bool) -> str:
        def is_private(literal: str) -> bool:
            name = literal[1:-1]
            with suppress(SyntaxError, ValueError):  # quotes in a user's prose are no literal
                name = ast.literal_eval(literal)
            if requires_public:
                return name not in self._public_names
            return name in self._private_names

        def redact_list(match: re.Match[str]) -> str:
            if all(map(is_private, re.findall(_LITERAL, match[0]))):
                return WITHHELD
            return re.sub(_LITERAL, lambda m: WITHHELD if is_private(m[0]) else m[0], match[0])

        return re.sub(_LIST, redact_list, text)

    def _redact_phrases(self, text: str) -> str:
        """Replace each longest run of tokens that is a distinctive name, if it is private."""
        spans = [match.span() for match in _TOKEN.finditer(text)]
        parts, position = [], 0
        for number, (start, _) in enumerate(spans):
            ends = [
                end
                for _, end in spans[number : number + self._max_phrase_length]
                if end - start <= self._max_phrase_length
                and text[start:end] in self._names
                and _is_distinctive(text[start:end])
            ]
            if ends and start >= position:
                name = text[start : ends[-1]]
                parts += [text[position:start], name if name in self._public_names else WITHHELD]
                position = ends[-1]
        return "".join(parts) + text[position:]

    def _redact_file_name(self, match: re.Match[str]) -> str:
        word = match[0]
        is_file = _PATH.fullmatch(word) or _SCAN_FILE.fullmatch(word)
        return WITHHELD if is_file and word not in self._public_names else word
