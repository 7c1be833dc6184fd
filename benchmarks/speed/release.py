"""Time this version beside the first release: python -m benchmarks.speed.release.

Each version runs a workload in a new process, on two cores unless `--jobs` says otherwise. A call
that takes under ten seconds is repeated, and the fastest time counts. `--device` applies to this
version alone, whose first call then starts the device and is reported separately.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from io import BytesIO
from pathlib import Path

from benchmarks.speed.timing import get_peak_megabytes, time_call
from benchmarks.workloads.release_comparison import WORKLOADS

RELEASE_COMMIT = "d5b5419"
_MAX_TOTAL_SECONDS, _MAX_CALL_COUNT = 10, 3


def measure_workload(name, options):
    """Return the seconds and the peak MB of the covary that this process has imported."""
    warnings.simplefilter("ignore")
    call, seconds, peak = WORKLOADS[name](), [], None
    if options.get("device"):
        print(
            f"First call on the device: {time_call(lambda: call(**options))[0]:.3g} s",
            file=sys.stderr,
        )
    while len(seconds) < _MAX_CALL_COUNT and sum(seconds) < _MAX_TOTAL_SECONDS:
        start = time.perf_counter()
        call(**options)
        seconds.append(time.perf_counter() - start)
        peak = peak or get_peak_megabytes()
    return min(seconds), peak


def measure_version(source_directory, name, options):
    paths = [str(source_directory), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", __spec__.name, "--measure", json.dumps([name, options])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return json.loads(subprocess.check_output(command, env=environment))


def export_release(directory):
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "src"])
    with tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(directory, filter="data")
    return Path(directory, "src")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="texts of which a label has one")
    parser.add_argument(
        "--release", type=Path, help="the release's src, if there is no git history"
    )
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--device")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_workload(*arguments.measure)))
        return
    print("| Work | Release, s | covary, s | Speed-up | covary's peak MB |\n" + "|---" * 5 + "|")
    options = {"n_jobs": arguments.jobs, "device": arguments.device}
    with tempfile.TemporaryDirectory() as directory:
        release = arguments.release or export_release(directory)
        for name in (n for n in WORKLOADS if any(text in n for text in arguments.only)):
            old_seconds, _ = measure_version(release, name, {"n_jobs": 2})
            seconds, peak = measure_version(Path(__file__).parents[2] / "src", name, options)
            cells = f"{old_seconds:.3g} | {seconds:.3g} | {old_seconds / seconds:.1f}x | {peak:.0f}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
