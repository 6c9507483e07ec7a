"""Arrays on a mesh of devices, where their specs say."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autotune.model.decoder import Weights
from autotune.model.kernels.linear import AXIS
from autotune.model.params import ArraySpec, Param, Params
from autotune.model.spec import ModelSpec


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def sharding_of(array: ArraySpec, mesh: Mesh) -> NamedSharding:
    if array.split_axis is None:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * array.split_axis, AXIS))


def place_weights(
    spec: ModelSpec, devices: Sequence[jax.Device], make: Callable[[int | None, Param], np.ndarray]
) -> Weights:
    """Each array is made on the host, sent straight to its shards, and dropped before the next is made."""
    mesh = make_mesh(devices)

    def place(layer: int | None, params: Params) -> dict[str, jax.Array]:
        return {
            name: jax.device_put(make(layer, param), sharding_of(param, mesh)).block_until_ready()
            for name, param in params.items()
        }

    outer = place(None, spec.outer_params())
    layers = enumerate(spec.architecture.layers)
    return Weights(outer, tuple(place(number, spec.layer_params(layer)) for number, layer in layers))


def random_weights(spec: ModelSpec, devices: Sequence[jax.Device]) -> Weights:
    """For timing and for checking memory, where the values do not matter."""
    noise = np.random.default_rng(0).standard_normal(100_003)

    def make(_: int | None, param: Param) -> np.ndarray:
        spread = {"quantized": 30, "scales": 1e-3, "values": 0.02}[param.content]
        pattern = (np.abs(noise) if param.dtype == "uint8" else noise) * spread + (len(param.shape) == 1)
        return np.resize(pattern.clip(-127, 127).astype(param.dtype), param.shape)

    return place_weights(spec, devices, make)
