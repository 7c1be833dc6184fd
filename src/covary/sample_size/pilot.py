"""Estimate a population from pilot data, without relying on their in-sample correlation."""

from dataclasses import dataclass, replace
from math import log, sqrt
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtri
from sklearn.base import clone

from covary.backend.arrays import Floats
from covary.core.diagnostics import resample_context
from covary.core.errors import InputError
from covary.data.spatial.region_rows import check_subject_rows
from covary.data.views import Views, check_views
from covary.estimators.spectral.linear import CCA, PLS
from covary.fitting.arrangement import arrange_data, nest_absorbed_levels
from covary.fitting.wrappers import check_no_cells, get_tags
from covary.inference.holdout import holdout
from covary.inference.permutation import permutation_test
from covary.nulls.distribution import ALPHA
from covary.nulls.missing_values import drop_missing_confounds
from covary.preprocessing.confounds.absorption import count_absorbed_dof
from covary.sample_size.simulated_studies import StudySimulator

CONFIDENCE_LEVEL = 0.95
"""The confidence level of the lower bound that a plan uses, conditional on a significant pilot."""

_MAX_EXTRAPOLATION = 1.5
"""The largest ratio of the planned correlation to that bound.

Where a pilot barely estimates the weights, a small error in the held-out correlation is a large
one in the population correlation.
"""

_TRAIN_FRACTION, _STUDY_COUNT, _BISECTION_COUNT = 0.8, 100, 8


@dataclass(frozen=True)
class Pilot:
    """A pilot's first mode."""

    studies: StudySimulator
    """Simulated studies with the pilot's dimensions and spectra."""
    n_independent: int
    r_train: float
    r_holdout: float
    p: float

    @property
    def r_lower_bound(self) -> float:
        """A lower bound on the held-out correlation, given that the pilot was significant; or 0.

        Cross-validation uses each subject both to fit and to test, which at worst doubles the
        variance of a correlation.
        """
        if self.p >= ALPHA:
            return 0.0
        standard_error = sqrt(2 / max(1, self.n_independent - self.studies.n_confounds - 3))
        z = float(np.arctanh(np.clip(self.r_holdout, 0, 0.999))) / standard_error
        return float(np.tanh(standard_error * compute_conditional_bound(z)))

    def estimate_correlation(self, n_jobs: int | None) -> float:
        """Return the population correlation whose mean held-out correlation is `r_lower_bound`.

        It is at most `_MAX_EXTRAPOLATION` times `r_lower_bound`.
        """
        if self.r_lower_bound < 0.01:
            raise InputError(
                f"The pilot cannot tell its correlation from zero (p = {self.p:.2g}, held-out r = "
                f"{self.r_holdout:.2f}): allowing for the selection of significant pilots, the "
                f"{CONFIDENCE_LEVEL:.0%} lower bound is {self.r_lower_bound:.2f}, and the "
                f"in-sample {self.r_train:.2f} is biased upwards. State "
                "the smallest correlation that you would want to find; the pilot then gives the "
                "shape of the data."
            )
        size = max(self.studies.min_size, round(_TRAIN_FRACTION * self.n_independent))
        low, high = min(self.r_lower_bound, 0.98), min(max(self.r_train, self.r_lower_bound), 0.98)
        for _ in range(_BISECTION_COUNT):
            middle = (low + high) / 2
            r_test = replace(self.studies, correlation=middle).summarize_fits(
                size, _STUDY_COUNT, n_jobs
            )["r_test"]
            low, high = (low, middle) if r_test > self.r_lower_bound else (middle, high)
        return min(low, _MAX_EXTRAPOLATION * self.r_lower_bound)


def compute_conditional_bound(z: float) -> float:
    """Return a lower bound, at least 0, on the mean of a significant unit normal `z`.

    Only significant pilots get a plan, so `z` follows a normal distribution that is truncated at
    the one-sided critical value. The bound is the mean that puts `z` at its `CONFIDENCE_LEVEL`
    quantile.
    """
    critical = ndtri(1 - ALPHA)

    def compute_excess(mean: float) -> float:
        return float(log_ndtr(mean - z) - log_ndtr(mean - critical) - log(1 - CONFIDENCE_LEVEL))

    return 0.0 if compute_excess(0) >= 0 else float(brentq(compute_excess, 0, z))


def analyze_pilot(
    data: Views, model: Any, method: str | None, seed: int, n_jobs: int | None
) -> Pilot:
    """Fit the pilot data, and return their first mode's p-value and held-out correlation."""
    model = (PLS() if method == "pls" else CCA()) if model is None else model
    check_no_cells(model, "required_sample_size")
    check_subject_rows(check_views(data), "required_sample_size")
    data = drop_missing_confounds(model, nest_absorbed_levels(arrange_data(model, data), "auto"))
    names = data.names
    shrinkages = set(model.get_shrinkages(names).values()) if get_tags(model).is_spectral else set()
    if shrinkages not in ({0.0}, {1.0}):
        raise InputError(
            f"A plan simulates CCA or PLS, not {model!r}. Use sample_size_curve, which "
            "subsamples your data with any model."
        )
    fit, is_pls, shapes = model.solve_full_sample(data), shrinkages == {1.0}, []
    for view, fitted_view in fit.train.prepared.views.items():
        uses_all_features = (
            is_pls and fit.train.layout.steps_by_view[view].pca is None
        )  # a wide view has more features than its rank
        dimension_count = (
            np.count_nonzero(fitted_view.scale_factors)
            if uses_all_features
            else fitted_view.axes.rank
        )
        # Absorbed levels lie within the groups, which are the units that a plan counts.
        confound_count = (
            len(data) - 1 - int(fitted_view.residual_dof) - count_absorbed_dof(data, view)
        )
        shapes.append(
            (int(dimension_count), _estimate_decay(fitted_view.axes.variances), confound_count)
        )
    (p, x_decay, x_confound_count), (q, y_decay, y_confound_count) = shapes
    studies = StudySimulator(
        0.5,
        (p, q),
        "pls" if is_pls else "cca",
        (x_decay, y_decay),
        max(x_confound_count, y_confound_count),
        seed,
    )
    options: dict[str, Any] = {"random_state": seed, "n_jobs": n_jobs}
    one_mode_model = clone(model).set_params(n_components=1)
    with resample_context():
        r = float(clone(one_mode_model).fit(data).correlations_[0])
    r_holdout = float(holdout(one_mode_model, data, **options).correlations.mean())
    test = permutation_test(one_mode_model, data, n_resamples=999, **options)
    within_dof = len(data) - max(count_absorbed_dof(data, view) for view in names)
    return Pilot(
        studies,
        min(len(data.get_group_strata()), within_dof),
        r,
        r_holdout,
        float(test.p_values[0]),
    )


def _estimate_decay(variances: Floats) -> float:
    """Return the slope of log variance on log rank, in components that explain half of it."""
    variances = variances[variances > 0]
    count = max(3, 1 + int(np.searchsorted(np.cumsum(variances), variances.sum() / 2)))
    if len(leading := variances[:count]) < 2:
        return 0.0
    slope = np.polyfit(np.log(np.arange(1, len(leading) + 1)), np.log(leading), 1)[0]
    return float(np.clip(slope, -3, 0))
