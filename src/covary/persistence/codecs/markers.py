"""The codecs of the markers."""

from typing import Any

from covary.markers.base import Marker
from covary.persistence import schema
from covary.persistence.codecs.preprocessing import (
    decode_row_digests,
    decode_scan_scaling,
    decode_space,
    encode_scan_scaling,
    encode_space,
    map_optional,
)
from covary.persistence.codecs.protocol import Codec, EncodingContext, encode_optional_digests
from covary.persistence.redaction import redact_marker


def _encode_marker(model: Marker, context: EncodingContext) -> schema.MarkerRecord:
    return schema.MarkerRecord(
        view_name=model.view_,
        feature_names=model.features_,
        space=map_optional(encode_space, model.space_),
        subject_count=model.n_subjects_,
        input_feature_count=model.n_features_in_,
        scan_scaling=encode_scan_scaling(model._scaling, context.disclosures),
        weights=model._weights,
        score_mean=model._score_mean,
        score_standard_deviation=model._score_standard_deviation,
        held_out_control_mean=model._left_out_control_mean,
        outcome_coefficients=model._outcome_coefficients,
        row_digests=encode_optional_digests(model._row_digests, context),
    )


def _restore_marker(model: Marker, record: schema.MarkerRecord) -> None:
    model.view_ = record.view_name
    model.features_ = record.feature_names
    model.space_ = map_optional(decode_space, record.space)
    model.n_subjects_ = record.subject_count
    model.n_features_in_ = record.input_feature_count
    model._scaling = decode_scan_scaling(record.scan_scaling)
    model._weights = record.weights
    model._score_mean = record.score_mean
    model._score_standard_deviation = record.score_standard_deviation
    model._left_out_control_mean = record.held_out_control_mean
    model._outcome_coefficients = record.outcome_coefficients
    model._row_digests = map_optional(decode_row_digests, record.row_digests)


CODECS: tuple[Codec[Any, Any], ...] = (
    Codec(Marker, schema.MarkerRecord, _encode_marker, _restore_marker, redact_marker),
)
