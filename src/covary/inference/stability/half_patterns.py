"""Pair the weights or loadings of the two halves of each split, without storing streamed ones."""

import numpy as np

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_host
from covary.fitting.mode_arrays import StreamedArray, iterate_chunks
from covary.solvers.mode_matching import factor_pattern_gram


def pair_halves(patterns: Array, split_count: int, is_centered: bool = False) -> list[Floats]:
    """Return the first and the second halves' patterns, each (variants, splits, rows, modes).

    `patterns` are those of `DrawBatch.from_halves`. With `is_centered`, their means over the
    features are removed. A streamed array becomes a few rows with the same inner products.
    """
    if not isinstance(patterns, StreamedArray):
        patterns = copy_to_host(patterns)
        if is_centered:
            patterns = patterns - patterns.mean(axis=1, keepdims=True)
        return list(patterns.reshape(-1, 2, split_count, *patterns.shape[1:]).swapaxes(0, 1))
    gram: Array = 0.0
    sums: Array = 0.0
    feature_count = 0
    for _, chunk in iterate_chunks(patterns):
        xp, (_, mode_count, width) = get_namespace(chunk), chunk.shape
        halves = xp.reshape(chunk, (-1, 2, split_count, mode_count, width))
        pairs = xp.empty(
            (halves.shape[0], split_count, 2 * mode_count, width),
            dtype=xp.float64,
            device=chunk.device,
        )
        pairs[..., :mode_count, :] = halves[:, 0, ...]
        pairs[..., mode_count:, :] = halves[:, 1, ...]
        gram += pairs @ pairs.mT
        if is_centered:
            sums += xp.sum(pairs, axis=-1, keepdims=True)
        feature_count += width
    if is_centered:
        gram -= sums * sums.mT / feature_count
    return factor_pattern_gram(np.asarray(copy_to_host(gram)))
