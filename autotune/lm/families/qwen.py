"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures of experts."""

from dataclasses import replace

from autotune.lm.architecture import Architecture, LayerKind
from autotune.lm.families import common
from autotune.lm.settings import Settings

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


def _layers(config: Settings, first_sliding: int) -> tuple[LayerKind, ...]:
    if not config.flag("use_sliding_window"):
        config = Settings({**config.values, "sliding_window": None}, config.where)
    return common.layers(config, common.windows(config, lambda number: number >= first_sliding))


def _version_3(config: Settings, layers: tuple[LayerKind, ...]) -> Architecture:
    bias = config.flag("attention_bias")
    return common.architecture(config, layers, qk_norm=True, qkv_bias=bias, out_bias=bias)


def translate_2(config: Settings) -> Architecture:
    return common.architecture(config, _layers(config, config.count("max_window_layers", minimum=0)), qkv_bias=True)


def translate_3(config: Settings) -> Architecture:
    return _version_3(config, _layers(config, config.count("max_window_layers", minimum=0)))


def translate_mixture(config: Settings) -> Architecture:
    count_key = "num_local_experts" if config.get("num_local_experts") else "num_experts"
    experts = common.experts(config, count_key, "moe_intermediate_size", config.flag("norm_topk_prob"))
    dense, step = config.counts("mlp_only_layers"), config.count("decoder_sparse_step")
    layers = (
        kind if number in dense or (number + 1) % step else replace(kind, experts=experts)
        for number, kind in enumerate(_layers(config, 0))
    )
    return _version_3(config, tuple(layers))
