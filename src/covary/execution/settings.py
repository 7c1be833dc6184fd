"""The resources of a run: cores, memory, a device and a checkpoint directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import joblib

from covary.backend.devices import HOST, Device, resolve_device
from covary.core.context_variables import set_context_variable
from covary.core.errors import InputError
from covary.core.memory import get_memory_limit, memory_budget, parse_bytes
from covary.execution.checkpoints import CheckpointStore

_CORE_COUNT_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NCPUS",
    "NSLOTS",
    "LSB_DJOB_NUMPROC",
)
_MAX_BATCH_BYTES = 16 * 2**20
"""The limit on the largest array of a batch."""
_MIN_BATCHES_PER_BUDGET = 128
"""The memory limit is at least this many times the largest array of a batch."""
_ARRAYS_PER_BATCH = 8
_DEVICE_BATCH_FACTOR = 16


@dataclass(frozen=True)
class ExecutionSettings:
    """The limits that accompany each task to the thread or machine that runs it."""

    core_count: int | None = None
    memory_bytes: int | None = None
    device: Device = HOST


_settings: ContextVar[ExecutionSettings] = ContextVar("settings", default=ExecutionSettings())  # noqa: B039 (frozen)
active_checkpoint_store: ContextVar[CheckpointStore | None] = ContextVar(
    "checkpoint_store", default=None
)


def get_settings() -> ExecutionSettings:
    """Return the settings of the current context."""
    return _settings.get()


@contextmanager
def use_settings(settings: ExecutionSettings) -> Iterator[None]:
    """Apply `settings` inside the block."""
    with (
        set_context_variable(_settings, settings),
        set_context_variable(memory_budget, settings.memory_bytes),
    ):
        yield


@contextmanager
def resources(
    *, memory: int | str | None = None, checkpoints: str | os.PathLike[str] | None = None
) -> Iterator[None]:
    """Set a memory budget or a checkpoint directory for inference functions in a `with` block.

    Parameters
    ----------
    memory : bytes, or text such as "8GB"
        An operation that needs more raises `InputError`, and batches shrink to fit. The default is
        the memory of the machine, the container or the job.
    checkpoints : directory
        A call with the same data, model, parameters and `random_state` resumes where an earlier one
        stopped. A call that requests more resamples reuses the completed ones.

    Examples
    --------
    >>> import covary, tempfile
    >>> data = covary.simulate(random_state=0).data
    >>> with tempfile.TemporaryDirectory() as directory, resources(checkpoints=directory):
    ...     short = covary.permutation_test(covary.CCA(), data, n_resamples=999, random_state=0)
    ...     long = covary.permutation_test(covary.CCA(), data, n_resamples=1999, random_state=0)
    >>> bool((long.null[:768] == short.null[:768]).all())
    True
    """
    settings = (
        get_settings()
        if memory is None
        else replace(get_settings(), memory_bytes=parse_bytes(memory))
    )
    checkpoint_store = (
        active_checkpoint_store.get()
        if checkpoints is None
        else CheckpointStore(Path(checkpoints).expanduser())
    )
    with use_settings(settings), set_context_variable(active_checkpoint_store, checkpoint_store):
        yield


def resolve_settings(n_jobs: int | None, device: Any) -> ExecutionSettings:
    """Return the current settings with an inference function's `n_jobs` and `device`."""
    settings = replace(get_settings(), core_count=resolve_core_count(n_jobs))
    return settings if device is None else replace(settings, device=resolve_device(device))


def get_device() -> Device:
    """Return the device of the batched engine in the current context."""
    return get_settings().device


def count_allocated_cores() -> int:
    """Return the number of cores that the machine, the container and the scheduler allow."""
    values = (os.environ.get(name, "") for name in _CORE_COUNT_VARIABLES)
    return min(
        [joblib.cpu_count(), *(int(value) for value in values if value.isdecimal() and int(value))]
    )


def resolve_core_count(n_jobs: int | None) -> int:
    """Return the thread count for `n_jobs`: -1 is all available cores, and -2 all but one."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs must be a number of cores, or -1 for all, not {n_jobs!r}.")
    max_count = get_settings().core_count or count_allocated_cores()
    requested_count = int(n_jobs or -1)
    if requested_count < 0:  # use the allocation, since a job and each of its loops resolve it
        requested_count = (
            max_count if requested_count == -1 else count_allocated_cores() + 1 + requested_count
        )
    max_concurrent_batches = get_memory_limit() // (2 * _ARRAYS_PER_BATCH * _compute_batch_bytes())
    return max(1, min(max_count, max_concurrent_batches, requested_count))


def _compute_batch_bytes() -> int:
    """Return a power of two, so that machines with similar memory use the same batch sizes."""
    return min(
        _MAX_BATCH_BYTES, 2 ** (get_memory_limit() // _MIN_BATCHES_PER_BUDGET).bit_length() // 2
    )


def choose_batch_size(bytes_per_resample: int, max_size: int, runs_on_device: bool = False) -> int:
    """Return the resamples per batch, from the data's shape and the memory but not the cores."""
    factor = _DEVICE_BATCH_FACTOR if runs_on_device and get_settings().device else 1
    return max(
        1, min(factor * max_size, factor * _compute_batch_bytes() // max(1, bytes_per_resample))
    )
