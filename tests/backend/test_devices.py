"""The batched engine gives NumPy's results on other array libraries.

array-api-strict's second device raises an error on NumPy operands, as a GPU would.
"""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import covary
from covary.backend import devices


def simulate_tall(**settings):
    return covary.simulate(300, (7, 4), [0.7, 0.4], random_state=0, **settings).data


def simulate_large(widths=(8, 5)):
    return covary.simulate(2_150, widths, [0.7, 0.4], n_confounds=2, random_state=0).data


def simulate_wide():
    return covary.simulate(60, (2_000, 3), [0.9], n_confounds=1, random_state=0).data


def simulate_pairs():
    return covary.Views(simulate_tall().arrays, strata=np.arange(300) // 2)


CASES = {
    "cca": (covary.CCA(2), simulate_tall),
    "ridge, sites": (
        covary.RidgeCCA(2, shrinkage=0.2, prepare=covary.Prepare(pca=3)),
        lambda: simulate_tall(n_sites=40),
    ),
    "cca, buckets": (covary.CCA(2), simulate_large),
    "pls, buckets": (covary.PLS(2), lambda: simulate_large((40, 35))),
    "cca, absorbed pairs": (covary.CCA(1), simulate_pairs),
    "pls, series": (
        covary.PLS(2, prepare=covary.Prepare(scale=False)),
        lambda: covary.as_series(simulate_tall()),
    ),
    "wide pls": (covary.PLS(1), simulate_wide),
    "wide pls, unscaled": (covary.PLS(1, prepare=covary.Prepare(scale=False)), simulate_wide),
    "wide ridge": (covary.RidgeCCA(1, shrinkage="auto"), simulate_wide),
}
INFERENCE_SETTINGS = {
    covary.permutation_test: {"n_resamples": 299},
    covary.holdout: {"n_resamples": 12},
    covary.bootstrap: {"n_resamples": 12},
    covary.split_half: {"n_resamples": 6, "n_permutations": 2},
    covary.sample_size_curve: {"n_resamples": 2, "sizes": [24, 30]},
}


@pytest.mark.filterwarnings("ignore:.*(too few subjects|stretches)")
@pytest.mark.parametrize("case", CASES)
def test_inference_results_match_numpy(device, case):
    model, data = CASES[case][0], CASES[case][1]()
    for function, settings in INFERENCE_SETTINGS.items():
        actual, expected = (
            function(model, data, random_state=0, device=target, **settings)
            for target in (device, "cpu")
        )
        tolerance = 2e-3 if "wide" in case else 1e-7
        pd.testing.assert_frame_equal(
            actual.to_frame(), expected.to_frame(), rtol=tolerance, atol=tolerance / 10
        )
        assert all(
            type(value).__module__.partition(".")[0] not in ("torch", "array_api_strict")
            for value in vars(actual).values()
        )


def test_perfect_correlation_and_collinear_columns_match_numpy(device, rng):
    x = rng.normal(size=(40, 3))
    data = covary.Views({"x": np.c_[x, x[:, 0]], "y": np.c_[x[:, 0], rng.normal(size=40)]})
    actual, expected = (
        covary.holdout(covary.CCA(), data, random_state=0, n_resamples=9, device=target)
        for target in (device, "cpu")
    )
    np.testing.assert_allclose(actual.correlations, expected.correlations, atol=1e-6)


def test_unsupported_model_warns_and_runs_on_the_cpu(device):
    with pytest.warns(covary.CovaryWarning, match="ran on the CPU"):
        covary.holdout(covary.MultisetCCA(), simulate_tall(), n_resamples=2, device=device)


@pytest.mark.parametrize(
    ("name", "message"), [("cuda:99", "'cuda:99'"), ("gpu", "must be 'cpu', 'cuda'")]
)
def test_invalid_device_raises(name, message):
    with pytest.raises(covary.InputError, match=message):
        covary.bootstrap(covary.CCA(), simulate_tall(), device=name)


def measure_transfers(function, device, feature_count, row_count, **options):
    """Return the reads of tensors by the host, the values read, and the uploads of the data."""
    torch, counts = pytest.importorskip("torch"), Counter()
    data = covary.simulate(row_count, (feature_count, 3), [0.7], random_state=0).data

    def count_reads(method):
        def read_tensor(tensor):
            counts.update(reads=1, values=tensor.numel())
            return method(tensor)

        return read_tensor

    with pytest.MonkeyPatch.context() as patch:
        for name in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__", "__index__"):
            patch.setattr(torch.Tensor, name, count_reads(getattr(torch.Tensor, name)))

        def upload_array(array, *arguments, convert=devices._convert_array):
            counts["uploads"] += array.shape == (row_count, feature_count)
            return convert(array, *arguments)

        patch.setattr(devices, "_convert_array", upload_array)
        function(covary.CCA(1), data, random_state=0, device=device, n_jobs=1, **options)
    return counts


@pytest.mark.parametrize("function", [covary.permutation_test, covary.holdout, covary.bootstrap])
def test_data_and_batches_stay_on_the_device(function):
    """The host reads a few arrays for each batch, and no features x resamples array."""
    few, many = (
        measure_transfers(function, "torch:cpu", 10, 2_000, n_resamples=count)
        for count in (250, 1_250)
    )
    assert few["uploads"] == many["uploads"] == 1
    assert many["reads"] - few["reads"] <= 15 * 10  # ten more batches of 100 resamples
    larger = measure_transfers(function, "torch:cpu", 40, 4_000, n_resamples=1_250)
    # Each of 13 batches returns 10 running sums for each of the 30 added features.
    assert larger["values"] - many["values"] <= 13 * 10 * 30
