"""Sequential tests of canonical correlations that need no resampling."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc, gammaincc

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.core.errors import InputError
from covary.core.results import Result, build_mode_index
from covary.core.validation import validate_choice
from covary.fitting.wrappers import get_tags
from covary.linalg.regression import residualize_columns
from covary.solvers.null_statistics.largest_root import compute_largest_root_tail
from covary.solvers.null_statistics.stepwise import compute_lawley_correction

Statistic = Literal["robust", "wilks", "bartlett", "pillai", "hotelling_lawley", "roy"]

_MIN_SKEWNESS = 0.01
_MIN_ROY_P = 1e-7
"""The accuracy of the exact distribution of Roy's root. Smaller p-values are reported as this."""


@dataclass(frozen=True, repr=False, eq=False)
class ParametricResult(Result):
    """The outcome of `parametric_test`."""

    statistic: str
    table: pd.DataFrame
    """By mode: the statistic, the parameters of its null distribution, and p."""

    @property
    def p_values(self) -> Floats:
        """(modes,): the p that this mode and all later ones are zero. Stop at the first above α."""
        return self.table["p"].to_numpy()

    def to_frame(self) -> pd.DataFrame:
        return self.table.reset_index()

    def _format_title(self) -> str:
        if self.statistic == "robust":
            return "Sequential parametric test (Pillai's trace), allowing for unequal variances"
        return f"Sequential parametric test ({self.statistic}), assuming Gaussian data"


def parametric_test(model: Any, statistic: Statistic = "robust") -> ParametricResult:
    """Test the modes of a fitted `CCA` without resampling. The rows must be independent.

    Parameters
    ----------
    model : fitted CCA
    statistic : "robust", "wilks", "bartlett", "pillai", "hotelling_lawley" or "roy"
        "robust" compares Pillai's trace with the first three moments of its sign-flip null, and is
        valid when the noise differs between subjects. The others are R's classical tests, which
        assume Gaussian rows of equal variance. "wilks" uses Rao's F, and "bartlett" the chi-square
        for the same statistic. Roy's p is exact. The F bound that R prints for it is too small, and
        is given as `p_lower_bound`.

    Examples
    --------
    >>> import covary
    >>> from sklearn.datasets import load_linnerud
    >>> model = covary.CCA().fit(*load_linnerud(return_X_y=True))
    >>> parametric_test(model, "wilks").p_values.round(4)
    array([0.0635, 0.9491, 0.7748])
    """
    validate_choice("statistic", statistic, get_args(Statistic))
    if not get_tags(model).is_spectral or not hasattr(model, "canonical_roots_"):
        raise InputError(
            "parametric_test takes a fitted CCA, as in CCA().fit(data). For other models, use "
            "permutation_test."
        )
    if model.parametric_unsupported_reason_:
        raise InputError(
            f"A parametric test would not be valid: {model.parametric_unsupported_reason_}. Use "
            "permutation_test."
        )
    p, q = model.rank_.values()
    if statistic == "robust":
        columns = _test_against_moments(model)
    else:
        with np.errstate(divide="ignore"):  # a correlation of 1 has an infinite F, and p = 0
            columns = _run_classical_test(
                statistic, model.canonical_roots_, p, q, model.residual_dof_
            )
    table = pd.DataFrame(columns, build_mode_index(len(model.canonical_roots_)))
    table["p_corrected"] = table["p"].cummax()
    return ParametricResult(statistic, table.iloc[: model.n_components_])


def _test_against_moments(model: Any) -> dict[str, Any]:
    """Return each step's p from the Pearson type III distribution with the stored moments."""
    if isinstance(model._null_moments, str):
        raise InputError(
            f"statistic='robust' does not apply, because {model._null_moments}. Use "
            "permutation_test, or statistic='wilks' if the rows are independent and equally noisy."
        )
    traces = _compute_tail_sums(model.canonical_roots_)
    (means, variances, skewnesses) = model._null_moments.T
    p_rank, q_rank = model.rank_.values()
    correction = compute_lawley_correction(
        model.canonical_roots_, p_rank, q_rank, model.residual_dof_
    )
    means, deviations = means * correction, np.sqrt(variances) * correction
    shapes = 4 / np.maximum(skewnesses, _MIN_SKEWNESS) ** 2
    z = (traces - means) / np.maximum(deviations, 1e-150)
    p = np.where(variances > 0, gammaincc(shapes, np.maximum(0, shapes + z * np.sqrt(shapes))), 1.0)
    return {"statistic": traces, "null_mean": means, "null_sd": deviations, "p": p}


