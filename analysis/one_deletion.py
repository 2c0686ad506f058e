"""What one deletion in the middle of a history costs, and when a reset pays. All is predicted.

Usage: python analysis/one_deletion.py TRAJECTORIES [--chat-template FILE] [--at 40]

The trajectories that go past call --at are edited once, at that call.
"""

from pathlib import Path

import pandas as pd
from inputs import parse, parser

import rig

READ, WRITE = 0.1, 1.25  # the bundled write-premium prices

parser.add_argument("--at", type=int, default=40)
args, settings = parse(__doc__)
once = Path(__file__).with_name("once.py")
resets = {f"keeps {n} turns": f"start_afresh:keep={n}," for n in (2, 10, 20, 30)}
names = {
    f"{once}:{text}at={args.at}": name
    for name, text in {"deletion": "delete_middle:", **resets}.items()
}
calls = rig.predict(args.paths, policies=list(names), settings=settings).calls
calls["bill"] = READ * calls["cached_tokens"] + WRITE * calls["uncached_tokens"]
calls["arm"] = calls["arm"].replace(names)
calls = calls[calls.groupby("task")["call"].transform("max") > args.at]
bill, prompt = (
    calls.pivot_table(figure, ["task", "call"], "arm") for figure in ("bill", "prompt_tokens")
)

edit, following = (bill.xs(call, level="call").sum() for call in (args.at, args.at + 1))
print(
    f"One deletion at call {args.at} of {calls['task'].nunique()} trajectories, over eager's bill:"
)
for label, sums in {
    "that call": edit,
    "the next call": following,
    "the attempt": bill.sum(),
}.items():
    print(f"  {label:14}{sums['deletion'] / sums['eager']:.2f}")

# A reset writes the tokens that it keeps once, and then saves reading the dropped ones each call.
extra = bill[list(resets)].sub(bill["eager"], axis=0).groupby("task").cumsum()
since = extra.index.get_level_values("call") - args.at + 1
paid = (extra < 0).mul(since, axis=0).where(lambda calls: calls > 0).groupby("task").min()
sizes = prompt.xs(args.at, level="call")
table = pd.DataFrame(
    {
        "share of the prompt kept": sizes[list(resets)].div(sizes["eager"], axis=0).median(),
        "paid before the end": paid.count(),
        "calls to pay, of those": paid.median(),
    }
)
print(f"A reset at call {args.at}, in medians. The rule of thumb says {WRITE / READ:g} calls.")
print(table.round(2).to_string())
