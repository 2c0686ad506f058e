"""Holds `frugal` and `superseded` against `thrifty`, on a sound, an expiring and a crowded cache.

Usage: python analysis/frugal_against_thrifty.py TRAJECTORIES [--half chosen] [--chat-template FILE]

The files, in the order of their names, go in turn to the half on which `frugal` was chosen and to
the half that was held out.
"""

from pathlib import Path
from typing import Any

import pandas as pd
from inputs import parse, parser

import rig

parser.add_argument("--half", choices=["chosen", "held-out"], default="held-out")
args, settings = parse(__doc__)
files = sorted(file for path in args.paths for file in Path(path).rglob("*.json"))
half = files[args.half == "held-out" :: 2]
crowd = {"protocol.concurrency": 16, "protocol.shards": 1}
CACHES: dict[str, dict[str, Any]] = {
    "loses nothing": {},
    "expires, with the logs' pauses": {"engine.hosted": "explicit-5m"},
    "expires, with pauses of 6 minutes": {
        "engine.hosted": "explicit-5m",
        "protocol.tool_pause_s": 360,
    },
    "loses 1 call in 5": {"protocol.rho": 0.8},
    "16 agents in 4 GiB": crowd | {"engine.args": "--kv-cache-memory-bytes 4G"},
    "16 agents in 2 GiB": crowd | {"engine.args": "--kv-cache-memory-bytes 2G"},
}
policies = ["mask-5", "thrifty", "frugal", "superseded", "hindsight"]
bills = {}
for name, cache in CACHES.items():
    results = rig.predict(
        half, policies=policies, settings=settings | cache | {"prices": "write-premium"}
    )
    bills[name] = results.arms["input_cost"] / results.arms["input_cost"]["eager"]
table = pd.DataFrame(bills).T[policies]
table["frugal / thrifty"] = table["frugal"] / table["thrifty"]
print(f"Predicted input bills of {len(half)} trajectories, as shares of eager's:")
print(table.round(3).to_string())
