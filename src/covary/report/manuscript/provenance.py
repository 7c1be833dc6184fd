"""The methods paragraphs that all commands share: the exclusions and the software."""

import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version

from covary.core.citations.bibliography import format_citation
from covary.core.formatting import format_count, format_enumeration
from covary.core.version import __version__
from covary.data.views import Views
from covary.io.subjects.exclusions import ExclusionReason

_LIBRARIES = {
    "numpy": ("NumPy", "harris2020"),
    "scipy": ("SciPy", "virtanen2020"),
    "pandas": ("pandas", "mckinney2010"),
    "scikit-learn": ("scikit-learn", "pedregosa2011"),
}
"""The display name and the reference of each distribution."""
_MAX_REASON_COUNT, _MAX_VARIABLE_COUNT = 12, 5


def get_versions() -> dict[str, str]:
    """Return the versions of the software that determines the numerical results."""
    libraries = {name: version(name) for name in _LIBRARIES}
    return {"covary": __version__, "python": platform.python_version(), **libraries}


def describe_software(versions: Mapping[str, str]) -> str:
    """Return the paragraph on the software. `versions` has the keys of `get_versions`."""
    libraries = [
        f"{name} {versions[distribution]}{format_citation(key)}"
        for distribution, (name, key) in _LIBRARIES.items()
    ]
    return (
        f"The analysis ran in Python {versions['python']} with {format_enumeration(libraries)}. "
        f"Figures were drawn with Matplotlib {version('matplotlib')}"
        f"{format_citation('hunter2007')}."
    )


def _format_reason(
    reason: ExclusionReason, data: Views, variables_by_table: Mapping[str, Sequence[str]]
) -> str:
    """Return an exclusion reason with display names instead of its file, view or column."""
    if reason.contents_template is None:
        return reason.template.format(data.variables.get_name(reason.name))
    if names := data.variables.get_names(variables_by_table.get(reason.name, ())):
        return reason.contents_template.format(format_enumeration(names, _MAX_VARIABLE_COUNT))
    return reason.text


def describe_exclusions(
    data: Views,
    ids_by_reason: Mapping[ExclusionReason, Sequence[str]],
    excluded_count: int,
    variables_by_table: Mapping[str, Sequence[str]],
) -> str:
    """Return the paragraph on the rows of the input files that were not analysed."""
    total = format_count(len(data) + excluded_count, data.row_noun)
    if not excluded_count:
        return f"The input files held {total}, and none was excluded."
    ids_by_phrase: dict[str, set[str]] = {}  # the files of one view share a phrase
    for reason, row_ids in ids_by_reason.items():
        phrase = _format_reason(reason, data, variables_by_table)
        ids_by_phrase.setdefault(phrase, set()).update(row_ids)
    reasons = sorted(ids_by_phrase.items(), key=lambda item: -len(item[1]))
    count = len(reasons) if len(reasons) <= _MAX_REASON_COUNT else _MAX_REASON_COUNT - 1
    phrases = [f"{phrase} (n = {len(ids):,})" for phrase, ids in reasons[:count]]
    if remaining := reasons[count:]:
        row_count = len(set().union(*(ids for _, ids in remaining)))
        phrases.append(f"{format_count(len(remaining), 'other reason')} (n = {row_count:,})")
    has_overlap = sum(len(ids) for _, ids in reasons) > excluded_count
    return (
        f"Of {total} in the input files, we excluded {excluded_count:,} and analysed "
        f"{len(data):,}. The {'reasons were' if len(phrases) > 1 else 'reason was'}: "
        f"{'; '.join(phrases)}." + f" Some {data.row_noun}s had several reasons." * has_overlap
    )
