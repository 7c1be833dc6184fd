"""Simulated studies that combine the properties of ordinary data, and studies without them.

Each design returns three views. `strength` is the loading of one real mode, and 0 gives the null.
"""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import expit

from covary import Views

FEATURE_COUNTS = {"brain": 12, "behavior": 6, "blood": 4}


def draw_tables(rng, row_count):
    return {view: rng.standard_normal((row_count, count)) for view, count in FEATURE_COUNTS.items()}


def add_mode(rng, tables, strength, columns=slice(0, 3)):
    latent = rng.standard_normal((len(tables["brain"]), 1))
    for table in tables.values():
        table[:, columns] += strength * latent


def add_effects(rng, tables, regressors, size):
    """Add each standardised regressor to every feature, with coefficients from N(0, size²)."""
    design = np.column_stack(regressors)
    design = (design - design.mean(axis=0)) / design.std(axis=0)
    for table in tables.values():
        table += design @ rng.normal(0, size, (design.shape[1], table.shape[1]))


def add_level_effects(rng, tables, codes, size):
    for table in tables.values():
        table += rng.normal(0, size, (codes.max() + 1, table.shape[1]))[codes]


def skew_table(table):
    """Replace Gaussian values by centred lognormal ones of about the same variance."""
    table[:] = (np.exp(0.8 * table) - np.exp(0.32)) / 1.3


def scale_rows(tables, noise_levels):
    for table in tables.values():
        table *= noise_levels[:, None]


def simulate_lifespan(rng, strength):
    family = np.repeat(np.arange(200), rng.integers(1, 4, 200))
    row_count, site = len(family), rng.integers(7, size=200)[family]
    age = rng.uniform(8, 85, 200)[family] + rng.uniform(-2, 2, row_count)
    sex, tables = rng.integers(2, size=row_count), draw_tables(rng, row_count)
    skew_table(tables["behavior"])
    skew_table(tables["blood"])
    add_level_effects(rng, tables, family, 0.6)
    scale_rows(tables, rng.lognormal(0, 0.3, row_count) * rng.uniform(0.7, 1.4, 7)[site])
    add_mode(rng, tables, strength)
    add_effects(rng, tables, [np.exp(-age / 15), (age - 40) ** 2, (age - 45) * (sex - 0.5)], 0.45)
    add_level_effects(rng, tables, site, 0.5)
    missing_rate = 0.03 + 0.1 * expit((age - 65) / 5)
    for table in tables.values():
        table[rng.random(table.shape) < missing_rate[:, None]] = np.nan
    confounds = pd.DataFrame({"age": age, "sex": sex, "hospital": 100 + 3 * site})
    return tables, {"confounds": confounds, "groups": family}


def simulate_clinic(rng, strength):
    person, visit = np.tile(np.arange(90), 2), np.repeat([1, 2], 90)
    site, age = rng.integers(3, size=90)[person], rng.uniform(55, 90, 90)[person] + visit
    tables = draw_tables(rng, 180)
    add_level_effects(rng, tables, person, 0.8)
    scale_rows(tables, np.sqrt(6 / rng.chisquare(6, 90))[person])
    add_mode(rng, tables, strength)
    add_effects(rng, tables, [expit((age - 75) / 4)], 0.6)
    add_level_effects(rng, tables, site, 0.6)
    tables["behavior"][:, 3:5] = rng.lognormal(size=(180, 2)) * (rng.random((180, 2)) < 0.3)
    for table in tables.values():
        table[:, -1] = rng.random(180) < 0.08
    is_incomplete = rng.random(180) < 0.15
    for table in tables.values():
        table[is_incomplete, 1:3] = np.nan
    index = pd.Index([f"sub-{p:03d}_ses-{v}" for p, v in zip(person, visit, strict=True)])
    frames = {view: pd.DataFrame(table, index) for view, table in tables.items()}
    return frames, {"confounds": pd.DataFrame({"age": age}, index), "strata": site}


def simulate_population(rng, strength):
    family = np.repeat(np.arange(1000), 1 + (np.arange(1000) < 200))
    row_count, site = len(family), rng.integers(10, size=1000)[family]
    age, motion = rng.integers(45, 81, 1000)[family], rng.lognormal(0, 0.5, row_count)
    sex, tables = rng.choice(["F", "M"], row_count), draw_tables(rng, row_count)
    skew_table(tables["behavior"])
    add_level_effects(rng, tables, family, 0.5)
    scale_rows(tables, np.sqrt(motion))
    add_mode(rng, tables, strength)
    add_effects(rng, tables, [age, np.log(motion), sex == "F"], 0.4)
    add_effects(rng, tables, [(age - 62) ** 2, (age - 62) * rng.normal(size=10)[site]], 0.1)
    add_level_effects(rng, tables, site, 0.3)
    tables["behavior"][rng.random(tables["behavior"].shape) < 0.05] = np.nan
    confounds = pd.DataFrame({"age": age, "sex": sex, "motion": motion, "site": site})
    return tables, {"confounds": confounds, "groups": family}


