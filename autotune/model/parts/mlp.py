"""The gated MLP, dense or as a mixture of experts."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from autotune.model.kernels import Kernels
from autotune.model.params import Param, Params, Piece, Storage, linear, whole

if TYPE_CHECKING:
    from jax import Array

    from autotune.model.batch import Arrays

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]


@dataclass(frozen=True)
class GatedMLP:
    width: int
    activation: Activation = "silu"
    bias: bool = False
    swiglu: tuple[float, float] = (1.702, 7.0)
    """The slope and the limit of `clamped_swiglu`."""

    def splits(self, storage: Storage) -> bool:
        return storage.splits(self.width)

    def params(self, hidden: int, storage: Storage) -> Params:
        pieces = tuple(Piece(role, (self.width, hidden), storage.shards) for role in ("gate", "up"))
        gate_up = Param((2 * self.width, hidden), ("width", "hidden"), storage.dtype, pieces, storage.shards)
        down = whole("down", storage.dtype, hidden=hidden, width=self.width)
        return linear("gate_up", gate_up, storage.weights, self.bias) | linear("down", down, storage.weights, self.bias)

    def apply(self, params: "Arrays", x: "Array", kernels: Kernels) -> "Array":
        from autotune.model.kernels.mlp import gated_mlp

        return gated_mlp(self, params, x, kernels)


@dataclass(frozen=True)
class Experts:
    expert: GatedMLP
    count: int
    chosen: int
    normalize: bool = True
    """Whether the chosen experts' weights are scaled to add up to one."""

    def splits(self, storage: Storage) -> bool:
        return self.expert.splits(storage)

    def _stacked(self, param: Param) -> Param:
        pieces = tuple(replace(piece, role=f"expert_{piece.role}") for piece in param.pieces)
        return replace(param, shape=(self.count, *param.shape), axes=("experts", *param.axes), pieces=pieces)

    def params(self, hidden: int, storage: Storage) -> Params:
        stacks = {name: self._stacked(param) for name, param in self.expert.params(hidden, storage).items()}
        router = whole("router", storage.dtype, routes=self.count, hidden=hidden)
        return stacks | linear("router", router, None, self.expert.bias)

    def apply(self, params: "Arrays", x: "Array", kernels: Kernels) -> "Array":
        from autotune.model.kernels.mlp import mixture

        return mixture(self, params, x, kernels)
