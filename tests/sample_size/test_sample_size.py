import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.pipeline import make_pipeline

from benchmarks.calibration.sample_sizes import compute_error, is_mode_detected
from benchmarks.designs.cohorts import FULL_PREPARE, simulate_cohort
from covary import (
    CCA,
    PLS,
    CovaryWarning,
    EnsembleCCA,
    InputError,
    MultisetCCA,
    Prepare,
    RidgeCCA,
    Tuned,
    Views,
    replicate,
    required_sample_size,
    sample_size_curve,
    simulate,
)
from covary.resampling.halves import HalfSampler
from covary.samples.moment_table import MomentTable

ignore_warnings = pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")


def simulate_study(n=600, r=0.5, **settings):
    return simulate(
        n, (10, 5), [r], **{"n_confounds": 2, "n_sites": 3, "random_state": 0} | settings
    ).data


@ignore_warnings
@pytest.mark.parametrize(
    "model",
    [
        CCA(2),
        PLS(2, prepare=Prepare(pca=4, square_confounds=True)),
        RidgeCCA(2, shrinkage=0.3),
        EnsembleCCA(2, n_repeats=3, prepare=Prepare(pca=4)),
        RidgeCCA(2, prepare=Prepare(distribution="rank")),
        CCA(2, prepare=Prepare("impute", "inverse_normal")),
        CCA(2, prepare=Prepare("pairwise", "inverse_normal", pca=4, square_confounds=True)),
    ],
    ids=repr,
)
def test_fast_paths_equal_refitting(model):
    data = simulate_study(family_size=2)
    settings = {"sizes": [40, 300], "n_resamples": 3, "random_state": 1}
    if model.get_preprocessing().missing != "error":
        data = data.with_values({view: values.copy() for view, values in data.arrays.items()})
        data.arrays["X"][::3, 2] = data.arrays["Y"][::4, 1] = np.nan
    actual, expected = (
        sample_size_curve(m, data, **settings) for m in (model, make_pipeline(model))
    )
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), atol=1e-7)
    train_rows, test_rows = HalfSampler(data, 1).draw_split(2)
    row = actual.to_frame().query("size == 40 and repeat == 3")
    assert_allclose(row["r_train"], model.fit(data[train_rows[:40]]).correlations_, atol=1e-7)
    if not model.get_preprocessing().square_confounds:
        assert_allclose(
            row["r_test"], replicate(model, data[test_rows], n_resamples=1).correlations
        )
        pd.testing.assert_frame_equal(actual.loadings, expected.loadings, atol=1e-6)


def simulate_large_study(view_count=2):
    """Return 2,100 families of unequal sizes, in three strata of which one is rare."""
    data = simulate(4_200, (6, 4), [0.5], n_confounds=2, random_state=0).data
    rng = np.random.default_rng(0)
    families = np.sort(np.r_[np.arange(2_100), rng.integers(2_100, size=2_100)])
    strata = rng.choice(3, 2_100, p=[0.7, 0.28, 0.02])[families]
    views = {view: data[view] for view in data.names}
    if view_count == 3:
        views["Z"] = data["X"].iloc[:, :3].add_prefix("Z") + rng.standard_normal((4_200, 3))
    return Views(views, confounds=data.confounds[data.names[0]], groups=families, strata=strata)


@pytest.mark.parametrize(
    ("model", "view_count", "scheme"),
    [
        (CCA(2), 2, "auto"),
        (PLS(1, prepare=Prepare(pca=3)), 2, "permute"),
        (MultisetCCA(1), 3, "auto"),
        (EnsembleCCA(1, n_repeats=1), 2, "auto"),
    ],
    ids=repr,
)
def test_bucket_moments_equal_refitting_on_the_same_draws(model, view_count, scheme):
    data = simulate_large_study(view_count)
    repeat_count = 11 if type(model) is CCA else 2  # the eleventh has a new assignment
    settings = {"n_resamples": repeat_count, "scheme": scheme, "random_state": 1}
    actual, expected = (
        sample_size_curve(m, data, sizes=[30, 2_100], **settings)
        for m in (model, make_pipeline(model))
    )
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame(), atol=1e-7)
    pd.testing.assert_frame_equal(actual.summary, expected.summary, atol=1e-6)


def test_a_repeat_multiplies_few_rows_once_the_buckets_are_summed(monkeypatch):
    row_counts, gather_rows = [], MomentTable.gather_rows

    def count_rows(table, indices, replacements):
        row_counts.append(len(indices))
        return gather_rows(table, indices, replacements)

    monkeypatch.setattr(MomentTable, "gather_rows", count_rows)
    data = simulate_large_study()
    sample_size_curve(CCA(1), data, sizes=[30, 700, 2_000], n_resamples=10, random_state=0)
    assert len(data) <= sum(row_counts) < 1.4 * len(data)


