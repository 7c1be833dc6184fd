"""Kernel, temporal, deep and stochastic CCA in the `run`, `apply` and `curve` commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary as api

STUDY = """
views.a = { files = "a.csv" }
views.b = { files = "b.csv", columns = "b*" }
confounds = { files = "b.csv", columns = "site" }
input.by_position = true
curve = { sizes = [100], repeats = 2 }
prepare.missing = "impute"
[inference]
permutations = 99
splits = 3
bootstraps = 2
split_halves = 2
half_permutations = 1
feature_splits = 1
"""
MODELS = {
    "kernel": ('method = "kernel"\nkernel.a = "rbf"', api.KernelCCA(kernel={"a": "rbf"})),
    "temporal": (
        'method = "temporal_kernel"\nlags = [-1, 0, 2]',
        api.TemporalKernelCCA(lags=[-1, 0, 2]),
    ),
    "deep": ('method = "deep"\nhidden = [8]\npatience = 2', api.DeepCCA(hidden=[8], patience=2)),
    "stochastic": ('method = "stochastic"', api.StochasticCCA()),
}


@pytest.fixture
def data(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    a, b = (pd.DataFrame(rng.standard_normal((240, 3))).add_prefix(name) for name in "ab")
    b["b1"] += 2 * a["a0"] + 0.5 * np.roll(a["a2"], 2)
    a, b, site = a.round(4), b.round(4), pd.Series(rng.choice(["x", "y"], 240), name="site")
    a.iloc[::40, 1] = np.nan
    a.to_csv("a.csv", index=False)
    b.join(site).to_csv("b.csv", index=False)
    return api.Views({"a": a, "b": b}, confounds=site)


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")
@pytest.mark.parametrize("name", MODELS)
def test_run_apply_and_curve(name, covary, data):
    text, model = MODELS[name]
    Path("study.toml").write_text(f"{STUDY}[model]\n{text}")
    assert "Mode 1 is replicable" in covary("run", "study.toml", "--out", "out")
    model.set_params(prepare__missing="impute").fit(data)
    assert_allclose(pd.read_csv("out/modes.csv")["r"], model.correlations_, atol=1e-5)
    assert ("nonlinear_loading" in pd.read_csv("out/features.csv")) == model.get_tags().is_nonlinear
    assert (
        Path("out/correlogram.csv").exists()
        == Path("out/filters.csv").exists()
        == model.get_tags().is_time_series
    )
    covary("apply", "out/model.covary", "study.toml", "--out", "new")
    assert pd.read_csv("new/modes.csv")["verdict"][0] == "not independent"  # but significant
    covary("curve", "study.toml", "--out", "curve")
    assert pd.read_csv("curve/curve.csv")["r_test"].min() > 0.6


def test_lags_require_join_by_position(covary, tables):
    assert "by_position" in covary("analyze", "brain.csv", "people.tsv:iq", "--lags", 2, status=2)
