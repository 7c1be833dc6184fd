"""The draws of large samples: buckets of units, and cosets of Hadamard sign flips."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hadamard

import covary
from covary.nulls.corrections.flip_maps import sum_flipped_rows
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.bucket_flips import BucketFlipScheme, use_buckets
from covary.resampling.buckets import count_buckets
from covary.resampling.permutations import SignFlipScheme
from covary.resampling.splits import SplitSampler
from covary.samples.buckets import build_hadamard_rows

ROW_COUNT = 4_500
FAMILIES = np.repeat(np.arange(2_250), np.tile([1, 2, 3], 750))
SITES = np.digitize(FAMILIES, [1_500, 2_200, 2_245])


def build_views(row_count=ROW_COUNT, **design):
    x, y = np.random.default_rng(0).normal(size=(2, row_count, 2))
    return covary.Views({"x": x, "y": y}, **design)


def test_only_large_samples_of_small_groups_have_buckets():
    assert count_buckets(build_views(2_000)) == 100
    assert count_buckets(build_views(1_999)) == 0
    assert count_buckets(build_views(groups=np.arange(ROW_COUNT) // 3)) == 0
    one_large_group = np.maximum(np.arange(ROW_COUNT), 200)
    assert count_buckets(build_views(groups=one_large_group)) == 0
    assert count_buckets(covary.as_series(build_views())) == 0
    for data in (build_views(1_023), build_views(groups=one_large_group)):
        assert not isinstance(use_buckets(SignFlipScheme(data, 0)), BucketFlipScheme)


@pytest.mark.parametrize("test_size", [0.2, 0.5, 0.33, 0.85])
def test_splits_keep_families_whole_and_strata_in_proportion(test_size):
    sampler = SplitSampler(build_views(groups=FAMILIES, strata=SITES), test_size, 1)
    draws = sampler.draw_splits(range(1_000))
    assert draws.buckets is not None
    first_rows = np.unique(FAMILIES, return_index=True)[1]
    is_test = draws.test_masks[:, first_rows]
    assert_array_equal(draws.test_masks, is_test[:, FAMILIES])
    for site in range(4):
        members = is_test[:, SITES[first_rows] == site]
        assert np.abs(members.sum(axis=1) - test_size * members.shape[1]).max() <= 2
    assert_allclose(is_test.mean(axis=0), test_size, atol=0.08)
    assert len(np.unique(is_test, axis=0)) == 1_000
    assert_array_equal(sampler.draw_batch(range(95, 230)), draws.test_masks[95:230])


def test_bootstrap_variance_of_a_mean_is_that_within_strata(rng):
    """The sites differ greatly, which an unstratified bootstrap would count as sampling error."""
    sites = np.arange(4_000) % 4
    noise = rng.exponential(size=(4_000, 50))
    sampler = BootstrapSampler(build_views(4_000, strata=sites), 2)
    counts = sampler.draw_samples(range(3_000)).counts
    means = counts @ (noise + 10 * sites[:, None]) / counts.sum(axis=1, keepdims=True)
    assert_allclose(np.mean(means.var(axis=0) / noise.var(axis=0)) * 4_000, 1, atol=0.015)
    assert_array_equal(sampler.draw_samples(range(190, 210)).counts, counts[190:210])


def test_hadamard_rows_equal_scipys():
    assert_array_equal(build_hadamard_rows(np.arange(1_024), 1_024), hadamard(1_024))


@pytest.mark.parametrize(("row_count", "size"), [(1_024, 256), (16_400, 1_024)])
def test_first_coset_is_a_group_for_all_view_groups_together(row_count, size):
    scheme = use_buckets(SignFlipScheme(build_views(row_count), 3))
    flips = [scheme.draw_transforms(range(size), group) for group in range(3)]
    joint = np.hstack([f.expand_to_rows()[:, :400] for f in flips])
    elements = {signs.tobytes() for signs in joint}
    assert len(elements) == size
    assert (joint[-1] == 1).all()
    assert all({s.tobytes() for s in joint * joint[k]} == elements for k in (0, 17, 100))
    assert len(set((flips[0] * flips[2]).hadamard_rows)) == size


@pytest.mark.parametrize("count", [1, 255, 256, 511, 1_000])
def test_selected_flips_are_distinct_and_exclude_the_identity(count):
    scheme = use_buckets(SignFlipScheme(build_views(groups=FAMILIES), 4))
    indices = scheme.select_resamples(count)
    signs = scheme.draw_batch(range(indices[-1] + 1))[indices]
    assert len(np.unique(signs, axis=0)) == count
    assert np.abs(signs.mean(axis=1)).max() < 0.2
    assert_array_equal(signs, signs[:, np.unique(FAMILIES, return_index=True)[1]][:, FAMILIES])


def test_null_maps_equal_those_of_row_signs(rng):
    terms = rng.normal(size=(1_300, 700))
    flips = BucketFlipScheme(np.arange(1_300), 5).draw_transforms(range(600))
    assert_allclose(sum_flipped_rows(flips, terms), flips.expand_to_rows() @ terms, atol=1e-9)
