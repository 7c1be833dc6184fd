"""One view's bounds, structure and penalties in the sparse estimators."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Array, get_namespace, stack_padded
from covary.backend.devices import copy_to_device_of
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_enumeration
from covary.core.validation import validate_nonnegative
from covary.data.columns.labels import encode_labels
from covary.data.per_view import broadcast_to_views
from covary.fitting.protocol import TrainingBatch
from covary.preprocessing.preprocessed_view import PreprocessedView
from covary.samples.basis import build_indicators
from covary.samples.protocol import SampleBatch
from covary.samples.regression import Regression
from covary.solvers.ascent.penalties import (
    FusionPenalty,
    GroupLassoBound,
    LassoBound,
    NonNegativity,
    Penalty,
    SharedSupportBound,
)
from covary.solvers.ascent.problem import PenalizedView, compute_divisor

_MAX_FUSED_THRESHOLD = 0.8
"""The largest threshold under fusion, as a fraction of the largest weight.

A fused patch that exceeds the bound is retained, since only rounding errors could split it.
"""


@dataclass(frozen=True)
class ViewStructure:
    """Prior knowledge about the features of one view."""

    membership: csr_array | None = None
    """Features x groups."""
    laplacian: csr_array | None = None
    fusion: FusionPenalty | None = None
    within_group_weight: float = 0.0
    """The weight of the covariance within the labels' groups."""
    visits: NDArray[np.intp] | None = None
    """Column indices, with shape (visits, features)."""


class Bounds(NamedTuple):
    """One view's bounds, as fractions of √p. A fraction of 1 is no bound."""

    l1: float
    group: float = 1.0
    shared: float = 1.0


def validate_penalty_parameter(
    name: str, setting: Any, views: list[str], is_fraction: bool
) -> dict[str, float]:
    """Return by view a fraction in (0, 1] (default 1), or a non-negative weight (default 0)."""
    values = broadcast_to_views(name, setting, views, default=float(is_fraction))
    for value in values.values():
        if not is_fraction:
            validate_nonnegative(name, value)
        elif not (
            isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) <= 1
        ):
            raise InputError(f"{name} must be above 0 and at most 1, not {value!r}.")
    return {view: float(value) for view, value in values.items()}


def build_penalties(
    structure: ViewStructure, nonnegative: bool, candidate_bounds: list[Bounds]
) -> tuple[Penalty, ...]:
    """Return the penalties in the order in which their proximal maps compose."""
    l1, group, shared = np.array(candidate_bounds).T
    penalties: list[Penalty] = [structure.fusion] if structure.fusion else []
    penalties += [NonNegativity()] * nonnegative + [
        LassoBound(l1, max_threshold_fraction=_MAX_FUSED_THRESHOLD if structure.fusion else 1.0)
    ] * bool(l1.min() < 1)
    if structure.membership is not None and group.min() < 1:
        penalties.append(GroupLassoBound(group, structure.membership))
    return (*penalties, *[SharedSupportBound(shared)] * bool(shared.min() < 1))


def select_visits(values: Array, structure: ViewStructure) -> Array:
    """Convert (problems, 1, rows, columns) to (problems, visits, rows, features)."""
    if structure.visits is None:
        return values
    xp = get_namespace(values)
    columns = [copy_to_device_of(indices, values) for indices in structure.visits]
    return xp.concat([xp.take(values, indices, axis=-1) for indices in columns], axis=1)


def select_visit_covariances(
    covariances: Array, first: ViewStructure, second: ViewStructure
) -> Array:
    """Return (problems, visits, features of `first`, features of `second`), within each visit."""
    if first.visits is None or second.visits is None:
        return select_visits(select_visits(covariances[:, None, ...], second).mT, first).mT
    xp = get_namespace(covariances)
    indices = first.visits[:, :, None] * covariances.shape[-1] + second.visits[:, None]
    flat = xp.reshape(covariances, (covariances.shape[0], -1))
    selected = xp.take(flat, copy_to_device_of(indices.ravel(), flat), axis=1)
    return xp.reshape(selected, (-1, *indices.shape))


def stack_rows(view_samples: list[PreprocessedView], dtype: Any) -> Array:
    """Return (problems, 1, subjects, axes), from one preprocessed view for each problem."""
    xp = get_namespace(view_samples[0].rows)
    tables = [xp.astype(sample.rows, dtype, copy=False) for sample in view_samples]
    if len(tables) == 1:
        return tables[0][None, None, ...]
    return stack_padded(tables)[:, None, ...]


