"""Markers absorb a confound with many levels, with the results that its indicator columns give."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from covary import (
    CovaryWarning,
    PatternMarker,
    UnivariateMarker,
    Views,
    compare_markers,
    load,
    save,
)
from covary.linalg.projection import Design, Projection
from covary.preprocessing.confounds import absorption
from covary.samples.basis import build_indicators
from covary.samples.levels import center_within

MARKERS = {
    "pattern": PatternMarker("aic", scaling=None, n_bootstraps=10, n_permutations=199, n_jobs=1),
    "best": UnivariateMarker(scaling=None),
}


def simulate_families(family_count, is_continuous=False, group_count=None, feature_count=8):
    """Return families of 1 to 6 with large shared means, nested in sites, and an age effect."""
    rng = np.random.default_rng(0)
    family = rng.permutation(np.repeat(np.arange(family_count), rng.integers(1, 7, family_count)))
    n = len(family)
    age, label = rng.normal(size=n), rng.normal(size=n) if is_continuous else rng.integers(0, 2, n)
    scans = 3 * rng.normal(size=(family_count, feature_count))[family]
    scans += np.column_stack([age, 0.1 * label]) @ rng.normal(size=(2, feature_count))
    confounds = pd.DataFrame({"age": age, "site": family % 2, "family": pd.Categorical(family)})
    return Views(
        {"scans": scans + rng.normal(size=scans.shape)},
        labels=label,
        confounds=confounds,
        groups=np.arange(n) % group_count if group_count else None,
    )


@pytest.mark.parametrize("name", MARKERS)
@pytest.mark.parametrize(("is_continuous", "group_count"), [(False, None), (True, 5)])
def test_results_equal_those_with_indicators(monkeypatch, name, is_continuous, group_count):
    data = simulate_families(30, is_continuous, group_count)
    results = []
    for max_indicator_count in (10, 100):
        monkeypatch.setattr(absorption, "MAX_INDICATOR_COUNT", max_indicator_count)
        marker = MARKERS[name].fit(data)
        assert (marker.confound_coding.absorbed_name == "family") == (max_indicator_count == 10)
        attributes = ("scores_", "left_out_scores_", "threshold_", "z_map_", "p_value_", "t_map_")
        results.append({a: v for a in attributes if (v := getattr(marker, a, None)) is not None})
        comparison = compare_markers(
            simulate_families(30, is_continuous), markers=[marker], n_resamples=5, random_state=0
        )
        results[-1]["simulations"] = comparison.simulations.select_dtypes("number")
        results[-1]["example"] = comparison.example.iloc[:, -1]
    for key, expected in results[1].items():
        assert_allclose(results[0][key], expected, atol=1e-6, err_msg=key)


def test_predictions_of_a_rank_deficient_sample_have_the_least_norm(rng):
    levels, samples = np.arange(40) // 4, np.array([[0, 1, 4, 8, 9, 12], [0, 4, 8, 12, 16, 17]])
    columns = np.linalg.qr(center_within(rng.normal(size=(40, 3)), levels))[0]
    design, values = Design(columns, levels), rng.normal(size=(2, 6))
    basis = np.hstack([columns, build_indicators(levels) / 2])
    expected = [
        basis @ np.linalg.lstsq(basis[rows], y)[0] for rows, y in zip(samples, values, strict=True)
    ]
    actual = Projection(design.select_rows(samples)).predict_rows(values, design)
    assert_allclose(actual, expected, atol=1e-10)


def test_scans_of_unseen_levels_get_no_class(tmp_path):
    data = simulate_families(150)
    is_new = data.confounds["scans"]["family"].cat.codes.to_numpy() >= 120
    with warnings.catch_warnings(action="ignore", category=CovaryWarning):
        marker = MARKERS["best"].fit(data[~is_new])
    cohort = Views(data.arrays, confounds=data.confounds["scans"])
    with pytest.warns(CovaryWarning) as caught:
        table = marker.tabulate_predictions(cohort)
    assert "lacks 30 of the confound levels" in str(caught[-1].message)
    assert_allclose(table["score"][~is_new], marker.scores_)
    assert (table["predicted"].isna() == is_new).all()
    with warnings.catch_warnings(action="ignore", category=CovaryWarning):
        restored = load(save(marker, tmp_path / "marker"))
        assert restored.confound_coding.absorbed_name == "family"
        assert restored.tabulate_predictions(cohort)["predicted"][is_new].isna().all()


def test_memory_does_not_grow_with_the_levels():
    data = simulate_families(2_000)
    tracemalloc.start()
    for marker in MARKERS.values():
        marker.fit(data)
    compare_markers(data, markers=MARKERS, n_resamples=2, n_jobs=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(data) * 2_000 / 3
