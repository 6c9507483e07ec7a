"""Attention over live pages, a few at a time, with a running softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from autotune.model.batch import Arrays, Batch
from autotune.model.kernels import Kernels
from autotune.model.kernels.kv_cache import Vectors, read
from autotune.model.kernels.linear import product
from autotune.model.parts.attention import Attention

_MASKED = -1e30

# The query heads of a group are extra queries of their KV head, which so is never repeated.
Queries = Float[Array, "tokens kv_heads group channels"]


class Softmax(NamedTuple):
    """Over the keys so far: the largest score, and the sums of weights and of weighted values, relative to it."""

    peak: Float[Array, "*queries"]
    mass: Float[Array, "*queries"]
    values: Float[Array, "*queries channels"]

    def add(self, peak: Array, mass: Array, values: Array) -> "Softmax":
        decay = jnp.exp(self.peak - peak)
        return Softmax(peak, self.mass * decay + mass, self.values * decay[..., None] + values)

    def result(self, dtype: Any) -> Array:
        return (self.values / self.mass[..., None]).astype(dtype)


def _start(queries: Array, sinks: Array | None, kv_head_axis: int) -> Softmax:
    """A sink is a key with a fixed score and no value. Without one, the same keeps padding's result finite."""
    shape, axes = queries.shape[:-1], (kv_head_axis, kv_head_axis + 1)
    if sinks is None:
        peak = jnp.full(shape, _MASKED / 2, jnp.float32)
    else:
        peak = lax.broadcast_in_dim(sinks.astype(jnp.float32).reshape(shape[kv_head_axis], -1), shape, axes)
    return Softmax(peak, jnp.ones(shape, jnp.float32), jnp.zeros(queries.shape, jnp.float32))


def _sees(part: Attention, queries: Int[Array, "..."], keys: Int[Array, "..."]) -> Bool[Array, "..."]:
    """By their positions."""
    return (keys <= queries) & (keys > queries - part.window) if part.window else keys <= queries


def _scores(
    part: Attention, queries: Float[Array, "spans kv_heads queries channels"], keys: Vectors, fused: bool = False
) -> Float[Array, "spans kv_heads queries time"]:
    if fused:
        terms = queries[:, None].astype(jnp.float32) * keys.data[:, :, :, None].astype(jnp.float32)
        scores = jnp.moveaxis(terms.sum(-1), 1, -1)
    else:
        scores = product("shqc,sthc->shqt", queries, keys.data, jnp.float32)
    scores *= part.scale
    if keys.scales is not None:
        scores *= keys.scales.mT[:, :, None].astype(jnp.float32)
    return part.score_cap * jnp.tanh(scores / part.score_cap) if part.score_cap else scores


def _weighted_values(
    weights: Float[Array, "spans kv_heads queries time"],
    values: Vectors,
    written: Bool[Array, "spans time"],
    fused: bool = False,
) -> Float[Array, "spans kv_heads queries channels"]:
    """A slot that is not `written` may hold anything, and a weight of zero does not cancel a NaN."""
    data = values.data
    if values.scales is None:
        data = jnp.where(written[:, :, None, None], data, 0)
    else:
        weights *= jnp.where(written[:, :, None], values.scales, 0).mT[:, :, None].astype(jnp.float32)
    if fused:
        return (jnp.moveaxis(weights, -1, 1)[..., None] * data[:, :, :, None].astype(jnp.float32)).sum(1)
    return product("shqt,sthc->shqc", weights.astype(data.dtype), data, jnp.float32)


def _by_kv_head(queries: Queries) -> Float[Array, "kv_heads group tokens channels"]:
    return jnp.moveaxis(queries, 0, 2)


def _add_for_all(
    part: Attention,
    softmax: Softmax,
    queries: Float[Array, "kv_heads group tokens channels"],
    keys: Vectors,
    values: Vectors,
    seen: Bool[Array, "tokens time"],
    written: Bool[Array, "1 time"],
) -> Softmax:
    """Every token against one run of keys."""
    kv_heads, group, tokens, channels = queries.shape
    scores = _scores(part, queries.reshape(1, kv_heads, -1, channels), keys).reshape(kv_heads, group, tokens, -1)
    # The barrier keeps the mask from being worked out again for every head.
    scores = jnp.where(lax.optimization_barrier(seen)[None, None], scores, _MASKED)
    peak = jnp.maximum(softmax.peak, scores.max(-1))
    weights = jnp.exp(scores - peak[..., None])
    weighted = _weighted_values(weights.reshape(1, kv_heads, group * tokens, -1), values, written)
    return softmax.add(peak, weights.sum(-1), weighted.reshape(queries.shape))


