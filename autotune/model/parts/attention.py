"""Grouped-query attention with rotary positions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from autotune.model.kernels import Kernels
from autotune.model.params import ArraySpec, Param, Params, Piece, Storage, linear, whole
from autotune.model.parts.norm import Norm

if TYPE_CHECKING:
    from jax import Array

    from autotune.model.batch import Arrays, Batch


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One per rotated pair of channels. The rest of a head is not rotated."""
    scale: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_from: int | None = None
    """LongRoPE: a sequence that reaches this position uses `long_frequencies` throughout."""


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    scale: float
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Norm | None = None
    score_cap: float | None = None
    sinks: bool = False

    @property
    def long_from(self) -> int | None:
        return self.rope.long_from

    def _stored_kv_heads(self, storage: Storage) -> int:
        """Where devices outnumber the KV heads, each has a copy of one."""
        return max(self.kv_heads, storage.shards)

    def splits(self, storage: Storage) -> bool:
        shards = storage.shards
        kv_heads_divide = self.kv_heads % shards == 0 or shards % self.kv_heads == 0
        return self.heads % shards == 0 and kv_heads_divide and storage.splits(self.heads * self.head_size)

    def params(self, hidden: int, storage: Storage) -> Params:
        runs, dtype = self._stored_kv_heads(storage), storage.dtype
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        pieces = (
            Piece("query", (queries, hidden), runs),
            Piece("key", (keys, hidden), self.kv_heads),
            Piece("value", (keys, hidden), self.kv_heads),
        )
        qkv = Param((queries + 2 * runs * self.head_size, hidden), ("heads", "hidden"), dtype, pieces, runs)
        params = linear("qkv", qkv, storage.weights, self.qkv_bias)
        params |= linear("out", whole("out", dtype, hidden=hidden, heads=queries), storage.weights, self.out_bias)
        if self.qk_norm:
            params |= {name: whole(name, dtype, channels=self.head_size) for name in ("query_norm", "key_norm")}
        if self.sinks:
            params["sinks"] = whole("sinks", dtype, heads=self.heads)
        return params

    def state(self, pages: int, storage: Storage, kv_int8: bool, kernels: Kernels) -> dict[str, ArraySpec]:
        """A token's heads lie side by side, so it is written as one row, and a TPU's rows of 128 need no padding."""
        heads, floats = self._stored_kv_heads(storage), kernels.state_dtype(storage.dtype)

        def paged(width: int, dtype: str) -> ArraySpec:
            return ArraySpec((pages, kernels.page_tokens, width), ("pages", "tokens", "heads"), dtype)

        state = dict.fromkeys(("keys", "values"), paged(heads * self.head_size, "int8" if kv_int8 else floats))
        if kv_int8:
            state |= dict.fromkeys(("keys.scales", "values.scales"), paged(heads, floats))
        return state

    def apply(
        self, params: "Arrays", x: "Array", batch: "Batch", state: "Arrays | None", kernels: Kernels
    ) -> "tuple[Array, Arrays | None]":
        from autotune.model.kernels.attention import attention

        return attention(self, params, x, batch, state, kernels)
