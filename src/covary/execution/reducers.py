"""Reducers, which combine the outputs of consecutive batches into the result of a run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


class Reducer(ABC):
    """A stateless reduction. Checkpoints store its state: arrays in built-in containers."""

    is_checkpointable: bool = True

    @abstractmethod
    def create_state(self) -> Any:
        """Return the state before the first batch."""

    @abstractmethod
    def merge_output(self, state: Any, output: Any) -> None:
        """Merge the `output` of the next batch into `state`, in place."""

    def compute_result(self, state: Any) -> Any:
        """Return the result of the run from its final `state`."""
        return state


@dataclass(frozen=True)
class ListReducer(Reducer):
    """Return the list of outputs. Set `is_checkpointable=False` if they hold arbitrary objects."""

    is_checkpointable: bool = True

    def create_state(self) -> list[Any]:
        return []

    def merge_output(self, state: list[Any], output: Any) -> None:
        state.append(output)


class Concatenation(ListReducer):
    """Concatenate the outputs, which are arrays or dicts of arrays, along their batch axis."""

    def compute_result(self, state: list[Any]) -> Any:
        return concatenate_outputs(state)


class Summation(Reducer):
    """Sum large arrays, so that memory does not grow with the number of resamples.

    Each output is a pair: a dict of arrays to sum, and a small value to append to a list. The
    result is the dict of sums and that list.
    """

    def create_state(self) -> tuple[dict[Any, Any], list[Any]]:
        return {}, []

    def merge_output(self, state: Any, output: tuple[dict[Any, Any], Any]) -> None:
        (sums, small_values), (arrays, small_value) = state, output
        while arrays:  # popping releases each array once it is added
            key, values = arrays.popitem()
            sums[key] = np.add(sums.get(key, 0.0), values, out=sums.get(key))
        small_values.append(small_value)


def concatenate_outputs(outputs: Sequence[Any]) -> Any:
    """Concatenate arrays, or dicts of arrays with equal keys, along the first axis."""
    if isinstance(outputs[0], dict):
        return {key: np.concatenate([output[key] for output in outputs]) for key in outputs[0]}
    return np.concatenate(outputs)
