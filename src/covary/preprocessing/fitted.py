"""The fitted preprocessing of a view, which can be applied to new subjects."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats, undo_scaling
from covary.core.diagnostics import is_inside_resample, skip_in_resample
from covary.data.alignment.features import align_features
from covary.data.columns.missing_values import warn_of_empty_rows
from covary.data.confound_terms import Term
from covary.data.longitudinal.analysis import VisitAnalysis, check_visit_level
from covary.data.row_metadata import STRATUM
from covary.data.spatial.spaces import Space
from covary.data.views import Views
from covary.preprocessing.confounds.coding import (
    ConfoundCoding,
    ConfoundEffect,
    EarlyRemoval,
    predict_features,
)
from covary.preprocessing.confounds.expansion import ConfoundSteps
from covary.preprocessing.disclosure.private_levels import PublicCoding, fit_public_coding
from covary.preprocessing.disclosure.rare_feature_levels import find_rare_levels
from covary.preprocessing.disclosure.repeated_rows import (
    count_rows_per_subject,
    count_subjects_by_value,
    find_single_subject_features,
    get_group_codes,
)
from covary.preprocessing.disclosure.single_subject import describe_private_features
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.preprocessing.steps.harmonization import Harmonization
from covary.preprocessing.steps.ranks import invert_ranks, rank_new_values
from covary.preprocessing.steps.row_steps import RowSteps
from covary.samples.basis import build_orthonormal_basis
from covary.samples.levels import Codes, center_within

_NO_CONFOUNDS = pd.DataFrame()
"""It is never modified. Building it takes as long as transforming a small view."""


@dataclass(frozen=True)
class FittedView:
    """One view's ranks, confound coefficients and scaling, as fitted to the training rows."""

    name: str
    columns: pd.Index
    confound_steps: ConfoundSteps | None
    row_steps: RowSteps | None
    early_removal: EarlyRemoval | None
    sorted_values: Floats | None
    """For the rank transform: the training values, with each column sorted separately."""
    means: Floats
    confound_effect: ConfoundEffect | None
    scale_factors: Floats
    space: Space | None = None
    legacy_private_count: int = 0
    """From format version 1: the number of `private_features`, which it did not list."""
    private_features: dict[int, float] = field(default_factory=dict)
    """By index of a feature that describes single subjects, the other subjects' value."""
    is_smoothed: bool = False
    """Whether `sorted_values` holds a smoothed version of the training values."""
    public_view: "FittedView | None" = None
    """If a confound has private levels or knots, the same steps without them."""
    repeat_counts: Floats | None = None
    """(features, rows), with groups: the rows per subject at each entry of `sorted_values`."""
    visit_analysis: VisitAnalysis | None = None
    """What `relate_visits` did to the training rows, which new rows must match."""

    def transform_features(
        self, data: Views, unseen_basis: Floats | None = None, levels: Codes | None = None
    ) -> Floats:
        """Return (subjects, features), preprocessed like the training rows, but without any PCA.

        For `unseen_basis` and `levels`, see `RowSteps.transform_features`.
        """
        values = align_features(data, self.name, self.columns, self.space)
        confounds = self.extract_confounds(data)
        if self.row_steps is not None:
            warn_of_empty_rows(values, data.index, self.name)
            sorted_columns = (
                data.sorted_columns.get(self.name) if values is data.arrays[self.name] else None
            )
            values = self.row_steps.transform_features(
                values, confounds, sorted_columns, unseen_basis, levels
            )
        if self.early_removal is not None:
            values = self.early_removal.remove_confounds(values, confounds)
        if self.sorted_values is not None:
            values = rank_new_values(self.sorted_values, values)
        result = values - predict_features(self.means, self.confound_effect, confounds)
        result *= self.scale_factors
        return result

    @property
    def harmonization(self) -> Harmonization | None:
        """The fitted ComBat, or None if the view is not harmonized."""
        return self.row_steps.harmonization if self.row_steps else None

    def restore_cell_effects(self, features: Floats, data: Views, cells: Codes) -> Floats:
        """Return the `features` of `data` as ComBat gives them if each row's cell is known.

        `transform_features` does not read the cells, so it scales their effects with the residuals.
        """
        if self.row_steps is None or self.harmonization is None:
            return features
        changes = self.harmonization.compute_cell_corrections(self.extract_confounds(data), cells)
        return features + changes * self.row_steps.scale_factors * self.scale_factors

    def compute_unharmonized_features(self, data: Views) -> Floats:
        """Return the features of the fitted rows `data` without ComBat's factors. NaN stays NaN."""
        combat = self.harmonization
        assert self.row_steps is not None and combat is not None
        values = self.row_steps.transform_distribution(data.arrays[self.name])
        residuals = values - predict_features(
            combat.means, combat.effect, data.confounds[self.name]
        )
        return residuals * self.row_steps.scale_factors * self.scale_factors

    def transform_held_out(self, data: Views) -> tuple[Floats, Floats]:
        """Return the preprocessed features, and the confound columns to regress out of the
        scores.
        """
        unseen_confounds, basis, levels = self.compute_unseen_confounds(data), None, None
        if self.coding and self.coding.absorbed_name is not None:
            confounds = self.extract_confounds(data)
            levels = self.coding.find_unseen_absorbed(confounds)
            if data.has_drifting_confounds:
                levels = 1 + pd.factorize(confounds[self.coding.absorbed_name])[0]
        if self.row_steps is not None and (unseen_confounds.size or levels is not None):
            basis = build_orthonormal_basis(
                [unseen_confounds] if unseen_confounds.size else [], len(data)
            )
        features = self.transform_features(data, basis, levels)
        if levels is None:
            return features, unseen_confounds
        return center_within(features, levels), center_within(unseen_confounds, levels)

    def inverse_transform(self, features: Floats, data: Views) -> Floats:
        """Return `features` in their original units, including the effect of `data`'s confounds."""
        confounds = self.extract_confounds(data)
        values = predict_features(self.means, self.confound_effect, confounds) + undo_scaling(
            features, self.scale_factors
        )
        values = values if self.sorted_values is None else invert_ranks(self.sorted_values, values)
        values = self.row_steps.inverse_transform(values, confounds) if self.row_steps else values
        return values + (
            self.early_removal.effect.compute_effects(confounds) if self.early_removal else 0
        )

    @property
    def dropped_columns(self) -> pd.Index:
        """The features that a filter dropped."""
        return self.columns[self.row_steps.is_dropped] if self.row_steps else self.columns[:0]

    def compute_unseen_confounds(self, data: Views) -> Floats:
        """Return the confound columns of `data` whose effect was not estimated in training."""
        if self.coding is None:
            return np.empty((len(data), 0))
        columns = self.coding.compute_unseen_confounds(frame := self.extract_confounds(data))
        return (
            np.hstack([columns, self.coding.encode_confounds(frame)])
            if data.has_drifting_confounds
            else columns
        )

    @property
    def coding(self) -> ConfoundCoding | None:
        """The coding of this view's confounds, or None if it has none."""
        effect = self.early_removal.effect if self.early_removal else self.confound_effect
        return effect.coding if effect else None

    @property
    def terms(self) -> tuple[Term, ...]:
        """The nonlinear confound terms that were selected."""
        return self.coding.terms if self.coding else ()

    @property
    def input_coding(self) -> ConfoundCoding | None:
        """The coding of the input confounds, before any derived columns were added."""
        return self.confound_steps.coding if self.confound_steps else self.coding

    def list_disclosures(self) -> list[str]:
        """Describe the data of single subjects that these steps contain."""
        has_values = self.sorted_values is not None and not self.is_smoothed
        ranks = [f"the sorted values of each feature of {self.name!r}"] * has_values
        return ranks + describe_private_features(
            self.legacy_private_count + len(self.private_features), self.name
        )

    def convert_coding(self, public: PublicCoding) -> "FittedView":
        """Return the same steps for the subjects of the levels that `public` retains."""
        view = replace(self, confound_steps=public.steps)
        if self.confound_effect:
            effect, offsets = public.convert_effect(self.confound_effect)
            view = replace(view, confound_effect=effect, means=self.means + offsets)
        if self.row_steps and self.row_steps.effect:
            effect, offsets = public.convert_effect(self.row_steps.effect)
            steps = replace(self.row_steps, effect=effect, means=self.row_steps.means + offsets)
            if step := steps.harmonization:
                step = step.replace_effect(*public.convert_effect(step.effect))
            view = replace(view, row_steps=replace(steps, harmonization=step))
        if self.early_removal and self.sorted_values is not None:
            effect, offsets = public.convert_effect(self.early_removal.effect)
            view = replace(
                view,
                early_removal=replace(self.early_removal, effect=effect),
                sorted_values=self.sorted_values + offsets,
            )
        return view

    def extract_confounds(self, data: Views) -> pd.DataFrame:
        """Return this view's confounds in `data`, under the names that they had in training."""
        check_visit_level(self.visit_analysis, data.visit_analysis)
        # A view that is being predicted is absent, so it uses the confounds of the first view.
        source_view = self.name if self.name in data.arrays else data.names[0]
        confounds, coding = data.confounds.get(source_view, _NO_CONFOUNDS), self.input_coding
        if coding and STRATUM in coding.levels and STRATUM not in confounds:
            confounds = confounds if len(confounds.columns) else pd.DataFrame(index=data.index)
            confounds = confounds.assign(**{STRATUM: data.get_stratum_labels()})
        if coding and not is_inside_resample():
            confounds = coding.match_training_names(confounds)
        return (
            self.confound_steps.transform_confounds(confounds) if self.confound_steps else confounds
        )


