"""Sparse CCA, and its supervised variant."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from covary.core.tags import ModelTags
from covary.data.views import Views
from covary.estimators.guides import encode_label_groups
from covary.estimators.sparse.base import (
    DEFAULT_START_COUNT,
    DEFAULT_TOLERANCE,
    AscentModel,
    Deflation,
    PerView,
)
from covary.estimators.sparse.penalty_terms import ViewStructure, validate_penalty_parameter
from covary.preprocessing.layout import Layout
from covary.preprocessing.parameters import Prepare
from covary.samples.basis import build_indicators


class SparseCCA(AscentModel):
    """CCA or PLS of two or more views, with weights of which most are zero.

    Parameters
    ----------
    n_components : int
    l1_bound : float in (0, 1], or a dict by view
        The weights' L1 norm is at most this fraction of √p times their L2 norm, as in PMA. The
        fraction of non-zero weights is at least its square. 1 (for an omitted view) is no bound.
    shrinkage : float in [0, 1], "auto", or a dict by view
        As for `RidgeCCA`. 1 ignores the correlations within a view, which is sparse PLS; 0 uses
        its sample covariance, and excludes features that only correlate with relevant ones.
    nonnegative : bool, or a dict by view
    connections : a view's name, or a list of pairs of views
        As for `MultisetCCA`.
    deflation : "auto", "covariance" or "scores"
        A mode is subtracted from the covariance between the views, as in PMA, or each view's
        variate is regressed out of it. "auto" does the first with a shrinkage of 1, unless a mode
        then repeats an earlier one; and always for non-negative weights.
    starts : int, or a dict of view -> features x modes
        The number of deterministic starts, of which the first is PMA's; or the initial weights.
    tol : float
        The relative change of the weights at which to stop.
    prepare : Prepare or None

    Attributes
    ----------
    objective_ : array, (modes,)
        The covariance of each mode, after deflation of the earlier modes.

    Examples
    --------
    >>> import numpy as np
    >>> x, y = np.random.default_rng(0).normal(size=(2, 100, 200))
    >>> x[:, :3] += 2 * y[:, :1]
    >>> model = SparseCCA(l1_bound={"X": 0.12, "Y": 0.07}).fit(x, y)
    >>> np.flatnonzero(model.weights_["X"][1]).tolist()
    [0, 1, 2]
    """

    method_name = "sparse canonical correlation analysis"
    method_references = ("witten2009",)
    citation_prefix = "based on"

    def __init__(
        self,
        n_components: int = 1,
        *,
        l1_bound: PerView = 0.5,
        shrinkage: Any = 1.0,
        nonnegative: bool | Mapping[str, bool] = False,
        connections: Any = None,
        deflation: Deflation = "auto",
        starts: int | Mapping[str, Any] = DEFAULT_START_COUNT,
        tol: float = DEFAULT_TOLERANCE,
        prepare: Prepare | None = None,
    ) -> None:
        self.n_components = n_components
        self.l1_bound = l1_bound
        self.shrinkage = shrinkage
        self.nonnegative = nonnegative
        self.connections = connections
        self.deflation = deflation
        self.starts = starts
        self.tol = tol
        self.prepare = prepare


class DiscriminantSparseCCA(SparseCCA):
    """Sparse CCA that prefers variates which differ between the groups of the data's `labels`.

    Each view's within-group covariance is added to its metric. New subjects need no labels.

    Parameters
    ----------
    discrimination : float, or a dict by view
        The weight of that covariance. 0 gives `SparseCCA`, which has the other parameters.

    Examples
    --------
    >>> import numpy as np, covary
    >>> patient, (x, y) = np.arange(100) % 2, np.random.default_rng(0).normal(size=(2, 100, 8))
    >>> x[:, 0], y[:, 5] = x[:, 0] + 3 * patient, y[:, 5] + 3 * patient
    >>> model = DiscriminantSparseCCA().fit(covary.Views({"x": x, "y": y}, labels=patient))
    >>> int(model.weights_["y"][1].idxmax())
    5
    """

    method_name = "discriminant sparse canonical correlation analysis"
    method_references = ("witten2009",)
    citation_prefix = "extending"

    def __init__(
        self,
        n_components: int = 1,
        *,
        discrimination: PerView = 1.0,
        l1_bound: PerView = 0.5,
        shrinkage: Any = 1.0,
        nonnegative: bool | Mapping[str, bool] = False,
        connections: Any = None,
        deflation: Deflation = "auto",
        starts: int | Mapping[str, Any] = DEFAULT_START_COUNT,
        tol: float = DEFAULT_TOLERANCE,
        prepare: Prepare | None = None,
    ) -> None:
        super().__init__(
            n_components,
            l1_bound=l1_bound,
            shrinkage=shrinkage,
            nonnegative=nonnegative,
            connections=connections,
            deflation=deflation,
            starts=starts,
            tol=tol,
            prepare=prepare,
        )
        self.discrimination = discrimination

    def get_tags(self) -> ModelTags:
        return replace(
            super().get_tags(), uses_labels=True, supports_label_blocks=True, supports_device=False
        )

    def build_layout(self, data: Views, stores_state: bool = False) -> Layout:
        layout = super().build_layout(data, stores_state)
        codes = encode_label_groups(layout.data, type(self).__name__)
        return layout.with_label_indicators(build_indicators(codes))

    def build_structures(self, data: Views) -> dict[str, ViewStructure]:
        encode_label_groups(data, type(self).__name__)
        weights = validate_penalty_parameter(
            "discrimination", self.discrimination, data.names, is_fraction=False
        )
        return {view: ViewStructure(within_group_weight=weight) for view, weight in weights.items()}
