"""The computations that `benchmarks.speed` times, in covary and in other tools."""
