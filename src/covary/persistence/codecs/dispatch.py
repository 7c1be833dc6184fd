"""Convert a fitted estimator to an `EstimatorRecord`, and back, with the codecs of its class."""

from copy import copy
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.estimators.tuned import Tuned
from covary.persistence import schema
from covary.persistence.codecs.estimators import CODECS
from covary.persistence.codecs.protocol import Codec, EncodingContext
from covary.persistence.registry import build_estimator, get_module_name
from covary.persistence.values import encode_value, get_parameters

_LAZY_PACKAGES = ("markers", "signals", "fmri")
"""These are slow to import, so their codecs are imported only for their own estimators."""


def _encode_tuned(model: Tuned, context: EncodingContext) -> schema.TunedRecord:
    return schema.TunedRecord(best_estimator=encode_estimator(model.best_estimator_, context))


def _restore_tuned(model: Tuned, record: schema.TunedRecord) -> None:
    model.best_estimator_ = decode_estimator(record.best_estimator)


_TUNED_CODEC = Codec(Tuned, schema.TunedRecord, _encode_tuned, _restore_tuned)


def _get_codecs(model: object) -> list[Codec[Any, Any]]:
    if isinstance(model, Tuned):  # it forwards the state of a linear model to best_estimator_
        return [_TUNED_CODEC]
    codecs = list(CODECS)
    for package in _LAZY_PACKAGES:
        if any(base.__module__.startswith(f"covary.{package}.") for base in type(model).__mro__):
            codecs += import_module(f"covary.persistence.codecs.{package}").CODECS
    return [codec for codec in codecs if isinstance(model, codec.estimator_class)]


def encode_estimator(model: Any, context: EncodingContext) -> schema.EstimatorRecord:
    """Return the record of a fitted estimator, and add its subject-level data to `context`."""
    class_name = type(model).__name__
    if not hasattr(model, "fit"):
        raise InputError(f"Expected a fitted estimator, but got {class_name}.")
    module_name, model, state = get_module_name(model), copy(model), []
    try:
        for codec in _get_codecs(model):
            if codec.redact and context.is_redacted:
                codec.redact(model)
            state.append(codec.encode(model, context))
    except AttributeError as error:
        message = f"This {class_name} is not fitted. Call fit before you save it."
        raise InputError(message) from error
    record = schema.EstimatorRecord(
        class_name=class_name,
        module_name=module_name,
        parameters=get_parameters(model),
        attributes={},
        state=state,
    )
    names = vars(model).keys() & schema.DOCUMENTED_ATTRIBUTES
    if any(isinstance(part, schema.LinearRecord) for part in state):
        names.discard("n_components_")  # documented for PatternMarker only; here it is mode_count
    if module_name is not None:
        for name in sorted(_find_added_attributes(model, record)):
            _check_added_attribute(name, vars(model)[name], record, context)
            names.add(name)
    attributes = {name: vars(model)[name] for name in sorted(names)}
    return record.model_copy(update={"attributes": attributes})


def _find_added_attributes(model: Any, record: schema.EstimatorRecord) -> set[str]:
    """Return the names of the attributes that a third-party class has set during the fit."""
    restored = type(model)(**record.parameters)
    initial_texts = {name: repr(value) for name, value in vars(restored).items()}
    _restore_state(restored, record)
    names = vars(model).keys() - vars(restored).keys()
    names |= {name for name, text in initial_texts.items() if repr(vars(model).get(name)) != text}
    names -= schema.DOCUMENTED_ATTRIBUTES | record.parameters.keys()
    is_marker = any(isinstance(state, schema.MarkerRecord) for state in record.state)
    return names - schema.OMITTED_MARKER_ATTRIBUTES if is_marker else names


def _check_added_attribute(
    name: str, value: Any, record: schema.EstimatorRecord, context: EncodingContext
) -> None:
    """Raise InputError if `value` cannot be stored, and declare it if it has a subject axis."""
    arrays: list[NDArray[Any]] = []
    try:
        encode_value(value, arrays, is_data_only=True)
    except InputError as error:
        raise InputError(f"{record.class_name}.{name} cannot be saved. {error}") from None
    subject_counts = {
        state.subject_count
        for state in record.state
        if isinstance(state, schema.LinearRecord | schema.MarkerRecord)
    }
    if any(subject_counts.intersection(array.shape) for array in arrays):
        context.disclosures.append(f"{name}, which has an entry for each training subject")


def decode_estimator(record: schema.EstimatorRecord) -> Any:
    """Return the fitted estimator that `record` describes."""
    model = build_estimator(record.class_name, record.module_name, record.parameters)
    for name in record.attributes:
        if name in record.parameters or callable(getattr(type(model), name, None)):
            raise InputError(f"it would replace {record.class_name}.{name}")
    vars(model).update(record.attributes)
    _restore_state(model, record)
    return model


def _restore_state(model: Any, record: schema.EstimatorRecord) -> None:
    state_by_class = {type(state): state for state in record.state}
    for codec in _get_codecs(model):
        if codec.record_class not in state_by_class:
            kind = codec.record_class.model_fields["kind"].default
            raise InputError(f"its {record.class_name} has no {kind!r} state")
        codec.restore(model, state_by_class[codec.record_class])
