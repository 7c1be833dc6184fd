"""Networks in PyTorch, which serves custom networks and devices other than the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.validation import import_optional
from covary.solvers.deep.perceptron import get_layers
from covary.solvers.deep.training import (
    ADAM_EPSILON,
    FIRST_MOMENT_DECAY,
    SECOND_MOMENT_DECAY,
    NetworkState,
    TrainingOptions,
)

_CHUNK_ROW_COUNT = 2**14
_RANDOM_STATE_LOCK = Lock()


def import_torch() -> Any:
    """Return the `torch` module, or raise an error with the installation command."""
    return import_optional(
        "torch", "deep", "DeepCCA needs PyTorch for networks or a device. To install it"
    )


@contextmanager
def seed_torch(seed: int) -> Iterator[None]:
    """Seed PyTorch's global random state, and keep other threads' fits from using it."""
    torch = import_torch()
    with _RANDOM_STATE_LOCK, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed % 2**63)
        yield


def build_torch_perceptron(state: NetworkState) -> Any:
    """Return the default network as a module with the weights of `state`."""
    torch, modules = import_torch(), []
    for weights, _ in get_layers(state):
        modules += [torch.nn.utils.skip_init(torch.nn.Linear, *weights.shape), torch.nn.SiLU()]
    return load_state(torch.nn.Sequential(*modules[:-1]), state)


def load_state(network: Any, state: NetworkState) -> Any:
    """Copy `state` into `network`, and return `network`."""
    network.load_state_dict({name: import_torch().tensor(value) for name, value in state.items()})
    return network


def apply_network(network: Any, values: Any) -> Any:
    """Return the outputs (subjects, outputs) of `network`, without dropout or gradients."""
    with import_torch().no_grad():
        return import_torch().cat(
            [network.eval()(chunk) for chunk in values.split(_CHUNK_ROW_COUNT)]
        )


class _AdamW:
    """PyTorch's functional AdamW. Its optimizer class imports the compiler, which takes seconds."""

    def __init__(self, parameters: Sequence[Any], settings: TrainingOptions) -> None:
        torch, self._settings = import_torch(), settings
        for parameter in parameters:  # a custom network may arrive with gradients
            parameter.grad = None
        # Each parameter, its two gradient moments, and its step count.
        self._states = [
            (x, torch.zeros_like(x), torch.zeros_like(x), x.new_zeros(())) for x in parameters
        ]

    def take_step(self, loss: Any) -> None:
        """Update the parameters on which `loss` depends."""
        from torch.optim.adamw import adamw

        loss.backward()
        states = [state for state in self._states if state[0].grad is not None]
        parameters, first_moments, second_moments, step_counts = map(
            list, zip(*states, strict=True)
        )
        with import_torch().no_grad():
            adamw(
                parameters,
                [parameter.grad for parameter in parameters],
                first_moments,
                second_moments,
                [],
                step_counts,
                fused=True,
                amsgrad=False,
                beta1=FIRST_MOMENT_DECAY,
                beta2=SECOND_MOMENT_DECAY,
                lr=self._settings.learning_rate,
                weight_decay=self._settings.weight_decay,
                eps=ADAM_EPSILON,
                maximize=False,
            )
        for parameter in parameters:
            parameter.grad = None


class TorchNetworkSet:
    """A `NetworkSet` that trains `networks` in place on `device`, by automatic differentiation."""

    def __init__(
        self,
        networks: Sequence[Any],
        tables: Sequence[Floats],
        settings: TrainingOptions,
        device: Any,
    ) -> None:
        torch = import_torch()
        self._networks = torch.nn.ModuleList(networks).to(device)
        self._tables = [torch.as_tensor(x, dtype=torch.float32, device=device) for x in tables]
        parameters = [x for x in self._networks.parameters() if x.requires_grad]
        if not parameters:
            raise InputError("The networks have no trainable parameters.")
        self._optimizer = _AdamW(parameters, settings)
        self._averaged_networks = deepcopy(self._networks.train())
        self._tensor_pairs = [
            (average, current)
            for average, current in zip(
                self._averaged_networks.state_dict().values(),
                self._networks.state_dict().values(),
                strict=True,
            )
            if average.is_floating_point()
        ]

    def run_forward_pass(self, rows: NDArray[np.intp]) -> list[Floats]:
        indices = import_torch().as_tensor(rows, device=self._tables[0].device)
        self._outputs = [
            network(table.index_select(0, indices))
            for network, table in zip(self._networks, self._tables, strict=True)
        ]
        return [outputs.detach().cpu().numpy() for outputs in self._outputs]

    def update_weights(self, loss_gradients: Sequence[Floats], averaging_weight: float) -> None:
        pairs = zip(self._outputs, loss_gradients, strict=True)
        self._optimizer.take_step(sum((x * x.new_tensor(gradient)).sum() for x, gradient in pairs))
        for average, current in self._tensor_pairs:
            average.lerp_(current, averaging_weight)

    def compute_averaged_outputs(self, rows: NDArray[np.intp]) -> list[Floats]:
        return [
            apply_network(network, table[rows]).cpu().numpy()
            for network, table in zip(self._averaged_networks, self._tables, strict=True)
        ]

    def copy_averaged_states(self) -> list[NetworkState]:
        return [
            {name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}
            for network in self._averaged_networks
        ]
