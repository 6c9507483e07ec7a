"""Matrices, plain or quantized, and the sum over devices."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from autotune.model.batch import Arrays
from autotune.model.kernels import Kernels

AXIS = "tp"
# With more, transposing the tokens costs more than repacking a matrix.
_FEW_TOKENS = 64


def product(subscripts: str, left: Array, right: Array, dtype: Any = None) -> Array:
    """An einsum. Accelerators round float32 operands to fewer bits unless they are told not to."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=dtype)


def project(
    x: Float[Array, "tokens inputs"], matrix: Float[Array, "outputs inputs"], kernels: Kernels, dtype: Any = None
) -> Float[Array, "tokens outputs"]:
    if not kernels.cpu_products:
        return product("ti,oi->to", x, matrix, dtype)
    if x.dtype == jnp.float32 and len(x) <= _FEW_TOKENS:
        # The CPU's kernels repack their right operand at every call. The barrier keeps the matrix on the left.
        return lax.optimization_barrier(product("oi,ti->ot", matrix, x)).T
    # For a 16-bit result, the compiler would keep a float32 copy of the matrix.
    return product("ti,oi->to", x, matrix, jnp.float32).astype(dtype or x.dtype)


def dequantize(
    codes: Shaped[Array, "outputs _stored_inputs"], scales: Float[Array, "outputs groups"]
) -> Float[Array, "outputs inputs"]:
    if codes.dtype == jnp.uint8:
        codes = ((codes[..., None] >> jnp.array([[[0, 4]]], jnp.uint8)) & 15).astype(jnp.int8) - 8
    groups = codes.reshape(*scales.shape, -1).astype(scales.dtype) * scales[..., None]
    return groups.reshape(len(groups), -1)


def _rows(stored: Array, expert: Array | None, start: Array | int, count: int) -> Array:
    if expert is None:
        return lax.dynamic_slice_in_dim(stored, start, count)
    return lax.dynamic_slice(stored, (expert, jnp.int32(start), jnp.int32(0)), (1, count, stored.shape[2]))[0]


def _project_quantized(x: Array, codes: Array, scales: Array, expert: Array | None, kernels: Kernels) -> Array:
    """A tile of rows at a time, so that the whole matrix never exists as floats."""
    tokens, inputs = x.shape
    outputs = codes.shape[-2]
    tiles = math.ceil(outputs * inputs / kernels.expanded_weights)
    rows = min(outputs, 8 * math.ceil(outputs / tiles / 8))

    def tile(start: Array | int) -> Array:
        return project(x, dequantize(_rows(codes, expert, start, rows), _rows(scales, expert, start, rows)), kernels)

    def add_tile(number: Array, y: Array) -> Array:
        start = jnp.minimum(number * rows, outputs - rows)
        return lax.dynamic_update_slice_in_dim(y, tile(start), start, 1)

    if rows == outputs:
        return tile(0)
    return lax.fori_loop(0, math.ceil(outputs / rows), add_tile, jnp.zeros((tokens, outputs), x.dtype))


def linear(
    params: Arrays,
    name: str,
    x: Float[Array, "tokens inputs"],
    kernels: Kernels,
    split_inputs: bool = False,
    expert: Array | None = None,
) -> Float[Array, "tokens outputs"]:
    """With `split_inputs`, each device holds some of the inputs, and the result is its term of their sum."""
    weight, scales, bias = (params.get(f"{name}.{part}") for part in ("weight", "scales", "bias"))
    assert weight is not None
    if scales is not None:
        y = _project_quantized(x, weight, scales, expert, kernels)
    else:
        y = project(x, weight if expert is None else _rows(weight, expert, 0, weight.shape[1]), kernels)
    if bias is None:
        return y
    if expert is not None:
        bias = bias[expert]
    if split_inputs and kernels.shards > 1:
        bias = jnp.where(lax.axis_index(AXIS) == 0, bias, 0)
    return y + bias[None]


def all_reduce(x: Array, kernels: Kernels) -> Array:
    return x if kernels.shards == 1 else lax.psum(x, AXIS)
