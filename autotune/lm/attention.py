"""The KV cache, and attention over it: for a tile of packed prompts, or for one new token in every slot."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from autotune.lm.architecture import Architecture
from autotune.lm.linear import after, product

_MASKED = -1e30


class Vectors(eqx.Module):
    """Keys or values: floats, their bits as uint16, or int8 with a scale for each vector."""

    data: Shaped[Array, "*slots kv_heads time channels"]
    scales: Float[Array, "*slots kv_heads time"] | None = None

    def encode(self, x: Array) -> "Vectors":
        """`x` in the format of these vectors."""
        if self.scales is None:
            return Vectors(lax.bitcast_convert_type(x, self.data.dtype))
        scales = (jnp.abs(x).max(-1).astype(jnp.float32) / 127).astype(x.dtype)
        steps = x.astype(jnp.float32) / jnp.maximum(scales.astype(jnp.float32), 1e-30)[..., None]
        return Vectors(jnp.clip(jnp.round(steps), -127, 127).astype(jnp.int8), scales)

    def write(self, slots: Int[Array, " tokens"], times: Int[Array, " tokens"], new: "Vectors") -> "Vectors":
        """Store `[tokens, kv_heads]` vectors. A time past the end stores nothing."""
        where = slots[:, None], jnp.arange(self.data.shape[1], dtype=jnp.int32)[None], times[:, None]
        return jax.tree.map(
            lambda old, part: old.at[where].set(part, mode="drop", wrap_negative_indices=False), self, new
        )


class LayerCache(NamedTuple):
    """Position `p` is at time `p` modulo the length, so a sliding-window layer's cache is a ring."""

    keys: Vectors
    values: Vectors


class Tile(NamedTuple):
    """A run of tokens from the prompts laid end to end. Only the first slot in it can have earlier tokens."""

    slots: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    real: Bool[Array, " tokens"]


def _floats(data: Array, dtype: jnp.dtype) -> Array:
    return lax.bitcast_convert_type(data, dtype) if data.dtype == jnp.uint16 else data.astype(dtype)


def _attend(
    model: Architecture,
    queries: Float[Array, "batch kv_heads queries channels"],
    keys: Vectors,
    values: Vectors,
    visible: Bool[Array, "batch #queries time"],
    sinks: Float[Array, "kv_heads queries"] | None,
) -> Float[Array, "batch kv_heads queries channels"]:
    """The query heads of a group are extra queries of their KV head, which so is never repeated."""
    dtype = queries.dtype
    scores = product("bhqc,bhtc->bhqt", queries, _floats(keys.data, dtype), jnp.float32) * model.attention_scale
    if keys.scales is not None:
        scores *= keys.scales[:, :, None].astype(jnp.float32)
    if model.attention_cap:
        scores = model.attention_cap * jnp.tanh(scores / model.attention_cap)
    scores = jnp.where(visible[:, None], scores, _MASKED)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    mass = weights.sum(-1, keepdims=True)
    if sinks is not None:
        mass += jnp.exp(sinks[None, :, :, None].astype(jnp.float32) - peak)
    stored = values.data
    if values.scales is not None:
        weights *= values.scales[:, :, None].astype(jnp.float32)
    if stored.dtype != dtype:
        stored += after(mass).astype(stored.dtype)  # So keys and values are not both expanded at once.
    return product("bhqt,bhtc->bhqc", (weights / mass).astype(dtype), _floats(stored, dtype))


def _decode(
    model: Architecture,
    cache: LayerCache,
    positions: Int[Array, " slots"],
    queries: Float[Array, "slots kv_heads group channels"],
    new: LayerCache,
    sinks: Float[Array, "kv_heads group"] | None,
) -> tuple[Float[Array, "slots kv_heads group channels"], LayerCache]:
    span, slots = cache.keys.data.shape[2], jnp.arange(len(positions), dtype=jnp.int32)
    cache = LayerCache(*(old.write(slots, positions % span, part) for old, part in zip(cache, new, strict=True)))
    visible = jnp.arange(span, dtype=jnp.int32)[None, None] <= positions[:, None, None]
    return _attend(model, queries, *cache, visible, sinks), cache


