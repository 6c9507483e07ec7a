"""The keys and tensor names that most families share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from autotune.families.rope import read_rope, rope_settings
from autotune.families.settings import Settings
from autotune.families.tensors import Stored
from autotune.model.architecture import Architecture, Layer
from autotune.model.parts import MLP, Mixer
from autotune.model.parts.attention import Attention, Rope
from autotune.model.parts.mlp import Activation, Experts, GatedMLP
from autotune.model.parts.norm import Norm

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_HEAD_SIZE = 4096
MAX_EXPERTS = 4096

_ACTIVATIONS: dict[str, Activation] = {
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
TENSORS = {
    "embedding": Stored("model.embed_tokens.weight", "token_embd"),
    "norm": Stored("model.norm.weight", "output_norm"),
    "head": Stored("lm_head.weight", "output"),
    "mixer_norm": Stored("input_layernorm.weight", "attn_norm"),
    "mlp_norm": Stored("post_attention_layernorm.weight", "ffn_norm"),
    "query": Stored("self_attn.q_proj.weight", "attn_q"),
    "key": Stored("self_attn.k_proj.weight", "attn_k"),
    "value": Stored("self_attn.v_proj.weight", "attn_v"),
    "out": Stored("self_attn.o_proj.weight", "attn_output"),
    "query_norm": Stored("self_attn.q_norm.weight", "attn_q_norm"),
    "key_norm": Stored("self_attn.k_norm.weight", "attn_k_norm"),
    "gate": Stored("mlp.gate_proj.weight", "ffn_gate"),
    "up": Stored("mlp.up_proj.weight", "ffn_up"),
    "down": Stored("mlp.down_proj.weight", "ffn_down"),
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


def norm(config: Settings, offset: float = 0.0) -> Norm:
    return Norm(config.number("rms_norm_eps"), offset)


def attention(config: Settings, rope: Rope | None = None, **particular: Any) -> Attention:
    config.refuse("rope_interleaved", "use_mrope", "use_bidirectional_attention", "dual_chunk_attention_config")
    heads, size = config.count("num_attention_heads", MAX_HEADS), head_size(config)
    kv_heads = config.optional_count("num_key_value_heads", MAX_HEADS) or heads
    if heads % kv_heads:
        raise config.error(f"num_key_value_heads {kv_heads} must divide num_attention_heads {heads}.")
    rope = rope or read_rope(rope_settings(config), size)
    return Attention(heads, kv_heads, size, rope, **{"scale": size**-0.5} | particular)


def with_windows(mixer: Attention, sizes: Iterable[int | None]) -> list[Attention]:
    return [replace(mixer, window=size) for size in sizes]


def gated_mlp(
    config: Settings, width_key: str = "intermediate_size", activation_key: str = "hidden_act", bias: bool = False
) -> GatedMLP:
    if str(config.get(activation_key)) not in _ACTIVATIONS:
        raise config.unsupported(activation_key, ", ".join(_ACTIVATIONS))
    return GatedMLP(config.count(width_key), _ACTIVATIONS[config.get(activation_key)], bias)


def experts(config: Settings, count_key: str, expert: GatedMLP, normalize: bool = True) -> Experts:
    count = config.count(count_key, MAX_EXPERTS)
    return Experts(expert, count, config.count("num_experts_per_tok", count), normalize)


def layers(config: Settings, mixers: Iterable[Mixer], mlp: MLP) -> list[Layer]:
    return [Layer(mixer, mlp, norm(config)) for mixer in mixers]


def architecture(config: Settings, layers: Sequence[Layer], **particular: Any) -> Architecture:
    """The final norm is like the layers'."""
    config.refuse("add_cross_attention", "is_encoder_decoder", "per_layer_config", "attention_chunk_size")
    vocabulary, hidden = config.count("vocab_size", minimum=2), config.count("hidden_size")
    tied = config.flag("tie_word_embeddings")
    return Architecture(vocabulary, hidden, tuple(layers), layers[0].norm, tied, **particular)
