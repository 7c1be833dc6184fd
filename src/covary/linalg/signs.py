"""The rule that fixes the sign of each mode."""

from collections.abc import Sequence

from covary.backend.arrays import Array, get_namespace

_TIE_TOLERANCE = 1e-9


def compute_mode_signs(loadings: Sequence[Array]) -> Array:
    """Return (..., modes): the signs that make each mode's largest absolute loading positive.

    All views are searched. A tie is resolved by the order of the views, then of the features.
    """
    xp = get_namespace(loadings[0])
    all_loadings = xp.concat(list(loadings), axis=-2)
    is_largest = (
        xp.abs(all_loadings)
        >= xp.max(xp.abs(all_loadings), axis=-2, keepdims=True) - _TIE_TOLERANCE
    )
    first_index = xp.argmax(xp.astype(is_largest, xp.int8), axis=-2, keepdims=True)
    is_negative = xp.take_along_axis(all_loadings, first_index, axis=-2)[..., 0, :] < 0
    return 1 - 2 * xp.astype(is_negative, all_loadings.dtype)
