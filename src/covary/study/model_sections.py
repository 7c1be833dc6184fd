"""The sections of a study file that describe an estimator."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator

from covary.estimators.base import LinearModel
from covary.study.estimator_names import METHODS, normalize_method_name
from covary.study.sections import Count, CountOrZero, Section

if TYPE_CHECKING:
    Method = str
else:
    Method = Literal[*METHODS]


class Tuning(Section):
    grid: dict[str, Any]
    folds: Count = 5
    stability: bool = False


# Each estimator validates its parameters, so they are typed `Any` here.
class Model(Section):
    method: Annotated[Method, BeforeValidator(normalize_method_name)] = "cca"
    n_components: Any = None
    shrinkage: Any = None
    contrasts: dict[str, dict[str, float]] | None = None
    n_folds: Any = None
    n_repeats: Any = None
    l1_bound: Any = None
    nonnegative: Any = None
    deflation: Any = None
    tol: Any = None
    group_bound: Any = None
    smoothness: Any = None
    fusion: Any = None
    discrimination: Any = None
    visits: Any = None
    shared_bound: Any = None
    bounds: Any = None
    constraints: Any = None
    unit_variance: Any = None
    criterion: Any = None
    connections: Any = None
    guidance: Any = None
    joint_ica: Any = None
    n_neighbors: Any = None
    separation: Any = None
    level_size: Any = None
    max_factors: Any = None
    noise: Any = None
    shapes: Any = None
    kernel: Any = None
    gamma: Any = None
    kernel_params: Any = None
    n_landmarks: Any = None
    lags: Any = None
    lagged: Any = None
    hidden: Any = None
    validation_size: Any = None
    patience: Any = None
    max_epochs: Any = None
    batch_size: Any = None
    learning_rate: Any = None
    weight_decay: Any = None
    device: Any = None
    max_passes: Any = None
    starts: Count | None = None
    tune: Tuning | None = None

    @property
    def estimator_class(self) -> type[LinearModel]:
        """The estimator class that `method` names."""
        return METHODS[self.method]

    @property
    def uses_labels(self) -> bool:
        """Whether the estimator requires [labels]."""
        tuned_names = {"lasso", "discrimination"} & set(self.tune.grid if self.tune else ())
        is_supervised = self.method in ("discriminant", "supervised_local") or self.discrimination
        return bool(is_supervised or tuned_names or self.reads_label_cells)

    @property
    def reads_label_cells(self) -> bool:
        """Whether [labels] holds the factors of the estimator's cells."""
        return self.estimator_class().get_tags().reads_label_cells


class Preparation(Section):
    missing: Literal["drop", "error", "impute", "pairwise"] = "drop"
    distribution: Any = None
    scale: Any = None
    pca: Any = None
    pca_l1_bound: Any = None
    lasso: Any = None
    max_missing: Any = None
    max_dominant: Any = None
    harmonize: Any = None
    expand_confounds: bool | None = None
    square_confounds: bool | None = None
    normalize_confounds: bool | None = None
    fit_imputed: bool | None = None


class MarkerSettings(Section):
    n_components: Any = None
    scaling: Literal["auto", "global_mean", "ssm", "none"] | None = None
    specificity: Any = None
    threshold: Any = None
    patients: Any = None
    target: Any = None
    direction: Any = None
    n_derivation: Any = None
    simulations: Count = 1_000
    bootstraps: CountOrZero = 500
    permutations: CountOrZero = 9_999
