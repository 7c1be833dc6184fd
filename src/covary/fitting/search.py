"""Score a grid of candidate models on folds, sharing their preprocessing and solves."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from covary.backend.arrays import Floats
from covary.backend.devices import HOST, Device
from covary.core.errors import InputError
from covary.core.formatting import suggest_name
from covary.data.views import Views
from covary.execution import run_batches
from covary.fitting.linear_outputs import project_test_sample
from covary.fitting.protocol import BatchModel, Fit, Solution, TrainingBatch
from covary.fitting.scoring import HELD_OUT_CORRELATION, HeldOutVariates, score_batch
from covary.preprocessing.preprocessed_view import ViewPreprocessor
from covary.samples.row_batches import RowBatch
from covary.solvers.mode_matching import normalize_columns

_MAX_CANDIDATE_COUNT = 2_000
_MAX_FOLD_BATCH_VALUE_COUNT = 2**21
"""With more values in all folds together, parallel folds are faster than one batch."""
_STRUCTURED_PARAMETERS = ("groups", "graph", "bounds", "visits", "shapes")
"""A dict given for one of these replaces the model's value, instead of updating it by view."""


def expand_grid(grid: Any, model: Any) -> list[dict[str, Any]]:
    """Return every combination of the values in `grid`. Lists given by view are crossed too."""
    if not (isinstance(grid, Mapping) and grid):
        raise InputError(
            "The grid is a dict of parameter -> values, as in {'l1_bound': [0.2, 0.5]}."
        )
    valid_names = {
        *model.get_params(),
        *(f"prepare__{n}" for n in model.get_preprocessing().get_params()),
    }
    valid_names -= {"n_components", "connections"}  # they decide what is scored
    axes: dict[tuple[str, str | None], list[Any]] = {}
    for name, raw_values in grid.items():
        if name not in valid_names:
            hint = suggest_name(name, sorted(valid_names))
            raise InputError(f"{type(model).__name__} has no parameter {name!r} to tune. {hint}")
        for view, values in (
            raw_values.items() if isinstance(raw_values, Mapping) else [(None, raw_values)]
        ):
            if not (isinstance(values, list | tuple | range | np.ndarray) and len(values)):
                raise InputError(f"The grid needs a list of values for {name}, not {values!r}.")
            axes[name, view] = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if (count := prod(map(len, axes.values()))) > _MAX_CANDIDATE_COUNT:
        raise InputError(
            f"The grid has {count:,} combinations; the limit is {_MAX_CANDIDATE_COUNT:,}."
        )
    combinations = []
    for values in product(*axes.values()):
        combinations.append(combination := dict[str, Any]())
        for (name, view), value in zip(axes, values, strict=True):
            combination[name] = (
                value if view is None else {**combination.get(name, {}), view: value}
            )
    return combinations


def build_candidate[M: BatchModel](model: M, settings: Mapping[str, Any], views: list[str]) -> M:
    """Return a clone of `model` with `settings`. A view that they omit keeps the model's value."""
    candidate_model = clone(model)
    preprocessing = candidate_model.get_preprocessing().get_params()
    parameters = {f"prepare__{name}": value for name, value in preprocessing.items()}
    parameters |= candidate_model.get_params()
    for name, value in settings.items():
        if isinstance(value, Mapping) and name not in _STRUCTURED_PARAMETERS:
            default = parameters[name]
            defaults = default if isinstance(default, Mapping) else dict.fromkeys(views, default)
            value = {**defaults, **value}
        candidate_model.set_params(**{name: value})
    return candidate_model


class SearchScores(NamedTuple):
    """The scores of every candidate's first mode, for each variant of the data."""

    correlations: Floats
    """(data sets, folds, candidates), in the held-out subjects."""
    stability: Floats | None
    """(data sets, candidates): the mean absolute cosine between the folds' weights."""

    def select_best(self) -> Any:
        """Return (data sets,): the candidate with the highest correlation or, with `stability`, the
        one nearest to 1 in both.
        """
        mean = self.correlations.mean(axis=1)
        selection_scores = (
            mean if self.stability is None else -np.hypot(1 - mean, 1 - self.stability)
        )
        return (selection_scores >= selection_scores.max(axis=1, keepdims=True) - 1e-6).argmax(
            axis=1
        )


