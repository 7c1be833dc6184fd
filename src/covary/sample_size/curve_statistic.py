"""The repeats of a sample-size curve: fits to nested samples, in the data and under the null."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import numpy as np

from covary.backend.arrays import Floats, pad_modes
from covary.core.diagnostics import resample_context
from covary.data.views import Views
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION, IS_DEGENERATE, ModeArrays
from covary.fitting.nested.flipped_buckets import FlippedBuckets, Signs
from covary.fitting.nested.selection import select_nested_source
from covary.fitting.nested.source import NestedDraws
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.clone_loadings import derive_loadings
from covary.fitting.sources.selection import select_source
from covary.nulls.null_data import NullDataGenerator, draw_group_transforms, select_permuted_groups
from covary.resampling.halves import REPEATS_PER_ASSIGNMENT, HalfSampler
from covary.resampling.permutations import ResamplingScheme
from covary.resampling.streams import RandomStream, draw_random_signs
from covary.solvers.mode_matching import compute_congruence

MAX_LOADING_MODE_COUNT = 3
"""A curve records the loadings of this many leading modes."""
TEST_COUNT = ("test_count", "")
_OUTPUTS = Output.LOADINGS | Output.CORRELATIONS | Output.HELD_OUT


class CurveStatistic:
    """Draws the repeats of one cohort, and fits each with `fit_batch`."""

    def __init__(
        self, model: Any, data: Views, halves: HalfSampler, scheme: ResamplingScheme
    ) -> None:
        # A small sample's confound coefficients are imprecise, and the effects that they leave in
        # both views' variates would dominate the held-out correlation.
        self.data = data = copy(data)
        data.refits_test_confounds = True
        source, self._halves = select_source(model, data), halves
        self.mode_count, self._is_complete = source.mode_count, data.get_complete_confound_mask()
        groups = select_permuted_groups(
            features := source.get_features(), scheme, source.connections
        )
        self._null_generator = NullDataGenerator(features, scheme, None, data, groups)
        self._source = select_nested_source(model, source, [v for group in groups for v in group])
        self._scheme, self._view_groups = scheme, groups
        self._flips_buckets = bool(halves.bucket_count) and scheme.scheme == "flip"
        shares_moments = self._flips_buckets and self._source.uses_bucket_moments
        self.batch_size = REPEATS_PER_ASSIGNMENT if shares_moments else 1
        with resample_context():
            arrays = (
                derive_loadings(source.model, data)
                if isinstance(source, CloneAdapter)
                else source.get_full_fit_arrays()
            )
        self.loadings = _get_loadings(self._select_outputs(arrays))
        """Those of the fit to all subjects, with which the signs of all other fits are aligned."""

    def _select_outputs(self, arrays: ModeArrays) -> ModeArrays:
        """Return the arrays that a curve records, with zeros for the modes that a fit lacks."""
        outputs = {}
        for key, values in arrays.items():
            if key[0] == "loading":  # the copy releases the other modes of a wide view
                outputs[key] = pad_modes(
                    values, min(self.mode_count, MAX_LOADING_MODE_COUNT)
                ).copy()
            elif key in (CORRELATION, HELD_OUT_CORRELATION):
                outputs[key] = pad_modes(values, self.mode_count)
            elif key == IS_DEGENERATE:
                outputs[key] = values
        return outputs

    def draw_batch(self, sizes: Sequence[int], batch: range) -> Iterator[NestedDraws]:
        """Yield the draws of each repeat of `batch`, which lies within one bucket assignment."""
        halves, groups = self._halves, self._view_groups
        bucket_rows = halves.draw_buckets(batch.start)
        splits = (halves.draw_split(index, bucket_rows) for index in batch)
        if not self._flips_buckets:
            for split, data in zip(
                splits, self._null_generator.iterate_null_data(batch), strict=True
            ):
                yield NestedDraws(*split, sizes, data)
            return

        def index_by_view(signs: Signs) -> dict[str, Signs]:
            return {view: row for row, group in zip(signs, groups, strict=True) for view in group}

        assignment = batch.start // REPEATS_PER_ASSIGNMENT
        (row_signs,) = draw_group_transforms(
            self._scheme, range(assignment, assignment + 1), len(groups)
        )
        buckets = FlippedBuckets(
            bucket_rows, self._null_generator.get_flip_terms(), index_by_view(row_signs)
        )
        stream, count = RandomStream.CURVE_BUCKET_SIGNS, len(groups) * halves.bucket_count
        for split, signs in zip(
            splits, draw_random_signs(halves.seed, stream, batch, count), strict=True
        ):
            bucket_signs = index_by_view(signs.reshape(len(groups), -1))
            yield NestedDraws(*split, sizes, self.data, buckets, bucket_signs)

    def compute_batch(
        self, sizes: Sequence[int], batch: range
    ) -> tuple[dict[str, Floats], list[ModeArrays]]:
        """Return the sums of the loadings and their squares, and the outputs of each repeat."""
        sums: dict[str, Floats] = {}
        repeats = []
        for draws in self.draw_batch(sizes, batch):
            powers, outputs = self._fit_repeat(draws)
            sums = {view: sums[view] + x for view, x in powers.items()} if sums else powers
            repeats.append(outputs)
        return sums, repeats

    def _fit_repeat(self, draws: NestedDraws) -> tuple[dict[str, Floats], ModeArrays]:
        options = FitOptions(_OUTPUTS, derives_loadings=True, select_arrays=self._select_outputs)
        fits, count = fit_batch(self._source, draws, options), len(draws.sizes)
        observed, null = (
            {key: values[start : start + count] for key, values in fits.items()}
            for start in (0, count + 1)
        )
        outputs = {key: observed[key] for key in (CORRELATION, HELD_OUT_CORRELATION, IS_DEGENERATE)}
        outputs |= {("null", key[0]): null[key] for key in (CORRELATION, HELD_OUT_CORRELATION)}
        outputs[TEST_COUNT], powers = np.count_nonzero(self._is_complete[draws.test_rows]), {}
        loadings, null_loadings = (
            align_signs(_get_loadings(arrays), self.loadings) for arrays in (observed, null)
        )
        for key, values in loadings.items():
            outputs["similarity", key[1]] = np.abs(compute_congruence(values, fits[key][count]))
            powers[key[1]] = np.array([[x, x**2] for x in (values, null_loadings[key])])
        return powers, outputs


def _get_loadings(arrays: ModeArrays) -> ModeArrays:
    return {key: values for key, values in arrays.items() if key[0] == "loading"}


def align_signs(loadings: ModeArrays, reference: ModeArrays) -> ModeArrays:
    """Flip each mode, in all views together, if its loadings oppose those of `reference`."""
    products = sum(np.sum(values * reference[key], axis=-2) for key, values in loadings.items())
    signs = np.where(np.less(products, 0), -1, 1)[..., None, :]
    return {key: values * signs.astype(values.dtype) for key, values in loadings.items()}
