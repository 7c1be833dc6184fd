import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import (
    compute_canonical_correlations,
    compute_residuals,
    compute_ridge_weights,
    correlate_paired_columns,
)
from sklearn.pipeline import make_pipeline

from covary import (
    CCA,
    PLS,
    CovaryWarning,
    InputError,
    Prepare,
    RidgeCCA,
    Views,
    parametric_test,
    permutation_test,
    simulate,
)
from covary.nulls.permutation_setup import build_permutation_setups, sample_noise_correlations
from covary.resampling.permutations import PermutationScheme, SignFlipScheme, apply_transforms


def simulate_study(rng, n=50, p=6, q=4):
    z, factor = rng.normal(size=(n, 3)), rng.normal(size=(n, 1))
    x, y = (factor + z[:, :1] + rng.normal(size=(n, k)) for k in (p, q))
    return x, y, z


def adjust_residuals(values, z):
    """Correct residuals for leverage and unequal variance, through the n x n hat matrix."""
    hat = np.eye(len(z)) - compute_residuals(np.eye(len(z)), z)
    retained_fractions = 1 - np.diag(hat)
    variances = np.sum(values**2, axis=1) / retained_fractions
    expected = (np.eye(len(z)) - hat) ** 2 @ variances
    variance_ratios = 1 + (retained_fractions * variances - expected) / (
        retained_fractions**2 * variances
    )
    return values * np.sqrt(np.clip(variance_ratios, 0.5, 2) / retained_fractions)[:, None]


def compute_floor(u, v):
    """Return the variance of the cross-product under permutations over that under sign flips."""
    by_pair = np.outer(np.sum(u**2, axis=1), np.sum(v**2, axis=1))
    ratio = by_pair.mean() / np.diag(by_pair).mean()
    return ratio if ratio > 1 + min(0.1 * u.shape[1] * v.shape[1], 1.5) else 1


def compute_scores(x, y, z, shrinkage):
    x, y = (r / r.std(0, ddof=1) for r in (compute_residuals(x, z), compute_residuals(y, z)))
    a, b = compute_ridge_weights(x, y, [shrinkage] * 2)
    return x @ a, y @ b


@pytest.mark.parametrize(
    ("scheme", "scheme_class"), [("flip", SignFlipScheme), ("permute", PermutationScheme)]
)
def test_wilks_null_equals_a_new_cca_for_every_step(rng, scheme, scheme_class):
    x, y, z = simulate_study(rng)
    data = Views({"x": x, "y": y}, confounds=z)
    result = permutation_test(
        CCA(), data, n_resamples=20, statistic="wilks", scheme=scheme, random_state=1
    )
    u, v = compute_scores(x, y, z, 0)
    roots = compute_canonical_correlations(u, v) ** 2
    assert_allclose(result.observed, [-np.log1p(-roots[k:]).sum() for k in range(4)], rtol=1e-6)
    for transform, null in zip(
        scheme_class(data, 1).draw_batch(range(20)), result.null, strict=True
    ):
        permuted = compute_residuals(
            apply_transforms(adjust_residuals(v, z) if scheme == "flip" else v, transform), z
        )
        for k in range(4):
            multiplier = 50 - 4 - (6 + 4 + 1) / 2 + k
            lawley = multiplier / (multiplier - np.maximum(0, 2 - 1 / roots[:k]).sum())
            statistic = -np.log1p(
                -(compute_canonical_correlations(u[:, k:], permuted[:, k:]) ** 2)
            ).sum()
            floor = compute_floor(u[:, k:], v[:, k:]) if scheme == "flip" else 1
            assert_allclose(null[k], floor * lawley * statistic, rtol=1e-5)


@pytest.mark.parametrize("shrinkage", [0.3, 1])
@pytest.mark.parametrize(("n", "tolerance"), [(50, 1e-5), (600, 0.03)])
def test_sum_of_squares_null_equals_an_explicit_loop(rng, shrinkage, n, tolerance):
    x, y, z = simulate_study(rng, n)
    data = Views({"x": x, "y": y}, confounds=z)
    model = RidgeCCA(shrinkage=shrinkage)
    result = permutation_test(model, data, n_resamples=20, statistic="wilks", random_state=1)
    squares = model.fit(data).singular_values_ ** 2
    assert_allclose(result.observed, [squares[k:].sum() for k in range(4)])
    u, v = compute_scores(x, y, z, shrinkage)
    for signs, null in zip(SignFlipScheme(data, 1).draw_batch(range(20)), result.null, strict=True):
        for k in range(4):
            permuted = compute_residuals(
                signs[:, None] * adjust_residuals(v, z)[:, k:], np.c_[z, v[:, :k]]
            )
            permuted *= np.linalg.norm(v[:, k:], axis=0) / np.linalg.norm(permuted, axis=0)
            statistic = np.sum((u[:, k:].T @ permuted / (n - 1)) ** 2)
            assert_allclose(null[k], compute_floor(u[:, k:], v[:, k:]) * statistic, rtol=tolerance)


