"""The split-sample rank test of later modes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import Pipeline

import covary
from covary import MultisetCCA, SparseCCA, Views, permutation_test
from covary.fitting.arrangement import arrange_data
from covary.nulls.statistics.split_rank import HALVING_COUNT, run_split_rank_test
from covary.resampling.splits import SplitSampler
from covary.resampling.streams import RandomStream

OPTIONS = {"n_resamples": 39, "random_state": 0, "n_jobs": 1}


def simulate_tables(rng, row_count=160, view_names="xy"):
    """Return views with two modes, each on three features of its own."""
    loadings = np.zeros((2, 8))
    loadings[0, :3], loadings[1, 3:6] = 1.5, 1.0
    signal = rng.standard_normal((row_count, 2)) @ loadings
    return {view: signal + rng.standard_normal((row_count, 8)) for view in view_names}


def run_test(model, data, n_jobs=1):
    return run_split_rank_test(model, arrange_data(model, data), model.n_components, 0, n_jobs)


def test_z_score_equals_explicit_schur_complement(rng):
    data, model, expected = Views(simulate_tables(rng)), covary.PLS(2), []
    for mask in SplitSampler(data, 0.5, 0, RandomStream.HALVES).draw_batch(range(HALVING_COUNT)):
        for rows in (mask, ~mask):
            u, v = (t.to_numpy() for t in model.fit(data[rows]).variates(data[~rows]).values())
            u, v = u - u.mean(axis=0), v - v.mean(axis=0)
            c = u.T @ v
            d = (u[:, 1] - u[:, 0] * c[1, 0] / c[0, 0]) * (v[:, 1] - v[:, 0] * c[0, 1] / c[0, 0])
            assert d.sum() == pytest.approx(np.linalg.det(c) / c[0, 0])
            expected.append(d.sum() / np.sqrt(np.sum(d**2) / (1 - 1 / len(d))))
    assert run_test(model, data).z_scores[1] == pytest.approx(np.mean(expected), rel=0.02)


@pytest.mark.parametrize(
    ("model", "view_names"),
    [
        (SparseCCA(3), "xy"),
        (MultisetCCA(3, shrinkage=0.5), "xyz"),
        (Pipeline([("model", covary.PLS(3))]), "xy"),
        (covary.Tuned(covary.RidgeCCA(3), {"shrinkage": [0.2, 0.8]}, n_folds=2), "xy"),
    ],
    ids=["sparse", "multiset", "pipeline", "tuned"],
)
def test_two_modes_are_significant(model, view_names, rng):
    result = permutation_test(model, Views(simulate_tables(rng, view_names=view_names)), **OPTIONS)
    assert (result.p_values < 0.05).tolist() == [True, True, False]
    assert_array_equal(result.p_values, np.maximum.accumulate(result.p_uncorrected))
    assert_array_equal(result.to_frame()["z_rank"][1:], result.split_rank.z_scores[1:])


def test_confound_effects_and_n_jobs_do_not_change_z_scores(rng):
    tables, age = simulate_tables(rng), rng.standard_normal((160, 1))
    model = covary.PLS(3, prepare=covary.Prepare(expand_confounds=False))
    expected = run_test(model, Views(tables, confounds=age)).z_scores
    shifted = {view: table + 5 * age * rng.standard_normal(8) for view, table in tables.items()}
    assert_allclose(run_test(model, Views(shifted, confounds=age), 2).z_scores, expected, atol=1e-6)


def test_copies_within_groups_add_no_evidence(rng):
    tables, groups = simulate_tables(rng), np.arange(160).repeat(4)
    copies = Views({view: table[groups] for view, table in tables.items()}, groups=groups)
    expected = run_test(covary.PLS(3), Views(tables)).z_scores
    assert_allclose(run_test(covary.PLS(3), copies).z_scores, expected, atol=1e-6)


def test_correlated_missingness_restricts_subjects(rng):
    tables = simulate_tables(rng, view_names="xyz")
    for table in tables.values():
        table[:50, :2] = np.nan
    with pytest.warns(covary.CovaryWarning, match="tested in the 110 subjects with at most one"):
        assert run_test(MultisetCCA(2, shrinkage=0.5), Views(tables)).subject_count == 110


@pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
@pytest.mark.parametrize("case", ["surrogates", "supplied", "few_groups", "autocorrelated"])
def test_dependent_rows_get_no_later_p_value(case, rng):
    tables = simulate_tables(rng)
    if case == "autocorrelated":
        tables = {view: table.cumsum(axis=0) for view, table in tables.items()}
    data = Views(tables, groups=np.arange(160) % 8 if case == "few_groups" else None)
    options = {
        "surrogates": {"scheme": "phase"},
        "supplied": {"permutations": [rng.permutation(160) for _ in range(3)]},
    }.get(case, {})
    result = permutation_test(SparseCCA(2), data, **OPTIONS | options | {"n_resamples": 3})
    assert np.isnan(result.p_values).tolist() == [False, True]
