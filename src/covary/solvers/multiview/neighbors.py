"""Each subject's exact nearest neighbours, inside and outside its group.

The search is quadratic, since trees do not help with tens of features. Each distance is computed
once in float32, as a lower bound, in a tile that stays in the CPU cache. Only a pair whose bound
could enter one of its subjects' heaps gets its distance in float64. Subjects near the origin are
the likeliest neighbours, so they come first, and the heaps then change less often.
"""

from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import Float32Array
from covary.solvers.compilation import compile_kernel

_TILE_SIZE = 512
_FLAGS_PER_WORD = 8
_UNDERFLOW_MARGIN = 1e-30


@compile_kernel
def _replace_farthest(
    distances: Floats,
    indices: NDArray[np.intp],
    subject: int,
    pool: int,
    distance: float,
    neighbor: int,
) -> float:
    """Replace the root of the max-heap at `subject` and `pool`. Return the new root's distance."""
    node, size = 0, distances.shape[2]
    while 2 * node + 1 < size:
        left, right = 2 * node + 1, min(2 * node + 2, size - 1)
        child = left + (distances[subject, pool, right] > distances[subject, pool, left])
        if distances[subject, pool, child] <= distance:
            break
        distances[subject, pool, node] = distances[subject, pool, child]
        indices[subject, pool, node], node = indices[subject, pool, child], child
    distances[subject, pool, node], indices[subject, pool, node] = distance, neighbor
    return float(distances[subject, pool, 0])


@compile_kernel
def _compute_squared_distance(points: Floats, i: int, j: int) -> float:
    total = 0.0
    for axis in range(points.shape[1]):
        total += (points[i, axis] - points[j, axis]) ** 2
    return total


@compile_kernel
def _merge_tile(
    bounds: Float32Array,
    row_start: int,
    column_start: int,
    points: Floats,
    group_codes: NDArray[np.int32],
    limits: Float32Array,
    distances: Floats,
    indices: NDArray[np.intp],
) -> None:
    """Offer each pair in a tile to both subjects' heaps, unless its lower bound excludes it.

    `limits` (2, subjects) holds the distance of each heap's root.
    """
    columns = slice(column_start, column_start + bounds.shape[1])
    codes, inner_limits, outer_limits = group_codes[columns], limits[0, columns], limits[1, columns]
    flags = np.zeros(_TILE_SIZE, np.uint8)
    words, candidates = flags.view(np.uint64), np.zeros(_TILE_SIZE + 1, np.intp)
    for row in range(bounds.shape[0]):
        i = row_start + row
        code, inner_limit, outer_limit = group_codes[i], limits[0, i], limits[1, i]
        for column in range(bounds.shape[1]):  # without branches, so that it is vectorised
            inner = max(inner_limit, inner_limits[column])
            outer = max(outer_limit, outer_limits[column])
            flags[column] = bounds[row, column] <= (inner if codes[column] == code else outer)
        # A call inside this loop would make Numba count references in each iteration.
        candidate_count = 0
        for word in range(len(words)):
            if words[word]:
                for column in range(word * _FLAGS_PER_WORD, (word + 1) * _FLAGS_PER_WORD):
                    candidates[candidate_count] = column_start + column
                    candidate_count += flags[column] & (column_start + column > i)
        for candidate in range(candidate_count):
            j = candidates[candidate]
            distance, pool = _compute_squared_distance(points, i, j), int(group_codes[j] != code)
            for subject, neighbor in ((i, j), (j, i)):
                if distance < distances[subject, pool, 0]:
                    limits[pool, subject] = _replace_farthest(
                        distances, indices, subject, pool, distance, neighbor
                    )


def _build_bound_factors(points: Floats) -> tuple[Float32Array, Float32Array]:
    """Return two tables whose float32 product is at most the squared distances of `points`.

    The squared norms are reduced by the worst-case rounding error of that product.
    """
    relative_error = (points.shape[1] + 16) * float(np.finfo(np.float32).eps)
    squared_norms = (1 - relative_error) * np.vecdot(points, points) - _UNDERFLOW_MARGIN
    left, right = np.ones((2, len(points), points.shape[1] + 2), np.float32)
    left[:, :-2], left[:, -2] = points, squared_norms
    right[:, :-2], right[:, -1] = -2 * left[:, :-2], squared_norms
    return left, right


def find_nearest_neighbors(
    points: Floats, group_codes: NDArray[np.intp], neighbor_count: int
) -> NDArray[np.intp]:
    """Return (subjects, 2, neighbours): unordered indices in the subject's group, then in others.

    A subject is its own nearest neighbour. The index is -1 where there are too few candidates.
    """
    exponent = np.frexp(np.abs(points).max(initial=0))[1]  # a power of 2 scales without rounding
    n, points = len(points), np.ldexp(points, -exponent, dtype=float, order="C")
    order = np.argsort(np.vecdot(points, points), kind="stable")
    points, group_codes = points[order], group_codes[order]
    distances = np.full((n, 2, min(neighbor_count, n)), np.inf)
    indices = np.full(distances.shape, -1)
    distances[:, 0, -1], indices[:, 0, -1] = -np.inf, np.arange(n)
    limits, codes = distances[..., 0].T.astype(np.float32, order="C"), group_codes.astype(np.int32)
    left, right = _build_bound_factors(points)
    for i, j in combinations_with_replacement(range(0, n, _TILE_SIZE), 2):
        bounds = left[i : i + _TILE_SIZE] @ right[j : j + _TILE_SIZE].T
        _merge_tile(bounds, i, j, points, codes, limits, distances, indices)
    return np.append(order, -1)[indices[np.argsort(order)]]