def _compute_tail_sums(values: Floats) -> Floats:
    return np.cumsum(values[::-1])[::-1]


def compute_rao_ratio(
    log_lambda: Floats, p: Any, q: Any, multiplier: float
) -> tuple[Floats, Floats]:
    """Return, for Wilks' Λ, Rao's F times df1 / df2, and df2. df1 is pq."""
    denominator = p**2 + q**2 - 5
    t = np.sqrt(np.where(denominator > 0, ((p * q) ** 2 - 4) / np.maximum(denominator, 1), 1))
    return np.expm1(-log_lambda / t), multiplier * t - p * q / 2 + 1


def _run_classical_test(
    statistic: Statistic, roots: Floats, p: int, q: int, residual_dof: int
) -> dict[str, Any]:
    steps = np.arange(len(roots))
    df2: Any
    a, b, error_dof = p - steps, q - steps, residual_dof - p
    s, df1 = np.minimum(a, b), a * b
    log_lambda, multiplier = _compute_tail_sums(np.log1p(-roots)), residual_dof - (p + q + 1) / 2
    if statistic == "bartlett":
        chi_square = -multiplier * log_lambda
        value = np.exp(log_lambda)
        return {
            "statistic": value,
            "chi_square": chi_square,
            "df": df1,
            "p": chdtrc(df1, chi_square),
        }
    if statistic == "wilks":
        value, (ratio, df2) = np.exp(log_lambda), compute_rao_ratio(log_lambda, a, b, multiplier)
    elif statistic == "pillai":
        value = _compute_tail_sums(roots)
        ratio, df2 = value / (s - value), s * (error_dof - b + s)
    elif statistic == "hotelling_lawley":
        value = _compute_tail_sums(roots / (1 - roots))
        ratio, df2 = value / s, s * (error_dof - b - 1) + 2
    else:
        value = ratio = roots / (1 - roots)
        df1 = np.maximum(a, b)
        df2 = error_dof - df1 + a
    f = ratio * np.where(df2 > 0, df2, np.nan) / df1
    columns = {"statistic": value, "F": f, "df1": df1, "df2": df2, "p": fdtrc(df1, df2, f)}
    if statistic == "roy":
        exact_p = [
            compute_largest_root_tail(roots[k], p - k, q - k, residual_dof - k)
            for k in range(len(roots))
        ]
        columns["p_lower_bound"] = lower_bound = columns["p"]
        columns["p"] = np.where(s == 1, lower_bound, np.maximum(exact_p, _MIN_ROY_P))
    return columns


def compute_partial_f_test(
    values: Floats, reduced_basis: Floats, full_basis: Floats
) -> tuple[Floats, Floats]:
    """Return, for each column, the partial R² of `full_basis` beyond `reduced_basis`, and its p."""
    added_dof = full_basis.shape[1] - reduced_basis.shape[1]
    residual_dof = len(values) - full_basis.shape[1]
    if min(added_dof, residual_dof) < 1:
        return np.zeros(values.shape[1]), np.ones(values.shape[1])
    reduced_rss, full_rss = (
        np.sum(residualize_columns(values, basis) ** 2, axis=0)
        for basis in (reduced_basis, full_basis)
    )
    partial_r2 = np.clip(
        1 - full_rss * compute_inverse_sqrt(reduced_rss, reduced_rss > 0) ** 2, 0, 1 - 1e-12
    ) * (reduced_rss > 0)
    return partial_r2, fdtrc(
        added_dof, residual_dof, partial_r2 / (1 - partial_r2) * residual_dof / added_dof
    )
