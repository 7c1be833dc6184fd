"""Local and kernel CCA, from images to p-values."""

from itertools import product

import nibabel
import numpy as np
import pandas as pd
import pytest
from nilearn.glm.first_level import FirstLevelModel
from oracles import compute_residuals, get_shared_path
from scipy.ndimage import correlate
from scipy.optimize import nnls
from sklearn.base import clone

from benchmarks.calibration.time_series import detection
from benchmarks.calibration.time_series.activation import measure_false_positives
from benchmarks.designs.bold import (
    build_design_matrix,
    build_image,
    build_thin_shapes,
    scale_task_regressor,
    simulate_bold_noise,
)
from covary import CovaryWarning, InputError
from covary.fmri import AdaptiveKernelCCA, LocalCCA
from covary.fmri.neighborhoods import build_oriented_filters
from covary.fmri.significance.nulls import estimate_scale_error

DESIGN_MATRIX = build_design_matrix(120, 2)


@pytest.fixture
def bold(rng):
    values = 1000 + simulate_bold_noise(rng, (6, 5, 4), 120)
    values[2, 1:4, 1] += 12 * scale_task_regressor(DESIGN_MATRIX)
    return values.astype("f4").astype(float)


def decompose_series(bold):
    """Return each voxel's residuals and task effect, and the residualised unit task regressor."""
    nuisance = DESIGN_MATRIX.drop(columns="task").to_numpy()
    target = compute_residuals(DESIGN_MATRIX["task"].to_numpy(), nuisance)
    series = compute_residuals(bold.reshape(-1, 120).T, nuisance).T.reshape(bold.shape)
    target = target / np.linalg.norm(target)
    return series - np.multiply.outer(series @ target, target), series @ target, target


@pytest.mark.parametrize("settings", [{"psi": 1e9}, {"psi": 1e20, "p": 2}, {"psi": np.inf}])
@pytest.mark.filterwarnings("ignore:.*(mask|t_r)")
def test_large_psi_matches_nilearn_glm(bold, settings):
    reference = FirstLevelModel(mask_img=False, noise_model="ols", signal_scaling=False)
    t = reference.fit(build_image(bold), design_matrices=DESIGN_MATRIX).compute_contrast(
        "task - 2 * other1", output_type="stat"
    )
    model = LocalCCA(noise_model="ols", **settings).fit(build_image(bold), DESIGN_MATRIX)
    for actual in (
        model.contrast_map("task - 2 * other1"),
        model.glm_map({"task": 1, "other1": -2}),
    ):
        np.testing.assert_allclose(
            actual.get_fdata(), t.get_fdata() * abs(t.get_fdata()), 1e-3, 1e-3
        )


@pytest.mark.parametrize("neighbourhood", ["3d", "2d"])
def test_local_cca_matches_voxelwise_nnls(bold, rng, neighbourhood):
    mask, (noise_series, effects, target) = rng.random(bold.shape[:3]) < 0.8, decompose_series(bold)
    model = LocalCCA(noise_model="ols", guard=None, neighbourhood=neighbourhood)
    actual = (
        model.fit(build_image(bold), DESIGN_MATRIX, mask_img=build_image(mask))
        .contrast_map("task")
        .get_fdata()
    )
    series = (noise_series + np.multiply.outer(effects, target)) / np.linalg.norm(
        noise_series, axis=3, keepdims=True
    )
    mask_voxels = set(map(tuple, np.argwhere(mask)))
    offsets = [
        offset for offset in product((0, -1, 1), repeat=3) if neighbourhood == "3d" or not offset[2]
    ]
    for voxel in mask_voxels:
        neighbor_series = np.array(
            [series[index] for index in map(tuple, np.add(voxel, offsets)) if index in mask_voxels]
        ).T
        rays = neighbor_series + neighbor_series[:, :1] * (np.arange(neighbor_series.shape[1]) > 0)
        (coefficients, residual_norm), sign = min(
            ((nnls(rays, s * target), s) for s in (1, -1)), key=lambda r: r[0][1]
        )
        residual_dof = (
            120 - DESIGN_MATRIX.shape[1] - np.sum(coefficients[1:] > 1e-4 * coefficients.sum())
        )
        assert actual[voxel] == pytest.approx(
            sign * residual_dof * (1 / residual_norm**2 - 1), 1e-3, 1e-4
        )
    assert not actual[~mask].any()


