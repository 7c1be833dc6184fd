"""The contract between every estimator and every inference function.

Each pair runs directly and inside a `Pipeline`, on complete data and with one missing cell. The
supported pairs are those of docs/combinations.md; every other pair must raise `InputError`.
`make simulations` repeats every case with confounds and groups, and runs the slow cases.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
from combinations import CASES, CELL_CASES, Setup, planted
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import Pipeline

import covary as cv

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")

ROW_COUNT, SPLIT_COUNT, PERMUTATION_COUNT = 72, 2, 3
OPTIONS = {"random_state": 0, "n_jobs": 1}
MARKERS = {"pattern", "univariate"}
MULTIVIEW = set(CASES) - MARKERS
PLANNED = {"cca", "pls", "ensemble", "mean_centered_pls"}
SPECTRAL = PLANNED | {"ridge"}
EXACT = SPECTRAL | {"pls_regression"}
SPECTRAL_TOLERANCE, ITERATIVE_TOLERANCE = 1e-8, 1e-4
"""Between an estimator and its `Pipeline`. Iterative solvers stop at slightly different points."""
STEPWISE = {"cca", "pls", "ridge", "ensemble", "multiset"}
"""The estimators whose null statistic covers mode 2."""
SLOW_FUNCTIONS = {"analyze", "required_sample_size"}
SLOW_WITH_MISSING_CELL = SLOW_FUNCTIONS | {"split_half", "compare"}
SINGLE_MODE = {"mean_centered_pls", "constrained"}
"""A design of two cells has one mode, and so has this data under nonnegative weights."""


@cache
def build_table(complications, has_missing_cell, seed):
    table, _ = planted(complications, ROW_COUNT, seed)
    if has_missing_cell:
        table.loc[table.index[0], "brain_1"] = np.nan
    return table


def build_model(name, has_missing_cell, mode_count):
    model = Setup(name, ("gaps",) if has_missing_cell else ()).model()
    parameters = {"n_components": mode_count, "tol": 1e-3, "max_epochs": 3}
    if name in MULTIVIEW:
        estimator = model.model if name == "tuned" else model
        valid_names = estimator.get_params().keys() & parameters.keys()
        estimator.set_params(**{key: parameters[key] for key in valid_names})
    return model


def assert_p_values(p_values):
    """Mode 1 has a p-value; later modes have one or are withheld as NaN."""
    p_values = np.asarray(p_values, float)
    assert np.isfinite(p_values[0])
    reported = p_values[~np.isnan(p_values)]
    assert ((reported > 0) & (reported <= 1)).all()


def assert_correlations(values, shape):
    assert np.shape(values) == shape
    assert (np.abs(np.asarray(values)) <= 1 + 1e-9).all()  # NaN fails too


def check_permutation(result, data, mode_count, name):
    assert result.p_values.shape == (mode_count,)
    assert result.null.shape == (PERMUTATION_COUNT, mode_count)
    assert np.isfinite(result.null[:, 0]).all()
    assert_p_values(result.p_values)
    assert name in STEPWISE or np.isnan(result.observed[1:]).all()
    assert name in STEPWISE or result.split_rank or np.isnan(result.p_values[1:]).all()


def check_holdout(result, data, mode_count, name):
    assert_correlations(result.correlations, (SPLIT_COUNT, mode_count))
    if name == "pls_regression":
        assert result.q2.shape == (SPLIT_COUNT, mode_count)
        assert ((result.q2 > 0) & (result.q2 < 1)).all()
    else:
        assert result.q2 is None


def check_bootstrap(result, data, mode_count, name):
    for view in data.names:
        intervals = result.intervals["loading", view]
        assert_correlations(intervals["estimate"], (data[view].shape[1], mode_count))
        has_intervals = result.correlations["intervals"][0] == "mode"
        assert (np.isfinite(intervals["se"]) == has_intervals).all(axis=None)
        assert not (intervals["low"] > intervals["high"]).any(axis=None)


def check_split_half(result, data, mode_count, name):
    for view in data.names:
        assert_correlations(result.similarity[view], (1, mode_count))
    assert result.p_values.shape == (mode_count,)
    assert_p_values(result.p_values)


def check_feature_test(result, data, mode_count, name):
    for view in data.names:
        assert result.p_values[view].shape == (data[view].shape[1], mode_count)
        assert ((result.p_values[view] > 0) & (result.p_values[view] <= 1)).all(axis=None)


def check_table(result, data, mode_count, name, correlation_column=None, p_column=None):
    """Check a result whose table has one row for each mode."""
    table = result.to_frame()
    assert len(table) == mode_count
    if correlation_column:
        assert_correlations(table[correlation_column], (mode_count,))
    if p_column:
        assert_p_values(table[p_column])


def check_curve(result, data, mode_count, name):
    table = result.to_frame()
    for column in ("r_train", "r_test", "r_train_null", "r_test_null"):
        assert_correlations(table[column], (mode_count,))
    assert (table["r_train_null"] != table["r_train"]).all()


def check_published(result, data, mode_count, name):
    assert result.to_frame().iloc[0, 1] == 0  # no permutation exceeds the planted mode


def check_plan(result, data, mode_count, name):
    assert 0 < result.correlation < 1
    assert result.sizes["power"] > 0


def run_replication(model, data, new_data):
    return cv.replicate(model.fit(data), new_data, n_resamples=19, **OPTIONS)


def run_comparison(model, data, new_data):
    reference_model = cv.MultisetCCA(criterion="maxvar", prepare=cv.Prepare(missing="impute"))
    return cv.compare(model, reference_model, data, n_resamples=SPLIT_COUNT, **OPTIONS)


def run_plan(model, data, new_data):
    return cv.required_sample_size(pilot=data, model=model, n_resamples=10, **OPTIONS)


def run_marker_comparison(model, data, new_data):
    return cv.compare_markers(data, markers=[model], n_resamples=4, **OPTIONS)


def bind_arguments(function, **arguments):
    return lambda model, data, new_data: function(model, data, **arguments, **OPTIONS)


@dataclass(frozen=True)
class Contract:
    run_function: Callable
    check_result: Callable
    estimators: Collection = frozenset(MULTIVIEW)
    accepts_pipeline: bool = True
    requires_complete_independent_rows: bool = False
    mode_count: int = 1
    error_pattern: str = "compare_markers"
    """Matches the error for a covary estimator outside `estimators`."""


CONTRACTS = {
    "permutation_test": Contract(
        bind_arguments(cv.permutation_test, n_resamples=PERMUTATION_COUNT),
        check_permutation,
        mode_count=2,
    ),
    "holdout": Contract(bind_arguments(cv.holdout, n_resamples=SPLIT_COUNT), check_holdout),
    "bootstrap": Contract(bind_arguments(cv.bootstrap, n_resamples=3), check_bootstrap),
    "split_half": Contract(
        bind_arguments(cv.split_half, n_resamples=1, n_permutations=1),
        check_split_half,
        mode_count=2,
    ),
    "feature_test": Contract(
        bind_arguments(cv.feature_test, n_resamples=1, n_permutations=19), check_feature_test
    ),
    "compare": Contract(run_comparison, partial(check_table, correlation_column="r_holdout_first")),
    "sample_size_curve": Contract(
        bind_arguments(cv.sample_size_curve, sizes=[33], n_resamples=1),
        check_curve,
    ),
    "replicate": Contract(
        run_replication,
        partial(check_table, correlation_column="r", p_column="p"),
        accepts_pipeline=False,
    ),
    "analyze": Contract(
        bind_arguments(cv.analyze, n_permutations=1, n_splits=2, n_bootstraps=0, n_split_halves=0),
        partial(check_table, correlation_column="r_holdout", p_column="p"),
        accepts_pipeline=False,
    ),
    "parametric_test": Contract(
        lambda model, data, new_data: cv.parametric_test(model.fit(data)),
        partial(check_table, p_column="p"),
        {"cca"},
        accepts_pipeline=False,
        requires_complete_independent_rows=True,
        error_pattern="permutation_test",
    ),
    "published_figures": Contract(
        bind_arguments(cv.published_figures, n_resamples=3, n_permutations=PERMUTATION_COUNT),
        check_published,
        SPECTRAL,
        accepts_pipeline=False,
        error_pattern="RidgeCCA",
    ),
    "required_sample_size": Contract(
        run_plan,
        check_plan,
        PLANNED,
        accepts_pipeline=False,
        error_pattern="sample_size_curve|compare_markers",
    ),
    "compare_markers": Contract(
        run_marker_comparison,
        partial(check_table, correlation_column="auc"),
        MARKERS,
        accepts_pipeline=False,
        error_pattern="PatternMarker",
    ),
}


def assert_permutation_tests_agree(actual, expected, tolerance):
    """A `Pipeline` is refitted, and its null covers mode 1 only, so its statistic may differ."""
    assert actual.scheme == expected.scheme
    assert np.isnan(actual.observed[1:]).all()
    assert actual.split_rank or np.isnan(actual.p_values[1:]).all()
    if actual.statistic == expected.statistic:
        assert actual.p_values[0] == expected.p_values[0]
        assert_allclose(actual.p_values, expected.p_values, atol=100 * tolerance)
        assert_allclose(actual.null, expected.null, atol=tolerance)


def assert_results_agree(actual, expected, tolerance):
    if isinstance(expected, cv.PermutationResult):
        assert_permutation_tests_agree(actual, expected, tolerance)
        return
    if isinstance(expected, cv.SplitHalfResult):
        assert_array_equal(actual.p_values, expected.p_values)  # including the withheld ones
    assert_frame_equal = partial(pd.testing.assert_frame_equal, atol=tolerance, rtol=tolerance)
    for attribute in ("correlations", "pairs", "guide"):
        if isinstance(table := getattr(expected, attribute, None), pd.DataFrame):
            assert getattr(actual, attribute) is not None, f"the Pipeline has no {attribute}"
            assert_frame_equal(getattr(actual, attribute), table)
    assert_frame_equal(actual.to_frame(), expected.to_frame())


def list_cases():
    for function_name, name, has_missing_cell, complications in product(
        CONTRACTS, CASES, [False, True], [(), ("confounds", "families")]
    ):
        contract = CONTRACTS[function_name]
        is_slow = function_name in (SLOW_WITH_MISSING_CELL if has_missing_cell else SLOW_FUNCTIONS)
        data_name = "missing_cell" if has_missing_cell else "complete"
        is_simulation = complications or (is_slow and name in contract.estimators)
        yield pytest.param(
            contract,
            name,
            has_missing_cell,
            complications,
            id="-".join([function_name, name, data_name, *complications]),
            marks=[pytest.mark.simulation] if is_simulation else [],
        )


@pytest.mark.parametrize(
    ("contract", "name", "has_missing_cell", "complications"), list(list_cases())
)
def test_contract(contract, name, has_missing_cell, complications):
    data, new_data = (
        Setup(name, complications).data(build_table(complications, has_missing_cell, seed))
        for seed in (0, 1)
    )
    mode_count = 1 if name in SINGLE_MODE else contract.mode_count
    model = build_model(name, has_missing_cell, mode_count)
    pipeline = Pipeline([("model", clone(model))])
    run_directly = partial(contract.run_function, model, data, new_data)
    run_in_pipeline = partial(contract.run_function, pipeline, data, new_data)
    is_supported = name in contract.estimators and not (
        contract.requires_complete_independent_rows and (has_missing_cell or complications)
    )

    if is_supported:
        direct_result = run_directly()
        contract.check_result(direct_result, data, mode_count, name)
    else:
        with pytest.raises(cv.InputError, match=contract.error_pattern):
            run_directly()

    if is_supported and contract.accepts_pipeline:
        pipeline_result = run_in_pipeline()
        contract.check_result(pipeline_result, data, mode_count, name)
        tolerance = SPECTRAL_TOLERANCE if name in EXACT else ITERATIVE_TOLERANCE
        assert_results_agree(pipeline_result, direct_result, tolerance)
    else:
        pattern = contract.error_pattern if contract.accepts_pipeline else None
        with pytest.raises(cv.InputError, match=pattern):
            run_in_pipeline()


CELL_FUNCTIONS = {
    "permutation_test",
    "holdout",
    "bootstrap",
    "split_half",
    "feature_test",
    "analyze",
}


@pytest.mark.parametrize("function_name", CONTRACTS)
@pytest.mark.parametrize("name", CELL_CASES)
def test_cell_model_contract(function_name, name):
    """These models have a row of weights for each cell, and are never wrapped."""
    setup, contract = Setup(name, ()), CONTRACTS[function_name]
    model = setup.model().set_params(n_components=1)
    data, new_data = (setup.data(build_table((), False, seed)) for seed in (0, 1))
    with pytest.raises(cv.InputError):
        contract.run_function(Pipeline([("model", clone(model))]), data, new_data)
    if function_name not in CELL_FUNCTIONS:
        with pytest.raises(cv.InputError, match=f"not support|{contract.error_pattern}"):
            contract.run_function(model, data, new_data)
        return
    result = contract.run_function(model, data, new_data)
    if function_name == "bootstrap":
        for view, weights in model.fit(data).weights_.items():
            assert_allclose(result.intervals["weight", view]["estimate"], weights)
            assert result.ratios(view).index.equals(weights.index)
    elif function_name == "feature_test":
        for view, weights in model.fit(data).weights_.items():
            assert result.p_values[view].index.equals(weights.index)
            assert_p_values(result.p_values[view].to_numpy())
    else:
        contract.check_result(result, data, 1, name)
