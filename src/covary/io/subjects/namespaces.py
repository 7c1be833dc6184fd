"""Compound subject ids: a site or family, and a subject who is numbered within it."""

import re
from collections.abc import Sequence

from covary.data.columns.column_types import is_site_name

_FAMILY_NAME = re.compile(r"fid|(rel)?fam(ily|ilies)?(id)?", re.IGNORECASE)
_NAMESPACE_NAME = re.compile(
    rf"{_FAMILY_NAME.pattern}|(cohort|dataset|study|hospital|clinic|school|household)(id)?"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def has_family_word(name: str) -> bool:
    """Return whether a word of `name`, such as "twin family" or "FamID", denotes a family."""
    return any(map(_FAMILY_NAME.fullmatch, _WORD.findall(name)))


def is_namespace_name(name: str) -> bool:
    """Return whether the column `name` denotes a unit within which subjects can be numbered."""
    return is_site_name(name) or bool(_NAMESPACE_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def qualify_ids(
    ids: Sequence[str | None], namespaces: Sequence[tuple[str, ...]]
) -> list[str | None]:
    """Return ids such as "oslo_17". A row without its namespace has no id."""
    if not namespaces:
        return list(ids)
    return [
        "_".join([*namespace, row_id]) if namespace and row_id else None
        for namespace, row_id in zip(namespaces, ids, strict=True)
    ]
