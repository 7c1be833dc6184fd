"""The multiview estimators in every inference function, and the tests of pairs and of a guide."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import compute_residuals, correlate_paired_columns
from scipy.linalg import block_diag
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import covary
from covary import MultisetCCA, Prepare, ReferenceCCA, Views, permutation_test
from covary.nulls.null_data import NullDataGenerator
from covary.nulls.scheme_selection import select_resampling_scheme
from covary.nulls.statistics.multiset import build_multiset_statistic
from covary.resampling.splits import SplitSampler

pytestmark = pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")

MODELS = [
    MultisetCCA(2, criterion="genvar", starts=2),
    MultisetCCA(shrinkage="auto", connections="c", discrimination=1, starts=2),
    ReferenceCCA(2, joint_ica=True, starts=2),
    covary.SupervisedLocalCCA(n_neighbors=[8, 4]),
    covary.BayesianCCA(max_factors=3, starts=1),
    covary.TensorCCA(shapes={"a": (3, 2)}, starts=1),
    covary.HigherOrderCCA(starts=2),
]


def simulate_study(rng, n=120, associated_views="abc", strength=1.5, **overrides):
    source, age = rng.exponential(size=n), rng.standard_normal(n)
    views = {
        v: rng.standard_normal((n, p)) + age[:, None] for v, p in zip("abc", (6, 5, 4), strict=True)
    }
    for view in associated_views:
        views[view][:, :3] += strength * source[:, None]
    annotations = {
        "confounds": age,
        "labels": source > 0.7,
        "reference": source + rng.standard_normal(n),
    }
    return Views(views, **annotations | overrides)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_every_inference_function(model, rng):
    data = simulate_study(rng, 150, groups=np.arange(150) // 2)
    data.arrays["b"][rng.random((150, 5)) < 0.03] = np.nan
    model = clone(model).set_params(prepare__missing="impute")
    options = {"n_resamples": 4, "random_state": 0, "n_jobs": 1}
    test = permutation_test(model, data, **options | {"n_resamples": 9})
    assert [test.p_values[0], test.pairs["p"].max(), test.p_guide or 0.1] == pytest.approx(
        [0.1] * 3
    )
    assert (test.p_guide is not None) == model.get_tags().uses_labels
    assert covary.holdout(model, data, **options).correlations[:, 0].mean() > 0.6
    halves = covary.split_half(model, data, n_permutations=1, **options)
    assert halves.similarity["c"][:, 0].mean() > 0.8
    p = covary.feature_test(model, data, n_permutations=199, **options).p_values["c"][1]
    assert (p < 0.05).tolist() == [True, True, True, False]
    curve = covary.sample_size_curve(model, data, sizes=[70], **options | {"n_resamples": 2})
    assert curve.to_frame().query("mode == 1")["r_test"].min() > 0.5
    cohort = Views(data[90:].arrays, confounds=data.confounds["a"][90:].to_numpy())
    assert covary.replicate(model.fit(data[:90]), cohort, n_resamples=99).p_uncorrected[0] == 0.01


def compute_expected_statistics(data, confounds, projections=None):
    """Return MAXVAR's eigenvalue minus 1, and the 8-norm of each pair's canonical correlations."""
    bases = []
    for view, values in data.arrays.items():
        values = values if projections is None else values @ projections[view]
        bases.append(np.linalg.qr(compute_residuals(values, confounds.get(view)))[0])
    joined = np.hstack(bases)
    cross_products = joined.T @ joined - block_diag(*(basis.T @ basis for basis in bases))
    return [
        np.linalg.eigvalsh(cross_products)[-1],
        *(np.linalg.norm(np.linalg.svd(a.T @ b)[1], 8) for a, b in combinations(bases, 2)),
    ]


@pytest.mark.parametrize("scheme", ["permute", "flip"])
@pytest.mark.parametrize("confounded", ["", "abc", "ac"])
def test_the_batched_null_equals_refitting(scheme, confounded, rng):
    z = {view: rng.standard_normal((60, 3)) for view in confounded}
    z = dict.fromkeys(z, z["a"]) if confounded == "abc" else z
    data = simulate_study(rng, 60, strength=0.5, confounds=z)
    model = MultisetCCA(2, prepare=covary.Prepare(expand_confounds=False))
    resampling_scheme = select_resampling_scheme(None, data, scheme, None, 0)
    statistic = build_multiset_statistic(model, data, resampling_scheme, tests_modes=True)
    actual = statistic.compute_batch(range(3, 8))
    null_data = list(NullDataGenerator(data, resampling_scheme).iterate_null_data(range(3, 8)))
    if scheme == "permute":  # flipped rows are rescaled by a rule that depends on their basis
        assert_allclose(
            np.delete(actual, 1, 1),
            [compute_expected_statistics(sample, z) for sample in null_data],
            rtol=2e-4,
        )
    assert_allclose(
        np.delete(actual, 1, 1),
        [compute_expected_statistics(sample, z) for sample in null_data],
        rtol=0.05,
    )
    assert_allclose(
        [statistic.observed[0], *statistic.get_observed_statistics()[len(statistic.observed) :]],
        compute_expected_statistics(data, z),
        rtol=1e-4,
    )
    loadings = model.fit(data).loadings_
    projections = {
        v: np.linalg.svd(table[[1]])[0][:, 1:]
        / compute_residuals(data.arrays[v], z.get(v)).std(0)[:, None]
        for v, table in loadings.items()
    }
    assert_allclose(
        statistic.observed[1], compute_expected_statistics(data, z, projections)[0], rtol=1e-4
    )
    assert_allclose(
        actual[:, 1],
        [compute_expected_statistics(sample, z, projections)[0] for sample in null_data],
        rtol=0.05,
    )


@pytest.mark.parametrize("model", [MultisetCCA(2), covary.SparseCCA(starts=1)], ids=repr)
def test_an_unrelated_view_is_reported(model, rng):
    result = covary.analyze(
        model, simulate_study(rng, associated_views="ab"), n_permutations=99, n_splits=10,
        n_bootstraps=0, n_split_halves=0, n_feature_splits=0, random_state=0,
    )  # fmt: skip
    assert (result.permutation.pairs["p"] < 0.05).tolist() == [True, False, False]
    assert result.unlinked_views == ["c"]
    assert_allclose(
        result.pairs.groupby("mode")[["r", "r_holdout"]].mean(), result.modes[["r", "r_holdout"]]
    )


def test_error_rates_of_pairs_and_of_a_second_mode(rng):
    tests = [
        permutation_test(
            MultisetCCA(2, criterion="maxvar"),
            simulate_study(rng, 60, "ab"),
            n_resamples=39,
            random_state=rng,
        )
        for _ in range(150)
    ]
    assert np.mean([test.pairs["p"][1:].min() <= 0.05 for test in tests]) < 0.1
    assert np.mean([test.p_values[1] <= 0.05 for test in tests]) < 0.1
    assert np.mean([test.pairs["p"][0] <= 0.05 for test in tests]) > 0.9


def test_pairs_ignore_units_and_minvar_has_one_test(rng):
    data = simulate_study(rng, associated_views="ab")
    rescaled = data.with_values({view: 1e-13 * data.arrays[view] for view in "ab"})
    model = MultisetCCA(shrinkage=0.5, prepare=Prepare(scale=False))
    assert permutation_test(model, rescaled, n_resamples=99, random_state=0).pairs["p"][0] == 0.01
    test = permutation_test(MultisetCCA(2, criterion="minvar"), data, n_resamples=9)
    assert np.isnan(test.observed).tolist() == [False, True]
    assert test.p_uncorrected[1] == test.split_rank.p_values[1]


def test_unconnected_views_are_permuted_together(rng):
    a, hub = rng.standard_normal((2, 100, 3))
    data = Views({"a": a, "b": a + 1e-6 * rng.standard_normal((100, 3)), "hub": hub})
    three_views, two_views = (
        permutation_test(MultisetCCA(connections="hub"), sample, n_resamples=2000, random_state=0)
        for sample in (data, data.without(["b"]))
    )
    assert_allclose(three_views.null.mean(), np.sqrt(2) * two_views.null.mean(), rtol=0.02)
    assert three_views.p_values == pytest.approx(two_views.p_values, abs=0.05)


def test_chain_connections_require_a_significant_pair(rng):
    data = Views({view: rng.standard_normal((80, 2)) for view in "abcd"})
    model = MultisetCCA(2, connections=[("a", "b"), ("b", "c"), ("c", "d")])
    test = permutation_test(model, data, n_resamples=99, random_state=0)
    assert test.p_values[0] >= test.pairs["p"].min()
    assert np.isnan(test.observed[1])
    assert test.p_values[1] > 0.05
    assert np.isnan(covary.split_half(model, data, n_resamples=2, n_permutations=3).p_values).all()
    source = rng.standard_normal((80, 1))
    associated = data.with_values({view: table + 2 * source for view, table in data.arrays.items()})
    replication = covary.replicate(model.fit(associated[:40]), associated[40:], n_resamples=99)
    assert replication.p_uncorrected[0] == pytest.approx(0.03)


def test_the_result_does_not_depend_on_n_jobs(rng):
    data = simulate_study(rng, 700, strength=0.1)
    serial, parallel = (
        permutation_test(MultisetCCA(2), data, n_resamples=600, random_state=1, n_jobs=j)
        for j in (1, 2)
    )
    assert_array_equal(serial.null, parallel.null)
    assert serial.pairs.equals(parallel.pairs)


def test_a_noise_reference_is_overfitted_but_not_significant(rng):
    views = {view: rng.standard_normal((80, 25)) for view in "abc"}
    data = Views(views, reference=(score := rng.standard_normal(80)))
    model = ReferenceCCA(guidance=10, starts=2)
    assert (
        np.abs(
            correlate_paired_columns(model.fit(data).transform(data), score[:, None].repeat(3, 1))
        ).min()
        > 0.4
    )
    test = permutation_test(model, data, n_resamples=19, random_state=0)
    assert min(test.p_values[0], test.p_guide) > 0.05
    assert (
        abs(covary.holdout(model, data, n_resamples=20, random_state=0).guide["r_holdout"].mean())
        < 0.2
    )


def test_held_out_reference_correlations_against_a_direct_computation(rng):
    data, model = simulate_study(rng, confounds=None), ReferenceCCA()
    result = covary.holdout(model, data, n_resamples=1, random_state=0)
    (test,) = SplitSampler(data, 0.2, 0).draw_batch(range(1))
    score = data.reference.to_numpy().repeat(3, 1)
    scores = model.fit(data[~test]).transform(Views(data.arrays))
    signs = np.sign(correlate_paired_columns(scores[~test], score[~test]))
    assert_allclose(
        result.guide["r_holdout"],
        signs * correlate_paired_columns(scores[test], score[test]),
        atol=1e-5,
    )
    assert_allclose(
        result.pairs["r_holdout"], np.corrcoef(scores[test].T)[np.triu_indices(3, 1)], atol=1e-5
    )


def test_tuned_models_and_pipelines(rng):
    data = simulate_study(rng)
    tuned = covary.Tuned(ReferenceCCA(connections="a", starts=1), {"guidance": [0.1, 5]}, n_folds=2)
    for model in (tuned, make_pipeline(Prepare(pca=3), MultisetCCA(connections="a"))):
        test = permutation_test(model, data, n_resamples=4, random_state=0)
        assert test.pairs["second"].tolist() == ["b", "c"]
        assert (test.p_values[0], test.p_guide) == (0.2, 0.2 if model is tuned else None)
