"""The products of ranked resamples equal those of SciPy's ranks of each resample's rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm, rankdata

import covary
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION
from covary.fitting.moments.ranked import RankedProducts
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.selection import select_source
from covary.linalg.sorted_columns import SortedColumns
from covary.preprocessing.steps.quantiles import compute_quantiles
from covary.preprocessing.steps.ranks import (
    Ranks,
    rank_new_values,
    select_sorted_columns,
)
from covary.samples.draws import DrawBatch, list_rows
from covary.samples.moment_table import MomentTable


def simulate_tied_table(rng, row_count):
    """Return continuous, rounded, rare binary and constant columns."""
    values = rng.normal(size=(row_count, 10))
    values[:, 3:8] = np.round(values[:, 3:8] * [0.5, 1, 2, 10, 100])
    values[:, 8], values[:, 9] = values[:, 8] > 2, 7
    return values


def rank_against_sample(sample, values):
    return (values[:, None] > sample).sum(axis=1) + ((values[:, None] == sample).sum(1) + 1) / 2


def draw_batch(rng, kind, subject_count):
    masks = rng.random((7, subject_count)) < 0.4
    if kind == "bootstrap":
        return DrawBatch(rng.poisson(1, masks.shape))
    return DrawBatch.from_halves(masks) if kind == "halves" else DrawBatch.from_splits(masks)


def test_ranks_of_all_rows_and_of_new_values_are_mean_ranks(rng):
    values, new_values = simulate_tied_table(rng, 60), simulate_tied_table(rng, 30)
    assert_array_equal(Ranks(values).compute_ranks(), rankdata(values, axis=0))
    counts = rng.poisson(1, 60)
    expected = rank_against_sample(values[list_rows(counts)], values)
    assert_array_equal(Ranks(values).compute_ranks(counts), expected)
    actual = rank_new_values(np.sort(values, axis=0), new_values)
    assert_array_equal(actual, rank_against_sample(values, new_values))


@pytest.mark.parametrize("is_mask", [True, False])
def test_the_sorted_columns_of_a_resample_equal_a_new_sort(rng, is_mask):
    values, counts = simulate_tied_table(rng, 60), rng.poisson(1, 60)
    values[rng.random(values.shape) < np.linspace(0, 1, 10)] = np.nan
    counts = counts > 0 if is_mask else counts
    resample = values[list_rows(counts)]
    columns = select_sorted_columns(SortedColumns.from_table(values), counts)
    for (actual, rows), column in zip(columns.iterate_columns(), resample.T, strict=True):
        assert_array_equal(actual, np.sort(column[~np.isnan(column)]))
        assert_array_equal(column[rows], actual)
        assert len(set(rows)) == len(rows)


@pytest.mark.parametrize("row_count", [1, 2, 60, 61])
def test_tabulated_normal_scores_are_quantiles_of_blom_fractions(rng, row_count):
    values = simulate_tied_table(rng, row_count)
    expected = norm.ppf((rankdata(values, axis=0) - 3 / 8) / (row_count + 1 / 4))
    assert_allclose(compute_quantiles(values, "inverse_normal").values, expected, atol=1e-13)


@pytest.mark.parametrize("row_count", [32_767, 32_768, 65_535, 65_536])
def test_ranks_do_not_overflow_at_the_limits_of_their_integer_types(rng, row_count):
    values = rng.normal(size=(row_count, 1))
    ranks, expected = Ranks(values), rankdata(values, axis=0)
    assert_array_equal(ranks.compute_ranks(), expected)
    for sums in ranks.iterate_bound_sums(np.ones((5, row_count), bool)):
        assert_array_equal(sums.T, 2 * expected - 1)


@pytest.mark.parametrize("kind", ["halves", "splits", "bootstrap"])
@pytest.mark.parametrize(
    ("subject_count", "max_kernel_width", "tolerance"),
    [(80, 160, 1e-13), (10_000, 160, 5e-6), (10_000, 0, 5e-6), (40_000, 0, 5e-6)],
)
def test_products_equal_those_of_ranked_rows(
    monkeypatch, rng, kind, subject_count, max_kernel_width, tolerance
):
    monkeypatch.setattr("covary.fitting.moments.ranked._MAX_KERNEL_WIDTH", max_kernel_width)
    views = {name: simulate_tied_table(rng, subject_count) for name in "xyz"}
    confounds = 1e3 + rng.normal(size=(subject_count, 1)) + rng.normal(0, 0.01, (subject_count, 3))
    prepare = covary.Prepare(distribution={"x": "rank", "y": None, "z": "rank"})
    layout = covary.MultisetCCA(prepare=prepare).build_layout(
        covary.Views(views, confounds=confounds).with_terms({})
    )
    table, draws = MomentTable(layout.compute_ranked_blocks()), draw_batch(rng, kind, subject_count)
    train, test = RankedProducts(layout, table).compute_products(draws, kind == "splits")
    for index, counts in enumerate(draws.counts):
        rows, train_rows = table.rows.copy(), list_rows(counts)
        for name in "xz":
            for column, values in zip(
                rows.T[table.column_slices[name]], views[name].T, strict=True
            ):
                sample = np.sort(values[train_rows])
                column[:] = sample.searchsorted(values) + sample.searchsorted(values, "right")
                column[:] = (column - len(sample)) / 2
        parts = [(train[index], rows[train_rows])]
        parts += [] if test is None else [(test[index], rows[draws.test_masks[index]])]
        for actual, part in parts:
            norms = np.maximum(np.linalg.norm(part, axis=0), 1)
            assert actual[0, 0] == len(part)
            assert_allclose((actual - part.T @ part) / np.outer(norms, norms), 0, atol=tolerance)


@pytest.mark.parametrize(
    ("noise", "has_rare_confound", "tolerance"),
    [(1, False, 1e-6), (0.01, False, 1e-9), (1, True, 1e-9)],
    ids=["single_precision", "collinear_features", "confound_constant_in_training"],
)
def test_large_ranked_fits_equal_those_of_clones(rng, noise, has_rare_confound, tolerance):
    factor, confounds = rng.normal(size=(3_000, 1)), rng.normal(size=(3_000, 3))
    x, y = (factor + confounds[:, :1] + rng.normal(0, sd, (3_000, 5)) for sd in (noise, 2))
    masks = rng.random((2, 3_000)) < 0.3
    if has_rare_confound:
        masks[:, :30], confounds[:, 2] = True, np.arange(3_000) < 30
    data = covary.Views({"x": x, "y": y}, confounds=confounds).with_terms({})
    model = covary.CCA(2, prepare=covary.Prepare(distribution="rank"))
    options = FitOptions(Output.HELD_OUT | Output.CORRELATIONS)
    actual, expected = (
        fit_batch(source, DrawBatch.from_splits(masks), options)
        for source in (select_source(model, data), CloneAdapter(model, data))
    )
    for key in (CORRELATION, HELD_OUT_CORRELATION):
        assert_allclose(actual[key], expected[key], atol=tolerance, rtol=0)
