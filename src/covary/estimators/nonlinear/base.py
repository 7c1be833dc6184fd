"""The base class of estimators whose variates are nonlinear in the preprocessed features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.core.diagnostics import skip_in_resample
from covary.core.results import build_mode_index
from covary.core.tags import ModelTags
from covary.data.views import Views
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.problem import MultiviewProblem
from covary.linalg.nonlinear_correlation import compute_nonlinear_correlations
from covary.preprocessing.confounds.coding import ConfoundEffect
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.samples.basis import build_orthonormal_basis
from covary.samples.protocol import SampleBatch
from covary.samples.regression import Regression
from covary.samples.rows import RowSample
from covary.solvers.multiview.deflation import MultiviewSolution


@dataclass(frozen=True)
class VariateAdjustment:
    """The centring, confound removal and signs that convert a function's values to variates."""

    means: Floats
    confounds: ConfoundEffect | None
    signs: Floats


def build_confound_bases(layout: Layout, rows: Any = slice(None)) -> list[Floats]:
    """Return for each view an orthonormal basis of the intercept and its confounds in `rows`."""
    block_names = [steps.confounds for steps in layout.steps_by_view.values()]
    parts = {name: [] if name is None else [layout.blocks[name][rows]] for name in block_names}
    row_count = len(np.arange(len(layout))[rows])
    bases = {name: build_orthonormal_basis(blocks, row_count) for name, blocks in parts.items()}
    return [bases[name] for name in block_names]


class NonlinearModel(JointModel):
    """Each variate is a function of one view, residualised on that view's confounds.

    Removing confounds from the features does not remove them from functions of the features: sites
    that differ in their noise differ in the mean of any square.

    Attributes
    ----------
    weights_ : dict of view -> data frame, features x modes
        Of the linear function that is nearest to each variate. The variates do not use them.
    nonlinear_loadings_ : dict of view -> data frame, features x modes
        The correlation of a smooth function of each feature with its variate, from 0 to 1. A linear
        loading is near 0 for a feature whose square matters.
    """

    uses_principal_axes = False
    _training_variates: dict[str, Floats]
    nonlinear_loadings_: dict[str, Any]
    _fitted_rows: Any = slice(None)

    def get_tags(self) -> ModelTags:
        return replace(super().get_tags(), is_nonlinear=True)

    def _fit_functions(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        """Fit and store each view's function. The returned `weights` are its training values."""
        raise NotImplementedError

    def _evaluate_view(self, view: str, inputs: Floats, data: Views) -> Floats:
        """Return the function of `view` at `inputs`: its preprocessed features or their
        components.
        """
        raise NotImplementedError

    def _fit_modes(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        modes, weights = self._fit_functions(problem, layout, prepared), []
        self._input_axes, self._variate_adjustments, self._training_variates = {}, {}, {}
        for (view, steps), table, values in zip(
            problem.views.items(), problem.tables, modes.weights, strict=True
        ):
            self._input_axes[view] = (
                steps.axes.map_to_features(np.eye(table.shape[1])) if steps.axes.factors else None
            )
            block, effect, rows = layout.steps_by_view[view].confounds, None, self._fitted_rows
            confounds = {} if block is None else {block: layout.blocks[block][rows]}
            sample = RowSample.from_blocks({view: values, **confounds})
            if block is not None:
                coefficients = Regression.from_sample(sample, block).compute_coefficients(
                    sample, view
                )
                sample = sample.subtract_prediction(view, block, coefficients)
                effect = ConfoundEffect(layout.codings[block], sample.means[block], coefficients)
            self._variate_adjustments[view] = VariateAdjustment(
                sample.means[view], effect, np.ones(problem.mode_count)
            )
            self._training_variates[view] = sample.blocks[view]
            weights.append(_fit_linear_approximation(table[rows], sample.blocks[view]))
        return modes._replace(weights=weights)

    def _add_variates(self, features: SampleBatch, weights: Mapping[str, Floats]) -> SampleBatch:
        assert isinstance(features, RowSample)
        variates, self.nonlinear_loadings_ = self._training_variates, {}
        del self._training_variates
        self._record_nonlinear_loadings(features, variates)
        blocks: dict[Any, Floats] = {(view, "variates"): x for view, x in variates.items()}
        return replace(features, blocks={**features.blocks, **blocks})

    @skip_in_resample
    def _record_nonlinear_loadings(
        self, features: RowSample, variates: Mapping[str, Floats]
    ) -> None:
        for view, scores in variates.items():
            self.nonlinear_loadings_[view] = compute_nonlinear_correlations(
                features.blocks[view], scores
            )

    def _apply_signs(self, signs: Floats) -> None:
        self._variate_adjustments = {
            view: replace(step, signs=signs) for view, step in self._variate_adjustments.items()
        }
        self.nonlinear_loadings_ = {
            view: pd.DataFrame(
                values, self.fitted_views_[view].columns, build_mode_index(len(signs))
            )
            for view, values in self.nonlinear_loadings_.items()
        }

    def apply_weights(self, features: Mapping[str, Floats], data: Views) -> dict[str, Floats]:
        variates = {}
        for view, values in features.items():
            axes, adjustment = self._input_axes[view], self._variate_adjustments[view]
            scores = (
                self._evaluate_view(view, values if axes is None else values @ axes, data)
                - adjustment.means
            )
            if adjustment.confounds is not None:
                scores -= adjustment.confounds.compute_effects(
                    self.fitted_views_[view].extract_confounds(data)
                )
            variates[view] = scores * adjustment.signs
        return variates


def _fit_linear_approximation(table: Floats, variates: Floats) -> Floats:
    """Return the minimum-norm least-squares weights that predict `variates` from `table`."""
    sample, axes = RowSample.from_blocks({"": table}).rotate_block("")
    inverse_squares = compute_inverse_sqrt(axes.variances, axes.variances > 0) ** 2 / max(
        1, len(table) - 1
    )
    return axes.map_to_features(inverse_squares[:, None] * (sample.blocks[""].T @ variates))
