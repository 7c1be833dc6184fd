"""Time the whole published protocol at ABCD shape: python -m benchmarks.speed.protocol."""

from functools import partial

import covary
from benchmarks.speed.timing import time_call
from benchmarks.workloads.implementations import simulate_data

STEPS = {
    "10,000 permutations": partial(covary.permutation_test, n_resamples=10_000),
    "10,000 split halves": partial(covary.split_half, n_resamples=10_000, n_permutations=0),
    "10,000 train-test splits": partial(covary.holdout, n_resamples=10_000),
    "1,000 bootstraps": partial(covary.bootstrap, n_resamples=1_000),
}


def main():
    x, y, z = simulate_data("abcd")
    data = covary.Views({"X": x, "Y": y}, confounds=z)
    print(f"| Model | {' | '.join(STEPS)} | Total |\n" + "|---" * (2 + len(STEPS)) + "|")
    for model in (covary.CCA(), covary.PLS()):
        seconds = [time_call(partial(s, model, data, random_state=0))[0] for s in STEPS.values()]
        cells = " | ".join(f"{value:.1f} s" for value in (*seconds, sum(seconds)))
        print(f"| {type(model).__name__} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
