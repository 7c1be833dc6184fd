"""The cache of compiled kernels."""

import numpy as np
from numba.core import caching

from covary.solvers.compilation import compile_kernel


def sum_values(values):
    return values.sum()


def test_loops_compile_without_a_cache_directory(monkeypatch):
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])
    assert compile_kernel(lambda value: value + 1)(2) == 3


def test_code_cached_under_the_key_of_other_types_is_recompiled(monkeypatch, tmp_path):
    """Integers and floats have the same size, so the swapped code would run without an error."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    inputs = [np.arange(4), np.arange(4) / 4]

    def count_cache_hits():
        kernel = compile_kernel(sum_values)
        assert [kernel(values) for values in inputs] == [6, 1.5]
        return kernel.stats.cache_hits.total()

    assert count_cache_hits() == 0
    first, second = tmp_path.rglob("*.nbc")
    first_code, second_code = first.read_bytes(), second.read_bytes()
    first.write_bytes(second_code)
    second.write_bytes(first_code)
    assert [count_cache_hits(), count_cache_hits()] == [0, 2]
