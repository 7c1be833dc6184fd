"""CCA between neighbouring subjects of the same group, with Fisher's discriminant added."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.tags import ModelTags
from covary.core.validation import validate_count, validate_nonnegative
from covary.data.views import Views
from covary.estimators.guides import build_label_guide, encode_label_groups
from covary.estimators.multiview.base import JointModel
from covary.estimators.multiview.problem import MultiviewProblem
from covary.preprocessing.parameters import Prepare
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.local import TermWeights, solve_local_modes

_MAX_NEIGHBOR_COUNT, _MAX_LEVEL_COUNT = 1_000, 20


class SupervisedLocalCCA(JointModel):
    """Variates of two or more views that agree among neighbours, and separate the `labels`.

    `transform` joins them as features for a classifier. New subjects need no labels.

    Parameters
    ----------
    n_components : int
    n_neighbors : int, or a list such as [20, 10, 5]
        In a subject's own group, where it counts itself, and outside it. A list gives the
        hierarchical form: each level works on the scores of the one before.
    separation : float
        The weight of the covariance with the neighbours in other groups, which is subtracted.
    discrimination : float
        The weight of each variate's variance between the groups.
    level_size : int
        The number of modes that a level passes to the next.
    shrinkage, connections, prepare
        As for `MultisetCCA`.

    Examples
    --------
    >>> import covary
    >>> patient, (x, y) = np.arange(200) % 2, np.random.default_rng(0).normal(size=(2, 200, 6))
    >>> x[:, 0], y[:, 4] = x[:, 0] + 2 * patient, y[:, 4] + 2 * patient
    >>> model = SupervisedLocalCCA().fit(covary.Views({"x": x, "y": y}, labels=patient))
    >>> int(model.weights_["y"][1].idxmax())
    4
    """

    method_name = "supervised local canonical correlation analysis"
    method_references = ("zhuang2020",)
    citation_prefix = "adapted from the formulation in"

    def __init__(
        self,
        n_components: int = 1,
        *,
        n_neighbors: int | Sequence[int] = 10,
        separation: float = 0.5,
        discrimination: float = 1.0,
        level_size: int = 20,
        shrinkage: Any = "auto",
        connections: Any = None,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.n_neighbors = n_neighbors
        self.separation = separation
        self.discrimination = discrimination
        self.level_size = level_size
        self.shrinkage = shrinkage
        self.connections = connections
        self.prepare = prepare

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(),
            supports_batch_fit=True,
            uses_labels=True,
            supports_label_blocks=True,
        )

    def build_guide(self, data: Views) -> dict[str, Floats]:
        return build_label_guide(data, type(self).__name__)

    def build_structures(self, data: Views) -> NDArray[np.intp]:
        return encode_label_groups(data, type(self).__name__)

    def get_neighbor_counts(self) -> list[int]:
        """Return the validated number of neighbours for each level."""
        setting = self.n_neighbors
        counts = (
            list(setting) if isinstance(setting, list | tuple | range | np.ndarray) else [setting]
        )
        validate_count("The number of levels in n_neighbors", len(counts), maximum=_MAX_LEVEL_COUNT)
        return [
            validate_count("n_neighbors", count, maximum=_MAX_NEIGHBOR_COUNT) for count in counts
        ]

    def _get_term_weights(self) -> TermWeights:
        return TermWeights(
            *(validate_nonnegative(name, getattr(self, name)) for name in TermWeights._fields)
        )

    def check_settings(self, views: list[str]) -> None:
        super().check_settings(views)
        self._get_term_weights()
        size = validate_count("level_size", self.level_size, maximum=_MAX_NEIGHBOR_COUNT)
        if len(self.get_neighbor_counts()) > 1 and self.n_components > size:
            raise InputError(f"n_components is {self.n_components}, but level_size only {size}.")

    def _solve_modes(self, problem: MultiviewProblem) -> MultiviewSolution:
        *earlier, last = self.get_neighbor_counts()
        levels = [*((count, self.level_size) for count in earlier), (last, problem.mode_count)]
        modes = solve_local_modes(
            problem.tables,
            problem.shrinkages,
            problem.graph.index_pairs,
            problem.structures,
            levels,
            self._get_term_weights(),
        )
        return problem.align_signs(modes)

    def describe_method(self, data: Views) -> Iterator[str]:
        yield from super().describe_method(data)
        neighbor_counts = ", then ".join(map(str, self.get_neighbor_counts()))
        yield (
            f"Covariances were taken over each subject's {neighbor_counts} nearest neighbours with "
            f"the same label, less {self.separation:g} times those with others. The variance "
            f"between the groups had a weight of {self.discrimination:g}."
        )
