"""Assign each view to the row steps or to the moment-based pipeline, and build the `Layout`."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.data.views import Views
from covary.preprocessing.confounds.absorption import get_level_codes
from covary.preprocessing.confounds.coding import AbsorbedLevels, EarlyRemoval
from covary.preprocessing.confounds.expansion import ConfoundSteps
from covary.preprocessing.layout import Layout, code_confounds
from covary.preprocessing.pipeline import ViewSteps
from covary.preprocessing.steps.ranks import Ranks
from covary.preprocessing.view_parameters import ViewParameters
from covary.samples.levels import equalize_levels

_RANKED_RESIDUALS_WARNING = (
    "Ranks were taken after removing the confounds, for comparison with published work only. That "
    "order leaves residual confounding in tied scores; distribution 'rank' does not."
)


def assemble_layout(
    data: Views,
    parameters_by_view: Mapping[str, ViewParameters],
    confound_steps: Mapping[str, ConfoundSteps],
    scale_invariant_views: Collection[str],
    requires_imputer: bool,
) -> Layout:
    """Return the layout of validated `data`, to which `confound_steps` were already applied.

    If `requires_imputer` is true, every view goes through the row steps. For
    `scale_invariant_views`, see `Prepare.build_layout`.
    """
    confound_blocks, codings, blocks = code_confounds(data)
    steps_by_view, ranks, early_removals, row_step_parameters, absorbed = {}, {}, {}, {}, {}
    for view, values in data.arrays.items():
        parameters = parameters_by_view[view]
        is_scale_invariant = view in scale_invariant_views and parameters.pca is None
        steps = ViewSteps(
            confound_blocks.get(view),
            False,
            parameters.pca,
            is_regularized=view not in scale_invariant_views,
        )
        if (codes := get_level_codes(data, view)) is not None:
            absorbed[view] = AbsorbedLevels(
                codes, codings[confound_blocks[view]].encode_confounds(data.confounds[view])
            )
            steps = replace(steps, absorbed_fraction=int(codes.max()) / len(codes))
        if (
            requires_imputer
            or parameters.requires_rows
            or (codes is not None and parameters.distribution)
        ):
            if parameters.distribution == "rank_residuals":
                raise InputError(
                    "distribution 'rank_residuals' reproduces a published protocol, which has "
                    "no missing values, filters, robust scaling or harmonization. Use 'rank'."
                )
            row_step_parameters[view] = replace(
                parameters, scale=parameters.scale or is_scale_invariant
            )
            steps_by_view[view] = steps
            continue
        if parameters.distribution == "rank_residuals" and (
            block := confound_blocks.pop(view, None)
        ):
            early_removals[view] = EarlyRemoval.from_values(values, codings[block], blocks[block])
            values = early_removals[view].remove_confounds(values, data.confounds[view])
            emit_warning(_RANKED_RESIDUALS_WARNING)
        blocks[view] = values if codes is None else equalize_levels(values, codes)
        steps_by_view[view] = replace(
            steps,
            confounds=confound_blocks.get(view),
            scale=bool(parameters.scale) or is_scale_invariant,
        )
        if parameters.distribution is not None:
            ranks[view] = Ranks(values)
    layout = Layout(
        blocks,
        steps_by_view,
        codings,
        ranks,
        early_removals,
        data,
        confound_steps,
        row_step_parameters,
        {},
        {},
        absorbed,
    )
    return layout.with_row_steps(data.arrays) if row_step_parameters else layout
