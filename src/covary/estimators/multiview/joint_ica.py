"""Remix a fit's modes so that their maps, joined over the views, are independent."""

import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.linalg.signs import compute_mode_signs
from covary.solvers.mode_matching import normalize_columns

_MAX_ITERATION_COUNT = 1_000


def fit_joint_ica(
    loadings: Mapping[str, pd.DataFrame],
    sds: Mapping[str, Floats],
    variates: Mapping[str, pd.DataFrame],
    guide: Mapping[str, Floats] | None,
    seed: int,
) -> tuple[dict[str, pd.DataFrame], pd.DataFrame, pd.DataFrame | None]:
    """Return the maps by view, the mixing matrix, and each component's correlation with `guide`.

    A view's variates are uncorrelated with variance 1, so the features' regression coefficients are
    their loadings times their standard deviations `sds`. Components are sorted by their correlation
    with `guide`, or without one by explained variance.
    """
    maps = {view: table.to_numpy() * sds[view][:, None] for view, table in loadings.items()}
    nonzero_sds = {view: x[x > 0] for view, x in sds.items()}
    joined = np.vstack(
        [x[sds[v] > 0] / np.sqrt(np.mean(nonzero_sds[v] ** 2)) for v, x in maps.items()]
    )
    unmixing = _compute_unmixing(joined, seed)
    mixing = normalize_columns(np.linalg.inv(unmixing).astype(float))
    sort_scores, guide_r = np.linalg.norm(joined @ np.linalg.inv(mixing).T, axis=0), None
    if guide is not None:
        scores = {view: normalize_columns(x.to_numpy() @ mixing) for view, x in variates.items()}
        guide_r = np.array([np.linalg.norm(guide[v].T @ x, axis=0) for v, x in scores.items()])
        sort_scores = guide_r.mean(axis=0)
    order = np.argsort(-sort_scores)
    names = pd.RangeIndex(1, len(sort_scores) + 1, name="component")
    mixing = mixing[:, order] * compute_mode_signs([joined @ np.linalg.inv(mixing[:, order]).T])
    rotation = np.linalg.inv(mixing).T
    return (
        {
            view: pd.DataFrame(maps[view] @ rotation, table.index, names)
            for view, table in loadings.items()
        },
        pd.DataFrame(mixing, next(iter(loadings.values())).columns, names),
        None if guide_r is None else pd.DataFrame(guide_r[:, order], pd.Index(list(maps)), names),
    )


def _compute_unmixing(maps: Floats, seed: int) -> Floats:
    """Return the (components, modes) unmixing matrix. The features are ICA's samples."""
    from sklearn.decomposition import FastICA  # it is slow to import
    from sklearn.exceptions import ConvergenceWarning

    if (mode_count := maps.shape[1]) == 1:
        return np.ones((1, 1))
    if np.linalg.matrix_rank(maps - maps.mean(axis=0)) < mode_count:
        emit_warning("The modes' maps are linearly dependent, so joint ICA leaves them unchanged.")
        return np.eye(mode_count)
    ica = FastICA(mode_count, max_iter=_MAX_ITERATION_COUNT, tol=1e-7, random_state=seed % 2**32)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        ica.fit(maps)
    if ica.n_iter_ >= _MAX_ITERATION_COUNT:
        emit_warning("Joint ICA did not converge. It requires many features and non-Gaussian maps.")
    return np.asarray(ica.components_)