@pytest.mark.parametrize("axes", [[True, True, False], [True] * 3])
def test_oriented_filters_sum_to_a_gaussian(axes):
    offsets, filters = build_oriented_filters(sizes := np.array([2.0, 2, 3]), np.array(axes), 6)
    gaussian = np.exp(-np.sum((offsets * sizes) ** 2, axis=1) / 2 / (6 / 2.35482) ** 2)
    assert len(filters) == 1 + 3 * (sum(axes) - 1)
    np.testing.assert_allclose(filters.sum(axis=0), gaussian, 1e-4)


def test_the_kernel_form_is_ridge_regression_on_all_filters(bold):
    noise_series, effects, target = decompose_series(bold)
    offsets, filters = build_oriented_filters(np.full(3, 3.0), np.ones(3, bool), 6)
    kernels = np.zeros((7, 5, 5, 5, 1))
    kernels[:, *(offsets + 2).T, 0] = filters
    filtered_noise, filtered_data = (
        np.stack([correlate(v, kernel, mode="constant") for kernel in kernels], 3).reshape(-1, 120)
        for v in (noise_series, noise_series + np.multiply.outer(effects, target))
    )
    table = filtered_data / np.linalg.norm(filtered_noise, axis=1, keepdims=True)
    ridge = 0.7 / 0.3 * len(table) / (residual_dof := 120 - DESIGN_MATRIX.shape[1])
    weights = np.linalg.solve(table @ table.T + ridge * np.eye(len(table)), table @ target)
    combined = (table * weights[:, None]).reshape(-1, 7, 120).sum(axis=1)
    effect_squares = (combined @ target) ** 2
    actual = (
        AdaptiveKernelCCA(0.7, noise_model="ols")
        .fit(build_image(bold), DESIGN_MATRIX)
        .contrast_map("task")
    )
    expected = (residual_dof - 6) * effect_squares / (np.sum(combined**2, axis=1) - effect_squares)
    np.testing.assert_allclose(np.abs(actual.get_fdata()).ravel(), expected, 2e-3)
    assert actual.get_fdata()[2, 2, 1] > 30


def test_family_wise_error_in_autocorrelated_smooth_noise(rng):
    error_rates = [
        measure_false_positives(LocalCCA(), rng, shape=(8, 8, 1), ar_coefficient=0.6)
        for _ in range(100)
    ]
    family_wise, _, voxelwise, _ = np.mean(error_rates, axis=0)
    assert 0.01 <= family_wise <= 0.11 and 0.035 < voxelwise < 0.065


def test_prewhitening_gives_the_glm_a_mean_f_near_one(rng):
    bold = build_image(
        simulate_bold_noise(rng, (30, 30, 1), 120, ar_coefficient=0.7, spatial_sigma=0)
    )
    mean_statistics = [
        np.abs(
            LocalCCA(noise_model=noise_model).fit(bold, DESIGN_MATRIX).glm_map("task").get_fdata()
        ).mean()
        for noise_model in ("auto", "ols")
    ]
    assert 0.85 < mean_statistics[0] < 1.2 and mean_statistics[1] > 2


def test_thin_shapes_are_detected_better_than_by_the_glm(rng):
    cca_area, *glm_areas = np.mean(
        [
            detection.measure_partial_aucs(rng, build_thin_shapes(), 0, [LocalCCA()])
            for _ in range(6)
        ],
        0,
    )
    assert cca_area > max(glm_areas)


def test_guard_prevents_false_positives_adjacent_to_strong_activation(rng):
    guarded, published = detection.measure_neighbor_rates(
        rng, 20, [LocalCCA(), LocalCCA(guard=None)], 39
    )
    assert guarded < 0.02 and published > 0.9


