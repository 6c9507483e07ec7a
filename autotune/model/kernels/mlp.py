"""The gated MLP, dense or as a mixture of experts."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from autotune.model.batch import Arrays
from autotune.model.kernels import Kernels
from autotune.model.kernels.linear import linear
from autotune.model.parts.mlp import Experts, GatedMLP


def gated_mlp(
    mlp: GatedMLP, params: Arrays, x: Float[Array, "tokens hidden"], kernels: Kernels, expert: Array | None = None
) -> Float[Array, "tokens hidden"]:
    gate, up = jnp.split(linear(params, "gate_up", x, kernels, expert=expert), 2, axis=-1)
    if mlp.activation == "clamped_swiglu":
        slope, limit = mlp.swiglu
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit) + 1
        gate *= jax.nn.sigmoid(slope * gate)
    else:
        gate = jax.nn.silu(gate) if mlp.activation == "silu" else jax.nn.gelu(gate, approximate=True)
    return linear(params, "down", gate * up, kernels, split_inputs=True, expert=expert)


def mixture(
    experts: Experts, params: Arrays, x: Float[Array, "tokens hidden"], kernels: Kernels
) -> Float[Array, "tokens hidden"]:
    """Sort the tokens by expert and work through them in tiles, one expert per tile.

    `lax.ragged_dot` says the same, but the CPU and GPU compilers expand it to every expert times every token.
    """
    tokens = len(x)
    scores = jax.nn.softmax(linear(params, "router", x, kernels).astype(jnp.float32))
    weights, chosen = lax.top_k(scores, experts.chosen)
    if experts.normalize:
        weights /= weights.sum(-1, keepdims=True)
    pairs = tokens * experts.chosen
    tile = min(tokens, max(8, min(256, 2 ** (pairs // experts.count).bit_length())))
    owners, order = lax.sort_key_val(chosen.ravel(), jnp.arange(pairs, dtype=jnp.int32))
    lane = jnp.arange(tile, dtype=jnp.int32)

    def add_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, result = state
        expert, at = owners[start], jnp.minimum(start + lane, pairs - 1)
        mine, rows = (owners[at] == expert) & (start + lane < pairs), order[at] // experts.chosen
        y = gated_mlp(experts.expert, params, x[rows], kernels, expert).astype(jnp.float32)
        result = result.at[jnp.where(mine, rows, tokens)].add(y * weights.ravel()[order[at], None], mode="drop")
        return start + mine.sum(dtype=jnp.int32), result

    first = jnp.int32(0), jnp.zeros(x.shape, jnp.float32)
    return lax.while_loop(lambda state: state[0] < pairs, add_tile, first)[1].astype(x.dtype)
