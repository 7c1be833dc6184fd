"""Mean-centred PLS against the SVD of a table of cell means."""

import numpy as np
import pandas as pd
import pytest
from error_rates import STUDY_COUNT, assert_calibrated
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

import covary
from benchmarks.calibration.markers.performance import measure_false_positive_rate
from covary import InputError, MeanCenteredPLS, Views, cells
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.sources.selection import select_source
from covary.samples.draws import DrawBatch


def simulate_study(rng, p=12, effect=1.0):
    """Three unequal groups, each person in two conditions."""
    group = np.repeat(["a", "b", "c"], [24, 32, 44])
    people = pd.DataFrame({"group": group, "task": np.tile(["go", "rest"], 50)})
    scans = rng.standard_normal((100, p)) + np.repeat(rng.standard_normal((50, p)), 2, axis=0)
    for indicator in (group == "c", people["task"] == "go"):
        scans += effect * np.outer(indicator, rng.standard_normal(p))
    return pd.DataFrame(scans * rng.uniform(1, 3, p)), people


def build_views(scans, people, **metadata):
    return Views({"x": scans, "design": cells(people)}, groups=np.arange(100) // 2, **metadata)


@pytest.mark.parametrize("p", [12, 150])
@pytest.mark.parametrize("removed", [[], ["group"], ["task"], ["group", "task"]], ids=str)
def test_equals_the_svd_of_the_centered_cell_means(p, removed, rng):
    scans, people = simulate_study(rng, p)
    means = scans.groupby([people["group"], people["task"]]).mean()
    means -= means.mean()
    for factor in removed:
        means -= means.groupby(factor).transform("mean")
    left, singular, right = np.linalg.svd(means, full_matrices=False)
    model = MeanCenteredPLS().fit(
        build_views(scans, people, confounds=people[removed] if removed else None)
    )
    k = np.linalg.matrix_rank(means)
    assert_allclose(model.singular_values_, singular[:k])
    signs = np.sign(np.sum(model.weights_["x"].to_numpy() * right[:k].T, axis=0))
    assert_allclose(model.weights_["x"] * signs, right[:k].T, atol=1e-9)
    assert_allclose(model.weights_["design"] * signs, left[:, :k], atol=1e-9)


@pytest.mark.parametrize("p", [12, 1200])
def test_resampling_agrees_with_refits(p, rng):
    data, model = build_views(*simulate_study(rng, p)), MeanCenteredPLS(2)
    options = {"n_resamples": 5, "random_state": 0}
    actual, expected = (covary.holdout(m, data, **options) for m in (model, make_pipeline(model)))
    assert_allclose(actual.correlations, expected.correlations, atol=1e-4)
    actual, expected = (covary.bootstrap(m, data, **options) for m in (model, make_pipeline(model)))
    assert_allclose(actual.table["se"], expected.table["se"], atol=1e-4)


def test_the_whole_analysis_finds_both_effects_and_no_third(rng, tmp_path):
    scans, people = simulate_study(rng, 40)
    data = build_views(scans, people)
    analysis = covary.analyze(MeanCenteredPLS(), data, n_splits=50, random_state=0)
    assert analysis.n_significant == 2
    loaded = covary.load(covary.save(analysis.model, tmp_path / "m"))
    assert_allclose(loaded.transform(data), analysis.model.transform(data))
    with pytest.warns(covary.CovaryWarning, match="no replication"):
        assert covary.replicate(loaded, data[20:], n_resamples=99).p_uncorrected[0] == 0.01


@pytest.mark.parametrize(("model", "width"), [(MeanCenteredPLS(), 200), (covary.CCA(), 12)])
def test_a_small_noisy_group_is_no_difference_in_means(rng, model, width):
    group, rejections = np.repeat(["patient", "control"], [15, 50]), []
    for scans in np.repeat([1.5, 1], [15, 50])[:, None] * rng.standard_normal((100, 65, width)):
        data = Views({"scans": scans, "design": cells(group)})
        test = covary.permutation_test(model, data, n_resamples=99, random_state=rng)
        rejections.append(test.p_values[0] <= 0.05)
    assert np.mean(rejections) < 0.12


@pytest.mark.parametrize(
    "wrap_model",
    [
        make_pipeline,
        lambda model: GridSearchCV(
            model, {"n_components": [1]}, cv=KFold(2, shuffle=True, random_state=0)
        ),
        lambda model: make_pipeline(covary.Tuned(model, {"prepare__scale": [False]}, n_folds=2)),
    ],
    ids=["pipeline", "search", "tuned in a pipeline"],
)
def test_it_is_tested_by_flips_inside_another_estimator(wrap_model, rng):
    scans, people = simulate_study(rng)
    data = build_views(scans, people)
    test = covary.permutation_test(wrap_model(MeanCenteredPLS(1)), data, n_resamples=3, n_jobs=1)
    assert test.scheme == "flip"


def test_within_subject_effect_gives_no_spurious_second_mode(rng):
    people, mode_counts = simulate_study(rng)[1], []
    for _ in range(40):
        scans = rng.standard_normal((100, 50)) + 3 * rng.standard_normal((50, 50)).repeat(2, axis=0)
        scans[::2] += 0.8 * rng.standard_normal(50)
        test = covary.permutation_test(
            MeanCenteredPLS(), build_views(scans, people), n_resamples=99, random_state=rng
        )
        mode_counts.append(np.sum(test.p_values < 0.05))
    assert np.mean(np.greater(mode_counts, 1)) < 0.15 < 0.5 < np.mean(mode_counts)
    data = build_views(scans, people, confounds=people[["group"]])
    assert covary.permutation_test(MeanCenteredPLS(), data, n_resamples=99).p_values[0] == 0.01


def test_numeric_factors_and_unseen_cells_raise(rng):
    scans, people = simulate_study(rng)
    with pytest.raises(InputError, match="linear trend"):
        MeanCenteredPLS().fit(build_views(scans, people, confounds=people["group"].map(ord)))
    with pytest.raises(InputError, match="none of the model's cells"):
        MeanCenteredPLS().fit(build_views(scans, people)).transform(
            build_views(scans, people.replace("b", "d"))
        )


def test_the_second_view_must_be_a_design(xy):
    with pytest.raises(InputError, match="exactly one cell"):
        MeanCenteredPLS().fit(Views({"x": xy[0], "y": xy[1]}))
    with pytest.raises(InputError, match="only one row"):
        MeanCenteredPLS().fit(xy[0], ["a"] * 50 + ["b"] * 49 + ["c"])


@pytest.mark.simulation
def test_one_small_effect_of_the_conditions_is_one_mode():
    name = "The same, mode 2 after a small effect of the conditions"
    assert_calibrated(measure_false_positive_rate(name, STUDY_COUNT))


@pytest.mark.parametrize("p", [6, 80, 1_700], ids=["moments", "rows", "streamed"])
def test_a_resample_that_lacks_a_cell_is_centred_over_the_other_cells(p, rng):
    sizes = [30, 15, 12, 3]
    scans = rng.standard_normal((60, p)) + np.repeat(rng.standard_normal((4, p)), sizes, axis=0)
    data = Views({"x": scans, "design": cells(np.repeat(list("abcd"), sizes))})
    is_train = np.array([np.arange(60) < 57, np.arange(60) >= 3])
    source = select_source(MeanCenteredPLS(2), data)
    weights = fit_batch(source, DrawBatch(is_train), FitOptions(Output.WEIGHTS))["weight", "x"]
    for actual, mask in zip(weights, is_train, strict=True):
        means = pd.DataFrame(scans[mask]).groupby(np.repeat(range(4), sizes)[mask]).mean()
        expected = np.linalg.svd(means - means.mean(), full_matrices=False)[2][:2]
        assert_allclose(np.abs(np.diag(expected @ actual)), 1, atol=1e-5)
