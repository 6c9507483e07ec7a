"""RMS normalization."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax import Array


@dataclass(frozen=True)
class Norm:
    epsilon: float
    offset: float = 0.0
    """Added to the stored gain."""

    def apply(self, gain: "Array", x: "Array") -> "Array":
        from autotune.model.kernels.pointwise import rms_norm

        return rms_norm(x, gain, self.epsilon, self.offset)
