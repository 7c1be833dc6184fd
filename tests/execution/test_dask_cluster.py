"""A real Dask scheduler, with two worker processes on loopback."""

import os
import signal
import time

import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import covary
from covary.cli import main
from covary.execution import run_resamples
from covary.execution.progress import report_progress_to
from covary.execution.reducers import ListReducer

DATA = covary.simulate(200, (6, 4), [0.7], n_confounds=1, random_state=0).data


class TransferCounter:
    """Count how often a process receives this object."""

    def __init__(self):
        self.state = 0  # pickle skips __setstate__ for an object without state

    def __setstate__(self, state):
        vars(self).update(state)
        os.environ["ARRIVALS"] = str(int(os.environ.get("ARRIVALS", 0)) + 1)


def run_inference_functions():
    cca, seed = covary.CCA(2), {"random_state": 0}
    tuned = covary.Tuned(covary.SparseCCA(), {"l1_bound": [0.5, 0.9]})
    labels = DATA.arrays["X"][:, 0] > 0
    results = [
        covary.permutation_test(cca, DATA, n_resamples=2_000, **seed),
        covary.permutation_test(tuned, DATA, n_resamples=19, **seed),
        covary.holdout(cca, DATA, n_resamples=300, **seed),
        covary.bootstrap(cca, DATA, n_resamples=300, **seed),
        covary.split_half(cca, DATA, n_resamples=120, n_permutations=59, **seed),
        covary.feature_test(cca, DATA, n_permutations=99, **seed),
        covary.sample_size_curve(cca, DATA, sizes=[30, 90], n_resamples=4, **seed),
        covary.compare(cca, covary.PLS(2), DATA, n_resamples=300, **seed),
        covary.replicate(cca.fit(DATA[:100]), DATA[100:], n_resamples=999, **seed),
        covary.compare_markers(DATA.arrays["X"] + 10, labels, n_resamples=200, **seed),
        covary.signals.canonical_granger(DATA.arrays, n_resamples=99, **seed),
    ]
    return [result.to_frame() for result in results]


def kill_workers_after(client, worker_count, resample_count):
    """Return a context that kills `worker_count` workers after `resample_count` resamples."""
    worker_pids = list(client.run(os.getpid).values())[:worker_count]

    def kill_if_due(_, done_count, __):
        while done_count >= resample_count and worker_pids:
            os.kill(worker_pids.pop(), signal.SIGKILL)

    return report_progress_to(kill_if_due)


def test_cluster_matches_local_results_and_survives_worker_loss(tmp_path, monkeypatch, capsys):
    """These checks share one test, since the workers take seconds to start."""
    local_tables = run_inference_functions()
    long_run = {"model": covary.CCA(2), "data": DATA, "n_resamples": 30_000, "random_state": 1}
    expected = covary.permutation_test(**long_run).null
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, local_directory=tmp_path, **options
    ) as cluster:
        with Client(cluster) as client:
            for actual_table, expected_table in zip(
                run_inference_functions(), local_tables, strict=True
            ):
                pd.testing.assert_frame_equal(actual_table, expected_table, check_exact=True)

            counter = TransferCounter()
            worker_pids = set(client.run(os.getpid).values())
            outputs = run_resamples(
                lambda _: (time.sleep(0.01) or (counter and os.getpid()), os.environ["ARRIVALS"]),
                ListReducer(),
                500,
                1,
                -1,
                "",
            )
            # No copy arrives once tasks run. Before the first, Dask may drop one and send it anew.
            assert sorted(pid for pid, _ in set(outputs)) == sorted(worker_pids)
            assert {count for _, count in outputs} in ({"1"}, {"1", "2"})

        with Client(cluster, set_as_default=False) as client:
            assert (
                run_resamples(lambda _: os.getpid(), ListReducer(), 2, 1, 1, "")
                == [os.getpid()] * 2
            )
            with joblib.parallel_config(backend="dask", client=client):
                assert (
                    set(run_resamples(lambda _: os.getpid(), ListReducer(), 4, 1, -1, ""))
                    <= worker_pids
                )

        monkeypatch.chdir(tmp_path)
        for view in DATA.names:
            DATA[view].rename_axis("id").to_csv(f"{view}.csv")
        command = ["analyze", "X.csv", "Y.csv", "--permutations", "999", "--split-halves", "0"]
        main([*command, "--out", "local"])
        initial_task_count = cluster.scheduler.n_tasks
        main([*command, "--out", "cluster", "--scheduler", cluster.scheduler_address])
        assert cluster.scheduler.n_tasks > initial_task_count
        for name in ("modes.csv", "features.csv"):
            assert (tmp_path / "local" / name).read_bytes() == (
                tmp_path / "cluster" / name
            ).read_bytes()

        with Client(cluster) as client:
            for count in (1, 2):  # without any worker, the data are lost too
                client.wait_for_workers(2)
                initial_pids = set(client.run(os.getpid).values())
                with kill_workers_after(client, count, resample_count=500):
                    np.testing.assert_array_equal(
                        covary.permutation_test(**long_run).null, expected
                    )
                client.wait_for_workers(2)
                assert len(initial_pids - set(client.run(os.getpid).values())) == count


def test_missing_scheduler_file_is_reported(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["analyze", "a.csv", "b.csv", "--scheduler", str(tmp_path / "s.json")])
    assert "No Dask scheduler answers" in capsys.readouterr().err