def test_the_wider_view_is_permuted_if_only_it_has_confounds(rng):
    x, y, z = simulate_study(rng)
    orders = np.array([rng.permutation(50) for _ in range(10)])
    result = permutation_test(
        CCA(), Views({"x": x, "y": y}, confounds={"x": z}), statistic="wilks", permutations=orders
    )
    for order, null in zip(orders, result.null[:, 0], strict=True):
        r = compute_canonical_correlations(
            compute_residuals(compute_residuals(x, z)[order], z), compute_residuals(y)
        )
        assert_allclose(null, -np.log1p(-(r**2)).sum(), rtol=1e-5)


@pytest.mark.parametrize("model_class", [CCA, PLS])
def test_noise_level_equals_refitting_to_permuted_rows(model_class, rng):
    x, y, _ = simulate_study(rng)
    orders = np.array([rng.permutation(50) for _ in range(10)])
    (setup,) = build_permutation_setups(
        model_class(), Views({"x": x, "y": y}), None, "auto", orders, 0
    )
    expected = [model_class().fit(x[order], y).correlations_[0] for order in orders]
    assert_allclose(sample_noise_correlations(setup, 2, 1)[:10, 0], expected, rtol=1e-6)


@pytest.mark.parametrize("scheme", ["flip", "permute"])
def test_refitting_agrees_with_the_fast_path_on_the_same_resamples(rng, scheme):
    x, y, z = simulate_study(rng, p=1)  # with one mode, both statistics grow with r
    data = Views({"x": x, "y": y}, confounds=z)
    options = {"n_resamples": 30, "scheme": scheme, "random_state": 0}
    batched, refitted = (
        permutation_test(m, data, **options) for m in (CCA(), make_pipeline(CCA()))
    )
    assert_allclose(batched.null, -np.log1p(-(refitted.null**2)), rtol=1e-5)


def test_other_estimators_get_no_stepwise_null(xy):
    data = Views({"x": xy[0], "y": xy[1]})
    result = permutation_test(make_pipeline(CCA()), data, n_resamples=39)
    assert result.p_values[0] == 1 / 40
    assert np.isnan(result.observed[1:]).all()
    with pytest.raises(InputError, match="statistic='wilks' requires the stepwise test"):
        permutation_test(make_pipeline(CCA()), data, statistic="wilks")


def test_gaussian_p_values_are_near_the_parametric_ones():
    data = simulate(400, (5, 4), [0.25, 0.1], n_confounds=3, random_state=1).data
    expected = np.maximum.accumulate(parametric_test(CCA().fit(data)).p_values)
    actual = permutation_test(CCA(), data, statistic="wilks", random_state=0).p_values
    assert_allclose(actual, expected, atol=0.03)


def test_mixing_columns_or_adding_confounds_changes_nothing(rng):
    x, y, z = simulate_study(rng)
    mixed = x @ rng.normal(size=(6, 6)) + z @ rng.normal(size=(3, 6))
    first, second = (
        permutation_test(CCA(), Views({"x": v, "y": y}, confounds=z), random_state=0)
        for v in (x, mixed)
    )
    assert_array_equal(first.p_values, second.p_values)


@pytest.mark.parametrize("model_class", [CCA, PLS, RidgeCCA])
@pytest.mark.parametrize("scheme", ["flip", "permute"])
def test_the_null_depends_only_on_the_seed(model_class, scheme, xy):
    data = Views({"x": xy[0], "y": xy[1]})
    serial, parallel, short_run = (
        permutation_test(
            model_class(), data, n_resamples=count, scheme=scheme, random_state=3, n_jobs=jobs
        )
        for count, jobs in ((999, 1), (999, 2), (99, 2))
    )
    assert_array_equal(serial.null, parallel.null)
    assert_allclose(short_run.null, serial.null[:99], rtol=1e-5)
    assert len(set(short_run.null[:, 0])) == 99
    unseeded = permutation_test(model_class(), data, n_resamples=50)
    repeated = permutation_test(model_class(), data, n_resamples=50, random_state=unseeded.seed)
    assert_array_equal(unseeded.null, repeated.null)


def test_ties_count_as_exceedances():
    """Fisher's exact test, for which a third of the null values equal the observed one."""
    x, y = np.repeat([0, 1], 20), np.repeat([0, 1, 0, 1], [11, 9, 9, 11])
    p = permutation_test(
        CCA(), Views({"x": x, "y": y}), n_resamples=20_000, scheme="permute", random_state=0
    ).p_values
    assert_allclose(p, [0.7524], atol=0.01)


def test_a_perfect_correlation(xy):
    data = Views({"x": xy[0], "y": np.c_[xy[0][:, 0], xy[1]]})
    result = permutation_test(CCA(), data, permutations=[np.roll(range(100), 1), range(100)])
    assert result.p_values[0] == 2 / 3
    assert np.isfinite(result.null).all()


