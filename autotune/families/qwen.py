"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from dataclasses import replace

from autotune.families import common
from autotune.families.family import Family
from autotune.families.settings import Settings
from autotune.families.tensors import Stored
from autotune.model.architecture import Architecture, Layer
from autotune.model.parts.attention import Attention

DEFAULTS_2 = common.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
DEFAULTS_3 = DEFAULTS_2 | {"head_dim": 128}
MIXTURE_DEFAULTS = DEFAULTS_2 | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}
MIXTURE_TENSORS = common.TENSORS | {
    "router": Stored("mlp.gate.weight"),
    **{f"expert_{role}": Stored(f"mlp.experts.{{expert}}.{role}_proj.weight") for role in ("gate", "up", "down")},
}


def _layers(config: Settings, mixer: Attention, first_sliding: int) -> list[Layer]:
    if not config.flag("use_sliding_window"):
        config = Settings({**config.values, "sliding_window": None}, config.where)
    mixers = common.with_windows(mixer, common.windows(config, lambda number: number >= first_sliding))
    return common.layers(config, mixers, common.gated_mlp(config))


def _attention_3(config: Settings) -> Attention:
    bias = config.flag("attention_bias")
    return common.attention(config, qk_norm=common.norm(config), qkv_bias=bias, out_bias=bias)


def translate_2(config: Settings) -> Architecture:
    mixer = common.attention(config, qkv_bias=True)
    return common.architecture(config, _layers(config, mixer, config.count("max_window_layers", minimum=0)))


def translate_3(config: Settings) -> Architecture:
    mixer = _attention_3(config)
    return common.architecture(config, _layers(config, mixer, config.count("max_window_layers", minimum=0)))


def translate_mixture(config: Settings) -> Architecture:
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    expert = common.gated_mlp(config, "moe_intermediate_size")
    experts = common.experts(config, count_key, expert, config.flag("norm_topk_prob"))
    dense, step = config.counts("mlp_only_layers"), config.count("decoder_sparse_step")
    layers = [
        layer if number in dense or (number + 1) % step else replace(layer, mlp=experts)
        for number, layer in enumerate(_layers(config, _attention_3(config), 0))
    ]
    return common.architecture(config, layers)


FAMILIES = [
    Family("qwen2", DEFAULTS_2, translate_2, common.TENSORS, gguf_architecture="qwen2"),
    Family("qwen3", DEFAULTS_3, translate_3, common.TENSORS, gguf_architecture="qwen3"),
    Family("qwen3_moe", MIXTURE_DEFAULTS, translate_mixture, MIXTURE_TENSORS),
]
