"""`score_batch`: the correlation of the variates in subjects that were not used in fitting."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Self

import numpy as np

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt, get_namespace
from covary.backend.devices import copy_to_host
from covary.data.connections import ConnectionGraph
from covary.fitting.mode_arrays import VARIATES, ModeArrays, stack_arrays
from covary.linalg.regression import residualize_columns
from covary.samples.draws import Masks
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, SampleBatch
from covary.samples.regression import Regression
from covary.samples.rows import RowSample

HELD_OUT_CORRELATION = ("held_out_correlation", "")
HELD_OUT_COVARIANCE = ("held_out_covariance", "")
"""(batch, modes): means over the connected pairs of views."""
PAIR_CORRELATIONS = ("held_out_pair_correlations", "")
"""(batch, all pairs of views, modes), if there are three or more views."""
GUIDE_CORRELATIONS = ("held_out_guide_correlations", "")
"""(batch, views, modes), if labels or a reference guide the fit."""
HELD_OUT_Q2, COMPONENT_COUNT = ("held_out_q2", ""), ("component_count", "")
"""(batch, modes) and (batch,), for a model that predicts targets."""
_MIN_VARIANCE_FRACTION = 1e-10
"""A variate with a smaller fraction of its reference variance is constant in the test subjects."""


@dataclass(frozen=True)
class HeldOutVariates:
    """The variates of the test subjects of one resample, or of a batch."""

    sample: SampleBatch
    """It has a block of variates under each view's name."""
    reference_variances: Mapping[str, Array]
    """By view, (..., modes): the scale against which a test variance counts as zero."""
    unseen_confounds: Mapping[str, Block]
    """By view, the block of the confounds whose effect could not be estimated in training."""
    guide_predictions: Mapping[str, Block] = field(default_factory=dict)
    """By view, the block of the variates as the labels or the reference predict them."""
    prediction_scores: ModeArrays = field(default_factory=dict)
    """For a model that predicts targets: `HELD_OUT_Q2` and `COMPONENT_COUNT`."""

    @classmethod
    def from_rows(
        cls,
        variates: Mapping[str, Floats],
        unseen_confounds: Mapping[str, Floats],
        reference_variances: Mapping[str, Floats] | None = None,
        guides: Mapping[Block, Floats] | None = None,
    ) -> Self:
        """Build it from tables by view, which may have no rows.

        The default `reference_variances` are the mean squares of the uncentred `variates`.
        `guides` are the blocks that `with_guide_predictions` will read.
        """
        if not len(next(iter(variates.values()))):
            variates = {view: np.zeros((1, table.shape[1])) for view, table in variates.items()}
            unseen_confounds = {}
        if reference_variances is None:
            reference_variances = {view: np.mean(x**2, axis=0) for view, x in variates.items()}
        names: dict[str, Block] = {
            view: ("unseen", view) for view, table in unseen_confounds.items() if table.shape[1]
        }
        blocks: dict[Block, Array] = {name: unseen_confounds[view] for view, name in names.items()}
        blocks.update([*variates.items(), *(guides or {}).items()])
        return cls(RowSample.from_blocks(blocks), reference_variances, names)

    @classmethod
    def from_common_rows(cls, variates: Mapping[str, Floats], bases: Mapping[str, Floats]) -> Self:
        """Build it for a batch of fits that have the same test subjects and unseen confounds.

        By view, `variates` are (batch, subjects, modes), and `bases` are orthonormal bases of the
        intercept and those confounds.
        """
        residuals = {view: residualize_columns(x, bases[view]) for view, x in variates.items()}
        batch_size, subject_count, _ = next(iter(variates.values())).shape
        covariances: dict[tuple[Block, Block], Array] = {
            (a, b): residuals[a].mT @ residuals[b] / max(1, subject_count - 1)
            for a, b in product(variates, repeat=2)
        }
        sample = MomentSample(np.full(batch_size, float(subject_count)), {}, {}, covariances)
        return cls(sample, {view: np.mean(x**2, axis=1) for view, x in variates.items()}, {})

    def with_guide_predictions(self, train: SampleBatch, guides: Mapping[str, Block]) -> Self:
        """Predict each view's variates from its block in `guides`, with the slopes in `train`.

        `train` holds the training subjects' guides, and their blocks (view, `VARIATES`).
        """
        sample, blocks = self.sample, {view: ("guide_prediction", view) for view in guides}
        regressions = {name: Regression.from_sample(train, name) for name in set(guides.values())}
        for view, guide in guides.items():
            slopes = regressions[guide].compute_coefficients(train, (view, VARIATES))
            sample = sample.project_block(guide, slopes, output_block=blocks[view])
        return replace(self, sample=sample, guide_predictions=blocks)

    @classmethod
    def from_empty_test_set(cls, views: Collection[str], mode_count: int, has_guide: bool) -> Self:
        """Build constant variates, whose correlations with each other and with a guide are 0."""
        variates = cls.from_rows(dict.fromkeys(views, np.empty((0, mode_count))), {})
        return replace(variates, guide_predictions={v: v for v in views} if has_guide else {})

    def remove_unseen_confounds(self) -> SampleBatch:
        """Return `sample`, which may be overwritten, with each view's unseen confounds removed."""
        sample = self.sample
        for view, confounds in self.unseen_confounds.items():
            sample, _ = Regression.from_sample(sample, confounds).residualize_block(sample, view)
        return sample


