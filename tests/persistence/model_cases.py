"""The estimators and the synthetic data of the model files in fixtures/.

This module uses documented names only, so that it also runs with the release that wrote format 1.
Never change the data of a case that has a fixture.
"""

from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint
from scipy.sparse import eye_array
from sklearn.base import clone

import covary
from covary import CCA, PLS, PatternMarker, Prepare, UnivariateMarker, Views
from covary.fmri import AdaptiveKernelCCA, LocalCCA
from covary.signals import BSSCCA, LaggedCCA, ReferenceCleaner

FIXTURES = Path(__file__).parent / "fixtures"


def generate_noise(*shape, offset=0):
    """Return noise that does not depend on a random number generator."""
    return np.sin((offset + np.arange(np.prod(shape))) ** 2).reshape(shape)


def read_cohort_table():
    """Return 90 simulated subjects, and their views. The last 30 are from another site."""
    table = pd.read_csv(FIXTURES / "cohorts.csv", index_col=0)
    return table, {view: table.filter(like=view).copy() for view in ("brain", "behavior")}


def split_cohorts(data):
    """Return the arguments for `fit`, and those for scoring new subjects."""
    return (data[:60],), (data[60:],)


def build_two_views(formula="bs(age, df=4) + poly(volume, 2) + scale(age):site + C(hand)"):
    table, views = read_cohort_table()
    confounds, labels = table[["age", "volume", "hand", "site"]], views["behavior"].iloc[:, 0] > 0
    return split_cohorts(Views(views, confounds=confounds, formula=formula, labels=labels))


def build_three_views():
    table, views = read_cohort_table()
    score = views["behavior"].iloc[:, 0].to_numpy()
    views["eeg"] = generate_noise(90, 2, 3) + score[:, None, None] / score.std()
    data = Views(views, confounds=table["age"], labels=score > 0, reference=table["volume"])
    return split_cohorts(data)


def build_incomplete_views():
    table, views = read_cohort_table()
    views["brain"] = views["brain"].mask(generate_noise(90, 4) > 0.95)
    views["brain"]["brain_sparse"] = table["volume"].where(np.arange(90) % 3 == 0)
    views["behavior"].iloc[::17, 0] = 9.0
    confounds = table[["age", "volume", "site"]].copy()
    confounds.iloc[::11, 0] = np.nan
    return split_cohorts(Views(views, confounds=confounds))


def build_categorical_views():
    """Include a confound level and a feature that only one subject has."""
    table, views = read_cohort_table()
    views["behavior"]["handedness"] = table["hand"].astype("category")
    views["brain"]["lesion"] = 1.0 * (np.arange(90) == 7)
    confounds = pd.DataFrame({"age_band": pd.cut(table["age"], 2)})
    confounds["scanner"] = np.where(np.arange(90) == 3, "rare", np.tile(["x", "y"], 45))
    return split_cohorts(Views(views, confounds=confounds))


