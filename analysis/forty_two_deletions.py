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
    priced = results.priced(prices)
    both = priced.arms[["cost", "expected_cost"]] / priced.arms["cost"]["eager"]
    arms[[prices, f"{prices}, expected"]] = both
    fixed, expected = (both < 1).sum()
    clearly = sum(bounds[1] < 0 for bounds in priced.contrasts["delta_expected_cost_ci"] if bounds)
    print(
        f"{prices}: of {len(arms) - 1}, {fixed} beat eager on fixed turns, and {expected} are "
        f"expected to, {clearly} clearly. Published: {published}"
    )
    print(f"  {priced.summary['recommendation']['answer']}")
print(arms.filter(regex="^(flat|cached)(,|$)|facts_kept").round(3).to_string())
