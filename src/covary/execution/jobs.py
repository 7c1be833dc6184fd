"""One call of an inference function: its cores, its device and the keys of its checkpoints."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property, wraps
from math import prod
from typing import Any

import numpy as np

from covary.core.context_variables import set_context_variable
from covary.core.diagnostics import emit_warning, is_inside_resample
from covary.core.memory import retain_freed_memory
from covary.core.seeds import resolve_seed
from covary.core.version import __version__
from covary.execution.blas_threads import limit_threads
from covary.execution.checkpoints import Checkpoint
from covary.execution.fingerprints import FINGERPRINT_ERRORS, DigestCache, compute_fingerprint
from covary.execution.settings import (
    active_checkpoint_store,
    get_settings,
    resolve_settings,
    use_settings,
)

_COUNT_PARAMETERS = ("n_resamples", "n_permutations")
_MIN_THREADED_VALUE_COUNT = 3_000_000
"""Smaller data are set up on one BLAS thread. Idle BLAS threads spin for about 0.1 s, which slows
the resamples that follow by more than the set-up gains."""


class _Job:
    def __init__(self, identity: Any, counts: Any, digests: DigestCache) -> None:
        self.identity, self._counts, self.digests = identity, counts, digests
        self._loop_counts = Counter[str]()

    @cached_property
    def _job_key(self) -> str | None:
        try:
            environment = (__version__, np.__version__, get_settings().device.name)
            return compute_fingerprint((environment, self.identity), self.digests)
        except FINGERPRINT_ERRORS:
            emit_warning(
                "Checkpoints are disabled, because the model contains an object that cannot be "
                "pickled."
            )
            return None

    def create_loop_key(self, label: str, batch_size: int, is_prefix_stable: bool) -> str | None:
        self._loop_counts[label] += 1
        loop_identity = (
            self._job_key,
            label,
            self._loop_counts[label],
            batch_size,
            None if is_prefix_stable else self._counts,
        )
        return self._job_key and compute_fingerprint(loop_identity, self.digests)


_current_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def run_as_job(
    identity: Any, counts: Any, n_jobs: int | None, device: Any = None
) -> Iterator[None]:
    """Run the block with the cores and device of one job.

    `identity` must hold all that determines each resample, and `counts` the resample counts.
    An `identity` of None disables checkpoints.
    """
    settings, outer_job = resolve_settings(n_jobs, device), _current_job.get()
    inner_job = _Job(identity, counts, outer_job.digests if outer_job else {})
    with (
        use_settings(settings),
        set_context_variable(_current_job, inner_job),
        limit_threads(settings.core_count or 1),
    ):
        yield


def open_checkpoint(label: str, batch_size: int, is_prefix_stable: bool) -> Checkpoint | None:
    """Return the checkpoint of the current job's next loop, or None if checkpoints are off."""
    current_job, checkpoint_store = _current_job.get(), active_checkpoint_store.get()
    if current_job is None or current_job.identity is None:
        return None
    if checkpoint_store is None or is_inside_resample():
        return None
    key = current_job.create_loop_key(label, batch_size, is_prefix_stable)
    return Checkpoint(checkpoint_store, key, is_prefix_stable) if key else None


def resampling_job[**P, T](
    uses_fitted_state: bool = False,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator that runs a function as a job, which its arguments identify.

    With `uses_fitted_state`, the first argument's fitted attributes are part of the identity.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)

        @wraps(function)
        def run_job(*args: P.args, **kwargs: P.kwargs) -> T:
            if is_inside_resample():
                return function(*args, **kwargs)
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            if active_checkpoint_store.get() and bound.arguments["random_state"] is None:
                emit_warning(
                    "random_state is None, so every run differs and checkpoints cannot be reused."
                )
            bound.arguments["random_state"] = resolve_seed(bound.arguments["random_state"])
            arguments = dict(bound.arguments)
            counts = [arguments.pop(name, None) for name in _COUNT_PARAMETERS]
            first_argument = next(iter(arguments.values()))
            n_jobs = arguments.pop("n_jobs", getattr(first_argument, "n_jobs", -1))
            device = arguments.pop("device", None)
            fitted_state = (
                getattr(first_argument, "__dict__", {}) | {"n_jobs": None}
                if uses_fitted_state
                else None
            )
            identity = (function.__qualname__, arguments, fitted_state)
            shape = getattr(arguments.get("data"), "shape", None)
            is_small = shape is not None and prod(shape) < _MIN_THREADED_VALUE_COUNT
            retain_freed_memory()
            with (
                run_as_job(identity, counts, n_jobs, device),
                limit_threads(1) if is_small else nullcontext(),
            ):
                return function(*bound.args, **bound.kwargs)

        return run_job

    return decorate_function
