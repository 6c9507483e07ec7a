"""What a layer is made of. A part's `apply` imports its kernel, so that describing a model needs no JAX."""

from typing import TYPE_CHECKING, Protocol

from autotune.model.kernels import Kernels
from autotune.model.params import ArraySpec, Params, Storage

if TYPE_CHECKING:
    from jax import Array

    from autotune.model.batch import Arrays, Batch


class Part(Protocol):
    def params(self, hidden: int, storage: Storage) -> Params:
        """Under names that no other part of a layer uses."""

    def splits(self, storage: Storage) -> bool:
        """Whether it divides evenly over `storage.shards` devices."""


class Mixer(Part, Protocol):
    """The part that lets a token see earlier ones."""

    @property
    def window(self) -> int | None:
        """How many positions a token sees, itself included."""

    @property
    def long_from(self) -> int | None:
        """A position that changes the state of all earlier tokens, once a sequence reaches it."""

    def state(self, pages: int, storage: Storage, kv_int8: bool, kernels: Kernels) -> dict[str, ArraySpec]:
        """What it keeps of the tokens in this many pages."""

    def apply(
        self, params: "Arrays", x: "Array", batch: "Batch", state: "Arrays | None", kernels: Kernels
    ) -> "tuple[Array, Arrays | None]":
        """This device's term of the result, and the new state. With no state, `x` is one whole sequence."""


class MLP(Part, Protocol):
    """The part that works on each token alone."""

    def apply(self, params: "Arrays", x: "Array", kernels: Kernels) -> "Array":
        """This device's term of the result."""
