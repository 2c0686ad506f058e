"""How many weights a model has, and how large they are, from its config.json."""

import json
import re
from typing import Any

from rig.cache.shape import Shape
from rig.core.errors import BadInput

SCALES = 0.5  # bits for each weight of 4 bits, for the scale of its group
UNGATED = ("starcoder2", "gpt2", "gpt_neox", "opt", "phi", "nemotron", "nemotron_h")


class Weights:
    """The counts are of numbers, in all layers together."""

    def __init__(self, config: dict[str, Any], shape: Shape, quantization: str | None) -> None:
        self._config = config
        self.width, self.heads = (
            self._get("hidden_size", "n_embd"),
            self._get("num_attention_heads", "n_head"),
        )
        if not self.width or not self.heads or not self._get("num_hidden_layers", "n_layer"):
            raise BadInput(
                "the model's config.json lacks its width, heads or layers, which --card needs."
            )
        self.head_size = self._get("head_dim") or self.width // self.heads
        self.kv_heads = (
            1 if self._get("kv_lora_rank") else self._get("num_key_value_heads") or self.heads
        )
        types, experts = (
            shape.layer_types,
            self._get("num_experts", "num_local_experts", "n_routed_experts"),
        )
        apart = [kind for kind in types if kind in ("mlp", "moe")]  # else each layer has its own
        mlps = len(apart) or len(types)
        routed = apart.count("moe") or (mlps - self._get("first_k_dense_replace")) * bool(experts)
        wide = self._get("intermediate_size", "n_inner") or 4 * self.width
        narrow = self._get("moe_intermediate_size") or wide
        shared = self._get("shared_expert_intermediate_size") or narrow * self._get(
            "n_shared_experts"
        )
        each = self.width * (2 if config.get("model_type") in UNGATED else 3)
        self.layers = len(types)
        self.experts = routed * experts * narrow * each
        self.expert_share = (self._get("num_experts_per_tok", "experts_per_token") or 1) / (
            experts or 1
        )
        self.dense: float = (
            (mlps - routed) * wide + routed * shared
        ) * each + routed * experts * self.width
        self.dense += (shape.layers["full"] + shape.layers["window"]) * self._attention()
        self.dense += shape.layers["state"] * self._state()
        self.head = self._get("vocab_size") * self.width
        self.embedding = 0 if config.get("tie_word_embeddings") else self.head
        described = json.dumps(config.get("quantization_config") or quantization or "").lower()
        self.bits = _bits(described)
        self.dense_bits = 16 if "mxfp4" in described else self.bits  # which packs only experts
        self.computes_in_fp8 = self.bits == 8 and bool(re.search(r'fp8|"float"', described))

    @property
    def bytes(self) -> float:
        packed = self.dense * self.dense_bits + self.experts * self.bits
        return packed / 8 + 2 * (self.head + self.embedding)

    @property
    def attention_width(self) -> float:
        """The multiplications that one token needs for one of its context, in one layer."""
        rope, plain = self._get("qk_rope_head_dim"), self._get("qk_nope_head_dim")
        return self.heads * (
            rope + plain + self._get("v_head_dim") if plain else 2 * self.head_size
        )

    def _get(self, *keys: str) -> int:
        found = next((self._config[key] for key in keys if self._config.get(key)), 0)
        return int(max(found) if isinstance(found, list) else found)

    def _attention(self) -> float:
        if rank := self._get("kv_lora_rank"):  # through narrow matrices
            queries, values = self._get("q_lora_rank"), self.heads * self._get("v_head_dim")
            keys = self.attention_width - values
            own = queries * (self.width + keys) if queries else self.width * keys
            return own + rank * (self.width + self.attention_width) + values * self.width
        gated = bool(self._get("linear_num_value_heads"))  # such hybrids gate their attention too
        return self.width * self.head_size * ((2 + gated) * self.heads + 2 * self.kv_heads)

    def _state(self) -> float:
        keys = self._get("linear_num_key_heads") * self._get("linear_key_head_dim")
        values = self._get("linear_num_value_heads") * self._get("linear_value_head_dim")
        return self.width * (2 * keys + 3 * values if values else 6 * self.width)


def _bits(quantization: str) -> float:
    stated = re.search(r'"(?:num_bits|bits|w_bit)": (\d+)', quantization)
    weights = re.search(r'"weights": \{[^}]*"num_bits": (\d+)', quantization)
    if found := weights or stated:
        return int(found[1]) + SCALES * (int(found[1]) < 8)
    if re.search(r'mxfp4|nvfp4|awq|gptq|"load_in_4bit": true|^"bitsandbytes', quantization):
        return 4 + SCALES
    return 8 if re.search(r'fp8|int8|"load_in_8bit": true', quantization) else 16
