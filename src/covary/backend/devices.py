"""Select the device of the batched engine, and copy arrays to and from it."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from covary.core.errors import InputError
from covary.core.validation import import_optional


@dataclass(frozen=True)
class Device:
    """The module name of an array-API library, and one of that library's devices."""

    name: str
    library: str = "numpy"
    native_device: Any = None

    def __bool__(self) -> bool:
        """Return False for NumPy, and True for any other library."""
        return self.library != "numpy"

    def copy_to_device(self, array: Any) -> Any:
        """Return the NumPy `array` on this device. For NumPy itself, no copy is made."""
        return (
            _convert_array(array, import_module(self.library), self.native_device)
            if self
            else array
        )


HOST = Device("cpu")


def resolve_device(device: Any) -> Device:
    """Return NumPy's device for "cpu", and PyTorch's for "cuda", "cuda:1" or "torch:cpu"."""
    if isinstance(device, Device):
        return device
    if (name := str(device).strip().lower()) == "cpu":
        return HOST
    if name != "torch:cpu" and name.partition(":")[0] != "cuda":
        raise InputError(f"device must be 'cpu', 'cuda' or a GPU such as 'cuda:1', not {device!r}.")
    return Device(name, "array_api_compat.torch", get_torch_device(name.removeprefix("torch:")))


def get_torch_device(name: str) -> Any:
    """Return the PyTorch device `name`, or raise `InputError` if it is unavailable."""
    torch = import_optional("torch", "gpu", f"To use the device {name!r}")
    if name.startswith("cuda") and not torch.cuda.is_available():
        reason = "no GPU is available" if torch.version.cuda else "this build has no CUDA support"
        raise InputError(f"PyTorch cannot use the device {name!r}: {reason}. Use the device 'cpu'.")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"PyTorch cannot use the device {name!r}: {reason}") from None


def copy_to_host(value: Any) -> Any:
    """Convert an array of any library, or a dict of such arrays, to NumPy."""
    if isinstance(value, dict):
        return {key: copy_to_host(array) for key, array in value.items()}
    if isinstance(value, np.ndarray | np.generic | float | int):
        return value
    if hasattr(value, "cpu"):
        return value.cpu().numpy()
    return np.array(np.from_dlpack(value, device="cpu"))


def copy_to_device_of(array: Any, reference: Any) -> Any:
    """Return the NumPy `array` on the device of the array `reference`."""
    if isinstance(reference, np.ndarray) or not isinstance(array, np.ndarray):
        return array
    return _convert_array(array, array_namespace(reference), reference.device)


def _convert_array(array: Any, library: Any, native_device: Any) -> Any:
    contiguous = np.require(array, requirements=["C", "W"])  # PyTorch requires both flags
    return library.asarray(contiguous, device=native_device)
