"""What a model's config.json says about its cache: the kinds of layer, and their sizes.

A layer keeps every token (`full`), a sliding `window` of them, or one running `state`. vLLM puts
the layers into *groups* of one kind and one size, and a block belongs to one group.
"""

from collections import Counter
from math import ceil
from typing import Any

from rig.cache.layout import Kind

WINDOWED = ("sliding_attention", "chunked_attention")
WITHOUT_CACHE = ("mlp", "moe")
PATTERN_LETTERS = {"*": "attention", "M": "mamba", "-": "mlp", "E": "moe"}
STATE_ALIGNMENT = 64  # on CUDA, a model with states has a multiple of this as its block size
NEARLY_AS_COMMON = 1.5  # vLLM's limit on the ratio of the commonest kind's layers to the rarest's
FLOAT16_BYTES = 2
FLOAT32_BYTES = 4


class Shape:
    def __init__(self, config: dict[str, Any], value_bytes: int = FLOAT16_BYTES) -> None:
        """`value_bytes` is the size of one number in the KV cache."""
        self._config = config
        self._value_bytes = value_bytes
        self.layer_types = _layer_types(config)
        with_cache = (name for name in self.layer_types if name not in WITHOUT_CACHE)
        self.layers = Counter[Kind](map(kind_of_layer, with_cache))
        self.window: int = config.get("sliding_window") or config.get("attention_chunk_size") or 0

    @property
    def _group_size(self) -> int:
        """Return a group's layers: as many as the rarest kind has, unless all are nearly as
        common."""
        fewest = min(self.layers.values())
        most = max(self.layers.values())
        return most if most < NEARLY_AS_COMMON * fewest else fewest

    @property
    def groups(self) -> tuple[Kind, ...]:
        """Return the kind of each group."""
        kinds: list[Kind] = ["full", "window", "state"]
        groups: list[Kind] = []
        for kind in kinds:
            count = ceil(self.layers[kind] / self._group_size)
            groups += [kind] * (count if kind == "full" else count * self.widening)
        return tuple(groups)

    @property
    def token_bytes(self) -> int:
        """Return the size of one token in one attention layer, or 0 if it is unknown."""
        config = self._config
        latent_size = config.get("kv_lora_rank")
        if latent_size:  # Latent attention caches one vector for all heads.
            return int(latent_size + config.get("qk_rope_head_dim", 0)) * self._value_bytes
        heads = config.get("num_attention_heads") or config.get("n_head")
        if not heads:
            return 0
        head_size = config.get("head_dim")
        if not head_size:
            hidden_size = config.get("hidden_size") or config["n_embd"]
            head_size = hidden_size // heads
        kv_heads = config.get("num_key_value_heads") or heads
        keys_and_values = 2 * kv_heads * head_size
        return int(keys_and_values * self._value_bytes)

    @property
    def widening(self) -> int:
        """Return how many times as many tokens a block of full attention holds as a window's.

        In Gemma 4, a token takes half the bytes under full attention. vLLM's blocks all have the
        same bytes, so those get twice the tokens, and a hit must end where one of them does. The
        layout gives every block that length, and so has each window's group twice.
        """
        config = self._config
        head_size = config.get("global_head_dim")
        kv_heads = config.get("num_global_key_value_heads")
        if not (head_size and kv_heads and self.layers["full"] and self.layers["window"]):
            return 1
        full_bytes = 2 * kv_heads * head_size * self._value_bytes
        return max(1, int(self.token_bytes // full_bytes))

    @property
    def full_attention_bytes(self) -> int:
        """Return the size of one token in all the layers that keep every token.

        The check before a run uses this to tell whether the longest context fits on the card.
        """
        return self.layers["full"] * self.token_bytes // self.widening

    def block_bytes(self, block_size: int) -> int:
        """Return the size of one block, by which a cache's bytes are turned into blocks."""
        return block_size * self.token_bytes * self._group_size // self.widening

    @property
    def state_bytes(self) -> int:
        """Return the size of one layer's state if it is a gated delta net's, and otherwise 0.

        It sets the least block size, and the estimated time to read and write a state.
        """
        config = self._config
        if "linear_num_value_heads" not in config:
            return 0
        key_size = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        value_size = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        # The convolution keeps its last few queries, keys and values. A query is as large as a key.
        kept_inputs = config["linear_conv_kernel_dim"] - 1
        convolution_bytes = (2 * key_size + value_size) * kept_inputs * FLOAT16_BYTES
        is_float32 = config.get("mamba_ssm_dtype") == "float32"
        number_bytes = FLOAT32_BYTES if is_float32 else FLOAT16_BYTES
        recurrent_bytes = value_size * config["linear_key_head_dim"] * number_bytes
        return int(convolution_bytes + recurrent_bytes)

    def least_block_size(self, cards: int = 1) -> int | None:
        """Return the fewest tokens whose block can hold one state, or None if that is unknown.

        All groups share one pool of blocks, so a model with states cannot have smaller ones.
        """
        if not self.state_bytes or not self.token_bytes:
            return None
        # A state is divided among all the cards, but a token among no more than it has KV heads.
        token_shards = min(cards, self._config.get("num_key_value_heads") or cards)
        state_bytes = self.state_bytes * token_shards // cards
        return ceil(state_bytes / (STATE_ALIGNMENT * self.token_bytes)) * STATE_ALIGNMENT


def kind_of_layer(layer_type: str) -> Kind:
    """Return how a type of layer is cached. Sparse or indexed attention still keeps every token."""
    if layer_type in WINDOWED:
        return "window"
    is_attention = "attention" in layer_type and "linear" not in layer_type
    return "full" if is_attention else "state"


def _layer_types(config: dict[str, Any]) -> list[str]:
    """Return the type of each layer. Each family of models gives that in a way of its own."""
    count = config.get("num_hidden_layers") or config.get("n_layer") or 1
    if listed := config.get("layer_types") or config.get("layers_block_type"):
        return list(listed)
    if pattern := config.get("hybrid_override_pattern"):
        return [PATTERN_LETTERS.get(letter, "mamba") for letter in pattern]
    if period := config.get("full_attention_interval"):
        return _interleaved(count, period, "linear_attention")
    if period := config.get("attn_layer_period"):
        return _interleaved(count, period, "mamba")
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        return ["sliding_attention"] * count
    if any("mamba" in key or key == "state_size" for key in config):
        if config.get("num_attention_heads"):  # Each layer is taken to have both.
            return ["mamba", "full_attention"] * count
        return ["mamba"] * count
    return ["full_attention"] * count


def _interleaved(count: int, period: int, other_type: str) -> list[str]:
    """Return `count` layers, of which the last in each `period` has full attention."""
    numbers = range(1, count + 1)
    return ["full_attention" if number % period == 0 else other_type for number in numbers]
