"""Sensitivity and specificity of local CCA, and artefact removal by BSS-CCA.

Run with `python -m benchmarks.calibration.time_series.detection [DATA_DIRECTORY]`.
"""

import sys
from itertools import combinations
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from scipy.ndimage import binary_dilation, gaussian_filter
from scipy.signal import welch
from sklearn.metrics import roc_curve

from benchmarks.designs.bold import (
    build_design_matrix,
    build_image,
    build_thin_shapes,
    scale_task_regressor,
    simulate_bold_noise,
)
from covary.fmri import AdaptiveKernelCCA, LocalCCA
from covary.signals import BSSCCA

MODELS = {
    "Default": LocalCCA(),
    "ψ = 4": LocalCCA(psi=4),
    "No guard": LocalCCA(guard=None),
    "Maximum": LocalCCA("maximum"),
    "Oriented": LocalCCA(oriented=True),
    "Kernel": AdaptiveKernelCCA(),
}
SMOOTHING_FWHMS = (0, 1.5, 2)
"""The FWHMs of the GLM's spatial smoothing, in voxels."""
CLENCH_INTERVALS, REST_INTERVALS = [(8, 14), (82, 85)], [(20, 78)]


def print_table(row_header, column_names, rows):
    print(f"\n| {row_header} | {' | '.join(column_names)} |\n{'|---' * (1 + len(column_names))}|")
    for label, values in rows:
        print(f"| {label} | {' | '.join(f'{value:.3f}' for value in values)} |", flush=True)


def smooth_spatially(values, fwhm):
    return gaussian_filter(values, [fwhm / 2.355] * 3 + [0])


def compute_partial_auc(scores, is_active):
    """Return the mean sensitivity at false-positive rates of up to 10%."""
    false_positive_rates, true_positive_rates, _ = roc_curve(is_active.ravel(), scores.ravel())
    return np.interp(np.linspace(0, 0.1, 201), false_positive_rates, true_positive_rates).mean()


def measure_partial_aucs(rng, is_active, spatial_sigma, models, effect=3):
    matrix = build_design_matrix(150)
    bold = simulate_bold_noise(
        rng, is_active.shape, 150, spatial_sigma=spatial_sigma
    ) + effect * is_active[..., None] * scale_task_regressor(matrix)
    maps = [model.fit(build_image(bold), matrix).contrast_map("task") for model in models]
    maps += [
        LocalCCA().fit(build_image(smooth_spatially(bold, fwhm)), matrix).glm_map("task")
        for fwhm in SMOOTHING_FWHMS
    ]
    return [compute_partial_auc(stat_map.get_fdata(), is_active) for stat_map in maps]


def generate_auc_rows(rng):
    masks = {
        "Lines in a slice": build_thin_shapes(),
        "Lines in a volume": build_thin_shapes(depth=6) & (np.arange(6) % 3 == 1),
        "Sheets in a volume": build_thin_shapes(depth=6),
    }
    for name, is_active in masks.items():
        for kind, spatial_sigma in (("smooth", 0.6), ("spatially white", 0)):
            aucs = [
                measure_partial_aucs(rng, is_active, spatial_sigma, MODELS.values())
                for _ in range(20)
            ]
            yield f"{name}, {kind} noise", np.mean(aucs, axis=0)


def measure_neighbor_rates(rng, effect, models, n_resamples=99):
    """Return, for each model, the significant fraction of the inactive voxels next to a line."""
    matrix, is_active = build_design_matrix(150), np.zeros((24, 24, 1), bool)
    is_active[6::12, 2:-2] = True
    is_inactive_neighbor = (binary_dilation(is_active, np.ones((3, 3, 1))) & ~is_active).ravel()
    bold = build_image(
        simulate_bold_noise(rng, is_active.shape, 150)
        + effect * is_active[..., None] * scale_task_regressor(matrix)
    )
    tests = (
        model.fit(bold, matrix).test("task", n_resamples=n_resamples, random_state=rng)
        for model in models
    )
    return [np.mean(test.cca.p_fwe[is_inactive_neighbor] < 0.05) for test in tests]


def read_haxby_events(directory, onset_shift):
    tables = (pd.read_csv(path, sep="\t") for path in sorted(directory.glob("run*.tsv")))
    return [events.assign(onset=events["onset"] - onset_shift) for events in tables]


