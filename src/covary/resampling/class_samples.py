"""Training samples for a marker, with fixed class sizes and at most one subject per group."""

import numpy as np
from numpy.typing import NDArray

from covary.resampling.streams import RandomStream, draw_random_orders, draw_random_words


class ClassSampler:
    """An indexed sequence of samples. `classes` are 0 or 1, and `groups` are codes from 0."""

    def __init__(self, classes: NDArray[np.intp], groups: NDArray[np.intp], seed: int) -> None:
        self._seed, self._classes = seed, classes
        self._members = np.lexsort((classes, groups))
        cell_sizes = np.bincount(2 * groups + classes, minlength=2 * (groups.max() + 1))
        self._cell_sizes = cell_sizes.reshape(-1, 2)
        self._cell_starts = (np.cumsum(cell_sizes) - cell_sizes).reshape(-1, 2)
        self._group_types = 1 + np.sign(self._cell_sizes[:, 1]) - np.sign(self._cell_sizes[:, 0])
        first_count, mixed_count, _ = np.bincount(self._group_types, minlength=3)
        first_count = np.clip(len(self._group_types) // 2, first_count, first_count + mixed_count)
        self.group_counts = np.array([first_count, len(self._group_types) - first_count])[
            : classes.max() + 1
        ]
        """The number of groups per class. Groups with both classes are assigned for balance."""

    def draw_batch(self, batch: range, sizes: tuple[int, ...]) -> NDArray[np.intp]:
        """Return row indices (batch, sum of `sizes`), ordered by class."""
        classes = np.repeat(np.arange(len(sizes)), sizes)
        positions = (
            np.concatenate([np.arange(size) for size in sizes]) + classes * self.group_counts[0]
        )
        if len(self._group_types) == len(self._classes):
            return draw_random_orders(self._seed, RandomStream.SPLITS, batch, self._classes)[
                :, positions
            ]
        group_orders = draw_random_orders(self._seed, RandomStream.FOLDS, batch, self._group_types)
        assigned_classes = np.repeat(np.arange(len(sizes)), self.group_counts)
        selected = draw_random_orders(self._seed, RandomStream.SPLITS, batch, assigned_classes)[
            :, positions
        ]
        cells = np.take_along_axis(group_orders, selected, axis=1), classes
        words = draw_random_words(self._seed, RandomStream.HALVES, batch, len(positions))
        offsets = (words % self._cell_sizes[cells].astype(np.uint64)).astype(np.intp)
        return self._members[self._cell_starts[cells] + offsets]
