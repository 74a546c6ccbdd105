"""Jobs in processes of their own: their results, errors and crashes, and killing them."""

import os
import subprocess
import sys
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import pytest

from helpers import recipe
from helpers.searches import model, reference_of
from tensoracle_cli.errors import CrashError, ExecutionError, InputError
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.process import jobs
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.search.side_builds import side_builds


def test_a_pool_survives_a_crash_and_kills_what_is_unfinished():
    with jobs.pool(2) as schedule:
        crash, error, fine = schedule(os.abort), schedule(int, "x"), schedule(os.getpid)
        with pytest.raises(CrashError, match=r"crashed while testing \(signal 6"):
            jobs.result_of(crash, "testing")
        with pytest.raises(ExecutionError, match="testing failed: ValueError"):
            jobs.result_of(error, "testing")
        assert jobs.result_of(fine, "testing") != os.getpid()
        schedule(time.sleep, 600)
    assert not [each for each in psutil.Process().children() if "spawn_main" in " ".join(each.cmdline())]


def test_a_pool_that_ends_while_its_processes_start_prints_nothing(capfd, monkeypatch):
    """The processes are slow to start, and slower to be ended, as on a busy machine."""
    Path("slow").mkdir()
    Path("slow/sitecustomize.py").write_text("import time; time.sleep(0.5)")
    monkeypatch.setenv("PYTHONPATH", "slow", prepend=os.pathsep)
    terminate = BaseProcess.terminate
    monkeypatch.setattr(BaseProcess, "terminate", lambda process: (process.join(2), terminate(process)))
    with jobs.pool(2) as schedule:
        schedule(os.getpid)
    assert capfd.readouterr() == ("", "")


def test_a_file_in_the_working_folder_does_not_shadow_pythons_own_in_a_job():
    for name in ("signal", "pickle", "selectors"):
        Path(f"{name}.py").write_text("raise SystemExit(9)")
    assert list(jobs.in_child("counting", range, 3)) == [0, 1, 2]
    assert "PYTHONSAFEPATH" not in os.environ and "PYTHONWARNINGS" not in os.environ


def test_the_command_does_other_work_once_a_child_has_started():
    def wait_for_its_file():
        while not Path("made").exists():
            time.sleep(0.01)
        done.append(True)

    done = []
    with jobs.meanwhile(wait_for_its_file):
        assert list(jobs.in_child("making a folder", map, os.mkdir, ["made"])) == [None]
    assert list(jobs.in_child("counting", range, 1)) == [0]
    assert done == [True]


def test_a_pools_processes_import_a_module_before_their_job():
    with jobs.pool(1, imports="colorsys") as schedule:
        assert schedule(eval, "'colorsys' in __import__('sys').modules").result()


def side_build(body, listener):
    judge = reference_of(model())
    recipe(body, head="import os")
    with side_builds(1, listener) as builds:
        builds.submit("key", judge.model, BuildConfig(), [judge.batch(0)], None)
        builds.wait_for("key")


def test_a_side_builds_error_is_kept():
    with pytest.raises(InputError, match="ZeroDivision"):
        side_build("1 / 0", Listener())


def test_a_side_builds_crash_is_told_and_left_to_the_command_which_can_find_a_way_round(monkeypatch):
    said = []
    monkeypatch.setattr(Listener, "debug", lambda _, text: said.append(text))
    side_build("os.abort()", Listener())
    assert any("the side build of" in text and "crashed" in text for text in said), said


ENDS_WITH_A_LOCK = """
import multiprocessing, os
from tensoracle_cli.process import jobs

def end_with_a_lock():
    lock = multiprocessing.get_context("spawn").Lock()
    os._exit(7)

if __name__ == "__main__":
    {start}:
        print(start(end_with_a_lock).exception().exitcode)
"""


@pytest.mark.parametrize("start", ["with jobs.pool(1) as start", "for start in [jobs.start]"])
def test_nothing_is_printed_of_the_locks_that_a_job_leaves(start):
    Path("locks.py").write_text(ENDS_WITH_A_LOCK.format(start=start))
    done = subprocess.run([sys.executable, "locks.py"], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("7\n", "")
