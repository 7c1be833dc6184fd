"""Training subjects in a new cohort, and the order of the modes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import covary
from covary import CCA, CovaryWarning, Views, replicate
from covary.markers.results import score_cohort
from covary.nulls.corrections import apply_fallback_procedure

OPTIONS = {"n_resamples": 199, "random_state": 0}


def simulate_cohort(rng, **structure):
    x = pd.DataFrame(rng.normal(2.5, 0.3, (300, 20)).round(3)).add_prefix("region_")
    return Views({"x": x, "y": pd.DataFrame(rng.normal(size=(300, 4)))}, **structure)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_overlap_is_excluded_and_counted(is_chunked, rng, tmp_path):
    data = simulate_cohort(rng)
    chunks = [data[:100], data[100:200]]
    model = CCA(2).fit_chunks(chunks) if is_chunked else CCA(2).fit(data[:200])
    model = covary.load(covary.save(model, tmp_path / "model.covary"))
    reordered = data["x"].iloc[150:, ::-1].astype(np.float32)
    with pytest.warns(CovaryWarning, match="Excluded 50 subjects"):
        actual = replicate(model, Views({"x": reordered, "y": data["y"][150:]}), **OPTIONS)
    expected = replicate(model, data[200:], **OPTIONS)
    assert_array_equal(actual.overlap, range(150, 200))
    assert_allclose(actual.correlations, expected.correlations, atol=1e-5)
    assert len(actual.scores["x"]) == 150 and not actual.seen and actual.n_unchecked == 0


def test_relatives_of_training_subjects_are_excluded(rng):
    data = simulate_cohort(rng, groups=np.arange(300) // 3)
    with pytest.warns(CovaryWarning, match="Excluded 3 subjects"):
        result = replicate(CCA(1).fit(data[:199]), data[198:], **OPTIONS)
    assert_array_equal(result.overlap, [198, 199, 200])


def test_save_can_omit_the_digests(rng, tmp_path):
    data = simulate_cohort(rng)
    path = covary.save(CCA(1).fit(data[:200]), tmp_path / "model.covary", row_digests=False)
    with pytest.warns(CovaryWarning, match="cannot recognise 200 training subjects"):
        result = replicate(covary.load(path), data[150:], **OPTIONS)
    assert result.overlap.empty and result.n_unchecked == 200


def simulate_items(rng, effect):
    """Two questionnaires of 15 items, whose rows are too short for a digest."""
    latent = effect * rng.normal(size=(600, 1))
    return Views({view: np.round(latent + rng.normal(size=(600, 15))) for view in "xy"})


@pytest.mark.filterwarnings("ignore:The model cannot recognise")
def test_noise_does_not_replicate_through_unrecognised_overlap(rng):
    verdicts = []
    for _ in range(20):
        model = CCA(1).fit((data := simulate_items(rng, 0))[:300])
        verdicts += list(replicate(model, data[60:360], **OPTIONS).to_frame()["verdict"])
    assert set(verdicts) == {"replicated if independent"}


def test_strong_or_declared_replication_needs_no_digest(rng):
    def get_verdict(data, **options):
        result = replicate(CCA(1).fit(data[:300]), data[300:], **OPTIONS, **options)
        assert result.n_unchecked == 300
        return result.to_frame()["verdict"][0]

    assert get_verdict(simulate_items(rng, 0.5)) == "replicated"
    with pytest.warns(CovaryWarning, match="independent=True"):
        assert get_verdict(weak := simulate_items(rng, 0.22)) == "replicated if independent"
    assert get_verdict(weak, independent=True) == "replicated"


def test_enumerable_rows_get_no_digest(rng):
    model = CCA(1).fit(*rng.integers(1, 6, (2, 200, 20)))
    assert model._row_digests.digests.size == 0


def test_digests_are_sorted_and_differ_between_models(rng):
    data = simulate_cohort(rng)
    first, second = (CCA(1).fit(data[:count])._row_digests.digests for count in (200, 201))
    assert np.all(np.diff(first.astype(float)) > 0) and first.max() < 2**40
    assert np.intersect1d(first, second).size == 0


@given(st.lists(st.floats(1e-4, 1), min_size=2, max_size=6), st.floats(0.01, 0.2))
def test_adjusted_p_values_reject_as_the_sequential_procedure(p_values, alpha):
    weights = [0.8] + [0.2 / (len(p_values) - 1)] * (len(p_values) - 1)
    adjusted, level = apply_fallback_procedure(np.array(p_values)), 0.0
    for p, weight, adjusted_p in zip(p_values, weights, adjusted, strict=True):
        level += weight * alpha
        assert (adjusted_p <= alpha) == (p <= level) or p == pytest.approx(level)
        level *= p <= level


def test_second_mode_replicates_when_the_first_does_not(rng):
    x, y, first, second = rng.normal(size=(4, 600, 5))
    first[300:] = 0
    shared = np.c_[2 * first[:, :1], second[:, :1], np.zeros((600, 3))]
    data = Views({"x": x + shared, "y": y + shared})
    result = replicate(CCA(2).fit(data[:300]), data[300:], **OPTIONS)
    assert result.to_frame()["verdict"].tolist() == ["not replicated", "replicated"]


def test_marker_measures_omit_derivation_scans(rng):
    data = Views({"scans": rng.normal(10, 1, (200, 300))}, labels=np.arange(200) % 2)
    marker = covary.PatternMarker(20, n_bootstraps=0, n_permutations=0).fit(data[:100])
    with pytest.warns(CovaryWarning, match="Excluded 100 scans"):
        actual = score_cohort(marker, data)
    pd.testing.assert_frame_equal(actual.measures, score_cohort(marker, data[100:]).measures)
