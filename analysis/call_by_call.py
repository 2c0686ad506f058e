"""Shows where a policy breaks the cache: the mean uncached tokens of each call, for each arm.

Usage: python analysis/call_by_call.py runs/demo
"""

import argparse

import rig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder")
results = rig.load(parser.parse_args().folder)
table = results.calls.pivot_table("uncached_tokens", "call", "arm", sort=False)
print(f"Mean uncached tokens of the attempts that reached each call ({results.summary['source']})")
print(table.round().to_string())
