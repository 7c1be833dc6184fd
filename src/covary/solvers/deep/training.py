"""Train one network for each view, with early stopping on the validation correlation."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.solvers.deep.objective import ConfoundRegression, compute_score_gradients
from covary.solvers.links import Link

FIRST_MOMENT_DECAY, SECOND_MOMENT_DECAY, ADAM_EPSILON = 0.9, 0.999, 1e-8
_MIN_VALIDATION_INTERVAL, _MAX_VALIDATION_INTERVAL = 5, 100
_MIN_IMPROVEMENT, _AVERAGING_POWER = 5e-3, 8

type NetworkState = dict[str, NDArray[Any]]
"""One network's arrays, under the names of PyTorch's `state_dict`."""


class TrainingOptions(NamedTuple):
    """The training parameters. Validation runs once per epoch, but every 5 to 100 steps."""

    batch_size: int
    learning_rate: float
    weight_decay: float
    max_epochs: int
    patience: int


class NetworkSet(Protocol):
    """Each view's network with its inputs, its AdamW state and a running average of its weights.

    Averaging the weights removes the noise of the last steps.
    """

    def run_forward_pass(self, rows: NDArray[np.intp]) -> list[Floats]:
        """Return each network's outputs for `rows`, in training mode."""

    def update_weights(self, loss_gradients: Sequence[Floats], averaging_weight: float) -> None:
        """Take one AdamW step, and move the average by `averaging_weight` to the new weights.

        `loss_gradients` are with respect to the outputs of the last forward pass.
        """

    def compute_averaged_outputs(self, rows: NDArray[np.intp]) -> list[Floats]:
        """Return each network's outputs for `rows`, with the averaged weights."""

    def copy_averaged_states(self) -> list[NetworkState]:
        """Return a copy of each network's averaged weights."""


class TrainingResult(NamedTuple):
    """The averaged weights with the best validation score, and the validation scores by epoch."""

    states: list[NetworkState]
    history: dict[float, float]
    has_converged: bool


class _Minibatch(NamedTuple):
    rows: NDArray[np.intp]
    regressions: list[ConfoundRegression]


def _build_minibatch(rows: NDArray[np.intp], bases: Sequence[Floats]) -> _Minibatch:
    distinct_bases = {id(basis): basis for basis in bases}
    regressions = {key: ConfoundRegression(basis[rows]) for key, basis in distinct_bases.items()}
    return _Minibatch(rows, [regressions[id(basis)] for basis in bases])


def _iterate_minibatches(
    rows: NDArray[np.intp],
    bases: Sequence[Floats],
    steps_per_epoch: int,
    epoch_count: int,
    rng: np.random.Generator,
) -> Iterator[_Minibatch]:
    if steps_per_epoch == 1:
        return repeat(_build_minibatch(rows, bases), epoch_count)
    return (
        _build_minibatch(batch_rows, bases)
        for _ in range(epoch_count)
        for batch_rows in np.array_split(rng.permutation(rows), steps_per_epoch)
    )


def train_networks(
    networks: NetworkSet,
    bases: Sequence[Floats],
    links: Sequence[Link],
    validation_mask: NDArray[np.bool_],
    settings: TrainingOptions,
    rng: np.random.Generator,
) -> TrainingResult:
    """Train `networks` on the rows outside `validation_mask`. `bases` span the confounds."""
    train_rows = np.flatnonzero(~validation_mask)
    validation = _build_minibatch(np.flatnonzero(validation_mask), bases)
    batch_size = max(settings.batch_size, 4 * max(basis.shape[1] for basis in bases))
    steps_per_epoch = max(1, len(train_rows) // batch_size)
    validation_interval = min(
        max(steps_per_epoch, _MIN_VALIDATION_INTERVAL), _MAX_VALIDATION_INTERVAL
    )

    def compute_validation_score() -> float:
        outputs = networks.compute_averaged_outputs(validation.rows)
        return compute_score_gradients(outputs, validation.regressions, links)[0]

    history, best_states = {0.0: compute_validation_score()}, networks.copy_averaged_states()
    batches = _iterate_minibatches(train_rows, bases, steps_per_epoch, settings.max_epochs, rng)
    for step, (rows, regressions) in enumerate(batches, 1):
        gradients = compute_score_gradients(networks.run_forward_pass(rows), regressions, links)[1]
        networks.update_weights(
            [-gradient for gradient in gradients], _AVERAGING_POWER / (step + _AVERAGING_POWER - 1)
        )
        if step % validation_interval == 0 or step == steps_per_epoch * settings.max_epochs:
            history[step / steps_per_epoch] = compute_validation_score()
            scores = np.array(list(history.values()))
            if scores[-1] == scores.max():
                best_states = networks.copy_averaged_states()
            if np.any(scores[: -settings.patience] >= (1 - _MIN_IMPROVEMENT) * scores.max()):
                return TrainingResult(best_states, history, True)
    return TrainingResult(best_states, history, False)
