"""Markers with confounds, groups and missing values, against explicit reference derivations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from covary import InputError, PatternMarker, UnivariateMarker, Views, compare_markers, load, save
from covary.core.errors import CovaryWarning
from covary.markers import univariate
from covary.resampling.class_samples import ClassSampler

SETTINGS = {"scaling": None, "specificity": 0.8}
MARKERS = {
    "pattern": PatternMarker(3, n_bootstraps=0, n_permutations=0, **SETTINGS),
    "best": UnivariateMarker(**SETTINGS),
}
both_markers = pytest.mark.parametrize("name", MARKERS)


@pytest.fixture
def study():
    rng, label = np.random.default_rng(0), np.arange(60) // 2 % 2
    confounds = pd.DataFrame(
        {"age": rng.normal(size=60) + label, "site": rng.choice(["a", "b"], 60)}
    )
    design = np.column_stack([np.ones(60), confounds["age"], confounds["site"] == "a"])
    effects = np.column_stack([design, label]) @ rng.normal(size=(4, 25))
    return 20 + effects + rng.normal(size=(60, 25)), label, confounds, design


def compute_expected_scores(name, scans, label, design, rows):
    """Return all scores from a marker of `rows`, relative to the mean of its controls."""
    scans = scans - design @ np.linalg.lstsq(design[rows], scans[rows])[0]
    y = (label - design @ np.linalg.lstsq(design[rows], label[rows])[0])[rows]
    if name == "pattern":
        axes = np.linalg.svd(scans[rows])[2][:3].T
        weights = axes @ np.linalg.lstsq(scans[rows] @ axes, y)[0]
        scores = scans @ weights / np.linalg.norm(weights)
    else:
        r = np.corrcoef(y, scans[rows].T)[0, 1:]
        best = np.abs(r).argmax()
        scores = np.sign(r[best]) * scans[:, best] / scans[rows, best].std(ddof=design.shape[1])
    return scores - scores[rows][label[rows] == 0].mean()


@both_markers
@pytest.mark.parametrize("group_size", [1, 2])
def test_scores_and_threshold_against_refits(study, name, group_size):
    scans, label, confounds, design = study
    groups = np.arange(60) // group_size
    marker = MARKERS[name].fit(
        Views({"x": scans}, labels=label, confounds=confounds, groups=groups)
    )
    fitted = compute_expected_scores(name, scans, label, design, np.arange(60))
    standard_deviation = fitted[label == 0].std(ddof=1)
    assert_allclose(marker.scores_, fitted / standard_deviation, atol=1e-8)
    left_out_scores = [
        compute_expected_scores(name, scans, label, design, groups != groups[i])[i]
        for i in range(60)
    ]
    assert_allclose(
        marker.left_out_scores_, np.divide(left_out_scores, standard_deviation), atol=1e-6
    )
    controls = np.sort(marker.left_out_scores_[label == 0])
    # At most 20% of all groups, the new one among them, may lie above the threshold.
    count_above = {1: 5, 2: 4}[group_size]
    margin = marker.threshold_margin * controls.std(ddof=1) / np.sqrt(30 / group_size)
    assert marker.threshold_ == pytest.approx(controls[-1 - count_above] + margin)


@both_markers
def test_simulation_refits_confounds_and_excludes_relatives(study, name):
    scans, label, confounds, design = study
    groups = np.arange(60) // 2
    data = Views({"x": scans}, labels=label, confounds=confounds, groups=groups)
    result = compare_markers(data, markers={name: MARKERS[name]}, n_resamples=3, random_state=0)
    rows = result.example["derivation"].to_numpy()
    assert len(set(groups[rows])) == rows.sum() == 14
    is_new = ~np.isin(groups, groups[rows])
    expected = compute_expected_scores(name, scans, label, design, rows)
    expected /= expected[rows & (label == 0)].std(ddof=1)
    assert_allclose(result.example[name], np.where(rows | is_new, expected, np.nan), atol=1e-8)
    auc = np.mean(expected[is_new & (label == 1), None] > expected[is_new & (label == 0)])
    assert result.simulations["auc"][0] == pytest.approx(auc)


@pytest.mark.parametrize("seed", range(5))
def test_derivation_samples_take_one_scan_per_group_and_cover_all_scans(seed):
    rng = np.random.default_rng(seed)
    groups, classes = pd.factorize(rng.integers(0, 25, 60))[0], rng.integers(0, 2, 60)
    derivations = ClassSampler(classes, groups, seed)
    samples = derivations.draw_batch(range(500), (5, 4))
    assert (classes[samples] == [0] * 5 + [1] * 4).all()
    assert all(len(set(sample_groups)) == 9 for sample_groups in groups[samples])
    assert set(samples.ravel()) == set(range(60))
    assert (derivations.draw_batch(range(7, 9), (5, 4)) == samples[7:9]).all()


def test_copies_of_scans_add_no_evidence(study):
    scans, label = study[0][:, :6] + np.random.default_rng(1).normal(0, 6, (60, 6)), study[1]
    marker, statistics = PatternMarker(2, n_bootstraps=200, **SETTINGS), []
    for copies in (2, 5):
        rows = np.repeat(np.arange(60), copies)
        marker.fit(Views({"x": scans[rows]}, labels=label[rows], groups=rows))
        statistics.append([marker.p_value_, *marker.z_map_])
    assert_allclose(*statistics)
    marker.fit(scans, label)
    assert_allclose(marker.z_map_, statistics[0][1:])
    assert marker.p_value_ == pytest.approx(statistics[0][0], abs=0.03)


def test_confound_effect_is_not_attributed_to_the_label():
    rng, label = np.random.default_rng(0), np.arange(120) % 2
    age = rng.normal(size=120) + 1.5 * label
    scans = np.outer(age, rng.normal(size=50)) + rng.normal(size=(120, 50))
    marker = PatternMarker(scaling=None, n_bootstraps=0)
    assert marker.fit(scans, label).p_value_ < 0.001
    data = Views({"x": scans}, labels=label, confounds=age)
    assert marker.fit(data).p_value_ > 0.05
    result = compare_markers(data, scaling=None, n_resamples=50, random_state=0)
    assert_allclose(result.to_frame()["auc"], 0.5, atol=0.05)


@pytest.mark.parametrize("scaling", ["global_mean", "ssm"])
def test_missing_values_do_not_bias_the_global_mean(scaling):
    rng, label = np.random.default_rng(0), np.arange(80) % 2
    scans = np.geomspace(1, 100, 40) * rng.uniform(1, 3, (80, 1))
    scans *= 1 + 0.02 * (rng.normal(size=(80, 40)) + np.outer(label, rng.normal(size=40)))
    incomplete_scans = scans.copy()
    incomplete_scans[:10, -2:] = np.nan  # the brightest
    marker = PatternMarker(scaling=scaling, missing="impute", n_bootstraps=0)
    complete_scores = marker.fit(scans, label).scores_
    assert np.corrcoef(marker.fit(incomplete_scans, label).scores_, complete_scores)[0, 1] > 0.97
    assert marker.subject_scores(incomplete_scans[3]).item() == pytest.approx(marker.scores_[3])


def test_new_scans_need_the_confounds_and_may_lack_values(study, tmp_path):
    scans, label, confounds, _ = study
    confounds.loc[5, "age"] = np.nan
    data = Views({"x": scans}, labels=label, confounds=confounds)
    with pytest.raises(InputError, match="age"):
        UnivariateMarker().fit(data)
    with pytest.warns(CovaryWarning, match="confound is missing for 1 subject"):
        marker = UnivariateMarker(missing="impute").fit(data)
    restored = load(save(marker, tmp_path / "marker"))
    scores = restored.subject_scores(Views({"other": scans}, confounds=confounds))
    assert_allclose(scores.drop(5), marker.scores_)
    assert np.isfinite(scores[5])
    with pytest.raises(InputError, match="removes the confounds"):
        restored.subject_scores(scans)


@pytest.mark.parametrize("direction", ["either", "decrease"])
@pytest.mark.parametrize("is_continuous", [False, True])
def test_screening_selects_the_features_of_a_complete_search(
    monkeypatch, rng, direction, is_continuous
):
    label = rng.normal(size=70) if is_continuous else np.arange(70) % 2
    scans = np.hstack([rng.standard_t(2, (70, 300)), np.argsort(rng.random((70, 100)), 0) < 3])
    scans[:, :100] = rng.normal(size=(70, 100)) - np.outer(label, rng.random(100))
    sites = rng.choice([*"abc"], 70, p=[0.6, 0.33, 0.07])
    confounds = pd.DataFrame({"age": rng.normal(size=70), "site": sites})
    data = Views({"x": scans}, labels=label, confounds=confounds, check_codes=False)
    results = []
    for min_feature_count in (1, 1_000):
        monkeypatch.setattr(univariate, "_MIN_SCREENED_FEATURE_COUNT", min_feature_count)
        markers = {"best": UnivariateMarker(direction, **SETTINGS)}
        results.append(compare_markers(data, markers=markers, n_resamples=40, random_state=0))
    pd.testing.assert_frame_equal(*(result.simulations for result in results))
