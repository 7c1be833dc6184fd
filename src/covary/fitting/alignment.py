"""Reorder and sign-flip the modes of resamples, so that they correspond to the full fit's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt
from covary.backend.devices import copy_to_device_of
from covary.fitting.engine import FitOptions, Output, SampleSource, fit_batch
from covary.fitting.mode_arrays import (
    CORRELATION,
    IS_DEGENERATE,
    METRIC_TERMS,
    QUANTITIES,
    SINGULAR_VALUE,
    ModeArrays,
    StreamedArray,
)
from covary.fitting.protocol import is_batch_model
from covary.fitting.wrappers import get_final_estimator
from covary.samples.draws import DrawBatch, Masks
from covary.solvers.mode_matching import compute_congruence, match_modes


class AlignedModes(NamedTuple):
    """A batch of fits, aligned to a reference."""

    order: NDArray[np.intp]
    """(batch, modes): the index that each mode of the reference had in each fit."""
    is_degenerate: Masks
    arrays: ModeArrays
    """The reference's quantities. Those of a wide view are `StreamedArray`s."""
    singular_values: Floats
    """(batch, at least modes), in each fit's order and not the reference's."""


def match_to_targets(arrays: ModeArrays, targets: ModeArrays) -> tuple[NDArray[np.intp], Floats]:
    """Return (batch, modes) twice: the index and the sign of each target mode in each fit."""
    return match_modes([arrays[key] for key in targets], list(targets.values()))


def _match_signs(arrays: ModeArrays, targets: ModeArrays) -> tuple[NDArray[np.intp], Floats]:
    """Return `match_to_targets` for modes that keep their order."""
    congruences = np.sum([compute_congruence(arrays[k], x) for k, x in targets.items()], axis=0)
    return np.indices(congruences.shape)[1], np.where(congruences < 0, -1.0, 1.0)


def align_modes(source: SampleSource, draws: DrawBatch, targets: ModeArrays) -> AlignedModes:
    """Fit bootstrap samples with the model's extra modes, and align them to the full fit.

    `targets` come from `source.build_matching_targets`.
    """
    mode_count = source.mode_count + source.tags.extra_mode_count
    arrays = fit_batch(source, draws, FitOptions(Output.MODES, mode_count, True))
    arrays = _convert_to_fitted_metric(arrays, source.fitted_shrinkages)
    order, signs = (_match_signs if source.has_fixed_order else match_to_targets)(arrays, targets)
    selection = signs[..., None] * (order[..., None] == np.arange(arrays[CORRELATION].shape[1]))

    def reorder_modes(values: Floats) -> Floats:
        return (copy_to_device_of(selection, values) @ values.mT).mT

    aligned = {
        key: _map_array(values, reorder_modes)
        for key, values in arrays.items()
        if key[0] in QUANTITIES
    }
    aligned[CORRELATION] = np.take_along_axis(arrays[CORRELATION], order, axis=1)[:, None]
    # A subject who is drawn twice adds no degree of freedom, so ranks miss some degenerate fits.
    is_perfect = arrays[CORRELATION][:, 0] > 1 - 1e-9
    is_degenerate = arrays[IS_DEGENERATE] | is_perfect & _has_unregularized_view(source)
    return AlignedModes(order, is_degenerate, aligned, arrays[SINGULAR_VALUE])


def _convert_to_fitted_metric(arrays: ModeArrays, shrinkages: Mapping[str, Any]) -> ModeArrays:
    """Rescale the weights that resamples chose a shrinkage for, to norm 1 under `shrinkages`.

    The shrinkage sets the length of the weights and the unit of the singular values. A different
    choice would otherwise widen the intervals and tie the modes, even if no direction changed.
    """
    arrays = dict(arrays)
    for view in [view for quantity, view in arrays if quantity == METRIC_TERMS]:
        variances, squared_lengths = arrays.pop((METRIC_TERMS, view)).swapaxes(0, 1)
        squares = (1 - shrinkages[view]) * variances + shrinkages[view] * squared_lengths
        factors = compute_inverse_sqrt(squares, squares > 0)
        arrays[SINGULAR_VALUE] = arrays[SINGULAR_VALUE] * factors
        arrays["weight", view] = _map_array(
            arrays["weight", view], partial(np.multiply, factors[:, None])
        )
    return arrays


def _map_array(values: Array, function: Callable[[Floats], Floats]) -> Array:
    return values.map_factors(function) if isinstance(values, StreamedArray) else function(values)


def _has_unregularized_view(source: SampleSource) -> bool:
    estimator = get_final_estimator(source.model)
    return is_batch_model(estimator) and 0 in estimator.get_shrinkages(source.data.names).values()
