"""Cross-validation folds that keep groups intact, for scikit-learn's `cv=`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.validation import validate_count


def assign_folds(orders: NDArray[np.integer], fold_count: int) -> NDArray[np.intp]:
    """Return each group's fold, assigned round-robin along the last axis of `orders`.

    `orders` holds permutations of the groups. If they are sorted by stratum, each stratum is
    divided evenly among the folds.
    """
    folds = np.empty(orders.shape, np.intp)
    np.put_along_axis(folds, orders, np.arange(orders.shape[-1]) % fold_count, axis=-1)
    return folds


class StratifiedGroups(Protocol):
    """The groups that folds keep whole, and the strata among which they are balanced."""

    def group_codes(self) -> NDArray[np.intp]:
        """Return each row's group, numbered from 0."""

    def get_group_strata(self) -> NDArray[np.intp]:
        """Return each group's stratum, numbered from 0."""


class GroupedRows(StratifiedGroups, Protocol):
    """The part of `Views` that determines the folds."""

    @property
    def is_time_series(self) -> bool:
        """Whether the rows are time points."""

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Splitter:
    """Shuffled folds of whole groups, with each stratum divided evenly among them."""

    data: GroupedRows = field(repr=False)
    n_splits: int
    random_state: int

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits

    def split(
        self, X: Any = None, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """Yield the training and test indices of each fold.

        If `X` is a `Views`, it is split by its groups and strata, so that searches can be nested.
        """
        data = X if isinstance(X, type(self.data)) else self.data
        if X is not None and len(X) != len(data):
            raise InputError(f"This splitter is for {len(data)} subjects, but got {len(X)} rows.")
        group_codes, strata = data.group_codes(), data.get_group_strata()
        if validate_count("n_splits", self.n_splits, 2) > len(strata):
            raise InputError(
                f"n_splits={self.n_splits} exceeds the {len(strata)} groups or subjects."
            )
        order = np.lexsort((np.random.default_rng(self.random_state).random(len(strata)), strata))
        folds = assign_folds(order, self.n_splits)[group_codes]
        if data.is_time_series:  # each fold is one contiguous block
            folds = group_codes * self.n_splits // len(strata)
        for fold in range(self.n_splits):
            yield np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)
