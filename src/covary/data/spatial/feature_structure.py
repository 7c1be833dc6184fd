"""Parse the structure of a view's features: their groups, adjacency and visits."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array, issparse

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.validation import validate_choice
from covary.data.columns.labels import find_name_indices
from covary.data.spatial.adjacency import find_adjacent_pairs, find_element_features
from covary.data.spatial.spaces import Space


def _find_feature_indices(
    names: pd.Index, features: pd.Index, parameter_name: str
) -> NDArray[np.intp]:
    """Return the index of each of `features` in `names`, which must include them all."""
    if names.has_duplicates:
        raise InputError(f"{parameter_name} repeats {format_list(names[names.duplicated()], 3)}.")
    if (
        isinstance(features, pd.RangeIndex)
        and len(names) == len(features)
        and not names.isin(features).all()
    ):
        return np.arange(len(features))
    indices = names.get_indexer(features)
    if (indices < 0).any() and ((indices := find_name_indices(names, features)) < 0).any():
        raise InputError(
            f"{parameter_name} lacks the features {format_list(features[indices < 0], 3)}."
        )
    return indices


def _check_length(count: int, features: pd.Index, parameter_name: str) -> None:
    if count != len(features):
        raise InputError(
            f"{parameter_name} is for {count:,} features, but the view has {len(features):,}."
        )


def align_to_features(values: Any, features: pd.Index, parameter_name: str) -> NDArray[np.float64]:
    """Return `values` as floats. The rows of a series or a data frame are matched by name."""
    if isinstance(values, pd.Series | pd.DataFrame):
        values = values.iloc[_find_feature_indices(values.index, features, parameter_name)]
    try:
        return np.array(values, float)
    except (TypeError, ValueError):
        raise InputError(f"{parameter_name} must hold numbers.") from None


def build_membership_matrix(labels: Any, features: pd.Index, view: str) -> csr_array:
    """Return the indicator matrix (features, groups). An unlabelled feature is a separate group."""
    parameter_name = f"groups[{view!r}]"
    if isinstance(labels, Mapping | pd.Series):
        labels = pd.Series(labels)
        labels = labels.iloc[_find_feature_indices(labels.index, features, parameter_name)]
    if np.ndim(labels) != 1:
        raise InputError(
            f"{parameter_name} must be one label for each feature. Groups cannot overlap."
        )
    _check_length(len(labels), features, parameter_name)
    codes = pd.factorize(pd.Series(labels))[0]
    codes[codes < 0] = codes.max() + 1 + np.arange(np.sum(codes < 0))
    return csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


def build_adjacency_matrix(
    graph: Any, features: pd.Index, space: Space | None, view: str
) -> csr_array:
    """Return a symmetric matrix with a zero diagonal. `graph` may specify only one triangle."""
    parameter_name, size = f"graph[{view!r}]", len(features)
    if isinstance(graph, str):
        validate_choice(parameter_name, graph, ["grid", "chain"])
        if graph == "chain":
            pairs = np.array([np.arange(size - 1), np.arange(1, size)])
        elif space is None or space.grid.kind != "volume":
            raise InputError(
                f"{parameter_name} is 'grid', but that view was not read from volumes."
            )
        else:
            pairs = find_adjacent_pairs(
                find_element_features(space, features).reshape(space.grid.shape)
            )
        edges = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (size, size))
        return ((edges + edges.T) > 0).astype(float).tocsr()
    if isinstance(graph, pd.DataFrame):
        rows = graph.columns if isinstance(graph.index, pd.RangeIndex) else graph.index
        graph = graph.iloc[
            _find_feature_indices(rows, features, parameter_name),
            _find_feature_indices(graph.columns, features, parameter_name),
        ]
    if len(shape := np.shape(graph)) != 2 or shape[0] != shape[1]:
        raise InputError(f"{parameter_name} must be a square matrix, 'grid' or 'chain'.")
    _check_length(shape[0], features, parameter_name)
    edges = coo_array(
        graph
        if issparse(graph)
        else align_to_features(np.asarray(graph), features, parameter_name),
        dtype=float,
        copy=True,
    )
    edges.data[edges.row == edges.col] = 0
    edges.eliminate_zeros()
    if not np.isfinite(edges.data).all():
        raise InputError(f"{parameter_name} has missing or infinite entries.")
    if np.all(edges.row < edges.col) or np.all(edges.row > edges.col):
        edges = edges + edges.T
    if abs(edges - edges.T).max() > 1e-6 * abs(edges).max():
        raise InputError(f"{parameter_name} must be symmetric.")
    return ((edges + edges.T) / 2).tocsr()


def _has_constant_difference(names: NDArray[Any]) -> bool:
    """Return whether the first two names of every row differ in the same way."""

    def strip_common_affixes(*pair: str) -> tuple[str, ...]:
        for _ in range(2):  # the prefix, and after reversal the suffix
            prefix_length = sum(1 for _ in takewhile(bool, map(str.__eq__, *pair)))
            pair = tuple(name[prefix_length:][::-1] for name in pair)
        return pair

    return len({strip_common_affixes(*row[:2]) for row in names}) == 1


def parse_visit_columns(visits: Any, features: pd.Index, view: str) -> pd.DataFrame:
    """Return column indices (measures, visits), given a visit count or one pattern per visit."""
    if isinstance(visits, Integral) and int(visits) > 1:
        if len(features) % int(visits):
            raise InputError(
                f"The {len(features):,} columns of {view!r} are not {visits} equal visits."
            )
        indices = np.arange(len(features)).reshape(int(visits), -1).T
        names = features.astype(str).to_numpy()
        if _has_constant_difference(
            names.reshape(-1, int(visits))
        ) and not _has_constant_difference(names[indices]):
            raise InputError(
                f"The visits of {view!r} alternate ({format_list(names, 3)}), and are not in "
                "blocks. Give a pattern for each, as in ['*_baseline', '*_month12']."
            )
        return pd.DataFrame(indices, features[: len(indices)], range(1, int(visits) + 1))
    patterns = list(visits) if isinstance(visits, Sequence) and not isinstance(visits, str) else []
    if len(set(map(str, patterns))) < 2 or any(
        str(pattern).count("*") != 1 for pattern in patterns
    ):
        raise InputError(
            "visits must be a count, or two or more patterns with one * each, such as "
            f"['*_baseline', '*_month12'], not {visits!r}."
        )
    columns_by_visit = {}
    for pattern in patterns:
        match = re.compile("(.+)".join(map(re.escape, pattern.split("*"))), re.IGNORECASE).fullmatch
        columns_by_visit[pattern] = {
            m[1]: n for n, name in enumerate(features) if (m := match(str(name)))
        }
        if not columns_by_visit[pattern]:
            raise InputError(f"No column of {view!r} matches the visit {pattern!r}.")
    table = pd.DataFrame(columns_by_visit)
    for pattern, column in table.items():
        if column.isna().any():
            raise InputError(
                f"The visit {pattern!r} lacks {format_list(table.index[column.isna()])}."
            )
    if (is_invalid := np.bincount(table.to_numpy().ravel(), minlength=len(features)) != 1).any():
        raise InputError(
            f"{format_list(features[is_invalid])} of {view!r} must belong to exactly one visit."
        )
    return table
