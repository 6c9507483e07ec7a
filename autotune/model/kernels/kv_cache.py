"""Writing keys and values to their pages, and reading pages back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from autotune.model.batch import Arrays


class Vectors(NamedTuple):
    """Keys or values. Those of an int8 cache are still to be multiplied by their scales."""

    data: Float[Array, "spans time kv_heads channels"]
    scales: Float[Array, "spans time kv_heads"] | None = None


def _store(pool: Array, slots: Array, rows: Array) -> Array:
    rows = rows.reshape(len(rows), -1)
    rows = lax.bitcast_convert_type(rows, pool.dtype) if pool.dtype == jnp.uint16 else rows
    flat = pool.reshape(-1, pool.shape[-1])
    return flat.at[slots].set(rows, mode="drop", wrap_negative_indices=False).reshape(pool.shape)


def write(
    state: Arrays, name: str, slots: Int[Array, " tokens"], new: Float[Array, "tokens kv_heads channels"]
) -> Arrays:
    """The arrays of the state that change."""
    if f"{name}.scales" not in state:
        return {name: _store(state[name], slots, new)}
    scales = (jnp.abs(new).max(-1).astype(jnp.float32) / 127).astype(new.dtype)
    steps = new.astype(jnp.float32) / jnp.maximum(scales.astype(jnp.float32), 1e-30)[..., None]
    codes = jnp.clip(jnp.round(steps), -127, 127).astype(jnp.int8)
    return {name: _store(state[name], slots, codes), f"{name}.scales": _store(state[f"{name}.scales"], slots, scales)}


def read(state: Arrays, name: str, pages: Int[Array, "spans span_pages"], like: Array) -> Vectors:
    """Each span's pages, end to end, with the heads and dtype of the queries `like`."""

    def load(pool: Array) -> Array:
        found = pool.at[pages].get(mode="promise_in_bounds", wrap_negative_indices=False)
        found = lax.bitcast_convert_type(found, like.dtype) if pool.dtype == jnp.uint16 else found.astype(like.dtype)
        return found.reshape(len(pages), pages.shape[1] * pool.shape[1], like.shape[1], -1)

    scales = state.get(f"{name}.scales")
    return Vectors(load(state[name]), None if scales is None else load(scales)[..., 0])
