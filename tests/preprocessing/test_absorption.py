"""A confound with many levels is absorbed, with the results that its indicator columns give."""

import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

import covary
from covary.fitting.arrangement import arrange_data, arrange_for_sites
from covary.nulls.permutation_setup import build_permutation_setups, sample_noise_correlations
from covary.nulls.scheme_selection import select_data_arrangements
from covary.preprocessing.confounds import absorption
from covary.sample_size.pilot import analyze_pilot
from covary.workflows.recommendation.data_profile import DataProfile

FAMILY_COUNT = 110
MODELS = {
    "CCA": covary.CCA(2),
    "ranks": covary.PLS(2, prepare=covary.Prepare(distribution="rank")),
    "impute": covary.CCA(2, prepare=covary.Prepare("impute")),
    "sparse": covary.SparseCCA(1),
    "multiset": covary.MultisetCCA(1),
}


def simulate_families(seed, family_count=FAMILY_COUNT, effect=0.6, missing=0.0, **options):
    """Return families of 1 to 4 with large shared means, a quadratic age effect and one mode."""
    rng = np.random.default_rng(seed)
    family = rng.permutation(np.repeat(np.arange(family_count), rng.integers(1, 5, family_count)))
    age, latent = rng.uniform(-2, 2, len(family)), rng.normal(size=(len(family), 1))
    shared = 3 * rng.normal(size=(family_count, 1))[family] + (age + age**2)[:, None]
    views = {
        name: shared + effect * latent + rng.normal(size=(len(family), width))
        for name, width in (("brain", 5), ("behavior", 3))
    }
    for values in views.values():
        values[rng.random(values.shape) < missing] = np.nan
    confounds = pd.DataFrame({"age": age, "family": pd.Categorical(family)})
    options = {key: family if value == "family" else value for key, value in options.items()}
    return covary.Views(views, confounds=confounds, **options)


def compute_with_and_without_absorption(monkeypatch, compute_results):
    """Return the output of `compute_results` with absorption, and with indicator columns."""
    with warnings.catch_warnings(action="ignore", category=covary.CovaryWarning):
        actual = compute_results()
        monkeypatch.setattr(absorption, "MAX_INDICATOR_COUNT", 10**9)
        return actual, compute_results()


def test_fit_equals_least_squares_with_indicators():
    data = simulate_families(0)
    confounds = data.confounds["brain"]
    design = np.column_stack([confounds["age"], pd.get_dummies(confounds["family"])]).astype(float)
    bases = [
        np.linalg.qr(values - design @ np.linalg.lstsq(design, values)[0])[0]
        for values in data.arrays.values()
    ]
    model = covary.CCA(prepare=covary.Prepare(expand_confounds=False)).fit(data)
    assert model.fitted_views_["brain"].coding.absorbed_name == "family"
    assert model.residual_dof_ == len(data) - FAMILY_COUNT - 1
    assert_allclose(model.correlations_, np.linalg.svd(bases[0].T @ bases[1], compute_uv=False))


@pytest.mark.parametrize("name", MODELS)
def test_inference_equals_that_with_indicators(monkeypatch, name):
    model = MODELS[name]
    data, cohort = (
        simulate_families(seed, missing=0.03 * (name == "impute"), groups="family")
        for seed in (1, 2)
    )
    settings = {"random_state": 0, "n_jobs": 1}

    def compute_results():
        fitted = model.fit(data)
        # The default statistic of CCA and PLS is standardised by its null, which may differ.
        kind = "auto" if name in ("sparse", "multiset") else "wilks"
        test = covary.permutation_test(model, data, n_resamples=19, statistic=kind, **settings)
        features = covary.feature_test(model, data, n_resamples=1, n_permutations=19, **settings)
        return {
            "terms": len(fitted.confound_terms_["brain"]),
            "scores": fitted.transform(data),
            "statistic": test.observed[0],
            "null": test.null[:, 0].mean(),
            "held out": covary.holdout(model, data, n_resamples=3, **settings).correlations,
            "z": features.statistics["brain"].to_numpy(),
            "replication": covary.replicate(fitted, cohort, n_resamples=19).correlations,
        }

    actual, expected = compute_with_and_without_absorption(monkeypatch, compute_results)
    # The indicators also count against the degrees of freedom of the null and of z, and new
    # subjects' ranks are interpolated only with absorption.
    tolerances = {"null": {"rtol": 0.1}, "z": {"rtol": 0.4, "atol": 0.05}}
    for key, value in expected.items():
        tolerance = tolerances.get(key, {"atol": 1e-2 if name == "ranks" else 1e-5})
        assert_allclose(actual[key], value, err_msg=key, **tolerance)