def build_fitted_views(
    layout: Layout, prepared: PreprocessedSample | None
) -> dict[str, FittedView]:
    """Return, by view, the steps that were fitted to all subjects of `layout`.

    `prepared` may be None if the layout `is_preprocessed`, since the pipeline then changes nothing.
    """
    fitted_views = {}
    for view in layout.steps_by_view:
        means, effect, scale_factors = (
            _read_pipeline(layout, prepared, view) if prepared else _build_identity(layout, view)
        )
        sorted_values = np.sort(layout.blocks[view], axis=0) if view in layout.ranks else None
        fitted_views[view] = FittedView(
            view,
            layout.data.columns[view],
            layout.confound_steps.get(view),
            layout.row_steps.get(view),
            layout.early_removals.get(view),
            sorted_values,
            means,
            effect,
            scale_factors,
            layout.data.spaces.get(view),
            visit_analysis=layout.data.visit_analysis,
        )
    _mark_private_state(fitted_views, layout)
    return fitted_views


def _read_pipeline(
    layout: Layout, prepared: PreprocessedSample, view: str
) -> tuple[Floats, ConfoundEffect | None, Floats]:
    """Return the means, the confound effect and the scale factors of `view`."""
    means, transform, effect = prepared.features.means, prepared.views[view], None
    if transform.regression is not None and transform.coefficients is not None:
        block = transform.regression.predictors
        effect = ConfoundEffect(layout.codings[block], means[block], transform.coefficients)
        if view in layout.absorbed and view not in layout.row_steps:
            deviations = layout.data.arrays[view] - means[view]
            effect = effect.add_level_effects(deviations, layout.absorbed[view])
    return means[view], effect, transform.scale_factors


