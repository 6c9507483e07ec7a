"""Gemma 2 and Gemma 3."""

from typing import Any

from autotune.lm.architecture import Architecture, LayerKind
from autotune.lm.families import common
from autotune.lm.rope import read_rope, rope_settings
from autotune.lm.settings import Settings

DEFAULTS_2 = common.DEFAULTS | {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
}
DEFAULTS_3 = DEFAULTS_2 | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "attn_logit_softcapping": None,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}


def _gemma(config: Settings, layers: tuple[LayerKind, ...], **particular: Any) -> Architecture:
    bias = config.flag("attention_bias")
    return common.architecture(
        Settings({**config.values, "hidden_act": config.get("hidden_activation")}, config.where),
        layers,
        attention_scale=config.number("query_pre_attn_scalar") ** -0.5,
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_cap=config.optional_number("final_logit_softcapping"),
        norm_offset=1.0,
        output_norms=True,
        qkv_bias=bias,
        out_bias=bias,
        **particular,
    )


def translate_2(config: Settings) -> Architecture:
    layers = common.layers(config, common.windows(config, lambda number: number % 2 == 0))
    return _gemma(config, layers, attention_cap=config.optional_number("attn_logit_softcapping"))


def translate_3(config: Settings) -> Architecture:
    config.refuse("attn_logit_softcapping")
    by_kind, size = config.section("rope_parameters"), common.head_size(config)
    if set(by_kind.values) - {"full_attention", "sliding_attention"}:
        raise config.unsupported("rope_parameters", "one entry for full_attention and one for sliding_attention")
    scaled = config.section("rope_scaling").with_defaults(**by_kind.section("full_attention").values)
    local = by_kind.section("sliding_attention").with_defaults(rope_theta=config.get("rope_local_base_freq"))
    full, sliding = (read_rope(rope_settings(config, section), size) for section in (scaled, local))
    windows = common.windows(config, lambda number: (number + 1) % config.count("sliding_window_pattern") > 0)
    return _gemma(config, tuple(LayerKind(sliding if window else full, window) for window in windows), qk_norm=True)
