"""False-positive rates and power of each test.

Run with `python -m benchmarks.calibration.inference`.
"""

import argparse
import warnings
import zlib

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import covary
from benchmarks.calibration import coverage
from benchmarks.designs import missing_values  # noqa: F401 (the import registers its designs)
from benchmarks.designs.two_views import DESIGNS

MODELS = {"CCA": covary.CCA(), "PLS": covary.PLS(), "RidgeCCA": covary.RidgeCCA()}
MISSING_VALUE_MODELS = {
    "CCA, impute": covary.CCA(prepare=covary.Prepare("impute")),
    "CCA, pairwise": covary.CCA(prepare=covary.Prepare("pairwise")),
    "PLS, impute": covary.PLS(prepare=covary.Prepare("impute")),
    "PLS, pairwise": covary.PLS(prepare=covary.Prepare("pairwise")),
    "CCA, pairwise, 4 components": covary.CCA(prepare=covary.Prepare("pairwise", pca=4)),
}
REFIT_DESIGNS = ["many_confounds", "age_variance", "families"]
ALPHA = 0.05


def run_permutation_test(model, data, design, rng, scheme="auto"):
    result = covary.permutation_test(model, data, n_resamples=199, scheme=scheme, random_state=rng)
    return result.p_values[design.mode - 1] <= ALPHA


def run_refitted_test(model, data, design, rng):
    """Return whether mode 1 is significant for an estimator that is refitted in each resample."""
    result = covary.permutation_test(
        make_pipeline(model), data, n_resamples=19, random_state=rng, n_jobs=1
    )
    return result.p_values[0] <= ALPHA


def run_split_half_test(model, data, design, rng):
    result = covary.split_half(
        model, data, n_resamples=1, n_permutations=39, random_state=rng, n_jobs=1
    )
    return result.p_values[design.mode - 1] <= ALPHA


def run_feature_test(model, data, design, rng):
    """Return whether any feature is a false positive, or the detected fraction if `is_real`."""
    p_values = covary.feature_test(model, data, random_state=rng, n_jobs=1).p_values
    detections, has_false_positive = [], False
    for view, p in p_values.items():
        is_significant, is_associated = p.to_numpy() <= ALPHA, np.zeros(p.shape, dtype=bool)
        is_associated[:, : design.mode - 1 + design.is_real] = (
            design.feature_masks[view] if design.feature_masks else True
        )
        detections.extend(is_significant[is_associated])
        has_false_positive |= is_significant[~is_associated].any()
    return np.mean(detections) if design.is_real else has_false_positive


def run_parametric_test(model, data, design, rng):
    """Return whether the mode is significant; False if a chance autocorrelation raises an error."""
    try:
        table = covary.parametric_test(covary.CCA().fit(data)).to_frame()
    except covary.InputError as error:
        if "autocorrelated" not in str(error):
            raise
        return False
    return table["p_corrected"][design.mode - 1] <= ALPHA


def run_replication_test(model, data, design, rng):
    """Return whether the mode replicates in a second study with other site and confound effects."""
    result = covary.replicate(
        clone(model).fit(data), design.simulate(rng), n_resamples=199, random_state=rng, n_jobs=1
    )
    return result.p_values[design.mode - 1] <= ALPHA


TESTS = {
    "permutation": run_permutation_test,
    "refit": run_refitted_test,
    "split_half": run_split_half_test,
    "feature_test": run_feature_test,
    "parametric": run_parametric_test,
    "replication": run_replication_test,
}


def measure_rejection_rate(test, design_key, model, study_count, **options):
    """Return the mean outcome of `test` over studies seeded by `design_key` and their index."""
    design, outcome_sum = DESIGNS[design_key], 0
    for study_index in range(study_count):
        rng = np.random.default_rng([zlib.crc32(design_key.encode()), study_index])
        with warnings.catch_warnings(action="ignore", category=covary.CovaryWarning):
            outcome_sum += TESTS[test](model, design.simulate(rng), design, rng, **options)
    return outcome_sum / study_count


def _compute_cell(test, design_key, model, study_count):
    import benchmarks.designs.missing_values  # noqa: F401 (for a worker process)

    try:
        rate = measure_rejection_rate(
            test, design_key, (MODELS | MISSING_VALUE_MODELS)[model], study_count
        )
        return f"{100 * rate:.1f}"
    except covary.InputError:
        return "error"


def _print_table(test, design_keys, study_count):
    models = ["CCA"] if test in ("parametric", "refit") else list(MODELS)
    models = ["PLS"] if test == "replication" else models  # it uses only the scores
    models = list(MISSING_VALUE_MODELS) if DESIGNS[design_keys[0]].has_missing_values else models
    print(f"\n{test}\n\n| Design | {' | '.join(models)} |\n" + "|---" * (1 + len(models)) + "|")
    tasks = (
        delayed(_compute_cell)(test, design_key, model, study_count)
        for design_key in design_keys
        for model in models
    )
    row, labels = [], (DESIGNS[design_key].label for design_key in design_keys)
    for cell in Parallel(-1, return_as="generator")(tasks):
        row.append(cell)
        if len(row) == len(models):
            print(f"| {next(labels)} | {' | '.join(row)} |", flush=True)
            row = []


def main():
    parts = [*TESTS, "coverage", "gaps"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=2_000)
    parser.add_argument("--tests", nargs="+", choices=parts, default=parts)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS)
    arguments = parser.parse_args()
    for test in arguments.tests:
        if test == "coverage":
            coverage.print_coverage(MODELS, arguments.simulations)
        elif test == "gaps":
            incomplete_keys = [
                design_key for design_key, d in DESIGNS.items() if d.has_missing_values
            ]
            _print_table("permutation", arguments.designs or incomplete_keys, arguments.simulations)
            _print_table(
                "replication", ["shared_blocks", "gaps_in_new_sites"], arguments.simulations // 2
            )
        else:
            complete = {
                design_key: d for design_key, d in DESIGNS.items() if not d.has_missing_values
            }
            default_keys = [
                design_key
                for design_key, d in complete.items()
                if d.is_core or test == "permutation"
            ]
            if test == "refit":  # refitting is slow, so use fewer designs and studies
                _print_table(test, arguments.designs or REFIT_DESIGNS, arguments.simulations // 4)
            elif test == "replication":  # the studies share no mode, so use only null designs
                null_keys = [
                    design_key
                    for design_key, d in complete.items()
                    if d.mode == 1 and not d.is_real
                ]
                _print_table(test, arguments.designs or null_keys, arguments.simulations)
            else:
                _print_table(test, arguments.designs or default_keys, arguments.simulations)


if __name__ == "__main__":
    main()
