"""Sparse dimensionality reductions: LASSO selection and sparse principal components."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.columns.labels import encode_labels
from covary.preprocessing.view_parameters import ViewParameters
from covary.samples.rows import compute_principal_components
from covary.solvers.ascent.initialization import solve_penalized_modes
from covary.solvers.ascent.penalties import LassoBound
from covary.solvers.ascent.problem import AscentProblem, PenalizedView

_TOLERANCE, _MAX_CODE_COUNT = 1e-6, 6


def compute_sparse_axes(
    table: Floats, parameters: ViewParameters, labels: pd.DataFrame | None
) -> Floats:
    """Return the (features, axes) matrix that reduces a view's preprocessed rows."""
    retained_columns = np.arange(feature_count := table.shape[1])
    if parameters.lasso is not None:
        retained_columns = select_lasso_features(table, _encode_targets(labels), parameters.lasso)
        table = table[:, retained_columns]
    if parameters.pca is None:
        vectors = np.eye(len(retained_columns))
    else:
        axes = compute_principal_components(table, parameters.pca)[1]
        count, l1_bound = max(1, int(axes.rank)), parameters.pca_l1_bound
        vectors = (
            axes.compute_vectors()
            if l1_bound is None
            else compute_sparse_components(table, count, l1_bound)
        )
    padded_vectors = np.zeros((feature_count, vectors.shape[1]))
    padded_vectors[retained_columns] = vectors
    return padded_vectors


def compute_sparse_components(
    table: Floats, count: int, l1_bound: float, orthogonal: bool = True
) -> Floats:
    """Return the penalised matrix decomposition's axes, with uncorrelated scores if
    `orthogonal`.
    """
    n, p = table.shape
    sides = [PenalizedView(None, n), PenalizedView(None, p, (LassoBound(np.array([l1_bound])),))]
    problem = AscentProblem(sides, {(0, 1): (table[None, None],)})
    leading_axes = (
        compute_principal_components(table, count, is_regularized=True)[1].compute_vectors(count).T
    )
    initial_weights = [np.zeros((count, n)), leading_axes]
    solution = solve_penalized_modes(problem, count, initial_weights, [0] * orthogonal, _TOLERANCE)
    return np.asarray(solution.weights[1][0, 0].T)


def _encode_targets(labels: pd.DataFrame | None) -> Floats:
    """Return the LASSO targets: numeric `labels`, or one indicator per class (one for two classes).

    Numeric labels with few distinct values are treated as class codes.
    """
    codes = encode_labels(labels, "lasso")
    if (
        labels is not None
        and labels.dtypes.iloc[0].kind in "fiu"
        and codes.max() >= _MAX_CODE_COUNT
    ):
        return labels.to_numpy(float)
    return 1.0 * (codes[:, None] == np.arange(codes.max() + 1 if codes.max() > 1 else 1))


def select_lasso_features(table: Floats, targets: Floats, count: int) -> NDArray[np.intp]:
    """Return the active features at the first step of the LASSO path that has `count` of them.

    With several `targets`, `count` is divided equally among them.
    """
    from sklearn.linear_model import lars_path  # it is slow to import

    active_features = set[int]()
    target_counts = map(len, np.array_split(range(count), targets.shape[1]))
    for target, target_count in zip((targets - targets.mean(axis=0)).T, target_counts, strict=True):
        with warnings.catch_warnings(action="ignore"):  # of collinear features, which it skips
            max_iterations = 2 * target_count + 10
            path = (
                lars_path(
                    table, target / (target.std() or 1), max_iter=max_iterations, method="lasso"
                )[2]
                != 0
            )
        active_features |= set(
            np.flatnonzero(path[:, np.minimum(path.sum(axis=0), target_count).argmax()]).tolist()
        )
    return np.array(sorted(active_features) or [0])
