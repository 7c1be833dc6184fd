"""A saved model has all the state of the fitted model."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from persistence.model_cases import CASES, FIXTURES, compute_outputs, fit_case
from scipy.optimize import NonlinearConstraint
from scipy.sparse import issparse
from sklearn.base import clone

from covary import CCA, load, save

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
OMITTED_MARKER_ATTRIBUTES = {"scores_", "left_out_scores_", "roc_"}
FORMAT_1_NAMES = sorted(path.stem for path in (FIXTURES / "format1").glob("*.covary"))


@cache
def get_fitted_model(name):
    return fit_case(name)


def get_state(value):
    return {key: item for key, item in vars(value).items() if key not in OMITTED_MARKER_ATTRIBUTES}


def assert_same_state(actual, expected, path="model"):
    """Compare all attributes recursively, so that any state without a codec is reported."""
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True, obj=path)
    elif isinstance(expected, pd.Series):
        assert_same_state(*([s.name, s.index, s.to_numpy()] for s in (actual, expected)), path=path)
    elif isinstance(expected, pd.Index):
        assert (list(actual), actual.names) == (list(expected), expected.names), path
    elif isinstance(expected, np.ndarray):
        assert_array_equal(actual, expected, err_msg=path, strict=True)
    elif issparse(expected):
        assert_array_equal(actual.toarray(), expected.toarray(), err_msg=path)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key, item in expected.items():
            assert_same_state(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list | tuple | range):
        assert isinstance(actual, list) == isinstance(expected, list), path
        assert_same_state(dict(enumerate(actual)), dict(enumerate(expected)), path)
    elif isinstance(expected, NonlinearConstraint):  # its other attributes are SciPy's workspace
        assert (actual.lb, actual.ub) == (expected.lb, expected.ub), path
    elif callable(expected):
        assert callable(actual), path
    elif hasattr(expected, "__dict__"):
        assert type(actual) is type(expected), path
        states = (dict(sorted(get_state(value).items())) for value in (actual, expected))
        assert_same_state(*states, path=path)
    else:
        assert actual == expected, path


@pytest.mark.parametrize("name", CASES)
def test_round_trip_restores_all_state(name, tmp_path):
    model, path = get_fitted_model(name), tmp_path / "model.covary"
    redacted_bytes = save(model, path).read_bytes()
    loaded = load(save(model, path, subject_data=True))
    assert_same_state(loaded, model)
    assert not OMITTED_MARKER_ATTRIBUTES & vars(loaded).keys()
    assert_same_state(compute_outputs(loaded, name), compute_outputs(model, name))
    assert save(loaded, path).read_bytes() == redacted_bytes


@pytest.mark.parametrize("name", FORMAT_1_NAMES)
def test_format_1_model_has_current_state_and_can_be_saved(name, tmp_path):
    model = load(FIXTURES / "format1" / f"{name}.covary")
    assert_same_state(load(save(model, tmp_path / "model.covary", subject_data=True)), model)
    assert vars(model).keys() == get_state(get_fitted_model(name)).keys()
    assert load(save(model, tmp_path / "model.covary")).get_params().keys() == (
        model.get_params().keys()
    )


@pytest.mark.parametrize("name", ["structured", "longitudinal", "constrained", "tuned", "multiset"])
def test_format_1_parameters_repeat_the_fit(name):
    model = load(FIXTURES / "format1" / f"{name}.covary")
    refitted = clone(model).fit(*CASES[name][1]()[0])
    expected = compute_outputs(model, name)["transform"]
    assert compute_outputs(refitted, name)["transform"] == pytest.approx(expected, abs=1e-4)


def test_state_without_a_codec_is_detected(xy, tmp_path):
    model = CCA().fit(*xy)
    model._new_state = 1
    with pytest.raises(AssertionError):
        assert_same_state(load(save(model, tmp_path / "model.covary", subject_data=True)), model)


def test_output_container_is_restored(xy, tmp_path):
    model = CCA().set_output(transform="pandas").fit(*xy)
    assert isinstance(load(save(model, tmp_path / "model.covary")).transform(xy[0]), pd.DataFrame)
