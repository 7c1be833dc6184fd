"""Options for the computing resources of a command. They do not change its results."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Parameter

from covary.core.errors import InputError

if TYPE_CHECKING:
    from covary.execution.local.background import BackgroundProcess

OUTPUT_MODULE_NAMES = (
    "covary.workflows.run",
    "covary.report.tables.files",
    "matplotlib.backends.backend_pdf",
)
_CHECKPOINT_DIRECTORY_NAME = ".covary-progress"
_MIN_SECONDS_TO_KEEP_CHECKPOINTS = 60
"""A run that raises InputError sooner removes the checkpoints and directories that it created."""


@Parameter(name="*", group="Computing")
@dataclass(frozen=True)
class ResourceOptions:
    """The computing resources for resampling.

    Parameters
    ----------
    jobs
        The number of cores; -1 uses all available cores. Results do not depend on it.
    scheduler
        The address of a Dask scheduler, such as tcp://node:8786, or its scheduler file.
    device
        cpu, or cuda for a GPU, which is supported for CCA, PLS and ridge CCA.
    memory
        A memory limit such as 8GB; by default all available memory.
    """

    jobs: int = -1
    scheduler: str | None = None
    device: str = "cpu"
    memory: str | None = None

    @contextmanager
    def open_job(self, output_directory: Path) -> Iterator[int]:
        """Apply the options and yield `jobs`, with checkpoints stored in `output_directory`.

        Repeating an interrupted command resumes from these checkpoints.
        """
        from covary.execution import resources, run_as_job
        from covary.execution.dask_cluster import connect_to_scheduler
        from covary.execution.settings import active_checkpoint_store
        from covary.io.files import expand_home_directory
        from covary.io.writing import check_output_directory

        check_output_directory(directory := Path(expand_home_directory(output_directory)))
        new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
        start_time = time.monotonic()
        with ExitStack() as stack:
            stack.enter_context(
                resources(memory=self.memory, checkpoints=directory / _CHECKPOINT_DIRECTORY_NAME)
            )
            stack.enter_context(run_as_job(None, None, self.jobs, self.device))
            if self.scheduler:
                client = stack.enter_context(connect_to_scheduler(self.scheduler))
                if not client.nthreads():
                    print("The cluster has no workers yet. Waiting for one.", file=sys.stderr)
            checkpoint_store = active_checkpoint_store.get()
            assert checkpoint_store is not None
            existing_keys = {key for key, _, _ in checkpoint_store.list_files()}
            try:
                yield self.jobs
            except InputError:
                if time.monotonic() < start_time + _MIN_SECONDS_TO_KEEP_CHECKPOINTS:
                    checkpoint_store.prune_files(existing_keys)
                    for path in new_directories:
                        if path.is_dir() and not any(path.iterdir()):
                            path.rmdir()
                raise
            except KeyboardInterrupt:
                if checkpoint_store.list_files():
                    print("Interrupted. Repeat the command to resume.", file=sys.stderr)
                raise
            checkpoint_store.prune_files(
                {
                    key
                    for key, is_prefix_stable in checkpoint_store.is_prefix_stable_by_key.items()
                    if is_prefix_stable
                }
            )
            if checkpoint_store.reused_count:
                print(
                    f"Reused {checkpoint_store.reused_count:,} checkpointed resamples.",
                    file=sys.stderr,
                )

    @contextmanager
    def open_run(self, output_directory: Path) -> Iterator[tuple[int, "BackgroundProcess"]]:
        """As `open_job`, and also yield a process that imports the output modules meanwhile."""
        with ExitStack() as stack:
            with _pause_garbage_collection():
                from covary.execution.local.background import BackgroundProcess

                jobs = stack.enter_context(self.open_job(output_directory))
                process = stack.enter_context(BackgroundProcess(OUTPUT_MODULE_NAMES, jobs))
                import_module("covary.cli.run")
            yield jobs, process


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports create a million long-lived objects and no garbage, so do not scan them."""
    if "covary.cli.run" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


DEFAULT_RESOURCES = ResourceOptions()
