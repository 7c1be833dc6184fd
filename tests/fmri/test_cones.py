"""The solver of local CCA, against enumeration and general optimisers."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import eigh
from scipy.optimize import minimize, nnls

from covary.solvers.local.cones import NONNEGATIVE_ORTHANT
from covary.solvers.local.voxels import WeightCone, fit_observed, fit_surrogates


def simulate_problem(seed, m, n=1, batch_size=1):
    """Return the correlations of `m` series, and their effects in float32."""
    rng = np.random.default_rng(seed)
    series = rng.standard_normal((60, m)) + rng.random() * rng.standard_normal((60, 1))
    series /= np.linalg.norm(series, axis=0)
    effects = series.T @ np.linalg.qr(rng.standard_normal((batch_size, 60, n)))[0]
    return series.T @ series, effects.swapaxes(0, 1).astype("f4")


def build_cone(p, psi, exclusion_threshold=np.inf):
    if psi == 0:
        return WeightCone(NONNEGATIVE_ORTHANT, 1.0, exclusion_threshold, 1e-10)
    return WeightCone(
        float(p), 1 / psi if p == np.inf else psi ** (-1 / p), exclusion_threshold, 1e-10
    )


def solve_voxel(gram, effects, p, psi):
    """Return the ratio of explained to residual variance, and the weights."""
    rows = np.arange(len(gram), dtype=np.int32)[None]
    (weights,) = fit_observed(gram[None], effects, rows, build_cone(p, psi), 100)[1]
    return np.sum((weights @ effects[:, 0]) ** 2) / (weights @ gram @ weights), weights


def solve_by_enumeration(gram, effects, psi):
    """Try all subsets of rays: on its active rays, the optimum is the leading eigenvector."""
    rays, best_value = np.eye(len(gram)), 0
    rays[0, 1:] = psi
    z = rays.T @ effects[:, 0].astype(float)
    a, b = z @ z.T, rays.T @ gram @ rays
    for ray_count in range(1, len(gram) + 1):
        for subset in (np.ix_(c, c) for c in combinations(range(len(gram)), ray_count)):
            values, vectors = eigh(a[subset], b[subset])
            best_value = max(
                best_value, values[-1] * (abs(np.sign(vectors[:, -1]).sum()) == ray_count)
            )
    return best_value


@pytest.mark.parametrize("psi", [0, 0.3, 1, 5])
@pytest.mark.parametrize("regressors", [1, 4])
def test_against_enumeration(psi, regressors):
    for seed in range(8):
        gram, effects = simulate_problem(seed, 9, regressors)
        assert solve_voxel(gram, effects, 1, psi)[0] == pytest.approx(
            solve_by_enumeration(gram, effects, psi), 1e-6
        )


@given(st.integers(0, 10**6), st.integers(1, 27), st.floats(0.05, 20))
def test_against_nnls(seed, m, psi):
    gram, effects = simulate_problem(seed, m)
    rays, root = np.eye(m), np.linalg.cholesky(gram)
    rays[0, 1:] = psi
    target = np.linalg.solve(root, effects[:, 0, 0])
    expected = max(target @ target - nnls(root.T @ rays, sign * target)[1] ** 2 for sign in (1, -1))
    assert solve_voxel(gram, effects, 1, psi)[0] == pytest.approx(expected, 1e-7, 1e-12)


@pytest.mark.parametrize(("p", "psi"), [(0.5, 1), (1.5, 2), (2, 1), (8, 0.5), (np.inf, 1.5)])
def test_against_general_optimizer(p, psi, rng):
    for seed in range(4):
        gram, effects = simulate_problem(seed, 9)
        z, power = effects[:, 0, 0].astype(float), 1 / min(p, 1)  # below 1, it searches α^p

        def compute_loss(x, sign, gram=gram, z=z, power=power):
            weights = np.r_[1, np.abs(x) ** power]
            return -100 * sign * (z @ weights) * abs(z @ weights) / (weights @ gram @ weights)

        def compute_slack(x):
            return 1 - psi * (x if p == np.inf else np.sum(np.abs(x) ** max(p, 1)))

        options = {
            "bounds": [(0, 3)] * 8,
            "constraints": {"type": "ineq", "fun": compute_slack},
            "tol": 1e-11,
        }
        results = (
            minimize(compute_loss, rng.dirichlet([0.3] * 8) / psi, (s,), **options)
            for s in (1, -1) * 4
        )
        expected = max(
            -result.fun / 100 for result in results if np.min(compute_slack(result.x)) > -1e-8
        )
        actual, weights = solve_voxel(gram, effects, p, psi)
        assert weights.min() >= 0
        assert np.min(compute_slack((weights[1:] / weights[0]) ** min(p, 1))) > -1e-9
        assert actual == pytest.approx(expected, 1e-5) if p >= 1 else actual > expected * (1 - 1e-4)


@given(st.integers(0, 10**6), st.sampled_from([1, 2, np.inf]))
def test_fit_decreases_with_psi_from_unconstrained_to_center_only(seed, p):
    gram, effects = simulate_problem(seed, 9)
    z = effects[:, 0, 0].astype(float)
    ratios = [solve_voxel(gram, effects, p, psi)[0] for psi in (0, 0.2, 1, 5, 1e16)]
    assert np.all(np.diff([z @ np.linalg.solve(gram, z), *ratios]) < 1e-8)
    assert ratios[-1] == pytest.approx(z[0] ** 2, abs=1e-8)


@pytest.mark.parametrize(
    ("p", "psi", "n"), [(1, 1, 1), (2, 2, 1), (1, 0, 1), (0.5, 1, 1), (1, 1, 3)]
)
def test_early_stopping_preserves_maxima(p, psi, n):
    grams, tables = zip(*(simulate_problem(seed, 9, n, 20) for seed in range(60)), strict=True)
    arguments = (np.array(grams), np.vstack(tables), np.arange(540, dtype=np.int32).reshape(60, 9))
    all_statistics = fit_surrogates(*arguments, build_cone(p, psi, 2.0), 59, (0, 1), np.zeros(20))
    sampled_statistics = fit_surrogates(
        *arguments, build_cone(p, psi, 2.0), 59, (0, 20), maxima := np.zeros(20)
    )
    np.testing.assert_allclose(maxima, np.abs(all_statistics).max(axis=0), 1e-6)
    np.testing.assert_allclose(
        sampled_statistics[:, 0], all_statistics[range(60), -np.arange(60) % 20]
    )
