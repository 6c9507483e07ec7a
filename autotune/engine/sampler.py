"""Choosing the next token, without sorting the vocabulary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32


class Sampling(NamedTuple):
    """These are arguments of the program, so that changing them compiles nothing."""

    temperature: Float[Array, ""]
    top_k: Int[Array, ""]
    top_p: Float[Array, ""]
    min_p: Float[Array, ""]
    banned: Bool[Array, " vocabulary"]


def make_sampling(
    vocabulary: int,
    temperature: float = 0,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    banned: Sequence[int] = (),
) -> Sampling:
    mask = np.isin(np.arange(vocabulary), banned)
    values: list[Any] = [np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p), mask]
    return Sampling(*values)


def _depth(scores: Float[Array, "rows vocabulary"]) -> Int[Array, "rows vocabulary"]:
    """Integers that grow as scores fall from zero. The bits of floats of one sign are in order."""
    return lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)


def _cutoff(scores: Array, weights: Array, goal: Float[Array, " rows"], wanted: Array) -> Int[Array, "rows 1"]:
    """The least depth down to which the weights add up to `goal`. Finding it bit by bit makes it exact."""

    def narrow(step: Array, cutoff: Array) -> Array:
        trial = cutoff - jnp.left_shift(jnp.int32(1), 30 - step)
        enough = jnp.where(_depth(scores) <= trial, weights, 0).sum(-1) >= goal
        return jnp.where(enough[:, None], trial, cutoff)

    everything = jnp.full((len(scores), 1), 2**31 - 1, jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.where(wanted, jnp.int32(31), 0), narrow, everything)


def allowed_scores(logits: Float[Array, "rows vocabulary"], sampling: Sampling) -> Float[Array, "rows vocabulary"]:
    """Temperature, then top-k, top-p and min-p, in transformers' order. Ties at a threshold all stay."""
    scores = (logits - logits.max(-1, keepdims=True)) / sampling.temperature
    count = jnp.broadcast_to(sampling.top_k.astype(jnp.float32), scores.shape[:1])
    by_count = _cutoff(scores, jnp.ones((), jnp.float32), count, sampling.top_k > 0)
    weights = jnp.where(_depth(scores) <= by_count, jnp.exp(scores), 0)
    by_mass = _cutoff(scores, weights, sampling.top_p * weights.sum(-1), sampling.top_p < 1)
    kept = (_depth(scores) <= jnp.minimum(by_count, by_mass)) & (scores >= jnp.log(sampling.min_p))
    return jnp.where(kept, scores, -jnp.inf)


def sample(
    logits: Float[Array, "rows vocabulary"],
    sampling: Sampling,
    keys: UInt32[Array, "rows 2"],
    positions: Int[Array, " rows"],
) -> Int[Array, " rows"]:
    """A row's draw depends on its key and position alone."""
    logits = jnp.where(sampling.banned[None], -jnp.inf, logits)

    def noise(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    def drawn() -> Array:
        return lax.argmax(allowed_scores(logits, sampling) + jax.vmap(noise)(keys, positions), 1, jnp.int32)

    return lax.cond(sampling.temperature > 0, drawn, lambda: lax.argmax(logits, 1, jnp.int32))
