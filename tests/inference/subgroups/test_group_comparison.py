"""`compare_groups`, against Fisher's test and a direct implementation of its definition."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import covary
from covary.inference.subgroups.paired_fits import PairedFitter
from covary.inference.subgroups.samples import build_group_samples, build_joint_sampler

OPTIONS = {"n_resamples": 99, "n_splits": 0, "random_state": 0, "n_jobs": 1}


def simulate_groups(sizes=(50, 90), widths=(4, 3), slopes=(1.0, 1.0), seed=0, **metadata):
    rng = np.random.default_rng(seed)
    labels = np.repeat(["a", "b"], sizes)
    factor = rng.normal(size=(len(labels), 1)) * np.repeat(slopes, sizes)[:, None]
    views = {
        v: factor + rng.normal(size=(len(labels), p)) for v, p in zip("xy", widths, strict=True)
    }
    return covary.Views(views, **{"labels": labels} | metadata)


@pytest.mark.parametrize("seed", range(3))
def test_strength_of_single_features_is_fishers_test(seed):
    data = simulate_groups((300, 500), (1, 1), (0.8, 0.9), seed)
    r = [np.corrcoef(x["x"][0], x["y"][0])[0, 1] for x in (data[:300], data[300:])]
    z = (np.arctanh(r[0]) - np.arctanh(r[1])) / np.sqrt(1 / 297 + 1 / 497)
    result = covary.compare_groups(covary.CCA(1), data, **OPTIONS | {"n_resamples": 1999})
    assert result.p_values["strength"][0] == pytest.approx(2 * stats.norm.sf(abs(z)), abs=0.05)
    assert result.p_values["pattern"][0] == 1
    np.testing.assert_allclose(result.correlations["r_train"], r)


@pytest.mark.parametrize(
    ("model", "widths"),
    [
        (covary.CCA(2), (4, 3)),
        (covary.PLS(2), (4, 3)),
        (covary.PLS(2), (60, 3)),
        (covary.PLS(2), (95, 3)),
    ],
)
def test_resampled_fits_equal_a_direct_computation(model, widths):
    age = np.random.default_rng(1).normal(size=140)
    data = simulate_groups(widths=widths, confounds=age)
    data.is_row_order_checked = True
    model.set_params(prepare=covary.Prepare(expand_confounds=False))
    samples = build_group_samples(model, data)
    draws = build_joint_sampler(data, samples, 0).draw_samples(range(1))
    actual, _ = PairedFitter(samples).fit_draws(draws)
    matrices, (x, y) = [], (slice(widths[0]), slice(widths[0], None))
    for sample in samples:
        rows = np.repeat(np.arange(140), draws.counts[0] * sample.row_mask)
        assert len(rows) == sample.row_mask.sum()
        values, design = np.hstack(list(data.arrays.values()))[rows], np.vander(age[rows], 2)
        matrices.append(np.corrcoef((values - design @ np.linalg.lstsq(design, values)[0]).T))
    pooled = (50 * matrices[0] + 90 * matrices[1]) / 140
    scored = [matrices[:1], matrices[1:], matrices]
    for modes, matrix, groups in zip(actual, [*matrices, pooled], scored, strict=True):
        metric = matrix if isinstance(model, covary.CCA) else np.eye(len(matrix))
        a, b = (np.linalg.inv(np.linalg.cholesky(metric[s, s])).T for s in (x, y))
        left, _, right = np.linalg.svd(a.T @ matrix[x, y] @ b)
        u, v = a @ left[:, :2], b @ right.T[:, :2]
        np.testing.assert_allclose(abs(modes.weights[0][0]), abs(u) / np.linalg.norm(u, axis=0))
        expected = [
            np.diag(u.T @ m[x, y] @ v) / np.sqrt(np.diag(u.T @ m[x, x] @ u * (v.T @ m[y, y] @ v)))
            for m in groups
        ]
        np.testing.assert_allclose(modes.correlations[0], expected)
    expected = [m[x, y] @ v / np.sqrt(np.diag(v.T @ m[y, y] @ v)) for m in matrices]
    np.testing.assert_allclose(abs(actual[2].cross_loadings[0][0]), np.abs(expected))


def test_many_features_do_not_make_equal_patterns_differ():
    model, options = covary.RidgeCCA(1, shrinkage=0.5), OPTIONS | {"n_resamples": 24}
    samples = (simulate_groups((25, 40), (200, 3), seed=seed) for seed in range(4))
    results = [covary.compare_groups(model, data, **options) for data in samples]
    assert all(result.p_values["pattern"][0] > 0.05 for result in results)


def test_a_reversed_feature_changes_the_pattern_and_is_identified():
    data = simulate_groups((150, 200))
    data.arrays["x"][:150, 2] *= -1
    result = covary.compare_groups(covary.PLS(1), data, **OPTIONS | {"n_splits": 20})
    assert result.p_values["pattern"][0] < 0.05 < result.p_values["strength"][0]
    features = result.features.query("p < 0.05 and view == 'x'")
    assert features["feature"].tolist() == [2]
    assert features["cross_loading_first"].item() * features["cross_loading_second"].item() < 0
    table = result.correlations
    population_r = np.sqrt(4 / 5 * 3 / 4)
    assert (table["r_holdout_low"] < population_r).all()
    assert (table["r_holdout_high"] > population_r).all()
    assert (table["r_holdout_high"] - table["r_holdout_low"] < 0.2).all()
    assert "'a' (n = 150) against 'b' (n = 200)" in repr(result)


def test_group_means_scales_and_n_jobs_do_not_change_the_result():
    data = simulate_groups(slopes=(0.4, 1.2))
    expected = covary.compare_groups(covary.RidgeCCA(2), data, **OPTIONS)
    data.arrays["x"][:50] = 100 + data.arrays["x"][:50] * [1, 5, 20, 3]
    actual = covary.compare_groups(covary.RidgeCCA(2), data, **OPTIONS | {"n_jobs": 2})
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(actual.features, expected.features, rtol=1e-4)


def test_estimated_settings_are_equal_in_both_groups():
    model = covary.RidgeCCA(1, prepare=covary.Prepare(pca=0.8))
    first, second = build_group_samples(model, simulate_groups((20, 200), (12, 3), (2, 0.3)))
    assert first.source.fitted_shrinkages == second.source.fitted_shrinkages
    assert first.source.layout.steps_by_view == second.source.layout.steps_by_view
    assert isinstance(first.source.layout.steps_by_view["x"].pca, int)


def test_families_are_drawn_whole_even_across_the_groups():
    families = np.concatenate([np.arange(50), np.arange(30), 50 + np.arange(60) // 2])
    data = simulate_groups(groups=families, strata=np.where(families % 2, "north", "south"))
    samples = build_group_samples(covary.PLS(1), data)
    counts = build_joint_sampler(data, samples, 0).draw_samples(range(20)).counts
    assert (pd.DataFrame(counts.T).groupby(families).nunique() == 1).all(axis=None)
    assert (counts[:, :50].sum(axis=1) == 50).all()
    assert counts.max() > 1


def test_missing_values_harmonization_and_unshared_features():
    site = np.tile(["north", "south"], 70)
    data = simulate_groups(slopes=(0.2, 1.5), confounds=pd.DataFrame({"site": site}))
    data.arrays["x"][site == "north"] *= 3
    data.arrays["y"][:20, 1] = np.nan
    data.arrays["x"][::9, 0], data.arrays["x"][:50, 3] = np.nan, 1.0
    model = covary.PLS(1, prepare=covary.Prepare("pairwise", harmonize="site"))
    with pytest.warns(covary.CovaryWarning) as caught:
        result = covary.compare_groups(model, data, **OPTIONS | {"n_resamples": 24})
    messages = " ".join(str(item.message) for item in caught)
    assert "omits the features '3' of 'x'" in messages and "20% in '1' of 'y'" in messages
    assert result.p_values["strength"][0] == 0.04
    assert result.feature_p_values["x"][1].isna().tolist() == [False, False, False, True]
    assert result.weights["b"]["x"].loc[3, 1] == 0


@pytest.mark.parametrize(
    ("model", "metadata", "message"),
    [
        (covary.PLS(1), {"labels": None}, "one column of labels"),
        (covary.PLS(1), {"labels": np.arange(140) % 3}, "labels have 3 values"),
        (covary.PLS(1), {"labels": np.arange(140) < 6}, "Group 'True'.*at least 10"),
        (covary.PLS(1), {"groups": np.arange(140) // 10}, "at least 10 independent groups"),
        (covary.PLS(1), {"labels": np.arange(140) % 2, "strata": np.arange(140) // 2}, "pairs"),
        (covary.EnsembleCCA(1), {}, "requires CCA, PLS or RidgeCCA"),
        (covary.SparseCCA(), {}, "requires CCA, PLS or RidgeCCA"),
        (covary.PLS(1, prepare=covary.Prepare(lasso=2)), {}, "selection of features"),
    ],
)
def test_unsupported_input_is_rejected(model, metadata, message):
    with pytest.raises(covary.InputError, match=message):
        covary.compare_groups(model, simulate_groups(**metadata), **OPTIONS)
