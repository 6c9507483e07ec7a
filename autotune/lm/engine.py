"""A compiled `generate_tokens` together with its weights and KV cache."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autotune.devices.local import release_freed_memory
from autotune.lm.blueprint import Blueprint
from autotune.lm.decoder import Decoder
from autotune.lm.generate import Choice, Slots
from autotune.lm.layout import abstract_cache, make_mesh, place_decoder
from autotune.lm.sampling import Sampling
from autotune.lm.shapes import Shapes
from autotune.lm.weights import Weight


def _empty_cache(shapes: Shapes, devices: Sequence[jax.Device]) -> list[jax.Array]:
    """Without `jnp.zeros`, which would compile. Each shape crosses from the host once and is then copied in place."""
    arrays = []
    first: dict[Any, Any] = {}
    for leaf in jax.tree.leaves(abstract_cache(shapes, make_mesh(devices))):
        source = first.get((leaf.shape, leaf.dtype))
        if source is None:
            # Not aligned, so that the CPU device copies it: an array that it only borrows cannot be donated.
            source = np.zeros(leaf.size + 1, leaf.dtype)
            source = (source[1:] if source.ctypes.data % 64 == 0 else source[:-1]).reshape(leaf.shape)
        arrays.append(jax.device_put(source, leaf.sharding, may_alias=False).block_until_ready())
        first.setdefault((leaf.shape, leaf.dtype), arrays[-1])
    return arrays


def idle_slots(shapes: Shapes) -> Slots:
    each: list[Any] = [np.zeros(shapes.batch, np.int32) for _ in range(4)]
    prompts, keys = np.zeros((shapes.batch, shapes.prefill), np.int32), np.zeros((shapes.batch, 2), np.uint32)
    return Slots(prompts, *each, keys, np.zeros((), np.int32))  # type: ignore[arg-type, call-arg]


def sampling_arrays(
    vocabulary: int,
    temperature: float = 0,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    banned: Sequence[int] = (),
    stop: Sequence[int] = (),
) -> Sampling:
    masks = [np.isin(np.arange(vocabulary), tokens) for tokens in (banned, stop)]
    values: list[Any] = [np.float32(temperature), np.int32(top_k), np.float32(top_p), np.float32(min_p), *masks]
    return Sampling(*values)


def random_decoder(plan: Blueprint, devices: Sequence[jax.Device]) -> Decoder:
    """For timing and for checking memory, where the values do not matter."""
    noise = np.random.default_rng(0).standard_normal(100_003)

    def make(weight: Weight) -> np.ndarray:
        spread = 30 if weight.content == "quantized" else 1e-3 if weight.content == "scales" else 0.02
        pattern = (np.abs(noise) if weight.dtype == "uint8" else noise) * spread + (len(weight.shape) == 1)
        return np.resize(pattern.clip(-127, 127).astype(weight.dtype), weight.shape)

    return place_decoder(plan, devices, make)


class Engine:
    def __init__(self, executable: Callable[..., Any], shapes: Shapes, decoder: Decoder, sampling: Sampling) -> None:
        mesh = decoder.norm.sharding.mesh  # type: ignore[attr-defined]
        self.shapes, self._executable = shapes, executable
        self._weights = jax.tree.leaves(decoder)
        self._sampling = jax.device_put(list(sampling), decoder.norm.sharding)
        release_freed_memory()
        self._cache = _empty_cache(shapes, list(mesh.devices.flat))

    def step(self, slots: Slots) -> tuple[Any, np.ndarray]:
        """One call of `generate_tokens`: each step's `Choice` as NumPy arrays, and how many of them each slot made."""
        outputs = self._executable(*self._weights, *self._cache, *slots, *self._sampling)
        self._cache = outputs[:-4]
        *block, counts = jax.device_get(jax.block_until_ready(outputs[-4:]))
        return Choice(*block), counts

    def close(self) -> None:
        """Free the cache now, whoever still refers to this."""
        self._cache = []
