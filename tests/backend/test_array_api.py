"""The engine's array code runs on any array-API library."""

import array_api_strict as strict
import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary.fitting.protocol import TrainingBatch
from covary.fitting.spectral import decompose_views
from covary.linalg.signs import compute_mode_signs
from covary.preprocessing.pipeline import ViewSteps, fit_pipeline
from covary.samples.cross_products import CrossProductBatch
from covary.samples.moment_table import MomentTable
from covary.samples.rows import RowSample
from covary.solvers.null_statistics.stepwise import (
    SumOfSquaresStatistic,
    WilksStatistic,
    compute_leading_correlations,
)

PLAN = {"x": ViewSteps("z", True, 0.9), "y": ViewSteps("z", True, None)}


def compute_fits(xp, x, y, z):
    blocks = {"x": xp.asarray(x), "y": xp.asarray(y), "z": xp.asarray(z)}
    table = MomentTable(blocks)
    moments = table.build_moments(
        table.compute_products(np.array([np.arange(100) < 80, np.arange(100) > 9]))
    )
    for sample, shrinkage in ((moments, 0.0), (RowSample.from_blocks(blocks), "auto")):
        prepared = fit_pipeline(sample, PLAN)
        shrinkages = TrainingBatch(None, prepared, 5, {"x": shrinkage, "y": 0.0}).shrinkages
        decomposition = decompose_views(prepared, shrinkages)
        weights = prepared.views["x"].axes.map_to_features(
            decomposition.get_leading_coefficients(5)["x"]
        )
        yield weights * compute_mode_signs([weights])[..., None, :]
        yield decomposition.is_degenerate


def compute_null_statistics(xp, x, y, z):
    fixed, permuted, basis = (xp.asarray(np.linalg.qr(values)[0]) for values in (x, y, z))
    rng, roots = np.random.default_rng(0), xp.asarray([0.7, 0.3, 0.1])
    for transforms in (rng.permutation(100)[None], rng.choice(np.int8([-1, 1]), (4, 100))):
        for statistic in (
            SumOfSquaresStatistic(permuted, permuted, fixed, basis, 3),
            WilksStatistic(permuted, permuted, fixed, basis, roots, 97),
        ):
            for dtype in (np.float32, np.float64):
                products = CrossProductBatch(statistic.targets, permuted, dtype)(transforms)
                yield statistic.compute_null(products, range(1, 3))
        yield compute_leading_correlations(
            products, 0.0, permuted.mT @ permuted, fixed.mT @ fixed, 0.0, 2
        )


@pytest.mark.parametrize("compute_outputs", [compute_fits, compute_null_statistics])
def test_strict_arrays_match_numpy(compute_outputs, xy, rng):
    z = rng.normal(size=(100, 2))
    for actual, expected in zip(
        compute_outputs(strict, *xy, z), compute_outputs(np, *xy, z), strict=True
    ):
        assert_allclose(np.from_dlpack(actual), expected, atol=1e-7)
