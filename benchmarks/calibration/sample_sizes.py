"""Sample-size curves and plans, compared with their population values.

Run with `python -m benchmarks.calibration.sample_sizes`.
"""

import argparse
import warnings

import numpy as np
from joblib import Parallel, delayed

import covary
from benchmarks.designs.cohorts import FULL_PREPARE, simulate_cohort

# The method, the population correlation, the features, and the confounds.
PLANS = [
    (method, *case)
    for method in ("cca", "pls")
    for case in [
        (0.1, (5, 5), 0),
        (0.3, (5, 5), 0),
        (0.5, (5, 5), 0),
        (0.3, (20, 20), 0),
        (0.4, (68, 6), 10),
    ]
]
# The population correlation, the pilot's size, and the number of pilots.
PILOTS = [(0.0, 100, 400), (0.3, 100, 1200), (0.3, 400, 100), (0.5, 100, 150), (0.5, 400, 50)]


def print_curves():
    """Print the curves of two cohorts, and compare the ensemble with one CCA in the first."""
    cohorts = {
        "usual": simulate_cohort(6_000, 0.36, True, 10),
        "strong": simulate_cohort(6_000, 0.5, True, 10, 1),
    }
    settings = {"sizes": [50, 100, 200, 350, 600, 1000, 3000], "random_state": 0}
    single = covary.sample_size_curve(covary.CCA(1, prepare=FULL_PREPARE), cohorts, **settings)
    print(single.summary.to_string(), single, sep="\n")
    print(
        "True r, from 40,514 subjects:",
        estimate_true_correlation(0.36),
        estimate_true_correlation(0.5),
        flush=True,
    )
    model, first_cohort = covary.EnsembleCCA(1, prepare=FULL_PREPARE), {"usual": cohorts["usual"]}
    ensemble = covary.sample_size_curve(model, first_cohort, n_resamples=10, **settings)
    a, b = (
        curve.to_frame().set_index(["cohort", "size", "repeat"]) for curve in (single, ensemble)
    )
    change = (b - a.loc[b.index])[["r_train", "r_test"]]
    print("Ensemble minus single CCA:", change.groupby("size").agg(["mean", "sem"]), sep="\n")


def estimate_true_correlation(correlation):
    model = covary.CCA(1, prepare=FULL_PREPARE).fit(
        simulate_cohort(correlation=correlation, has_missing_values=True, confounds=10)
    )
    return round(
        model.score(
            simulate_cohort(correlation=correlation, has_missing_values=True, confounds=10, seed=9)
        ),
        3,
    )


def simulate_study(method, correlation, features, confounds, size, seed):
    return covary.simulate(
        size, features, correlation, method=method, n_confounds=confounds, random_state=seed
    )


def build_model(method):
    return (covary.CCA if method == "cca" else covary.PLS)(1)


def is_mode_detected(case, size, seed):
    data = simulate_study(*case, size, seed).data
    return (
        covary.permutation_test(
            build_model(case[0]), data, n_resamples=999, random_state=seed, n_jobs=1
        ).p_values[0]
        < 0.05
    )


def compute_error(case, size, seed, quantity):
    """Return the larger of the two views' errors in `quantity`, as 1 minus the similarity."""
    simulation = simulate_study(*case, size, seed)
    estimates, errors = getattr(build_model(case[0]).fit(simulation.data), f"{quantity}_"), []
    for view, expected in getattr(simulation, quantity).items():
        a, b = (t[1] - t[1].mean() * (quantity == "loadings") for t in (estimates[view], expected))
        errors.append(1 - abs(a @ b) / np.sqrt((a @ a) * (b @ b)))
    return max(errors)


def average_over_seeds(task, study_count, *arguments):
    leading_arguments, trailing_arguments = arguments[:2], arguments[2:]
    return np.mean(
        Parallel(-1)(
            delayed(task)(*leading_arguments, 10**6 + i, *trailing_arguments)
            for i in range(study_count)
        )
    )


def print_plans():
    """Print the power and errors in new studies of the planned sizes, with `permutation_test`."""
    print(
        "| Method | r | Features | For power | Power, % | For weights | Error | For loadings ",
        end="",
    )
    print("| Error | For all goals | Shortcut |\n" + "|---" * 11 + "|")
    for case in PLANS:
        method, r, features, confounds = case
        plan = covary.required_sample_size(
            r, features, method=method, n_confounds=confounds, random_state=0
        )
        sizes = plan.sizes
        cells = [
            f"{sizes['power']:,}",
            f"{100 * average_over_seeds(is_mode_detected, 1000, case, sizes['power']):.1f}",
        ]
        for goal in ("weights", "loadings"):
            cells += [
                f"{sizes[goal]:,}",
                f"{average_over_seeds(compute_error, 300, case, sizes[goal], goal):.3f}",
            ]
        cells += [f"{max(sizes.values()):,}", f"{plan.shortcut:,}"]
        shape = f"{features[0]} x {features[1]}" + f", {confounds} confounds" * bool(confounds)
        print(f"| {method.upper()} | {r} | {shape} | {' | '.join(cells)} |", flush=True)


def plan_from_pilot(r, size, seed):
    pilot = simulate_study("cca", r, (10, 5), 0, size, seed).data
    try:
        plan = covary.required_sample_size(pilot=pilot, n_resamples=50, random_state=seed, n_jobs=1)
    except covary.InputError:
        return np.nan, np.nan, np.nan
    return plan.pilot.r_train, plan.correlation, plan.sizes["power"]


def print_pilot_plans():
    """Print the plans from pilots of 10 x 5 features. Designs that yield few plans use more
    pilots.
    """
    print("| True r | Pilot size | Pilots | Plans made, % | In-sample r | Planned r ", end="")
    print("| Large enough, % of plans | Too small, % of pilots |\n" + "|---" * 8 + "|")
    for r, size, pilot_count in PILOTS:
        results = np.array(
            Parallel(-1)(delayed(plan_from_pilot)(r, size, i) for i in range(pilot_count))
        )
        plans_made = results[~np.isnan(results[:, 0])]
        required_size = (
            covary.required_sample_size(r, (10, 5), random_state=0).sizes["power"] if r else np.inf
        )
        cells = [f"{r} | {size} | {pilot_count:,} | {100 * len(plans_made) / pilot_count:.1f}"]
        if len(plans_made):
            cells += [f"{value:.2f}" for value in np.median(plans_made[:, :2], axis=0)]
            cells.append(f"{100 * np.mean(plans_made[:, 2] >= required_size):.0f}")
        else:
            cells += ["–"] * 3
        cells.append(f"{100 * np.sum(plans_made[:, 2] < required_size) / pilot_count:.1f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parts = {"pattern": print_curves, "plans": print_plans, "pilots": print_pilot_plans}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    warnings.simplefilter("ignore", covary.CovaryWarning)
    for name in parser.parse_args().parts:
        parts[name]()
