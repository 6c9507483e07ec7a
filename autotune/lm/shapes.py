"""The static sizes of one generation program."""

import math
from dataclasses import dataclass

from autotune.devices.target import jaxlib_version
from autotune.lm.architecture import LayerKind
from autotune.lm.blueprint import ITEM_BYTES, Blueprint
from autotune.sizes import MIB

# Decoding steps per call. Between calls, results are handed over and finished slots get new requests.
BLOCK = 16


@dataclass(frozen=True)
class Shapes:
    plan: Blueprint
    batch: int
    prompt: int
    """The longest prompt."""
    context: int
    """The longest prompt and completion together."""
    top_logits: int = 0
    kv_int8: bool = False
    platform: str = "cpu"

    def span(self, kind: LayerKind) -> int:
        """How many positions a layer's cache holds."""
        return min(kind.window or self.context, self.context)

    @property
    def kv_storage(self) -> str:
        if self.kv_int8:
            return "int8"
        # The CPU compiler of jax 0.10 keeps a float32 copy of every 16-bit float array that a loop updates.
        as_bits = self.platform == "cpu" and self.plan.dtype != "float32" and jaxlib_version() < (0, 12)
        return "uint16" if as_bits else self.plan.dtype

    @property
    def keys_time_last(self) -> bool:
        """Otherwise the CPU's kernels transpose a layer's keys at every step, in memory that is in no plan."""
        return self.platform == "cpu"

    @property
    def kv_packing(self) -> int:
        """How many KV heads share a vector. A TPU works in rows of 128, and makes padded copies of a narrower cache."""
        if self.platform != "tpu" or self.kv_int8:
            return 1
        fill = 128 // math.gcd(128, self.plan.architecture.head_size)
        return math.gcd(fill, self.plan.kv_heads // self.plan.shards)

    @property
    def kv_bytes(self) -> int:
        """On each device."""
        model, item = self.plan.architecture, ITEM_BYTES[self.plan.dtype]
        vector = model.head_size + item if self.kv_int8 else model.head_size * item
        return 2 * self.batch * (self.plan.kv_heads // self.plan.shards) * sum(map(self.span, model.layers)) * vector

    @property
    def long_from(self) -> int | None:
        """Where LongRoPE switches, if a sequence can get that far. One that does is prefilled again from the start."""
        starts = [kind.rope.long_from for kind in self.plan.architecture.kinds if kind.rope.long_from]
        return starts[0] if starts and starts[0] < self.context else None

    @property
    def prefill(self) -> int:
        """The most tokens that a slot can be given at once."""
        return max(self.prompt, (self.long_from or 0) + 1)

    @property
    def tile(self) -> int:
        """Prompt tokens per prefill step: enough to keep the device busy, few enough to keep attention scores small."""
        heads, tile = self.plan.architecture.heads // self.plan.shards, 256 if self.platform == "cpu" else 1024
        while tile > 8 and (
            tile >= 2 * self.batch * self.prefill or 4 * heads * tile * (self.prefill + tile) > 256 * MIB
        ):
            tile //= 2
        return tile

    @property
    def logit_rows(self) -> int:
        """How many slots' logits exist at once."""
        most = (16 if self.platform == "cpu" else 64) * MIB // (4 * self.plan.architecture.vocabulary)
        return min(self.batch, max(8, 2 ** most.bit_length() // 2))

    @property
    def block(self) -> int:
        return min(BLOCK, self.context)