def simulate_acquisition_order(rng, strength):
    age, tables = rng.uniform(18, 70, 320), draw_tables(rng, 320)
    skew_table(tables["behavior"])
    scale_rows(tables, rng.lognormal(0, 0.3, 320))
    add_mode(rng, tables, strength)
    for view, table in tables.items():
        drifts = lfilter([1], [1, -0.85], rng.standard_normal((2, 420)))[:, 100:]
        add_effects(rng, {view: table}, list(drifts), 0.45)
    add_effects(rng, tables, [np.sqrt(age - 17), (age - 40) ** 2], 0.35)
    return tables, {"confounds": pd.DataFrame({"age": age})}


def simulate_siblings(rng, strength):
    family = np.repeat(np.arange(130), rng.choice([1, 2, 2, 3, 5], 130))
    age, tables = rng.uniform(10, 40, len(family)), draw_tables(rng, len(family))
    skew_table(tables["behavior"])
    scale_rows(tables, rng.lognormal(0, 0.3, 130)[family] * rng.lognormal(0, 0.2, len(family)))
    add_mode(rng, tables, strength)
    add_effects(rng, tables, [np.log(age), rng.normal(size=130)[family]], 0.6)
    add_level_effects(rng, tables, family, 1.0)
    is_incomplete = rng.random(len(family)) < 0.1
    for table in tables.values():
        table[is_incomplete, 2:4] = np.nan
    return tables, {"confounds": pd.DataFrame({"age": age, "family": pd.Categorical(family)})}


def simulate_matched_pairs(rng, strength):
    pair, tables = np.tile(np.arange(150), 2), draw_tables(rng, 300)
    skew_table(tables["behavior"])
    scale_rows(tables, np.sqrt(5 / rng.chisquare(5, 300)))
    add_mode(rng, tables, strength)
    add_effects(rng, tables, [rng.normal(size=150)[pair]], 1.0)
    return tables, {"strata": pair}


def simulate_gaussian(rng, strength):
    add_mode(rng, tables := draw_tables(rng, 160), strength)
    return tables, {}


def simulate_linear_confounds(rng, strength):
    age, sex, site = rng.uniform(20, 70, 220), rng.integers(2, size=220), rng.integers(4, size=220)
    add_mode(rng, tables := draw_tables(rng, 220), strength)
    add_effects(rng, tables, [age, sex], 0.5)
    add_level_effects(rng, tables, site, 0.5)
    return tables, {"confounds": pd.DataFrame({"age": age, "sex": sex, "site": site})}


def simulate_skewed(rng, strength):
    add_mode(rng, tables := draw_tables(rng, 200), strength)
    for table in tables.values():
        skew_table(table)
    return tables, {}


def simulate_second_mode(rng, strength):
    add_mode(rng, tables := draw_tables(rng, 220), strength)
    add_mode(rng, tables, 0.9, slice(3, None))
    return tables, {}


DESIGNS = {
    "lifespan": (simulate_lifespan, 0.5),
    "clinic": (simulate_clinic, 0.85),
    "population": (simulate_population, 0.3),
    "acquisition_order": (simulate_acquisition_order, 0.4),
    "siblings": (simulate_siblings, 0.55),
    "matched_pairs": (simulate_matched_pairs, 0.65),
    "gaussian": (simulate_gaussian, 0.45),
    "linear_confounds": (simulate_linear_confounds, 0.42),
    "skewed": (simulate_skewed, 0.47),
    "second_mode": (simulate_second_mode, 0.42),
}
"""For each design key, the simulator and the strength at which power is measured."""

LABELS = {
    "lifespan": (
        "Lifespan, n ≈ 400: curved age, age × sex, integer site codes, shared noise, families, "
        "missing values, skew"
    ),
    "clinic": (
        "Clinic, 90 people twice: visits shown only by the ids, strata, sigmoid age, heavy "
        "tails, rare and zero-inflated features, shared missing blocks"
    ),
    "population": (
        "Population, n = 1,200: weak curves, age × site, motion that sets the noise, siblings, "
        "missing values, skew"
    ),
    "siblings": (
        "Siblings, n ≈ 340: 130 families as a confound, curved age, shared noise, shared "
        "missing blocks, skew"
    ),
    "matched_pairs": "Matched pairs, n = 300: 150 pairs as strata, heavy tails, skew",
    "acquisition_order": (
        "Acquisition order, n = 320: undeclared drifts, curved age, shared noise, skew"
    ),
    "gaussian": "Gaussian, n = 160",
    "linear_confounds": "Linear confounds and sites, n = 220",
    "skewed": "Lognormal features, n = 200",
    "second_mode": "Mode 2 after a strong mode, n = 220",
}


def simulate_study(name, rng, has_mode, view_count):
    """Return the first `view_count` views of one study of the design `name`."""
    simulate_tables, strength = DESIGNS[name]
    tables, structure = simulate_tables(rng, strength * has_mode)
    return Views(dict(list(tables.items())[:view_count]), check_codes=False, **structure)
