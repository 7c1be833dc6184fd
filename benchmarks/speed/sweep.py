"""Time of every feature with its defaults, in Python and as a command.

Run with `python -m benchmarks.speed.sweep`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

import psutil

from benchmarks.workloads.features import FEATURES, SCALES, WorkloadSize
from covary.execution.progress import report_progress_to

IMPORT_COMMAND = [sys.executable, "-c", "import sklearn, pandas, matplotlib.pyplot"]


def time_command(command, timeout):
    """Return table cells with the seconds and the peak MB of the process and its workers."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while time.perf_counter() < start + timeout:
        with suppress(psutil.Error):
            processes = [process, *process.children()]
            peak = max(peak, sum(member.memory_info().rss for member in processes))
            if process.wait(0.05):
                return "failed | "
            return f"{time.perf_counter() - start:.1f} | {peak / 2**20:.0f}"
    process.kill()
    return f"over {timeout} | "


def time_python_call(call, timeout):
    """Return table cells with the seconds and the three slowest stages."""
    stage_seconds, start = Counter(), time.perf_counter()
    last_update = [start]

    def record_progress(label, done, total):
        now = time.perf_counter()
        stage_seconds[label if done else "Set-up"] += now - last_update[0]
        last_update[0] = now
        if now - start > timeout:
            raise TimeoutError

    try:
        with report_progress_to(record_progress):
            call()
        seconds = f"{time.perf_counter() - start:.2f}"
    except TimeoutError:
        seconds = f"over {timeout}"
    return f"{seconds} | {', '.join(f'{k} {v:.1f}' for k, v in stage_seconds.most_common(3))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--sizes", nargs="+", choices=SCALES, default=list(SCALES))
    parser.add_argument(
        "--only",
        choices=["python", "command"],
        help="a feature without a command always runs in Python",
    )
    parser.add_argument("--few", action="store_true", help="about a tenth of the resamples")
    parser.add_argument("--limit", type=int, default=300, help="seconds")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "Importing scikit-learn, pandas and pyplot, s | MB:",
        min(time_command(IMPORT_COMMAND, 60) for _ in range(5)),
    )
    print(
        "| Feature | Size | Python, s | Longest stages | Command, s | Peak MB |\n"
        + "|---" * 6
        + "|"
    )
    for name in arguments.features:
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                workload = FEATURES[name](WorkloadSize(size, arguments.few))
                python_cells = " | "
                command_cells = " | "
                if arguments.only != "command" or not workload.command:
                    python_cells = time_python_call(workload.call, arguments.limit)
                if arguments.only != "python" and workload.command:
                    output_path = Path(directory, "out.csv" if name == "denoise" else "out")
                    program = [
                        sys.executable,
                        "-m",
                        "covary",
                        *workload.command,
                        "--out",
                        output_path,
                    ]
                    command_cells = time_command(program, arguments.limit)
            print(f"| {name} | {size} | {python_cells} | {command_cells} |", flush=True)


if __name__ == "__main__":
    main()