def test_bucket_halves_have_disjoint_groups_proportional_strata_and_distinct_prefixes():
    data = simulate_large_study()
    groups, strata, sampler = data.group_codes(), data.get_group_strata(), HalfSampler(data, 0)
    splits = [sampler.draw_split(index) for index in range(200)]
    for train_rows, test_rows in splits:
        assert len(set(train_rows)) == 2_100 and len(test_rows) > 2_090
        assert not set(groups[train_rows]) & set(groups[test_rows])
        train_strata = strata[pd.unique(groups[train_rows])]
        assert abs(np.mean(train_strata[:40] == 0) - np.mean(strata == 0)) < 0.08
        assert abs(np.sum(train_strata == 2) - np.sum(strata == 2) / 2) <= 3
    assert len({row for train_rows, _ in splits[:10] for row in train_rows[:20]}) == 200
    first_strata = np.concatenate([strata[pd.unique(groups[rows])[:20]] for rows, _ in splits])
    assert_allclose(np.mean(first_strata == 2), np.mean(strata == 2), atol=0.007)


def test_removal_of_test_confounds_does_not_change_an_inner_search():
    ridge = RidgeCCA(1, prepare=Prepare(expand_confounds=False))
    data, model = simulate_study(200), Tuned(ridge, {"shrinkage": np.linspace(0, 1, 11)})
    curve = sample_size_curve(model, data, sizes=[40], n_resamples=3, random_state=1)
    samples = (data[HalfSampler(data, 1).draw_split(index)[0][:40]] for index in range(3))
    expected = [model.fit(sample).correlations_[0] for sample in samples]
    assert_allclose(curve.to_frame()["r_train"], expected)


def test_halves_have_disjoint_groups_and_proportional_strata():
    data = simulate_study(family_size=4)
    data.strata = pd.DataFrame(data.group_codes() % 4 == 0, data.index)
    train_rows, test_rows = HalfSampler(data, 0).draw_split(0)
    groups = data.group_codes()
    assert (len(train_rows), set(groups[train_rows]) & set(groups[test_rows])) == (300, set())
    assert len(test_rows) > 295
    assert abs(np.mean(pd.unique(groups[train_rows])[:20] % 4 == 0) - 0.25) <= 0.05


@ignore_warnings
def test_curve_reproduces_the_published_pattern():
    cohorts = {
        "typical": simulate_cohort(4_000, 0.36, True, 10),
        "strong": simulate_cohort(4_000, 0.55, True, 10, 1),
    }
    sizes = [50, 200, 700, 2000]
    curve = sample_size_curve(
        CCA(prepare=FULL_PREPARE), cohorts, sizes=sizes, n_resamples=4, random_state=0
    )
    typical = curve.summary.query("mode == 1 and cohort == 'typical'")
    assert typical["r_train"].is_monotonic_decreasing and typical["r_test"].is_monotonic_increasing
    assert typical["r_train"].iloc[0] > 0.99 and abs(typical["r_test"].iloc[0]) < 0.05
    assert_allclose(typical[["r_train", "r_test"]].iloc[-1], 0.33, atol=0.07)
    required_sizes = curve.smallest.query("mode == 1").set_index("cohort")
    assert (
        required_sizes["correlation"]["strong"]
        < required_sizes["correlation"]["typical"]
        <= required_sizes["loadings"]["typical"]
    )


def test_the_null_is_of_unrelated_views_at_each_size():
    curve = sample_size_curve(
        CCA(1), simulate_study(2000, 0.8), sizes=[40, 1000], n_resamples=200, random_state=0
    )
    table = curve.to_frame().groupby("size")
    assert_allclose(table["r_test_null"].std(), 1000**-0.5, rtol=0.2)
    noise = [
        CCA(1).fit(simulate_study(40, 0.0, random_state=i)).correlations_[0] for i in range(100)
    ]
    assert_allclose(table["r_train_null"].mean()[40], np.mean(noise), atol=0.02)


def test_power_is_that_of_a_new_sample_of_the_same_size():
    data = simulate_study(20_000, 0.35, n_confounds=0, n_sites=0)
    curve = sample_size_curve(CCA(1), data, sizes=[150], n_resamples=300, random_state=0)
    rejections, rng = [], np.random.default_rng(0)
    for _ in range(400):
        first, second = rng.choice(20_000, (2, 150), replace=False)
        u, v = CCA(1).fit(data[first]).transform(data[second]).T
        rejections.append(stats.pearsonr(u, v, alternative="greater").pvalue < 0.05)
    assert_allclose(curve.summary["power"], np.mean(rejections), atol=0.07)


