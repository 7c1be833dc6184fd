"""The command line of the calibration modules that define a list of `ROWS`."""

import argparse
import warnings
from importlib import import_module

import numpy as np
from joblib import Parallel, delayed

from benchmarks.calibration.seeds import derive_seed


def _compute_row(module, row_index, study_count):
    label, run_study, study_fraction = import_module(module).ROWS[row_index]
    seeds = ([derive_seed(label), index] for index in range(int(study_fraction * study_count)))
    with warnings.catch_warnings(action="ignore"):
        outcomes = [run_study(np.random.default_rng(seed)) for seed in seeds]
    rates = " | ".join(f"{100 * rate:.1f}" for rate in np.atleast_1d(np.mean(outcomes, axis=0)))
    return f"| {label} | {len(outcomes):,} | {rates.replace('nan', '')} |"


def print_rates(description, module, column_names, default_study_count):
    """Parse the command line, and print the mean outcomes of the `ROWS` of `module` in percent.

    Each row is a label, a function that simulates and tests one study, and the fraction of
    `--simulations` to run.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--simulations", type=int, default=default_study_count)
    parser.add_argument("--only", default="", help="run only the rows whose label has this text")
    arguments = parser.parse_args()
    indices = [i for i, row in enumerate(import_module(module).ROWS) if arguments.only in row[0]]
    print(f"| Design | Studies | {' | '.join(column_names)} |")
    print("|---" * (2 + len(column_names)) + "|")
    tasks = (delayed(_compute_row)(module, index, arguments.simulations) for index in indices)
    for line in Parallel(-1, return_as="generator")(tasks):
        print(line, flush=True)