def test_bootstrap_and_parametric_test_equal_those_with_indicators(monkeypatch):
    def compute_results():
        grouped = simulate_families(3, groups="family")
        result = covary.bootstrap(covary.CCA(1), grouped, n_resamples=20, random_state=0)
        test = covary.parametric_test(covary.CCA(2).fit(simulate_families(3, effect=0.2)))
        return result.to_frame().select_dtypes("number"), test.p_values

    for actual, expected in zip(
        *compute_with_and_without_absorption(monkeypatch, compute_results), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-4)


def test_feature_that_is_constant_within_levels_has_no_weight():
    data = simulate_families(4)
    income = np.random.default_rng(0).normal(size=FAMILY_COUNT)[data.confounds["brain"]["family"]]
    data.arrays["behavior"][:, 0] = income - income.mean()
    with pytest.warns(covary.CovaryWarning, match="Constant in view 'behavior'"):
        assert covary.CCA(1).fit(data).weights_["behavior"].iloc[0, 0] == 0


def test_groups_that_cross_the_levels_fall_back_on_indicators(monkeypatch):
    data = simulate_families(5)
    data.groups = pd.DataFrame({"school": np.arange(len(data)) % 30})
    actual, expected = compute_with_and_without_absorption(
        monkeypatch,
        lambda: covary.permutation_test(covary.CCA(1), data, n_resamples=19, random_state=0).null,
    )
    assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("is_nested", [True, False])
def test_leaving_out_sites_equals_that_with_indicators(monkeypatch, is_nested):
    data, model = simulate_families(5, family_count=240), covary.CCA(1)
    families = data.confounds["brain"]["family"].cat.codes.to_numpy()
    sites = (families if is_nested else np.arange(len(data))) % 3
    arranged, _ = arrange_for_sites(model, data, sites)
    assert (absorption.get_level_codes(arranged, "brain") is not None) == is_nested
    actual, expected = compute_with_and_without_absorption(
        monkeypatch, lambda: covary.holdout(model, data, leave_out=sites).correlations
    )
    assert_allclose(actual, expected, atol=1e-8)


def test_memory_does_not_grow_with_the_levels():
    data = simulate_families(6, family_count=4_000, strata="family")
    counts = dict.fromkeys(["n_splits", "n_bootstraps", "n_split_halves", "n_feature_splits"], 2)
    tracemalloc.start()
    with warnings.catch_warnings(action="ignore", category=covary.CovaryWarning):
        analysis = covary.analyze(covary.CCA(1), data, n_permutations=39, n_jobs=1, **counts)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert analysis.modes["verdict"][0] == "replicable"
    assert peak_bytes < 8 * len(data) * 4_000 / 3


