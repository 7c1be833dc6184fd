"""Interrupted runs resume from their checkpoints."""

import pickle
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import covary
from covary.execution.checkpoints import Checkpoint, CheckpointStore
from covary.execution.fingerprints import compute_fingerprint
from covary.execution.progress import report_progress_to


def simulate_data(seed=0):
    return covary.simulate(150, (5, 3), [0.7], n_sites=2, random_state=seed).data


def run_with_progress(call, stop_after=None):
    """Return the result of `call`, and the resample index at which each loop started."""
    start_by_label, done_counts = {}, []

    def record_progress(label, done_count, _):
        start_by_label.setdefault(label, done_count)
        done_counts.append(done_count)
        if len(done_counts) == stop_after:
            raise KeyboardInterrupt

    with report_progress_to(record_progress):
        return call(), start_by_label


INFERENCE_CASES = {
    covary.permutation_test: ("Permutation test", 1_500, {}),
    covary.holdout: ("Held-out splits", 450, {}),
    covary.bootstrap: ("Bootstrap", 450, {}),
    covary.split_half: ("Split halves", 230, {"n_permutations": 19}),
    covary.sample_size_curve: ("Curve", 6, {"sizes": [30, 60]}),
    covary.feature_test: ("Feature test", 5, {"n_permutations": 99}),
}


@pytest.mark.parametrize("function", INFERENCE_CASES, ids=lambda function: function.__name__)
def test_repeatedly_interrupted_and_extended_runs_match_uninterrupted_runs(function, tmp_path):
    label, resample_count, settings = INFERENCE_CASES[function]

    def run_inference(count=resample_count):
        return function(
            covary.CCA(2), simulate_data(), n_resamples=count, random_state=3, **settings
        ).to_frame()

    expected, expected_longer, expected_shorter = (
        run_inference(count) for count in (resample_count, 2 * resample_count, resample_count // 2)
    )
    with covary.resources(checkpoints=tmp_path):
        for call_count in (2, 3, 2):
            with pytest.raises(KeyboardInterrupt):
                run_with_progress(run_inference, call_count)
        pd.testing.assert_frame_equal(run_inference(), expected, check_exact=True)
        actual, start_by_label = run_with_progress(lambda: run_inference(2 * resample_count))
        pd.testing.assert_frame_equal(actual, expected_longer, check_exact=True)
        start = start_by_label[label]
        assert start == 0 if function is covary.feature_test else start > 0.8 * resample_count
        actual = run_inference(resample_count // 2)
        pd.testing.assert_frame_equal(actual, expected_shorter, check_exact=True)


def test_checkpoint_is_not_reused_after_any_input_changes(tmp_path):
    def get_start_index(model=None, data=None, **settings):
        settings = {"n_resamples": 600, "random_state": 0} | settings
        model, data = model or covary.CCA(), data or simulate_data()
        run_test = partial(covary.permutation_test, model, data, **settings)
        return run_with_progress(run_test)[1]["Permutation test"]

    perturbed, reversed_confounds = simulate_data(), simulate_data()
    perturbed = perturbed.with_values({"X": perturbed.arrays["X"] + 1e-12 * np.eye(150, 5)})
    reversed_confounds = reversed_confounds.with_confounds(
        lambda view: reversed_confounds.confounds[view][::-1].set_axis(reversed_confounds.index)
    )
    with covary.resources(checkpoints=tmp_path):
        assert [
            get_start_index(),
            get_start_index(n_jobs=1),
            get_start_index(covary.CCA().fit(simulate_data(1))),
        ] == [0, 512, 512]
        changes = [
            {"data": perturbed},
            {"data": reversed_confounds},
            {"random_state": 1},
            {"scheme": "permute"},
        ]
        changes += [
            {"model": model} for model in (covary.PLS(), covary.CCA(prepare=covary.Prepare(pca=2)))
        ]
        assert [get_start_index(**change) for change in changes] == [0] * 6


def test_replication_checkpoint_depends_on_the_fitted_state(tmp_path):
    with covary.resources(checkpoints=tmp_path):
        for seed, expected_start in ((1, 0), (2, 0), (1, 9_984)):
            model = covary.CCA().fit(simulate_data(seed))
            _, start_by_label = run_with_progress(
                lambda model=model: covary.replicate(model, simulate_data(), random_state=0)
            )
            assert start_by_label["Replication test"] == expected_start


def test_function_fingerprint_depends_on_its_code():
    steps = [FunctionTransformer(lambda x, k=k: k * x) for k in (1, 1, 2)]
    keys = [compute_fingerprint(make_pipeline(step, covary.CCA()), {}) for step in steps]
    assert keys[0] == keys[1] != keys[2]


def test_truncated_files_and_disallowed_classes_are_ignored(tmp_path):
    checkpoint = Checkpoint(CheckpointStore(tmp_path), "a" * 32, True)
    checkpoint.save_state(10, [np.arange(3)])
    (file,) = tmp_path.iterdir()
    assert (
        checkpoint.load_state(10)[1][0].tolist() == [0, 1, 2] and checkpoint.load_state(9) is None
    )
    file.write_bytes(file.read_bytes()[:-5])
    assert checkpoint.load_state(10) is None
    body = pickle.dumps(Path("any class"))
    file.write_bytes(checkpoint._compute_checksum(10, body) + body)
    assert checkpoint.load_state(10) is None


def test_command_killed_at_random_times_resumes_with_identical_output(tmp_path, rng):
    for view, table in simulate_data().arrays.items():
        pd.DataFrame(table).add_prefix(view).rename_axis("id").to_csv(tmp_path / f"{view}.csv")
    command = [sys.executable, "-m", "covary", "analyze", "X.csv", "Y.csv", "--jobs", "1"]
    command += ["--permutations", "12000", "--splits", "3000", "--bootstraps", "3000", "--out"]
    # Delay each batch and shorten the save interval, so that signals arrive mid-run. A test run
    # that a shell started in the background passes on an ignored SIGINT, so restore its handler.
    slow_script = (
        "import time, covary.cli; from covary.execution import executor as b, checkpoints as c;"
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "c._MIN_SAVE_INTERVAL, run = 0.02, b._run_task;"
        "b._run_task = lambda *a: (time.sleep(0.03), run(*a))[1]; covary.cli.main()"
    )
    checkpoint_directory = tmp_path / "killed/.covary-progress"
    options = {"cwd": tmp_path, "text": True}
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        previous_files = set(checkpoint_directory.glob("*.chunk"))
        slow_command = [sys.executable, "-c", slow_script, *command[3:]]
        with subprocess.Popen(
            [*slow_command, "killed"], stderr=subprocess.PIPE, **options
        ) as process:
            while (
                process.poll() is None
                and not set(checkpoint_directory.glob("*.chunk")) - previous_files
            ):
                time.sleep(0.01)
            time.sleep(rng.uniform(0.1, 0.4))
            process.send_signal(signal_number)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode in (130, -signal.SIGKILL)
    resumed, _ = (
        subprocess.run([*command, output_name], capture_output=True, check=True, **options)
        for output_name in ("killed", "uninterrupted")
    )
    assert "Reused" in resumed.stderr
    for table in (tmp_path / "uninterrupted").glob("*.csv"):
        assert table.read_bytes() == (tmp_path / "killed" / table.name).read_bytes()
