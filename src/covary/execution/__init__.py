"""Run resamples in batches, on local cores or a cluster, with checkpoints for interrupted runs."""

from covary.execution.blas_threads import limit_scipy_blas
from covary.execution.cache import memoize_per_batch
from covary.execution.executor import iterate_batches, run_batches, run_resamples
from covary.execution.jobs import resampling_job, run_as_job
from covary.execution.settings import choose_batch_size, get_device, resources

__all__ = [
    "choose_batch_size",
    "get_device",
    "iterate_batches",
    "limit_scipy_blas",
    "memoize_per_batch",
    "resampling_job",
    "resources",
    "run_as_job",
    "run_batches",
    "run_resamples",
]
