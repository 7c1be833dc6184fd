"""Designs for samples around the sizes from which resamples are drawn as buckets."""

import numpy as np
import pandas as pd

import covary

WIDTHS = {"X": 8, "Y": 5, "Z": 4}
DESIGNS = {
    "noise": "Gaussian, with a noise level that the views share",
    "skew": "Lognormal and rare binary features",
    "cohort": "Families, strata, confounds, skew and rare binary features",
}
_SITE_FRACTIONS = [0.5, 0.3, 0.15, 0.04, 0.01]


def simulate_study(design, unit_count, strength, rng, view_count=2):
    """Return views whose first three features have the loading `strength` on one shared factor."""
    is_cohort = design == "cohort"
    sizes = rng.integers(1, 4, unit_count) if is_cohort else np.ones(unit_count, int)
    families = np.repeat(np.arange(unit_count), sizes)

    def draw_noise(width):
        noise = rng.normal(size=(len(families), width))
        family_noise = rng.normal(size=(unit_count, width))[families] if is_cohort else noise
        return (noise + family_noise) / (np.sqrt(2) if is_cohort else 2)

    factor, age = draw_noise(2).T[..., None]
    sites = rng.choice(len(_SITE_FRACTIONS), unit_count, p=_SITE_FRACTIONS)[families]
    noise_level = np.exp(0.4 * draw_noise(1)) if design == "noise" else 1
    views = {}
    for name, width in list(WIDTHS.items())[:view_count]:
        values = draw_noise(width) * noise_level
        if design != "noise":
            values[:, ::2] = np.exp(0.8 * values[:, ::2])
        values[:, :3] += strength * factor
        if is_cohort:
            values += 0.5 * age + 0.4 * sites[:, None]
        if design != "noise":
            values[:, -1] = rng.random(len(families)) < 0.02
        views[name] = values
    if not is_cohort:
        return covary.Views(views)
    return covary.Views(
        views, confounds=pd.DataFrame({"age": age[:, 0]}), groups=families, strata=sites
    )
