"""All that fixes what a decoder computes, in the same terms for every family."""

from dataclasses import dataclass

from autotune.model.params import Params, Storage, whole
from autotune.model.parts import MLP, Mixer
from autotune.model.parts.norm import Norm


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    mlp: MLP
    norm: Norm
    output_norms: bool = False
    """A norm after the mixer and after the MLP, as well as before."""

    def params(self, hidden: int, storage: Storage) -> Params:
        norms = ["mixer_norm", "mlp_norm", *(["mixer_output_norm", "mlp_output_norm"] if self.output_norms else [])]
        gains = {name: whole(name, storage.dtype, hidden=hidden) for name in norms}
        return gains | self.mixer.params(hidden, storage) | self.mlp.params(hidden, storage)


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    norm: Norm
    tied: bool
    embedding_scale: float = 1.0
    logit_cap: float | None = None
