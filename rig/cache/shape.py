"""What a model's config.json says about its cache: the kinds of layer, and their sizes."""

from collections import Counter
from typing import Any

from rig.cache.layout import Kind

KINDS: dict[str, Kind] = {"full_attention": "full", "attention": "full"}
KINDS |= {"sliding_attention": "window", "chunked_attention": "window"}
WITHOUT_CACHE = ("mlp", "moe")
PATTERN = {"*": "attention", "M": "mamba", "-": "mlp", "E": "moe"}
STATE_ALIGNMENT = 64  # on CUDA, a model with states has a multiple of this as its block size


class Shape:
    def __init__(self, config: dict[str, Any], value_bytes: int = 2) -> None:
        """`value_bytes` is the size of one number in the KV cache."""
        self._config, self._value_bytes = config, value_bytes
        self.layer_types = _layer_types(config)
        cached = (name for name in self.layer_types if name not in WITHOUT_CACHE)
        self.layers = Counter[Kind](KINDS.get(name, "state") for name in cached)
        self.window: int = config.get("sliding_window") or config.get("attention_chunk_size") or 0

    @property
    def _group_size(self) -> int:
        """vLLM makes its groups as large as the rarest kind, unless all are nearly as common."""
        least, most = min(self.layers.values()), max(self.layers.values())
        return most if most < 1.5 * least else least

    @property
    def groups(self) -> tuple[Kind, ...]:
        order: list[Kind] = ["full", "window", "state"]
        return tuple(k for k in order for _ in range(-(-self.layers[k] // self._group_size)))

    @property
    def token_bytes(self) -> int:
        """In one attention layer, or 0 if unknown."""
        config = self._config
        if rank := config.get("kv_lora_rank"):
            return int(rank + config.get("qk_rope_head_dim", 0)) * self._value_bytes
        if not (heads := config.get("num_attention_heads") or config.get("n_head")):
            return 0
        size = config.get("head_dim") or (config.get("hidden_size") or config["n_embd"]) // heads
        return int(2 * (config.get("num_key_value_heads") or heads) * size * self._value_bytes)

    @property
    def full_attention_bytes(self) -> int:
        """For one token, in all the layers that keep every token."""
        return self.layers["full"] * self.token_bytes

    def block_bytes(self, block_size: int) -> int:
        return block_size * self.token_bytes * self._group_size

    @property
    def state_bytes(self) -> int:
        """In one layer with a state. Only a gated delta net's is known here, and others have 0."""
        config = self._config
        if "linear_num_value_heads" not in config:
            return 0
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        convolution = (2 * keys + values) * (config["linear_conv_kernel_dim"] - 1) * 2
        number = 4 if config.get("mamba_ssm_dtype") == "float32" else 2
        return int(convolution + values * config["linear_key_head_dim"] * number)

    def least_block_size(self, cards: int = 1) -> int | None:
        """A block must hold one state. All cards divide that, but keys only by their heads."""
        if not self.state_bytes or not self.token_bytes:
            return None
        holders = min(cards, self._config.get("num_key_value_heads") or cards)
        state = self.state_bytes * holders // cards
        return -(-state // (STATE_ALIGNMENT * self.token_bytes)) * STATE_ALIGNMENT


def _layer_types(config: dict[str, Any]) -> list[str]:
    count = config.get("num_hidden_layers") or config.get("n_layer") or 1
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return list(listed)
    if pattern := config.get("hybrid_override_pattern"):
        return [PATTERN.get(letter, "mamba") for letter in pattern]
    for key, other in (
        ("full_attention_interval", "linear_attention"),
        ("attn_layer_period", "mamba"),
    ):
        if every := config.get(key):
            return [other if (i + 1) % every else "full_attention" for i in range(count)]
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        return ["sliding_attention"] * count
    if any("mamba" in key or key == "state_size" for key in config):
        return ["mamba", *["full_attention"] * bool(config.get("num_attention_heads"))] * count
    return ["full_attention"] * count
