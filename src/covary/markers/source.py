"""The storage from which `fit_batch` derives a marker in resamples of the study."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.connections import ConnectionGraph
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.mode_arrays import ModeArrays
from covary.linalg.projection import Projection
from covary.markers.subjects import SubjectInfo
from covary.samples.draws import Counts, DrawBatch

SCORES = ("score", "")
"""For `Output.VARIATES`, (batch, subjects): each subject's score, less the effect of the confounds
and the mean of the reference subjects, which are both estimated in the derivation sample.
"""
LEFT_OUT_SCORES = ("left_out_score", "")
"""For `Output.LEFT_OUT_VARIATES`, (batch, controls): the derivation controls' leave-one-out scores.
All draws of the batch must have the same number of controls.
"""


class DerivationSamples(NamedTuple):
    """A batch of derivation samples, as arrays (batch, rows) with the reference subjects first."""

    rows: NDArray[np.intp]
    row_scales: Floats
    """The square root of each row's multiplicity. Smaller samples end in rows of scale 0."""
    labels: Floats
    """Multiplied by `row_scales`."""
    reference: Floats
    """The multiplicity of each reference subject, and 0 for the others."""
    projection: Projection

    @classmethod
    def from_counts(cls, counts: Counts, subjects: SubjectInfo) -> "DerivationSamples":
        """Select the subjects that each row of `counts` (batch, subjects) contains."""
        outcome, size = subjects.outcome, np.count_nonzero(counts, axis=1).max()
        sort_keys = 2 * (counts == 0).astype(np.int8) + (outcome.reference == 0)
        rows = np.argsort(sort_keys, kind="stable")[:, :size]
        multiplicities = np.take_along_axis(counts, rows, axis=1).astype(float)
        scales = np.sqrt(multiplicities)
        return cls(
            rows,
            scales,
            scales * outcome.values[rows],
            multiplicities * outcome.reference[rows],
            Projection(subjects.design.select_rows(rows), scales),
        )


class MarkerSource(ABC):
    """The preprocessed scans of a study, in the form that one kind of marker is derived from."""

    connections = ConnectionGraph.from_connections(["scans", "label"])

    def __init__(self, subjects: SubjectInfo, batch_size: int) -> None:
        self.subjects, self.batch_size = subjects, batch_size

    @abstractmethod
    def solve_samples(self, samples: DerivationSamples, left_out_count: int) -> ModeArrays:
        """Return unadjusted `SCORES`, and the `LEFT_OUT_SCORES` of the first rows of `samples`."""

    def iterate_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        """Derive the marker in the resamples of `draws`, in order."""
        for start in range(0, len(draws), self.batch_size):
            counts = draws.counts[start : start + self.batch_size]
            yield _MarkerFits(self, DerivationSamples.from_counts(counts, self.subjects))


@dataclass(frozen=True)
class _MarkerFits(Fits):
    source: MarkerSource
    samples: DerivationSamples

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        leaves_out = Output.LEFT_OUT_VARIATES in options.outputs
        control_count = int(np.count_nonzero(self.samples.reference[0]))
        arrays = self.source.solve_samples(self.samples, leaves_out * control_count)
        scores = arrays.pop(SCORES)
        if Output.VARIATES in options.outputs:
            arrays[SCORES] = self._adjust_scores(scores)
        return arrays

    def _adjust_scores(self, scores: Floats) -> Floats:
        rows, row_scales, _, reference, projection = self.samples
        sample_scores = np.take_along_axis(scores, rows, axis=1) * row_scales
        scores -= projection.predict_rows(sample_scores, self.source.subjects.design)
        # Subjects whom the confounds fit exactly must tie, whatever the rounding errors.
        scores *= np.abs(scores) > 1e-10 * np.abs(sample_scores).max(axis=1, keepdims=True)
        reference_sums = np.vecdot(np.take_along_axis(scores, rows, axis=1), reference)
        return scores - (reference_sums / reference.sum(axis=1))[:, None]