def _build_identity(layout: Layout, view: str) -> tuple[Floats, ConfoundEffect | None, Floats]:
    """Return the `_read_pipeline` of a view that its row steps have already standardised."""
    steps = layout.row_steps[view]
    effect = steps.effect and replace(steps.effect, coefficients=0 * steps.effect.coefficients)
    return np.zeros(len(steps.means)), effect, np.ones(len(steps.means))


def _add_subject_counts(view: FittedView, layout: Layout) -> FittedView:
    """Return `view` with the number of subjects, instead of rows, at each of its quantiles."""
    if (groups := get_group_codes(layout.data)) is None:
        return view
    if view.sorted_values is not None:
        repeats = [count_rows_per_subject(column, groups) for column in layout.blocks[view.name].T]
        view = replace(view, repeat_counts=np.array(repeats))
    if (steps := view.row_steps) and steps.quantile_map and len(steps.quantile_map.knots):
        columns = layout.data.arrays[view.name].T
        counts = np.concatenate([count_subjects_by_value(column, groups)[1] for column in columns])
        view = replace(
            view, row_steps=replace(steps, quantile_map=replace(steps.quantile_map, counts=counts))
        )
    return view


@skip_in_resample
def _mark_private_state(fitted_views: dict[str, FittedView], layout: Layout) -> None:
    """Add what a model file needs to omit single subjects, since it is written without the data."""
    data = layout.data
    codings: dict[int, PublicCoding | None] = {}
    for name, view in fitted_views.items():
        private_features = dict.fromkeys(find_rare_levels(data, name), 0.0)
        private_features |= find_single_subject_features(data, name)
        view = replace(_add_subject_counts(view, layout), private_features=private_features)
        fitted_views[name] = view
        if view.coding is None:
            continue
        if (key := id(view.coding)) not in codings:
            codings[key] = fit_public_coding(data, name, view.coding, view.confound_steps)
        if public := codings[key]:
            fitted_views[name] = replace(view, public_view=view.convert_coding(public))
