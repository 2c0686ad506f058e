"""Prints one or more runs beside the table of "The Physical Cost of Context" (arXiv 2610.34763).

Usage: python analysis/beside_the_paper.py runs/paper [runs/paper-cache-off]
"""

import argparse

import pandas as pd

import rig
from rig.results.figures import FIGURES

# Means per attempt, of 100 tasks, with Qwen3.8-27B-FP8 on SGLang on a DGX Spark.
PUBLISHED = pd.DataFrame(
    {
        "resolved, %": [30, 29, 30, 26],
        "hit the call cap, %": [55, 56, 55, 60],
        "calls": [26.13, 25.66, 25.84, 26.33],
        "P, thousands": [220.7, 225.6, 210.8, 150.5],
        "U, thousands": [9.8, 10.0, 12.2, 70.8],
        "KV occupancy, fraction x s": [2.94, 3.25, 2.69, 3.55],
        "wall time, s": [120.2, 122.7, 116.6, 167.9],
        "energy above idle, kJ": [1.833, 1.956, 1.917, 4.412],
    },
    index=["mini", "eager", "compact", "mask-5"],
)


def as_published(results: rig.Results) -> pd.DataFrame:
    arms = results.arms
    capped = arms["statuses"].map(lambda statuses: statuses.get("LimitsExceeded", 0))
    figures = arms[list(FIGURES)].astype(float)
    columns = [
        100 * figures["resolved"] / figures["attempts"],
        100 * capped / figures["attempts"],
        figures["calls"],
        figures["prompt_tokens"] / 1000,
        figures["uncached_tokens"] / 1000,
        figures["kv_occupancy_s"],
        figures["wall_s"],
        figures["net_energy_j"] / 1000,
    ]
    return pd.concat(columns, axis=1, keys=PUBLISHED.columns)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folders", nargs="+")
tables = {"published": PUBLISHED}
for folder in parser.parse_args().folders:
    results = rig.load(folder)
    tables[f"{folder} ({results.summary['source']})"] = as_published(results)
table = pd.concat({name: t.T for name, t in tables.items()}).swaplevel().loc[list(PUBLISHED)]
print(table.round(2).to_string(na_rep="n/a"))
