"""Parameters that take one value for all views, or a dict by view name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from covary.core.errors import InputError
from covary.core.formatting import suggest_name


def broadcast_to_views(
    name: str, value: Any, views: Sequence[str], default: Any = None
) -> dict[str, Any]:
    """Return the parameter `name` by view. Views that a dict omits get `default`."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(views, value)
    check_view_names(name, value, views)
    return {view: value.get(view, default) for view in views}


def check_view_names(name: str, keys: Iterable[object], views: Sequence[str]) -> None:
    """Raise InputError if the `keys` of the parameter `name` are not all in `views`."""
    for view in keys:
        if view not in views:
            raise InputError(
                f"{name} names {view!r}, which is not a view. {suggest_name(view, views)}"
            )
