"""Simulated BOLD runs."""

import nibabel
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter
from scipy.stats import gamma


def build_image(values):
    return nibabel.Nifti1Image(np.asarray(values, np.float32), np.diag([3.0, 3, 3, 1]))


def build_design_matrix(volumes, conditions=1, block_length=10, rng=None):
    """Return a design with a TR of 2 s: blocks alternating with rest, or brief events if `rng` is
    set.
    """
    times = np.arange(volumes)
    condition_codes = (
        rng.integers(2 * conditions, size=volumes)
        if rng
        else times // block_length % (conditions + 1)
    )
    response = gamma.pdf(2 * times[:16], 6) - gamma.pdf(2 * times[:16], 16) / 6
    names = ["task", *(f"other{index}" for index in range(1, conditions))]
    table = {name: lfilter(response, 1, condition_codes == i) for i, name in enumerate(names, 1)}
    drift_orders = range(1, 1 + volumes // 32)
    table |= {
        f"drift_{index}": np.cos(np.pi * index * (times + 0.5) / volumes) for index in drift_orders
    }
    return pd.DataFrame(table).assign(constant=1.0)


def simulate_bold_noise(rng, shape, volumes, ar_coefficient=0.3, spatial_sigma=0.6):
    """Return noise of shape (*shape, volumes) that is AR(1) in time and smoothed in space.

    `ar_coefficient` may differ between voxels. `spatial_sigma` is the kernel's SD in voxels.
    """
    series = gaussian_filter(rng.standard_normal((volumes + 30, *shape)), (0, *[spatial_sigma] * 3))
    for volume in range(1, len(series)):
        series[volume] += ar_coefficient * series[volume - 1]
    return np.moveaxis(series[30:] / series[30:].std(axis=0).mean(), 0, -1)


def build_thin_shapes(size=40, depth=1):
    """Return a mask of a ring, a line and a diagonal, each one voxel wide, in all slices."""
    x, y = np.mgrid[:size, :size] / size
    mask = np.abs(np.hypot(x - 0.32, y - 0.32) - 0.2) < 0.5 / size
    mask[int(0.85 * size), size // 10 : -size // 10] = True
    mask |= (np.abs(x + y - 1.1) < 0.5 / size) & (x > 0.2) & (x < 0.7)
    return np.repeat(mask[..., None], depth, axis=2)


def scale_task_regressor(matrix):
    """Return the task regressor, scaled so that its t statistic is about 1 in unit white noise."""
    other_columns = matrix.drop(columns="task").to_numpy()
    residuals = matrix["task"] - other_columns @ np.linalg.lstsq(other_columns, matrix["task"])[0]
    return matrix["task"].to_numpy() / np.linalg.norm(residuals)
