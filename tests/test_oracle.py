"""The model of the cache, against vLLM 0.35.0's own scheduler."""

from random import Random

import numpy as np
import pytest
from oracle import random_traffic

from rig.cache.full_attention import BoundedCache

pytestmark = pytest.mark.slow


def test_full_attention_with_eviction(oracle):
    lines = []
    for seed, (size, blocks) in enumerate([(16, 90), (32, 70), (64, 25)]):
        lines += [{"groups": ["full"], "block_size": size, "blocks": blocks}]
        lines += random_traffic(Random(seed), 200)
    for line in oracle(lines):
        if "groups" in line:
            cache = BoundedCache(line["block_size"], line["blocks"])
            continue
        prompt = np.repeat(*np.array(line["prompt"], np.int32).T)
        output = np.repeat(*np.array(line["output"], np.int32))
        assert cache.request(prompt, output, line["cache_salt"]) == line["cached_tokens"]
