"""The keys that every family's config shares."""

from collections.abc import Callable
from typing import Any, Literal

from autotune.lm.architecture import Architecture, Experts, LayerKind
from autotune.lm.rope import read_rope, rope_settings
from autotune.lm.settings import Settings

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_HEAD_SIZE = 4096
MAX_EXPERTS = 4096

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}

# What most families' classes in transformers take for a value that a config leaves out.
DEFAULTS: dict[str, Any] = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


def head_size(config: Settings) -> int:
    if given := config.optional_count("head_dim", MAX_HEAD_SIZE):
        return given
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads", MAX_HEADS)
    if hidden % heads or hidden // heads > MAX_HEAD_SIZE:
        raise config.error(f"hidden_size {hidden} does not make {heads} heads; correct it, or give head_dim.")
    return hidden // heads


def windows(config: Settings, slides: Callable[[int], bool] = lambda _: True) -> list[int | None]:
    """Each layer's window: as `layer_types` says, or else as the family's own rule `slides` does."""
    count, kinds = config.count("num_hidden_layers", MAX_LAYERS), config.get("layer_types")
    window = config.optional_count("sliding_window")
    if kinds is None:
        return [window if slides(number) else None for number in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise config.error(f"layer_types must list {count} layers, as num_hidden_layers says.")
    for kind in kinds:
        if kind != "full_attention" and (kind != "sliding_attention" or window is None):
            raise config.error(f"layer type {kind!r:.60} is not full_attention, or sliding_attention with a window.")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def experts(config: Settings, count_key: str, width_key: str, normalize: bool = True) -> Experts:
    count = config.count(count_key, MAX_EXPERTS)
    return Experts(count, config.count("num_experts_per_tok", count), config.count(width_key), normalize)


def layers(config: Settings, sizes: list[int | None], mixture: Experts | None = None) -> tuple[LayerKind, ...]:
    rope = read_rope(rope_settings(config), head_size(config))
    return tuple(LayerKind(rope, window, mixture) for window in sizes)


def architecture(config: Settings, kinds: tuple[LayerKind, ...], **particular: Any) -> Architecture:
    config.refuse("rope_interleaved", "use_mrope", "use_bidirectional_attention", "dual_chunk_attention_config")
    config.refuse("add_cross_attention", "is_encoder_decoder", "per_layer_config", "attention_chunk_size")
    heads = config.count("num_attention_heads", MAX_HEADS)
    kv_heads = config.optional_count("num_key_value_heads", MAX_HEADS) or heads
    if heads % kv_heads:
        raise config.error(f"num_key_value_heads {kv_heads} must divide num_attention_heads {heads}.")
    if str(config.get("hidden_act")) not in _ACTIVATIONS:
        raise config.unsupported("hidden_act", ", ".join(_ACTIVATIONS))
    shared: dict[str, Any] = {
        "vocabulary": config.count("vocab_size", minimum=2),
        "hidden": config.count("hidden_size"),
        "feed_forward": config.count("intermediate_size"),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size(config),
        "layers": kinds,
        "norm_epsilon": config.number("rms_norm_eps"),
        "tied": config.flag("tie_word_embeddings"),
        "attention_scale": head_size(config) ** -0.5,
        "activation": _ACTIVATIONS[config.get("hidden_act")],
    }
    return Architecture(**shared | particular)
