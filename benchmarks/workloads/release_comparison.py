"""Workloads that use only the API of the first release, so that both versions can run them.

Each function builds its data, and returns a call that takes `n_jobs` and `device`.
"""

from functools import partial

import numpy as np
import pandas as pd

import covary
from benchmarks.speed.protocol import STEPS
from benchmarks.speed.voxelwise import simulate_study
from benchmarks.workloads.implementations import SHAPES, simulate_data


def simulate_cohort(row_count, widths, missing_fraction=0.0, numeric_count=1, site_count=3):
    """Return views with two modes, numeric confounds and sites."""
    rng = np.random.default_rng(1)
    sources = rng.normal(size=(row_count, 2)) * [1.0, 0.6]
    confounds = pd.DataFrame(rng.normal(size=(row_count, numeric_count))).add_prefix("confound")
    confounds["site"] = pd.Categorical(rng.integers(site_count, size=row_count).astype(str))
    strength, views = 0.5 if row_count < 1_000 else 0.15, {}
    for name, width in zip("XYZ", widths, strict=False):
        values = rng.normal(size=(row_count, width)) + 0.2 * confounds[["confound0"]].to_numpy()
        values += sources @ rng.normal(0, strength, (2, width))
        values[rng.random(values.shape) < missing_fraction] = np.nan
        views[name] = values
    return covary.Views(views, confounds=confounds)


def build_cohort_analysis(shape):
    row_count, *widths = SHAPES[shape]
    data = simulate_cohort(row_count, widths, numeric_count=7, site_count=21)
    return partial(covary.analyze, covary.CCA(), data, random_state=0)


def run_feature_test(model, data, random_state, n_jobs, device=None):
    """`feature_test` has no `device` parameter, so these rows always run on the host."""
    return covary.feature_test(model, data, random_state=random_state, n_jobs=n_jobs)


def build_cohort_feature_test():
    row_count, *widths = SHAPES["biobank"]
    data = simulate_cohort(row_count, widths, numeric_count=7, site_count=21)
    return partial(run_feature_test, covary.CCA(2), data, random_state=0)


def build_voxelwise_analysis(function=covary.analyze):
    scans, scores, _ = simulate_study()
    data = covary.Views({"scans": scans, "scores": scores})
    return partial(function, covary.PLS(), data, random_state=0)


def build_ranked_protocol():
    x, y, z = simulate_data("abcd")
    data = covary.Views({"X": x, "Y": y}, confounds=z)
    model = covary.CCA(prepare=covary.Prepare(distribution="rank"))
    return lambda **options: [s(model, data, random_state=0, **options) for s in STEPS.values()]


def build_refits(function, model, row_count, widths, missing_fraction=0.0):
    data = simulate_cohort(row_count, widths, missing_fraction)
    return partial(function, model, data, n_resamples=100, random_state=0)


def build_bayesian_analysis():
    data = simulate_cohort(130, (14, 8, 7))
    return partial(covary.analyze, covary.BayesianCCA(), data, random_state=0)


def build_kernel_fit(row_count):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(row_count, 10))
    y = np.sin(2 * x) + rng.normal(0, 0.7, x.shape)
    return lambda **_: covary.KernelCCA(3).fit(x, y)


REFITTED_MODELS = {
    "sparse": (covary.SparseCCA(), 2, 0.0),
    "multiset": (covary.MultisetCCA(), 3, 0.0),
    "imputed": (covary.CCA(prepare=covary.Prepare(missing="impute")), 2, 0.05),
}
WORKLOADS = {
    "`analyze`, ABCD": partial(build_cohort_analysis, "abcd"),
    "`analyze`, Biobank": partial(build_cohort_analysis, "biobank"),
    "`analyze`, voxelwise PLS": build_voxelwise_analysis,
    "`analyze`, small Bayesian study": build_bayesian_analysis,
    "`feature_test`, Biobank": build_cohort_feature_test,
    "`feature_test`, voxelwise PLS": partial(build_voxelwise_analysis, run_feature_test),
    "Published protocol with ranks, ABCD": build_ranked_protocol,
    **{
        f"`{function.__name__}`, {name}, {row_count:,} subjects": partial(
            build_refits, function, model, row_count, widths[:view_count], missing_fraction
        )
        for name, (model, view_count, missing_fraction) in REFITTED_MODELS.items()
        for function in (covary.holdout, covary.bootstrap)
        for row_count, widths in ((200, (20, 10, 8)), (9_191, (68, 11, 40)))
    },
    **{f"Kernel fit, {n:,} subjects": partial(build_kernel_fit, n) for n in (4_900, 5_100)},
}
