"""`fit_batch`, which fits a model to a batch of resamples from any `SampleSource`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, Protocol

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.backend.devices import HOST, Device, copy_to_device_of
from covary.core.diagnostics import emit_warning, resample_context
from covary.core.memory import check_memory
from covary.core.tags import ModelTags
from covary.core.validation import validate_count
from covary.data.connections import ConnectionGraph
from covary.data.views import Views
from covary.execution.settings import get_device
from covary.fitting.mode_arrays import (
    ModeArrays,
    concatenate_arrays,
    select_matching_targets,
    stack_arrays,
)
from covary.fitting.scoring import HeldOutVariates, SplitVariates, score_batch
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.samples.draws import DrawBatch, Masks

_COSTLY_RESAMPLE_COUNT = 100


class Output(Flag):
    """The quantities that `fit_batch` can return, besides `IS_DEGENERATE`."""

    HELD_OUT = auto()
    """The statistics of `score_batch` in each resample's test subjects."""
    LOADINGS = auto()
    WEIGHTS = auto()
    PREPROCESSED_WEIGHTS = auto()
    """Weights on the resample's preprocessed features, whatever the units of `weights_`."""
    CORRELATIONS = auto()
    """The training correlations, and the singular values."""
    CROSS_LOADINGS = auto()
    VARIATE_CORRELATIONS = auto()
    """The correlations between the modes of each view."""
    VARIATES = auto()
    """The scores of all subjects, which may still contain the effects of confounds."""
    SPLIT_VARIATES = auto()
    """Instead of `VARIATES`, for splits of subjects who have all confounds: scores without them."""
    LEFT_OUT_VARIATES = auto()
    """For a marker, the score of each training control in the fit without that control."""
    MODES = LOADINGS | WEIGHTS | CORRELATIONS | CROSS_LOADINGS


@dataclass(frozen=True)
class FitOptions:
    """What to compute for each resample."""

    outputs: Output
    mode_count: int | None = None
    """By default, the number of modes of the fit to all subjects."""
    allows_streaming: bool = False
    """Whether `QUANTITIES` may stay on the device, and those of a wide view be `StreamedArray`s."""
    derives_loadings: bool = False
    """Whether a clone's training outputs come from `derive_loadings`, which serves any model."""
    allows_rotation: bool = False
    """For the loadings of split halves: whether only the inner products within a split matter."""
    select_arrays: Callable[[ModeArrays], ModeArrays] = dict
    """It reduces the outputs of some resamples, before they are joined with the others."""


class Fits(ABC):
    """The fits to some consecutive resamples of a batch."""

    variant_index: int = 0
    """A source that alternates between variants sets this, by which `fit_batch` orders them."""

    @abstractmethod
    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        """Return `IS_DEGENERATE` and the training outputs of `options`, with a batch axis."""

    def iterate_test_variates(self) -> Iterable[HeldOutVariates]:
        """Yield the variates of any test subjects, for one resample or for several at a time."""
        return ()

    def iterate_split_variates(self) -> Iterable[SplitVariates]:
        """Yield the variates of each resample's training and test subjects."""
        raise NotImplementedError

    def iterate_refits(self) -> Iterator[tuple[int, "Fits"]]:
        """Yield the index of each ill-conditioned resample, with a fit to its rows."""
        return iter(())


class FitSource[Draws](Protocol):
    """What `fit_batch` requires of a storage."""

    connections: ConnectionGraph

    def iterate_fits(self, draws: Draws, options: FitOptions) -> Iterator[Fits]:
        """Preprocess and solve the resamples of `draws`."""


