"""Holds a replay with concurrency against the prediction, in which attempts only take turns.

Usage: python analysis/overlap_against_prediction.py REPLAY PREDICTION   (two runs' folders)
"""

import argparse

import pandas as pd

import rig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs=2)
real, model = (rig.load(folder) for folder in parser.parse_args().folders)
keys = ["arm", "task", "call", "rho", "concurrency"]
calls = real.calls.merge(model.calls, on=keys)
if len(calls) != len(real.calls) or not calls["prompt_tokens_x"].equals(calls["prompt_tokens_y"]):
    parser.error("the two runs sent different prompts. Give both the same model and settings.")
same = (calls["cached_tokens_x"] == calls["cached_tokens_y"]).groupby(calls["arm"]).mean()
figures = ["uncached_tokens", "achieved_rho", "preemptions"]
table = pd.concat({side.summary["source"]: side.arms[figures] for side in (real, model)}, axis=1)
table["calls", "with equal hits"] = same
print(table.dropna(axis=1, how="all").round(3).to_string())
