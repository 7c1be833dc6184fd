"""Simulated cohorts shaped like the UK Biobank sample-size study, and their preprocessing."""

import numpy as np
import pandas as pd

import covary

SUBJECT_COUNT, FEATURE_COUNTS, CONFOUND_COUNT, COMPONENT_COUNT = 40_514, (162, 43), 28, 20
SAMPLE_SIZES = np.geomspace(50, SUBJECT_COUNT // 2, 30).round().astype(int).tolist()

BASIC_PREPARE = covary.Prepare(pca=COMPONENT_COUNT)
FULL_PREPARE = covary.Prepare(
    "pairwise",
    "inverse_normal",
    "robust",
    COMPONENT_COUNT,
    max_missing=0.5,
    max_dominant=0.8,
    square_confounds=True,
    normalize_confounds=True,
    fit_imputed=True,
)


def simulate_cohort(
    n=SUBJECT_COUNT, correlation=0.36, has_missing_values=False, confounds=CONFOUND_COUNT, seed=0
):
    """Return two views with 20 factors each, which share a mixture of the first five.

    Feature noise makes the observable correlation slightly lower than `correlation`. If
    `has_missing_values`, the scores are skewed, 2% of the brain values and 5% of the scores are
    missing at random, a third of the subjects lack ten scores, and 1% of each confound is missing.
    """
    population_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    z, shared_factor = rng.standard_normal((n, confounds)), rng.standard_normal(n)
    tables = []
    for feature_count in FEATURE_COUNTS:
        factors, mixture = rng.standard_normal((n, COMPONENT_COUNT)), np.zeros(COMPONENT_COUNT)
        mixture[:5] = 5**-0.5
        mixture_scores = factors @ mixture
        factors += np.outer(
            correlation**0.5 * shared_factor + ((1 - correlation) ** 0.5 - 1) * mixture_scores,
            mixture,
        )
        patterns = population_rng.standard_normal((COMPONENT_COUNT, feature_count)) / np.sqrt(
            np.c_[1 : COMPONENT_COUNT + 1]
        )
        values = factors @ patterns + rng.standard_normal((n, feature_count))
        tables.append(values + z @ population_rng.normal(0, 0.1, (confounds, feature_count)))
    x, y = tables
    if has_missing_values:
        y = np.exp(y / 4)
        y[rng.random(n) < 1 / 3, -10:] = np.nan
        for table, fraction in ((x, 0.02), (y, 0.05), (z, 0.01)):
            table[rng.random(table.shape) < fraction] = np.nan
    return covary.Views({"brain": x, "behavior": y}, confounds=pd.DataFrame(z))