def _build_constant(values: Any, reference: Array) -> Array:
    """Return one value, or one for each problem, with the dtype and the device of `reference`."""
    constant = copy_to_device_of(np.reshape(values, (-1, 1, 1, 1)), reference)
    return get_namespace(reference).astype(constant, reference.dtype)


def _build_metric_terms(
    structure: ViewStructure, shrinkage: Any, label_covariances: Array | None, reference: Array
) -> tuple[Array, Array | None, tuple[tuple[Array, Array], ...]]:
    """Return the metric's ridge, any weight of the covariance, and its other factors.

    The covariance within the labels is the whole covariance minus that between the labels.
    """
    ridge, weight = _build_constant(shrinkage, reference), structure.within_group_weight
    fraction = 1 + weight - ridge if weight or np.min(shrinkage) < 1 else None
    if not weight:
        return ridge, fraction, ()
    return ridge, fraction, ((_build_constant(-weight, reference), label_covariances),)


def compute_label_covariances(train: TrainingBatch, sample: SampleBatch, view: str) -> Array | None:
    """Return (problems, 1, axes, columns): the covariances of any whitened labels with `view`."""
    if (block := train.layout.steps_by_view[view].label_indicators) is None:
        return None
    whitener = Regression.from_sample(sample, block).whitener
    return (whitener.mT @ sample.compute_covariance(block, view))[:, None, ...]


def compute_row_label_covariances(rows: Array, labels: pd.DataFrame | None) -> Array:
    """Return `compute_label_covariances` for `rows` that all have the same `labels`."""
    indicators = build_indicators(encode_labels(labels, "DiscriminantSparseCCA"))
    basis = indicators / np.sqrt(indicators.sum(axis=0) * compute_divisor(rows, None))
    return basis.T.astype(rows.dtype) @ rows


def build_moment_view(
    covariances: Array,
    structure: ViewStructure,
    penalties: tuple[Penalty, ...],
    shrinkage: Any,
    label_covariances: Array | None,
) -> PenalizedView:
    """Return the solver's input from a view's `covariances`, (problems, columns, columns)."""
    covariances = select_visit_covariances(covariances, structure, structure)
    ridge, fraction, factors = _build_metric_terms(
        structure, shrinkage, label_covariances, covariances
    )
    return PenalizedView(
        None,
        covariances.shape[-1],
        penalties,
        ridge,
        factors,
        structure.laplacian,
        covariance=covariances,
        covariance_fraction=fraction,
    )


def build_row_view(
    rows: Array,
    structure: ViewStructure,
    penalties: tuple[Penalty, ...],
    shrinkage: Any,
    label_covariances: Array | None,
    subject_counts: Array = None,
) -> PenalizedView:
    """Return the solver's input from a view's `rows`, (problems, 1, subjects, columns)."""
    rows = select_visits(rows, structure)
    ridge, fraction, factors = _build_metric_terms(structure, shrinkage, label_covariances, rows)
    if fraction is not None:
        factors = ((fraction / compute_divisor(rows, subject_counts), rows), *factors)
    return PenalizedView(rows, rows.shape[-1], penalties, ridge, factors, structure.laplacian)


def describe_terms(
    structure: ViewStructure, bounds: Bounds, nonnegative: bool, smoothness: float, shrinkage: float
) -> str:
    """Return one view's penalties and metric as a comma-separated list for the methods text."""
    terms = [
        structure.visits is not None and f"{len(structure.visits)} visits",
        nonnegative and "no negative weights",
        bounds.l1 < 1 and f"an L1 bound of {bounds.l1:.3g} √p",
        structure.membership is not None
        and f"a bound of {bounds.group:.3g} √p on "
        f"{format_count(structure.membership.shape[1], 'group')}",
        bounds.shared < 1 and f"a bound of {bounds.shared:.3g} √p over the visits together",
        structure.laplacian is not None and f"a graph penalty of {smoothness:.3g}",
        structure.fusion and f"a fused penalty of {structure.fusion.strength:.3g}",
        structure.within_group_weight
        and f"a weight of {structure.within_group_weight:.3g} on its covariance within the labels",
        f"a covariance shrunk by {shrinkage:.3g}"
        if shrinkage < 1
        else "the identity as its covariance",
    ]
    return format_enumeration(term for term in terms if isinstance(term, str))
