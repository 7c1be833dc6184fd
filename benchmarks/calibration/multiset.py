"""False-positive rates and power with three or more views.

Run with `python -m benchmarks.calibration.multiset`.
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

import covary
from benchmarks.calibration.seeds import derive_seed
from benchmarks.designs.two_views import (
    add_confound_effects,
    add_private_factors,
    add_shared_factor,
    draw_sites,
)
from covary import MultisetCCA, Prepare, ReferenceCCA, Views

FEATURE_COUNTS, WIDE_FEATURE_COUNTS = (10, 6, 4), (300, 100, 8)


def draw_tables(rng, n=100, widths=FEATURE_COUNTS):
    return add_private_factors(rng, *(rng.standard_normal((n, width)) for width in widths))


def build_lettered_views(tables, **view_options):
    return Views(dict(zip("abcde", tables, strict=False)), **view_options)


def relate_views(rng, tables, related_views, strength=1.0):
    """Return `tables` with a shared factor added to those whose letters are in `related_views`."""
    indices = ["abcde".index(letter) for letter in related_views]
    related_tables = (
        add_shared_factor(rng, *(tables[index] for index in indices), strength=strength)
        if related_views
        else []
    )
    return [
        dict(zip(indices, related_tables, strict=True)).get(k, table)
        for k, table in enumerate(tables)
    ]


def simulate_unconfounded(rng, related_views="", widths=FEATURE_COUNTS, strength=1.0):
    return build_lettered_views(
        relate_views(rng, draw_tables(rng, widths=widths), related_views, strength)
    )


def simulate_confounded(rng, related_views="", widths=FEATURE_COUNTS):
    z = rng.standard_normal((60, 20))
    return build_lettered_views(
        add_confound_effects(
            rng, z, *relate_views(rng, draw_tables(rng, 60, widths), related_views)
        ),
        confounds=z,
    )


def simulate_heteroscedastic_sites(rng, related_views="", widths=FEATURE_COUNTS):
    site, dummies, names = draw_sites(rng, 150, 6)
    tables = [
        t * (1 + site[:, None] / 3)
        for t in relate_views(rng, draw_tables(rng, 150, widths), related_views)
    ]
    return build_lettered_views(add_confound_effects(rng, dummies, *tables), confounds=names)


def simulate_families(rng, related_views=""):
    family = np.arange(150) // 3
    pairs = zip(
        draw_tables(rng, 50), relate_views(rng, draw_tables(rng, 150), related_views), strict=True
    )
    return build_lettered_views(
        [between[family] + within for between, within in pairs], groups=family
    )


def simulate_shared_missingness(rng, related_views=""):
    data = simulate_heteroscedastic_sites(rng, related_views)
    is_incomplete = rng.random((150, 1)) < 0.5
    missing_masks = {
        v: is_incomplete & (rng.random(values.shape) < 0.4) for v, values in data.arrays.items()
    }
    return data.with_values(
        {v: np.where(missing_masks[v], np.nan, x) for v, x in data.arrays.items()}
    )


def simulate_common_partner(rng):
    return build_lettered_views(relate_views(rng, relate_views(rng, draw_tables(rng), "ac"), "bc"))


def simulate_unconnected_pairs(rng):
    """Return views for the chain a, b, c, d in which only unconnected pairs are related."""
    return build_lettered_views(
        relate_views(rng, relate_views(rng, draw_tables(rng, widths=[4] * 4), "ad", 3), "ac", 3)
    )


def simulate_with_reference(rng, reference_views="", related_views="", confounds=False):
    """Return views whose reference and labels depend on one feature of each `reference_views`."""
    data = (simulate_heteroscedastic_sites if confounds else simulate_unconfounded)(
        rng, related_views
    )
    score = rng.standard_normal(len(data)) + sum(
        data.arrays[view][:, 0] for view in reference_views
    )
    if confounds:  # the reference differs between sites
        score += data.confounds["a"].iloc[:, 0].cat.codes.to_numpy() / 2
    view_options = {"labels": score > np.quantile(score, 0.7), "reference": score}
    return Views(data.arrays, confounds=data.confounds or None, **view_options)


class Row(NamedTuple):
    label: str
    model: object
    simulate: object
    options: dict = {}  # noqa: RUF012
    mode: int | None = 1
    """The first mode that does not exist."""
    pairs: tuple = ("ab", "ac", "bc")
    """The pairs of views that are unrelated."""


TWO_MODES, RIDGE = MultisetCCA(2), MultisetCCA(shrinkage="auto")
AB_RELATED = {"options": {"related_views": "ab"}, "mode": 2, "pairs": ("ac", "bc")}
ALL_RELATED = {"options": {"related_views": "abc"}, "mode": 2, "pairs": ()}
CHAIN = MultisetCCA(connections=[("a", "b"), ("b", "c"), ("c", "d")])
BATCHED_ROWS = [
    Row("Unrelated views", TWO_MODES, simulate_unconfounded),
    Row("Unrelated, 20 confounds, n = 60", TWO_MODES, simulate_confounded),
    Row("Unrelated, sites with unequal noise", TWO_MODES, simulate_heteroscedastic_sites),
    Row("Unrelated, families", TWO_MODES, simulate_families),
    Row(
        "Unrelated, shared missingness",
        MultisetCCA(prepare=Prepare("impute")),
        simulate_shared_missingness,
    ),
    Row(
        "Unrelated wide views, shrinkage",
        RIDGE,
        simulate_unconfounded,
        {"widths": WIDE_FEATURE_COUNTS},
    ),
    Row("The same, 20 confounds", RIDGE, simulate_confounded, {"widths": WIDE_FEATURE_COUNTS}),
    Row(
        "The same, unequal sites",
        RIDGE,
        simulate_heteroscedastic_sites,
        {"widths": WIDE_FEATURE_COUNTS},
    ),
    Row("Two of three views related", TWO_MODES, simulate_unconfounded, **AB_RELATED),
    Row("Two of three views related, 20 confounds", TWO_MODES, simulate_confounded, **AB_RELATED),
    Row(
        "Two of three views related, unequal sites",
        TWO_MODES,
        simulate_heteroscedastic_sites,
        **AB_RELATED,
    ),
    Row("Two of three views related, families", TWO_MODES, simulate_families, **AB_RELATED),
    Row(
        "Two related wide views",
        RIDGE,
        simulate_unconfounded,
        {"related_views": "ab", "widths": WIDE_FEATURE_COUNTS},
        None,
        ("ac", "bc"),
    ),
    Row(
        "Two views related only to the third", TWO_MODES, simulate_common_partner, {}, None, ("ab",)
    ),
    Row("One mode in all three", TWO_MODES, simulate_unconfounded, **ALL_RELATED),
    Row("The same, 20 confounds", TWO_MODES, simulate_confounded, **ALL_RELATED),
    Row("The same, unequal sites", TWO_MODES, simulate_heteroscedastic_sites, **ALL_RELATED),
    Row(
        "One mode in five views",
        TWO_MODES,
        simulate_unconfounded,
        {"related_views": "abcde", "widths": [5] * 5},
        2,
        (),
    ),
    Row(
        "The same, SSQCOR",
        MultisetCCA(2, criterion="ssqcor"),
        simulate_unconfounded,
        {"related_views": "abcde", "widths": [5] * 5},
        2,
        (),
    ),
    Row(
        "Star connections, with only the outer views related",
        MultisetCCA(connections="c"),
        simulate_unconfounded,
        **AB_RELATED | {"mode": 1},
    ),
    Row(
        "Chain connections, with only unconnected pairs related",
        CHAIN,
        simulate_unconnected_pairs,
        {},
        1,
        ("ab", "bc", "cd"),
    ),
    Row(
        "Power: a weak mode in all three",
        TWO_MODES,
        simulate_unconfounded,
        {"related_views": "abc", "strength": 0.3},
    ),
]
REFERENCE, LOCAL = ReferenceCCA(guidance=3, starts=3), covary.SupervisedLocalCCA()
TENSOR = covary.TensorCCA(shapes={"a": (5, 2), "b": (2, 3)}, starts=2)
REFITTED_ROWS = [
    Row("Random reference", REFERENCE, simulate_with_reference),
    Row(
        "Reference that follows one view",
        REFERENCE,
        simulate_with_reference,
        {"reference_views": "a"},
    ),
    Row(
        "Reference that follows two unrelated views",
        REFERENCE,
        simulate_with_reference,
        {"reference_views": "ab"},
    ),
    Row(
        "Random reference, related views, sites",
        REFERENCE,
        simulate_with_reference,
        {"related_views": "abc", "confounds": True},
        None,
        (),
    ),
    Row(
        "Supervised local, random labels, sites",
        LOCAL,
        simulate_with_reference,
        {"confounds": True},
    ),
    Row(
        "Supervised local, labels that follow two views",
        LOCAL,
        simulate_with_reference,
        {"reference_views": "ab"},
    ),
    Row(
        "Bayesian, unequal sites",
        covary.BayesianCCA(max_factors=5, starts=1),
        simulate_heteroscedastic_sites,
    ),
    Row("Tensor, 20 confounds", TENSOR, simulate_confounded),
    Row("Higher-order, 20 confounds", covary.HigherOrderCCA(starts=3), simulate_confounded),
    Row(
        "Higher-order, unequal sites",
        covary.HigherOrderCCA(starts=3),
        simulate_heteroscedastic_sites,
    ),
]


def measure_rates(row, study_count, resample_count):
    """Return the rejection rates of the mode, of any unrelated pair and of an unrelated guide."""
    p_values = []
    for study_index in range(study_count):
        rng = np.random.default_rng([derive_seed(row.label, repr(row[:2])), study_index])
        with warnings.catch_warnings(action="ignore"):
            data, settings = row.simulate(rng, **row.options), {"random_state": rng, "n_jobs": 1}
            test = covary.permutation_test(row.model, data, n_resamples=resample_count, **settings)
        pairs = test.pairs["p"][(test.pairs["first"] + test.pairs["second"]).isin(row.pairs)]
        guide = None if row.options.get("reference_views") else test.p_guide
        p_values.append([row.mode and test.p_values[row.mode - 1], pairs.min(), guide])
    cells = np.array(p_values, float).T
    return ["" if np.isnan(p).all() else f"{100 * np.mean(p <= 0.05):.1f}" for p in cells]


def main():
    # Import by module name, so that worker processes can unpickle these objects.
    from benchmarks.calibration.multiset import BATCHED_ROWS, REFITTED_ROWS, measure_rates

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, nargs=2, default=[2_000, 400])
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    print("| Design | Mode | Any unrelated pair | Guide |\n" + "|---" * 4 + "|")
    for all_rows, study_count, resample_count in zip(
        (BATCHED_ROWS, REFITTED_ROWS), arguments.simulations, (199, 19), strict=True
    ):
        rows = [row for row in all_rows if study_count and arguments.only in row.label]
        results = Parallel(-1, return_as="generator")(
            delayed(measure_rates)(r, study_count, resample_count) for r in rows
        )
        for row, cells in zip(rows, results, strict=True):
            print(f"| {row.label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
