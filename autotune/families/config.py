"""From a `config.json` to an architecture, and to the facts about a model that are no part of its program."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from autotune.errors import AutotuneError
from autotune.families import FAMILIES
from autotune.families.family import Family
from autotune.families.rope import ORIGINAL, rope_settings
from autotune.families.settings import Settings
from autotune.model.architecture import Architecture
from autotune.model.params import WEIGHT_FORMATS, Storage
from autotune.model.spec import ModelSpec, float_name

OWN_QUANTIZATION = "autotune"
EXPORT_VERSION = 1
# Today's key; older compressed-tensors' and SparseML's; MLX's; and the keys of a section that stand at the top.
_QUANTIZATION_SECTIONS = ("quantization_config", "compression_config", "quantization", "quant_config")
_FORMAT_KEYS = ("quant_algo", "quant_method", "quantization_method")
QUANTIZATION_KEYS = (*_QUANTIZATION_SECTIONS, *_FORMAT_KEYS)
_DIMENSIONS = ("hidden_size", "num_hidden_layers", "intermediate_size", "num_attention_heads", "vocab_size")
_MULTIMODAL = {family.multimodal_type: name for name, family in FAMILIES.items() if family.multimodal_type}


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    architecture: Architecture
    context: int
    dtype: str | None
    stop_tokens: tuple[int, ...]
    stored_weights: str | None
    """`int8` or `int4` where the checkpoint is one of our quantized exports."""
    foreign_quantization: str | None
    """The name of another tool's format."""
    notes: tuple[str, ...]
    document: Mapping[str, Any]
    """The text model's config, as transformers would read it."""
    amended: bool = False
    """Whether an adapter or a stored head makes this another model than its config and other tensors describe."""


def _text_model(config: Settings) -> Settings:
    inherited = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings", *QUANTIZATION_KEYS)
    values = dict(config.section("text_config").values) | {k: v for k in inherited if (v := config.get(k)) is not None}
    return Settings(values | {"model_type": _MULTIMODAL[config.get("model_type")]}, config.where)


def format_name(stated: Any, default: str = "an unnamed format") -> str:
    """What a section or a file of quantization settings calls its format. ModelOpt nests it."""
    if not isinstance(stated, Mapping):
        return stated[:40].upper() if isinstance(stated, str) else default
    named = next(filter(None, map(stated.get, (*_FORMAT_KEYS, *_QUANTIZATION_SECTIONS))), None)
    return format_name(named, default)


def _quantization(config: Settings) -> tuple[str | None, str | None]:
    key = next(filter(config.get, QUANTIZATION_KEYS), None)
    if key is None:
        return None, None
    if (
        not isinstance(config.get(key), dict)
        or (section := config.section(key)).get("quant_method") != OWN_QUANTIZATION
    ):
        return None, format_name(config.get(key))
    if section.get("weights") not in ("int8", "int4"):
        raise section.unsupported("weights", "int8 and int4")
    return section.get("weights"), None


def read_config(document: Mapping[str, Any], where: str) -> ModelConfig:
    config = Settings(document, where)
    kind, notes = config.get("model_type"), []
    if not isinstance(kind, str) or kind not in FAMILIES | _MULTIMODAL:
        known = ", ".join(sorted(FAMILIES | _MULTIMODAL))
        problem = "has no model_type" if kind is None else f"has model_type {kind!r:.60}, which is not supported"
        raise config.error(f"this config {problem}; the known ones are {known}.")
    heads = config.get("architectures") or ["ForCausalLM"]
    if not any(head in str(heads) for head in ("ForCausalLM", "ForConditionalGeneration")):
        raise config.unsupported("architectures", "models that generate text")
    if config.with_defaults(autotune_export_version=1).count("autotune_export_version") > EXPORT_VERSION:
        raise config.error("a newer autotune exported this model; upgrade to read it.")
    if kind in _MULTIMODAL:
        config = _text_model(config)
        notes.append("Only the text model is sized and run; the vision tower is left out.")
    elif not any(key in document for key in _DIMENSIONS):
        raise config.error("this config gives none of the model's sizes; use the model's own config.json.")

    family = FAMILIES[config.get("model_type")]
    complete = config.with_defaults(**family.defaults)
    architecture = family.translate(complete)
    context, rope = complete.count("max_position_embeddings", 2**31 - 1), rope_settings(complete)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):  # Qwen's way to ask for it leaves the old context in.
        context = max(context, min(2**31 - 1, int(rope.number("factor") * rope.count(ORIGINAL))))
    dtype = config.get("dtype") or config.get("torch_dtype")
    stop = config.counts("eos_token_id")
    return ModelConfig(
        family, architecture, context, dtype and str(dtype), stop, *_quantization(config), tuple(notes), config.values
    )


def make_spec(config: ModelConfig, dtype: object = None, weights: str | None = None) -> ModelSpec:
    """The model in the formats that are asked for, or else in its config's."""
    if config.foreign_quantization and dtype is None and weights is None:
        raise AutotuneError(
            f"This checkpoint is quantized as {config.foreign_quantization}, which autotune does not run; "
            "say what to size it as, with --dtype bfloat16 or --weights int8."
        )
    weights = config.stored_weights if weights is None else str(weights).lower()
    if weights is not None and weights not in WEIGHT_FORMATS:
        raise AutotuneError(f"--weights {weights} is not supported; choose from {', '.join(WEIGHT_FORMATS)}.")
    if config.stored_weights not in (None, weights):
        raise AutotuneError(f"This export holds {config.stored_weights} weights; export the original for {weights}.")
    if dtype is None:
        dtype = float_name(config.dtype or "bfloat16", "Pass --dtype: the config's dtype")
    spec = ModelSpec(config.architecture, Storage(float_name(dtype), weights))
    params = (param for layer in spec.layer_counts for param in spec.layer_params(layer).values())
    if weights == "int4" and any(param.content == "quantized" and param.pieces[0].shape[1] % 2 for param in params):
        raise AutotuneError("int4 packs weights in pairs and this model has an odd width; use --weights int8.")
    return spec
