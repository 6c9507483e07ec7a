"""The one decoder that every family is translated onto. Under tensor parallelism this is one device's part."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from autotune.model.architecture import Architecture, Layer
from autotune.model.batch import Arrays, Batch
from autotune.model.kernels import Kernels
from autotune.model.kernels.linear import AXIS, all_reduce, project


class Weights(NamedTuple):
    outer: Arrays
    layers: tuple[Arrays, ...]

    @property
    def head(self) -> Array:
        return self.outer.get("head", self.outer["embedding"])


def embed(
    architecture: Architecture, table: Float[Array, "rows hidden"], tokens: Int[Array, " tokens"], kernels: Kernels
) -> Float[Array, "tokens hidden"]:
    local = tokens if kernels.shards == 1 else tokens - len(table) * lax.axis_index(AXIS)
    x = table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return all_reduce(x, kernels) * architecture.embedding_scale


def apply_layer(
    layer: Layer, params: Arrays, x: Float[Array, "tokens hidden"], batch: Batch, state: Arrays | None, kernels: Kernels
) -> tuple[Float[Array, "tokens hidden"], Arrays | None]:
    def residual(term: Array, norm: str) -> Array:
        y = all_reduce(term, kernels)
        return layer.norm.apply(params[norm], y) if layer.output_norms else y

    with jax.named_scope("mixer"):
        mixed, state = layer.mixer.apply(params, layer.norm.apply(params["mixer_norm"], x), batch, state, kernels)
        x += residual(mixed, "mixer_output_norm")
    with jax.named_scope("mlp"):
        x += residual(layer.mlp.apply(params, layer.norm.apply(params["mlp_norm"], x), kernels), "mlp_output_norm")
    return x, state


def compute_logits(
    architecture: Architecture, gain: Array, head: Array, x: Float[Array, "tokens hidden"], kernels: Kernels
) -> Float[Array, "tokens vocabulary"]:
    logits = project(architecture.norm.apply(gain, x), head, kernels, jnp.float32)
    if kernels.shards > 1:
        logits = lax.all_gather(logits, AXIS, axis=1, tiled=True)[:, : architecture.vocabulary]
    if cap := architecture.logit_cap:  # An overflow must stay visible.
        logits = jnp.where(jnp.isinf(logits), logits, cap * jnp.tanh(logits / cap))
    return logits


def forward(
    architecture: Architecture, weights: Weights, tokens: Int[Array, " tokens"], kernels: Kernels
) -> Float[Array, "tokens vocabulary"]:
    """The logits after each token of one sequence, with no state."""
    switches = [layer.mixer.long_from for layer in architecture.layers if layer.mixer.long_from]
    long = jnp.full(len(tokens), bool(switches) and len(tokens) > min(switches))
    batch = Batch(jnp.arange(len(tokens), dtype=jnp.int32), long)
    x = embed(architecture, weights.outer["embedding"], tokens, kernels)
    for layer, params in zip(architecture.layers, weights.layers, strict=True):
        x, _ = apply_layer(layer, params, x, batch, None, kernels)
    return compute_logits(architecture, weights.outer["norm"], weights.head, x, kernels)
