"""Supervised local CCA against its dense definition, CCA and Fisher's discriminant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import compute_canonical_correlations, compute_residuals, correlate_paired_columns
from scipy.linalg import block_diag, eigh
from scipy.spatial.distance import cdist
from scipy.stats import zscore
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from covary import InputError, Prepare, SupervisedLocalCCA, Views
from covary.solvers.multiview.neighbors import find_nearest_neighbors


@pytest.fixture
def data(xy):
    labels = np.r_[np.arange(97) % 3, 3, 3, 3]  # the last group has too few for all neighbours
    x, y = xy[0] + np.eye(4)[labels], xy[1] + 2 * np.eye(4, 3)[labels]
    return Views({"x": x, "y": y}, labels=labels)


def solve_dense(x, y, labels, d, separation, discrimination, shrinkage, count):
    n, points = len(x), np.hstack([table / np.linalg.norm(table) for table in (x, y)])
    distances, graph, same = cdist(points, points), np.zeros((n, n)), labels[:, None] == labels
    for i in range(n):
        for pool, weight in ((np.flatnonzero(same[i]), 1), (np.flatnonzero(~same[i]), -separation)):
            nearest = pool[np.argsort(distances[i, pool])[:d]]
            graph[i, nearest] = weight / len(nearest)
    cross, means = x.T @ (graph + graph.T) @ y / 4, discrimination * same / same.sum(axis=0)
    gain = np.block([[x.T @ means @ x, cross], [cross.T, y.T @ means @ y]]) / (n - 1)
    metrics = [(1 - shrinkage) * np.cov(t.T) + shrinkage * np.eye(t.shape[1]) for t in (x, y)]
    values, vectors = eigh(gain, block_diag(*metrics))
    parts = np.vsplit(vectors[:, ::-1][:, :count], [x.shape[1]])
    units = [w / np.sqrt(np.diag(w.T @ m @ w)) for w, m in zip(parts, metrics, strict=True)]
    return x @ units[0], y @ units[1], values[::-1][:count]


@pytest.mark.parametrize("levels", [[6], [12, 4]], ids=str)
def test_against_the_dense_definition(levels, data):
    terms = {"separation": 0.3, "discrimination": 0.7, "shrinkage": 0.2}
    model = SupervisedLocalCCA(2, n_neighbors=levels, level_size=3, **terms).fit(data)
    x, y = (zscore(table, ddof=1) for table in data.arrays.values())
    for d in levels:
        count = 2 if d == levels[-1] else 3
        x, y, values = solve_dense(x, y, data.labels[0].to_numpy(), d, *terms.values(), count)
    assert_allclose(model.objective_, values)
    actual = model.transform(Views(data.arrays))  # which has no labels
    assert_allclose(np.abs(actual), np.abs(np.hstack([x, y])), atol=1e-8)


@pytest.mark.parametrize(
    ("neighbor_count", "offset", "scale"),
    [(1, 0, 1), (6, 0, 1), (700, 0, 1), (6, 1e5, 1), (6, 0, 1e-40), (6, 0, 1e40)],
)
def test_neighbors_equal_those_of_a_full_sort(neighbor_count, offset, scale, rng):
    """The subjects span two tiles, and one group has fewer subjects than `neighbor_count`.

    With the `offset`, float32 distances are only rounding error. The scales exceed its range.
    """
    points = offset + scale * rng.standard_normal((603, 4))
    codes = rng.permutation([0] * 400 + [1] * 200 + [2] * 3)
    indices = find_nearest_neighbors(points, codes, neighbor_count)
    for subject, order in enumerate(cdist(points, points).argsort(axis=1)):
        is_same_group = codes[order] == codes[subject]
        for actual, mask in zip(indices[subject], (is_same_group, ~is_same_group), strict=True):
            assert sorted(actual[actual >= 0]) == sorted(order[mask][:neighbor_count])


def test_one_neighbor_gives_cca(data):
    model = SupervisedLocalCCA(3, n_neighbors=1, separation=0, discrimination=0, shrinkage=0)
    expected = compute_canonical_correlations(*map(compute_residuals, data.arrays.values()))
    assert_allclose([model.fit(data).correlations_, 2 * model.objective_], [expected] * 2)


def test_the_group_term_alone_gives_fishers_discriminant(data):
    scores = SupervisedLocalCCA(discrimination=1e7, shrinkage=0).fit(data).variates(data)["y"]
    fisher = LinearDiscriminantAnalysis().fit_transform(data["y"], data.labels[0])
    assert abs(correlate_paired_columns(scores.to_numpy(), fisher)[0]) == pytest.approx(1)


def test_invalid_input_raises(data):
    for model, input_data, message in (
        (SupervisedLocalCCA(), Views(data.arrays), "one column of labels"),
        (SupervisedLocalCCA(), Views(data.arrays, labels=np.arange(100)), "100 different"),
        (SupervisedLocalCCA(n_neighbors=[]), data, "number of levels"),
        (SupervisedLocalCCA(n_neighbors=[5, 0]), data, "at least 1"),
        (SupervisedLocalCCA(2, n_neighbors=[5, 2], level_size=1), data, "level_size only 1"),
        (SupervisedLocalCCA(separation=-1, prepare=Prepare()), data, "separation must"),
    ):
        with pytest.raises(InputError, match=message):
            model.fit(input_data)