def build_repeated_visits():
    """Include a curved confound effect, and a confound with too many levels for indicators."""
    age = 50 + 20 * generate_noise(660)
    curve = ((age - 50) / 10)[:, None] ** 2
    views = {"brain": curve + generate_noise(660, 3, offset=700)}
    views["behavior"] = curve + generate_noise(660, 2, offset=3000)
    rows = np.arange(660)
    confounds = pd.DataFrame({"age": age, "school": [f"s{row // 2 % 110}" for row in rows]})
    data = Views(views, confounds=confounds, groups=rows // 2)
    return (data,), (data[:30],)


def read_scans():
    """Return the brain features as the voxels of an image, the subjects' groups and the table."""
    table = read_cohort_table()[0].reset_index()
    brain = table.filter(like="brain").to_numpy().T
    voxels = np.stack([np.exp(brain / 10), 2 + np.sin(brain)])[:, :, None]
    scans = covary.read_images(nib.Nifti1Image(voxels, np.diag([2.0, 2, 2, 1])))
    return scans, pd.Series(np.where(table["behavior_1"] > 0, "AD", "control")), table


def build_design():
    scans, groups, _ = read_scans()
    return split_cohorts(Views({"brain": scans, "design": covary.cells(groups)}))


def build_cells():
    table, views = read_cohort_table()
    labels = covary.cells(table["age"] > table["age"].median())
    return split_cohorts(Views(views, confounds=table[["volume"]], labels=labels))


def build_labelled_scans():
    scans, groups, _ = read_scans()
    return split_cohorts(Views({"brain": scans}, labels=groups))


def build_adjusted_scans():
    scans, _, table = read_scans()
    scans.iloc[::13, 2] = np.nan
    confounds = table[["age", "volume"]]
    return split_cohorts(Views({"brain": scans}, labels=table["behavior_1"], confounds=confounds))


def build_connectivity():
    table, views = read_cohort_table()
    matrices = generate_noise(90, 4, 4) + table["behavior_1"].to_numpy()[:, None, None] / 5
    views["brain"] = covary.read_connectivity(matrices + matrices.mT).set_axis(table.index)
    return split_cohorts(Views(views))


def build_arrays():
    table, views = read_cohort_table()
    x, y = views["brain"].to_numpy(), table["behavior_1"].to_numpy()
    return (x[:60], y[:60]), (x[60:],)


def build_stimulus_and_response():
    time = np.arange(3000)
    stimulus = np.sin(time**2 / 7) + 2 * np.sin(2 * np.pi * 0.2 * time)
    response = np.c_[np.roll(stimulus, 2) + np.cos(time**2 / 3), np.cos(time**2 / 11)]
    return (stimulus[:, None], response), (stimulus[:, None], response)


def build_recording():
    """Return 10 s at 200 Hz with rhythms, a muscle artefact, blinks and 50 Hz line noise."""
    time = np.arange(2000) / 200
    blinks = np.sin(2 * np.pi * 1.3 * time) ** 8
    rhythms = np.sin(2 * np.pi * np.outer(time, [6, 10, 50]))
    sources = np.c_[rhythms, generate_noise(2000), blinks]
    values = sources @ generate_noise(5, 4, offset=5) + generate_noise(2000, 4, offset=9000) / 20
    recording = pd.DataFrame(np.c_[values, blinks], columns=["Fz", "Cz", "Pz", "Oz", "EOG"])
    return (recording,), (recording[:1000],)


def build_runs():
    voxels = [100 + generate_noise(4, 4, 1, 60, offset=offset) for offset in (0, 2000)]
    runs = [nib.Nifti1Image(values, np.diag([3, 3, 3, 1])) for values in voxels]
    events = pd.DataFrame({"onset": [10, 50, 90], "duration": 15, "trial_type": list("aba")})
    return (runs, [events, events]), ("a - b",)


ALL_STEPS = Prepare(
    "pairwise",
    "inverse_normal",
    "robust",
    3,
    max_dominant=0.8,
    square_confounds=True,
    normalize_confounds=True,
)
MARKER_RESAMPLES = {"n_bootstraps": 20, "n_permutations": 19}
SUM_CONSTRAINT = NonlinearConstraint(lambda weights: weights[0] + weights[1], 0, np.inf)
ESTIMATORS_BY_DATA = {
    build_two_views: {
        "cca": CCA(2),
        "pls": PLS(prepare=Prepare(distribution={"brain": "rank"}, scale={"behavior": False})),
        "ridge": covary.RidgeCCA(
            2, prepare=Prepare(distribution="rank_residuals", pca={"brain": 3})
        ),
        "ensemble": covary.EnsembleCCA(2, n_repeats=2, prepare=ALL_STEPS),
        "pls_regression": covary.PLSRegression("auto"),
        "sparse": covary.SparseCCA(2, l1_bound=0.7, shrinkage={"brain": "auto"}),
        "structured": covary.StructuredSparseCCA(
            groups={"brain": ["a", "a", "b", None]},
            graph={"brain": eye_array(4, k=1)},
            l1_bound=1,
            fusion=0.1,
            group_bound=0.8,
        ),
        "discriminant": covary.DiscriminantSparseCCA(l1_bound=0.8),
        "longitudinal": covary.LongitudinalSparseCCA(visits={"brain": 2}, shared_bound=0.8),
        "constrained": covary.ConstrainedCCA(
            bounds={"brain": (0, None)}, constraints=LinearConstraint([1, -1, 0, 0, 0, 0, 0], 0, 0)
        ),
        "tuned": covary.Tuned(PLS(1), {"prepare__lasso": {"brain": range(2, 4)}}, stability=True),
        "prepare": Prepare(distribution="rank", pca={"brain": 2}, pca_l1_bound={"brain": 0.8}),
    },
    partial(build_two_views, "cr(age, df=3) + I(volume**2)"): {
        "confound_expansion": CCA(1, prepare=Prepare(square_confounds=True)),
    },
    build_three_views: {
        "multiset": covary.MultisetCCA(
            2, shrinkage="auto", connections=[("brain", "behavior"), ("eeg", "brain")]
        ),
        "reference": covary.ReferenceCCA(2, joint_ica=True),
        "local": covary.SupervisedLocalCCA(n_neighbors=[5, 3]),
        "bayesian": covary.BayesianCCA(noise="feature", starts=1),
        "tensor": covary.TensorCCA(),
        "higher_order": covary.HigherOrderCCA(),
        "kernel": covary.KernelCCA(
            2, kernel={"brain": "rbf", "eeg": "chi2"}, prepare=Prepare(pca={"brain": 3})
        ),
        "temporal": covary.TemporalKernelCCA(lags=[0, 1]),
        "deep": covary.DeepCCA(hidden=[4]),
        "stochastic": covary.StochasticCCA(),
    },
    build_incomplete_views: {
        "imputation": CCA(1, prepare=Prepare("impute", scale="robust", max_missing=0.5)),
        "normal_scores": CCA(1, prepare=ALL_STEPS),
    },
    build_categorical_views: {
        "categories": PLS(1),
        "harmonization": PLS(1).set_params(
            # The release that wrote format 1 has no such parameter.
            **{"prepare__harmonize": "scanner"} if "harmonize" in Prepare().get_params() else {}
        ),
    },
    build_repeated_visits: {"many_levels": CCA(1, prepare=Prepare(distribution={"brain": "rank"}))},
    build_connectivity: {"connectivity": PLS(1)},
    build_arrays: {
        "arrays": CCA(1),
        "function_constraint": covary.ConstrainedCCA(
            bounds=Bounds(-9, 9), constraints=SUM_CONSTRAINT
        ),
    },
    build_design: {
        "design": covary.MeanCenteredPLS(),
        "contrast": covary.ContrastPLS(contrasts={"disease": {"AD": 1, "control": -1}}),
    },
    build_cells: {"behavioral": covary.BehavioralPLS(2), "multiblock": covary.MultiblockPLS(2)},
    build_labelled_scans: {
        "pattern": PatternMarker(3, scaling="ssm"),
        "univariate": UnivariateMarker(),
    },
    build_adjusted_scans: {
        "adjusted_marker": PatternMarker(2, missing="impute", **MARKER_RESAMPLES),
    },
    build_stimulus_and_response: {"lagged": LaggedCCA(lags=3)},
    build_recording: {
        "bss": BSSCCA(1, sfreq=200),
        "reference_cleaner": ReferenceCleaner(["EOG"], lags=1, sfreq=200),
    },
    build_runs: {
        "local_activation": LocalCCA(t_r=2, n_jobs=1),
        "kernel_activation": AdaptiveKernelCCA(t_r=2, n_jobs=1),
    },
}
CASES = {
    name: (estimator, build_data)
    for build_data, estimators in ESTIMATORS_BY_DATA.items()
    for name, estimator in estimators.items()
}


def fit_case(name):
    estimator, build_data = CASES[name]
    return clone(estimator).fit(*build_data()[0])


def compute_outputs(model, name):
    """Return, by method, what the fitted `model` of case `name` computes for new data."""
    arguments = CASES[name][1]()[1]
    match model:
        case Prepare():
            data = model.transform(*arguments)
            return {"transform": np.hstack([data[view] for view in data.names])}
        case LocalCCA() | AdaptiveKernelCCA():
            return {"test": model.test(*arguments, n_resamples=20, random_state=0).cca.statistic}
        case LaggedCCA():
            return {"score": np.array([model.score(*arguments)])}
        case BSSCCA() | ReferenceCleaner():
            return {"clean": np.asarray(model.clean(*arguments))[::100]}
        case PatternMarker() | UnivariateMarker():
            methods = ("decision_function", "predict")
        case covary.BehavioralPLS() | covary.ContrastPLS() | covary.MultiblockPLS():
            methods = ("transform",)
        case _:
            methods = ("transform", "predict")
    return {method: np.asarray(getattr(model, method)(*arguments))[:6] for method in methods}
