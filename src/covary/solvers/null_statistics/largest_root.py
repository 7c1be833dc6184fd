"""The exact null distribution of the largest squared canonical correlation (Roy's root)."""

import numpy as np
import scipy  # it imports a submodule on first use
from numpy.typing import NDArray

_GRID_SIZE = 2001


def compute_largest_root_tail(root: float, p: int, q: int, dof: int) -> float:
    """P(largest r² ≥ root) for independent Gaussian views of p and q columns, to about 1e-7.

    The s = min(p, q) roots x have the density Π w(x_i) Π |x_i - x_j|, with a beta weight w. By de
    Bruijn's identity its integral over [0, root]^s is the Pfaffian of the double integrals of
    sign(y - x) f_i(x) f_j(y), where f_i is w times any polynomial of degree i. Orthonormal f_i keep
    that matrix well-conditioned, and x = sin²(t) removes the poles of w.
    """
    s, sine_power, cosine_power = min(p, q), abs(p - q), dof - p - q
    max_angle = min(np.pi / 2, 1.6 * (np.sqrt(p) + np.sqrt(q) + 8) / np.sqrt(dof))
    root_angle = float(np.arcsin(np.sqrt(np.clip(root, 0, 1))))
    if not 1e-12 < root_angle < max_angle:
        return float(root_angle < max_angle)
    # Two uniform grids, below and above the root.
    angles = np.stack(
        [np.linspace(0, root_angle, _GRID_SIZE), np.linspace(root_angle, max_angle, _GRID_SIZE)]
    )
    spacings = np.array([[root_angle], [max_angle - root_angle]]) / (_GRID_SIZE - 1)
    log_weights = sine_power * np.log(np.sin(angles) + 1e-300) + cosine_power * np.log(
        np.cos(angles)
    )
    functions = _build_orthonormal_functions(
        np.exp(log_weights - log_weights.max()), np.sin(angles) ** 2, spacings, s
    )

    integrals = scipy.integrate.cumulative_simpson(functions, axis=-1, initial=0) * spacings
    integrals[:, 1] += integrals[:, 0, -1:]
    simpson = np.tile([2.0, 4.0], _GRID_SIZE // 2 + 1)[:_GRID_SIZE] / 3
    simpson[[0, -1]] = 1 / 3
    weighted = functions * simpson * spacings
    below, above = (integrals[:, grid] @ weighted[:, grid].T for grid in (0, 1))
    log_mass_below = _compute_log_pfaffian(below, integrals[:, 0, -1])
    log_mass_total = _compute_log_pfaffian(below + above, integrals[:, 1, -1])
    return float(np.clip(-np.expm1(log_mass_below - log_mass_total), 0, 1))


def _build_orthonormal_functions(
    weight: NDArray[np.float64], x: NDArray[np.float64], spacings: NDArray[np.float64], count: int
) -> NDArray[np.float64]:
    functions = np.zeros((count, *weight.shape))
    current = weight
    for degree in range(count):
        previous = functions[max(0, degree - 2) : degree]  # a three-term recurrence
        current = current - np.tensordot(np.tensordot(previous, current * spacings), previous, 1)
        functions[degree] = current / np.sqrt(np.sum(current**2 * spacings))
        current = x * functions[degree]
    return functions


def _compute_log_pfaffian(ordered: NDArray[np.float64], totals: NDArray[np.float64]) -> float:
    skew = ordered - ordered.T
    if len(skew) % 2:
        skew = np.block([[skew, totals[:, None]], [-totals, 0]])
    return float(np.linalg.slogdet(skew)[1]) / 2
