from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chisquare

from covary import Views
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.permutations import PermutationScheme, SignFlipScheme
from covary.resampling.splits import SplitSampler


def build_views(n, **structure):
    return Views({"x": np.zeros(n)}, **structure)


@given(seed=st.integers(0, 2**32 - 1), nested=st.booleans())
def test_resamples_preserve_groups_and_strata(seed, nested):
    rng = np.random.default_rng(seed)
    family = rng.integers(30, size=70)
    site = family % 3 if nested else rng.integers(3, size=70)
    data, is_same_family = build_views(70, groups=family, strata=site), family[:, None] == family
    for order in PermutationScheme(data, seed).draw_batch(range(5)):
        assert sorted(order) == list(range(70))
        assert_array_equal(site[order], site)
        assert_array_equal(is_same_family[np.ix_(order, order)], is_same_family)
    for row in (
        *SignFlipScheme(data, seed).draw_batch(range(5)),
        *SplitSampler(data, 0.2, seed).draw_batch(range(5)),
    ):
        assert (row[:, None] == row)[is_same_family].all()


@given(seed=st.integers(0, 2**64), start=st.integers(0, 30), n=st.integers(15, 200))
def test_resamples_are_independent_of_batch_boundaries(seed, start, n):
    data = build_views(n)
    for sampler in (
        PermutationScheme(data, seed),
        SignFlipScheme(data, seed),
        SplitSampler(data, 0.2, seed),
    ):
        assert_array_equal(
            sampler.draw_batch(range(start, 33)), sampler.draw_batch(range(33))[start:]
        )


def test_resamples_are_uniformly_distributed():
    cases = [
        (PermutationScheme(build_views(4), 0), 24),
        (PermutationScheme(build_views(5, strata=[0, 1, 0, 1, 1]), 0), 12),
        (PermutationScheme(build_views(7, groups=[0, 1, 2, 0, 1, 2, 3]), 0), 6),
        (SignFlipScheme(build_views(4), 0), 16),
        (SplitSampler(build_views(6), 0.5, 0), 20),
    ]
    for sampler, expected_count in cases:
        counts = Counter(map(tuple, sampler.draw_batch(range(12_000))))
        assert len(counts) == expected_count
        assert chisquare(list(counts.values())).pvalue > 0.001


def test_bootstraps_resample_groups_within_strata():
    family, site = np.arange(60) // 2, np.arange(60) // 40
    sampler = BootstrapSampler(build_views(60, groups=family, strata=site), 0)
    counts = sampler.draw_samples(range(4000)).counts
    assert_array_equal(counts[:, ::2], counts[:, 1::2])
    assert set(counts[:, :40].sum(1)) == {40}
    assert_allclose(counts.mean(0), 1, atol=0.06)
    assert_allclose(counts[:, 40:].var(), 1 - 1 / 10, atol=0.03)
    assert_array_equal(sampler.draw_samples(range(7, 9)).counts, counts[7:9])


def test_splits_are_stratified_with_equal_inclusion_probability():
    site = np.repeat([0, 1, 2], [50, 49, 1])
    test_masks = SplitSampler(build_views(100, strata=site), 0.2, 0).draw_batch(range(4000))
    assert set(test_masks.sum(1)) == {20}
    assert set(test_masks[:, :50].sum(1)) == {10}
    assert_allclose(test_masks.mean(0), 0.2, atol=0.025)
