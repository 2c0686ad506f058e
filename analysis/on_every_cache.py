"""Gives each policy's input bill over eager's, on four kinds of cache and at two prices for a read.

Policies were designed on the first, third, fifth and further recordings by name. So this takes the
others, unless --half says otherwise.
"""

import tempfile
from pathlib import Path

from inputs import parse, parser

import rig

HYBRID = {"model": "Qwen/Qwen3.8-27B-FP8"}
CACHES = {
    "vLLM": ({}, 1),
    "hybrid": (HYBRID, 1),
    "breakpoints": ({"engine.hosted": "explicit-5m"}, 1.25),
    "automatic": ({"engine.hosted": "automatic-1h"}, 1),
}
parser.add_argument("--policy", action="append")
parser.add_argument("--half", type=int, choices=(1, 2), default=2)
parser.add_argument("--cache", action="append", choices=CACHES)
parser.add_argument("--read", action="append", type=float)
args, settings = parse(__doc__)
files = sorted(file for path in map(Path, args.paths) for file in path.rglob("*.json"))
policies = args.policy or ["thrifty", "lean"]

print("On fixed turns, and expected:")
with tempfile.NamedTemporaryFile("w", suffix=".yaml") as table:
    for cache in args.cache or CACHES:
        changes, write = CACHES[cache]
        for read in args.read or (0.1, 0.025):
            prices = f"uncached: 1\ncache_read: {read}\ncache_write: {write}\noutput: 0"
            Path(table.name).write_text(prices)
            given = settings | changes | {"prices": table.name}
            arms = rig.predict(files[args.half - 1 :: 2], policies=policies, settings=given).arms
            for name, arm in arms[1:].iterrows():
                fixed, expected = arm[["cost", "expected_cost"]] / arms["cost"].iloc[0]
                kept = f"{arm['facts_kept']:.0%} of the facts kept"
                print(f"{cache:12}{read:<7}{fixed:.3f}  {expected:.3f}  {name}: {kept}", flush=True)
