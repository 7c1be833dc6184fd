"""Random streams indexed by resample, so that results do not depend on workers or batch sizes."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

MAX_RESAMPLE_COUNT = 10_000_000


class RandomStream(IntEnum):
    """Stream identifiers, which keep draws with the same seed independent."""

    NULL_TRANSFORMS = 1
    SPLITS = 2
    HALVES = 3
    BOOTSTRAPS = 4
    STARTS = 5
    FOLDS = 6
    CURVES = 7
    SIGNS = 8
    CURVE_BUCKETS = 9
    CURVE_ROTATIONS = 10
    CURVE_BUCKET_ORDERS = 11
    CURVE_BUCKET_SIGNS = 12
    BUCKET_WEIGHTS = 20
    FLIP_BUCKETS = 21
    HADAMARD_ROWS = 22
    RETAINED_FLIPS = 23


def draw_random_words(
    seed: int, stream: RandomStream, batch: range, width: int
) -> NDArray[np.uint64]:
    """Return random words (batch, width). Resample i always uses the same segment of `stream`."""
    generator = np.random.PCG64([int(stream), seed])
    generator.advance(batch.start * width)
    return generator.random_raw((len(batch), width))


def draw_random_signs(
    seed: int, stream: RandomStream, batch: range, count: int
) -> NDArray[np.int8]:
    """Return random values of 1 or -1, (batch, count)."""
    words = draw_random_words(seed, stream, batch, -(-count // 64))
    return 1 - 2 * np.unpackbits(words.astype("<u8").view(np.uint8), axis=1, count=count).view(
        np.int8
    )


def draw_random_orders(
    seed: int, stream: RandomStream, batch: range, classes: NDArray[np.intp]
) -> NDArray[np.int64]:
    """Return unit indices (batch, units), sorted by class and in random order within each class.

    The class, random bits and the index are packed into one word, because a vectorised sort of
    words is faster than a shuffle and handles any number of classes at once.
    """
    unit_count, class_bits = len(classes), int(classes.max()).bit_length()
    index_mask = np.uint64(2 ** (unit_count - 1).bit_length() - 1)
    fixed_bits = np.arange(unit_count, dtype=np.uint64)
    if class_bits:
        fixed_bits |= classes.astype(np.uint64) << np.uint64(64 - class_bits)
    words = draw_random_words(seed, stream, batch, unit_count)
    words &= np.uint64(2 ** (64 - class_bits) - 1) & ~index_mask
    words |= fixed_bits
    words.sort(axis=1)
    words &= index_mask
    return words.view(np.int64)
