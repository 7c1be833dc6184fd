"""The value types that an analysis file adds to those of a model file.

A result is stored as its class name and its dataclass fields, so it needs no codec. The ids,
feature names and image spaces of the data are stored as references to the data.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from typing import Any, TypeAliasType, get_args, get_origin, get_type_hints

import numpy as np
import pandas as pd

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.spatial.spaces import Space
from covary.data.views import Views
from covary.fitting.wrappers import is_built_in
from covary.persistence.values import BUILDERS, Builders, Decomposition
from covary.summary.results import AnalysisSummary


def list_field_names(result_class: type) -> list[str]:
    """Return the constructor arguments of a dataclass or a named tuple, or [] for other classes."""
    if is_dataclass(result_class):
        return [field.name for field in fields(result_class) if field.init]
    return list(getattr(result_class, "_fields", ()))


def _iterate_classes(annotation: Any) -> Iterator[type]:
    """Yield the classes in a type annotation, with their subclasses."""
    if isinstance(annotation, TypeAliasType):
        parts = [annotation.__value__]
    elif isinstance(annotation, type):
        yield annotation
        parts = annotation.__subclasses__() if is_dataclass(annotation) else []
    else:
        parts = list(filter(None, [get_origin(annotation), *get_args(annotation)]))
    for part in parts:
        yield from _iterate_classes(part)


@cache
def find_result_classes() -> dict[str, type]:
    """Return by name the only classes that a file can name: the field types of an analysis."""
    classes: dict[str, type] = {}
    pending: list[type] = [AnalysisSummary]
    while pending:
        annotations = get_type_hints(owner := pending.pop())
        for name in list_field_names(owner):
            for member in _iterate_classes(annotations[name]):
                is_result = issubclass(member, Enum) or list_field_names(member)
                is_new = member.__name__ not in classes and not issubclass(member, AnalysisSummary)
                if is_result and is_new and is_built_in(member):
                    classes[member.__name__] = member
                    pending.append(member)
    return classes


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _decompose_reference(data: Views, value: pd.Index | Space) -> Decomposition | None:
    if isinstance(value, Space):
        views = sorted(data.spaces, key=lambda view: data.spaces[view] is not value)
        return next((("space", {"view": v}) for v in views if data.spaces[v] == value), None)
    for view, labels in ((None, data.index), *data.columns.items()):
        if len(labels) == len(value) and labels.dtype == value.dtype and labels.equals(value):
            return "labels", {"view": view, "names": list(value.names)}
    return None


def decompose_result(data: Views, value: Any) -> Decomposition | None:
    """Return the type name and the fields of `value`, or None if a model file's types suffice."""
    class_name = type(value).__name__
    if isinstance(value, pd.Index | Space) and (reference := _decompose_reference(data, value)):
        return reference
    if find_result_classes().get(class_name) is type(value):
        if isinstance(value, Enum):
            return "enum", {"class_name": class_name, "name": value.name}
        values = {name: getattr(value, name) for name in list_field_names(type(value))}
        return "result", {"class_name": class_name, "values": values}
    match value:
        case pd.DataFrame() if not all(map(_is_numeric, value.dtypes)):
            columns = [column.reset_index(drop=True) for _, column in value.items()]
            return "typed_frame", {"data": columns, "index": value.index, "columns": value.columns}
        case pd.Series() if not _is_numeric(dtype := value.dtype):
            is_categorical = isinstance(dtype, pd.CategoricalDtype)
            return "typed_series", {
                "items": [None if item is pd.NA else item for item in value.tolist()],
                "dtype": dtype if is_categorical else str(dtype),
                "index": value.index,
                "name": value.name,
            }
        case pd.CategoricalDtype():
            return "categorical_dtype", {"categories": value.categories, "ordered": value.ordered}
        case set() | frozenset():
            return "set", {"items": sorted(value, key=repr)}
    return None


def _get_result_class(class_name: str) -> Any:
    if class_name not in find_result_classes():
        raise InputError(f"it contains a {class_name!r}, which this version of covary lacks")
    return find_result_classes()[class_name]


def build_result[T](result_class: type[T], values: dict[str, Any]) -> T:
    """Return a result from its stored fields. A field that the file lacks gets its default."""
    if unknown_names := values.keys() - list_field_names(result_class):
        raise InputError(
            f"its {result_class.__name__} has {format_list(sorted(unknown_names))}, which this "
            "version of covary lacks. Run: pip install --upgrade covary"
        )
    return result_class(**values)


def _build_frame(data: list[pd.Series], index: pd.Index, columns: pd.Index) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(data))).set_axis(index).set_axis(columns, axis=1)


def _get_labels(data: Views, view: str | None, names: list[Any]) -> pd.Index:
    return (data.index if view is None else data.columns[view]).set_names(names)


def get_result_builders(data: Views) -> Builders:
    """Return the builders that invert `decompose_result`, with those of a model file."""
    return {
        **BUILDERS,
        "labels": partial(_get_labels, data),
        "space": lambda view: data.spaces[view],
        "enum": lambda class_name, name: _get_result_class(class_name)[name],
        "result": lambda class_name, values: build_result(_get_result_class(class_name), values),
        "typed_frame": _build_frame,
        "typed_series": lambda items, dtype, index, name: pd.Series(items, index, dtype, name),
        "categorical_dtype": pd.CategoricalDtype,
        "set": lambda items: frozenset(items),
    }
