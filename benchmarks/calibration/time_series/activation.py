"""False-positive rates and power of the activation test.

Run with `python -m benchmarks.calibration.time_series.activation`.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter

from benchmarks.calibration.runner import print_rates
from benchmarks.designs.bold import (
    build_design_matrix,
    build_image,
    scale_task_regressor,
    simulate_bold_noise,
)
from covary.fmri import AdaptiveKernelCCA, LocalCCA

SLICE_SHAPE, VOLUME_SHAPE = (24, 24, 1), (10, 10, 8)


def measure_false_positives(
    model, rng, shape=SLICE_SHAPE, volumes=150, runs=1, conditions=1, events=False, **noise_settings
):
    """Return whether CCA and the GLM have a significant voxel, and CCA's uncorrected rates."""
    scheme = noise_settings.pop("scheme", "phase")
    drift_scale = noise_settings.pop("drift_scale", 0)
    bold = [simulate_bold_noise(rng, shape, volumes, **noise_settings) for _ in range(runs)]
    bold = [item + drift_scale * simulate_bold_noise(rng, shape, volumes, 0.97) for item in bold]
    designs = [build_design_matrix(volumes, conditions, rng=rng if events else None) for _ in bold]
    motion = [lfilter([1], [1, -0.95], rng.standard_normal((volumes, 6)), axis=0) for _ in bold]
    model.set_params(n_jobs=1).fit(list(map(build_image, bold)), designs, confounds=motion)
    result = model.test("task", n_resamples=99, scheme=scheme, random_state=rng)
    has_false_positive = [item.p_fwe.min() <= 0.05 for item in (result.cca, result.glm)]
    return [*has_false_positive, np.mean(result.cca.p <= 0.05), 50 * np.mean(result.cca.p <= 0.001)]


def measure_power(rng, effect, shape=SLICE_SHAPE, drift_scale=0, scheme="phase", **noise_settings):
    """Return the fraction of the voxels of a line that CCA and the GLM find, after correction."""
    matrix, is_active = build_design_matrix(150), np.zeros(shape, bool)
    is_active[shape[0] // 2, 1:-1, 0] = True
    bold = simulate_bold_noise(
        rng, shape, 150, **noise_settings
    ) + drift_scale * simulate_bold_noise(rng, shape, 150, 0.97)
    bold += effect * is_active[..., None] * scale_task_regressor(matrix)
    model = LocalCCA(n_jobs=1).fit(build_image(bold), matrix)
    result = model.test("task", n_resamples=99, scheme=scheme, random_state=rng)
    power = [np.mean(m.p_fwe[is_active.ravel()] <= 0.05) for m in (result.cca, result.glm)]
    return [*power, np.nan, np.nan]


def build_row(label, model=None, study_fraction=1.0, **settings):
    return label, partial(measure_false_positives, model or LocalCCA(), **settings), study_fraction


ROWS = [
    build_row("AR(0.3), smooth, one slice"),
    build_row("AR(0.7), very smooth", ar_coefficient=0.7, spatial_sigma=1.5),
    build_row("With low-frequency noise of equal size added", drift_scale=1),
    build_row("FWHM of 6 voxels", study_fraction=0.3, spatial_sigma=2.5),
    build_row("White noise", study_fraction=0.2, ar_coefficient=0, spatial_sigma=0),
    build_row("A volume", study_fraction=0.2, shape=VOLUME_SHAPE),
    build_row("Brief events", study_fraction=0.2, events=True),
    build_row(
        "AR(0) to AR(0.6) across the slice",
        study_fraction=0.2,
        ar_coefficient=np.linspace(0, 0.6, 24)[:, None],
    ),
    build_row("8 conditions, 121 volumes", study_fraction=0.2, conditions=8, volumes=121),
    build_row("4 runs of 75", runs=4, volumes=75, study_fraction=0.2),
    build_row("Wavelets", study_fraction=0.2, scheme="wavelet"),
    build_row("Shifts", study_fraction=0.2, scheme="shift"),
    build_row("Maximum constraint", LocalCCA("maximum"), 0.2),
    build_row("Non-negative, no guard", LocalCCA("nonnegative", guard=None), 0.2),
    build_row("p = 2, ψ = 4", LocalCCA(p=2, psi=4), 0.2),
    build_row("p = 0.5", LocalCCA(p=0.5), 0.2),
    build_row("Whole design, 3 conditions", LocalCCA(objective="design"), 0.2, conditions=3),
    build_row("Oriented filters", LocalCCA(oriented=True), 0.2),
    build_row("Kernel", AdaptiveKernelCCA(), 0.2),
    ("Power: AR(0.3)", partial(measure_power, effect=5), 0.1),
    (
        "Power: AR(0.7)",
        partial(measure_power, effect=7, ar_coefficient=0.7, spatial_sigma=1.5),
        0.1,
    ),
    ("Power: low-frequency noise", partial(measure_power, effect=7, drift_scale=1), 0.1),
]

if __name__ == "__main__":
    column_names = [
        "FWE",
        "FWE of the GLM",
        "Voxels with p ≤ 0.05",
        "Voxels with p ≤ 0.001, times 50",
    ]
    print_rates(__doc__, "benchmarks.calibration.time_series.activation", column_names, 1_000)
