import shutil

import array_api_strict as strict
import pytest

from covary.backend.devices import Device


@pytest.fixture(params=["torch:cpu", "strict", *["cuda"] * bool(shutil.which("nvidia-smi"))])
def device(request):
    if request.param == "strict":
        return Device("strict", "array_api_strict", strict.Device("device1"))
    pytest.importorskip("torch")
    return request.param
