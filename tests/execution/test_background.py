"""The second process, and the cases in which the caller runs the task itself."""

import os
from threading import Lock

import psutil
import pytest

from covary.execution.local.background import BackgroundProcess


@pytest.fixture
def module_names(monkeypatch, tmp_path):
    """A module that only the second process imports, from the caller's `sys.path`."""
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    (tmp_path / "preloaded_module.py").write_text("print('text on standard output')")
    monkeypatch.syspath_prepend(tmp_path)
    return ["preloaded_module"]


def test_the_caller_runs_a_task_whose_process_exits(module_names):
    caller_pid = os.getpid()
    with BackgroundProcess(module_names, 2) as process:
        get_result = process.submit_task(lambda: os.getpid() == caller_pid or os._exit(1))
        assert process._is_ready.wait(60)
        assert get_result() is True


@pytest.mark.parametrize("case", ["importing", "unpicklable", "large", "one core", "imported"])
def test_the_caller_runs_the_task_and_no_process_remains(module_names, case):
    children = set(psutil.Process().children())
    state = Lock() if case == "unpicklable" else None
    names = ["os"] if case == "imported" else module_names
    with BackgroundProcess(names, 1 if case == "one core" else 2) as process:
        process.stop_unless_transferable(10**9 if case == "large" else 0)
        has_process = bool(set(psutil.Process().children()) - children)
        assert has_process == (case in ("importing", "unpicklable"))
        assert process.submit_task(lambda: (state, os.getpid()))()[1] == os.getpid()
    assert set(psutil.Process().children()) <= children