@pytest.mark.parametrize("as_strata", [False, True])
def test_recommendation_counts_levels_without_indicators(as_strata):
    data = simulate_families(0, 1000)
    if as_strata:
        confounds = data.confounds["brain"]
        data = covary.Views(data.arrays, confounds=confounds[["age"]], strata=confounds["family"])
    tracemalloc.start()
    facts = DataProfile.from_views(data, None, None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert facts.confound_rank == 1000
    assert peak_bytes < 8 * len(data) * 1000 / 4


def test_pilot_does_not_count_levels_as_both_groups_and_confounds():
    model = covary.CCA(1, prepare=covary.Prepare(expand_confounds=False))
    pilot = analyze_pilot(simulate_families(0), model, None, 0, 1)
    assert (pilot.n_independent, pilot.studies.n_confounds) == (FAMILY_COUNT, 1)
    assert 0.2 < pilot.r_lower_bound < pilot.r_holdout


@pytest.mark.parametrize("has_shared_confounds", [True, False])
def test_chunked_fit_equals_that_with_indicators(monkeypatch, has_shared_confounds):
    data = simulate_families(7, 150)
    frame = data.confounds["brain"]
    frame = frame.assign(site=(frame["family"].cat.codes % 3).astype("category"))
    other = frame.assign(family=pd.Categorical(np.arange(len(data)) % 105))
    data = covary.Views(
        data.arrays,
        confounds=frame if has_shared_confounds else {"brain": frame, "behavior": other},
    )
    chunks = [data[start : start + 60] for start in range(0, len(data), 60)]
    model = covary.CCA(2).fit_chunks(chunks)
    assert model.fitted_views_["brain"].coding.absorbed_name == "family"
    stochastic = covary.StochasticCCA(1, random_state=0).fit_chunks(chunks)
    monkeypatch.setattr(absorption, "MAX_INDICATOR_COUNT", 10**9)
    expected = covary.CCA(2).fit(data)
    assert model.residual_dof_ == expected.residual_dof_
    assert_allclose(model.correlations_, expected.correlations_)
    assert_allclose(model.transform(data), expected.transform(data), atol=1e-8)
    assert_allclose(stochastic.correlations_, expected.correlations_[:1], atol=0.01)


def test_memory_of_a_chunked_fit_does_not_grow_with_the_levels():
    data = simulate_families(6, family_count=4_000)
    tracemalloc.start()
    model = covary.CCA(1).fit_chunks([data[:5_000], data[5_000:]])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.correlations_ == pytest.approx(covary.CCA(1).fit(data).correlations_, abs=0.01)
    assert peak_bytes < 8 * 4_000**2 / 3


def simulate_split_levels(case):
    """Return data whose absorbed levels are not resampled as groups, and the scheme to test by."""
    if case == "series":
        rng, run = np.random.default_rng(0), np.arange(FAMILY_COUNT * 12) // 6
        views = {name: rng.normal(size=(len(run), 3)) + (run // 2 % 7)[:, None] for name in "xy"}
        subject = pd.Categorical(run // 2)
        confounds = pd.DataFrame({"motion": rng.normal(size=len(run)), "subject": subject})
        return covary.as_series(covary.Views(views, confounds=confounds, groups=run)), "auto"
    data = simulate_families(8, missing=0.03 * (case == "missing"), effect=0.3)
    family = data.confounds["brain"][["family"]]
    if case == "one view":
        return covary.Views(data.arrays, confounds={"brain": family}), "permute"
    if case == "nested groups":
        data.groups = family.astype(int) // 2
    if case == "crossed groups":
        data.groups = pd.DataFrame({"school": np.arange(len(data)) % 30})
    return data, "permute"


@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(("CCA", case) for case in ("rows", "nested groups", "one view", "series")),
        ("ranks", "rows"),
        ("pipeline", "one view"),
        ("impute", "missing"),
    ],
)
def test_permutations_and_surrogates_equal_those_with_indicators(monkeypatch, name, case):
    monkeypatch.setattr(absorption, "MAX_SPLIT_INDICATOR_COUNT", 0)
    data, scheme = simulate_split_levels(case)
    model = MODELS.get(name) or make_pipeline(covary.CCA(1))

    def compute_results():
        (setup,) = build_permutation_setups(model, data, 5, scheme, None, 0)
        statistic = setup.main_statistic
        noise = sample_noise_correlations(setup, 1, 1)
        return statistic.observed, statistic.compute_batch(range(5)), noise

    arranged = arrange_data(model, data, scheme)
    assert absorption.list_level_codes(select_data_arrangements(model, arranged, scheme, 0)[0].data)
    for actual, expected in zip(
        *compute_with_and_without_absorption(monkeypatch, compute_results), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("case", ["crossed groups", "series"])
def test_resamples_that_split_levels_equal_those_with_indicators(monkeypatch, case):
    monkeypatch.setattr(absorption, "MAX_SPLIT_INDICATOR_COUNT", 0)
    data, model = simulate_split_levels(case)[0], covary.CCA(1)
    assert absorption.has_split_levels(arrange_data(model, data))
    settings = {"n_resamples": 5, "random_state": 0}

    def compute_results():
        return (
            covary.holdout(model, data, **settings).correlations,
            covary.holdout(model, data, leave_out=data.group_codes() % 3).correlations,
            covary.bootstrap(model, data, **settings).to_frame().select_dtypes("number"),
            covary.split_half(model, data, n_permutations=0, **settings).to_frame().iloc[:, 2:],
            covary.permutation_test(model, data, **settings).null,
            covary.feature_test(model, data, **settings).statistics[data.names[0]],
        )

    for actual, expected in zip(
        *compute_with_and_without_absorption(monkeypatch, compute_results), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-4)


def test_memory_does_not_grow_with_levels_that_are_split():
    data, model = simulate_families(6, family_count=4_000), covary.CCA(1)
    tracemalloc.start()
    test = covary.permutation_test(model, data, n_resamples=39, scheme="permute", n_jobs=1)
    sites = covary.holdout(model, data, leave_out=np.arange(len(data)) % 3, n_jobs=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert test.p_values[0] < 0.05 < sites.correlations.min()
    assert peak_bytes < 8 * 4_000**2 / 3
