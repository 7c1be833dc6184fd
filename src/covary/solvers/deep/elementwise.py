"""The compiled elementwise operations of a perceptron's training step, in float32.

They call `np.divide`, because Numba's check for a zero divisor in `/` prevents vectorisation.
"""

import numpy as np

from covary.linalg.column_chunks import Float32Array
from covary.solvers.compilation import compile_kernel

_ONE, _SATURATION_INPUT = np.float32(1), np.float32(20)
_SQUARING_COUNT = 5
_EXPONENT_SCALE = np.float32(-(0.5**_SQUARING_COUNT))
_TAYLOR_FACTORS = tuple(np.float32(1 / order) for order in range(6, 0, -1))


@compile_kernel
def _compute_sigmoid(value: np.float32) -> np.float32:
    """Return the logistic function within 2e-6, from a power of a Taylor polynomial of exp.

    Unlike `np.exp`, this is vectorised.
    """
    exponent = _EXPONENT_SCALE * min(max(value, -_SATURATION_INPUT), _SATURATION_INPUT)
    power = _ONE
    for factor in _TAYLOR_FACTORS:
        power = _ONE + factor * exponent * power
    for _ in range(_SQUARING_COUNT):
        power *= power
    return np.divide(_ONE, _ONE + power)


@compile_kernel
def apply_silu(values: Float32Array, biases: Float32Array) -> Float32Array:
    """Overwrite `values` with the SiLU of `values` plus `biases`, and return its derivatives."""
    derivatives = np.empty_like(values)
    for row in range(values.shape[0]):
        for unit in range(values.shape[1]):
            value = values[row, unit] + biases[unit]
            sigmoid = _compute_sigmoid(value)
            values[row, unit] = value * sigmoid
            derivatives[row, unit] = sigmoid + value * sigmoid * (_ONE - sigmoid)
    return derivatives


@compile_kernel
def apply_chain_rule(
    gradients: Float32Array, derivatives: Float32Array, sums: Float32Array
) -> None:
    """Multiply `gradients` by `derivatives` in place, and store their column sums in `sums`."""
    for unit in range(len(sums)):
        sums[unit] = 0
    for row in range(gradients.shape[0]):
        for unit in range(gradients.shape[1]):
            gradient = gradients[row, unit] * derivatives[row, unit]
            gradients[row, unit] = gradient
            sums[unit] += gradient


@compile_kernel
def apply_adamw(
    weights: Float32Array,
    gradients: Float32Array,
    first_moments: Float32Array,
    second_moments: Float32Array,
    averages: Float32Array,
    coefficients: Float32Array,
) -> None:
    """Update the moments, the `weights` and their `averages` in place."""
    first_rate, second_rate, step_size, epsilon, decay_factor, averaging_weight = coefficients
    for i in range(len(weights)):
        gradient = gradients[i]
        first = first_moments[i] + first_rate * (gradient - first_moments[i])
        second = second_moments[i] + second_rate * (gradient * gradient - second_moments[i])
        weight = decay_factor * weights[i] - np.divide(step_size * first, np.sqrt(second) + epsilon)
        first_moments[i], second_moments[i], weights[i] = first, second, weight
        averages[i] += averaging_weight * (weight - averages[i])
