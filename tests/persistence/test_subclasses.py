"""Estimators that are defined outside covary are saved without any registration."""

import gc
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from covary import CovaryWarning, InputError, RidgeCCA, Tuned, load, save
from covary.estimators.base import LinearModel


class DelegatingModel(LinearModel):
    """A direct subclass of the base class, which takes its state from a ridge model."""

    def __init__(self, prepare=None, *, penalty=0.5):
        self.prepare = prepare
        self.penalty = penalty

    def fit(self, X, y=None):
        ridge = RidgeCCA(1, shrinkage=self.penalty).fit(X, y)
        parameters = ridge.get_params()
        vars(self).update({key: item for key, item in vars(ridge).items() if key not in parameters})
        return self


class AnnotatedRidge(RidgeCCA):
    def __init__(self, n_components=1, *, shrinkage=0.5, annotate=np.mean):
        super().__init__(n_components, shrinkage=shrinkage)
        self.annotate = annotate
        self.fit_count = 0

    def fit(self, X, y=None):
        self.annotation_, self._cache = self.annotate(X), {"means": np.mean(X, axis=0)}
        self.fit_count += 1
        return super().fit(X, y)


def test_direct_subclass_of_the_base_class_round_trips(xy, tmp_path):
    model = DelegatingModel(penalty=0.3).fit(*xy)
    loaded = load(save(model, tmp_path / "model.covary"))
    assert (type(loaded), loaded.penalty) == (DelegatingModel, 0.3)
    assert vars(loaded).keys() == vars(model).keys()
    assert_array_equal(loaded.predict(xy[0]), model.predict(xy[0]))


def test_attributes_of_a_subclass_are_restored(xy, tmp_path):
    loaded = load(save(AnnotatedRidge().fit(*xy), tmp_path / "model.covary"))
    assert (loaded.annotation_, loaded.fit_count) == (xy[0].mean(), 1)
    assert_array_equal(loaded._cache["means"], xy[0].mean(axis=0))


def test_tuned_subclass_round_trips(xy, tmp_path):
    model = Tuned(AnnotatedRidge(), {"shrinkage": [0.1, 0.9]}).fit(*xy)
    loaded = load(save(model, tmp_path / "model.covary"))
    assert type(loaded.model) is type(loaded.best_estimator_) is AnnotatedRidge
    assert_array_equal(loaded.transform(xy[0]), model.transform(xy[0]))


def test_attribute_with_a_subject_axis_goes_to_the_private_file(xy, tmp_path):
    with pytest.warns(CovaryWarning, match="annotation_, which has an entry for each"):
        path = save(AnnotatedRidge(annotate=np.copy).fit(*xy), tmp_path / "model.covary")
    assert xy[0].tobytes() not in path.read_bytes()
    assert_array_equal(load(path).annotation_, xy[0])


@pytest.mark.parametrize("annotation", [object(), len, [RidgeCCA()]])
def test_attribute_that_is_not_data_is_named(xy, tmp_path, annotation):
    model = AnnotatedRidge(annotate=lambda _: annotation).fit(*xy)
    with pytest.raises(InputError, match=r"AnnotatedRidge\.annotation_ cannot be saved"):
        save(model, tmp_path / "model.covary")


def test_load_does_not_import_the_module_of_a_subclass(xy, tmp_path, monkeypatch):
    (tmp_path / "lab_models.py").write_text("import covary\nclass LabCCA(covary.CCA): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = save(__import__("lab_models").LabCCA().fit(*xy), tmp_path / "model.covary")
    del sys.modules["lab_models"]
    gc.collect()
    with pytest.raises(InputError, match=r"'LabCCA' from the module 'lab_models'.* Import"):
        load(path)
    assert "lab_models" not in sys.modules
    expected_class = __import__("lab_models").LabCCA
    del sys.modules["lab_models"]
    assert type(load(path)) is expected_class
