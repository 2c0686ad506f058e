"""vLLM's scheduler with the groups that its own planner makes of layers of two sizes.

It takes the lines of `scheduler_oracle.py`. The first has `layers`, with each layer's kind and
values a token, in the place of `groups`. It runs in vLLM's environment.
"""

import json
import sys

import scheduler_oracle
import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.structured_output import StructuredOutputManager


def oracle_for(layers, block_size, blocks, window, **settings):
    oracle = scheduler_oracle.Oracle(["full"], block_size, blocks, **settings)
    config = oracle.scheduler.vllm_config
    config.cache_config.kv_cache_layout = "LBNHC"  # vLLM prefers this one.
    configs = {}
    for number, (kind, values) in enumerate(layers):
        spec = specs.AttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=values, dtype=torch.bfloat16
        )
        if kind == "window":
            layer = managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
        else:
            layer = managers.FullAttentionManager.layer_config(spec)
        configs[f"layers.{number}"] = layer
    groups = planning.get_kv_cache_groups(config, configs)
    cache = specs.KVCacheConfig(blocks, [], groups, prefix_cache_retention_interval=0)
    aligned_to, hashed_by = resolve_kv_cache_block_sizes(cache, config)
    oracle.scheduler = Scheduler(
        config,
        cache,
        StructuredOutputManager(config),
        block_size=aligned_to,
        hash_block_size=hashed_by,
    )
    sizes = {sum(s.page_size_bytes for s in group.kv_cache_specs.values()) for group in groups}
    return oracle, sorted(sizes)


for line in map(json.loads, sys.stdin):
    if "layers" in line:
        oracle, line["block_bytes"] = oracle_for(**line)
    else:
        prompt = [token for token, count in line["prompt"] for _ in range(count)]
        token, count = line["output"]
        line["cached_tokens"] = oracle.request(prompt, [token] * count, line["cache_salt"])
    print(json.dumps(line))
