"""Decompress and decode text files."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path

import chardet
import numpy as np

from covary.core.errors import InputError
from covary.io.files import check_file_exists

_SAMPLE_BYTES = 2**24
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]
_CODECS = {"ascii": "utf-8", "UTF-8-SIG": "utf-8"}
"""Other characters may follow an ASCII sample, and Python reads UTF-8-SIG slowly."""


class TextFile:
    """A file in UTF-8, UTF-16 or Windows-1252, optionally gzipped. Its first bytes determine the
    encoding.
    """

    def __init__(self, path: Path) -> None:
        check_file_exists(path)
        self.path, self.is_gzipped = path, path.suffix.lower() == ".gz"
        self.encoding = "utf-8"
        self.byte_count = path.stat().st_size
        """The size in bytes, which for a gzipped file is an estimate of the decompressed size."""
        with self.open_stream() as stream:
            sample = bytes(stream.buffer.read(_SAMPLE_BYTES))
            if self.is_gzipped and sample:
                self.byte_count = (
                    self.byte_count * len(sample) // os.lseek(stream.fileno(), 0, os.SEEK_CUR)
                )
        codes = np.frombuffer(sample, np.uint8)
        line_count = max(int(np.count_nonzero(codes == newline)) for newline in b"\n\r")
        self.estimated_line_count = line_count * self.byte_count / max(1, len(sample))
        detection = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
        if detection["encoding"] is None:
            raise InputError(
                f"{path} is not plain text. Save it as text (a table as CSV), in UTF-8."
            )
        self.encoding = _CODECS.get(detection["encoding"], detection["encoding"])

    @contextmanager
    def open_stream(self) -> Iterator[TextIOWrapper]:
        """Yield a text stream with universal newlines, which may start with a byte-order mark."""
        try:
            binary_stream = gzip.GzipFile(self.path) if self.is_gzipped else self.path.open("rb")
            with TextIOWrapper(binary_stream, self.encoding) as stream:
                yield stream
        except UnicodeError as error:
            raise InputError(
                f"{self.path} has inconsistent encoding ({error}). Save it as UTF-8."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is a truncated or invalid gzip file: {error}.") from None


def read_text(path: Path, max_length: int = 2**24) -> str:
    """Return the contents of a text file that has at most `max_length` characters."""
    with TextFile(path).open_stream() as stream:
        if len(text := stream.read(max_length + 1)) > max_length:
            raise InputError(f"{path} is over the limit of {max_length:,} characters.")
    return text.removeprefix("\ufeff")
