"""One interface to covary's estimators and to the pipelines and searches that wrap them."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.tags import ModelTags, StatisticKind
from covary.data.connections import ConnectionGraph
from covary.data.views import Views, check_views
from covary.fitting.protocol import is_batch_model
from covary.preprocessing.parameters import Prepare


def _is_pipeline(model: Any) -> bool:
    """Recognise a `Pipeline` without importing it, which would import all of `scipy.stats`."""
    return isinstance(getattr(model, "steps", None), list | tuple) and hasattr(model, "named_steps")


def _is_search(model: Any) -> bool:
    return hasattr(model, "estimator") and not isinstance(model, type)


def _list_layers(model: Any) -> list[Any]:
    """Return `model`, then each last pipeline step or searched estimator inside it."""
    if _is_pipeline(model):
        return [model, *_list_layers(model[-1])]
    return [model, *_list_layers(model.estimator)] if _is_search(model) else [model]


def is_built_in(definition: Any) -> bool:
    """Return whether a class or function is defined by covary, rather than by a user."""
    return bool(definition.__module__.startswith("covary."))


def get_base_estimator(model: Any) -> Any:
    """Return the estimator inside any pipelines and searches, as the user configured it."""
    return _list_layers(model)[-1]


def get_final_estimator(model: Any) -> Any:
    """Return the estimator inside a fitted model. Of a search, that is the best candidate."""
    while _is_pipeline(model) or hasattr(model, "best_estimator_"):
        model = model[-1] if _is_pipeline(model) else model.best_estimator_
    return model


def has_search(model: Any) -> bool:
    """Return whether `model` is, or ends in, a scikit-learn search."""
    return any(map(_is_search, _list_layers(model)))


def unwrap_with_data(model: Any, data: Views) -> tuple[Any, Views]:
    """Return the innermost part of a fitted model that takes `Views`, and its input."""
    if hasattr(model, "best_estimator_"):
        return unwrap_with_data(model.best_estimator_, data)
    if _is_pipeline(model):
        transformed_data = model[:-1].transform(data) if len(model) > 1 else data
        if isinstance(transformed_data, Views):
            return unwrap_with_data(model[-1], transformed_data)
    return model, data


def _get_declared_tags(model: Any) -> ModelTags:
    has_tags = hasattr(model, "get_tags") and not isinstance(model, type)
    return model.get_tags() if has_tags else ModelTags()


def get_tags(model: Any) -> ModelTags:
    """Return the tags of any estimator. A wrapper never permits more than what it wraps."""
    if (estimator := get_base_estimator(model)) is model and hasattr(model, "get_tags"):
        return _get_declared_tags(model)
    tags = _get_declared_tags(estimator)
    parts = model.get_params().values() if hasattr(model, "get_params") else ()
    return replace(
        tags,
        supports_batch_fit=False,
        is_spectral=False,
        null_statistic=StatisticKind.REFIT,
        cross_product_statistic=None,
        prewhitens_scores=False,
        supports_stepwise_split_half=tags.supports_stepwise_split_half and not has_search(model),
        uses_labels=any(
            part.uses_labels if isinstance(part, Prepare) else _get_declared_tags(part).uses_labels
            for part in parts
        ),
    )


def get_connection_graph(model: Any, views: Iterable[str]) -> ConnectionGraph:
    """Return the pairs of views that `model` relates."""
    estimator = get_base_estimator(model)
    return (
        estimator.get_connections(views)
        if is_batch_model(estimator)
        else ConnectionGraph.from_connections(views)
    )


def get_first_preprocessing(model: Any) -> Prepare:
    """Return the first `Prepare` that the data reach in `model`, or else the default."""
    for layer in _list_layers(model):
        for step in [step for _, step in layer.steps] if _is_pipeline(layer) else [layer]:
            if isinstance(step, Prepare):
                return step
            if is_batch_model(step):
                return step.get_preprocessing()
    return Prepare()


def check_not_marker(model: Any) -> None:
    """Raise InputError for a marker, which has no modes to test or to resample."""
    if _get_declared_tags(get_base_estimator(model)).is_marker:
        raise InputError(
            "A marker has one view, and this relates two or more. Its fit has `p_value_` and "
            "`z_map_`, compare_markers validates it, and its `score` rates it in a new cohort."
        )


def check_no_cells(model: Any, usage: str) -> None:
    """Raise InputError for a model of groups and conditions, which `usage` does not support."""
    if _get_declared_tags(estimator := get_base_estimator(model)).has_cells:
        raise InputError(
            f"{usage} does not support {type(estimator).__name__}, because it would ignore the "
            "cells of the design. Pass that estimator directly to permutation_test, holdout, "
            "bootstrap, split_half, feature_test or analyze, with any preprocessing as its "
            "`prepare`."
        )


def fit_clone(model: Any, data: Views) -> Any:
    """Return a clone of `model` that is fitted to `data`."""
    check_not_marker(model)
    if isinstance(model, type) or not (hasattr(model, "fit") and hasattr(model, "transform")):
        raise InputError(f"Expected an estimator such as covary.CCA(), but got {model!r}.")
    if check_views(data).refits_test_confounds:  # it must not change the model's inner search
        data = copy(data)
        data.refits_test_confounds = False
    return clone(model).fit(data)


def clone_with_modes(model: Any, mode_count: int) -> Any:
    """Clone a model, pipeline or search, and set its estimator's `n_components`."""
    get_base_estimator(extended := clone(model)).set_params(n_components=mode_count)
    return extended


def replace_single_component(model: Any) -> Any:
    """Return `model`, with a regression of one component replaced by its spectral equivalent."""
    if not _get_declared_tags(get_base_estimator(model)).predicts_targets:
        return model
    if _is_pipeline(model):
        return clone(model).set_params(**{model.steps[-1][0]: replace_single_component(model[-1])})
    return model.build_first_mode_model() if getattr(model, "n_components", 0) == 1 else model


def compute_variates(model: Any, data: Views) -> dict[str, Floats]:
    """Return each view's variates through `transform`, which pipelines and searches have too."""
    parts = np.hsplit(np.asarray(model.transform(data)), len(data.names))
    return dict(zip(data.names, parts, strict=True))


def is_degenerate_fit(model: Any) -> np.bool_:
    """Return whether a fitted model had too few subjects for CCA."""
    return np.bool_(getattr(get_final_estimator(model), "is_degenerate_", False))
