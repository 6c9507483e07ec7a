"""Mistral, and Mixtral, its mixture of experts."""

from autotune.lm.architecture import Architecture
from autotune.lm.families import common
from autotune.lm.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 32000,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
MIXTURE_DEFAULTS = DEFAULTS | {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def translate(config: Settings) -> Architecture:
    config.refuse("attention_bias", "mlp_bias")
    return common.architecture(config, common.layers(config, common.windows(config)))


def translate_mixture(config: Settings) -> Architecture:
    config.refuse("attention_bias", "mlp_bias")
    experts = common.experts(config, "num_local_experts", "intermediate_size")
    return common.architecture(config, common.layers(config, common.windows(config), experts), naming="mixtral")
