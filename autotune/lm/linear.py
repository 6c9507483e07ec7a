"""Matrices, plain or quantized, and the sum over devices."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

AXIS = "tp"
# With more, transposing the tokens costs more than repacking a matrix.
_FEW_TOKENS = 64


def product(spec: str, left: Array, right: Array, dtype: Any = None) -> Array:
    """An einsum. Accelerators round float32 operands to fewer bits unless they are told not to."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(spec, left, right, precision=precision, preferred_element_type=dtype)


def project(
    x: Float[Array, "tokens inputs"], matrix: Float[Array, "outputs inputs"], on_cpu: bool, dtype: Any = None
) -> Float[Array, "tokens outputs"]:
    if not on_cpu:
        return product("ti,oi->to", x, matrix, dtype)
    if len(x) == 1:  # A single row misses the CPU's fast kernels.
        return lax.optimization_barrier(project(jnp.pad(x, ((0, 1), (0, 0))), matrix, on_cpu, dtype))[:1]
    if x.dtype == jnp.float32 and len(x) <= _FEW_TOKENS:
        # Those kernels repack their right operand at every call. The barriers keep the matrix on the left.
        return lax.optimization_barrier(product("oi,it->ot", matrix, lax.optimization_barrier(x.T))).T
    # For a 16-bit result, the compiler would keep a float32 copy of the matrix.
    return product("ti,oi->to", x, matrix, jnp.float32).astype(dtype or x.dtype)


def after(x: Array) -> Array:
    """An integer zero that the compiler cannot know before `x` is computed.

    It orders work. An optimization barrier would not do: the CPU compiler drops those before it schedules.
    """
    first = x.ravel()[0]
    return ((first > 1) & (first * 2 < 1)).astype(jnp.int32)


class Linear(eqx.Module):
    weight: Shaped[Array, "*experts outputs stored_inputs"]
    scales: Float[Array, "*experts outputs groups"] | None
    bias: Float[Array, "*experts outputs"] | None
    on_cpu: bool = eqx.field(static=True, default=False)

    def expert(self, number: Array) -> "Linear":
        return jax.tree.map(lambda stack: lax.dynamic_index_in_dim(stack, number, keepdims=False), self)

    def _matrix(self, x: Array) -> Float[Array, "outputs inputs"]:
        if self.scales is None:
            return self.weight
        # Left free, the compiler expands every layer's matrix at once, ahead of the loop.
        codes = self.weight + after(x).astype(self.weight.dtype)
        if codes.dtype == jnp.uint8:
            codes = ((codes[..., None] >> jnp.array([[[0, 4]]], jnp.uint8)) & 15).astype(jnp.int8) - 8
        groups = codes.reshape(*self.scales.shape, -1).astype(x.dtype) * self.scales[..., None]
        return groups.reshape(len(groups), -1)

    def __call__(self, x: Float[Array, "tokens inputs"], shares: int = 1) -> Float[Array, "tokens outputs"]:
        """With `shares` devices each holding some of the inputs, the result is one term of their sum."""
        y = project(x, self._matrix(x), self.on_cpu)
        if self.bias is None:
            return y
        return y + (self.bias if shares == 1 else jnp.where(lax.axis_index(AXIS) == 0, self.bias, 0))[None]


def total(x: Array, shards: int) -> Array:
    return x if shards == 1 else lax.psum(x, AXIS)
