"""CCA of views whose features form a matrix or an array."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.memory import check_memory
from covary.core.results import build_mode_index
from covary.core.tags import ModelTags
from covary.data.per_view import broadcast_to_views
from covary.data.spatial.tensor_shapes import TensorLayout, infer_tensor_layout
from covary.data.views import Views
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.problem import MultiviewProblem
from covary.fitting.scoring import HELD_OUT_COVARIANCE
from covary.linalg.signs import compute_mode_signs
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.preprocessing.pipeline import PreprocessedSample
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.separable import solve_separable_modes

_MAX_AXIS_LENGTH, _MAX_MOMENT_FEATURE_COUNT = 2_000, 500
_MIN_SYMMETRIC_RIDGE = 0.05
"""For a symmetric matrix, whose two vectors could otherwise cancel in any node at no cost."""


class TensorCCA(JointModel):
    """CCA with one vector of weights for each axis of a view, such as channels and times.

    A feature's weight is the product of its axes' weights, so far fewer are fitted. With matrices
    this is two-dimensional CCA. A view may also be a flat table, and there may be more than two.

    Parameters
    ----------
    n_components : int
    shapes : dict of view -> lengths of the axes
        For columns that are a flattened array, with the last axis changing fastest. Arrays of
        three or more dimensions, columns with a MultiIndex, volumes and connectivity matrices
        define their own axes.
    shrinkage, connections, starts, prepare
        As for `MultisetCCA`.

    Attributes
    ----------
    axis_weights_ : dict of view -> list of data frames, positions x modes
        Unit vectors. From mode 2 on, they apply to the entries deflated by the earlier variates.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> eeg, scores = rng.normal(size=(100, 16, 30)), rng.normal(size=(100, 3))
    >>> eeg[:, 5, 10:20] += scores[:, :1]
    >>> channels, times = TensorCCA().fit(eeg, scores).axis_weights_["X"]
    >>> int(channels[1].idxmax())
    5
    """

    uses_principal_axes, accepts_tensors = False, True
    degeneracy_hint = "Set shrinkage, such as 'auto'."
    statistic_name, statistic_score = "objective of the first mode", HELD_OUT_COVARIANCE
    method_name = "tensor canonical correlation analysis"
    method_references = ("zhuang2020",)
    citation_prefix = "see"

    def __init__(
        self,
        n_components: int = 1,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        shrinkage: Any = 0.0,
        connections: Any = None,
        starts: int = 6,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.shapes = shapes
        self.shrinkage = shrinkage
        self.connections = connections
        self.starts = starts
        self.prepare = prepare

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(),
            supports_batch_fit=True,
            requires_rows=False,
            supports_row_batches=True,
            max_moment_feature_count=_MAX_MOMENT_FEATURE_COUNT,
            is_objective_batched=True,
        )

    def _infer_layouts(self, data: Views) -> dict[str, TensorLayout]:
        """Return the layout of each view that has more than one axis."""
        if not isinstance(self.shapes, Mapping | None):
            raise InputError(f"shapes is by view, as in {{'eeg': (64, 256)}}, not {self.shapes!r}.")
        shapes = broadcast_to_views("shapes", self.shapes, data.names).items()
        return {v: layout for v, shape in shapes if (layout := infer_tensor_layout(data, v, shape))}

    def build_structures(self, data: Views) -> dict[str, TensorLayout]:
        layouts = self._infer_layouts(data)
        parameters = self.get_preprocessing().resolve_view_parameters(data.names)
        for view, layout in layouts.items():
            if parameters[view].pca is not None or parameters[view].has_sparse_reduction:
                raise InputError(
                    f"Reducing view {view!r} would undo its axes. Reduce only the flat views, "
                    "as in pca = {'behavior': 5}."
                )
            if max(layout.column_indices.shape) > _MAX_AXIS_LENGTH:
                raise InputError(
                    f"View {view!r} has an axis of {max(layout.column_indices.shape):,} positions; "
                    f"the limit is {_MAX_AXIS_LENGTH:,}. Downsample it."
                )
            description = f"View {view!r} as an array of {layout.column_indices.shape}"
            check_memory(
                24 * len(data) * layout.column_indices.size, description, "Use a coarser grid."
            )
        if not layouts:
            emit_warning(
                f"None of the views {format_list(data.names)} has axes, so this is CCA. Set shapes."
            )
        return layouts

    def _count_free_weights(self, data: Views, ranks: dict[str, Any]) -> Mapping[str, Any]:
        return ranks | {
            view: np.minimum(ranks[view], sum(len(axis) - 1 for axis in layout.axes) + 1)
            for view, layout in self._infer_layouts(data).items()
        }

    def _solve_separable(
        self, problem: MultiviewProblem
    ) -> tuple[MultiviewSolution, list[list[Floats]]]:
        sample, feature_maps, shrinkages = problem.sample, [], []
        batch_shape = sample.subject_count.shape
        for view, shrinkage, variances in zip(
            problem.views, problem.shrinkages, problem.variances, strict=True
        ):
            ridge = np.zeros((*batch_shape, 1))
            if layout := problem.structures.get(view):
                ridge += _MIN_SYMMETRIC_RIDGE * layout.is_symmetric * variances.mean(-1)[..., None]
                feature_maps.append(layout.sum_by_feature)
            else:  # along its principal axes, a view has at most as many columns as rows
                sample, axes = sample.rotate_block(view)
                feature_maps.append(axes.map_to_features)
            shrinkages.append(np.maximum(shrinkage, ridge / (1 + ridge)).reshape(-1, 1))
        tables = replace(problem, sample=sample).factor_covariance()
        arrays = [
            problem.structures[view].to_tensor(table) if view in problem.structures else table
            for view, table in zip(problem.views, tables, strict=True)
        ]
        del tables
        modes, factors = solve_separable_modes(
            arrays if batch_shape else [array[None] for array in arrays],
            shrinkages,
            problem.graph.index_pairs,
            problem.mode_count,
            self.starts,
            problem.tolerance,
        )
        index = slice(None) if batch_shape else 0
        weights = [f(w[index]) for f, w in zip(feature_maps, modes.weights, strict=True)]
        return modes._replace(weights=weights, objectives=modes.objectives[index]), factors

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        return self._solve_separable(problem)[0]

    def _fit_modes(
        self, problem: MultiviewProblem, layout: Layout, prepared: PreprocessedSample
    ) -> MultiviewSolution:
        modes, factors = self._solve_separable(problem)
        self.axis_weights_ = {
            view: [
                pd.DataFrame(values[0], axis, build_mode_index(problem.mode_count))
                for values, axis in zip(view_factors, problem.structures[view].axes, strict=True)
            ]
            for view, view_factors in zip(problem.views, factors, strict=True)
            if view in problem.structures
        }
        return modes

    def _apply_signs(self, signs: Floats) -> None:
        """Make each axis's largest weight positive, except on the last, which carries the sign."""
        for tables in self.axis_weights_.values():
            flips = [compute_mode_signs([table.to_numpy()]) for table in tables[:-1]]
            flips.append(signs * np.prod(flips, axis=0))
            tables[:] = [table * flip for table, flip in zip(tables, flips, strict=True)]

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        for view, axis_weights in self.axis_weights_.items():
            shape = " x ".join(str(len(weights)) for weights in axis_weights)
            name = data.variables.get_name(view)
            yield f"The weights of {name} were an outer product over its {shape} entries."
