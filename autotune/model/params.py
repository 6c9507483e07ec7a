"""One statement of each array, from which its bytes, abstract shape, sharding and loading all follow."""

import math
from dataclasses import dataclass, replace
from typing import Literal

FLOAT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
WEIGHT_FORMATS = ("int8", "int4")
GROUP = 32
_ITEM_BYTES = FLOAT_BYTES | {"int8": 1, "uint8": 1, "uint16": 2}

Axis = Literal["vocabulary", "heads", "width", "hidden", "channels", "experts", "routes", "pages", "tokens"]
_SPLIT_AXES = ("vocabulary", "heads", "width")


def group_size(inputs: int) -> int:
    """How many neighbours in a row of a quantized matrix share a scale."""
    return math.gcd(inputs, GROUP)


def quantized_shapes(shape: tuple[int, ...], weights: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of a matrix's codes and scales. int4 has two codes to a byte, the first in the low bits."""
    *rows, columns = shape
    return (*rows, columns // 2 if weights == "int4" else columns), (*rows, columns // group_size(columns))


def code_dtype(weights: str) -> str:
    return "uint8" if weights == "int4" else "int8"


@dataclass(frozen=True)
class Storage:
    """How a model's arrays are held."""

    dtype: str
    weights: str | None = None
    """`int8` or `int4` for the layers' matrices. Embeddings, the head, norms, biases and routers stay in `dtype`."""
    shards: int = 1

    def splits(self, inputs: int) -> bool:
        """Whether a matrix's inputs can be dealt out to the devices, with no group of them cut."""
        return (inputs // group_size(inputs) if self.weights else inputs) % self.shards == 0


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    dtype: str

    @property
    def split_axis(self) -> int | None:
        return next((number for number, axis in enumerate(self.axes) if axis in _SPLIT_AXES), None)

    def device_shape(self, shards: int) -> tuple[int, ...]:
        return tuple(size // shards if axis == self.split_axis else size for axis, size in enumerate(self.shape))

    def device_bytes(self, shards: int) -> int:
        return math.prod(self.device_shape(shards)) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Piece:
    """A tensor of the model that goes into a parameter, such as the query matrix. A family says where it is stored."""

    role: str
    shape: tuple[int, ...]
    """Without any axis of experts."""
    runs: int = 1
    """Its rows are dealt out in this many equal runs, each repeated if the parameter has more."""
    is_bias: bool = False


@dataclass(frozen=True)
class Param(ArraySpec):
    """An array of shape `([experts,] rows, [columns])`, whose rows are `runs` runs that each hold some of every piece.

    That fuses Q, K and V, and gate and up, into one matrix each, and leaves each device's share contiguous.
    """

    pieces: tuple[Piece, ...]
    runs: int = 1
    content: Literal["values", "quantized", "scales"] = "values"

    @property
    def experts(self) -> int | None:
        return self.shape[0] if self.axes[0] == "experts" else None


Params = dict[str, Param]


def whole(role: str, dtype: str, **sizes: int) -> Param:
    """A parameter that is one tensor, with the size of each axis by its name."""
    shape = tuple(sizes.values())
    return Param(shape, tuple(sizes), dtype, (Piece(role, shape),))  # type: ignore[arg-type]


def linear(name: str, matrix: Param, weights: str | None, bias: bool) -> Params:
    """The parameters of a linear layer: its matrix, quantized if asked, and its bias."""
    params = {f"{name}.weight": matrix}
    if weights:
        codes, scales = quantized_shapes(matrix.shape, weights)
        params[f"{name}.weight"] = replace(matrix, shape=codes, dtype=code_dtype(weights), content="quantized")
        params[f"{name}.scales"] = replace(matrix, shape=scales, content="scales")
    if bias:
        pieces = tuple(replace(piece, shape=piece.shape[:-1], is_bias=True) for piece in matrix.pieces)
        params[f"{name}.bias"] = replace(matrix, shape=matrix.shape[:-1], axes=matrix.axes[:-1], pieces=pieces)
    return params
