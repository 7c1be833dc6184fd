"""Map estimator classes to the names in a model file, without importing a module that it names."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from sklearn.base import BaseEstimator

from covary.core.errors import InputError
from covary.fitting.wrappers import is_built_in


def get_module_name(estimator: object) -> str | None:
    """Return the module of a third-party estimator's class, or None for a public covary class."""
    estimator_class = type(estimator)
    if _find_public_class(estimator_class.__name__) is estimator_class:
        return None
    if _is_third_party_class(estimator_class):
        return estimator_class.__module__
    raise InputError(
        f"A model file stores covary's estimators and their subclasses, but got a "
        f"{estimator_class.__name__}. For a search, save its best_estimator_. For a pipeline, pass "
        "its steps as the estimator's `prepare` parameter."
    )


def build_estimator(class_name: str, module_name: str | None, parameters: Mapping[str, Any]) -> Any:
    """Return an unfitted estimator of the class that a model file names."""
    if module_name is not None:
        return _find_third_party_class(class_name, module_name)(**parameters)
    if (estimator_class := _find_public_class(class_name)) is None:
        raise InputError(f"it contains a {class_name!r}, which this version of covary lacks")
    return estimator_class(**parameters)


def _find_public_class(class_name: str) -> type | None:
    for package in map(import_module, ("covary", "covary.signals", "covary.fmri")):
        if class_name in package.__all__:
            member = getattr(package, class_name)
            is_estimator = isinstance(member, type) and issubclass(member, BaseEstimator)
            return member if is_estimator else None
    return None


def _find_third_party_class(class_name: str, module_name: str) -> type:
    candidates = [
        subclass
        for subclass in _iterate_subclasses(BaseEstimator)
        if subclass.__name__ == class_name and _is_third_party_class(subclass)
    ]
    matches = [subclass for subclass in candidates if subclass.__module__ == module_name]
    # A module's classes belong to __main__ while it runs as a script.
    matches = matches or [
        subclass for subclass in candidates if "__main__" in (module_name, subclass.__module__)
    ]
    if not matches or len({subclass.__module__ for subclass in matches}) > 1:
        raise InputError(
            f"it contains a {class_name!r} from the module {module_name!r}, which is not part of "
            "covary. Import or define that class before you call load"
        )
    return matches[-1]  # the latest definition, if a notebook has defined the class repeatedly


def _iterate_subclasses(base: type[object]) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def _is_third_party_class(estimator_class: type) -> bool:
    """Return whether the class is defined outside covary and extends one of its estimators."""
    is_from_covary = [
        is_built_in(base) for base in estimator_class.__mro__ if issubclass(base, BaseEstimator)
    ]
    return any(is_from_covary) and not is_from_covary[0]
