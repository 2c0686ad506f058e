"""Counts the deletions of "The Hidden Costs of Forgetting" (arXiv 2610.35496) that beat eager.

Usage: python analysis/forty_two_deletions.py TRAJECTORIES [--chat-template FILE] [--max-calls N]
"""

from inputs import parse

import rig

PUBLISHED = {"flat": 26, "cached": 0}

args, settings = parse(__doc__)
policies = [
    "forget:scope=reasoning/output/both,unit=tokens,amount=25/50/75,delay=0/2",
    "forget:scope=reasoning/output/both,unit=turns,amount=25/50/75/100,delay=0/2",
]
results = rig.predict(args.paths, policies=policies, settings=settings)
arms = results.arms
for prices, published in PUBLISHED.items():
    cost = results.priced(prices).arms["cost"]
    arms[prices] = cost / cost["eager"]
    cheaper = (arms[prices] < 1).sum()
    print(f"{prices}: {cheaper} of {len(arms) - 1} beat eager (predicted). Published: {published}")
print("The turns are fixed, so the extra calls that forgetting causes are not in these figures.")
print(arms[[*PUBLISHED, "facts_kept"]].round(3).to_string())
