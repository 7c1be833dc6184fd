"""False positives and power of the permutation test at each level of repeated visits.

Run with `python -m benchmarks.calibration.visits`. In every null design the other level has a
correlation of 0.8, and the larger variance.
"""

from functools import partial

import covary
from benchmarks.calibration.runner import print_rates
from benchmarks.designs.sites import simulate_visits

SUBJECT_COUNT, OTHER_CORRELATION = 60, 0.8


def average_visits(data):
    """Return each subject's means, which is the usual analysis between subjects."""
    means = {view: data[view].groupby("subject").mean() for view in data.names}
    confounds = data.confounds["X"].groupby("subject").mean()
    return covary.Views(means, confounds=confounds, check_codes=False)


def run_permutation_test(level, model, max_visit_count, correlation, rng):
    """Return whether the first mode is significant, with `correlation` at the tested `level`."""
    if level in ("between", "means"):
        parameters = correlation, OTHER_CORRELATION, 0.8
    else:
        parameters = OTHER_CORRELATION, correlation, 1.5
    data = simulate_visits(SUBJECT_COUNT, max_visit_count, *parameters, rng)
    if level == "means":
        data = average_visits(data)
    else:
        data = data.relate_visits(level, ("first", "last") if level == "change" else None)
    options = {"n_resamples": 199, "random_state": rng, "n_jobs": 1}
    return covary.permutation_test(model(1), data, **options).p_values[0] <= 0.05


DESIGNS = {
    "Between subjects, CCA, 2 to 4 visits": ("between", covary.CCA, 4),
    "Within subjects, CCA, 2 to 4 visits": ("within", covary.CCA, 4),
    "Change, PLS, first to last of 2 to 4 visits": ("change", covary.PLS, 4),
}
ROWS = [
    *((label, partial(run_permutation_test, *d, 0), 1) for label, d in DESIGNS.items()),
    *(
        (f"Power: {label}", partial(run_permutation_test, *design, 0.7), 0.1)
        for label, design in DESIGNS.items()
    ),
    (
        "Subject means, CCA, 2 to 4 visits",
        partial(run_permutation_test, "means", covary.CCA, 4, 0),
        0.1,
    ),
]

if __name__ == "__main__":
    print_rates(__doc__, "benchmarks.calibration.visits", ["Rate"], 2_000)
