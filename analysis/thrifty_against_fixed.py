"""Holds `thrifty` against fixed schedules and against hindsight, by input bill and prompt tokens.

Usage: python analysis/thrifty_against_fixed.py TRAJECTORIES [--chat-template FILE] [--keep 5]
"""

from inputs import parse, parser

import rig

parser.add_argument("--keep", type=int, default=5)
parser.add_argument("--prices", default="write-premium")
args, settings = parse(__doc__)
policies = [
    f"mask:keep={args.keep},every=1/5/10/20/40",
    f"clear:trigger=0,keep={args.keep},at_least=2000/4000/8000/16000",
    f"thrifty:keep={args.keep}",
    f"hindsight:keep={args.keep}",
]
arms = rig.predict(args.paths, policies=policies, settings=settings | {"prices": args.prices}).arms
figures = arms[["input_cost", "prompt_tokens", "peak_prompt_tokens"]]
table = (figures / figures.iloc[0]).assign(facts_kept=arms["facts_kept"])
print("Predicted, as shares of eager's:")
print(table.round(3).to_string())
