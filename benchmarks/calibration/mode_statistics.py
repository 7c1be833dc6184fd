"""Error rates of the default statistic of `permutation_test`, and its power beside Wilks'.

Run with `python -m benchmarks.calibration.mode_statistics`. Each view has two private factors, and
each true mode loads on three features that no other mode uses.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

import covary
from benchmarks.calibration.runner import print_rates

_RESAMPLE_COUNT = 99
_MODE_WIDTH = 3
_POWER_FRACTION = 0.1


@dataclass(frozen=True)
class ModelCase:
    """An estimator, the shape of its studies, and the loading of a barely detectable mode."""

    build_model: partial
    shape: tuple[int, int, int]
    weak_loading: float


MODEL_CASES = {
    "CCA": ModelCase(partial(covary.CCA), (140, 15, 9), 0.68),
    "PLS": ModelCase(partial(covary.PLS), (140, 15, 9), 0.68),
    "Wide ridge": ModelCase(partial(covary.RidgeCCA, shrinkage="auto"), (60, 75, 9), 1.5),
    "Tuned ridge": ModelCase(partial(covary.RidgeCCA, shrinkage="cv"), (140, 15, 9), 0.68),
}


def simulate_study(rng, shape, loadings=(), difficulty=None):
    """Return two views with one mode for each of `loadings`."""
    row_count, *widths = shape
    groups = np.sort(rng.integers(row_count // 2, size=row_count))
    motion, latents = rng.normal(size=(row_count, 1)), rng.normal(size=(row_count, len(loadings)))
    views = {}
    for name, width in zip("XY", widths, strict=True):
        values = rng.normal(size=(row_count, width))
        values += rng.normal(size=(row_count, 2)) @ rng.normal(0, 0.6, (2, width))
        values[:, : _MODE_WIDTH * len(loadings)] += np.repeat(latents * loadings, _MODE_WIDTH, 1)
        if difficulty == "unequal noise":
            values = values * np.exp(0.35 * motion) + 0.5 * motion
        elif difficulty == "families":
            values += rng.normal(size=(row_count, width))[groups]
        elif difficulty == "skew":
            values = np.exp(0.7 * values)
        views[name] = values
    return covary.Views(
        views,
        confounds=motion if difficulty == "unequal noise" else None,
        groups=groups if difficulty == "families" else None,
    )


def run_tests(model, simulate, statistics, rng):
    """Return whether the last mode of `model` is significant with each statistic."""
    data, seed, outcomes = simulate(rng), int(rng.integers(2**32)), [np.nan, np.nan]
    options = {"n_resamples": _RESAMPLE_COUNT, "random_state": seed, "n_jobs": 1}
    for index, statistic in enumerate(statistics):
        result = covary.permutation_test(model, data, statistic=statistic, **options)
        outcomes[index] = result.p_values[-1] <= 0.05
    return outcomes


def list_rows():
    """Yield each row's label, its function of a generator, and its fraction of the studies."""
    for name, case in MODEL_CASES.items():
        simulate, weak = partial(simulate_study, shape=case.shape), case.weak_loading
        null_designs = {
            "no mode": (1, simulate),
            "mode 3 after two": (3, partial(simulate, loadings=(2.5 * weak, 1.8 * weak))),
        }
        for difficulty in ("unequal noise", "families", "skew") * (name != "Tuned ridge"):
            null_designs[difficulty] = 1, partial(simulate, difficulty=difficulty)
        if name != "Wide ridge":  # one fit to a wide view of this many subjects takes a second
            large_shape = (1_100, 7, 4)
            null_designs["buckets"] = 1, partial(simulate, shape=large_shape, difficulty="skew")
        for label, (mode, design) in null_designs.items():
            yield (
                f"{name}: {label}",
                partial(run_tests, case.build_model(mode), design, ["auto"]),
                1,
            )
        power_designs = {
            "one mode": (1, (weak,)),
            "three weaker modes": (1, (0.8 * weak,) * 3),
            "mode 2 after a strong mode": (2, (2.5 * weak, weak)),
        }
        for label, (mode, loadings) in power_designs.items():
            design = partial(simulate, loadings=loadings)
            test = partial(run_tests, case.build_model(mode), design, ["auto", "wilks"])
            yield f"{name}: power, {label}", test, _POWER_FRACTION


ROWS = list(list_rows())

if __name__ == "__main__":
    print_rates(__doc__, "benchmarks.calibration.mode_statistics", ["auto", "wilks"], 2_000)
