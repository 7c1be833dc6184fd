"""The estimators by their names in a study file."""

import re

from covary.estimators.base import LinearModel
from covary.estimators.designs.task_pls import BehavioralPLS, ContrastPLS, MultiblockPLS
from covary.estimators.multiview.bayesian import BayesianCCA
from covary.estimators.multiview.higher_order import HigherOrderCCA
from covary.estimators.multiview.multiset import MultisetCCA, ReferenceCCA
from covary.estimators.multiview.stochastic import StochasticCCA
from covary.estimators.multiview.supervised_local import SupervisedLocalCCA
from covary.estimators.multiview.tensor import TensorCCA
from covary.estimators.nonlinear.deep import DeepCCA
from covary.estimators.nonlinear.kernel import KernelCCA
from covary.estimators.nonlinear.temporal import TemporalKernelCCA
from covary.estimators.regression.pls import PLSRegression
from covary.estimators.sparse.constrained import ConstrainedCCA
from covary.estimators.sparse.longitudinal import LongitudinalSparseCCA
from covary.estimators.sparse.sparse import DiscriminantSparseCCA, SparseCCA
from covary.estimators.sparse.structured import StructuredSparseCCA
from covary.estimators.spectral.ensemble import EnsembleCCA
from covary.estimators.spectral.linear import CCA, PLS, RidgeCCA
from covary.estimators.spectral.mean_centered import MeanCenteredPLS

METHODS: dict[str, type[LinearModel]] = {
    "cca": CCA,
    "pls": PLS,
    "pls_regression": PLSRegression,
    "ridge": RidgeCCA,
    "ensemble": EnsembleCCA,
    "mean_centered_pls": MeanCenteredPLS,
    "behavioral_pls": BehavioralPLS,
    "contrast_pls": ContrastPLS,
    "multiblock_pls": MultiblockPLS,
    "sparse": SparseCCA,
    "structured": StructuredSparseCCA,
    "discriminant": DiscriminantSparseCCA,
    "longitudinal": LongitudinalSparseCCA,
    "constrained": ConstrainedCCA,
    "multiset": MultisetCCA,
    "reference": ReferenceCCA,
    "supervised_local": SupervisedLocalCCA,
    "bayesian": BayesianCCA,
    "tensor": TensorCCA,
    "higher_order": HigherOrderCCA,
    "kernel": KernelCCA,
    "temporal_kernel": TemporalKernelCCA,
    "deep": DeepCCA,
    "stochastic": StochasticCCA,
}
_SPELLINGS = {method.replace("_", ""): method for method in METHODS}
_SPELLINGS |= {"plsc": "pls", "m": "multiset", "k": "kernel", "temporal": "temporal_kernel"}
_SPELLINGS |= {name: f"{name}_pls" for name in ("behavioral", "contrast", "multiblock")}
_SPELLINGS |= {"plsr": "pls_regression"}
_SPELLINGS |= dict.fromkeys(("behavioural", "behaviouralpls"), "behavioral_pls")


def normalize_method_name(value: object) -> object:
    """Return the key in `METHODS` for a method name, an alternative spelling or a class name."""
    if not isinstance(value, str):
        return value
    name = re.sub(r"(?<=.)cca$", "", re.sub(r"[\W_]", "", value).lower())
    name = re.sub(r"(?<=.)sparse$", "", name)
    return re.sub(r"^meancent(er|r)ed(pls)?$", "mean_centered_pls", _SPELLINGS.get(name, name))
