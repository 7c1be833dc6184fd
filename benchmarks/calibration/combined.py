"""False positives and power under default settings: python -m benchmarks.calibration.combined."""

import argparse
import warnings
import zlib
from itertools import product

import numpy as np
from joblib import Parallel, delayed

import covary
from benchmarks.designs.combined import DESIGNS, LABELS, simulate_study

MODELS = {
    "CCA": covary.CCA,
    "PLS": covary.PLS,
    "RidgeCCA": covary.RidgeCCA,
    "SparseCCA": covary.SparseCCA,
    "MultisetCCA": covary.MultisetCCA,
}
ALPHA = 0.05


def measure_rejection_rate(design, model_name, has_mode, study_count, seed=0):
    """Return the fraction of the studies in which the design's tested mode has p <= ALPHA."""
    mode_count, is_sparse = 1 + (design == "second_mode"), model_name == "SparseCCA"
    if is_sparse and mode_count > 1:
        return np.nan
    rejection_count = 0
    for index in range(study_count):
        rng = np.random.default_rng([zlib.crc32(design.encode()), seed, has_mode, index])
        data = simulate_study(design, rng, has_mode, 3 if model_name == "MultisetCCA" else 2)
        prepare = covary.Prepare("impute") if data.has_missing_values() else None
        with warnings.catch_warnings(action="ignore", category=covary.CovaryWarning):
            result = covary.permutation_test(
                MODELS[model_name](n_components=mode_count, prepare=prepare),
                data,
                n_resamples=19 if is_sparse else 199,
                random_state=rng,
                n_jobs=1,
            )
        rejection_count += result.p_values[-1] <= ALPHA
    return rejection_count / study_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--null-studies", type=int, default=2_000)
    parser.add_argument("--power-studies", type=int, default=500)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    def format_cell(design, model_name):
        counts = {False: options.null_studies, True: options.power_studies}
        rates = (
            measure_rejection_rate(design, model_name, has_mode, count, options.seed)
            for has_mode, count in counts.items()
            if count
        )
        return " / ".join(f"{100 * rate:.1f}" for rate in rates if not np.isnan(rate))

    print(f"| Design | {' | '.join(MODELS)} |\n{'|---' * (1 + len(MODELS))}|")
    tasks = (delayed(format_cell)(*cell) for cell in product(options.designs, MODELS))
    cells = Parallel(-1, return_as="generator")(tasks)
    for design in options.designs:
        print(f"| {LABELS[design]} | {' | '.join(next(cells) for _ in MODELS)} |", flush=True)


if __name__ == "__main__":
    main()