def _prefill(
    model: Architecture,
    cache: LayerCache,
    tile: Tile,
    longest: int,
    queries: Float[Array, "tokens kv_heads group channels"],
    new: LayerCache,
    sinks: Float[Array, "kv_heads group"] | None,
) -> tuple[Float[Array, "tokens kv_heads group channels"], LayerCache]:
    """Each token sees its own prompt: what the cache holds from earlier tiles, then the tile itself."""
    tokens, kv_heads, group, channels = queries.shape
    span, positions = cache.keys.data.shape[2], tile.positions
    wraps, held = span < longest, min(span, longest)
    same = (tile.slots[:, None] == tile.slots[None]) & tile.real[None]
    newest = jnp.where(same, positions[None], 0).max(-1)
    times = jnp.where(tile.real & (positions > newest - span), positions % span, span)

    def store(when: Array) -> LayerCache:
        return LayerCache(*(old.write(tile.slots, when, part) for old, part in zip(cache, new, strict=True)))

    def join(stored: Array, fresh: Array) -> Array:
        past = lax.dynamic_slice_in_dim(stored, tile.slots[0], 1)[:, :, :held]
        return jnp.concatenate([past, jnp.swapaxes(fresh, 0, 1)[None]], axis=2)

    # A write works in place only if it is ordered with the read. A ring must be read first; others are written first.
    source = cache if wraps else store(times)
    last = positions[0] - 1
    seen = jnp.concatenate([last - (last - jnp.arange(held, dtype=jnp.int32)) % span, positions])[None]
    own = jnp.concatenate([jnp.broadcast_to(same[:, :1], (tokens, held)), same], axis=1)
    visible = own & (seen >= 0) & (seen <= positions[:, None]) & (seen > positions[:, None] - span)
    attended = _attend(
        model,
        queries.transpose(1, 2, 0, 3).reshape(1, kv_heads, group * tokens, channels),
        *jax.tree.map(join, source, new),
        jnp.tile(visible, (group, 1))[None],
        None if sinks is None else jnp.repeat(sinks, tokens, axis=1),
    )
    result = attended.reshape(kv_heads, group, tokens, channels).transpose(2, 0, 1, 3)
    return result, store(times + after(attended)) if wraps else source


def attend(
    model: Architecture,
    cache: LayerCache,
    where: Tile | Int[Array, " tokens"],
    longest: int,
    queries: Float[Array, "tokens kv_heads group channels"],
    keys: Float[Array, "tokens kv_heads channels"],
    values: Float[Array, "tokens kv_heads channels"],
    sinks: Float[Array, " heads"] | None,
) -> tuple[Float[Array, "tokens kv_heads group channels"], LayerCache]:
    """Add the new keys and values to the cache, and attend. `where` is a tile, or each slot's position."""
    tokens, kv_heads, group, channels = shape = queries.shape
    stored = cache.keys.data.shape[1]
    packed = kv_heads // stored
    # Where heads share a stored vector, a query is zero in the other heads' channels.
    own = jnp.eye(packed, dtype=bool)[None, None, :, None, :, None]
    if packed > 1:
        spread = jnp.where(own, queries.reshape(tokens, stored, packed, group, 1, channels), 0)
        queries = spread.reshape(tokens, stored, packed * group, packed * channels)
    new = LayerCache(*(old.encode(x.reshape(tokens, stored, -1)) for old, x in zip(cache, (keys, values), strict=True)))
    sinks = None if sinks is None else sinks.reshape(stored, -1)
    if isinstance(where, Tile):
        result, cache = _prefill(model, cache, where, longest, queries, new, sinks)
    else:
        result, cache = _decode(model, cache, where, queries, new, sinks)
    if packed > 1:
        result = jnp.where(own, result.reshape(tokens, stored, packed, group, packed, channels), 0).sum(4)
    return result.reshape(shape), cache
