"""Apply a study's `relate_visits` to its included rows."""

import pandas as pd

from covary.core.diagnostics import collect_warnings
from covary.core.errors import InputError
from covary.data.alignment.visits import infer_groups
from covary.data.longitudinal.analysis import format_visit
from covary.data.views import Views
from covary.io.subjects.exclusions import ExclusionReason
from covary.study.data_sections import VisitSetting


def relate_study_visits(
    data: Views, setting: VisitSetting, subjects: pd.DataFrame | None
) -> tuple[Views, dict[ExclusionReason, list[str]]]:
    """Return the transformed data, and by reason the ids that it lacks.

    `subjects` has the subject of each row id, if the files have visit columns.
    """
    subjects = infer_groups(data.index)[0] if subjects is None else subjects.loc[data.index]
    if subjects is None:
        raise InputError(
            "relate_visits requires several visits of a subject in every view, but each subject "
            "has one row. Remove any `where` that selects a visit, and if the visit column is not "
            'recognised, set id = ["SUBJECT", "VISIT"] under [input].'
        )
    with collect_warnings():  # the excluded subjects are listed instead
        if isinstance(setting, list):
            related = data.relate_visits("change", setting, subjects=subjects)
        else:
            related = data.relate_visits(setting, subjects=subjects)
    assert related.visit_analysis is not None
    reason, ids = ExclusionReason("too few visits"), data.index
    if pair := related.visit_analysis.pair:
        reason = ExclusionReason(
            "no data for a change from {}", " to ".join(map(format_visit, pair))
        )
        ids = subjects.iloc[:, 0]
    absent_ids = list(dict.fromkeys(ids[~ids.isin(related.index)]))
    return related, {reason: absent_ids} if absent_ids else {}
