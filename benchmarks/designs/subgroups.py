"""Two groups that differ in size, mean, variance and covariance, and outcomes of their scores."""

import numpy as np
import pandas as pd

import covary

WEIGHTS = np.array([1.0, 1, 1, 1, 0]), np.array([1.0, 1, 1, 1])
OTHER_WEIGHTS = np.array([0.0, 1, 1, 1, 1]), np.array([1.0, 1, 1, 0])
WIDE_WEIGHTS = np.repeat([1.0, 0.0], [12, 20]), WEIGHTS[1]
CONTRASTS = np.array([[0, 1, -1, 0], [1, 0, 0, -1], [-1, 0, 0, 1], [0, -1, 1, 0]])


def build_covariance(weights, correlation, contrast_correlation):
    """Return the correlation matrix of two views, whose only mode has `weights` in CCA and PLS.

    The first four features of each view correlate by plus or minus `contrast_correlation`. If their
    weights are equal, that changes neither the mode's strength nor its weights or cross-loadings.
    """
    x, y = (w / np.linalg.norm(w) for w in weights)
    cross = correlation * np.outer(x, y)
    matrix = np.block([[np.eye(len(x)), cross], [cross.T, np.eye(len(y))]])
    for start in (0, len(x)):
        matrix[start : start + 4, start : start + 4] += contrast_correlation * CONTRASTS
    return matrix


def simulate_groups(sizes, covariances, rng, family_size=1):
    """Return two groups with these `covariances`, and with different means, scales and age effects.

    Families of `family_size` share half of their variance, and can span the groups.
    """
    labels = rng.permutation(np.repeat([0, 1], sizes))
    families, width = np.arange(len(labels)) // family_size, len(covariances[0])
    noise = rng.normal(size=(len(labels), width))
    if family_size > 1:
        noise = (noise + rng.normal(size=noise.shape)[families]) / np.sqrt(2)
    age, values = rng.normal(size=len(labels)), np.empty_like(noise)
    for label, covariance in enumerate(covariances):
        rows = labels == label
        values[rows] = noise[rows] @ np.linalg.cholesky(covariance).T
        values[rows] = (values[rows] + (0.5 - label) * age[rows, None] + label) * (2 - label)
    return covary.Views(
        {"X": values[:, :-4], "Y": values[:, -4:]},
        confounds=age,
        labels=labels,
        groups=families if family_size > 1 else None,
    )


def simulate_outcomes(subject_count, effect, rng, family_size=1):
    """Return families with one mode, and a numeric, a binary and a three-level outcome.

    The views and outcomes depend on age and on the family, and their noise grows with age. One
    fifth of the numeric outcome is missing, and `effect` is its slope on the mode's factor.
    """
    families, age = np.arange(subject_count) // family_size, rng.normal(size=subject_count)
    noise = rng.normal(size=(subject_count, 12)) + rng.normal(size=(subject_count, 12))[families]
    noise *= np.exp(0.25 * age)[:, None] / np.sqrt(2)
    factor, values = noise[:, 0], noise[:, 1:] + 0.5 * age[:, None]
    is_missing = rng.random(subject_count) < 0.2
    outcomes = {
        "score": np.where(is_missing, np.nan, values[:, 8] + effect * factor),
        "diagnosis": values[:, 9] > 0.8,
        "subtype": np.array(list("abc"))[np.digitize(values[:, 10], [-1, 0.3])],
    }
    views = {
        "X": values[:, :5] + 0.7 * factor[:, None],
        "Y": values[:, 5:8] + 0.7 * factor[:, None],
    }
    groups = families if family_size > 1 else None
    return covary.Views(views, confounds=age, groups=groups), pd.DataFrame(outcomes)
