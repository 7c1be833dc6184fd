"""ROC curves against counts of pairs, and the automatic choice of scaling."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from scipy.stats import t

import covary
from benchmarks.designs.scans import simulate_marker_study
from covary.markers.roc import compute_roc

NO_RESAMPLING = {"n_bootstraps": 0, "n_permutations": 0}


@pytest.mark.parametrize("seed", range(3))
def test_auc_and_interval_equal_those_from_all_pairs(seed):
    rng, is_patient = np.random.default_rng(seed), np.arange(50) < 20
    scores = np.round(rng.normal(size=50) + is_patient, 1)
    differences = scores[is_patient, None] - scores[~is_patient]
    wins = (differences > 0) + 0.5 * (differences == 0)
    auc, variance = wins.mean(), wins.mean(1).var(ddof=1) / 20 + wins.mean(0).var(ddof=1) / 30
    half_width = t.ppf(0.975, 49) * np.sqrt(variance) / (auc * (1 - auc))
    result = compute_roc(scores, is_patient, np.arange(50), is_left_out=False)
    assert_allclose(
        [result.auc, result.low, result.high],
        expit(logit(auc) + np.array([0, -1, 1]) * half_width),
    )
    for threshold, sensitivity, specificity in result.to_frame().to_numpy():
        assert sensitivity == pytest.approx(np.mean(scores[is_patient] >= threshold))
        assert specificity == pytest.approx(np.mean(scores[~is_patient] < threshold))
    rows = np.repeat(np.arange(50), 3)
    repeated = compute_roc(scores[rows], is_patient[rows], rows, is_left_out=False)
    assert_allclose([repeated.low, repeated.high], [result.low, result.high])


def test_curves_use_left_out_or_new_scans_only(tmp_path):
    rng, labels = np.random.default_rng(0), np.tile(["control", "AD"], 50)
    scans = rng.normal(size=(100, 20)) + 0.3 * (labels == "AD")[:, None]
    marker = covary.PatternMarker(**NO_RESAMPLING).fit(scans[:60], labels[:60])
    scores = marker.left_out_scores_.to_numpy()
    assert marker.roc_.auc == pytest.approx(np.mean(scores[1::2, None] > scores[::2]))
    with pytest.warns(covary.CovaryWarning, match="Excluded 60 scans"):
        result = covary.roc_curve(marker, scans, labels)
    scores = marker.subject_scores(scans[60:]).to_numpy()
    assert result.auc == pytest.approx(np.mean(scores[1::2, None] > scores[::2]))
    assert not hasattr(covary.load(covary.save(marker, tmp_path / "marker.covary")), "roc_")
    with pytest.raises(covary.InputError, match="at least 2 patients"):
        covary.roc_curve(marker, scans[60::2], labels[60::2])


def test_default_scaling_removes_a_gain_and_preserves_global_disease_effects():
    rng = np.random.default_rng(1)
    counts, labels = simulate_marker_study(rng, 60, 60, 68)
    thickness = 2.5 + rng.normal(0, 0.08, (120, 1)) + rng.normal(0, 0.12, (120, 68))
    thickness -= 0.1 * labels[:, None]
    binding = rng.normal(3 - 1.5 * labels, 0.3)[:, None] + rng.normal(0, 0.1, (120, 6))
    lesions = rng.random((120, 68)) < rng.uniform(0.02, 0.3, (120, 1))
    markers = [
        covary.PatternMarker(**NO_RESAMPLING).fit(scans, labels)
        for scans in (counts, thickness, binding, lesions * 1.0)
    ]
    assert [marker.scaling_ for marker in markers] == ["global_mean", None, None, None]
    scaled = covary.PatternMarker(scaling="global_mean", **NO_RESAMPLING).fit(thickness, labels)
    assert markers[1].roc_.auc > 0.7 > 0.6 > scaled.roc_.auc
