"""The cost of choosing ridge CCA's shrinkage by cross-validation, beside that of "auto".

Run with `python -m benchmarks.speed.ridge`.
"""

import time
import warnings

import covary

SHAPES = [(200, 20, 10, 500), (9_191, 68, 11, 100), (300, 20_000, 10, 12)]
"""The subjects, the features of each view, and the number of resamples."""


def measure_milliseconds(function, shrinkage, data, resample_count):
    """Return the CPU time of one call on one core, divided by `resample_count`."""
    model, start = covary.RidgeCCA(2, shrinkage=shrinkage), time.process_time()
    function(model, data, n_resamples=resample_count, random_state=0, n_jobs=1)
    return 1_000 * (time.process_time() - start) / resample_count


def main():
    warnings.simplefilter("ignore", covary.CovaryWarning)
    warm_up_data = covary.simulate(100, random_state=0).data
    for function in (covary.holdout, covary.bootstrap):
        measure_milliseconds(function, "cv", warm_up_data, 10)
    print('| Data | Function | "auto" (ms per resample) | "cv" | Ratio |\n|---|---|---|---|---|')
    for n, p, q, resample_count in SHAPES:
        data = covary.simulate(n, (p, q), [0.7, 0.5], n_confounds=2, random_state=0).data
        for function in (covary.holdout, covary.bootstrap):
            auto, cv = (
                measure_milliseconds(function, shrinkage, data, resample_count)
                for shrinkage in ("auto", "cv")
            )
            cells = f"{function.__name__} | {auto:.3g} | {cv:.3g} | {cv / auto:.1f}"
            print(f"| {n:,} x {p:,} x {q} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
