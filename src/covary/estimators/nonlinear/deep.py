"""Deep CCA."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.backend.devices import get_torch_device
from covary.core.citations.bibliography import format_citation
from covary.core.diagnostics import is_inside_resample, skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_enumeration
from covary.core.seeds import RandomState, resolve_seed
from covary.core.tags import ModelTags, StatisticKind
from covary.core.validation import validate_count, validate_nonnegative
from covary.data.per_view import broadcast_to_views
from covary.data.views import Views
from covary.estimators.multiview.problem import MultiviewProblem
from covary.estimators.nonlinear.base import NonlinearModel, build_confound_bases
from covary.estimators.unsaved_function import UnsavedFunction
from covary.linalg.regression import residualize_columns
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample
from covary.resampling.splits import SplitSampler
from covary.solvers.deep import torch_networks
from covary.solvers.deep.perceptron import PerceptronSet, apply_perceptron, initialize_perceptron
from covary.solvers.deep.training import NetworkSet, TrainingOptions, train_networks
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.subspace import solve_projected_problem

_MIN_SUBJECT_COUNT, _MAX_LAYER_WIDTH, _MAX_OUTPUT_COUNT, _VARIANCE_FLOOR = 30, 8_192, 64, 1e-6


class DeepCCA(NonlinearModel):
    """CCA of two or more views through a neural network for each.

    Training stops when the validation score stops improving. It needs hundreds of subjects;
    with fewer than a few thousand, `KernelCCA` is usually as good, and quicker.

    Parameters
    ----------
    n_components : int
    hidden : list of int, or a dict of these by view
        The widths of the default network's layers. An empty list makes a view linear.
    networks : dict of view -> torch.nn.Module, or None
        Custom networks, from preprocessed features to at least `n_components` outputs. Copies are
        trained. A model file holds their weights but no code, so set them again after `load`.
        They need covary[deep].
    validation_size : float
        The fraction of the subjects that is held out for early stopping. Groups are not split.
    patience : int
        Training stops after this number of checks without a better validation score.
    max_epochs, batch_size, learning_rate, weight_decay
        Of AdamW. The decay is by default 1,000 over the number of subjects, and at most 2.
    device : str
        "cpu", or a PyTorch device such as "cuda", which needs covary[deep].
    connections, random_state, prepare
        As for `MultisetCCA`.

    Attributes
    ----------
    history_ : series, by epoch
        The sum of the squared canonical correlations in the validation rows.
    """

    convergence_hint = "Raise max_epochs."
    method_name = "deep canonical correlation analysis"
    method_references = ("andrew2013",)
    citation_prefix = "adapted from"

    def __init__(
        self,
        n_components: int = 1,
        *,
        hidden: Any = (128, 128),
        networks: Mapping[str, Any] | None = None,
        validation_size: float = 0.15,
        patience: int = 10,
        max_epochs: int = 1_000,
        batch_size: int = 256,
        learning_rate: float = 0.02,
        weight_decay: float | None = None,
        device: str = "cpu",
        connections: Any = None,
        random_state: RandomState = 0,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.hidden = hidden
        self.networks = networks
        self.validation_size = validation_size
        self.patience = patience
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.device = device
        self.connections = connections
        self.random_state = random_state
        self.prepare = prepare

    def get_layer_widths(self, views: list[str]) -> dict[str, list[int]]:
        """Return by view the validated widths of the hidden layers."""
        settings = broadcast_to_views("hidden", self.hidden, views, DeepCCA().hidden)
        lists = {
            v: widths if isinstance(widths, Sequence) else [widths]
            for v, widths in settings.items()
        }
        return {
            v: [validate_count("hidden", w, maximum=_MAX_LAYER_WIDTH) for w in widths]
            for v, widths in lists.items()
        }

    def _get_custom_networks(self, views: list[str]) -> dict[str, Any]:
        if not isinstance(self.networks, Mapping | None):
            raise InputError("networks must be a dict by view, as in {'brain': module}.")
        return broadcast_to_views("networks", self.networks, views)

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(),
            max_refit_count=20,
            null_statistic=StatisticKind.HELD_OUT,
            prewhitens_scores=True,
        )

    def _get_max_mode_count(self, ranks: Mapping[str, int]) -> int:
        return _MAX_OUTPUT_COUNT

    def _requires_torch(self) -> bool:
        return bool(self.networks) or str(self.device) != "cpu"

    def _build_training_options(self, subject_count: int = 1) -> TrainingOptions:
        if not (isinstance(self.validation_size, float) and 0 < self.validation_size < 1):
            raise InputError(f"validation_size must be a fraction, not {self.validation_size!r}.")
        decay = min(2, 1_000 / subject_count) if self.weight_decay is None else self.weight_decay
        return TrainingOptions(
            validate_count(
                "batch_size", self.batch_size, minimum=2 * self._get_requested_mode_count() + 2
            ),
            validate_nonnegative("learning_rate", self.learning_rate),
            validate_nonnegative("weight_decay", decay),
            validate_count("max_epochs", self.max_epochs),
            validate_count("patience", self.patience),
        )

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        self.get_layer_widths(views)
        self._build_training_options()
        custom_networks = self._get_custom_networks(views)
        if self._requires_torch():
            torch_networks.import_torch()
            get_torch_device(str(self.device))
            for view, network in custom_networks.items():
                _check_network(network, view)

    def _draw_validation_mask(self, data: Views, seed: int) -> Any:
        _check_subject_count(data)
        if len(data) < _MIN_SUBJECT_COUNT or len(data.get_group_strata()) < 2:
            return np.arange(len(data)) % 2 == 0
        return SplitSampler(data, self.validation_size, seed, allow_larger_test=True).draw_batch(
            range(1)
        )[0]

    def _build_networks(
        self,
        tables: Mapping[str, Floats],
        problem: MultiviewProblem,
        settings: TrainingOptions,
        rng: np.random.Generator,
    ) -> NetworkSet:
        custom, inputs = self._get_custom_networks(list(tables)), list(tables.values())
        states = {
            view: initialize_perceptron([tables[view].shape[1], *widths, problem.mode_count], rng)
            for view, widths in self.get_layer_widths(list(tables)).items()
            if custom[view] is None
        }
        if not self._requires_torch():
            return PerceptronSet(list(states.values()), inputs, settings)
        modules = [
            torch_networks.build_torch_perceptron(states[view])
            if view in states
            else _validate_network_shape(deepcopy(custom[view]), table, problem.mode_count, view)
            for view, table in tables.items()
        ]
        device = get_torch_device(str(self.device))
        return torch_networks.TorchNetworkSet(modules, inputs, settings, device)

    def _fit_functions(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        views = layout.data.names
        seed = resolve_seed(self.random_state)
        rng = np.random.default_rng(seed)
        bases = build_confound_bases(layout)
        custom = self._get_custom_networks(views)
        # Components and unscaled features keep their proportions, in units that suit a network.
        self._input_scale_factors = {
            v: 1 / (np.sqrt(np.mean(t**2)) or 1.0)
            for v, t in zip(views, problem.tables, strict=True)
        }
        tables = [
            table * factor
            for table, factor in zip(
                problem.tables, self._input_scale_factors.values(), strict=True
            )
        ]
        settings = self._build_training_options(len(layout))
        with torch_networks.seed_torch(seed) if self._requires_torch() else nullcontext():
            states, history, has_converged = train_networks(
                self._build_networks(dict(zip(views, tables, strict=True)), problem, settings, rng),
                bases,
                problem.graph.index_pairs,
                self._draw_validation_mask(layout.data, seed),
                settings,
                rng,
            )
        self.history_ = pd.Series(history).rename_axis("epoch")
        self._custom_views = [view for view in views if custom[view] is not None]
        self._network_parameters = dict(zip(views, states, strict=True))
        del self.shrinkage_
        outputs = list(map(self._compute_outputs, views, problem.tables))
        residuals = [residualize_columns(x, basis) for x, basis in zip(outputs, bases, strict=True)]
        residuals = [x / np.sqrt(max(1, len(x) - 1)) for x in residuals]
        covariances = {(i, j): residuals[i].T @ residuals[j] for i, j in problem.graph.index_pairs}
        values, _, weights = solve_projected_problem(
            [x.T @ x for x in residuals], covariances, problem.mode_count, _VARIANCE_FLOOR
        )
        self._output_weights = dict(zip(views, weights, strict=True))
        return MultiviewSolution(
            [a @ b for a, b in zip(outputs, weights, strict=True)], values, has_converged
        )

    def _compute_outputs(self, view: str, inputs: Floats) -> Floats:
        state, inputs = self._network_parameters[view], inputs * self._input_scale_factors[view]
        if view not in self._custom_views:
            return apply_perceptron(state, inputs, np.float32 if is_inside_resample() else float)
        torch = torch_networks.import_torch()
        template = self._get_custom_networks(list(self._network_parameters))[view]
        _check_network(template or UnsavedFunction(f"The network of {view!r}"), view)
        network = deepcopy(template).cpu().float()
        try:
            torch_networks.load_state(network, state)
        except RuntimeError as error:
            raise InputError(
                f"This is not the network that {view!r} was fitted with: {error}"
            ) from None
        return torch_networks.apply_network(network, torch.tensor(inputs).float()).double().numpy()

    def _evaluate_view(self, view: str, inputs: Floats, data: Views) -> Floats:
        return self._compute_outputs(view, inputs) @ self._output_weights[view]

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        for view, widths in self.get_layer_widths(data.names).items():
            layers = "hidden layers" if widths[1:] else "one hidden layer"
            kind = f"a perceptron with {layers} of {format_enumeration(widths)} units"
            kind = kind if widths else "linear"
            kind = "user-defined" if view in (self.networks or ()) else kind
            yield f"The network of {data.variables.get_name(view)} was {kind}."
        library = f" in PyTorch{format_citation('paszke2019')}" * self._requires_torch()
        yield (
            f"They were trained{library} to maximise the sum of "
            f"the squared canonical correlations, by AdamW{format_citation('loshchilov2019')} with "
            f"early stopping on a validation set of {self.validation_size:.0%} of the subjects."
        )


@skip_in_resample
def _check_subject_count(data: Views) -> None:
    if len(data) < _MIN_SUBJECT_COUNT:
        raise InputError(
            f"DeepCCA needs at least {_MIN_SUBJECT_COUNT} subjects, but got {len(data)}."
        )


def _check_network(network: Any, view: str) -> None:
    if isinstance(network, UnsavedFunction):
        network()
    if not isinstance(network, torch_networks.import_torch().nn.Module | None):
        raise InputError(f"The network of {view!r} must be a torch.nn.Module, not {network!r}.")


def _validate_network_shape(network: Any, table: Floats, mode_count: int, view: str) -> Any:
    """Return `network` on the CPU, if it accepts `table` and has at least `mode_count` outputs."""
    rows, network = torch_networks.import_torch().tensor(table[:3]).float(), network.cpu().float()
    try:
        shape = tuple(torch_networks.apply_network(network, rows).shape)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"The network of {view!r} fails on its {table.shape[1]:,} prepared features: {error}"
        ) from None
    if len(shape) != 2 or shape[1] < mode_count:
        raise InputError(
            f"The network of {view!r} must give subjects x at least {mode_count} outputs, but for "
            f"{len(rows)} subjects it gives {shape}."
        )
    return network
