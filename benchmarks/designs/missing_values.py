"""Designs with missing values. Importing this module adds them to `two_views.DESIGNS`."""

import numpy as np
import pandas as pd

from benchmarks.designs.two_views import (
    add_confound_effects,
    add_private_factors,
    add_shared_factor,
    build_views,
    draw_families,
    draw_noise,
    draw_sites,
    register_design,
    simulate_new_sites,
)


def _mask_values(rng, tables, row_mask=True, fraction=0.4):
    """Return `tables` with a random `fraction` of the cells in `row_mask` set to NaN."""
    return [np.where((rng.random(t.shape) < fraction) & np.c_[row_mask], np.nan, t) for t in tables]


def _draw_confounded(rng, n, confound_count, p=10, q=5):
    z = rng.standard_normal((n, confound_count))
    return add_confound_effects(rng, z, *add_private_factors(rng, *draw_noise(rng, n, p, q))), z


@register_design("random_gaps", "40% of cells missing, 5 confounds", has_missing_values=True)
def simulate_random_missingness(rng):
    tables, z = _draw_confounded(rng, 150, 5)
    return build_views(*_mask_values(rng, tables), confounds=z)


@register_design(
    "shared_gaps", "Half of the subjects lack 70% of both views", has_missing_values=True
)
def simulate_shared_missingness(rng):
    return build_views(
        *_mask_values(
            rng, add_private_factors(rng, *draw_noise(rng, 150)), rng.random(150) < 0.5, 0.7
        )
    )


@register_design(
    "shared_gaps_confounded", "The same with 15 confounds, n = 120", has_missing_values=True
)
def simulate_confounded_shared_missingness(rng):
    tables, z = _draw_confounded(rng, 120, 15)
    return build_views(*_mask_values(rng, tables, rng.random(120) < 0.5, 0.7), confounds=z)


@register_design(
    "shared_blocks",
    "40% of subjects lack the same blocks in both views, 15 confounds",
    has_missing_values=True,
)
def simulate_shared_blocks(rng):
    (x, y), z = _draw_confounded(rng, 120, 15)
    x[:48, 2:], y[:48, 1:] = np.nan, np.nan
    return build_views(x, y, confounds=z)


@register_design(
    "gaps_by_confounds", "Missingness that depends on age and site", has_missing_values=True
)
def simulate_missingness_by_confounds(rng):
    (site, dummies, site_names), age = draw_sites(rng, 200, 8), rng.standard_normal(200)
    tables = add_confound_effects(
        rng, np.c_[dummies, age], *add_private_factors(rng, *draw_noise(rng, 200))
    )
    x, y = _mask_values(rng, tables, age > 0, 0.5)
    y[site < 3, :2] = np.nan
    return build_views(x, y, confounds=pd.DataFrame({"age": age, "site": site_names}))


@register_design(
    "gaps_in_families", "Shared missingness, 100 families of 3 in 20 sites", has_missing_values=True
)
def simulate_missingness_in_families(rng):
    tables, family = draw_families(rng, 100, [3], 10, 5)
    tables = _mask_values(rng, tables, (rng.random(100) < 0.5)[family], 0.7)
    return build_views(*tables, groups=family, confounds=(family % 20).astype(str))


@register_design(
    "missing_confound",
    "A strong confound that is missing in 30% of subjects",
    has_missing_values=True,
)
def simulate_missing_confound(rng):
    tables, z = _draw_confounded(rng, 200, 3)
    z[rng.random(200) < 0.3, 0] = np.nan
    return build_views(*_mask_values(rng, tables, fraction=0.1), confounds=z)


@register_design(
    "wide_gaps",
    "One wide view (60 x 150 x 8), 20% missing, 3 confounds",
    has_missing_values=True,
    is_wide=True,
)
def simulate_wide_missingness(rng):
    tables, z = _draw_confounded(rng, 60, 3, 150, 8)
    return build_views(*_mask_values(rng, tables, fraction=0.2), confounds=z)


@register_design(
    "second_mode_gaps",
    "Mode 2, with shared missingness and 5 confounds",
    mode=2,
    has_missing_values=True,
)
def simulate_second_mode_shared_missingness(rng):
    tables, z = _draw_confounded(rng, 200, 5)
    return build_views(
        *_mask_values(rng, add_shared_factor(rng, *tables), rng.random(200) < 0.5, 0.5), confounds=z
    )


@register_design(
    "weak_mode_gaps", "Power: a weak mode, 30% missing", is_real=True, has_missing_values=True
)
def simulate_weak_mode_missingness(rng):
    return build_views(
        *_mask_values(
            rng, add_shared_factor(rng, *draw_noise(rng, 200), strength=0.3), fraction=0.3
        )
    )


@register_design(
    "gaps_in_strata",
    "Shared missingness, with strata that differ and are not given as a confound",
    has_missing_values=True,
)
def simulate_missingness_in_strata(rng):
    _, dummies, site_names = draw_sites(rng, 300, 4)
    x, y = add_confound_effects(rng, dummies, *draw_noise(rng, 300))
    x[:75, :5], y[:75, :2] = np.nan, np.nan
    return build_views(x, y, strata=site_names)


@register_design(
    "second_mode_blocks",
    "Mode 2, where 30% lack the same half of both views",
    mode=2,
    has_missing_values=True,
)
def simulate_second_mode_blocks(rng):
    factor = rng.standard_normal((400, 1))
    x, y = (factor + table for table in draw_noise(rng, 400, 8, 6))
    x[:120, :4], y[:120, :3] = np.nan, np.nan
    return build_views(x, y)


@register_design(
    "second_mode_random_gaps",
    "Mode 2, with 20% of cells missing independently",
    mode=2,
    has_missing_values=True,
)
def simulate_second_mode_random_missingness(rng):
    return build_views(
        *_mask_values(rng, add_shared_factor(rng, *draw_noise(rng, 400)), fraction=0.2)
    )


@register_design(
    "scarce_columns",
    "A column of each view observed only in the same 17% of subjects, 20 confounds",
    has_missing_values=True,
)
def simulate_mostly_unobserved_columns(rng):
    (x, y), z = _draw_confounded(rng, 200, 20, 4, 3)
    x[34:, 0], y[34:, 0] = np.nan, np.nan
    return build_views(x, y, confounds=z)


@register_design(
    "gaps_in_new_sites",
    "Shared missingness, in sites that have different names in each study",
    has_missing_values=True,
)
def simulate_missingness_in_new_sites(rng):
    data = simulate_new_sites(rng)
    x, y = (values.copy() for values in data.arrays.values())
    x[:50, :5], y[:50, :2] = np.nan, np.nan
    return data.with_values({"X": x, "Y": y})
