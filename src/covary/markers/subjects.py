"""The subjects from which a marker is derived."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.data.views import Views
from covary.linalg.projection import Design, Projection
from covary.markers.outcome import Outcome
from covary.preprocessing.confounds.absorption import get_level_codes
from covary.preprocessing.layout import code_confounds
from covary.samples.basis import build_orthonormal_basis

_MIN_GROUP_COUNT = 3


@dataclass(frozen=True)
class SubjectInfo:
    """The outcome, confounds and groups of the derivation subjects."""

    outcome: Outcome
    design: Design
    """The constant and the confounds, as orthonormal columns and any absorbed levels."""
    groups: NDArray[np.intp]

    @classmethod
    def from_data(cls, data: Views, outcome: Outcome) -> Self:
        """Build it from `data`. Raise InputError if no marker of `outcome` can be derived."""
        basis = build_orthonormal_basis(list(code_confounds(data)[2].values()), len(data))
        levels = get_level_codes(data, data.names[0])
        design = Design(basis) if levels is None else Design(basis[:, 1:], levels)
        residuals = Projection(design).compute_residuals(outcome.values[:, None])
        if residuals.std() < 1e-6 * outcome.values.std():
            raise InputError(
                "The confounds determine the label, so it has no residual variance for a marker to "
                "predict. Omit the confound that duplicates it."
            )
        groups = data.group_codes()
        for reference_value in np.unique(outcome.reference):
            if len(np.unique(groups[outcome.reference == reference_value])) < _MIN_GROUP_COUNT:
                description = "The patients, and the controls," if outcome.classes else "The scans"
                raise InputError(
                    f"{description} must come from at least {_MIN_GROUP_COUNT} groups."
                )
        return cls(outcome, design, groups)

    @property
    def has_relatives(self) -> bool:
        """Whether any group has several scans."""
        return bool(self.groups.max() + 1 < len(self.groups))

    def group_codes(self) -> NDArray[np.intp]:
        """Return each scan's group, numbered from 0."""
        return self.groups

    def get_group_strata(self) -> NDArray[np.intp]:
        """Return for each group 1 if it has a reference subject, and else 0."""
        return (np.bincount(self.groups, self.outcome.reference) > 0).astype(np.intp)

    @property
    def confound_rank(self) -> int:
        """The rank of the confounds, without the intercept."""
        columns, levels = self.design
        return columns.shape[1] + (-1 if levels is None else int(levels.max()))
