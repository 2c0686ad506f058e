"""Work that is spread over the cores. It runs in a process of its own, which has no threads."""

import json
import subprocess
import sys
from multiprocessing import get_context
from pathlib import Path

from helpers import write_recordings

from rig.core.cores import on_cores

SPREAD = """import os
from rig.core.cores import on_cores
os.sched_getaffinity = lambda _: range(3)
here = os.getpid()
print(on_cores(lambda some: {}, range(7)))"""


def spread(work):
    return subprocess.run(
        [sys.executable, "-c", SPREAD.format(work)], capture_output=True, text=True, timeout=60
    )


def test_the_results_come_in_order_and_a_forks_fault_is_raised():
    in_order = [(n, n > 1) for n in range(7)]
    assert spread("[(n, os.getpid() != here) for n in some]").stdout.strip() == str(in_order)
    assert "ZeroDivisionError" in spread("[1 / (6 - n) for n in some]").stderr
    assert "was killed" in spread("[n < 6 or os._exit(9) for n in some]").stderr


def test_a_large_prediction_has_the_figures_of_one_process(cli, tiny, monkeypatch):
    logs = write_recordings(Path("logs"), 21, turns=3)
    predict = (
        "predict",
        logs,
        "--model",
        tiny,
        "--policy",
        "mask:keep=1/2/3,every=1/2/3",
        "--json",
    )
    done = subprocess.run([sys.executable, "-m", "rig", *predict], capture_output=True)
    monkeypatch.setattr("rig.core.cores.MOST_CORES", 1)
    assert json.loads(done.stdout) == cli(*predict).json


def test_a_fork_ends_with_its_parent():
    work = "os.kill(here, 9) if os.getpid() != here else 0, __import__('time').sleep(600)"
    assert spread(f"({work})").returncode == -9  # the output ends only once every fork has


def test_a_pools_worker_does_it_all_itself(monkeypatch):
    monkeypatch.setattr("rig.core.cores.threading.active_count", lambda: 1)
    with get_context("fork").Pool(1) as pool:
        assert pool.apply(on_cores, (list, range(4))) == [0, 1, 2, 3]
