"""`required_sample_size`: the number of subjects that a study requires."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, exp, log, sqrt
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.results import Result
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.data.views import Views
from covary.execution import resampling_job
from covary.sample_size.pilot import Pilot, analyze_pilot
from covary.sample_size.simulated_studies import ERROR_NAMES, StudySimulator

_MAX_FEATURE_COUNT, _MAX_SUBJECT_COUNT, _MAX_STUDY_COUNT = 1_000, 10**9, 100_000
_DEFAULT_STUDY_COUNT, _POWER_FACTOR = 200, 10
_SHORTCUT_COEFFICIENTS = {
    "cca": (0.10586, 2.18448, 1.17685, 0.56032),
    "pls": (0.03941, 1.66941, 1.43295, 0.82360),
}


@dataclass(frozen=True, repr=False, eq=False)
class PlanResult(Result):
    """The outcome of `required_sample_size`."""

    sizes: dict[str, int]
    """For `power`, and for a small error in the `correlation`, `weights`, `scores`, `loadings`."""
    curve: pd.DataFrame
    """By size: the power, each error, and the mean in-sample and held-out correlations."""
    studies: StudySimulator
    """The assumptions of the simulated studies."""
    power: float
    tolerance: float
    pilot: Pilot | None
    n_resamples: int
    seed: int

    @property
    def correlation(self) -> float:
        """The population correlation that was planned for."""
        return self.studies.correlation

    @property
    def shortcut(self) -> int | None:
        """Helmer et al.'s fitted formula for all five goals, at power 0.9 and tolerance 0.1.

        None outside the 5 to 127 features per view that it was fitted for.
        """
        studies = self.studies
        if not all(4 < count < 128 for count in studies.features):
            return None
        terms = (1, -log(studies.correlation), log(sum(studies.features)), abs(sum(studies.decay)))
        return round(exp(np.dot(_SHORTCUT_COEFFICIENTS[studies.method], terms)))

    def to_frame(self) -> pd.DataFrame:
        """`goal, target, size`."""
        targets = [self.power if goal == "power" else self.tolerance for goal in self.sizes]
        return pd.DataFrame(
            {"goal": list(self.sizes), "target": targets, "size": self.sizes.values()}
        )

    def _format_title(self) -> str:
        method, (p, q) = self.studies.method.upper(), self.studies.features
        return (
            f"Subjects needed for {method} of {p} x {q} features, if the population correlation "
            f"is {self.correlation:.3g} (seed {self.seed})"
        )


@resampling_job()
def required_sample_size(
    correlation: float | None = None,
    n_features: Sequence[int] | None = None,
    *,
    method: Literal["cca", "pls"] | None = None,
    decay: float | Sequence[float] | None = None,
    n_confounds: int | None = None,
    pilot: Views | None = None,
    model: Any = None,
    power: float = 0.9,
    tolerance: float = 0.1,
    n_resamples: int | None = None,
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> PlanResult:
    """Return the numbers of independent subjects required to detect a mode and to estimate it.

    They come from simulated Gaussian studies with one mode. Detection requires far fewer subjects
    than accurate weights do, so each goal has a separate size.

    Parameters
    ----------
    correlation : float
        The mode's correlation in the population. Never give an in-sample value, which is too high.
    n_features : two ints
        The views' dimensions, after any PCA.
    method : "cca" or "pls"
    decay : float, or one per view
        A view's i-th principal variance is i ** decay; by default -1.
    n_confounds : int
        The number of confound columns.
    pilot, model : Views, and a CCA or PLS
        Take whatever is not given above from pilot data. The correlation comes from a lower
        bound on the pilot's held-out correlation, conditional on its significance. If that bound
        is zero, `correlation` is required.
    power : float
        The required power of the permutation test at the 5% level.
    tolerance : float
        The limit on the mean relative bias of the in-sample correlation, and on 1 - similarity with
        the true weights, scores and loadings, in the worse view.
    n_resamples : int
        Simulated studies at each size: by default 200, and ten times as many for the power.

    Examples
    --------
    >>> plan = required_sample_size(0.5, (5, 5), random_state=0)
    >>> 90 < plan.sizes["power"] < 115 < plan.sizes["weights"]
    True
    """
    seed = resolve_seed(random_state)
    study_count = validate_count(
        "n_resamples", n_resamples or _DEFAULT_STUDY_COUNT, 10, _MAX_STUDY_COUNT
    )
    _validate_range("power", power, 0.1, 0.999)
    _validate_range("tolerance", tolerance, 0.001, 0.5)
    if model is not None and (pilot is None or method is not None):
        raise InputError("`model` requires `pilot`, and cannot be combined with `method`.")
    validate_choice("method", method, [None, "cca", "pls"])
    pilot_result = None if pilot is None else analyze_pilot(pilot, model, method, seed, n_jobs)
    if pilot_result is None and (correlation is None or n_features is None):
        raise InputError("Give the population correlation and n_features, or pilot data.")
    studies = (
        pilot_result.studies
        if pilot_result
        else StudySimulator(0.5, (1, 1), method or "cca", (-1.0, -1.0), 0, seed)
    )
    if pilot_result and correlation is None:
        _check_feature_count(studies.features)
        correlation = pilot_result.estimate_correlation(n_jobs)
    studies = _override_assumptions(studies, correlation, n_features, decay, n_confounds)

    rows, size = [], studies.min_size
    while True:
        fit_means = studies.summarize_fits(size, study_count, n_jobs)
        rows.append(
            {"size": size, "power": studies.estimate_power(size, study_count, n_jobs), **fit_means}
        )
        if rows[-1]["power"] >= power and max(fit_means[name] for name in ERROR_NAMES) <= tolerance:
            break
        if (size := 2 * size) > _MAX_SUBJECT_COUNT:
            raise InputError(f"Even {_MAX_SUBJECT_COUNT:,} subjects would not be enough.")
    curve = pd.DataFrame(rows)
    sizes = {
        "power": _search_power_size(studies, curve, power, _POWER_FACTOR * study_count, n_jobs)
    }
    sizes |= {name: _interpolate_error_size(curve, name, tolerance) for name in ERROR_NAMES}
    if studies.correlation > 0.7 and pilot_result is None:
        emit_warning("Population correlations above 0.7 are rare. Is this an in-sample value?")
    curve = curve.rename(columns={name: f"{name}_error" for name in ERROR_NAMES})
    return PlanResult(sizes, curve, studies, power, tolerance, pilot_result, study_count, seed)


def _validate_range(name: str, value: Any, minimum: float, maximum: float) -> float:
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise InputError(f"{name} must be a number from {minimum} to {maximum}, not {value!r}.")
    return float(value)


def _check_feature_count(features: Sequence[int]) -> None:
    if sum(features) > _MAX_FEATURE_COUNT:
        raise InputError(
            f"The planner's limit is {_MAX_FEATURE_COUNT:,} features in both views together, not "
            f"{sum(features):,}. Plan for the principal components that you would keep."
        )


def _override_assumptions(
    studies: StudySimulator, correlation: Any, features: Any, decay: Any, n_confounds: Any
) -> StudySimulator:
    overrides: dict[str, Any] = {
        "correlation": _validate_range("correlation", correlation, 0.01, 0.99)
    }
    if features is not None:
        if np.shape(features) != (2,):
            raise InputError(f"n_features must give the sizes of two views, not {features!r}.")
        overrides["features"] = tuple(validate_count("n_features", count) for count in features)
    if decay is not None:
        if np.shape(decay) not in ((), (2,)):
            raise InputError(f"decay must be one number, or one for each view, not {decay!r}.")
        overrides["decay"] = tuple(
            _validate_range("decay", d, -3, 0) for d in np.broadcast_to(decay, 2).tolist()
        )
    if n_confounds is not None:
        overrides["n_confounds"] = validate_count("n_confounds", n_confounds, 0, 10**6)
    _check_feature_count((studies := replace(studies, **overrides)).features)
    return studies


def _interpolate_error_size(curve: pd.DataFrame, name: str, tolerance: float) -> int:
    """Return the size at which the error last crosses `tolerance`, interpolated on log scales."""
    sizes, errors = curve["size"].to_numpy(), curve[name].to_numpy()
    if not len(indices_above := np.flatnonzero(errors > tolerance)):
        return int(sizes[0])
    high, low = np.log(np.maximum(errors[indices_above[-1] :][:2], 1e-3 * tolerance))
    return ceil(sizes[indices_above[-1]] * 2 ** ((high - log(tolerance)) / (high - low)))


def _search_power_size(
    studies: StudySimulator, curve: pd.DataFrame, power: float, study_count: int, n_jobs: int | None
) -> int:
    """Bisect for `power` plus 3 standard errors, to allow for chance and the approximate p."""
    target_power = min(
        power + 3 * sqrt(power * (1 - power) / studies.count_populations(study_count)),
        (1 + power) / 2,
    )
    high = int(curve["size"][curve["power"] >= power].iloc[0])
    low = max(studies.min_size, high // 4) - 1
    while studies.estimate_power(high, study_count, n_jobs) < target_power:
        low, high = high, 2 * high
    while high - low > max(1, 0.01 * high):
        middle = max(low + 1, int(sqrt(low * high)))
        low, high = (
            (low, middle)
            if studies.estimate_power(middle, study_count, n_jobs) >= target_power
            else (middle, high)
        )
    return high
