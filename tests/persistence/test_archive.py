"""Model files reject damage and foreign content with a clear error, and preserve labels."""

import json
import pickle
import subprocess
import sys
import warnings
import zipfile
from hashlib import sha256
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

import covary
from covary import CCA, CovaryWarning, InputError, Prepare, Views, load, save


@pytest.fixture
def file(tmp_path, xy):
    return save(CCA().fit(*xy), tmp_path / "model.covary")


def test_a_constraint_that_is_code_is_not_stored(xy, tmp_path):
    model = covary.ConstrainedCCA(constraints={"type": "eq", "fun": lambda w: w[0] - w[1]})
    loaded = load(save(model.fit(*xy), tmp_path / "m"))
    assert_array_equal(loaded.transform(xy[0]), model.transform(xy[0]))
    with pytest.raises(InputError, match="again, with set_params"):
        loaded.fit(*xy)


def test_labels_of_every_kind_survive(tmp_path, xy, rng):
    x = pd.DataFrame(xy[0], columns=pd.MultiIndex.from_product([["lh", "rh"], [1, 2]]))
    confounds = pd.DataFrame({"age": pd.cut(rng.random(100), 3), 5: rng.random(100) < 0.5})
    confounds["day"] = pd.Categorical(pd.to_datetime(rng.choice(["2020-01", "2021-01"], 100)))
    data = Views({"x": x, "y": xy[1]}, confounds=confounds)
    model = CCA(np.int64(2)).fit(data)
    assert_array_equal(load(save(model, tmp_path / "m")).transform(data), model.transform(data))


def test_file_size_does_not_grow_with_the_subjects(tmp_path):
    def measure_size(row_count, **settings):
        data = covary.simulate(
            row_count, n_confounds=2, n_sites=3, family_size=2, random_state=0
        ).data
        fitted_prepare = Prepare(**settings).fit(data)
        return (
            save(CCA(prepare=fitted_prepare).fit(data), tmp_path / "m", row_digests=False)
            .stat()
            .st_size
        )

    assert abs(measure_size(5000) - measure_size(200)) < 50


def test_marker_with_voxels_of_one_lesion_is_declared(tmp_path, rng):
    lesions = 1.0 * (rng.random((50, 400)) < 0.03)
    lesions = lesions[:, lesions.any(axis=0)]
    marker = covary.PatternMarker(scaling=None).fit(lesions, np.arange(50) % 2)
    with pytest.warns(CovaryWarning, match=f"{np.sum(lesions.sum(axis=0) == 1)} of the features"):
        save(marker, tmp_path / "m")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=400)
@given(
    position=st.floats(0, 1),
    damage=st.sampled_from(["cut", "flip", "drop", "zero"]),
    bit=st.integers(0, 7),
)
def test_damage_gives_a_clear_error_or_the_same_model(file, xy, position, damage, bit):
    content = file.read_bytes()
    offset = int(position * (len(content) - 1))
    replacement = {"flip": bytes([content[offset] ^ 1 << bit]), "zero": bytes(64)}.get(damage, b"")
    damaged = file.with_name("damaged.covary")
    damaged.write_bytes(
        content[:offset]
        + replacement
        + (b"" if damage == "cut" else content[offset + (len(replacement) or 1) :])
    )
    try:
        model = load(damaged)
    except InputError as error:
        assert "damaged.covary" in str(error)
    else:
        assert_array_equal(model.transform(xy[0]), load(file).transform(xy[0]))


def repack_archive(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in change(members).items():
            archive.writestr(name, content)
    return file


def replace_in_manifest(old, new):
    return lambda members: members | {"model.json": members["model.json"].replace(old, new)}


def serialize_array(array):
    np.save(buffer := BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replace_in_manifest(b'"version": 2', b'"version": 3'), "from a newer release"),
        (replace_in_manifest(b'"CCA"', b'"PLS"'), "checksum"),
        (lambda members: members | {"0.npy": serialize_array(np.zeros(3))}, "checksum"),
        (lambda members: members | {"0.npy": serialize_array(np.array([print]))}, "damaged"),
        (lambda members: {"model.json": members["model.json"]}, "damaged"),
        (lambda members: members | {"0.npy": bytes(10**8)}, "would unpack to 100 MB"),
    ],
)
def test_altered_files_are_rejected(file, change, message):
    with pytest.raises(InputError, match=message):
        load(repack_archive(file, change))


def test_failed_save_changes_no_file(file, xy):
    (table_file := file.with_name("data.csv")).write_text("id,age")
    original_bytes = file.read_bytes()
    with warnings.catch_warnings(action="ignore"):
        pipeline = make_pipeline(CCA()).fit(*xy)
    for model, message in (
        (CCA(), "not fitted"),
        (covary.Tuned(CCA()), "not fitted"),
        (pipeline, "Pipeline"),
        ([1], "fitted estimator"),
    ):
        with pytest.raises(InputError, match=message):
            save(model, file)
    with pytest.raises(InputError, match="is not a model file"):
        save(load(file), table_file)
    assert (file.read_bytes(), table_file.read_text()) == (original_bytes, "id,age")
    table_file.write_bytes(pickle.dumps(load(file)))
    with pytest.raises(InputError, match="is not a model file"):
        load(table_file)


def edit_model(file, edit):
    """Apply `edit` to the JSON of the model, and compute the checksum as the manual defines it."""

    def change(members):
        manifest = json.loads(members["model.json"])
        edit(manifest["model"])
        digest = sha256(json.dumps(manifest["model"], sort_keys=True).encode())
        for index in range(manifest["arrays"]):
            array = np.load(BytesIO(members[f"{index}.npy"]))
            digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
        return members | {"model.json": json.dumps(manifest | {"sha256": digest.hexdigest()})}

    return repack_archive(file, change)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model["state"][0].pop("weights"), "linear.weights: Field required"),
        (lambda model: model["state"][0].update(mode_count="two"), "mode_count: .* integer"),
        (lambda model: model["state"][0].update(colour=1), "colour: Extra inputs"),
        (lambda model: model["state"].pop(), "has no 'spectral' state"),
        (lambda model: model.update(class_name="Views"), "'Views', which this version"),
        (lambda model: model["attributes"].update(transform=1), "would replace CCA.transform"),
        (lambda model: model["attributes"].update(rank_={"$type": "set"}), "unknown type 'set'"),
    ],
)
def test_schema_violation_is_named(file, edit, message):
    with pytest.raises(InputError, match=message):
        load(edit_model(file, edit))


def test_loading_a_linear_model_imports_no_other_estimator_package(file):
    script = f"import covary, sys; covary.load({str(file)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "covary.persistence" in modules
    assert not {"covary.markers", "covary.signals", "covary.fmri"}.intersection(modules)
