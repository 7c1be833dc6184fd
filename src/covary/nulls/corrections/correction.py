"""Select a correction over features, and apply it to observed and null maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist

import numpy as np
from scipy.sparse import csr_array

from covary.backend.arrays import Floats
from covary.core.correction_names import CORRECTION_DESCRIPTIONS, SPATIAL_CORRECTIONS
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.validation import validate_choice
from covary.data.spatial.adjacency import build_incidence_matrix
from covary.data.views import Views
from covary.nulls.corrections.false_discovery import correct_by_fdr
from covary.nulls.corrections.null_maps import CorrectedMaps, NullMaps
from covary.nulls.corrections.spatial import (
    correct_by_spatial_score,
    score_cluster_mass,
    score_tfce,
)
from covary.nulls.corrections.step_down import correct_by_step_down

CLUSTER_FORMING_P = 0.001
"""The two-sided, uncorrected p below which a feature belongs to a cluster."""
CLUSTER_FORMING_Z = NormalDist().inv_cdf(1 - CLUSTER_FORMING_P / 2)


@dataclass(frozen=True)
class Correction:
    """A correction over all features, maps and views of a test."""

    name: str
    incidences: Mapping[str, csr_array]
    """For "cluster" and "tfce", the adjacency of each view that has one."""

    @property
    def description(self) -> str:
        """A participle phrase, such as "corrected for the false discovery rate"."""
        return CORRECTION_DESCRIPTIONS[self.name]

    def correct_maps(
        self,
        observed: Mapping[str, Floats],
        null_maps: NullMaps,
        n_jobs: int | None,
        label: str,
        cluster_threshold: float = CLUSTER_FORMING_Z,
    ) -> CorrectedMaps:
        """Return corrected two-sided p-values for `observed`, which is (features, maps) by view.

        `label` names the loop in progress reports and checkpoints.
        """
        if all(np.isnan(maps).all() for maps in observed.values()):
            return CorrectedMaps(dict(observed), dict(observed))
        if self.name == "max":
            return correct_by_step_down(observed, null_maps, n_jobs, label)
        if self.name == "fdr":
            return correct_by_fdr(observed, null_maps, n_jobs, label)
        score_mass = partial(score_cluster_mass, threshold=cluster_threshold)
        score_map = score_tfce if self.name == "tfce" else score_mass
        return correct_by_spatial_score(
            observed, null_maps, score_map, self.incidences, n_jobs, label
        )


def select_correction(name: str, data: Views, views: Sequence[str] | None = None) -> Correction:
    """Return the correction `name` for maps of `views`, which are all those of `data` by default.

    Raise `InputError` if it requires adjacency, and none of the views has it.
    """
    validate_choice("correction", name, list(CORRECTION_DESCRIPTIONS))
    if name not in SPATIAL_CORRECTIONS:
        return Correction(name, {})
    views = data.names if views is None else views
    incidences = {
        view: build_incidence_matrix(space, data.columns[view], view)
        for view in views
        if (space := data.spaces.get(view)) is not None
    }
    if not incidences:
        raise InputError(
            f"correction={name!r} requires adjacent features, but {format_list(views)} did not "
            "come from images or connectivity matrices. Use 'max' or 'fdr'."
        )
    return Correction(name, incidences)
