"""Speed benchmarks and calibration studies, which take too long to run with the tests."""

from importlib import import_module

from joblib import parallel_config
from sklearn.utils import _array_api

# cca-zoo 4.0.1 imports the private function `device`, which scikit-learn 1.10 calls `array_device`.
_array_api.device = _array_api.array_device


def patch_joblib_workers():
    """Make joblib's worker processes import this module, so that they can import cca-zoo."""
    parallel_config("loky", initializer=import_module, initargs=(__name__,))
