"""A second process that imports modules while its caller works, and then runs one task for it."""

import gc
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from importlib import import_module
from subprocess import DEVNULL, PIPE, Popen
from threading import Event
from typing import Any, Self

from covary.execution.blas_threads import limit_to_one_thread
from covary.execution.local.cores import can_transfer_bytes, serialize_task
from covary.execution.settings import resolve_core_count

_TASK_SECONDS = 1.0
"""The typical duration of a task, which limits the size of the data that are worth sending."""


class BackgroundProcess:
    """A context manager for work that holds the GIL and has no side effects.

    The process imports `module_names` at once. None is started on one core, or if the caller has
    imported the first of those modules already, since the task would then have to wait for them.
    """

    def __init__(self, module_names: Sequence[str] = (), n_jobs: int | None = 1) -> None:
        self._process: Popen[bytes] | None = None
        self._thread, self._is_ready = ThreadPoolExecutor(1), Event()
        has_imports = bool(module_names) and module_names[0] not in sys.modules
        if has_imports and resolve_core_count(n_jobs) > 1 and can_transfer_bytes(0, 1, 1):
            # A multiprocessing pool would also start resource trackers, which import NumPy too.
            program = f"import gc; gc.disable(); from {__name__} import serve_task; serve_task()"
            command = [sys.executable, "-P", "-c", program, *module_names]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            with suppress(OSError):
                self._process = Popen(
                    command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_process()

    def stop_process(self) -> None:
        """End the process, after which the caller runs any task itself."""
        if process := self._process:
            self._process = None
            process.kill()
            self._thread.shutdown()
            with suppress(OSError), process:  # close the pipes, which may be broken
                pass

    def stop_unless_transferable(self, byte_count: int) -> None:
        """Release the process's memory early if the task will have `byte_count` bytes or more."""
        if not can_transfer_bytes(byte_count, 1, _TASK_SECONDS):
            self.stop_process()

    def submit_task[T](self, task: Callable[[], T]) -> Callable[[], T]:
        """Send `task`, and return a function that waits for its result.

        That function calls `task` itself if there is no process, if `task` is too large to send,
        if the process is still importing, or if it fails.
        """
        payload = self._process and serialize_task(task, 1, _TASK_SECONDS)
        if self._process is None or payload is None:
            self.stop_process()
            return task
        future = self._thread.submit(self._exchange_messages, self._process, payload)

        def get_result() -> T:
            is_successful = self._is_ready.is_set() and not future.exception()
            self.stop_process()
            return future.result() if is_successful else task()

        return get_result

    def _exchange_messages(self, process: Popen[bytes], payload: Any) -> Any:
        assert process.stdin and process.stdout
        process.stdout.read(1)
        self._is_ready.set()
        process.stdin.write(payload)
        process.stdin.flush()
        return pickle.load(process.stdout)


def serve_task() -> None:
    """In the second process, import the modules in `sys.argv` and run the task on standard input.

    The process ends with that input, so a killed command does not leave it running.
    """
    output = sys.stdout.buffer
    with redirect_stdout(sys.stderr):
        for name in sys.argv[1:]:
            import_module(name)
        gc.freeze()  # imports create long-lived objects and no garbage
        gc.enable()
        output.write(b"\n")
        output.flush()
        with limit_to_one_thread():
            pickle.dump(pickle.load(sys.stdin.buffer)(), output)
        output.flush()
