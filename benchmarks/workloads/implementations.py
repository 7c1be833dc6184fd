"""Each tool's implementation of the timed tasks. Every tool fits the same modes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

SHAPES = {
    "small": (200, 20, 10),
    "abcd": (9_191, 68, 11),
    "biobank": (40_514, 162, 43),
    "wide": (300, 100_000, 10),
}
CONFOUND_COUNT = 28

Floats = NDArray[np.float64]
Data = tuple[Floats, Floats, Floats]
Call = Callable[[], object]


def simulate_data(shape: str) -> Data:
    """Return two views that share one factor, and confounds."""
    n, p, q = SHAPES[shape]
    rng = np.random.default_rng(0)
    shared = 0.15 * rng.standard_normal((n, 1))
    x, y, z = (rng.standard_normal((n, column_count)) for column_count in (p, q, CONFOUND_COUNT))
    x += shared
    y += shared
    return x, y, z


def build_covary_inference(
    function_name: str,
    model: str,
    has_confounds: bool,
    data: Data,
    resample_count: int,
    n_jobs: int,
    rank: bool = False,
    is_skewed: bool = False,
) -> Call:
    import covary

    x, y, z = data
    y = np.exp(y) if is_skewed else y
    estimator = getattr(covary, model)(
        prepare=covary.Prepare(distribution="rank" if rank else None)
    )
    options = {"n_permutations": 0} if function_name == "split_half" else {}
    return lambda: getattr(covary, function_name)(
        estimator,
        covary.Views({"X": x, "Y": y}, confounds=z if has_confounds else None),
        n_resamples=resample_count,
        random_state=0,
        n_jobs=n_jobs,
        **options,
    )


def build_covary_fit(data: Data, resample_count: int, n_jobs: int) -> Call:
    from covary import CCA

    return lambda: CCA().fit(data[0], data[1])


def build_zoo_fit(data: Data, resample_count: int, n_jobs: int) -> Call:
    from cca_zoo.linear import CCA

    return lambda: CCA(data[1].shape[1]).fit([data[0], data[1]])


def build_statsmodels_fit(data: Data, resample_count: int, n_jobs: int) -> Call:
    from statsmodels.multivariate.cancorr import CanCorr

    return lambda: CanCorr(data[1], data[0])


def _fit_covary_pls(x: Floats, y: Floats) -> Floats:
    from covary import PLS

    return PLS(1).fit(x, y).weights_["X"].to_numpy()


def _fit_plskit(x: Floats, y: Floats) -> Floats:
    from plskit import pls3_fit

    return pls3_fit(x, y, 1).U


def _fit_ikpls(x: Floats, y: Floats) -> Floats:
    """The first weights of PLS regression are those of PLS correlation. Algorithm 1 omits X′X."""
    from ikpls.numpy import PLS

    return PLS(algorithm=1).fit(x, y, 1).W


def build_pls_fit(
    fit_weights: Callable[[Floats, Floats], Floats], data: Data, resample_count: int, n_jobs: int
) -> Call:
    """Return one standardised fit of mode 1, after checking the weights on a part of the data."""
    x, y = (np.ascontiguousarray(table[:2_000, :3_000]) for table in data[:2])
    standardized_x, standardized_y = ((t - t.mean(axis=0)) / t.std(axis=0) for t in (x, y))
    expected = np.linalg.svd(standardized_x.T @ standardized_y, full_matrices=False)[0][:, 0]
    weights = fit_weights(x, y)[:, 0]
    np.testing.assert_allclose(weights * np.sign(weights @ expected), expected, atol=1e-8)
    return lambda: fit_weights(*data[:2])


def build_zoo_permutations(data: Data, resample_count: int, n_jobs: int) -> Call:
    from cca_zoo.linear import CCA
    from cca_zoo.model_selection import permutation_test_significance

    x, y, _ = data
    return lambda: permutation_test_significance(CCA(y.shape[1]), [x, y], resample_count, 0, n_jobs)


def build_pyplsc_permutations(data: Data, resample_count: int, n_jobs: int) -> Call:
    from pyplsc import PLSC

    model = PLSC(random_state=0)
    model.fit(data[0], data[1])
    return lambda: model.permute(n_perm=resample_count, n_jobs=n_jobs, print_prog=False)


def build_pyplsc_bootstrap(data: Data, resample_count: int, n_jobs: int) -> Call:
    from pyplsc import PLSC

    model = PLSC(random_state=0)
    model.fit(data[0], data[1])
    return lambda: model.bootstrap(n_boot=resample_count, n_jobs=n_jobs, print_prog=False)


def _run_zoo_split_half(data: Data, seed: int, rank: bool = False) -> list[float]:
    from cca_zoo.linear import CCA
    from scipy.stats import rankdata

    x, y, z = data
    weights = []
    for rows in np.array_split(np.random.default_rng(seed).permutation(len(x)), 2):
        design = np.column_stack([np.ones(len(rows)), z[rows]])
        joint_values = np.hstack([x[rows], y[rows]])
        joint_values = rankdata(joint_values, axis=0) if rank else joint_values
        joint_values -= design @ np.linalg.lstsq(design, joint_values, rcond=None)[0]
        weights.append(
            np.vstack(CCA(y.shape[1]).fit(np.hsplit(joint_values, [x.shape[1]])).weights_)
        )
    return [np.corrcoef(a, b)[0, 1] for a, b in zip(weights[0].T, weights[1].T, strict=True)]


def _run_zoo_holdout(data: Data, seed: int) -> list[float]:
    from cca_zoo.linear import CCA

    x, y, z = data
    order = np.random.default_rng(seed).permutation(len(x))
    test, train = order[: len(x) // 5], order[len(x) // 5 :]
    design, joint_values = np.column_stack([np.ones(len(x)), z]), np.hstack([x, y])
    joint_values -= design @ np.linalg.lstsq(design[train], joint_values[train], rcond=None)[0]
    model = CCA(y.shape[1]).fit(np.hsplit(joint_values[train], [x.shape[1]]))
    a, b = model.transform(np.hsplit(joint_values[test], [x.shape[1]]))
    return [np.corrcoef(u, v)[0, 1] for u, v in zip(a.T, b.T, strict=True)]


def build_zoo_loop(
    run_resample: Callable[[Data, int], object], data: Data, resample_count: int, n_jobs: int
) -> Call:
    from joblib import Parallel, delayed

    return lambda: Parallel(n_jobs)(
        delayed(run_resample)(data, seed) for seed in range(resample_count)
    )


@dataclass(frozen=True)
class Implementation:
    """One tool's implementation of a task."""

    name: str
    build: Callable[[Data, int, int], Call]
    resample_counts: tuple[int, ...] = (1, 1, 1)
    """Resamples per call, for each of `SHAPES`. It is not timed at a shape without a count."""
    should_vary_jobs: bool = False
    """Whether to time `n_jobs=1` as well as all cores. covary always uses its default."""


