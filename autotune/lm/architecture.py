"""All that fixes what a decoder computes, in the same terms for every family."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    """One per rotated pair of channels. The rest of a head is not rotated."""
    scale: float = 1.0
    long_frequencies: tuple[float, ...] = ()
    long_from: int | None = None
    """LongRoPE: a sequence that reaches this position uses `long_frequencies` throughout."""


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    width: int
    normalize: bool = True
    """Whether the chosen experts' weights are scaled to add up to one."""


@dataclass(frozen=True)
class LayerKind:
    rope: Rope
    window: int | None = None
    """How many positions a token sees, itself included."""
    experts: Experts | None = None


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerKind, ...]
    norm_epsilon: float
    tied: bool
    attention_scale: float
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"
    swiglu: tuple[float, float] = (1.702, 7.0)
    """The slope and the limit of `clamped_swiglu`."""
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False
    """A norm after attention and after the feed-forward, as well as before."""
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None
    sinks: bool = False
    naming: Literal["llama", "phi3", "mixtral", "gpt_oss"] = "llama"
    """How checkpoints name and group the tensors."""

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(dict.fromkeys(self.layers))

    def shortened(self) -> "Architecture":
        """A layer of each kind, and one more, since prefill skips most of the last layer."""
        return replace(self, layers=(*self.kinds, self.layers[0]))
