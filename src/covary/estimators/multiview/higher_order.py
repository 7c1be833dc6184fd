"""The covariance-tensor method."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from covary.core.tags import ModelTags
from covary.data.views import Views
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.problem import MultiviewProblem
from covary.preprocessing.parameters import Prepare
from covary.solvers.multiview.deflation import MultiviewSolution, solve_with_deflation
from covary.solvers.multiview.higher_order import ProductMoments


class HigherOrderCCA(JointModel):
    """One variate from each view, with the largest mean product of all of them at once.

    For three or more views that is a higher moment, not a correlation: an odd number of views can
    detect only a skewed source, and a few outlying subjects can dominate the result. The
    covariance tensor is formed only if it is small. With two views this is CCA.

    Parameters
    ----------
    n_components, shrinkage, starts, prepare
        As for `MultisetCCA`.

    Attributes
    ----------
    objective_ : array, (modes,)
        The absolute value of that mean product.

    Examples
    --------
    >>> import numpy as np, covary
    >>> rng = np.random.default_rng(0)
    >>> source, tables = rng.exponential(size=2000), rng.normal(size=(3, 2000, 4))
    >>> tables[..., 2] += 2 * source
    >>> model = HigherOrderCCA().fit(covary.Views(dict(zip("abc", tables))))
    >>> int(model.weights_["b"][1].idxmax())
    2
    """

    statistic_name = "mean product of the first mode"
    method_name = "higher-order canonical correlation analysis"
    method_references = ("luo2015",)
    citation_prefix = "based on"

    def __init__(
        self,
        n_components: int = 1,
        *,
        shrinkage: Any = 0.0,
        starts: int = 10,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.starts = starts
        self.prepare = prepare

    def get_tags(self) -> ModelTags:
        return replace(super().get_tags(), supports_batch_fit=True, is_objective_batched=True)

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        solve_stage = partial(
            ProductMoments(problem.tables).maximize_moment,
            start_count=self.starts,
            tolerance=problem.tolerance,
        )
        return problem.align_signs(
            solve_with_deflation(
                problem.variances, problem.shrinkages, problem.mode_count, solve_stage
            )
        )

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        yield "Each mode maximised the mean product of all views' variates."