def _list_permutation_variants(model: str) -> list[Implementation]:
    build = partial(build_covary_inference, "permutation_test", model)
    variants = {
        "covary": partial(build, False),
        "covary, lognormal scores": partial(build, False, is_skewed=True),
        f"covary, {CONFOUND_COUNT} confounds": partial(build, True),
    }
    return [Implementation(name, variant, (10_000,) * 3) for name, variant in variants.items()]


TASKS = {
    "cca-permutation": [
        *_list_permutation_variants("CCA"),
        Implementation("cca-zoo", build_zoo_permutations, (1_000, 60, 8), should_vary_jobs=True),
    ],
    "pls-permutation": [
        *_list_permutation_variants("PLS"),
        Implementation(
            "pyplsc", build_pyplsc_permutations, (5_000, 500, 50), should_vary_jobs=True
        ),
    ],
    "cca-fit": [
        Implementation("covary", build_covary_fit),
        Implementation("cca-zoo", build_zoo_fit),
        Implementation("statsmodels", build_statsmodels_fit),
    ],
    "pls-fit": [
        Implementation(name, partial(build_pls_fit, fit_weights), (1, 1, 1, 1))
        for name, fit_weights in (
            ("covary", _fit_covary_pls),
            ("plskit", _fit_plskit),
            ("ikpls", _fit_ikpls),
        )
    ],
    "holdout": [
        Implementation(
            "covary", partial(build_covary_inference, "holdout", "CCA", True), (1_000,) * 3
        ),
        Implementation(
            "NumPy and cca-zoo",
            partial(build_zoo_loop, _run_zoo_holdout),
            (1_000, 60, 8),
            should_vary_jobs=True,
        ),
    ],
    "pls-bootstrap": [
        Implementation(
            "covary",
            partial(build_covary_inference, "bootstrap", "PLS", False),
            (1_000,) * 3,
        ),
        Implementation("pyplsc", build_pyplsc_bootstrap, (1_000, 60, 8), should_vary_jobs=True),
    ],
    "split-half": [
        Implementation(
            "covary",
            partial(build_covary_inference, "split_half", "CCA", True),
            (1_000,) * 3,
        ),
        Implementation(
            "NumPy and cca-zoo",
            partial(build_zoo_loop, _run_zoo_split_half),
            (1_000, 60, 8),
            should_vary_jobs=True,
        ),
    ],
    "split-half-ranks": [
        Implementation(
            "covary",
            partial(build_covary_inference, "split_half", "CCA", True, rank=True),
            (1_000, 1_000, 100),
        ),
        Implementation(
            "SciPy and cca-zoo",
            partial(build_zoo_loop, partial(_run_zoo_split_half, rank=True)),
            (500, 30, 6),
            should_vary_jobs=True,
        ),
    ],
}