@pytest.mark.parametrize(
    "model", [LocalCCA(), LocalCCA(oriented=True, objective="design"), AdaptiveKernelCCA()]
)
def test_results_are_consistent_and_do_not_depend_on_cores_or_units(bold, model):
    result, rescaled_result = (
        clone(model)
        .set_params(n_jobs=jobs)
        .fit(build_image(values), DESIGN_MATRIX)
        .test("task", n_resamples=99, random_state=1)
        for jobs, values in ((1, bold), (2, -4 * bold))
    )
    np.testing.assert_allclose(result.cca.statistic, -rescaled_result.cca.statistic, 1e-3)
    np.testing.assert_allclose(result.cca.null_maxima, rescaled_result.cca.null_maxima, 1e-3)
    assert (
        (result.cca.p_fwe < 0.05) == (abs(result.cca.statistic) > result.cca.compute_threshold())
    ).all()
    assert (result.image("p_fwe").get_fdata()[2, 1:4, 1] < 0.05).all()
    assert result.to_frame()["F"][0] == result.cca.statistic.max() and "task:" in repr(result)


def test_runs_may_differ_in_length_units_orientation_and_conditions(bold, rng):
    second = 50 * simulate_bold_noise(rng, (6, 5, 4), 90) + 600 * (
        bold.std(axis=3, keepdims=True) > 1.4
    ) * scale_task_regressor(build_design_matrix(90))
    designs = [DESIGN_MATRIX, build_design_matrix(90)]
    model = LocalCCA().fit([build_image(bold), build_image(second)], designs)
    reoriented = build_image(second / 50).as_reoriented([[0, -1], [1, 1], [2, 1]])
    reoriented_model = LocalCCA().fit([build_image(bold), reoriented], designs)
    two_run_map = model.glm_map("task").get_fdata()
    one_run_map = LocalCCA().fit(build_image(bold), DESIGN_MATRIX).glm_map("task").get_fdata()
    np.testing.assert_allclose(
        reoriented_model.glm_map("task").get_fdata(), two_run_map, 1e-3, 1e-3
    )
    assert two_run_map[2, 2, 1] > 1.3 * one_run_map[2, 2, 1]
    with pytest.warns(CovaryWarning, match="leaves out 1 run"):
        model.contrast_map("other1")


def test_confounds_are_columns_of_the_design(bold, rng):
    motion = pd.DataFrame({"trans_x": rng.normal(size=120), "label": "text"})
    motion.loc[0, "trans_x"] = np.nan
    confound_model = LocalCCA().fit(
        build_image(bold), DESIGN_MATRIX, confounds=motion, confound_columns="trans_*"
    )
    design_model = LocalCCA().fit(
        build_image(bold),
        DESIGN_MATRIX.drop(columns="constant").assign(x=motion["trans_x"].fillna(0)),
    )
    np.testing.assert_allclose(
        *(model.contrast_map("task").get_fdata() for model in (confound_model, design_model)),
        1e-3,
        1e-3,
    )


def test_constant_voxels_and_voxels_with_missing_values_are_excluded(bold):
    bold[0, 0, 0], bold[1, 1, 1, 5] = 7, np.nan
    with pytest.warns(CovaryWarning, match="Left out 2 voxels"):
        model = LocalCCA().fit(
            build_image(bold), DESIGN_MATRIX, mask_img=build_image(np.ones(bold.shape[:3]))
        )
    statistics = model.contrast_map("task").get_fdata()
    assert np.isfinite(statistics).all() and np.count_nonzero(statistics == 0) == 2


EVENTS = pd.DataFrame({"onset": [10.0, 90, 150], "duration": 20, "trial_type": ["a", "b", "a"]})


