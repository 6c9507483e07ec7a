"""The gated feed-forward block, dense or as a mixture of experts."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from autotune.lm.architecture import Experts
from autotune.lm.blueprint import Blueprint
from autotune.lm.linear import Linear


def dense(
    plan: Blueprint, gate_up: Linear, down: Linear, x: Float[Array, "tokens hidden"]
) -> Float[Array, "tokens hidden"]:
    """This device's term of the result."""
    model = plan.architecture
    gate, up = jnp.split(gate_up(x), 2, axis=-1)
    if model.activation == "clamped_swiglu":
        slope, limit = model.swiglu
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit) + 1
        gate *= jax.nn.sigmoid(slope * gate)
    else:
        gate = jax.nn.silu(gate) if model.activation == "silu" else jax.nn.gelu(gate, approximate=True)
    return down(gate * up, plan.shards)


def mixture(
    plan: Blueprint, experts: Experts, router: Linear, gate_up: Linear, down: Linear, x: Float[Array, "tokens hidden"]
) -> Float[Array, "tokens hidden"]:
    """Sort the tokens by expert and work through them in tiles, one expert per tile.

    `lax.ragged_dot` says the same, but the CPU and GPU compilers expand it to every expert times every token.
    """
    tokens = len(x)
    weights, chosen = lax.top_k(jax.nn.softmax(router(x).astype(jnp.float32)), experts.chosen)
    if experts.normalize:
        weights /= weights.sum(-1, keepdims=True)
    pairs = tokens * experts.chosen
    tile = min(tokens, max(8, min(256, 2 ** (pairs // experts.count).bit_length())))
    owners, order = lax.sort_key_val(chosen.ravel(), jnp.arange(pairs, dtype=jnp.int32))
    lane = jnp.arange(tile, dtype=jnp.int32)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, result = state
        expert, at = owners[start], jnp.minimum(start + lane, pairs - 1)
        mine, rows = (owners[at] == expert) & (start + lane < pairs), order[at] // experts.chosen
        y = dense(plan, gate_up.expert(expert), down.expert(expert), x[rows]).astype(jnp.float32)
        result = result.at[jnp.where(mine, rows, tokens)].add(y * weights.ravel()[order[at], None], mode="drop")
        return start + mine.sum(dtype=jnp.int32), result

    first = jnp.int32(0), jnp.zeros(x.shape, jnp.float32)
    return lax.while_loop(lambda state: state[0] < pairs, step, first)[1].astype(x.dtype)
