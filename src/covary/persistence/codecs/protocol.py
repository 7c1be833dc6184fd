"""The interface of a codec.

Codecs use attribute access and keyword arguments only, so mypy reports any name that no longer
matches the estimator classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from covary.data.digests import RowDigests
from covary.persistence import schema
from covary.persistence.codecs.preprocessing import (
    encode_row_digests,
)
from covary.persistence.schema_preprocessing import RowDigestsRecord


@dataclass(frozen=True)
class EncodingContext:
    """The options of one encoding pass, and the subject-level data that it has encountered."""

    includes_row_digests: bool
    is_redacted: bool
    disclosures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Codec[Model, State: schema.StateRecord]:
    """The storage of the fitted state that `estimator_class` adds to its base classes."""

    estimator_class: type
    record_class: type[State]
    encode: Callable[[Model, EncodingContext], State]
    restore: Callable[[Model, State], None]
    redact: Callable[[Model], None] | None = None
    """Replaces the attributes that describe single subjects, on a shallow copy of the model."""


def encode_optional_digests(
    digests: RowDigests | None, context: EncodingContext
) -> RowDigestsRecord | None:
    return encode_row_digests(digests) if digests and context.includes_row_digests else None