@pytest.mark.parametrize(
    ("settings", "table", "contrast", "message"),
    [
        ({}, EVENTS, "a", "Give the repetition time"),
        ({"t_r": 2}, EVENTS.assign(onset=EVENTS["onset"] * 1000), "a", "Are onsets in seconds"),
        ({"t_r": 2}, EVENTS.assign(duration=[20, "x", 20]), "a", "'duration' .* 'x' in row 2"),
        ({"t_r": 2}, EVENTS.assign(trial_type=["a", "b", "A"]), "a", "differ only in letter case"),
        ({"t_r": 2}, EVENTS.assign(duration=20_000), "a", "Are durations in seconds"),
        ({"t_r": 2}, EVENTS.rename(columns={"trial_type": "kind"}), "a", "If it is 'kind'"),
        ({"t_r": 2_000}, EVENTS, "a", "is in seconds"),
        ({}, DESIGN_MATRIX[:100], "task", "120 volumes, but 100 rows"),
        ({}, [DESIGN_MATRIX, DESIGN_MATRIX], "task", "1 runs, but .* for 2"),
        ({}, DESIGN_MATRIX, "tsak", "Did you mean 'task'"),
        ({}, DESIGN_MATRIX, "task * other1", "not a weighted sum"),
        ({}, DESIGN_MATRIX, "task - task", "not all zero"),
        ({}, DESIGN_MATRIX, [1, 0], "weights for"),
        ({}, DESIGN_MATRIX.assign(copy=DESIGN_MATRIX["task"]), "task", "cannot be estimated"),
        ({}, DESIGN_MATRIX.assign(none=0.0), "none", "cannot be estimated"),
        ({"psi": -1}, DESIGN_MATRIX, "task", "psi must be"),
        ({"fwhm": 6}, DESIGN_MATRIX, "task", "oriented filters"),
        ({"fwhm": 600, "oriented": True}, DESIGN_MATRIX, "task", "too wide"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(
    bold, settings, table, contrast, message
):
    with pytest.raises(InputError, match=message):
        LocalCCA(**settings).fit(build_image(bold), table).contrast_map(contrast)


@pytest.mark.filterwarnings("ignore:.*mask")
def test_haxby_runs_agree_and_the_glm_follows_nilearn():
    data_directory = get_shared_path("data/haxby_slice")
    bold = sorted(data_directory.glob("run*.nii.gz"))
    mask = nibabel.load(data_directory / "mask.nii.gz")
    events, is_in_mask = detection.read_haxby_events(data_directory, 5), mask.get_fdata() > 0
    halves = [LocalCCA().fit(bold[i::2], events[i::2], mask_img=mask) for i in (0, 1)]
    odd, even = (model.contrast_map("face - house").get_fdata()[is_in_mask] for model in halves)
    assert np.corrcoef(odd, even)[0, 1] > 0.6
    reference = FirstLevelModel(t_r=2.5, mask_img=mask).fit(bold[::2], events[::2])
    z = reference.compute_contrast(["face - house"] * 6).get_fdata()[is_in_mask]
    assert (
        np.corrcoef(z * abs(z), halves[0].glm_map("face - house").get_fdata()[is_in_mask])[0, 1]
        > 0.9
    )


def test_trial_types_saved_designs_and_run_specific_confounds_are_read(bold, tmp_path):
    events, matrix = tmp_path / "events.tsv", tmp_path / "design.csv"
    events.write_text("onset\tduration\ttrial_type\n9\t9\tnull\n60\t9\t1.10\n120\t9\t1.1\n")
    assert sorted(LocalCCA(t_r=2).fit(build_image(bold), events).conditions_) == [
        "1.1",
        "1.10",
        "null",
    ]
    DESIGN_MATRIX.to_csv(matrix)
    motion = [pd.DataFrame({"a": bold[0, 0, 0]}), pd.DataFrame({"outlier0": np.eye(120)[5]})]
    model = LocalCCA().fit(
        [build_image(bold)] * 2, [matrix] * 2, confounds=motion, confound_columns="outlier*"
    )
    assert [
        list(design_matrix)[DESIGN_MATRIX.shape[1] :] for design_matrix in model.design_matrices_
    ] == [
        [],
        ["confound outlier0"],
    ]


def test_missing_value_code_in_confounds_raises_with_an_applicable_hint(bold, rng):
    motion = pd.DataFrame({"trans_x": np.append(rng.normal(size=119), -9999)})
    with pytest.raises(InputError, match=r"holds -9999 .* rescale the column"):
        LocalCCA().fit(build_image(bold), DESIGN_MATRIX, confounds=motion)


def test_scale_error_matches_theory_for_independent_voxels(rng):
    """Over V independent voxels, the mean F of unit vectors in k dimensions has a known spread."""
    dimension_count, voxel_count = 8, 200
    surrogates = rng.normal(size=(400, dimension_count))
    surrogates /= np.linalg.norm(surrogates, axis=1, keepdims=True)
    maps = (rng.normal(size=(voxel_count, dimension_count)) @ surrogates.T for _ in range(30))
    variance = np.mean([estimate_scale_error(surrogates, t**2) ** 2 for t in maps])
    assert variance == pytest.approx(7 * 2 / (voxel_count * dimension_count), rel=0.15)
