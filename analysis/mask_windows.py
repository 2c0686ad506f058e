"""The study's finding on any trajectories: tokens per attempt and ρ* for eager, mask-5 and mask-10.

Usage: python analysis/mask_windows.py TRAJECTORIES [--chat-template FILE] [--max-calls 32]
"""

from inputs import parse

import rig

args, settings = parse(__doc__)
results = rig.predict(args.paths, policies=["mask-5", "mask-10"], settings=settings)
table = (results.arms[["prompt_tokens", "uncached_tokens"]] / 1000).round(1)
table.columns = ["P, thousands", "U, thousands"]
table["ρ*"] = results.contrasts["rho_star"].astype(float).round(3)
print("Predicted, per attempt:")
print(table.to_string(na_rep=""))
