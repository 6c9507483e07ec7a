"""Mistral, and Mixtral, its mixture of experts."""

from autotune.families import common
from autotune.families.family import Family
from autotune.families.settings import Settings
from autotune.families.tensors import Stored
from autotune.model.architecture import Architecture
from autotune.model.parts import MLP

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
MIXTURE_TENSORS = common.TENSORS | {
    "router": Stored("block_sparse_moe.gate.weight"),
    "expert_gate": Stored("block_sparse_moe.experts.{expert}.w1.weight"),
    "expert_up": Stored("block_sparse_moe.experts.{expert}.w3.weight"),
    "expert_down": Stored("block_sparse_moe.experts.{expert}.w2.weight"),
}


def _mistral(config: Settings, mlp: MLP) -> Architecture:
    config.refuse("attention_bias", "mlp_bias")
    mixers = common.with_windows(common.attention(config), common.windows(config))
    return common.architecture(config, common.layers(config, mixers, mlp))


def translate(config: Settings) -> Architecture:
    return _mistral(config, common.gated_mlp(config))


def translate_mixture(config: Settings) -> Architecture:
    return _mistral(config, common.experts(config, "num_local_experts", common.gated_mlp(config)))


FAMILIES = [
    Family("mistral", DEFAULTS, translate, common.TENSORS),
    Family("mixtral", MIXTURE_DEFAULTS, translate_mixture, MIXTURE_TENSORS),
]
