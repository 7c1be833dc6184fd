"""Links between views, as pairs of view indices."""

from collections.abc import Iterable

Link = tuple[int, int]


def get_linked_views(links: Iterable[Link], view: int) -> list[int]:
    """Return the indices of the views that are linked to `view`."""
    return [i + j - view for i, j in links if view in (i, j)]
