from pathlib import Path
from random import Random

import numpy as np
from oracle import random_traffic

from rig.cache.model import CacheCall
from rig.cache.shape import Shape
from rig.cache.vllm import VllmCache
from rig.measure.cards.layouts import layout_for
from rig.settings.study import Study

# Gemma 4's proportions: a token has 2 x 512 values under full attention, and 8 x 256 in a window.
CONFIG = {
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
    "sliding_window": 128,
    "num_attention_heads": 16,
    "head_dim": 256,
    "num_key_value_heads": 8,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
}
LAYERS = ([["window", 8 * 256]] * 5 + [["full", 2 * 512]]) * 2


def layout_of(blocks):
    study = Study(model="m", engine={"args": ["--block-size", "16"], "blocks": blocks})
    return layout_for(study, CONFIG)


def hits_of(layout, requests):
    cache = VllmCache(layout)
    for request in requests:
        prompt = np.repeat(*np.array(request["prompt"]).T)
        reply = np.repeat(*request["output"])
        yield cache.serve(CacheCall(ids=prompt, reply_ids=reply, salt=request["cache_salt"])).cached


def test_a_long_context_takes_only_the_bytes_of_its_smaller_layers():
    layout = layout_of(10_000)
    further_blocks = layout.blocks_for(64_000) - layout.blocks_for(32_000)
    token_bytes = 2 * (2 * 2 * 512 * 2)  # layers, keys and values, heads, head size, bytes
    assert further_blocks * layout.block_bytes == 32_000 * token_bytes
    assert Shape(CONFIG).full_attention_bytes == token_bytes


def test_hits_are_those_of_vllms_planner_and_scheduler(oracle):
    requests = list(random_traffic(Random(1), 150))
    setup = {"layers": LAYERS, "block_size": 16, "window": 128}
    lines = [setup | {"blocks": 20_000}, *requests, setup | {"blocks": 600}, *requests]
    answers = oracle(lines, script=Path(__file__).with_name("two_block_sizes.py"))
    assert answers[0]["block_bytes"] == [layout_of(20_000).block_bytes]
    hits = [answer["cached_tokens"] for answer in answers if "prompt" in answer]
    with_room, with_eviction = np.array(hits).reshape(2, -1)
    assert with_eviction.sum() < with_room.sum()
    assert list(hits_of(layout_of(20_000), requests)) == list(with_room)
    # The model frees a window's blocks two at a time, so a full cache may evict a little sooner.
    is_equal = with_eviction == list(hits_of(layout_of(600), requests))
    assert is_equal.mean() > 0.98
