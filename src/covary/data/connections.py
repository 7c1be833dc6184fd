"""The pairs of views that a model relates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any, Self

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.per_view import check_view_names

Pair = tuple[str, str]


@dataclass(frozen=True)
class ConnectionGraph:
    """The connected views. Objectives and correlations aggregate over `pairs`, in view order."""

    views: tuple[str, ...]
    pairs: tuple[Pair, ...]

    @classmethod
    def from_connections(cls, views: Iterable[str], connections: Any = None) -> Self:
        """Connect all pairs (None), all views to one named view, or the listed pairs."""
        names = tuple(views)
        if connections is None:
            return cls(names, tuple(combinations(names, 2)))
        if isinstance(connections, str):
            connections = [(connections, view) for view in names if view != connections]
        if not isinstance(connections, list | tuple) or not all(map(_is_pair, connections)):
            raise InputError(
                "connections must be the name of the view that all others connect to, or pairs of "
                f"two views, as in [['mri', 'scores'], ['eeg', 'mri']], not {connections!r}."
            )
        check_view_names("connections", chain.from_iterable(connections), names)
        requested = set(map(frozenset, connections))
        graph = cls(names, tuple(p for p in combinations(names, 2) if frozenset(p) in requested))
        connected = {names[0]}
        for _ in names:
            connected.update(*(pair for pair in graph.pairs if connected.intersection(pair)))
        if unlinked_views := [view for view in names if view not in connected]:
            raise InputError(
                f"No connections lead from {names[0]!r} to {format_list(unlinked_views)}. Connect "
                "them, or analyse them separately."
            )
        return graph

    @property
    def index_pairs(self) -> list[tuple[int, int]]:
        """The pairs as indices into `views`."""
        return [(self.views.index(a), self.views.index(b)) for a, b in self.pairs]

    @property
    def is_complete(self) -> bool:
        """Whether every view is connected to every other."""
        return 2 * len(self.pairs) == len(self.views) * (len(self.views) - 1)

    def get_neighbors(self, view: str) -> list[str]:
        """Return the views that are connected to `view`."""
        return [a if b == view else b for a, b in self.pairs if view in (a, b)]

    def average_neighbor_scores(self, scores: Mapping[str, Any], view: str) -> Any:
        """Return the mean of the `scores` of the neighbours of `view`, which must share a scale."""
        first, *rest = (scores[name] for name in self.get_neighbors(view))
        return sum(rest, first) / (1 + len(rest))

    def partition_views(self) -> list[list[str]]:
        """Return groups of views with no connection inside a group.

        The views of a group may be related under the null, so they are permuted together.
        """
        view_groups: list[list[str]] = []
        for view in self.views:
            neighbors = set(self.get_neighbors(view))
            if (
                match := next((group for group in view_groups if neighbors.isdisjoint(group)), None)
            ) is None:
                view_groups.append([view])
            else:
                match.append(view)
        return view_groups

    @property
    def is_separable(self) -> bool:
        """Whether all pairs across the groups of `partition_views` are connected, as in a star."""
        sizes = [len(group) for group in self.partition_views()]
        return len(self.pairs) == sum(a * b for a, b in combinations(sizes, 2))


def _is_pair(pair: object) -> bool:
    if not (isinstance(pair, list | tuple) and all(isinstance(view, str) for view in pair)):
        return False
    return len(pair) == len(set(pair)) == 2
