"""The arguments of `generate_tokens` on a mesh of devices, and the flat program that takes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from autotune.lm.attention import LayerCache, Vectors
from autotune.lm.blueprint import Blueprint
from autotune.lm.decoder import Decoder
from autotune.lm.generate import Cache, Slots, generate_tokens
from autotune.lm.linear import AXIS
from autotune.lm.sampling import Sampling
from autotune.lm.shapes import Shapes
from autotune.lm.weights import Weight


def make_mesh(devices: Sequence[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def abstract_array(mesh: Mesh | None, shape: tuple[int, ...], dtype: str, split_axis: int | None = None) -> Any:
    spec = PartitionSpec() if split_axis is None else PartitionSpec(*[None] * split_axis, AXIS)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=mesh and NamedSharding(mesh, spec))


def abstract_decoder(plan: Blueprint, mesh: Mesh | None = None, on_cpu: bool = False) -> Decoder:
    return Decoder.build(plan, lambda each: abstract_array(mesh, each.shape, each.dtype, each.split_axis), on_cpu)


def place_decoder(plan: Blueprint, devices: Sequence[jax.Device], make: Callable[[Weight], np.ndarray]) -> Decoder:
    """Each array is made on the host, sent straight to its shards, and dropped before the next is made."""
    mesh = make_mesh(devices)

    def place(weight: Weight) -> jax.Array:
        sharding = abstract_array(mesh, weight.shape, weight.dtype, weight.split_axis).sharding
        return jax.device_put(make(weight), sharding).block_until_ready()

    return Decoder.build(plan, place)


def abstract_cache(shapes: Shapes, mesh: Mesh | None) -> Cache:
    plan = shapes.plan

    def vectors(span: int, time_last: bool = False) -> Vectors:
        shape = (shapes.batch, plan.kv_heads // shapes.kv_packing, span)
        channels = plan.architecture.head_size * shapes.kv_packing
        data = abstract_array(
            mesh, (*shape[:2], channels, span) if time_last else (*shape, channels), shapes.kv_storage, 1
        )
        return Vectors(data, abstract_array(mesh, shape, plan.dtype, 1) if shapes.kv_int8 else None, time_last)

    spans = map(shapes.span, plan.architecture.layers)
    return tuple(LayerCache(vectors(span, shapes.keys_time_last), vectors(span)) for span in spans)


def abstract_arguments(shapes: Shapes, mesh: Mesh | None) -> tuple[Decoder, Cache, Slots, Sampling]:
    array = functools.partial(abstract_array, mesh)
    each, number, whole = array((shapes.batch,), "int32"), array((), "float32"), array((), "int32")
    mask = array((shapes.plan.architecture.vocabulary,), "bool")
    prompts, keys = array((shapes.batch, shapes.prefill), "int32"), array((shapes.batch, 2), "uint32")
    return (
        abstract_decoder(shapes.plan, mesh, shapes.platform == "cpu"),
        abstract_cache(shapes, mesh),
        Slots(prompts, each, each, each, each, keys, whole),
        Sampling(number, whole, number, number, mask, mask),
    )


def argument_names(shapes: Shapes) -> list[str]:
    groups = zip(("model", "kv_cache", "slots", "sampling"), abstract_arguments(shapes, None), strict=True)
    return [name + jax.tree_util.keystr(path) for name, tree in groups for path, _ in jax.tree.leaves_with_path(tree)]


def lower(shapes: Shapes, devices: Sequence[jax.Device]) -> jax.stages.Lowered:
    """The program takes the leaves of `abstract_arguments`, and returns the cache's, the block's and the counts."""
    mesh = make_mesh(devices)
    arguments = abstract_arguments(shapes, mesh)
    leaves, structure = jax.tree.flatten(arguments)
    start, cached = len(jax.tree.leaves(arguments[0])), jax.tree.leaves(arguments[1])
    outputs = (*(leaf.sharding.spec for leaf in cached), *[PartitionSpec()] * 4)

    def program(*flat: jax.Array) -> tuple[jax.Array, ...]:
        model, cache, slots, sampling = jax.tree.unflatten(structure, flat)
        return tuple(jax.tree.leaves(generate_tokens(model, cache, slots, sampling, shapes)))

    inputs = tuple(leaf.sharding.spec for leaf in leaves)
    whole: Any = program
    if len(devices) > 1:
        whole = jax.shard_map(program, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
    placed = tuple(NamedSharding(mesh, spec) for spec in outputs)
    jitted = jax.jit(whole, donate_argnums=range(start, start + len(cached)), keep_unused=True, out_shardings=placed)
    with jax.set_mesh(None):  # A caller's own mesh has no bearing on this program.
        return jitted.lower(*leaves)
