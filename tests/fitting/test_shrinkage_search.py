"""`RidgeCCA(shrinkage="cv")`."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import covary
from covary import InputError, Prepare, RidgeCCA, Views
from covary.fitting.alignment import align_modes
from covary.fitting.moments.shrinkage_search import FOLD_COUNT, RELATIVE_PENALTIES, InnerFolds
from covary.fitting.sources.selection import select_source
from covary.samples.draws import DrawBatch

LINEAR = Prepare(expand_confounds=False)


def simulate_views(rng, row_count=60, widths=(12, 4), **options):
    """Return one mode under two strong private factors in each view, and one confound."""
    mode, age = rng.standard_normal((2, row_count, 1))
    tables = {
        view: (mode + age) * rng.standard_normal(width)
        + rng.standard_normal((row_count, 2)) @ rng.normal(0, 2, (2, width))
        + rng.standard_normal((row_count, width))
        for view, width in zip("xy", widths, strict=True)
    }
    return Views(tables, confounds=age, **options)


def search_by_svd(data, fold_masks):
    """Return the best shrinkages from one SVD for each fold and each pair of penalties."""
    design = np.column_stack([np.ones(len(data)), data.confounds["x"]])

    def residualize(table, rows):
        return table - design @ np.linalg.lstsq(design[rows], table[rows])[0]

    def compute_shrinkage(table, penalty):
        mean = table.var(axis=0, ddof=1).sum() / np.linalg.matrix_rank(table, rtol=1e-8)
        return 1 / (1 + 1 / (penalty * mean))

    tables = [residualize(table, slice(None)) for table in data.arrays.values()]
    tables, scores = [table / table.std(axis=0, ddof=1) for table in tables], {}
    for mask in fold_masks:
        x, y = (residualize(table, ~mask) for table in tables)
        whiteners = [{}, {}]
        for (index, table), penalty in product(enumerate((x[~mask], y[~mask])), RELATIVE_PENALTIES):
            values, vectors = np.linalg.eigh(np.cov(table.T))
            s = compute_shrinkage(table, penalty)
            whiteners[index][penalty] = vectors / np.sqrt((1 - s) * values + s)
        for (i, a), (j, b) in product(*(by_penalty.items() for by_penalty in whiteners)):
            u, _, vt = np.linalg.svd((x[~mask] @ a).T @ y[~mask] @ b)
            r = np.corrcoef(x[mask] @ a @ u[:, 0], y[mask] @ b @ vt[0])[0, 1]
            scores[i, j] = scores.get((i, j), 0) + r
    return list(map(compute_shrinkage, tables, max(scores, key=scores.get)))


@pytest.mark.parametrize("widths", [(12, 4), (3, 9), (80, 5), (70, 30)])
def test_shrinkage_equals_that_of_an_explicit_search(widths, rng):
    data = simulate_views(rng, widths=widths, groups=np.arange(60) // 2)
    fold_masks = InnerFolds.from_data(data).split_counts(np.ones((1, 60), bool))[:, 0]
    model = RidgeCCA(2, prepare=LINEAR).fit(data)
    assert_allclose(list(model.shrinkage_.values()), search_by_svd(data, fold_masks))
    fixed = RidgeCCA(2, shrinkage=model.shrinkage_, prepare=LINEAR).fit(data)
    assert_allclose(model.weights_["x"], fixed.weights_["x"], atol=1e-8)


def test_folds_keep_groups_and_copies_whole(rng):
    groups = rng.permutation(np.arange(60) // 3)
    counts = rng.integers(0, 3, (4, 20))[:, groups]
    fold_counts = InnerFolds.from_data(simulate_views(rng, groups=groups)).split_counts(counts)
    assert_array_equal(fold_counts.sum(axis=0), counts)
    has_group = fold_counts @ (groups[:, None] == np.arange(20)) > 0
    assert has_group.sum(axis=0).max() == 1
    assert np.ptp(has_group.sum(axis=2), axis=0).max() <= 1


def test_folds_of_a_time_series_are_contiguous(rng):
    data = covary.as_series(simulate_views(rng, 400))
    folds = InnerFolds.from_data(data).split_counts(np.ones((1, 400), bool))[:, 0].argmax(axis=0)
    assert_array_equal(np.sort(folds), folds)
    assert len(set(folds)) == FOLD_COUNT


def test_bootstrap_weights_have_norm_1_in_the_fitted_metric(rng):
    data, model = simulate_views(rng), RidgeCCA(1, prepare=LINEAR)
    source, counts = select_source(model, data), rng.multinomial(60, np.full(60, 1 / 60), 6)
    targets = source.build_matching_targets(source.get_full_fit_arrays())
    weights = align_modes(source, DrawBatch(counts), targets).arrays["weight", "x"][..., 0]
    s, chosen = model.fit(data).shrinkage_["x"], set()
    for row_counts, vector in zip(counts, weights, strict=True):
        rows = np.arange(60).repeat(row_counts)
        resample = Views({v: x[rows] for v, x in data.arrays.items()}, groups=rows)
        resample.confounds = {
            v: z.iloc[rows].set_axis(resample.index) for v, z in data.confounds.items()
        }
        chosen.add(model.fit(resample).shrinkage_["x"])
        length_ratio = np.linalg.norm(vector) / np.linalg.norm(model.weights_["x"])
        variance = model.variates(resample)["x"][1].var() * length_ratio**2
        assert (1 - s) * variance + s * vector @ vector == pytest.approx(1)
    assert len(chosen) > 1


@pytest.mark.parametrize(("row_count", "group_count"), [(4, 4), (30, 1), (30, 2)])
def test_too_few_groups_still_give_a_fit(row_count, group_count, rng):
    tables = {view: rng.standard_normal((row_count, 3)) for view in "xy"}
    model = RidgeCCA(1).fit(Views(tables, groups=np.arange(row_count) % group_count))
    assert all(0 < s <= 1 for s in model.shrinkage_.values())
    assert group_count > 1 or model.shrinkage_ == {"x": 1, "y": 1}


def test_tuned_model_refits_candidates_that_choose_their_shrinkage(rng):
    data = simulate_views(rng)
    tuned = covary.Tuned(RidgeCCA(1), {"shrinkage": {"y": [0.1, 0.9]}}, n_folds=2).fit(data)
    assert tuned.best_estimator_.shrinkage["x"] == "cv"
    assert tuned.tuning_["r_inner"].notna().all()


def test_other_models_reject_cv(rng):
    with pytest.raises(InputError, match="Only RidgeCCA has 'cv'"):
        covary.SparseCCA(shrinkage="cv").fit(simulate_views(rng))


def test_analysis_reports_the_chosen_shrinkage(rng):
    counts = {"n_permutations": 39, "n_splits": 3, "n_bootstraps": 0, "random_state": 0}
    analysis = covary.analyze(RidgeCCA(1), simulate_views(rng), n_split_halves=2, **counts)
    assert f"a shrinkage of {analysis.model.shrinkage_['x']:.3g} for x" in repr(analysis)
    assert analysis.split_half.n_permutations == 0