@dataclass(frozen=True)
class SplitVariates:
    """The variates of one split by view, as (subjects, modes), centred on its training subjects."""

    test_mask: Masks
    train: Mapping[str, Floats]
    test: Mapping[str, Floats]
    unseen_confounds: Mapping[str, Floats]
    """By view, the test subjects' confounds whose effect could not be estimated in training."""

    def join_rows(self) -> ModeArrays:
        """Return the `VARIATES` of all subjects, of which the test subjects' are as scored."""
        held_out = HeldOutVariates.from_rows(self.test, self.unseen_confounds)
        sample, arrays = held_out.remove_unseen_confounds(), {}
        assert isinstance(sample, RowSample)
        for view, train in self.train.items():
            table = arrays[VARIATES, view] = np.empty((len(self.test_mask), train.shape[1]))
            # The sample is centred, so a view without unseen confounds keeps its original scores.
            test = sample.blocks[view] if view in held_out.unseen_confounds else self.test[view]
            table[~self.test_mask], table[self.test_mask] = train, test
        return arrays


def score_batch(variates: HeldOutVariates, links: ConnectionGraph) -> ModeArrays:
    """Return the held-out statistics on the host, with a batch axis even for one resample.

    A site that is absent from training shifts both variates, which would produce a spurious
    correlation, so the unseen confounds are removed first. A constant variate has correlation 0.
    """
    sample = variates.remove_unseen_confounds()
    xp, scale_factors = get_namespace(sample.subject_count), dict[Block, Array]()
    for view, reference in variates.reference_variances.items():
        for block in {view, variates.guide_predictions.get(view, view)}:
            variances = sample.compute_variances(block)
            is_nonconstant = variances > _MIN_VARIANCE_FRACTION * reference
            scale_factors[block] = compute_inverse_sqrt(variances, is_nonconstant)
    pairs, guide_pairs = list(combinations(links.views, 2)), variates.guide_predictions.items()
    covariances = {
        pair: xp.linalg.diagonal(sample.compute_covariance(*pair))
        for pair in (*pairs, *guide_pairs)
    }
    correlations = {
        (a, b): xp.clip(scale_factors[a] * covariance * scale_factors[b], -1.0, 1.0)
        for (a, b), covariance in covariances.items()
    }
    arrays: ModeArrays = {
        HELD_OUT_CORRELATION: sum(correlations[p] for p in links.pairs) / len(links.pairs),
        HELD_OUT_COVARIANCE: sum(covariances[p] for p in links.pairs) / len(links.pairs),
        **variates.prediction_scores,
    }
    if len(pairs) > 1:
        arrays[PAIR_CORRELATIONS] = xp.stack([correlations[p] for p in pairs], axis=-2)
    if guide_pairs:
        arrays[GUIDE_CORRELATIONS] = xp.stack([correlations[p] for p in guide_pairs], axis=-2)
    return copy_to_host(arrays) if arrays[HELD_OUT_CORRELATION].ndim > 1 else stack_arrays([arrays])
