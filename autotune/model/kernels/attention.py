"""Grouped-query attention: from hidden vectors to queries, keys and values, and back."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from autotune.model.batch import Arrays, Batch
from autotune.model.kernels import Kernels, kv_cache, softmax
from autotune.model.kernels.linear import linear
from autotune.model.kernels.pointwise import rotate
from autotune.model.parts.attention import Attention


def _contain_overflow(queries: Array, keys: Array, values: Array, int8: bool) -> tuple[Array, Array]:
    """Keys and values with which a token that has overflowed spoils its own sequence, and no other.

    A mask discards the score of a key, so a NaN there reaches exactly those who see the token. A masked value is only
    multiplied by zero, which would carry a NaN to the other prompts of a step.
    """
    finite = jnp.isfinite(values)
    # Checking whole heads costs a kernel in every layer. It is for float16, where a query or key can become infinite
    # and only lose its score, and for an int8 key, which can be NaN only as a whole.
    if values.dtype == jnp.float16 or int8:
        heads = jnp.concatenate([queries, keys[:, :, None], values[:, :, None]], axis=2)
        finite = jnp.isfinite(heads).all((2, 3))[..., None]
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0)


def attention(
    part: Attention,
    params: Arrays,
    x: Float[Array, "tokens hidden"],
    batch: Batch,
    state: Arrays | None,
    kernels: Kernels,
) -> tuple[Float[Array, "tokens hidden"], Arrays | None]:
    kv_heads = max(1, part.kv_heads // kernels.shards)
    # Each KV head's queries, then its key, then its value.
    heads = linear(params, "qkv", x, kernels).reshape(len(x), kv_heads, -1, part.head_size)
    queries_and_keys, values = heads[:, :, :-1], heads[:, :, -1]
    if part.qk_norm:
        queries = part.qk_norm.apply(params["query_norm"], queries_and_keys[:, :, :-1])
        keys = part.qk_norm.apply(params["key_norm"], queries_and_keys[:, :, -1:])
        queries_and_keys = jnp.concatenate([queries, keys], axis=2)
    queries_and_keys = rotate(part.rope, queries_and_keys, batch)
    queries, keys = queries_and_keys[:, :, :-1], queries_and_keys[:, :, -1]

    if state is None:
        attended = softmax.attend_to_sequence(part, queries, keys, values, batch, params.get("sinks"))
    else:
        assert batch.table is not None
        keys, values = _contain_overflow(queries, keys, values, state["keys"].dtype == jnp.int8)
        slots = batch.table.slots
        state = kv_cache.write(state, "keys", slots, keys) | kv_cache.write(state, "values", slots, values)
        attend = softmax.attend_in_decoding if batch.decoding else softmax.attend_in_prefill
        attended = attend(part, queries, state, batch, params.get("sinks"), kernels)
    return linear(params, "out", attended.reshape(len(x), -1), kernels, split_inputs=True), state