def attend_to_sequence(
    part: Attention, queries: Queries, keys: Array, values: Array, batch: Batch, sinks: Array | None
) -> Queries:
    """With no pages: the tokens are one whole sequence."""
    seen, queries = _sees(part, batch.positions[:, None], batch.positions[None]), _by_kv_head(queries)
    start, written = _start(queries, sinks, 0), jnp.ones((1, len(keys)), bool)
    softmax = _add_for_all(part, start, queries, Vectors(keys[None]), Vectors(values[None]), seen, written)
    return jnp.moveaxis(softmax.result(queries.dtype), 2, 0)


class _Spans(NamedTuple):
    """Those of one turn of the loop."""

    pages: Int[Array, "spans span_pages"]
    starts: Int[Array, " spans"]
    first_readers: Int[Array, " spans"]
    reader_ends: Int[Array, " spans"]


def _over_spans(batch: Batch, count: int, add: Callable[[Softmax, _Spans], Softmax], start: Softmax) -> Softmax:
    """Only as many turns as the spans in use take."""
    table = batch.table
    assert table is not None
    count = min(count, len(table.pages))

    def turn(state: tuple[Array, Softmax]) -> tuple[Array, Softmax]:
        done, softmax = state
        pages = lax.dynamic_slice_in_dim(table.pages, done, count, allow_negative_indices=False)
        spans = lax.dynamic_slice_in_dim(table.spans, done, count, allow_negative_indices=False)
        return done + count, add(softmax, _Spans(pages, *spans.T))

    return lax.while_loop(lambda state: state[0] < table.used, turn, (jnp.int32(0), start))[1]


def _take(array: Array, rows: Array) -> Array:
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)


def attend_in_prefill(
    part: Attention, queries: Queries, state: Arrays, batch: Batch, sinks: Array | None, kernels: Kernels
) -> Queries:
    """All tokens read all of the step's pages, under a mask. A page that several prompts share is read once."""
    tokens, by_head = jnp.arange(len(queries), dtype=jnp.int32)[:, None], _by_kv_head(queries)

    def add(softmax: Softmax, spans: _Spans) -> Softmax:
        offsets = jnp.arange(kernels.page_tokens, dtype=jnp.int32)
        positions = (spans.starts[:, None] + offsets[None]).reshape(1, -1)
        first, end = (jnp.repeat(each, kernels.page_tokens)[None] for each in (spans.first_readers, spans.reader_ends))
        seen = (first <= tokens) & (tokens < end) & _sees(part, batch.positions[:, None], positions)
        written = (first < end) & (positions <= _take(batch.positions, end - 1))
        keys, values = (read(state, name, spans.pages.reshape(1, -1), queries) for name in ("keys", "values"))
        return _add_for_all(part, softmax, by_head, keys, values, seen, written)

    softmax = _over_spans(batch, kernels.prefill_pages, add, _start(by_head, sinks, 0))
    return jnp.moveaxis(softmax.result(queries.dtype), 2, 0)


def attend_in_decoding(
    part: Attention, queries: Queries, state: Arrays, batch: Batch, sinks: Array | None, kernels: Kernels
) -> Queries:
    """Each span is read by its own row alone, and a long row's spans are read side by side."""
    all_rows = jnp.arange(len(queries), dtype=jnp.int32)[:, None]

    def add(softmax: Softmax, spans: _Spans) -> Softmax:
        rows, offsets = spans.first_readers, jnp.arange(kernels.span_pages * kernels.page_tokens, dtype=jnp.int32)
        positions = spans.starts[:, None] + offsets[None]
        seen = (rows < spans.reader_ends)[:, None] & _sees(part, _take(batch.positions, rows)[:, None], positions)
        keys, values = (read(state, name, spans.pages, queries) for name in ("keys", "values"))
        scores = _scores(part, _take(queries, rows), keys, kernels.fused_reads)
        scores = jnp.where(seen[:, None, None], scores, _MASKED)
        owns = all_rows == rows[None]
        peak = jnp.maximum(softmax.peak, jnp.where(owns[..., None, None], scores.max(-1)[None], _MASKED).max(1))
        weights = jnp.exp(scores - _take(peak, rows)[..., None])
        mass = jnp.where(owns[..., None, None], weights.sum(-1)[None], 0).sum(1)
        weighted = _weighted_values(weights, values, seen, kernels.fused_reads)
        # A product adds up each row's spans in a fixed order, unlike a GPU's scatter. It would spread a NaN to the
        # other rows, so that is left to `mass`.
        weighted = jnp.where(jnp.isfinite(weighted), weighted, 0)
        return softmax.add(peak, mass, product("rs,shgc->rhgc", owns.astype(jnp.float32), weighted))

    return _over_spans(batch, kernels.spans_per_row * len(queries), add, _start(queries, sinks, 1)).result(
        queries.dtype
    )
