"""Markers against scikit-learn's PCA and regression, refitted for every left-out subject."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import sem, ttest_ind
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from benchmarks.designs.scans import simulate_marker_study
from covary import (
    CovaryWarning,
    InputError,
    PatternMarker,
    UnivariateMarker,
    Views,
    compare_markers,
    load,
    save,
)
from covary.resampling.bootstraps import bootstrap_within_classes

NO_RESAMPLING = {"n_bootstraps": 0, "n_permutations": 0}
MARKERS = [
    PatternMarker(**NO_RESAMPLING),
    PatternMarker("aic", **NO_RESAMPLING),
    UnivariateMarker(),
]


def scale_scans(scans, scaling):
    if scaling == "ssm":
        return np.log(scans) - np.log(scans).mean(axis=1, keepdims=True)
    return scans / scans.mean(axis=1, keepdims=True) if scaling else scans


def compute_expected_weights(marker, table, label):
    n = len(label)
    if isinstance(marker, UnivariateMarker):
        r = np.array([np.corrcoef(v, label)[0, 1] if np.ptp(v) else 0 for v in table.T])
        sign = {"increase": 1, "decrease": -1}.get(marker.direction) or np.sign(r)
        best = np.argmax(sign * r)
        return np.eye(len(r))[best] * sign / table[:, best].std(ddof=1)
    by_aic, options = marker.n_components == "aic", []
    pca = PCA(marker.max_count if by_aic else marker.n_components, svd_solver="full").fit(table)
    for k in range(1 if by_aic else pca.n_components, pca.n_components + 1):
        regression = LinearRegression().fit(scores := pca.transform(table)[:, :k], label)
        rss, d = np.sum((label - regression.predict(scores)) ** 2), k + 2
        aic = n * np.log(rss / n) + 2 * d + 2 * d * (d + 1) / (n - d - 1)
        options.append((aic, regression.coef_ @ pca.components_[:k]))
    weights = min(options, key=lambda option: option[0])[1]
    return weights / np.linalg.norm(weights)


def compute_expected_scores(marker, scans, label, new_scans):
    """Return the scores of new scans and of each left-out scan, in SDs of the controls."""
    marker, table = clone(marker), scale_scans(scans, marker.scaling)
    marker.max_count = min(len(label) // 4, 20, scans.shape[1])
    is_reference = label == 0 if set(label) == {0, 1} else np.ones(len(label), bool)
    weights, left_out = compute_expected_weights(marker, table, label), []
    for is_left_out in np.eye(len(label), dtype=bool):
        offset = table[is_left_out][0] - table[is_reference & ~is_left_out].mean(axis=0)
        left_out.append(
            offset @ compute_expected_weights(marker, table[~is_left_out], label[~is_left_out])
        )
    reference_scores = table[is_reference] @ weights
    new_scores = scale_scans(new_scans, marker.scaling) @ weights - reference_scores.mean()
    return new_scores / reference_scores.std(ddof=1), np.array(left_out) / reference_scores.std(
        ddof=1
    )


@pytest.fixture
def study(rng):
    return simulate_marker_study(rng, 21, 14, 60)


@pytest.mark.parametrize("marker", [*MARKERS, UnivariateMarker("decrease")], ids=repr)
@pytest.mark.parametrize(
    ("scaling", "voxel_count", "has_classes"),
    [("global_mean", 60, True), ("ssm", 12, True), (None, 9, True), ("ssm", 60, False)],
)
def test_scores_match_the_reference_derivation(marker, scaling, voxel_count, has_classes, rng):
    scans, label = simulate_marker_study(rng, 20, 15, voxel_count)
    label = label if has_classes else label + rng.standard_normal(35)
    marker = clone(marker).set_params(scaling=scaling).fit(scans[1:], label[1:])
    scores, left_out = compute_expected_scores(marker, scans[1:], label[1:], scans)
    assert_allclose(marker.subject_scores(scans), scores, atol=1e-7)
    assert_allclose(marker.scores_, scores[1:], atol=1e-7)
    assert_allclose(marker.left_out_scores_, left_out, atol=1e-6)
    if has_classes:
        margin = isinstance(marker, UnivariateMarker) * sem(left_out[:19])
        assert_allclose(marker.threshold_, left_out[:19].max() + margin, atol=1e-6)
        assert_array_equal(marker.predict(scans), scores > marker.threshold_)
    else:
        line = LinearRegression().fit(scores[1:, None], label[1:])
        assert_allclose(marker.predict(scans), line.predict(scores[:, None]), atol=1e-7)
        assert_allclose(marker.score(scans, label), line.score(scores[:, None], label))


def test_pattern_z_and_t_maps_match_the_reference(study):
    scans, label = study
    marker, table = PatternMarker(n_bootstraps=30).fit(*study), scale_scans(scans, "global_mean")
    assert_allclose(marker.pattern_, compute_expected_weights(marker, table, label), atol=1e-9)
    draws = bootstrap_within_classes(0, range(30), 1 - label)
    assert (label[draws].sum(axis=1) == 14).all()
    patterns = [compute_expected_weights(marker, table[rows], label[rows]) for rows in draws]
    assert_allclose(marker.z_map_, marker.pattern_ / np.std(patterns, axis=0, ddof=1), atol=1e-6)
    assert_allclose(UnivariateMarker().fit(*study).t_map_, ttest_ind(table[21:], table[:21])[0])


@pytest.mark.parametrize("n_components", [5, "aic"])
def test_pattern_p_value_is_calibrated(n_components, rng):
    marker = PatternMarker(n_components, n_bootstraps=0, n_permutations=99, n_jobs=1)
    null = [
        marker.fit(*simulate_marker_study(rng, 20, 12, 30, effect=0)).p_value_ for _ in range(150)
    ]
    assert np.mean(np.less_equal(null, 0.05)) < 0.1
    assert 0.42 < np.mean(null) < 0.58
    noisier = np.repeat([1, 1.5], [40, 10])[:, None] * rng.standard_normal((40, 50, 200))
    null = [marker.fit(20 + scans, np.arange(50) >= 40).p_value_ for scans in noisier]
    assert np.mean(np.less_equal(null, 0.05)) < 0.15
    assert marker.fit(*simulate_marker_study(rng, 20, 20, 300, effect=3)).p_value_ == 0.01


@pytest.mark.parametrize("marker", MARKERS, ids=repr)
@given(
    scaling=st.sampled_from(["global_mean", "ssm"]),
    factor=st.floats(1e-6, 1e6),
    seed=st.integers(0, 99),
)
def test_score_is_invariant_to_other_scans_and_global_scale(marker, scaling, factor, seed):
    scans, label = simulate_marker_study(np.random.default_rng(seed), 25, 15, 50)
    marker = clone(marker).set_params(scaling=scaling).fit(scans[5:], label[5:])
    batch = marker.subject_scores(scans[:5])
    assert_allclose(marker.subject_scores(scans[3]), batch[3], atol=1e-10)
    assert_allclose(marker.subject_scores(scans[:5] * factor), batch, atol=1e-9)


@pytest.mark.parametrize("marker", MARKERS, ids=repr)
@pytest.mark.parametrize("has_classes", [True, False])
def test_a_simulation_is_a_fit_and_its_replication(marker, has_classes, rng):
    scans, label = simulate_marker_study(rng, 50, 45, 400)
    label = label if has_classes else label + rng.standard_normal(95)
    for seed in range(5):
        result = compare_markers(
            scans, label, markers={"m": marker}, n_resamples=2, random_state=seed
        )
        is_derivation, first = result.example["derivation"].to_numpy(), result.simulations.iloc[0]
        assert is_derivation.sum() == 40
        fitted_marker = clone(marker).fit(scans[is_derivation], label[is_derivation])
        assert_allclose(
            result.example["m"], scores := fitted_marker.subject_scores(scans), atol=1e-6
        )
        new, truth = scores[~is_derivation], label[~is_derivation]
        if not has_classes:
            assert_allclose(first["r"], np.corrcoef(new, truth)[0, 1])
            continue
        is_correct = fitted_marker.predict(scans[~is_derivation]) == truth
        rates = [
            is_correct[truth == 1].mean(),
            is_correct[truth == 0].mean(),
            1 - is_correct.mean(),
        ]
        assert_allclose(result.example_thresholds["m"], fitted_marker.threshold_, atol=1e-6)
        assert_allclose(first[["sensitivity", "specificity", "error"]].tolist(), rates)
        assert_allclose(first["auc"], roc_auc_score(truth, new))


def test_pattern_has_lower_error_than_best_voxel_at_the_stated_specificity(rng):
    """At the sizes of the published comparison. The simulations of one study share its controls."""
    runs = [
        compare_markers(*simulate_marker_study(rng, voxels=500), n_resamples=60, random_state=rng)
        for _ in range(6)
    ]
    means = pd.concat(run.simulations for run in runs).groupby("marker").mean()
    assert means["error"]["pattern"] < means["error"]["best feature"] - 0.05
    assert (means["specificity"] > 0.945).all()
    assert runs[0].n_replication == (82, 75)


def test_the_published_threshold_misses_its_specificity(rng):
    with pytest.warns(CovaryWarning, match="does not give the stated specificity"):
        result = compare_markers(
            *simulate_marker_study(rng), n_resamples=100, random_state=0, threshold="published"
        )
    assert (result.to_frame()["specificity"] < 0.91).all()


def test_results_do_not_depend_on_the_cores(rng):
    study = simulate_marker_study(rng, 45, 45, 100)
    one, two = (compare_markers(*study, n_resamples=70, random_state=0, n_jobs=j) for j in (1, 2))
    pd.testing.assert_frame_equal(one.simulations, two.simulations, check_exact=True)


@pytest.mark.parametrize(
    ("names", "patients"),
    [(["control", "AD"], None), (["HC", "MS"], None), ([False, True], None), ([2, 1], 1)],
)
def test_labels_of_any_spelling(study, names, patients, tmp_path):
    scans, label = study
    named = np.array(names)[label]
    marker = PatternMarker(patients=patients, **NO_RESAMPLING).fit(scans, named)
    expected = PatternMarker(**NO_RESAMPLING).fit(*study)
    assert_allclose(marker.scores_, expected.scores_)
    restored = load(save(marker, tmp_path / "m"))
    assert_array_equal(restored.predict(scans), np.array(names)[expected.predict(scans)])
    assert not hasattr(restored, "scores_")
    with pytest.warns(CovaryWarning, match="requires 19 controls"):
        assert cross_val_score(marker, scans, named, cv=3, scoring="roc_auc").mean() > 0.6


def test_a_few_patients_can_be_significant(rng):
    marker = PatternMarker(n_bootstraps=0, n_permutations=999)
    assert marker.fit(*simulate_marker_study(rng, 40, 5, 300, effect=12)).p_value_ < 0.05


def test_half_empty_scan_and_unknown_labels_raise(study):
    marker = PatternMarker(**NO_RESAMPLING).fit(*study)
    with pytest.raises(InputError, match="alignment and coverage"):
        marker.predict(study[0][0] * (np.arange(60) % 2))
    with pytest.raises(InputError, match="marker's labels are"):
        marker.score(study[0], study[1] + 1)


def test_columns_are_matched_by_name(study):
    scans = pd.DataFrame(study[0]).add_prefix("v")
    marker = PatternMarker(**NO_RESAMPLING).fit(scans, study[1])
    assert_allclose(marker.subject_scores(scans.iloc[:, ::-1].assign(more=9.0)), marker.scores_)
    assert_allclose(marker.subject_scores(scans.loc[4]), marker.scores_[4])


def test_bad_input(study):
    scans, label = study
    incomplete_scans = np.where(np.eye(35, 60), np.nan, scans)
    for settings, data, message in (
        ({}, (scans, np.where(label, "a", "b")), "do not say who the patients are"),
        ({}, (scans, np.arange(35) % 3), "separates two groups"),
        ({}, (scans, np.arange(35) < 2), "at least 3 subjects"),
        ({"scaling": "global_mean"}, (scans - scans.mean(), label), "global mean"),
        ({"scaling": "ssm"}, (scans - scans.mean(), label), "no logarithm"),
        ({}, (incomplete_scans, label), "complete scans"),
        ({}, (Views({"x": scans}, labels=label, groups=np.arange(35) // 21),), "at least 3 groups"),
        ({}, (Views({"x": scans}, labels=label, confounds=2.0 * label),), "determine the label"),
        ({}, (Views({"x": scans}, labels=label, strata=np.arange(35) % 2),), "as a confound"),
        ({"n_components": 34}, study, "at most 32"),
        ({"specificity": 95}, study, r"specificity must be in \(0, 1\)"),
    ):
        with pytest.raises(InputError, match=message):
            PatternMarker(**settings).fit(*data)
    with pytest.raises(InputError, match="leaves too few"):
        compare_markers(*study, n_derivation=14)
