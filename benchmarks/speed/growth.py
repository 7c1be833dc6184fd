"""The cost of one more resample at n and at 10 n subjects: python -m benchmarks.speed.growth."""

from functools import partial

import covary
from benchmarks.speed.timing import time_call
from benchmarks.workloads.release_comparison import simulate_cohort

SHAPES = [(4_051, (162, 43)), (9_191, (68, 11))]
WORK = {
    "Sign flip": (covary.permutation_test, 20_479),
    "Held-out split": (covary.holdout, 400),
    "Split half": (partial(covary.split_half, n_permutations=0), 200),
    "Bootstrap sample": (covary.bootstrap, 400),
}


def measure_marginal_seconds(function, count, data):
    """Return the difference between `count` and three times as many resamples, per resample."""
    run = partial(function, covary.CCA(10), data, random_state=0)
    short, long = (time_call(partial(run, n_resamples=k * count), 2)[0] for k in (1, 3))
    return (long - short) / (2 * count)


def main():
    print("| Resample | Shape | At n, ms | At 10 n, ms | Ratio |\n" + "|---" * 5 + "|")
    for row_count, widths in SHAPES:
        samples = [simulate_cohort(count, widths) for count in (row_count, 10 * row_count)]
        for name, (function, count) in WORK.items():
            small, large = (measure_marginal_seconds(function, count, data) for data in samples)
            shape = f"{row_count:,} x {widths[0]} x {widths[1]}"
            cells = f"{1e3 * small:.3g} | {1e3 * large:.3g} | {large / small:.1f}"
            print(f"| {name} | {shape} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
