"""Commands that measure run time and memory, for docs/benchmarks.md."""
