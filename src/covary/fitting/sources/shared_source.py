"""Let the inference functions of one analysis share a source, and so one fit and one copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from covary.core.context_variables import set_context_variable
from covary.core.diagnostics import is_inside_resample
from covary.data.views import Views
from covary.execution.fingerprints import FINGERPRINT_ERRORS, compute_fingerprint
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.solved import SolvedSource
from covary.fitting.wrappers import fit_clone, is_built_in

_shared_sources: ContextVar[list[SolvedSource | CloneAdapter] | None] = ContextVar(
    "shared_sources", default=None
)
"""Inside `share_solved_source`, a list of at most one source."""


@contextmanager
def share_solved_source() -> Iterator[None]:
    """Retain the latest source inside the block, in which no data may be modified."""
    with set_context_variable(_shared_sources, []):
        yield


def store_shared_source(source: SolvedSource | CloneAdapter) -> None:
    """Retain `source` if sharing is on, unless its estimator is of a user's class.

    Such a class may depend on more state than its parameters.
    """
    sources = _shared_sources.get()
    if sources is not None and is_built_in(type(source.model)) and not is_inside_resample():
        sources[:] = [source]


def find_shared_source(model: Any, data: Views) -> SolvedSource | CloneAdapter | None:
    """Return the retained source if it has these `data`, and `model` or more of its modes."""
    for source in _shared_sources.get() or ():
        shared_model: Any = source.model
        if type(model) is not type(shared_model) or not _is_shallow_copy(data, source.data):
            continue
        if _have_equal_parameters(model, shared_model):
            return source
        if (
            isinstance(source, SolvedSource)
            and source.tags.is_spectral  # its leading modes do not depend on the later ones
            and _have_equal_parameters(model, shared_model, "n_components")
            and isinstance(model.n_components, int)
            and 0 < model.n_components <= source.mode_count
        ):
            return source.select_leading_modes(model.n_components)
    return None


def get_or_fit_model(model: Any, data: Views) -> Any:
    """Return `model` fitted to `data`, which the caller must not modify."""
    source = find_shared_source(model, data)
    return source.model if isinstance(source, CloneAdapter) else fit_clone(model, data)


def _have_equal_parameters(first: Any, second: Any, *ignored_names: str) -> bool:
    parameters = (m.get_params(deep=False) | dict.fromkeys(ignored_names) for m in (first, second))
    try:
        return len({compute_fingerprint(values, {}) for values in parameters}) == 1
    except FINGERPRINT_ERRORS:
        return False


def _is_shallow_copy(data: Views, original: Views) -> bool:
    first, second = vars(data), vars(original)
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)
