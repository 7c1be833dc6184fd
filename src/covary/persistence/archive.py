"""The model file: a zip archive of `model.json` and NumPy arrays. It contains no code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import ValidationError

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.io.writing import write_atomically
from covary.persistence.codecs.dispatch import decode_estimator, encode_estimator
from covary.persistence.codecs.protocol import EncodingContext
from covary.persistence.container import FileFormat, Payload, pack_archive, read_archive
from covary.persistence.migrate_v1 import migrate_estimator
from covary.persistence.schema import EstimatorRecord
from covary.persistence.values import TYPE_KEY, decode_value, encode_value

MODEL_FORMAT = FileFormat("model", version=2, description="a model file")

_PRIVATE_REFERENCE = "private_file"
MODEL_FILE_NAME = "model.covary"


def encode_model(
    model: Any, name: str = MODEL_FILE_NAME, row_digests: bool = True, subject_data: bool = False
) -> tuple[dict[str, bytes], str | None]:
    """Return the files that `save` writes, by name, and any warning about subject-level data."""
    payload, disclosures = _encode_payload(model, row_digests, is_redacted=not subject_data)
    if subject_data or not disclosures:
        return {name: pack_archive(MODEL_FORMAT, payload, disclosures)}, None
    payload, disclosures = _encode_payload(model, row_digests, is_redacted=False)
    private_name = get_private_name(name)
    reference = {TYPE_KEY: _PRIVATE_REFERENCE, "sha256": payload.compute_checksum()}
    files = {
        private_name: pack_archive(MODEL_FORMAT, payload, disclosures),
        name: pack_archive(MODEL_FORMAT, Payload(reference, []), []),
    }
    return files, (
        f"This model requires subject-level data: {'; '.join(disclosures)}. It is therefore stored "
        f"in {private_name}, and {name} opens only beside that file. Share {private_name} only "
        "with those who may see the data."
    )


def get_private_name(name: str) -> str:
    """Return the name of the file that contains a model's subject-level data."""
    return f"{Path(name).stem}.private{Path(name).suffix}"


def _encode_payload(model: Any, row_digests: bool, is_redacted: bool) -> tuple[Payload, list[str]]:
    """Return the payload of `model`, and descriptions of the subject-level data in it."""
    context = EncodingContext(includes_row_digests=row_digests, is_redacted=is_redacted)
    arrays: list[NDArray[Any]] = []
    tree = encode_value(encode_estimator(model, context), arrays)
    return Payload(tree, arrays), list(dict.fromkeys(context.disclosures))


def save(
    model: Any,
    path: str | os.PathLike[str],
    *,
    row_digests: bool = True,
    subject_data: bool = False,
) -> Path:
    """Write a fitted estimator to a model file, and return its path.

    By default the file contains no subject's id or values: it stores smoothed quantiles for ranks,
    and omits confound levels of fewer than 5 subjects and features that describe a single subject.
    The loaded model's scores can therefore differ slightly. `subject_data=True` stores the exact
    model. A model that requires subjects' values, as a kernel model does, is written with a warning
    to a second file, `NAME.private.covary`, which `load` requires in the same directory.

    An existing model file at `path` is replaced. Any other existing file raises InputError.

    With `row_digests`, the file has a 40-bit digest of each training row, by which `replicate`
    excludes subjects that the model has seen. A digest does not reveal a row's values, but someone
    who already has them can confirm that the subject was in the training sample.

    Examples
    --------
    >>> import covary, tempfile
    >>> model = covary.CCA(2).fit(covary.simulate(random_state=0).data)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     load(save(model, Path(directory, "model.covary")))
    CCA(n_components=2)
    """
    target = Path(path).expanduser()
    files, warning_message = encode_model(model, target.name, row_digests, subject_data)
    for file in (target.parent / name for name in files):
        if file.is_dir():
            raise InputError(f"{file} is a directory. Specify a file, such as model.covary.")
        if file.is_file() and file.stat().st_size:
            with file.open("rb") as stream:
                if MODEL_FORMAT.name.encode() not in stream.read(100):
                    raise InputError(f"{file} exists and is not a model file. Choose another path.")
    if warning_message:
        emit_warning(warning_message)
    for name, content in files.items():
        write_atomically(target.parent / name, content)
    return target


def load(path: str | os.PathLike[str]) -> Any:
    """Return the fitted estimator in a model file. No code in the file is ever run.

    If the estimator is your own subclass of one of covary's, import its class first.
    """
    payload, version = read_archive(MODEL_FORMAT, file := Path(path).expanduser())
    if isinstance(payload.tree, dict) and payload.tree.get(TYPE_KEY) == _PRIVATE_REFERENCE:
        checksum = payload.tree.get("sha256")
        private_file = file.with_name(get_private_name(file.name))
        if not private_file.is_file():
            raise InputError(
                f"{file} opens only beside {private_file.name}, which was saved with it and "
                "contains the subject-level data that this model requires."
            )
        payload, version = read_archive(MODEL_FORMAT, private_file)
        if payload.compute_checksum() != checksum:
            raise InputError(f"{private_file} contains another model than {file} was saved with.")
    with convert_decoding_errors(file):
        tree = migrate_estimator(payload.tree) if version == 1 else payload.tree
        return decode_estimator(EstimatorRecord.model_validate(decode_value(tree, payload.arrays)))


@contextmanager
def convert_decoding_errors(file: Path) -> Iterator[None]:
    """Raise the errors that invalid contents of `file` cause as an InputError that names it."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, ("model", *problem["loc"])))
        raise InputError(f"{file} cannot be used: {field}: {problem['msg']}.") from error
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise InputError(f"{file} cannot be used: {error}.") from error
