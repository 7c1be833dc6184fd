"""A cache of compiled templates, since compiling them takes longer than rendering a report."""

from contextlib import suppress
from pickle import UnpicklingError

from jinja2 import BytecodeCache, FileSystemBytecodeCache
from jinja2.bccache import Bucket

from covary.core.version import __version__


class _OptionalCache(FileSystemBytecodeCache):
    """An unusable cache file must not discard the results of a run."""

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError, EOFError, UnpicklingError):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        with suppress(OSError):
            super().dump_bytecode(bucket)


def open_template_cache() -> BytecodeCache | None:
    """Return a cache in the user's private temporary directory, or None if there is none."""
    try:
        return _OptionalCache(pattern=f"covary-{__version__}-%s.cache")
    except (OSError, RuntimeError):
        return None