class SampleSource(ABC):
    """A model with its data in one storage. `select_source` chooses the storage.

    The storage affects speed and rounding, but never the statistical procedure: all preprocessing
    is fitted again in every resample.
    """

    model: Any
    data: Views
    connections: ConnectionGraph
    tags: ModelTags
    mode_count: int
    max_mode_count: int
    """The number of modes that the dimensions of the views allow."""
    fitted_shrinkages: Mapping[str, Any]
    """By view, the shrinkage of the fit to all subjects, as a number."""
    batch_size: int
    is_costly: bool
    """Whether resamples are slow, so that there are fewer by default."""
    device: Device = HOST
    flip_batch_size: int = 0
    """The `FlippedVariants` of a batch, if they are fitted without building their rows."""
    scores_on_moments: bool = False
    """Whether the held-out scores of all variants of a batch come from one solve of moments."""
    is_streamed: bool = False
    """Whether the weights and loadings of a view can be `StreamedArray`s."""
    batches_per_task: int = 1
    """The batches that one task should sum before it returns, if its sums are large."""
    held_out_correlations: tuple[Hashable, Floats] | None = None
    """The `sequence_id` of the last scored random splits, and their (splits, modes) values."""

    @property
    def has_fixed_order(self) -> bool:
        """Whether its modes are the components for a single target, which cannot swap or tie."""
        return self.tags.predicts_targets and self.max_mode_count == 1

    @property
    def streaming_batch_size(self) -> int:
        """The batch size for outputs that hold no complete array of a wide view."""
        return self.batch_size

    @property
    @abstractmethod
    def singular_values(self) -> Floats:
        """Those of the fit to all subjects, with more than `mode_count` if the data have more."""

    @abstractmethod
    def get_full_fit_arrays(self) -> ModeArrays:
        """Return the weights, loadings, cross-loadings and correlations of all subjects."""

    @abstractmethod
    def get_features(self) -> Views:
        """Return the data on the scale that the model relates, such as ranks."""

    @abstractmethod
    def iterate_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        """Preprocess and solve the resamples of `draws`, in order."""

    def get_feature_names(self) -> dict[str, pd.Index]:
        """Return by view the names of the rows of the weights and loadings."""
        return self.data.columns

    def build_matching_targets(self, reference: ModeArrays) -> ModeArrays:
        """Return the arrays to which `match_to_targets` compares streamed outputs."""
        return select_matching_targets(reference)

    def resolve_resample_count(
        self, requested_count: int | None, default_count: int = 1_000, bytes_per_mode: int = 48
    ) -> int:
        """Return the validated `requested_count`, or a default that is lower for costly fits."""
        if requested_count is None:
            limit = self.tags.max_refit_count or _COSTLY_RESAMPLE_COUNT
            return min(default_count, limit) if self.is_costly else default_count
        count = validate_count(
            "The number of resamples", requested_count, maximum=MAX_RESAMPLE_COUNT
        )
        work = f"{count:,} resamples of {self.mode_count:,} modes"
        check_memory(count * self.mode_count * bytes_per_mode, work, "Ask for fewer of either.")
        return count


def fit_batch[Draws](source: FitSource[Draws], draws: Draws, options: FitOptions) -> ModeArrays:
    """Fit the model of `source` to each resample in `draws`, and return the requested outputs.

    Every array has one leading entry for each variant and draw, and is on the host unless `options`
    allow streaming. A resample whose moments are ill-conditioned is fitted again from its rows.
    """
    with resample_context():  # a resample's fit neither warns nor raises for degenerate data
        parts = [
            (fits.variant_index, _evaluate_fits(fits, source.connections, options))
            for fits in source.iterate_fits(draws, options)
        ]
    return concatenate_arrays([arrays for _, arrays in sorted(parts, key=lambda part: part[0])])


def _evaluate_fits(fits: Fits, links: ConnectionGraph, options: FitOptions) -> ModeArrays:
    arrays = fits.compute_mode_arrays(options)
    if Output.HELD_OUT in options.outputs:
        scores = [score_batch(variates, links) for variates in fits.iterate_test_variates()]
        arrays |= concatenate_arrays(scores)
    if Output.SPLIT_VARIATES in options.outputs:
        arrays |= stack_arrays(split.join_rows() for split in fits.iterate_split_variates())
    arrays = options.select_arrays(arrays)
    for index, refit in fits.iterate_refits():
        for key, values in _evaluate_fits(refit, links, options).items():
            arrays[key][index, ...] = copy_to_device_of(values[0, ...], arrays[key])
    return arrays


def warn_if_on_host(used_device: Device) -> None:
    """Warn if the user requested a device and the resamples ran on the CPU."""
    if get_device() and not used_device:
        emit_warning(
            f"Some resamples ran on the CPU. The device {get_device().name!r} serves CCA, PLS, "
            "ridge CCA and sparse CCA of complete data, without ranks, automatic shrinkage or "
            "tuning inside a resample."
        )


def count_degenerate_fits(is_degenerate: Masks, resample_name: str) -> int:
    """Return the number of fits that had too few subjects for CCA, and warn if there are any."""
    if count := int(np.count_nonzero(is_degenerate)):
        emit_warning(
            f"In {count:,} of {len(is_degenerate):,} {resample_name} there were too few subjects "
            "for CCA, and the minimum-norm solution was used. Ridge CCA, PCA or PLS would suit "
            "better."
        )
    return count
