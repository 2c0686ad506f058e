"""Holds a replay with several agents at once against its prediction, load by load.

Usage: python analysis/overlap_against_prediction.py REPLAY PREDICTION   (two runs' folders)
"""

import argparse

import pandas as pd

import rig

FIGURES = ["attempts_per_hour", "first_token_p95_s", "energy_j", "uncached_tokens", "preemptions"]


def by_load(results: rig.Results) -> pd.DataFrame:
    points = results.summary["sweep"]["points"] if results.summary["sweep"] else [results.summary]
    rows = [arm | {"agents": point["concurrency"]} for point in points for arm in point["arms"]]
    return (
        pd.DataFrame(rows).set_index(["agents", "name"])[[*FIGURES, "prompt_tokens"]].astype(float)
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs=2)
real, model = (by_load(rig.load(folder)) for folder in parser.parse_args().folders)
model = model.reindex(real.index)
if not real["prompt_tokens"].equals(model["prompt_tokens"]):
    parser.error("the two runs sent different prompts. Give both the same model and settings.")
sides = {"replayed": real, "predicted": model, "error": model / real - 1}
table = pd.concat(sides, axis=1).swaplevel(axis=1)[FIGURES]
print(table.dropna(axis=1, how="all").round(3).to_string())
