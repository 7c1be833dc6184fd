"""Checkpoint files, each of which stores one loop's reducer state after some resample."""

import pickle
import re
import time
from contextlib import suppress
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from secrets import token_hex
from typing import Any

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError

_FILE_NAME_PATTERN = re.compile(r"([0-9a-f]{32})-(\d+)\.(chunk|\w+\.part)")
_ALLOWED_GLOBALS = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}
_MIN_SAVE_INTERVAL, _SAVE_INTERVAL_FACTOR = 1.0, 20
"""Saves are at least this many seconds apart, and this many times the last save's duration."""


class _RestrictedUnpickler(pickle.Unpickler):
    """Load only arrays, numbers, strings and their containers, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name}")
        return super().find_class(module, name)


class CheckpointStore:
    """A directory of checkpoints, which is created on the first save."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"checkpoints must be a directory, but {path} is a file.")
        self.path = path
        self.is_prefix_stable_by_key: dict[str, bool] = {}
        """For each checkpoint of this run, whether a longer run can reuse it."""
        self.reused_count = 0
        """The number of resamples that were loaded instead of computed."""

    def list_files(self) -> list[tuple[str, int, Path]]:
        """Return each file's key, resample count (0 if incomplete) and path, by descending
        count.
        """
        matches = ((_FILE_NAME_PATTERN.fullmatch(path.name), path) for path in self.path.glob("*"))
        entries = [(m[1], int(m[2]) * (m[3] == "chunk"), path) for m, path in matches if m]
        return sorted(entries, key=lambda entry: -entry[1])

    def prune_files(self, retained_keys: set[str]) -> None:
        """Remove all but the complete files of `retained_keys`, and the directory if empty."""
        with suppress(OSError):
            for key, done_count, file in self.list_files():
                if key not in retained_keys or not done_count:
                    file.unlink()
            self.path.rmdir()


class Checkpoint:
    """The checkpoint of one loop over resamples."""

    def __init__(self, store: CheckpointStore, key: str, is_prefix_stable: bool) -> None:
        self._store, self._key, self._saved_count = store, key, 0
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL
        store.is_prefix_stable_by_key[key] = is_prefix_stable

    def load_state(self, max_count: int) -> tuple[int, Any] | None:
        """Return the count and state of the longest intact save of at most `max_count`."""
        for key, done_count, file in self._store.list_files():
            if key == self._key and 0 < done_count <= max_count:
                with suppress(OSError, pickle.UnpicklingError):
                    content = file.read_bytes()
                    if content[:32] == self._compute_checksum(done_count, body := content[32:]):
                        state = _RestrictedUnpickler(BytesIO(body)).load()
                        self._saved_count = done_count
                        self._store.reused_count += done_count
                        return done_count, state
        return None

    def _compute_checksum(self, done_count: int, body: bytes) -> bytes:
        (digest := sha256(f"{self._key}-{done_count}".encode())).update(body)
        return digest.digest()

    def is_due(self) -> bool:
        """Return whether the interval since the last save has elapsed."""
        return time.monotonic() > self._next_save_time

    def save_state(self, done_count: int, state: Any) -> None:
        """Atomically replace this run's last save. A write error only issues a warning."""
        if done_count <= self._saved_count:
            return
        start, directory = time.monotonic(), self._store.path
        temporary_path = directory / f"{self._key}-{done_count}.{token_hex(4)}.part"
        body = pickle.dumps(state, 5)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with temporary_path.open("wb") as stream:
                stream.writelines([self._compute_checksum(done_count, body), body])
            temporary_path.replace(directory / f"{self._key}-{done_count}.chunk")
            (directory / f"{self._key}-{self._saved_count}.chunk").unlink(missing_ok=True)
            self._saved_count = done_count
        except OSError as error:
            emit_warning(f"A checkpoint could not be written to {directory}: {error.strerror}.")
            with suppress(OSError):
                temporary_path.unlink()
        self._next_save_time = time.monotonic() + max(
            _MIN_SAVE_INTERVAL, _SAVE_INTERVAL_FACTOR * (time.monotonic() - start)
        )
