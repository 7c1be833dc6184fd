"""Time of local and lagged CCA, compared with SciPy and meegkit.

Run with `python -m benchmarks.speed.time_series`.
"""

from functools import partial
from itertools import product

import numpy as np
from scipy.optimize import minimize, nnls
from scipy.signal import lfilter

from benchmarks.designs.bold import build_design_matrix, build_image, simulate_bold_noise
from benchmarks.speed.timing import (
    get_peak_megabytes,
    prepare_run,
    print_row,
    run_in_subprocess,
    time_call,
)
from covary.fmri import LocalCCA
from covary.signals import LaggedCCA

SAMPLED_VOXEL_COUNT = 300
NEIGHBOR_OFFSETS = np.array(
    sorted(product((-1, 0, 1), repeat=3), key=lambda offset: np.abs(offset).sum())
)


def simulate_brain(seed):
    x, y, z = np.ogrid[-1:1:53j, -1:1:63j, -1:1:38j]
    mask = x**2 + y**2 + z**2 < 0.975
    return simulate_bold_noise(np.random.default_rng(seed), mask.shape, 200).astype(
        "f4", order="C"
    ), mask


def solve_with_nnls(series, target):
    rays = series + series[:, :1] * (np.arange(series.shape[1]) > 0)
    return max(1 - nnls(rays, sign * target)[1] ** 2 for sign in (1, -1))


def solve_with_slsqp(series, target):
    gram, z, center_indicator = series.T @ series, series.T @ target, np.eye(series.shape[1])[0]

    def compute_loss(weights, z):
        effect, gram_weights = z @ weights, gram @ weights
        ratio = abs(effect) / (weights @ gram_weights)
        return -100 * ratio * effect, -200 * ratio * (z - ratio * np.sign(effect) * gram_weights)

    constraint = {
        "type": "ineq",
        "fun": lambda w: 2 * w[0] - w.sum(),
        "jac": lambda _: 2 * center_indicator - 1,
    }
    bounds = [(1, 1)] + [(0, None)] * (len(center_indicator) - 1)
    options = {"jac": True, "method": "SLSQP", "bounds": bounds, "constraints": constraint}
    return (
        -min(
            minimize(compute_loss, center_indicator, (sign * z,), **options).fun for sign in (1, -1)
        )
        / 100
    )


def measure_peak_memory(seed):
    bold, mask = simulate_brain(seed)
    LocalCCA().fit(build_image(bold), build_design_matrix(200), mask_img=build_image(mask)).test(
        "task"
    )
    return get_peak_megabytes() * 2**20 / 1e9


def benchmark_local_cca(seed):
    """Time covary from the image, and the solver loops from series that are already detrended."""
    (bold, mask) = simulate_brain(seed)
    matrix = build_design_matrix(200)
    rng = np.random.default_rng(seed)
    images = (build_image(bold), build_image(mask))
    drifts = np.linalg.qr(matrix.drop(columns="task"))[0]

    def fit_covary(**settings):
        model = LocalCCA(**settings).fit(images[0], matrix, mask_img=images[1])
        return model, model.contrast_map("task")

    seconds, (model, _) = time_call(fit_covary, 4)
    target, residuals = (
        values - values @ drifts @ drifts.T for values in (matrix["task"].to_numpy(), bold)
    )
    target /= np.linalg.norm(target)
    residuals /= np.linalg.norm(
        residuals - np.multiply.outer(residuals @ target, target), axis=-1, keepdims=True
    )
    padded_mask, voxels = np.pad(mask, 1), rng.permutation(np.argwhere(mask))[:SAMPLED_VOXEL_COUNT]

    def solve_voxels(solver):
        neighborhoods = (
            values[padded_mask[tuple(values.T + 1)]]
            for values in voxels[:, None] + NEIGHBOR_OFFSETS
        )
        return np.array([solver(residuals[tuple(values.T)].T, target) for values in neighborhoods])

    unguarded_model, statistic = fit_covary(guard=None, noise_model="ols")
    weights = unguarded_model.weights_map("task").get_fdata()[tuple(voxels.T)]
    residual_dof = (
        201 - matrix.shape[1] - np.sum(weights > 1e-4 * weights.max(axis=1, keepdims=True), axis=1)
    )
    ratios = np.abs(statistic.get_fdata()[tuple(voxels.T)]) / residual_dof
    for name, solver in (("nnls", solve_with_nnls), ("SLSQP", solve_with_slsqp)):
        peer_seconds, r_squared = time_call(partial(solve_voxels, solver), 3)
        metric = f"mean r² {np.mean(ratios / (1 + ratios)):.5f} / {r_squared.mean():.5f}"
        print_row(
            f"{mask.sum():,} voxels, against {name}",
            seconds,
            peer_seconds * mask.sum() / SAMPLED_VOXEL_COUNT,
            metric,
        )
    print(f"| The test, 999 surrogates | {time_call(partial(model.test, 'task'))[0]:.3g} | | | |")
    peak = run_in_subprocess(measure_peak_memory, seed)
    print(f"| Peak memory, with the simulation | {peak:.2f} GB | | | |")


def benchmark_lagged_cca(seed):
    from meegkit.cca import nt_cca
    from meegkit.utils import multishift

    rng = np.random.default_rng(seed)
    for trials, samples, lags, response_lags, shifts in (
        (16, 6_400, 40, 1, 1),
        (16, 6_400, 40, 10, 1),
        (16, 6_400, 1, 1, 40),
        (16, 6_400, 20, 1, 10),
        (200, 256, 30, 1, 1),
    ):
        sound = lfilter([1], [1, -0.8], rng.standard_normal((trials, samples, 1)), axis=1)
        eeg = rng.standard_normal((trials, samples, 64))
        eeg += 0.02 * np.roll(sound, 5, axis=1) * rng.standard_normal(64)
        model = LaggedCCA(lags=lags - 1, response_lags=response_lags - 1, shifts=shifts - 1)

        def run_meegkit(sound=sound, eeg=eeg, counts=(lags, -response_lags), shifts=shifts):
            lagged_views = []
            for values, count in zip((sound, eeg), counts, strict=True):
                values = np.moveaxis(values - values.mean(axis=1, keepdims=True), 0, -1)
                if abs(count) > 1:
                    values = multishift(values, np.arange(0, count, np.sign(count)), reshape=True)
                lagged_views.append(values)
            return nt_cca(*lagged_views, lags=np.arange(shifts))[2]

        peer_seconds, r = time_call(run_meegkit, 2)
        covary_seconds, _ = time_call(partial(model.fit, sound, eeg), 4)
        label = f"{trials} x {samples:,} x 64; {lags} and {response_lags} lags; {shifts} shifts"
        print_row(
            label,
            covary_seconds,
            peer_seconds,
            f"r {model.correlations_[0]:.3f} / {r[0].max():.3f}",
        )


if __name__ == "__main__":
    tasks, seed = prepare_run(
        __doc__,
        "Result",
        {"local": benchmark_local_cca, "lagged": benchmark_lagged_cca},
        peer="other tool",
    )
    for task in tasks:
        task(seed)