def run_sham_study(rng, directory, onset_shift):
    """Return whether CCA and the GLM detect a condition with random onsets in two real runs."""
    run_indices, bold = rng.permutation(12)[:2], sorted(directory.glob("run*.nii.gz"))
    events = [read_haxby_events(directory, onset_shift)[index] for index in run_indices]
    blocks = (
        {"onset": rng.uniform(0, 280, 7), "duration": 15, "trial_type": "fake"} for _ in run_indices
    )
    events = [
        pd.concat([run_events, pd.DataFrame(sham_events)])
        for run_events, sham_events in zip(events, blocks, strict=True)
    ]
    model = LocalCCA().fit(
        [bold[index] for index in run_indices], events, mask_img=directory / "mask.nii.gz"
    )
    result = model.test("fake", n_resamples=39, random_state=rng)
    return [maps.p_fwe.min() <= 0.05 for maps in (result.cca, result.glm)]


def measure_reproducibility(directory, models, onset_shift):
    """Return the correlation of the odd and even runs' signed √F maps for each category pair."""
    mask, halves = nibabel.load(directory / "mask.nii.gz"), []
    for first in (0, 1):
        bold = sorted(directory.glob("run*.nii.gz"))[first::2]
        fit_arguments = {
            "design": read_haxby_events(directory, onset_shift)[first::2],
            "mask_img": mask,
        }
        map_functions = [model.fit(bold, **fit_arguments).contrast_map for model in models]
        for fwhm in SMOOTHING_FWHMS:
            runs = [smooth_image(run, fwhm) for run in map(nibabel.load, bold)]
            map_functions.append(LocalCCA(t_r=2.5).fit(runs, **fit_arguments).glm_map)
        pairs = [
            f"{a} - {b}" for a, b in combinations(sorted(map_functions[0].__self__.conditions_), 2)
        ]
        maps = np.array(
            [
                [compute_map(pair).get_fdata()[mask.get_fdata() > 0] for pair in pairs]
                for compute_map in map_functions
            ]
        )
        halves.append(np.sign(maps) * np.sqrt(np.abs(maps)))
    r = [
        [np.corrcoef(a, b)[0, 1] for a, b in zip(*half_maps, strict=True)]
        for half_maps in zip(*halves, strict=True)
    ]
    return pd.DataFrame(r, columns=pairs)


def smooth_image(run, fwhm):
    return nibabel.Nifti1Image(smooth_spatially(run.get_fdata(), fwhm), run.affine)


def compute_band_power(values, intervals, low, high):
    """Return the power from `low` to `high` Hz in `intervals`, excluding 55 to 65 Hz."""
    total_power = 0
    for start, stop in intervals:
        frequencies, spectrum = welch(
            values[250 * start : 250 * stop], 250, nperseg=500, axis=0, detrend="linear"
        )
        total_power += (stop - start) * spectrum[
            (frequencies >= low) & (frequencies <= high) & (abs(frequencies - 60) > 5)
        ].sum()
    return total_power


def measure_retained_power(directory, **settings):
    raw = pd.read_csv(next(directory.glob("OpenBCI*")), comment="%").iloc[:, 1:9].to_numpy()
    cleaned = BSSCCA(sfreq=250, **settings).fit_transform(raw)
    return [
        compute_band_power(cleaned, *band) / compute_band_power(raw, *band)
        for band in ((CLENCH_INTERVALS, 30, 100), (REST_INTERVALS, 8, 13))
    ]


def main():
    rng = np.random.default_rng(1)
    data_directory = Path(sys.argv[1] if sys.argv[1:] else "../shared/data")
    names = [*MODELS, *(f"GLM, FWHM {fwhm:g}" for fwhm in SMOOTHING_FWHMS)]
    print_table("Partial ROC area", names, generate_auc_rows(rng))
    rows = (
        (
            effect,
            np.mean([measure_neighbor_rates(rng, effect, MODELS.values()) for _ in range(10)], 0),
        )
        for effect in (4, 6, 10, 30)
    )
    print_table("Strength of the line", MODELS, rows)
    for onset_shift in (0, 5):
        r = measure_reproducibility(data_directory / "haxby_slice", MODELS.values(), onset_shift)
        rows = [("face - house", r["face - house"]), ("Mean of 28 pairs", r.mean(axis=1))]
        print_table(f"Odd against even runs, onsets {onset_shift} s earlier", names, rows)
        outcomes = [
            run_sham_study(rng, data_directory / "haxby_slice", onset_shift) for _ in range(300)
        ]
        print_table(
            "Sham blocks", ["CCA", "GLM"], [("False-positive rate", np.mean(outcomes, axis=0))]
        )
    rows = (
        (window or "None", measure_retained_power(data_directory / "eeg_jaw_clench", window=window))
        for window in (None, 1, 2, 4)
    )
    print_table("Window, s", ["30 to 100 Hz during clenches", "Alpha between clenches"], rows)


if __name__ == "__main__":
    main()
