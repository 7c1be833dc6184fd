"""Memoize functions of small tables within one batch of refits."""

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any, cast

import numpy as np

from covary.core.diagnostics import get_batch_cache

_MAX_ENTRY_COUNT = 100
MAX_CACHED_CELL_COUNT = 20_000
"""Larger tables are not cached, because arithmetic then dominates pandas' overhead."""


def memoize_per_batch[F: Callable[..., Any]](function: F) -> F:
    """Cache the results of `function` for the current batch of resamples.

    Neither its arguments nor its result may be modified. Arguments match if they are the same
    object, or equal arrays of row indices.
    """

    @wraps(function)
    def call_cached(*arguments: Any) -> Any:
        cache = get_batch_cache()
        if cache is None or any(
            prod(getattr(argument, "shape", ())) > MAX_CACHED_CELL_COUNT for argument in arguments
        ):
            return function(*arguments)
        key = (
            function,
            *(arg.tobytes() if isinstance(arg, np.ndarray) else id(arg) for arg in arguments),
        )
        # The entry references the arguments, so that no other object can reuse their ids.
        cache[key] = entry = cache.pop(key, None) or (function(*arguments), arguments)
        if len(cache) > _MAX_ENTRY_COUNT:
            del cache[next(iter(cache))]
        return entry[0]

    return cast(F, call_cached)
