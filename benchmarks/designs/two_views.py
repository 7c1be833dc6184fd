"""Two-view designs for the calibration tables. They do not use `covary.simulate`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.random import Generator

from covary import Views


@dataclass(frozen=True)
class Design:
    """A study design. The tested `mode` (counted from 1) exists only if `is_real`."""

    label: str
    simulate: Callable[[Generator], Views]
    mode: int = 1
    is_wide: bool = False
    is_real: bool = False
    is_core: bool = False
    """Whether every test is run on this design. Otherwise only the permutation test is."""
    has_missing_values: bool = False
    """Whether values are missing. The design is then run with each missing-value method."""
    feature_masks: dict[str, np.ndarray] | None = None
    """For each view, a features x true modes mask of the associated features. None means all."""


DESIGNS: dict[str, Design] = {}


def register_design(key: str, label: str, **options):
    """Return a decorator that adds a simulator to `DESIGNS`.

    `key` selects the design on the command line and seeds its studies, so changing it changes the
    published rates. `label` is printed in the tables.
    """

    def add_design(simulate):
        DESIGNS[key] = Design(label, simulate, **options)
        return simulate

    return add_design


def draw_noise(rng, n, p=10, q=5):
    return rng.standard_normal((n, p)), rng.standard_normal((n, q))


def build_views(x, y, **view_options):
    return Views({"X": x, "Y": y}, **view_options)


def add_factor(rng, values, factor, strength=1.0):
    return values + strength * np.outer(factor, rng.standard_normal(values.shape[1]))


def add_private_factors(rng, *tables):
    return [add_factor(rng, t, rng.standard_normal(len(t))) for t in tables]


def add_shared_factor(rng, *tables, strength=1.0):
    factor = rng.standard_normal(len(tables[0]))
    return [add_factor(rng, t, factor, strength) for t in tables]


def add_confound_effects(rng, z, *tables):
    return [t + z @ rng.standard_normal((z.shape[1], t.shape[1])) for t in tables]


def draw_sites(rng, n, site_count):
    """Return the site of each of `n` subjects as an index, as dummy columns and as a string."""
    site = rng.integers(site_count, size=n)
    return site, np.eye(site_count)[site], site.astype(str)


@register_design("plain", "Independent noise, n = 100", is_core=True)
def simulate_independent_noise(rng):
    return build_views(*draw_noise(rng, 100))


@register_design("private_factors", "A strong private factor in each view", is_core=True)
def simulate_private_factors(rng):
    return build_views(*add_private_factors(rng, *draw_noise(rng, 100)))


@register_design("many_confounds", "20 confounds, n = 60", is_core=True)
def simulate_many_confounds(rng):
    z = rng.standard_normal((60, 20))
    return build_views(*add_confound_effects(rng, z, *draw_noise(rng, 60)), confounds=z)


@register_design("one_sided", "Confounds removed from one view, present in both")
def simulate_one_adjusted_view(rng):
    z = rng.standard_normal((80, 10))
    return build_views(*add_confound_effects(rng, z, *draw_noise(rng, 80)), confounds={"X": z})


@register_design("two_sided", "Different confounds in each view")
def simulate_different_confounds(rng):
    common, a, b = rng.standard_normal((3, 80, 5))
    x, y = draw_noise(rng, 80)
    zx, zy = np.hstack([common, a]), np.hstack([common, b])
    return build_views(
        *add_confound_effects(rng, zx, x),
        *add_confound_effects(rng, zy, y),
        confounds={"X": zx, "Y": zy},
    )


@register_design("zero_inflated", "Zero-inflated scores with site effects", is_core=True)
def simulate_zero_inflated(rng):
    site, dummies, site_names = draw_sites(rng, 200, 8)
    x, y = draw_noise(rng, 200)
    y = np.exp(y + rng.normal(0, 0.4, (8, 5))[site]) * (rng.random(y.shape) > 0.6)
    return build_views(*add_confound_effects(rng, dummies, x), y, confounds=site_names)


@register_design("skewed_small", "20 confounds, n = 60, both views skewed and 60% zero")
def simulate_small_skewed_sample(rng):
    x, y = (np.exp(t) * (rng.random(t.shape) > 0.6) for t in draw_noise(rng, 60))
    return build_views(x, y, confounds=rng.standard_normal((60, 20)))


def _draw_heteroscedastic_sites(rng):
    site, dummies, site_names = draw_sites(rng, 200, 8)
    noise_scales = np.linspace(1, 2, 8)[site, None]
    return add_confound_effects(
        rng, dummies, *(t * noise_scales for t in draw_noise(rng, 200, 20, 10))
    ), site_names


@register_design("spline", "A spline of age, whose range differs between studies")
def simulate_age_spline(rng):
    half_range = rng.uniform(10, 35)
    age = pd.DataFrame({"age": rng.uniform(50 - half_range, 50 + half_range, 300)})
    return build_views(*draw_noise(rng, 300), confounds=age, formula="bs(age, df=6)")


@register_design("new_sites", "Five sites with strong effects, with different names in each study")
def simulate_new_sites(rng):
    site = rng.integers(5, size=150)
    site_names = rng.integers(10**6, size=5)[site].astype(str)
    return build_views(
        *add_confound_effects(rng, np.eye(5)[site], *draw_noise(rng, 150)), confounds=site_names
    )


@register_design("site_variance", "Noise that differs by site, in both views", is_core=True)
def simulate_site_variance(rng):
    tables, site_names = _draw_heteroscedastic_sites(rng)
    return build_views(*tables, confounds=site_names)


@register_design("site_strata", "The same, with sites as strata")
def simulate_site_strata(rng):
    tables, site_names = _draw_heteroscedastic_sites(rng)
    return build_views(*tables, confounds=site_names, strata=site_names)


@register_design("age_variance", "Noise that grows with age, in both views", is_core=True)
def simulate_age_variance(rng):
    age = rng.uniform(0, 1, (150, 1))
    return build_views(
        *add_confound_effects(rng, age, *(t * (0.3 + 2 * age) for t in draw_noise(rng, 150))),
        confounds=age,
    )


@register_design("age_strata", "Noise that grows with age, with unrelated strata")
def simulate_age_strata(rng):
    age = rng.uniform(0, 1, (200, 1))
    tables = (t * (1 + age) for t in draw_noise(rng, 200, 20, 10))
    return build_views(*tables, confounds=age, strata=np.arange(200) % 2)


@register_design("families", "Families of 1 to 5", is_core=True)
def simulate_families(rng):
    family = np.repeat(np.arange(50), rng.integers(1, 6, 50))
    within_family, between_family = draw_noise(rng, len(family)), draw_noise(rng, 50)
    return build_views(
        *(a + b[family] for a, b in zip(within_family, between_family, strict=True)), groups=family
    )


def draw_families(rng, family_count, family_sizes, p, q):
    """Return two tables with family effects, and the family index of each row."""
    family = np.repeat(np.arange(family_count), rng.choice(family_sizes, family_count))
    within_family = draw_noise(rng, len(family), p, q)
    between_family = draw_noise(rng, family_count, p, q)
    return [a + b[family] for a, b in zip(within_family, between_family, strict=True)], family


@register_design("families_in_sites", "100 families of 3 in 20 sites (30 x 10)", is_core=True)
def simulate_families_in_sites(rng):
    tables, family = draw_families(rng, 100, [3], 30, 10)
    return build_views(*tables, groups=family, confounds=(family % 20).astype(str))


@register_design("few_groups", "Only 8 groups, of 10 to 40")
def simulate_few_groups(rng):
    tables, group = draw_families(rng, 8, [10, 20, 40], 10, 5)
    return build_views(*tables, groups=group)


@register_design("families_second_mode", "Mode 2, families of 1 to 4 in 8 sites (60 x 30)", mode=2)
def simulate_families_second_mode(rng):
    tables, family = draw_families(rng, 80, [1, 2, 3, 4], 60, 30)
    return build_views(
        *add_shared_factor(rng, *tables), groups=family, confounds=(family % 8).astype(str)
    )


@register_design(
    "wide_families", "Two wide views (200 x 100), 40 families in 4 sites", is_wide=True
)
def simulate_wide_families(rng):
    tables, family = draw_families(rng, 40, [1, 2, 3], 200, 100)
    return build_views(*tables, groups=family, confounds=(family % 4).astype(str))


@register_design("crowded_families", "Nearly wide views (60 x 30), 50 families in 4 sites")
def simulate_nearly_wide_families(rng):
    tables, family = draw_families(rng, 50, [2, 3], 60, 30)
    return build_views(*tables, groups=family, confounds=(family % 4).astype(str))


@register_design("second_mode", "Mode 2, after one strong mode", mode=2, is_core=True)
def simulate_second_mode(rng):
    return build_views(*add_shared_factor(rng, *draw_noise(rng, 100, 8, 5)))


@register_design(
    "second_mode_confounded", "Mode 2, with private factors and confounds", mode=2, is_core=True
)
def simulate_second_mode_confounded(rng):
    z = rng.standard_normal((150, 5))
    return build_views(
        *add_confound_effects(
            rng, z, *add_private_factors(rng, *add_shared_factor(rng, *draw_noise(rng, 150)))
        ),
        confounds=z,
    )


@register_design("fifth_mode", "Mode 5, after four strong modes (100 x 30 x 15)", mode=5)
def simulate_fifth_mode(rng):
    tables = draw_noise(rng, 100, 30, 15)
    for _ in range(4):
        tables = add_shared_factor(rng, *tables)
    return build_views(*tables)


@register_design(
    "fourth_mode", "Mode 4, after three moderate modes (200 x 68 x 11), 10 confounds", mode=4
)
def simulate_fourth_mode(rng):
    tables = draw_noise(rng, 200, 68, 11)
    for _ in range(3):
        tables = add_shared_factor(rng, *tables, strength=0.5)
    return build_views(*tables, confounds=rng.standard_normal((200, 10)))


@register_design("one_wide", "One wide view (60 x 300 x 8), 5 confounds", is_wide=True)
def simulate_one_wide(rng):
    z = rng.standard_normal((60, 5))
    return build_views(
        *add_confound_effects(rng, z, *add_private_factors(rng, *draw_noise(rng, 60, 300, 8))),
        confounds=z,
    )


@register_design("one_wide_flat", "One wide view without structure, 5 confounds", is_wide=True)
def simulate_one_wide_unstructured(rng):
    return build_views(*draw_noise(rng, 60, 300, 8), confounds=rng.standard_normal((60, 5)))


@register_design("two_wide", "Two wide views (50 x 200 x 150), 5 confounds", is_wide=True)
def simulate_two_wide(rng):
    return build_views(*draw_noise(rng, 50, 200, 150), confounds=rng.standard_normal((50, 5)))


@register_design(
    "two_wide_factors", "Two wide views with private factors, 5 confounds", is_wide=True
)
def simulate_two_wide_factors(rng):
    return build_views(
        *add_private_factors(rng, *draw_noise(rng, 50, 200, 150)),
        confounds=rng.standard_normal((50, 5)),
    )


@register_design("wide_second_mode", "Mode 2, one wide view, 5 confounds", mode=2, is_wide=True)
def simulate_wide_second_mode(rng):
    z = rng.standard_normal((60, 5))
    return build_views(
        *add_private_factors(rng, *add_shared_factor(rng, *draw_noise(rng, 60, 300, 8))),
        confounds=z,
    )


@register_design("two_wide_second_mode", "Mode 2, two wide views", mode=2, is_wide=True)
def simulate_two_wide_second_mode(rng):
    return build_views(*add_shared_factor(rng, *draw_noise(rng, 50, 200, 150)))


@register_design("weak_mode", "Power: one weak mode, 2 confounds", is_real=True)
def simulate_weak_mode(rng):
    return build_views(
        *add_shared_factor(rng, *draw_noise(rng, 150), strength=0.3),
        confounds=rng.normal(size=(150, 2)),
    )


@register_design("wide_mode", "Power: one wide view, 5 confounds", is_real=True, is_wide=True)
def simulate_wide_mode(rng):
    z = rng.standard_normal((60, 5))
    return build_views(
        *add_shared_factor(rng, *draw_noise(rng, 60, 300, 8), strength=0.35), confounds=z
    )


@register_design("two_wide_mode", "Power: two wide views, 5 confounds", is_real=True, is_wide=True)
def simulate_two_wide_mode(rng):
    z = rng.standard_normal((50, 5))
    return build_views(
        *add_shared_factor(rng, *draw_noise(rng, 50, 200, 150), strength=0.2), confounds=z
    )


@register_design(
    "weak_second_mode", "Power: a weak mode 2 after a strong one", is_real=True, mode=2
)
def simulate_weak_second_mode(rng):
    return build_views(
        *add_shared_factor(rng, *add_shared_factor(rng, *draw_noise(rng, 150)), strength=0.35)
    )


FEATURE_MASKS = {
    "X": np.arange(10)[:, None] // 3 == [0, 1],
    "Y": np.arange(5)[:, None] // 2 == [0, 1],
}


@register_design(
    "separate_features",
    "Two true modes on separate features, n = 400",
    mode=3,
    is_core=True,
    feature_masks=FEATURE_MASKS,
)
def simulate_separate_features(rng):
    factors = rng.standard_normal((400, 2)) * [1.0, 0.65]
    x, y = draw_noise(rng, 400)
    return build_views(x + factors @ FEATURE_MASKS["X"].T, y + factors @ FEATURE_MASKS["Y"].T)


@register_design(
    "moderate_mode",
    "Power: a moderate mode on five features, n = 300",
    is_real=True,
    is_core=True,
    feature_masks={view: members[:, :1] for view, members in FEATURE_MASKS.items()},
)
def simulate_moderate_mode(rng):
    factor, (x, y) = 0.6 * rng.standard_normal((300, 1)), draw_noise(rng, 300)
    return build_views(x + factor * FEATURE_MASKS["X"][:, 0], y + factor * FEATURE_MASKS["Y"][:, 0])
