"""The corrections over maps, against direct computations on stored null maps."""

from dataclasses import dataclass
from itertools import pairwise

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, stats

import covary
from covary.nulls.corrections import FlipMaps, MapTile, UnitFlips, select_correction, step_down
from covary.nulls.corrections.correction import CLUSTER_FORMING_Z

SHAPE = (6, 5, 4)


@dataclass
class StoredMaps:
    """A source of null maps that involves no sign flips. Arrays are (resamples, maps, features)."""

    arrays: dict
    batch_size: int = 64
    log_distinct_count: float = np.inf

    @property
    def resample_indices(self):
        return np.arange(len(next(iter(self.arrays.values()))))

    def iterate_tiles(self, batch):
        for view, values in self.arrays.items():
            for features in (slice(0, 2), slice(2, None)):
                yield MapTile(view, slice(None), features, values[batch][..., features])


@pytest.fixture
def data(rng):
    scans = covary.read_images(nibabel.Nifti1Image(rng.normal(size=(*SHAPE, 9)), np.eye(4)))
    return covary.Views({"brain": scans, "scores": rng.normal(size=(9, 3))})


@pytest.fixture
def maps(rng):
    """Return the observed maps, of which one feature is not tested, and the null maps."""
    fields = ndimage.gaussian_filter(rng.normal(size=(100, 2, *SHAPE)), (0, 0, 1, 1, 1))
    arrays = {
        "brain": 1.5 * fields.reshape(100, 2, -1) / fields.std(),
        "scores": rng.normal(size=(100, 2, 3)),
    }
    arrays["brain"][0, 0, :40] += 4
    arrays["brain"][:, :, 7] = 1e3
    arrays = {view: values.astype(np.float32).astype(float) for view, values in arrays.items()}
    observed = {view: values[0].T.copy() for view, values in arrays.items()}
    observed["brain"][7] = np.nan
    return observed, StoredMaps({view: values[1:] for view, values in arrays.items()})


def flatten_tested(observed, null_maps, result):
    statistics = np.abs(np.concatenate([values.T.ravel() for values in observed.values()]))
    nulls = np.abs(np.hstack([values.reshape(99, -1) for values in null_maps.arrays.values()]))
    p_values = np.concatenate([values.T.ravel() for values in result.p_values.values()])
    assert_array_equal(np.isnan(p_values), is_untested := np.isnan(statistics))
    return statistics[~is_untested], nulls[:, ~is_untested], p_values[~is_untested]


@pytest.mark.parametrize(("kernel_limit", "step_count"), [(np.inf, 512), (0, 512), (np.inf, 20)])
def test_step_down_follows_its_definition(data, maps, monkeypatch, kernel_limit, step_count):
    monkeypatch.setattr(step_down, "_MIN_KERNEL_VALUE_COUNT", kernel_limit)
    monkeypatch.setattr(step_down, "_MAX_STEP_COUNT", step_count)
    result = select_correction("max", data).correct_maps(*maps, 1, "Test")
    statistics, nulls, p_values = flatten_tested(*maps, result)
    raw_p = np.array(
        [(1 + np.sum(nulls[:, statistics <= z].max(axis=1) >= z)) / 100 for z in statistics]
    )
    expected = np.array([raw_p[statistics >= z].max() for z in statistics])
    single_step = (1 + np.sum(nulls.max(axis=1)[:, None] >= statistics, axis=0)) / 100
    assert (expected < single_step).any()
    if step_count >= len(statistics):
        assert_allclose(p_values, expected)
    assert np.all((expected <= p_values) & (p_values <= single_step))


def test_fdr_is_scipys_adjustment_of_pooled_p_values(data, maps):
    result = select_correction("fdr", data).correct_maps(*maps, 1, "Test")
    statistics, nulls, p_values = flatten_tested(*maps, result)
    pooled = np.append(nulls, statistics)
    expected = stats.false_discovery_control([np.mean(pooled >= z) for z in statistics])
    assert_allclose(p_values, expected, rtol=0.02)


def label_clusters(volume, threshold):
    for sign in (1, -1):
        labels, count = ndimage.label(sign * volume > threshold)
        yield from (labels == label for label in range(1, count + 1))


def compute_masses(values):
    volume, masses = values.reshape(SHAPE), np.zeros(SHAPE)
    for mask in label_clusters(volume, CLUSTER_FORMING_Z):
        masses[mask] = np.sum(np.abs(volume[mask]) - CLUSTER_FORMING_Z)
    return masses.ravel()


def test_cluster_mass_has_one_null_for_each_view(data, maps):
    observed, null_maps = maps
    result = select_correction("cluster", data).correct_maps(*maps, 1, "Test")
    nulls = null_maps.arrays["brain"] * (np.arange(120) != 7)
    maxima = np.apply_along_axis(compute_masses, 2, nulls).max(axis=(1, 2))
    masses = np.apply_along_axis(compute_masses, 0, np.nan_to_num(observed["brain"]))
    expected = np.minimum(1, 2 * (1 + np.sum(maxima >= masses[..., None], axis=-1)) / 100)
    expected[7] = np.nan
    assert np.nanmin(expected) < 0.05
    assert_allclose(result.p_values["brain"], expected)
    maxima = np.abs(null_maps.arrays["scores"]).max(axis=(1, 2))
    counts = np.sum(maxima >= np.abs(observed["scores"])[..., None], axis=-1)
    assert_allclose(result.p_values["scores"], np.minimum(1, 2 * (1 + counts) / 100))


def test_tfce_is_the_exact_integral(data, maps):
    result = select_correction("tfce", data).correct_maps(*maps, 1, "Test")
    volume, expected = np.nan_to_num(maps[0]["brain"][:, 1]).reshape(SHAPE), np.zeros(SHAPE)
    heights = np.unique(np.abs(volume))
    for lower, upper in pairwise(heights):
        for mask in label_clusters(volume, lower):
            expected[mask] += np.sqrt(mask.sum()) * (upper**3 - lower**3) / 3
    assert_allclose(np.nan_to_num(result.scores["brain"][:, 1]), expected.ravel(), rtol=1e-9)


@pytest.mark.parametrize("unit_count", [40, 1_300])
def test_flip_maps_are_products_of_signs_and_terms(data, rng, unit_count):
    terms = rng.normal(size=(unit_count, 2, 1_200))
    flips = UnitFlips(unit_count, 5, 600)
    parts = (slice(0, 1_100), slice(1_100, 1_200))
    null_maps = FlipMaps(
        flips, lambda: [MapTile("x", slice(0, 2), p, terms[..., p]) for p in parts]
    )
    result = select_correction("max", data).correct_maps({"x": terms.sum(0).T}, null_maps, 1, "")
    signs = flips.draw_signs(range(flips.resample_indices[-1] + 1))
    signs = (signs if unit_count == 40 else signs.expand_to_rows())[flips.resample_indices]
    expected = np.abs(signs @ terms.reshape(unit_count, -1)).max(axis=1)
    assert_allclose(result.null_maxima, expected, rtol=1e-5)


def test_spatial_corrections_require_adjacency(data):
    with pytest.raises(covary.InputError, match="'tfce' requires adjacent features"):
        select_correction("tfce", data, ["scores"])
    with pytest.raises(covary.InputError, match="correction"):
        select_correction("holm", data)
