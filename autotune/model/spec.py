"""A model as it lies in memory: its architecture, number formats and split over devices."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from autotune.errors import AutotuneError, suggest, whole_number
from autotune.model.architecture import Architecture, Layer
from autotune.model.params import FLOAT_BYTES, WEIGHT_FORMATS, Param, Params, Storage, whole

MAX_SHARDS = 256
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
}


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    storage: Storage

    def layer_params(self, layer: Layer) -> Params:
        return layer.params(self.architecture.hidden, self.storage)

    def outer_params(self) -> Params:
        """Those outside the layers. The vocabulary is padded to divide over the devices."""
        vocabulary, hidden, shards = self.architecture.vocabulary, self.architecture.hidden, self.storage.shards
        params = {"norm": whole("norm", self.storage.dtype, hidden=hidden)}
        for name in ("embedding",) if self.architecture.tied else ("embedding", "head"):
            table = whole(name, self.storage.dtype, vocabulary=vocabulary, hidden=hidden)
            params[name] = replace(table, shape=(math.ceil(vocabulary / shards) * shards, hidden))
        return params

    def all_params(self) -> Iterator[tuple[int | None, Param]]:
        """Each with the number of its layer."""
        yield from ((None, param) for param in self.outer_params().values())
        for number, layer in enumerate(self.architecture.layers):
            yield from ((number, param) for param in self.layer_params(layer).values())

    @functools.cached_property
    def layer_counts(self) -> Counter[Layer]:
        return Counter(self.architecture.layers)

    def _counted_params(self) -> Iterator[tuple[Param, int]]:
        yield from ((param, 1) for param in self.outer_params().values())
        for layer, count in self.layer_counts.items():
            yield from ((param, count) for param in self.layer_params(layer).values())

    @functools.cached_property
    def weight_bytes(self) -> int:
        """On each device."""
        return sum(count * param.device_bytes(self.storage.shards) for param, count in self._counted_params())

    @property
    def parameter_count(self) -> int:
        plain = ModelSpec(self.architecture, Storage(self.storage.dtype))
        return sum(count * math.prod(param.shape) for param, count in plain._counted_params())

    def shard_counts(self) -> list[int]:
        """The numbers of devices that this model can be split over."""
        parts = [part for layer in self.layer_counts for part in (layer.mixer, layer.mlp)]
        storages = (replace(self.storage, shards=count) for count in range(1, MAX_SHARDS + 1))
        return [storage.shards for storage in storages if all(part.splits(storage) for part in parts)]

    def split(self, shards: int) -> "ModelSpec":
        if whole_number("--tp", shards) > 1 and shards not in (counts := self.shard_counts()):
            raise AutotuneError(
                f"--tp {shards} does not divide this model's heads and feed-forward width evenly; "
                f"use {', '.join(map(str, counts))} or auto."
            )
        return ModelSpec(self.architecture, replace(self.storage, shards=shards))


def float_name(dtype: object, name: str = "--dtype") -> str:
    text = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    if (text := _ALIASES.get(text, text)) not in FLOAT_BYTES:
        remedy = f"for integer weights pass --weights {text}." if text in WEIGHT_FORMATS else suggest(text, FLOAT_BYTES)
        raise AutotuneError(f"{name} {text} is not supported; {remedy}")
    return text
