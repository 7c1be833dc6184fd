"""The committed files of every format open with their recorded attributes and outputs."""

import json
import zipfile
from typing import get_args

import pytest
from persistence.model_cases import CASES, FIXTURES
from persistence.record_fixtures import describe_model
from sklearn.base import BaseEstimator

import covary
from covary import load, save
from covary.persistence.schema import StateRecord

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
FORMAT_1_FILES, FORMAT_2_FILES = (
    [path.with_suffix(".covary") for path in sorted((FIXTURES / directory).glob("*.json"))]
    for directory in ("format1", "format2")
)


def get_test_id(path):
    return f"{path.parent.name}-{path.stem}"


def drop_additions(record):
    """Omit what an older file restores by default: constructor parameters and absent steps."""
    record = {key: value for key, value in record.items() if value is not None}
    return record | {"parameters": None} if "class_name" in record else record


def read_model_json(path):
    private_path = path.with_suffix(".private.covary")
    with zipfile.ZipFile(private_path if private_path.exists() else path) as archive:
        return json.loads(archive.read("model.json"), object_hook=drop_additions)["model"]


@pytest.mark.parametrize("path", FORMAT_1_FILES + FORMAT_2_FILES, ids=get_test_id)
def test_file_restores_recorded_attributes_and_outputs(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    actual = describe_model(load(path), path.stem, [key for key in expected if key.endswith("_")])
    assert actual.keys() == expected.keys()
    tolerance = 1e-4 if "activation" in path.stem else 1e-8  # fMRI uses single precision
    for key, values in expected.items():
        assert actual[key] == [
            value if isinstance(value, str) else pytest.approx(value, tolerance, 1e-9, nan_ok=True)
            for value in values
        ], key


@pytest.mark.parametrize("path", FORMAT_2_FILES, ids=get_test_id)
def test_saving_reproduces_the_committed_state_records(path, tmp_path):
    actual = read_model_json(save(load(path), tmp_path / "copy.covary", subject_data=True))
    expected = read_model_json(path)
    assert actual.keys() == expected.keys()
    assert actual["attributes"] == expected["attributes"]
    assert actual["state"] == expected["state"]


def test_every_state_record_has_a_format_2_fixture():
    kinds = {state["kind"] for path in FORMAT_2_FILES for state in read_model_json(path)["state"]}
    record_classes = get_args(StateRecord.__value__)
    assert kinds == {record_class.model_fields["kind"].default for record_class in record_classes}


def test_every_public_estimator_has_a_case():
    packages = (covary, covary.signals, covary.fmri)
    members = [getattr(package, name) for package in packages for name in package.__all__]
    classes = [member for member in members if isinstance(member, type)]
    expected = {member for member in classes if issubclass(member, BaseEstimator)}
    assert {type(estimator) for estimator, _ in CASES.values()} == expected - {covary.LinearModel}


@pytest.mark.parametrize("name", ["cca", "pls", "ridge", "ensemble"])
def test_format_1_model_replicates(name):
    model, (new_data,) = load(FIXTURES / "format1" / f"{name}.covary"), CASES[name][1]()[1]
    assert covary.replicate(model, new_data, n_resamples=19).correlations[0] > 0


@pytest.mark.parametrize("name", ["design", "pattern", "univariate"])
def test_format_1_model_retains_its_image_space(name):
    model, (new_data,) = load(FIXTURES / "format1" / f"{name}.covary"), CASES[name][1]()[1]
    assert covary.to_image(new_data["brain"].mean(), model).shape == (2, 4, 1)
