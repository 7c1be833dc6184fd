"""The codecs of the estimators in `covary.signals`."""

from typing import Any

from covary.persistence import schema
from covary.persistence.codecs.protocol import Codec, EncodingContext
from covary.signals.cleaning.base import Cleaner
from covary.signals.cleaning.bss import BSSCCA
from covary.signals.cleaning.reference import ReferenceCleaner
from covary.signals.lagged import LaggedCCA


def _encode_cleaner(model: Cleaner, _: EncodingContext) -> schema.CleanerRecord:
    return schema.CleanerRecord(
        channel_names=model.channels_,
        sampling_frequency=model.sfreq_,
        highpass_frequency=model.highpass_,
        notch_frequencies=model.notches_,
    )


def _restore_cleaner(model: Cleaner, record: schema.CleanerRecord) -> None:
    model.channels_ = record.channel_names
    model.sfreq_ = record.sampling_frequency
    model.highpass_ = record.highpass_frequency
    model.notches_ = record.notch_frequencies


def _encode_source_separation(model: BSSCCA, _: EncodingContext) -> schema.SourceSeparationRecord:
    return schema.SourceSeparationRecord(bandwidth=model.bandwidth_)


def _restore_source_separation(model: BSSCCA, record: schema.SourceSeparationRecord) -> None:
    model.bandwidth_ = record.bandwidth


def _encode_reference_cleaner(
    model: ReferenceCleaner, _: EncodingContext
) -> schema.ReferenceCleanerRecord:
    return schema.ReferenceCleanerRecord(reference_names=model.references_)


def _restore_reference_cleaner(
    model: ReferenceCleaner, record: schema.ReferenceCleanerRecord
) -> None:
    model.references_ = record.reference_names


def _encode_lagged(model: LaggedCCA, _: EncodingContext) -> schema.LaggedRecord:
    stimulus, response = model.channels_
    return schema.LaggedRecord(stimulus_channel_names=stimulus, response_channel_names=response)


def _restore_lagged(model: LaggedCCA, record: schema.LaggedRecord) -> None:
    model.channels_ = [record.stimulus_channel_names, record.response_channel_names]


CODECS: tuple[Codec[Any, Any], ...] = (
    Codec(Cleaner, schema.CleanerRecord, _encode_cleaner, _restore_cleaner),
    Codec(
        BSSCCA, schema.SourceSeparationRecord, _encode_source_separation, _restore_source_separation
    ),
    Codec(
        ReferenceCleaner,
        schema.ReferenceCleanerRecord,
        _encode_reference_cleaner,
        _restore_reference_cleaner,
    ),
    Codec(LaggedCCA, schema.LaggedRecord, _encode_lagged, _restore_lagged),
)