@pytest.mark.parametrize(
    "names", [[], ["confounds"], ["groups"], ["strata"], ["confounds", "groups", "strata"]]
)
@pytest.mark.parametrize("model_class", [CCA, PLS, RidgeCCA])
def test_every_structure_with_every_scheme(model_class, names, xy, rng):
    structure = {"confounds": rng.normal(size=100), "groups": np.arange(100) // 2}
    structure["strata"] = np.arange(100) // 20
    data = Views({"x": xy[0], "y": xy[1]}, **{name: structure[name] for name in names})
    supplied = {"permutations": [rng.permutation(100) for _ in range(99)]}
    for options in ({"scheme": "flip"}, {"scheme": "permute"}, supplied, {}):
        result = permutation_test(model_class(), data, n_resamples=99, random_state=0, **options)
        assert result.p_values[0] == 0.01
        assert all(0 < a <= b <= 1 for a, b in pairwise(result.p_values))
    assert result.scheme == "flip"
    assert "flip" in repr(result)


@pytest.mark.parametrize("scheme", ["auto", "flip"])
def test_differences_between_strata_are_not_evidence(scheme, rng):
    site = np.arange(200) % 10
    shift = 2 * rng.normal(size=(10, 1))[site]
    views = {"x": shift + rng.normal(size=(200, 3)), "y": shift + rng.normal(size=(200, 3))}
    assert correlate_paired_columns(views["x"], views["y"]).min() > 0.5
    result = permutation_test(CCA(), Views(views, strata=site), scheme=scheme, random_state=0)
    assert result.p_values[0] > 0.05


def test_ranks_with_very_strong_confounds_give_no_mode(rng):
    z = rng.normal(size=(1000, 1))
    data = Views({view: 1.5 * z + rng.normal(size=(1000, 4)) for view in "xy"}, confounds=z)
    for expands in (True, False):
        model = CCA(prepare=Prepare(distribution="rank", expand_confounds=expands))
        p = permutation_test(model, data, n_resamples=199, random_state=0).p_values[0]
        assert (p > 0.05) == expands
    one = CCA(prepare=Prepare(distribution={"x": "rank"}))
    assert permutation_test(one, data, random_state=0).p_values[0] > 0.05


def test_ridge_finds_a_strong_mode_in_wide_views(rng):
    factor = 0.5 * rng.normal(size=(80, 1))
    views = {"x": factor + rng.normal(size=(80, 200)), "y": factor + rng.normal(size=(80, 100))}
    data = Views(views, confounds=rng.normal(size=(80, 3)))
    result = permutation_test(RidgeCCA(2), data, n_resamples=199, random_state=0)
    assert result.is_ridge_grid
    assert result.p_values[0] == 0.005


def test_few_groups_warn_and_bound_p(xy):
    data = Views({"x": xy[0], "y": xy[1]}, groups=np.arange(100) % 4)
    with pytest.warns(CovaryWarning, match="only 8 different ways"):
        for model_class in (CCA, PLS):
            assert permutation_test(model_class(), data, random_state=0).p_values[0] > 0.1249


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_resamples": 0}, "at least 1"),
        ({"n_resamples": 10**9}, "the limit is"),
        ({"scheme": "shuffle"}, "scheme must be"),
        ({"statistic": "roy"}, "statistic must be"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"random_state": -1}, "random_state must be"),
        ({"permutations": np.zeros((100, 3))}, "transposed"),
        ({"permutations": [np.arange(1, 101)]}, "subtract 1"),
        ({"permutations": [np.arange(100)], "scheme": "flip"}, "cannot be used"),
    ],
)
def test_invalid_arguments_raise(options, message, xy):
    with pytest.raises(InputError, match=message):
        permutation_test(CCA(), Views({"x": xy[0], "y": xy[1]}), **options)


def test_memory_does_not_grow_with_the_resamples():
    data, peaks = simulate(2000, random_state=0).data, []
    for count in (1000, 10_000):
        tracemalloc.start()
        null_bytes = permutation_test(CCA(), data, n_resamples=count, n_jobs=1).null.nbytes
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2 * null_bytes


@pytest.mark.parametrize(("statistic", "min_power"), [("wilks", 0.8), ("auto", 0.7)])
def test_a_noise_mode_before_a_real_mode_is_not_significant(rng, statistic, min_power):
    """Nine scores share a strong factor. Only the tenth is associated with the other view."""
    rejections = []
    for _ in range(60):
        x, y = rng.standard_normal((80, 300)), rng.standard_normal((80, 10))
        y[:, :9] += 3 * rng.standard_normal((80, 1))
        data = Views({"x": x + 0.2 * np.outer(y[:, 9], rng.standard_normal(300)), "y": y})
        result = permutation_test(
            PLS(), data, n_resamples=99, statistic=statistic, random_state=rng
        )
        rejections.append(result.p_values < 0.05)
    first, second, third = np.mean(rejections, axis=0)[:3]
    assert max(first, third) < 0.3 < min_power < second
