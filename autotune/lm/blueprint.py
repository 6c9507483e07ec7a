"""A model as it lies in memory: its architecture, number formats and split over devices."""

import math
from dataclasses import dataclass, replace

from autotune.errors import AutotuneError, suggest, whole_number
from autotune.lm.architecture import Architecture
from autotune.lm.config import ModelConfig

FLOATS = {"bfloat16": 2, "float16": 2, "float32": 4}
ITEM_BYTES = FLOATS | {"int8": 1, "uint8": 1}
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
}
WEIGHT_FORMATS = ("int8", "int4")
GROUP = 32
MAX_SHARDS = 256


def group_size(inputs: int) -> int:
    """How many neighbours in a row of a quantized matrix share a scale."""
    return math.gcd(inputs, GROUP)


@dataclass(frozen=True)
class Blueprint:
    architecture: Architecture
    dtype: str
    weights: str | None = None
    """`int8` or `int4` for the layers' matrices. Embeddings, the head, norms, biases and routers stay in `dtype`."""
    shards: int = 1

    @property
    def kv_heads(self) -> int:
        """Over all devices. Where devices outnumber the model's KV heads, each has a copy of one."""
        return max(self.architecture.kv_heads, self.shards)

    @property
    def padded_vocabulary(self) -> int:
        return -(-self.architecture.vocabulary // self.shards) * self.shards

    def shard_counts(self) -> list[int]:
        """The numbers of devices that this model can be split over."""
        model = self.architecture
        widths = {kind.experts.width if kind.experts else model.feed_forward for kind in model.kinds}
        pieces = [
            width // group_size(width) if self.weights else width for width in (*widths, model.heads * model.head_size)
        ]
        return [
            count
            for count in range(1, MAX_SHARDS + 1)
            if not any(whole % count for whole in (model.heads, *pieces))
            and not (model.kv_heads % count and count % model.kv_heads)
        ]

    def split(self, shards: int) -> "Blueprint":
        if whole_number("--tp", shards) not in (counts := self.shard_counts()):
            raise AutotuneError(
                f"--tp {shards} does not divide this model's heads and feed-forward width evenly; "
                f"use {', '.join(map(str, counts))} or auto."
            )
        return replace(self, shards=shards)


def float_name(dtype: object, name: str = "--dtype") -> str:
    text = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if (text := _ALIASES.get(text, text)) not in FLOATS:
        remedy = f"for integer weights pass --weights {text}." if text in WEIGHT_FORMATS else suggest(text, FLOATS)
        raise AutotuneError(f"{name} {text} is not supported; {remedy}")
    return text


def make_blueprint(config: ModelConfig, dtype: object = None, weights: str | None = None) -> Blueprint:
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
    model = config.architecture
    widths = (model.hidden, model.feed_forward, *(kind.experts.width for kind in model.kinds if kind.experts))
    if weights == "int4" and any(width % 2 for width in widths):
        raise AutotuneError("int4 packs weights in pairs and this model has an odd width; use --weights int8.")
    if dtype is None:
        return Blueprint(model, float_name(config.dtype or "bfloat16", "Pass --dtype: the config's dtype"), weights)
    return Blueprint(model, float_name(dtype), weights)
