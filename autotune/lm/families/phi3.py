"""Phi-3, and the Phi-3.5 and Phi-4 models that share its type."""

from autotune.lm.architecture import Architecture, LayerKind
from autotune.lm.families import common
from autotune.lm.rope import read_rope, rope_settings
from autotune.lm.settings import Settings

DEFAULTS = common.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def translate(config: Settings) -> Architecture:
    config.refuse("attention_bias", "mlp_bias", "lm_head_bias")
    settings = rope_settings(config)
    if settings.get("rope_type") in ("su", "yarn"):  # Early Phi-3 configs call LongRoPE by these names.
        settings = Settings({**settings.values, "rope_type": "longrope"}, settings.where)
    rope = read_rope(settings, common.head_size(config), partial=True)
    return common.architecture(config, tuple(LayerKind(rope, size) for size in common.windows(config)), naming="phi3")
