"""Where a family's checkpoints keep each piece of a parameter."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autotune.model.params import Param, Piece

LAYERS = "model.layers."


@dataclass(frozen=True)
class Stored:
    """A tensor's name, within its layer if it has one. With `{expert}` there is one for each; else they are stacked.

    Roles that have the same name are stored as one tensor, one after the other.
    """

    name: str
    gguf: str | None = None
    """Its name in a GGUF file, without `.weight`."""
    transposed: bool = False
    interleaved: bool = False
    """Whether the roles that share it take turns, row by row."""


TensorNames = Mapping[str, Stored]
"""By the role that a part gives to the piece."""


@dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint. Its shape is given with rows before columns, however it is stored."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Source:
    """Rows of a tensor that go into a parameter."""

    tensor: Tensor
    rows: slice
    runs: int
    expert: int | None = None


def _full_name(stored: Stored, piece: Piece, layer: int | None, expert: int | None) -> str:
    name = stored.name.format(expert=expert)
    if piece.is_bias:
        name = name.removesuffix("weight") + "bias" if name.endswith(".weight") else f"{name}_bias"
    return name if layer is None else f"{LAYERS}{layer}.{name}"


def sources(names: TensorNames, layer: int | None, param: Param) -> Iterator[Source]:
    """In the order in which they fill the parameter."""
    one_each = param.experts and "{expert}" in names[param.pieces[0].role].name
    stack = (param.experts,) if param.experts and not one_each else ()
    for expert in range(param.experts or 0) if one_each else [None]:
        for piece in param.pieces:
            stored = names[piece.role]
            fused = [each for each in param.pieces if names[each.role].name == stored.name]
            place, sizes = fused.index(piece), [each.shape[0] for each in fused]
            start = sum(sizes[:place])
            rows = slice(place, None, len(fused)) if stored.interleaved else slice(start, start + sizes[place])
            name, shape = _full_name(stored, piece, layer, expert), (*stack, sum(sizes), *piece.shape[1:])
            yield Source(Tensor(name, shape, stored.transposed and not piece.is_bias), rows, piece.runs, expert)
