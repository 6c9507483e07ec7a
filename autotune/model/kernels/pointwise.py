"""Norms and rotary positions, computed in float32."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from autotune.model.batch import Batch
from autotune.model.parts.attention import Rope


def rms_norm(
    x: Float[Array, "*rows channels"], gain: Float[Array, " channels"], epsilon: float, offset: float
) -> Float[Array, "*rows channels"]:
    y = x.astype(jnp.float32)
    y *= lax.rsqrt((y * y).mean(-1, keepdims=True) + epsilon)
    gain = gain.astype(jnp.float32)
    return (y * jnp.broadcast_to(gain + offset if offset else gain, y.shape)).astype(x.dtype)


def rotate(
    rope: Rope, x: Float[Array, "tokens kv_heads heads channels"], batch: Batch
) -> Float[Array, "tokens kv_heads heads channels"]:
    frequencies: Any = np.array([rope.frequencies], np.float32)
    if rope.long_frequencies:
        frequencies = jnp.where(batch.long[:, None], np.array([rope.long_frequencies], np.float32), frequencies)
    angles = (batch.positions[:, None].astype(jnp.float32) * frequencies)[:, None, None]
    cos, sin = jnp.cos(angles) * rope.scale, jnp.sin(angles) * rope.scale
    half = len(rope.frequencies)
    first, second, rest = jnp.split(x.astype(jnp.float32), [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)
