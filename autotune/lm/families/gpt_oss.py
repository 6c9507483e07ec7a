"""gpt-oss."""

from autotune.lm.architecture import Architecture
from autotune.lm.families import common
from autotune.lm.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rope_theta": 150000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}


def translate(config: Settings) -> Architecture:
    experts = common.experts(config, "num_local_experts", "intermediate_size")
    bias = config.flag("attention_bias")
    return common.architecture(
        config,
        common.layers(config, common.windows(config, lambda number: number % 2 == 0), experts),
        activation="clamped_swiglu",
        swiglu=(config.number("swiglu_alpha"), config.number("swiglu_limit")),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=True,
        sinks=True,
        naming="gpt_oss",
    )
