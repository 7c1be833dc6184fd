"""Convert `random_state` to an integer seed."""

import secrets

import numpy as np

from covary.core.validation import validate_count

type RandomState = int | np.random.Generator | np.random.RandomState | None


def resolve_seed(random_state: RandomState) -> int:
    """Return the integer seed that reproduces a run. If `random_state` is None, draw one."""
    if random_state is None:
        return secrets.randbits(32)
    if isinstance(random_state, np.random.Generator | np.random.RandomState):
        return int.from_bytes(random_state.bytes(4))
    return validate_count("random_state", random_state, minimum=0)
