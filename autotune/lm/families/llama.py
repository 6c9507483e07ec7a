"""Llama 2, 3, 3.1 and 3.2, and SmolLM2."""

from autotune.lm.architecture import Architecture
from autotune.lm.families import common
from autotune.lm.settings import Settings

DEFAULTS = common.DEFAULTS | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}


def translate(config: Settings) -> Architecture:
    config.refuse("sliding_window")
    bias = config.flag("attention_bias")
    layers = common.layers(config, common.windows(config))
    return common.architecture(config, layers, qkv_bias=bias, out_bias=bias, mlp_bias=config.flag("mlp_bias"))
