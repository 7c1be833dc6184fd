"""Build the estimator that a study describes."""

from typing import Any

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.views import Views
from covary.estimators.base import LinearModel
from covary.estimators.tuned import Tuned
from covary.io.images.structure import read_adjacency, read_feature_groups
from covary.study.estimator_names import METHODS
from covary.study.model_sections import Model
from covary.study.schema import Study


def build_model(
    study: Study, section: Model | None = None, data: Views | None = None
) -> LinearModel:
    """Return the estimator of `section`, by default [model], with the settings of [prepare].

    The features' groups and graphs are read only if `data` is given.
    """
    section = section or study.model
    parameters = section.model_dump(exclude_none=True, exclude={"method", "tune"})
    model = section.estimator_class()
    for name in set(parameters) - set(model.get_params()):
        valid_methods = [
            method
            for method, estimator_class in METHODS.items()
            if name in estimator_class().get_params()
        ]
        raise InputError(
            f"{name} belongs to method {format_list(valid_methods)}, but the method is "
            f"{section.method!r}."
        )
    parameters |= {"random_state": study.seed} if "random_state" in model.get_params() else {}
    parameters |= _read_feature_structure(study, section, data)
    preparation = model.get_default_preprocessing().set_params(
        **study.prepare.model_dump(exclude_defaults=True)
    )
    model.set_params(prepare=preparation, **parameters)
    if (tune := section.tune) is None:
        return model
    grid = {
        f"prepare__{n}" if n in preparation.get_params() else n: values
        for n, values in tune.grid.items()
    }
    return Tuned(model, grid, n_folds=tune.folds, stability=tune.stability, random_state=study.seed)


def _read_feature_structure(study: Study, section: Model, data: Views | None) -> dict[str, Any]:
    groups = {
        name: view.feature_groups for name, view in study.views.items() if view.feature_groups
    }
    graphs = {name: view for name, view in study.views.items() if view.graph}
    if section.method != "structured":
        if (groups or graphs) and not any(model.method == "structured" for model in study.models):
            raise InputError("A view's feature_groups and graph are for the method 'structured'.")
        return {}
    if not (groups or graphs):
        raise InputError("The method 'structured' needs a view with feature_groups or a graph.")
    if data is None:
        return {}
    return {
        "groups": {name: read_feature_groups(paths, data, name) for name, paths in groups.items()},
        "graph": {
            name: read_adjacency(view.graph_file) if view.graph_file else view.graph
            for name, view in graphs.items()
        },
    }
