"""The compiled loops of the corrections. Importing this module imports Numba."""

from typing import Any

import numpy as np

from covary.solvers.compilation import compile_kernel


@compile_kernel
def update_step_maxima(maxima: Any, values: Any, steps: Any) -> None:
    """Raise `maxima` (resamples, steps) to the absolute `values` of each step's columns."""
    for resample in range(values.shape[0]):
        for column in range(values.shape[1]):
            step = steps[column]
            maxima[resample, step] = max(maxima[resample, step], abs(values[resample, column]))


@compile_kernel
def build_merge_tree(
    values: Any, order: Any, offsets: Any, junctions: Any, junction_count: int
) -> tuple[Any, Any]:
    """Add the features in `order` one at a time, and join the adjacent ones of equal sign.

    Node k is the component that feature `order[k]` forms when it is added. Return each node's
    parent, which is the next node that contains it or -1, and its number of features. `offsets`
    and `junctions` are the CSR arrays of the incidence matrix.
    """
    node_count = len(order)
    parents, sizes = np.full(node_count, -1, np.int32), np.ones(node_count, np.int32)
    links = np.arange(node_count).astype(np.int32)  # the union-find forest
    latest_nodes = links.copy()  # by root of that forest
    junction_nodes = np.full(2 * junction_count, -1, np.int32)
    for node in range(node_count):
        feature, root = order[node], node
        is_negative = 1 if values[feature] < 0 else 0
        for entry in range(offsets[feature], offsets[feature + 1]):
            slot = 2 * junctions[entry] + is_negative
            other = junction_nodes[slot]
            junction_nodes[slot] = node
            if other < 0:
                continue
            while links[other] != other:
                links[other] = links[links[other]]
                other = links[other]
            if other == root:
                continue
            child = latest_nodes[other]
            parents[child] = node
            if sizes[child] >= sizes[node]:
                root, other = other, root
            links[other], latest_nodes[root] = root, node
            sizes[node] += sizes[child]
    return parents, sizes


@compile_kernel
def integrate_extents(heights: Any, parents: Any, sizes: Any) -> Any:
    """Return each node's integral of sqrt(extent) * height² from zero. `heights` decrease."""
    scores = np.empty(len(heights))
    for node in range(len(heights) - 1, -1, -1):
        parent = parents[node]
        base, lower = (scores[parent], heights[parent]) if parent >= 0 else (0.0, 0.0)
        scores[node] = base + np.sqrt(sizes[node]) * (heights[node] ** 3 - lower**3) / 3
    return scores


@compile_kernel
def sum_components(weights: Any, parents: Any) -> Any:
    """Return, for each node, the sum of `weights` over its whole connected component."""
    sums = weights.copy()
    for node in range(len(sums)):
        if parents[node] >= 0:
            sums[parents[node]] += sums[node]
    for node in range(len(sums) - 1, -1, -1):
        if parents[node] >= 0:
            sums[node] = sums[parents[node]]
    return sums
