"""The codecs of the estimators in `covary.fmri`."""

from typing import Any

from covary.fmri.base import ActivationModel
from covary.fmri.glm import Glm, RunFit
from covary.persistence import schema
from covary.persistence.codecs.preprocessing import (
    decode_space,
    encode_space,
)
from covary.persistence.codecs.protocol import Codec, EncodingContext


def _encode_activation(model: ActivationModel, context: EncodingContext) -> schema.ActivationRecord:
    context.disclosures.append("the time series of each voxel")
    runs = [
        schema.RunRecord(
            column_names=run.columns,
            design=run.design,
            basis=run.basis,
            design_to_basis=run.design_to_basis,
            coefficients=run.coefficients,
        )
        for run in model._glm.runs
    ]
    return schema.ActivationRecord(
        space=encode_space(model.space_),
        repetition_time=model.t_r_,
        frame_times=model.frame_times_,
        runs=runs,
        residuals=model._glm.residuals,
    )


def _restore_activation(model: ActivationModel, record: schema.ActivationRecord) -> None:
    runs = [
        RunFit(
            columns=run.column_names,
            design=run.design,
            basis=run.basis,
            design_to_basis=run.design_to_basis,
            coefficients=run.coefficients,
        )
        for run in record.runs
    ]
    model.space_ = decode_space(record.space)
    model.t_r_ = record.repetition_time
    model.frame_times_ = record.frame_times
    model._glm = Glm(runs=runs, residuals=record.residuals)
    model._update_neighborhoods()


CODECS: tuple[Codec[Any, Any], ...] = (
    Codec(ActivationModel, schema.ActivationRecord, _encode_activation, _restore_activation),
)
