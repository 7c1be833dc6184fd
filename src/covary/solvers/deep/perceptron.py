"""The default network in NumPy: a multilayer perceptron with SiLU activations."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import Float32Array
from covary.solvers.deep.training import (
    ADAM_EPSILON,
    FIRST_MOMENT_DECAY,
    SECOND_MOMENT_DECAY,
    NetworkState,
    TrainingOptions,
)

_CHUNK_ROW_COUNT = 256
_MAX_INPUT, _MAX_EXPONENT = 1e30, 80
"""Larger values could overflow in float32."""

type Layer = tuple[Float32Array, Float32Array]
"""The weights, (inputs, outputs), and the biases."""


def initialize_perceptron(widths: Sequence[int], rng: np.random.Generator) -> NetworkState:
    """Return random weights for layers of `widths`, from the inputs to the outputs."""
    return _build_state(
        [
            (rng.normal(0, inputs**-0.5, (outputs, inputs)).T, rng.normal(0, 0.5, outputs))
            for inputs, outputs in pairwise(widths)
        ]
    )


def _build_state(layers: Sequence[tuple[NDArray[np.floating], ...]]) -> NetworkState:
    return {
        f"{2 * index}.{name}": array.T.astype(np.float32, order="C")
        for index, layer in enumerate(layers)
        for name, array in zip(("weight", "bias"), layer, strict=True)
    }


def get_layers(state: NetworkState) -> list[Layer]:
    """Return the layers of a perceptron's `state`, without copying."""
    arrays = list(state.values())
    return [(weights.T, biases) for weights, biases in zip(arrays[::2], arrays[1::2], strict=True)]


def apply_perceptron(state: NetworkState, values: Floats, dtype: type = float) -> Floats:
    """Return the outputs for `values`. In float32, their rounding depends on the other rows."""
    outputs = []
    layers: list[Any] = [[array.astype(dtype) for array in layer] for layer in get_layers(state)]
    for rows in np.array_split(values, 1 + len(values) // _CHUNK_ROW_COUNT):
        chunk: Floats = rows.clip(-_MAX_INPUT, _MAX_INPUT).astype(dtype)
        for index, (weights, biases) in enumerate(layers):
            if index:  # SiLU
                chunk /= 1 + np.exp(np.minimum(-chunk, _MAX_EXPONENT))
            chunk = chunk @ weights + biases
        outputs.append(chunk)
    return np.vstack(outputs, dtype=float)


class PerceptronSet:
    """A `NetworkSet` with a closed-form backward pass, and all weights in one array.

    At the default widths, PyTorch's overhead would take longer than the arithmetic.
    """

    def __init__(
        self, states: Sequence[NetworkState], tables: Sequence[Floats], settings: TrainingOptions
    ) -> None:
        from covary.solvers.deep import elementwise  # Numba is slow to import

        self._kernels, self._settings, self._step_count = elementwise, settings, 0
        self._tables = [np.ascontiguousarray(table, np.float32) for table in tables]
        networks = list(map(get_layers, states))
        weights = np.concatenate(
            [array.ravel() for layers in networks for layer in layers for array in layer]
        )
        gradients, first_moments, second_moments = np.zeros((3, len(weights)), np.float32)
        averages = weights.copy()
        self._optimizer_arrays = weights, gradients, first_moments, second_moments, averages
        self._networks, self._gradients, self._averaged_networks = (
            _split_layers(values, networks) for values in (weights, gradients, averages)
        )

    def _run_layers(
        self, layers: Sequence[Layer], inputs: Float32Array
    ) -> tuple[list[Float32Array], list[Float32Array]]:
        """Return each layer's inputs and then the outputs, and the activations' derivatives."""
        activations, derivatives = [inputs], []
        for weights, biases in layers[:-1]:
            activations.append(activations[-1] @ weights)
            derivatives.append(self._kernels.apply_silu(activations[-1], biases))
        weights, biases = layers[-1]
        return [*activations, activations[-1] @ weights + biases], derivatives

    def run_forward_pass(self, rows: NDArray[np.intp]) -> list[Floats]:
        self._forward_passes = [
            self._run_layers(layers, table.take(rows, axis=0))
            for layers, table in zip(self._networks, self._tables, strict=True)
        ]
        return [activations[-1].astype(float) for activations, _ in self._forward_passes]

    def update_weights(self, loss_gradients: Sequence[Floats], averaging_weight: float) -> None:
        for view, loss_gradient in enumerate(loss_gradients):
            self._run_backward_pass(view, loss_gradient.astype(np.float32))
        self._step_count += 1
        learning_rate = self._settings.learning_rate
        second_correction = (1 - SECOND_MOMENT_DECAY**self._step_count) ** 0.5
        coefficients = [
            1 - FIRST_MOMENT_DECAY,
            1 - SECOND_MOMENT_DECAY,
            learning_rate * second_correction / (1 - FIRST_MOMENT_DECAY**self._step_count),
            ADAM_EPSILON * second_correction,
            1 - learning_rate * self._settings.weight_decay,
            averaging_weight,
        ]
        self._kernels.apply_adamw(*self._optimizer_arrays, np.array(coefficients, np.float32))

    def _run_backward_pass(self, view: int, gradient: Float32Array) -> None:
        (activations, derivatives), layer_gradients = (
            self._forward_passes[view],
            self._gradients[view],
        )
        gradient.sum(axis=0, out=layer_gradients[-1][1])
        for index in reversed(range(len(layer_gradients))):
            np.dot(activations[index].T, gradient, out=layer_gradients[index][0])
            if index:
                gradient = np.dot(gradient, self._networks[view][index][0].T)
                self._kernels.apply_chain_rule(
                    gradient, derivatives[index - 1], layer_gradients[index - 1][1]
                )

    def compute_averaged_outputs(self, rows: NDArray[np.intp]) -> list[Floats]:
        chunks = np.array_split(rows, 1 + len(rows) // _CHUNK_ROW_COUNT)
        return [
            np.vstack([self._run_layers(layers, table[chunk])[0][-1] for chunk in chunks])
            for layers, table in zip(self._averaged_networks, self._tables, strict=True)
        ]

    def copy_averaged_states(self) -> list[NetworkState]:
        return list(map(_build_state, self._averaged_networks))


def _split_layers(values: Float32Array, networks: Sequence[Sequence[Layer]]) -> list[list[Layer]]:
    """Return consecutive parts of the flat array `values`, in the shapes of `networks`."""
    sizes = [array.size for layers in networks for layer in layers for array in layer]
    parts = iter(np.split(values, np.cumsum(sizes)))
    return [
        [(next(parts).reshape(weights.shape), next(parts)) for weights, _ in layers]
        for layers in networks
    ]
