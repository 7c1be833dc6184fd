"""Studies that pool sites, and studies with repeated visits."""

import numpy as np
import pandas as pd

import covary


def draw_related_views(row_count, widths, correlation, rng):
    """Return two tables of uncorrelated features, whose row sums have this `correlation`."""
    x, y = (rng.normal(size=(row_count, width)) for width in widths)
    x_score, y_score = (table.sum(axis=1) / np.sqrt(table.shape[1]) for table in (x, y))
    change = correlation * x_score + (np.sqrt(1 - correlation**2) - 1) * y_score
    return x, y + change[:, None] / np.sqrt(widths[1])


def simulate_sites(
    sizes, widths, correlation, rng, heterogeneity=0.0, scale_deviation=0.5, missing_fraction=0.0
):
    """Return views whose sites differ in age, mean and scale. Both views share the site's scale.

    `heterogeneity` is the SD of the sites' Fisher z, and `scale_deviation` that of their log scale.
    """
    sites, site_count = np.repeat(np.arange(len(sizes)), sizes), len(sizes)
    correlations = np.tanh(np.arctanh(correlation) + heterogeneity * rng.normal(size=site_count))
    age = rng.normal(size=len(sites)) + rng.normal(size=site_count)[sites]
    sex, site_scales, views = rng.integers(2, size=len(sites)), rng.normal(size=(site_count, 1)), {}
    tables = draw_related_views(len(sites), widths, correlations[sites], rng)
    for view, values in zip("XY", tables, strict=True):
        shape = site_count, values.shape[1]
        scales = np.exp(scale_deviation * (site_scales + 0.4 * rng.normal(size=shape)))
        values = values * scales[sites] + rng.normal(size=shape)[sites]
        values += np.c_[age, sex] @ rng.normal(size=(2, shape[1]))
        views[view] = np.where(rng.random(values.shape) < missing_fraction, np.nan, values)
    confounds = pd.DataFrame({"age": age, "sex": sex, "site": pd.Categorical(sites)})
    return covary.Views(views, confounds=confounds)


def simulate_visits(subject_count, max_visit_count, between, within, stable_deviation, rng):
    """Return views with these correlations of the stable parts, and of the visits' deviations.

    Subjects have from 2 to `max_visit_count` visits, and a noise level that both views share. Both
    views also depend on the visit, on age and on head motion, which varies within subjects.
    """
    counts, widths = rng.integers(2, max_visit_count + 1, subject_count), (5, 3)
    subjects = np.repeat(np.arange(subject_count), counts)
    visits = np.concatenate([np.arange(count) for count in counts]) + 1
    index = pd.MultiIndex.from_arrays([subjects, visits], names=["subject", "visit"])
    age = 10 * rng.normal(size=subject_count)[subjects] + visits + rng.normal(0, 0.2, len(index))
    motion = rng.normal(size=subject_count)[subjects] + rng.normal(size=len(index))
    noise_levels = np.exp(0.3 * rng.normal(size=(subject_count, 1)))[subjects]
    stable_parts = draw_related_views(subject_count, widths, between, rng)
    deviations = draw_related_views(len(index), widths, within, rng)
    views = {}
    for view, stable, deviation in zip("XY", stable_parts, deviations, strict=True):
        effects = np.c_[age / 10, motion, np.log(visits)] @ rng.normal(size=(3, stable.shape[1]))
        views[view] = pd.DataFrame(
            stable_deviation * stable[subjects] + noise_levels * deviation + effects, index
        )
    confounds = pd.DataFrame({"age": age, "motion": motion}, index)
    return covary.Views(views, confounds=confounds, check_codes=False)