@pytest.mark.parametrize("model", [CCA(1), PLS(1)], ids=repr)
def test_noise_never_replicates(model):
    for seed in range(15):
        data = simulate_study(400, 0.0, family_size=3, random_state=seed)
        curve = sample_size_curve(model, data, sizes=3, n_resamples=20, random_state=0)
        assert curve.smallest["correlation"].isna().all()
        assert not curve.loadings["significant"].any()


def test_mean_loadings_find_the_planted_features(rng):
    # With fewer features, the null range of a loading reaches 1 for most seeds.
    x, y = rng.standard_normal((2, 3000, 10))
    x[:, 0] += y[:, 0]
    curve = sample_size_curve(CCA(1), Views({"X": x, "Y": y}), sizes=[1500], random_state=0)
    significant = curve.loadings.query("significant")
    assert significant[["view", "feature"]].to_numpy().tolist() == [["X", 0], ["Y", 0]]


def test_cohorts_share_sizes_and_results_do_not_depend_on_cores():
    data, labels = simulate_study(900), np.repeat(["a", "b"], [600, 300])
    settings = {"sizes": [50, 150, 300], "n_resamples": 4, "random_state": 0}
    by_label = sample_size_curve(CCA(2), data, cohorts=labels, **settings).to_frame()
    masks = {name: (labels == name).astype(int) for name in "ab"}
    assert by_label.equals(
        sample_size_curve(CCA(2), data, cohorts=masks, n_jobs=1, **settings).to_frame()
    )
    assert list(by_label.columns[:6]) == ["cohort", "size", "repeat", "mode", "r_train", "r_test"]
    assert by_label.groupby("cohort")["size"].max().tolist() == [300, 150]
    with pytest.raises(InputError, match="at most 450"):
        sample_size_curve(CCA(), data, sizes=[451])
    with pytest.warns(CovaryWarning, match="minimum-norm"):
        assert (
            sample_size_curve(CCA(), data, sizes=[12], n_resamples=2).summary["r_train"][0] > 0.999
        )


def test_differences_between_strata_produce_no_correlation(rng):
    stratum = np.arange(400) % 4
    x, y = (rng.standard_normal((400, 3)) + stratum[:, None] for _ in range(2))
    curve = sample_size_curve(
        CCA(1), Views({"X": x, "Y": y}, strata=stratum), sizes=[200], random_state=0
    )
    assert abs(curve.summary["r_test"][0]) < 0.1


def test_size_for_single_features_matches_fishers_formula():
    fisher = 3 + ((stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) / np.arctanh(0.3)) ** 2
    plan = required_sample_size(0.3, (1, 1), power=0.8, random_state=0)
    assert fisher * 0.96 < plan.sizes["power"] < fisher * 1.15


@pytest.mark.parametrize("method", ["cca", "pls"])
def test_planned_sizes_achieve_the_power_and_tolerance(method):
    case = (method, 0.4, (6, 5), 3)
    plan = required_sample_size(
        0.4, (6, 5), method=method, n_confounds=3, n_resamples=100, random_state=0
    )
    assert (
        0.86
        < np.mean([is_mode_detected(case, plan.sizes["power"], seed) for seed in range(200)])
        < 0.99
    )
    for goal in ("weights", "loadings"):
        assert (
            0.07
            < np.mean([compute_error(case, plan.sizes[goal], i, goal) for i in range(150)])
            < 0.135
        )


def test_shortcut_matches_the_published_formula():
    plan = required_sample_size(0.5, (5, 5), n_resamples=10, random_state=0)
    assert plan.shortcut == pytest.approx(232, abs=1)
    assert required_sample_size(0.5, (4, 5), n_resamples=10).shortcut is None


def test_plan_does_not_use_the_in_sample_correlation_of_a_pilot():
    plan = required_sample_size(pilot=simulate_study(200), n_resamples=30, random_state=0)
    assert 0.25 < plan.correlation < 0.5 < plan.pilot.r_train
    assert (plan.studies.features, plan.studies.n_confounds) == ((10, 5), 4)
    with pytest.raises(InputError, match="cannot tell its correlation from zero"):
        required_sample_size(pilot=simulate_study(60, 0.0), random_state=0)
    stated = required_sample_size(
        0.3, pilot=simulate_study(60, 0.0), n_resamples=30, random_state=0
    )
    assert stated.correlation == 0.3 and stated.sizes["power"] > 300
