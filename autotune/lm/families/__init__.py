"""One translator per `model_type`, with the defaults that its config class has in transformers."""

from collections.abc import Callable
from typing import Any

from autotune.lm.architecture import Architecture
from autotune.lm.families import gemma, gpt_oss, llama, mistral, phi3, qwen
from autotune.lm.settings import Settings

FAMILIES: dict[str, tuple[dict[str, Any], Callable[[Settings], Architecture]]] = {
    "llama": (llama.DEFAULTS, llama.translate),
    "mistral": (mistral.DEFAULTS, mistral.translate),
    "mixtral": (mistral.MIXTURE_DEFAULTS, mistral.translate_mixture),
    "qwen2": (qwen.DEFAULTS_2, qwen.translate_2),
    "qwen3": (qwen.DEFAULTS_3, qwen.translate_3),
    "qwen3_moe": (qwen.MIXTURE_DEFAULTS, qwen.translate_mixture),
    "gemma2": (gemma.DEFAULTS_2, gemma.translate_2),
    "gemma3_text": (gemma.DEFAULTS_3, gemma.translate_3),
    "phi3": (phi3.DEFAULTS, phi3.translate),
    "gpt_oss": (gpt_oss.DEFAULTS, gpt_oss.translate),
}

# Multimodal types, and the type of the text model under their `text_config`.
MULTIMODAL = {"gemma3": "gemma3_text"}
