"""The product as users install it, outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, counts, write_recordings

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]


def test_the_demo_from_a_wheel_and_from_git(tmp_path, minutes, smol):
    def run(*command, check=True):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr[-3000:]
        return done

    pip, rig = tmp_path / "env/bin/pip", tmp_path / "env/bin/rig"
    run(sys.executable, "-m", "venv", "env")
    run(pip, "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    run(pip, "install", wheel)
    installed = {
        package["name"] for package in json.loads(run(pip, "list", "--format=json").stdout)
    }
    assert not installed & {"torch", "vllm"}
    refused = run(rig, "run", "demo", check=False)
    assert refused.returncode == 2
    assert "'embedded' extra" in refused.stderr

    run(pip, "install", f"{wheel}[embedded]")
    demo = json.loads(run(rig, "run", "demo", "--json").stdout)
    eager, masked, _ = demo["arms"]
    assert [arm["resolved"] for arm in demo["arms"]] == [2, 2, 2]
    assert masked["prompt_tokens"] < eager["prompt_tokens"]
    assert masked["uncached_tokens"] > eager["uncached_tokens"]

    run(pip, "uninstall", "--yes", "prefix-rig")
    run(pip, "install", f"prefix-rig[embedded] @ git+file://localhost{ROOT}")
    again = json.loads(
        run(rig, "run", "demo", "--policy", "eager", "--out", "git", "--json").stdout
    )
    assert counts(again)["eager"] == counts(demo)["eager"]


def test_a_light_install_predicts_and_says_what_it_lacks(tmp_path, smol):
    def run(*command):
        return subprocess.run(command, cwd=clone, capture_output=True, text=True)

    left_out = shutil.ignore_patterns(".*", "runs")
    clone = Path(shutil.copytree(ROOT, tmp_path / "clone", ignore=left_out))
    assert run("scripts/setup", "light").returncode == 0
    assert not re.search("datasets|mini-swe|torch", run(".venv/bin/pip", "list").stdout)
    logs = write_recordings(tmp_path / "logs", 2)
    for command in (("predict", logs, "--out", "p"), ("explain", "p"), ("report", "p")):
        assert run(".venv/bin/rig", *command).returncode == 0
    assert "scripts/setup" in run(".venv/bin/rig", "run", "demo").stderr
