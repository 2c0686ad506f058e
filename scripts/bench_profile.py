"""Calibrates on every other trajectory, and holds the predicted model time of the rest against a
replay of them. The engine and the model are those of a study.

Usage: python scripts/bench_profile.py STUDY TRAJECTORY... [--max-calls N] [--made-up MINUTES]
"""

import argparse
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import rig
from rig.calibration import calibrate
from rig.record.reader import read_manifest
from rig.study_file import ENGINE_KEYS, read_study

POLICIES = ("mask-2", "mask-5", "compact")
TOLERANCE = 0.10


def held_against_replay(
    paths: Sequence[Path], profile: Path, out: Path, settings: Mapping[str, Any]
) -> tuple[rig.Results, rig.Results]:
    """The prediction and the replay."""
    replayed = rig.replay(paths, out=out, policies=POLICIES, settings=settings)
    setup = read_manifest(out).setup
    assert setup
    same = {key: value for key, value in settings.items() if not key.startswith("engine")}
    same |= {"profile": profile, "engine.block_size": setup.conditions.get("block_size") or 1}
    return rig.predict(paths, policies=POLICIES, settings=same), replayed


def judge(both: tuple[rig.Results, rig.Results], figure: str, tolerance: float) -> int:
    predicted, replayed = (side.arms[figure].astype(float) for side in both)
    errors = predicted / replayed - 1
    for arm, error in errors.items():
        figures = f"predicted {predicted[str(arm)]:9.2f}, replayed {replayed[str(arm)]:9.2f}"
        print(f"{arm:10}{figure}: {figures} ({error:+.1%})")
    print(*both[0].summary["warnings"], sep="\n")
    agree = bool((errors.abs() <= tolerance).all())
    print(f"{'PASSED' if agree else 'FAILED'}: the limit is {tolerance:.0%} for each arm.")
    return 0 if agree else 1


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--max-calls", type=int, default=32)
    parser.add_argument("--made-up", type=float, help="calibrate on made-up calls instead")
    args = parser.parse_args()
    settings = {key: value for key, value in read_study(args.study).items() if key in ENGINE_KEYS}
    settings["agent.max_calls"] = args.max_calls
    known = [] if args.made_up else list(map(str, args.paths[::2]))
    profile = calibrate(known, scratch / "calibration", args.made_up or 1, settings)
    print(
        f"Calibrated on {profile.calls} calls; held-out error {profile.seconds.attempt_error:.1%}."
    )
    both = held_against_replay(args.paths[1::2], scratch / "calibration", scratch / "run", settings)
    return judge(both, "model_s", TOLERANCE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(Path(name)))
