"""Build an orthonormal basis of confounds, and indicator columns."""

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats, concatenate_parts
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block
from covary.samples.regression import Regression
from covary.samples.rows import RowSample


def build_orthonormal_basis(tables: list[Floats], row_count: int) -> Floats:
    """Return orthonormal columns that span the intercept, which is first, and `tables`."""
    if not tables:
        return np.full((row_count, 1), row_count**-0.5)
    sample = RowSample.from_blocks({"parts": concatenate_parts(tables, axis=1)})
    covariances: dict[tuple[Block, Block], Floats] = {
        ("parts", "parts"): sample.compute_covariance("parts", "parts")
    }
    moments = MomentSample(
        sample.subject_count, sample.means, sample.squared_magnitudes, covariances
    )
    if (regression := Regression.from_sample(moments, "parts")).is_ill_conditioned:
        regression = Regression.from_sample(sample, "parts")
    weights = np.zeros((len(regression.whitener), 1 + int(regression.rank)))
    weights[:, 1:] = regression.whitener[:, : int(regression.rank)] / np.sqrt(max(1, row_count - 1))
    basis = sample.blocks["parts"] @ weights
    basis[:, 0] = row_count**-0.5
    return basis


def build_indicators(codes: NDArray[np.intp]) -> Floats:
    """Return the (subjects, levels) indicator matrix of `codes`."""
    return (codes[:, None] == np.arange(codes.max() + 1)).astype(float)
