"""Estimates the published study on its own machine, beside what the paper measured for Mask-5."""

from inputs import parse

import rig

MODEL = "Qwen/Qwen3.8-27B-FP8"
PUBLISHED = {"model_s": ("wall time", 122.7, 167.9), "net_energy_j": ("energy", 1956, 4412)}

args, settings = parse(__doc__)
settings = {"agent.max_calls": 32, **settings, "model": MODEL, "card": "dgx-spark"}
caches = {
    "vLLM's cache for a hybrid": {},
    "a hybrid's cache with blocks of 64 tokens": {"engine.block_size": 64},
}
for cache, changes in caches.items():
    arms = rig.predict(args.paths, policies=["mask-5"], settings=settings | changes).arms
    print(f"With {cache}:")
    for key, (name, eager, masked) in PUBLISHED.items():
        ours, with_mask = arms[key][["eager", "mask-5"]]
        print(
            f"  {name}: {ours:,.0f} and {with_mask:,.0f} estimated ({with_mask / ours - 1:+.1%}), "
            f"{eager:,.0f} and {masked:,.0f} published ({masked / eager - 1:+.1%})"
        )
    print("  uncached tokens: {:,.0f} and {:,.0f}".format(*arms["uncached_tokens"]))
