"""Partial correlations and standardised differences, with cluster-robust confidence intervals."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from covary.backend.arrays import Floats, compute_inverse_sqrt, sum_squares
from covary.fitting.loadings import transform_fisher
from covary.linalg.regression import residualize_columns

EFFECT_NAMES = ("r", "r_low", "r_high", "d", "d_low", "d_high")


def estimate_effect_sizes(
    scores: Floats, outcome: Floats, basis: Floats, groups: NDArray[np.intp], absorbed_dof: int
) -> Floats:
    """Return (columns of `scores`, `EFFECT_NAMES`): r and d, each with its 95% limits.

    `d` is the slope on `outcome` in residual standard deviations. `basis` spans the intercept and
    the confounds. The variances sum influence functions within `groups` and are adjusted for
    leverage (HC3), so they allow unequal variances.
    """
    residuals = residualize_columns(np.column_stack([outcome, scores]), basis)
    squares = sum_squares(residuals, 0)
    inverse_norms = compute_inverse_sqrt(squares, squares > 0)
    y, x = np.hsplit(residuals * inverse_norms, [1])
    r, dof = (y.T @ x)[0], max(1, len(x) - basis.shape[1] - absorbed_dof - 1)
    remainders = np.maximum(1 - r**2, 1e-12)
    errors = (x - r * y) / np.sqrt(remainders)
    slope_factor = np.sqrt(dof) * inverse_norms[0]
    d = slope_factor * r / np.sqrt(remainders)
    leverages = np.minimum(sum_squares(basis, 1)[:, None] + y**2, 0.9)
    # Satterthwaite's approximation: a rare level has about as many degrees of freedom as subjects.
    group_weights = np.bincount(groups, y[:, 0] ** 2)
    effective_dof = np.clip(1 / max(np.sum(group_weights**2), 1e-12) - 1, 1, dof)

    def compute_half_widths(influences: Floats) -> Floats:
        sums = np.zeros((len(group_weights), x.shape[1]))
        np.add.at(sums, groups, influences / (1 - leverages))
        return np.asarray(stdtrit(effective_dof, 0.975) * np.sqrt(sum_squares(sums, 0)))

    z_width = compute_half_widths((x * y - r * (x**2 + y**2) / 2) / remainders)
    d_width = compute_half_widths(slope_factor * y * errors - d * (errors**2 - 1 / len(x)) / 2)
    low, high = (np.tanh(transform_fisher(r) + sign * z_width) for sign in (-1, 1))
    return np.column_stack([r, low, high, d, d - d_width, d + d_width])
