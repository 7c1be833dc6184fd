"""The phrases that the reports and the terminal share."""

from collections.abc import Iterable, Mapping
from itertools import groupby

from covary.core.formatting import format_count, format_enumeration, format_p_relation
from covary.data.alignment.visits import GroupOrigin
from covary.data.longitudinal.analysis import SUBJECT, VISIT
from covary.data.row_metadata import STRATUM
from covary.data.views import Views
from covary.io.subjects.namespaces import has_family_word
from covary.report.privacy import list_public_levels

_ADDED_CONFOUND_NAMES: dict[object, str] = {
    STRATUM: "the strata",
    SUBJECT: "the subject",
    VISIT: "the visit",
}


def _format_ranges(numbers: list[int]) -> list[str]:
    """Abbreviate consecutive numbers, so that [1, 2, 3, 5] gives ["1 to 3", "5"]."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return [s for run in runs for s in ([f"{run[0]} to {run[-1]}"] if run[2:] else map(str, run))]


def format_mode_subject(numbers: Iterable[int]) -> str:
    """Return a sentence's subject and verb, such as "Mode 1 is" or "Modes 1 to 3 are"."""
    modes = list(numbers)
    return (
        f"Mode {modes[0]} is"
        if len(modes) == 1
        else f"Modes {format_enumeration(_format_ranges(modes))} are"
    )


def format_percentage(fraction: float, max_decimal_count: int = 1) -> str:
    """Return a percentage that is rounded down, so that 94.96% is never shown as 95%."""
    scale = 10**max_decimal_count
    return f"{int(fraction * (100 * scale) + 1e-9) / scale:g}%"


def format_measurement(value: float, decimal_count: int) -> str:
    """Format `value` with a Unicode minus sign and no negative zero, or NaN as a dash."""
    return "–" if value != value else f"{value:z,.{decimal_count}f}".replace("-", "−")


def describe_minimum_p(minimum_p: float) -> str:
    """Return the methods sentence on the resolution of a resampling test."""
    bound = format_p_relation(minimum_p, minimum_p)
    return f"A statistic that no resample reaches is reported as a bound ({bound})."


def describe_confounds(
    data: Views, view: str, lists_levels: bool = False, is_public: bool = False
) -> list[str]:
    """Return the name of each confound of `view`, with its level count if it is categorical.

    `lists_levels` adds the names of the levels. With `is_public`, levels that identify subjects
    are counted but not named.
    """
    frame, descriptions = data.confounds[view], []
    for name, column in frame.items():
        text = f"confound {name + 1}" if isinstance(name, int) else data.variables.get_name(name)
        text = _ADDED_CONFOUND_NAMES.get(name, text)
        if name == VISIT and column.nunique() == 1:
            text = "the mean change"
        elif name == SUBJECT:
            text += f" ({format_count(column.nunique(), 'level')})"
        elif column.dtype == "category":
            levels = column.cat.remove_unused_categories().cat.categories
            names = list_public_levels(column, data) if is_public else list(levels)
            if 0 < len(names) < len(levels):
                names.append(f"{len(levels) - len(names):,} with few subjects")
            text += f" ({format_count(len(levels), 'level')}"
            text += f": {format_enumeration(names)})" if lists_levels and names else ")"
        descriptions.append(text)
    if view in data.formulas:
        descriptions.append(f"the terms {data.formulas[view]}")
    return descriptions


def describe_added_terms(terms_by_view: Mapping[str, list[str]]) -> list[str]:
    """Return a sentence for each distinct list of confound terms that were added."""
    views_by_terms: dict[tuple[str, ...], list[str]] = {}
    for view, terms in terms_by_view.items():
        views_by_terms.setdefault(tuple(terms), []).append(view)
    return [
        f"Confound terms added for {format_enumeration(views)}: {', '.join(terms)}."
        for terms, views in views_by_terms.items()
        if terms
    ]


def _get_group_name(data: Views) -> str | None:
    """Return the display name of the user's column of groups, or None if it has no name."""
    if data.groups is None or data.group_origin is not GroupOrigin.ARGUMENT:
        return None
    name = data.groups.columns[0]
    is_named = isinstance(name, str) and name.casefold() not in ("group", "groups")
    return data.variables.get_name(name) if is_named else None


def get_group_noun(data: Views) -> str:
    """Return what the `groups` of `data` are: "subjects", "families" or "groups"."""
    if data.has_subject_groups():
        return "subjects"
    return "families" if has_family_word(_get_group_name(data) or "") else "groups"


def format_group_count(data: Views) -> str:
    """Return a phrase such as "152 families", or "12 groups by School"."""
    count, noun, name = len(data.get_group_strata()), get_group_noun(data), _get_group_name(data)
    if noun != "groups":
        return f"{count:,} {noun}"
    return format_count(count, "group") + f" by {name}" * bool(name)


def format_sample_size(data: Views, row_noun: str) -> str:
    """Return a phrase such as "300 subjects in 152 families" or "80 visits of 40 subjects"."""
    size = format_count(len(data), row_noun)
    if data.group_origin is GroupOrigin.ROW_BLOCKS or not data.has_multirow_groups():
        return size
    return f"{size} {'of' if data.has_subject_groups() else 'in'} {format_group_count(data)}"


def describe_inferred_groups(data: Views) -> list[str]:
    """Return a sentence on how visits were related, or on groups that the ids show."""
    if data.visit_analysis:
        return [data.visit_analysis.describe_method()]
    if data.group_origin is not GroupOrigin.IDS or not data.has_multirow_groups():
        return []
    return [
        f"The ids show that the {len(data):,} rows belong to {len(data.get_group_strata()):,} "
        "people, so each person's rows were kept together as a group."
    ]


def format_view_sizes(data: Views) -> str:
    """Return an enumeration of the views, each with its number of features."""
    return format_enumeration(
        f"{data.variables.get_name(view)} ({format_count(len(columns), 'feature')})"
        for view, columns in data.columns.items()
    )
