"""The placeholder for a callable parameter in a loaded model."""

from dataclasses import dataclass
from typing import Any, NoReturn

from covary.core.errors import InputError


@dataclass(frozen=True)
class UnsavedFunction:
    """Replaces a constraint function, a kernel or a network, and raises InputError when called."""

    name: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"{self.name} is code, which a model file does not hold. Give it to the model again, "
            "with set_params."
        )
