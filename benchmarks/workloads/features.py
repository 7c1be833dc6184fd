"""For each feature of covary: input files of a given size, a command and a Python call."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
import pandas as pd
import tomli_w
from scipy.signal import lfilter

import covary
from benchmarks.designs import bold
from covary.study.loading.reader import read_study
from covary.study.model_builder import build_model
from covary.study.schema import Study

SCALES = {"small": 1, "usual": 7, "tenfold": 70}
"""Multiples of 130 subjects, 4,000 samples or 1,100 voxels."""
FEATURE_COUNTS = {"small": (14, 8, 7), "usual": (84, 26, 18), "tenfold": (84, 26, 18)}
REDUCED_RESAMPLE_COUNTS = {"permutations": 99, "splits": 10, "bootstraps": 10, "split_halves": 5}
REDUCED_RESAMPLE_COUNTS |= {"half_permutations": 0, "feature_splits": 2}


class WorkloadSize(NamedTuple):
    """A data size. With `few`, every size uses the same reduced resample counts."""

    name: str
    few: bool

    @property
    def scale(self):
        return SCALES[self.name]

    @property
    def feature_counts(self):
        return FEATURE_COUNTS[self.name]


class Workload(NamedTuple):
    """CLI arguments, or None without a command, and the equivalent call on in-memory data."""

    command: list[str] | None
    call: Callable[[], object]


def build_study_workload(
    size, subcommand="run", views=2, missing_fraction=0.0, voxels=False, labels=None, **sections
):
    """Write a study with two modes, and age and five sites as confounds. Return its workload."""
    rng, n = np.random.default_rng(12), 130 * (1 if voxels else size.scale)
    feature_counts = [1_100 * size.scale, 9] if voxels else size.feature_counts
    sources, ids = rng.gamma(3, 0.6, (n, 2)), pd.Index([f"s{i}" for i in range(n)], name="id")
    people = pd.DataFrame({"age": rng.normal(size=n), "site": rng.choice([*"abcde"], n)}, ids)
    people["score"], people["family"] = sources[:, 0] + rng.normal(size=n), np.arange(n) // 2
    people["diagnosis"] = np.where(people["score"] > 1.8, "patient", "control")
    people.to_csv("people.csv")
    settings = {"views": {}, "confounds": {"files": "people.csv", "columns": ["age", "site"]}}
    for name, feature_count in zip(
        ("brain", "behavior", "eeg")[:views], feature_counts, strict=False
    ):
        regressors = np.column_stack([sources, people["age"]])
        values = (
            20
            + regressors @ rng.normal(0, 0.45, (3, feature_count))
            + rng.normal(size=(n, feature_count))
        )
        values[rng.random(values.shape) < missing_fraction] = np.nan
        pd.DataFrame(values, ids).add_prefix(name).to_csv(f"{name}.csv", float_format="%.4f")
        settings["views"][name] = {"files": f"{name}.csv"}
    if labels:
        column = {"labels": "diagnosis", "reference": "score", "groups": "family"}[labels]
        settings[labels] = {"files": "people.csv", "columns": column}
    if sections.get("model", {}).get("method") == "structured":
        settings["views"]["brain"]["graph"] = "chain"
    if sections.get("model", {}).get("method") == "mean_centered_pls":
        settings["views"]["design"] = {"files": "people.csv", "columns": "diagnosis"}
    counts = REDUCED_RESAMPLE_COUNTS if size.few and subcommand == "run" else {}
    sections |= {"inference": counts} if counts else {}
    Path("study.toml").write_text(tomli_w.dumps(settings | sections))
    study_config = Study.from_settings(settings | sections, "The sweep").rebase_paths(
        Path(), Path()
    )
    data = read_study(study_config, view_count=1 if subcommand == "marker" else 2).data
    command = [subcommand, "study.toml"]
    if subcommand == "marker":
        return Workload(
            command, lambda: (covary.PatternMarker().fit(data), covary.compare_markers(data))
        )
    model = build_model(study_config, data=data)
    if subcommand == "apply":
        model_path = covary.save(model.fit(data), "model.covary")
        return Workload(
            [subcommand, str(model_path), "study.toml"], lambda: covary.replicate(model, data)
        )
    if subcommand == "plan":
        return Workload(command, lambda: covary.required_sample_size(pilot=data, model=model))
    resample_options = {f"n_{name}": count for name, count in counts.items()}
    function = {"run": covary.analyze, "curve": covary.sample_size_curve}[subcommand]
    return Workload(command, lambda: function(model, data, random_state=0, **resample_options))


def bind_study_method(name, settings=None, **options):
    return lambda size: build_study_workload(
        size, model={"method": name, **(settings or {})}, **options
    )


def build_activation_workload(size):
    side, rng = round((1_100 * size.scale) ** (1 / 3)), np.random.default_rng(12)
    image = bold.build_image(100 + np.moveaxis(rng.normal(size=(170, side, side, side)), 0, -1))
    events = pd.DataFrame({"onset": np.arange(10, 320, 40), "duration": 20, "trial_type": "tap"})
    nibabel.save(image, "bold.nii")
    events.to_csv("events.tsv", sep="\t", index=False)
    return Workload(
        ["activation", "bold.nii", "--events", "events.tsv", "--tr", "2"],
        lambda: covary.fmri.LocalCCA(t_r=2).fit(image, events).test("tap"),
    )


def simulate_recording(size, channels=24):
    rng = np.random.default_rng(12)
    values = lfilter([1], [1, -0.9], rng.normal(size=(4_000 * size.scale, channels)), axis=0)
    values[1_000:2_000] += np.outer(rng.normal(size=1_000), rng.normal(0, 8, channels))
    return values


def build_denoise_workload(size):
    pd.DataFrame(values := simulate_recording(size)).add_prefix("c").round(3).to_csv(
        "eeg.csv", index=False
    )
    cleaner = covary.signals.BSSCCA(window=4, sfreq=250)
    command = ["denoise", "eeg.csv", "--sfreq", "250", "--window", "4", "--channels", "*"]
    return Workload(command, lambda: cleaner.fit_transform(values))


def bind_signal_call(call):
    def build_workload(size):
        values = simulate_recording(size)
        return Workload(None, lambda: call(covary.signals, values[:, :4], values[:, 4:]))

    return build_workload


TUNED = {"tune": {"grid": {"l1_bound": [0.4, 0.7, 1]}}}
FEATURES = {
    "CCA": bind_study_method("cca"),
    "PLS": bind_study_method("pls"),
    "Ridge CCA": bind_study_method("ridge"),
    "CCA, families": bind_study_method("cca", labels="groups"),
    "CCA, ranks": bind_study_method("cca", prepare={"distribution": "rank"}),
    "CCA, missing values": bind_study_method(
        "cca", missing_fraction=0.05, prepare={"missing": "pairwise"}
    ),
    "Ensemble": bind_study_method("ensemble"),
    "Mean-centred PLS": bind_study_method("mean_centered_pls", views=1),
    "Sparse": bind_study_method("sparse"),
    "Sparse, tuned": bind_study_method("sparse", TUNED),
    "Structured": bind_study_method("structured"),
    "Discriminant": bind_study_method("discriminant", labels="labels"),
    "Longitudinal": bind_study_method("longitudinal", {"visits": 2}),
    "Constrained": bind_study_method("constrained", {"bounds": {"brain": [0, np.inf]}}),
    "Multiset": bind_study_method("multiset", views=3),
    "Reference": bind_study_method("reference", views=3, labels="reference"),
    "Supervised local": bind_study_method("supervised_local", labels="labels"),
    "Bayesian": bind_study_method("bayesian", views=3),
    "Tensor": lambda size: bind_study_method(
        "tensor", {"shapes": {"brain": [7, size.feature_counts[0] // 7]}}
    )(size),
    "Higher-order": bind_study_method("higher_order", views=3),
    "Kernel": bind_study_method("kernel"),
    "Temporal kernel": bind_study_method(
        "temporal_kernel", {"lags": 2}, input={"by_position": True}
    ),
    "Deep": bind_study_method("deep"),
    "Stochastic": bind_study_method("stochastic"),
    "Wide PLS": bind_study_method("pls", voxels=True),
    "Wide marker": lambda size: build_study_workload(
        size, "marker", 1, voxels=True, labels="labels"
    ),
    "apply": lambda size: build_study_workload(size, "apply"),
    "curve": lambda size: build_study_workload(size, "curve"),
    "plan": lambda size: build_study_workload(size, "plan"),
    "activation": build_activation_workload,
    "denoise": build_denoise_workload,
    "Reference channels": bind_signal_call(
        lambda s, x, y: s.ReferenceCleaner(lags=5).fit(y, x).clean(y, x)
    ),
    "Lagged CCA": bind_signal_call(lambda s, x, y: s.LaggedCCA(lags=20).cross_validate(x, y)),
    "Windowed CCA": bind_signal_call(lambda s, x, y: s.windowed_cca(x, y, window=500)),
    "Granger": bind_signal_call(lambda s, x, y: s.canonical_granger({"a": x, "b": y[:, :5]})),
}
