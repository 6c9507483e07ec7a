"""One short file for each family: its defaults, its config as an architecture, and its tensors' names."""

from autotune.families import gemma, gpt_oss, llama, mistral, phi3, qwen

FAMILIES = {
    family.model_type: family for module in (gemma, gpt_oss, llama, mistral, phi3, qwen) for family in module.FAMILIES
}
