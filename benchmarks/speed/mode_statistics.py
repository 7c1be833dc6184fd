"""The time of the default statistic of `permutation_test`, beside that of `statistic="wilks"`.

Run with `python -m benchmarks.speed.mode_statistics`. Each test has 10,000 permutations of all
modes, and its time includes the set-up.
"""

from functools import partial

import covary
from benchmarks.speed.timing import time_call
from benchmarks.workloads.implementations import simulate_data

_REPEAT_COUNTS = {"small": 5, "abcd": 5, "biobank": 2}


def main():
    print("| Model | Shape | Default, s | Wilks, s | Ratio |\n" + "|---" * 5 + "|")
    for shape, repeat_count in _REPEAT_COUNTS.items():
        data = covary.Views(dict(zip("XY", simulate_data(shape), strict=False)))
        for model in (covary.CCA(), covary.PLS()):
            run_test = partial(covary.permutation_test, model, data, random_state=0)
            default_seconds, wilks_seconds = (
                time_call(partial(run_test, statistic=statistic), repeat_count)[0]
                for statistic in ("auto", "wilks")
            )
            cells = f"{default_seconds:.3g} | {wilks_seconds:.3g}"
            ratio = default_seconds / wilks_seconds
            print(f"| {type(model).__name__} | {shape} | {cells} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
