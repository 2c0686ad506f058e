"""How many weights a model has, and how large they are, from its config.json."""

import json
import re
from typing import Any

from rig.cache.shape import Shape
from rig.core.errors import BadInput

SCALES = 0.5  # bits for each weight of 4 bits, for the scale of its group
UNGATED = ("starcoder2", "gpt2", "gpt_neox", "opt", "phi", "nemotron", "nemotron_h")
SHARED_WIDTH = "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"
ATTENTION_LEFT_WHOLE = r'(self_|\*)attn(\.\*)?"'  # among the modules that are not quantized
# The kinds of model whose count a test holds against that of transformers.
CHECKED = (
    *("llama", "llama4_text", "mistral", "ministral3", "mixtral", "gemma2", "gemma3_text", "phi3"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "minimax_m2", "ernie4_5_moe"),
    *("granite", "granitemoehybrid", "jamba", "olmo3", "seed_oss", "smollm3", "starcoder2"),
)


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
        self.layers = self._get("num_hidden_layers", "n_layer")
        self.doubtful = config.get("model_type") not in CHECKED
        self.experts, self.expert_share, mlps = self._mlps(shape.layer_types)
        mixing = (shape.layers["full"] + shape.layers["window"]) * self._attention()
        mixing += shape.layers["state"] * self._state()
        self.dense = mlps + mixing
        self.head = self._get("vocab_size") * self.width
        self.embedding = 0 if config.get("tie_word_embeddings") else self.head
        described = json.dumps(config.get("quantization_config") or quantization or "").lower()
        self.bits = _bits(described)
        whole = mixing if re.search(ATTENTION_LEFT_WHOLE, described) else 0
        whole = self.dense if "mxfp4" in described else whole  # which packs only experts
        self.dense_bits = self.bits + (16 - self.bits) * whole / self.dense
        self.computes_in_fp8 = self.bits == 8 and bool(re.search(r'fp8|"float"', described))
        self.computes_in_int8 = self.bits == 8 and '"int-quantized"' in described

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

    def _mlps(self, types: list[str]) -> tuple[float, float, float]:
        """The experts' weights, the share of them that a token needs, and those that all need."""
        get = self._get
        experts = get("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
        apart = [kind for kind in types if kind in ("mlp", "moe")]  # else each layer has its own
        layers = len(apart) or self.layers
        routed = layers - get("first_k_dense_replace", "moe_layer_start_index")
        routed //= get("expert_layer_period", "interleave_moe_layer_step") or 1
        routed = apart.count("moe") if apart else routed * bool(experts)
        usual = get("intermediate_size", "n_inner") or 4 * self.width
        wide, narrow = get("intermediate_size_mlp") or usual, get("moe_intermediate_size") or usual
        shared = get("n_shared_experts", "moe_num_shared_experts", "num_shared_expert") * narrow
        shared = get(*SHARED_WIDTH) or shared or narrow * bool(get("intermediate_size_mlp"))
        each = self.width * (2 if self._config.get("model_type") in UNGATED else 3)
        dense = ((layers - routed) * wide + routed * shared) * each + routed * experts * self.width
        used = get("num_experts_per_tok", "experts_per_token", "moe_k", "moe_topk") or 1
        return routed * experts * narrow * each, used / (experts or 1), dense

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