class Search:
    """A grid search on `data`, or on variants of it in which some views have other values."""

    def __init__(
        self,
        model: Any,
        settings: Sequence[Mapping[str, Any]],
        data: Views,
        folds: Sequence[Any],
        stability: bool,
        caches_views: bool,
        requested_device: Device = HOST,
    ) -> None:
        self.models = [build_candidate(model, combination, data.names) for combination in settings]
        self.settings, self._folds, self._stability = settings, folds, stability
        is_supported = requested_device and all(m.get_tags().supports_device for m in self.models)
        self.device = requested_device if is_supported else HOST
        self._links = model.get_connections(data.names)
        # Candidates share their preprocessing where they can, and then also the solves of swept
        # parameters.
        indices_by_preprocessing: dict[str, dict[str, list[int]]] = {}
        for index, combination in enumerate(settings):
            unswept = {
                name: value
                for name, value in combination.items()
                if name not in model.swept_parameters
            }
            steps = {
                n: v for n, v in unswept.items() if n.startswith("prepare") or n == "shrinkage"
            }
            indices_by_preprocessing.setdefault(repr(steps), {}).setdefault(
                repr(unswept), []
            ).append(index)
        self._index_groups = [list(groups.values()) for groups in indices_by_preprocessing.values()]
        self._caches_views = caches_views
        self._plans = []
        # A sweep has no inner folds, so a candidate that chooses its own shrinkage is refitted.
        can_sweep = model.swept_parameters and not any(
            candidate.list_cross_validated_views(data.names) for candidate in self.models
        )
        for index_groups in self._index_groups if can_sweep else ():
            first_model = self.models[index_groups[0][0]]
            sweeps = [
                (
                    indices,
                    self.models[indices[0]].build_sweep([self.models[n] for n in indices], data),
                )
                for indices in index_groups
            ]
            self._plans.append(
                (
                    [
                        ViewPreprocessor(first_model, data, fold, caches_views, self.device)
                        for fold in folds
                    ],
                    sweeps,
                )
            )

    def __call__(self, variants: Sequence[Views]) -> SearchScores:
        def score_fold(batch: range) -> tuple[Floats, dict[str, Floats]]:
            return (self._score_by_sweeps if self._plans else self._score_by_refits)(
                batch.start, variants
            )

        parts = None
        if len(variants) == 1 and not (self._caches_views or self.device) and self._plans:
            parts = self._score_fold_batch(variants[0])
        parts = parts or run_batches(score_fold, len(self._folds), 1, -1, "Tuning")
        correlations = np.stack([fold_correlations for fold_correlations, _ in parts], axis=1)
        stability = None
        if self._stability:
            fold_pairs, agreement = np.triu_indices(len(parts), 1), []
            for view in parts[0][1]:
                weights = normalize_columns(
                    np.stack([fold_weights[view] for _, fold_weights in parts], axis=-1)
                )
                agreement.append(np.abs(weights.mT @ weights)[..., *fold_pairs].mean(axis=-1))
            stability = np.mean(agreement, axis=0, dtype=float)
        return SearchScores(correlations, stability)

    def _allocate_outputs(self, variants: Sequence[Views]) -> tuple[Floats, dict[str, Any]]:
        """Return zeros for the correlations and, if `stability` needs them, for the weights."""
        shape, columns = (len(variants), len(self.models)), variants[0].columns
        weight_columns = columns if self._stability else {}
        return np.zeros(shape), {
            v: np.zeros((*shape, len(names)), np.float32) for v, names in weight_columns.items()
        }

    def _can_batch_folds(self, model: Any, data: Views) -> bool:
        """Return whether one layout of `data` serves all folds of a small search."""
        tags, preparation = model.get_tags(), model.get_preprocessing()
        if not tags.supports_row_batches or tags.requires_rows or data.is_time_series:
            return False
        width = max(data.shape[1], len(self.models) ** 2 // len(data))
        parameters = preparation.resolve_view_parameters(data.names).values()
        return bool(
            len(self._folds) * len(data) * width <= _MAX_FOLD_BATCH_VALUE_COUNT
            and (data.terms is not None or not data.confounds)
            and preparation.can_use_moments(data)
            and all(item.distribution is None and item.pca is None for item in parameters)
            and "auto" not in model.get_shrinkages(data.names).values()
        )

    def _score_fold_batch(self, data: Views) -> list[tuple[Floats, dict[str, Floats]]] | None:
        """Return the scores of all folds from one batch of rows, or None if that is not valid."""
        first_models = [self.models[groups[0][0]] for groups in self._index_groups]
        if not all(self._can_batch_folds(model, data) for model in first_models):
            return None
        parts = [self._allocate_outputs([data]) for _ in self._folds]
        train_counts, test_counts = (
            np.array([np.bincount(rows, minlength=len(data)) for rows in side])
            for side in zip(*self._folds, strict=True)
        )
        for model, groups in zip(first_models, self._index_groups, strict=True):
            layout, shrinkages = model.build_layout(data), model.get_shrinkages(data.names)
            if layout.absorbed:
                return None
            sample = RowBatch.from_counts(layout.blocks, train_counts)
            prepared = model.preprocess_batch(sample, layout, shrinkages)
            if prepared.is_ill_conditioned.any():
                return None
            train = TrainingBatch(layout, prepared, 1, shrinkages)
            for indices in groups:  # the candidates take the axis of the modes
                candidates = [self.models[index] for index in indices]
                weights = candidates[0].build_batch_sweep(candidates, data)(train)
                fit = Fit(train, Solution({view: w.mT for view, w in weights.items()}))
                test_sample = RowBatch.from_counts(layout.blocks, test_counts)
                variates = project_test_sample(fit, test_sample, data.has_drifting_confounds)
                scores = score_batch(variates, self._links)[HELD_OUT_CORRELATION]
                for fold, (correlations, fold_weights) in enumerate(parts):
                    correlations[0, indices] = scores[fold]
                    for view, target in fold_weights.items():
                        target[0, indices] = weights[view][fold]
        return parts

    def _score_by_sweeps(
        self, fold: int, variants: Sequence[Views]
    ) -> tuple[Floats, dict[str, Any]]:
        correlations, weights = self._allocate_outputs(variants)
        for preparers, sweeps in self._plans:
            samples = preparers[fold].preprocess_variants(variants)
            for indices, sweep in sweeps:
                swept_weights = sweep(samples)
                for variant_index, sample in enumerate(samples):
                    coefficients = {
                        v: swept_weights[v][variant_index].T[: s.rows.shape[1]]
                        for v, s in sample.items()
                    }
                    scores = {
                        view: table.test_rows @ coefficients[view] for view, table in sample.items()
                    }
                    unseen = {view: table.unseen_confounds for view, table in sample.items()}
                    arrays = score_batch(HeldOutVariates.from_rows(scores, unseen), self._links)
                    correlations[variant_index, indices] = arrays[HELD_OUT_CORRELATION][0]
                    for view, target in weights.items():
                        target[variant_index, indices] = (
                            sample[view].transform.axes.map_to_features(coefficients[view]).T
                        )
        return correlations, weights

    def _score_by_refits(
        self, fold: int, variants: Sequence[Views]
    ) -> tuple[Floats, dict[str, Any]]:
        correlations, weights = self._allocate_outputs(variants)
        for variant_index, data in enumerate(variants):
            train_data, test_data = (data[rows] for rows in self._folds[fold])
            for index, model in enumerate(self.models):
                fitted_model = clone(model).set_params(n_components=1).fit(train_data)
                correlations[variant_index, index] = fitted_model.correlate(test_data)[0]
                for view, target in weights.items():
                    target[variant_index, index] = fitted_model.weights_[view][1]
        return correlations, weights
