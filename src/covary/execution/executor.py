"""The one loop over batches: run a task on consecutive ranges of indices."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from covary.core.diagnostics import is_inside_resample, resample_context
from covary.execution.dask_cluster import get_active_client, run_on_cluster
from covary.execution.jobs import open_checkpoint
from covary.execution.local.cores import run_on_cores
from covary.execution.progress import get_progress_callback
from covary.execution.reducers import Reducer
from covary.execution.settings import (
    ExecutionSettings,
    get_settings,
    resolve_core_count,
    use_settings,
)


def _run_task[T](task: Callable[[range], T], settings: ExecutionSettings, batch: range) -> T:
    with resample_context(), use_settings(settings):
        return task(batch)


def _iterate_outputs[T](
    task: Callable[[range], T], starts: range, n_jobs: int | None, label: str, is_portable: bool
) -> Generator[tuple[range, T], None, None]:
    """Yield each batch with its output. Only an `is_portable` task may run in another process."""
    batches = [range(start, min(start + starts.step, starts.stop)) for start in starts]
    is_nested, report_progress = is_inside_resample(), get_progress_callback()
    bound_task = partial(_run_task, task, get_settings())
    worker_count = 1 if is_nested else min(resolve_core_count(n_jobs), max(1, len(batches)))
    client = get_active_client() if is_portable and not is_nested and len(batches) > 1 else None
    report_progress(label, starts.start, starts.stop)
    outputs: Any = (
        run_on_cluster(client, bound_task, batches)
        if client
        else run_on_cores(
            bound_task, batches, worker_count, is_portable and not get_settings().device
        )
    )
    with closing(outputs):
        for output, batch in zip(outputs, batches, strict=True):
            yield batch, output
            report_progress(label, batch.stop, starts.stop)


def iterate_batches[T](
    task: Callable[[range], T], item_count: int, batch_size: int, n_jobs: int | None, label: str
) -> Iterator[T]:
    """Yield the output of each batch, computed on this machine's threads.

    This serves work that is not resampling, such as chunks of voxels or the folds of one fit.
    """
    starts = range(0, item_count, batch_size)
    return (output for _, output in _iterate_outputs(task, starts, n_jobs, label, False))


def run_batches[T](
    task: Callable[[range], T], item_count: int, batch_size: int, n_jobs: int | None, label: str
) -> list[T]:
    """Return the outputs of `iterate_batches` as a list."""
    return list(iterate_batches(task, item_count, batch_size, n_jobs, label))


def run_resamples(
    task: Callable[[range], Any],
    reducer: Reducer,
    resample_count: int,
    batch_size: int,
    n_jobs: int | None,
    label: str,
    is_prefix_stable: bool = False,
) -> Any:
    """Run `task` on every batch of resample indices, and return the result of `reducer`.

    The batches run on the active Dask cluster or on local cores, and resume from a checkpoint.
    `task` must have no side effects. It `is_prefix_stable` if no batch depends on the resample
    counts of the job, so that a longer run can reuse the checkpoint of a shorter one.
    """
    checkpoint = (
        open_checkpoint(label, batch_size, is_prefix_stable) if reducer.is_checkpointable else None
    )
    stored = checkpoint and checkpoint.load_state(resample_count)
    done_count, state = stored or (0, reducer.create_state())
    starts, can_save = range(done_count, resample_count, batch_size), True
    try:
        with closing(_iterate_outputs(task, starts, n_jobs, label, True)) as outputs:
            for batch, output in outputs:
                # A longer run would fill a partial batch, so the checkpoint must exclude it.
                is_partial = is_prefix_stable and len(batch) < batch_size
                if checkpoint and is_partial:
                    checkpoint.save_state(done_count, state)
                can_save = False
                reducer.merge_output(state, output)
                done_count, can_save = batch.stop, not is_partial
                if checkpoint and can_save and checkpoint.is_due():
                    checkpoint.save_state(done_count, state)
    finally:
        if checkpoint and can_save:
            checkpoint.save_state(done_count, state)
    return reducer.compute_result(state)
