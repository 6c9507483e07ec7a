"""One description of every weight array. It gives the abstract model, the sharding, the sizes and the loading."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from autotune.lm.architecture import Experts, LayerKind
from autotune.lm.blueprint import ITEM_BYTES, Blueprint, group_size


@dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint. Its shape is given with rows before columns, however it is stored."""

    name: str
    shape: tuple[int, ...]
    transposed: bool = False


@dataclass(frozen=True)
class Part:
    """Rows of a tensor that go into an array."""

    tensor: Tensor
    rows: tuple[int | None, ...] = (None,)
    """The arguments of `slice`."""
    blocks: int = 1
    """The rows are dealt out to the array's blocks in this many equal runs, each repeated if there are more blocks."""
    expert: int | None = None


@dataclass(frozen=True)
class Weight:
    """An array of shape `([experts,] rows, [columns])`. The rows are `blocks` runs that each hold some of every part.

    That fuses Q, K and V, and gate and up, into one matrix each, and leaves each device's share contiguous.
    """

    shape: tuple[int, ...]
    dtype: str
    parts: tuple[Part, ...]
    split: Literal["rows", "columns"] | None = None
    blocks: int = 1
    stacked: bool = False
    content: Literal["values", "quantized", "scales"] = "values"

    @property
    def split_axis(self) -> int | None:
        return None if self.split is None else self.stacked + (self.split == "columns")

    def device_bytes(self, shards: int) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype] // (shards if self.split else 1)


Table = dict[str, Weight]


def _matrix(plan: Blueprint, name: str, matrix: Weight, bias: bool) -> Table:
    """A linear layer: its matrix, quantized if asked, and its bias."""
    table = {f"{name}.weight": matrix}
    if plan.weights:
        *rows, columns = matrix.shape
        stored = (columns // 2, "uint8") if plan.weights == "int4" else (columns, "int8")
        table[f"{name}.weight"] = replace(matrix, shape=(*rows, stored[0]), dtype=stored[1], content="quantized")
        table[f"{name}.scales"] = replace(matrix, shape=(*rows, columns // group_size(columns)), content="scales")
    if bias:
        parts = []
        for part in matrix.parts:
            stored_as = part.tensor.name
            stored_as = (
                stored_as.removesuffix("weight") + "bias" if stored_as.endswith(".weight") else f"{stored_as}_bias"
            )
            parts.append(replace(part, tensor=Tensor(stored_as, part.tensor.shape[:-1])))
        split = matrix.split if matrix.split == "rows" else None
        table[f"{name}.bias"] = replace(matrix, shape=matrix.shape[:-1], parts=tuple(parts), split=split)
    return table


def _whole(plan: Blueprint, name: str, *shape: int) -> Weight:
    return Weight(shape, plan.dtype, (Part(Tensor(name, shape)),))


def _attention(plan: Blueprint, prefix: str) -> Table:
    model, blocks = plan.architecture, plan.kv_heads
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    runs = (
        ("q", 0, queries, blocks),
        ("k", queries, keys, model.kv_heads),
        ("v", queries + keys, keys, model.kv_heads),
    )
    fused = Tensor(f"{prefix}.qkv_proj.weight", (queries + 2 * keys, model.hidden))
    parts = tuple(
        Part(fused, (start, start + rows), count)
        if model.naming == "phi3"
        else Part(Tensor(f"{prefix}.{letter}_proj.weight", (rows, model.hidden)), blocks=count)
        for letter, start, rows, count in runs
    )
    qkv = Weight((queries + 2 * blocks * model.head_size, model.hidden), plan.dtype, parts, "rows", blocks)
    out = replace(_whole(plan, f"{prefix}.o_proj.weight", model.hidden, queries), split="columns")
    table = _matrix(plan, "qkv", qkv, model.qkv_bias) | _matrix(plan, "out", out, model.out_bias)
    if model.qk_norm:
        table |= {name: _whole(plan, f"{prefix}.{name}.weight", model.head_size) for name in ("q_norm", "k_norm")}
    if model.sinks:
        table["sinks"] = replace(_whole(plan, f"{prefix}.sinks", model.heads), split="rows")
    return table


def _feed_forward_parts(plan: Blueprint, prefix: str, experts: Experts | None) -> Iterator[tuple[Part, Part, Part]]:
    """Gate, up and down: of the one dense block, of each expert, or of all experts where they are stored stacked."""
    model, shards = plan.architecture, plan.shards
    hidden, width = model.hidden, experts.width if experts else model.feed_forward
    if experts and model.naming == "gpt_oss":
        both = Tensor(f"{prefix}.experts.gate_up_proj", (experts.count, 2 * width, hidden), transposed=True)
        down = Tensor(f"{prefix}.experts.down_proj", (experts.count, hidden, width), transposed=True)
        yield Part(both, (0, None, 2), shards), Part(both, (1, None, 2), shards), Part(down)
        return
    names = ("w1", "w3", "w2") if model.naming == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for expert in range(experts.count) if experts else [None]:
        block = prefix if expert is None else f"{prefix}.experts.{expert}"
        gate, up = (
            Part(Tensor(f"{block}.{name}.weight", (width, hidden)), (None,), shards, expert) for name in names[:2]
        )
        if model.naming == "phi3":
            both = Tensor(f"{block}.gate_up_proj.weight", (2 * width, hidden))
            gate, up = Part(both, (0, width), shards), Part(both, (width, None), shards)
        yield gate, up, Part(Tensor(f"{block}.{names[2]}.weight", (hidden, width)), expert=expert)


def _feed_forward(plan: Blueprint, layer: str, experts: Experts | None) -> Table:
    model = plan.architecture
    prefix = f"{layer}.block_sparse_moe" if model.naming == "mixtral" else f"{layer}.mlp"
    stack, width = ((experts.count,), experts.width) if experts else ((), model.feed_forward)
    parts = list(_feed_forward_parts(plan, prefix, experts))
    inward, outward = tuple(part for each in parts for part in each[:2]), tuple(each[2] for each in parts)
    gate_up = Weight((*stack, 2 * width, model.hidden), plan.dtype, inward, "rows", plan.shards, bool(stack))
    down = Weight((*stack, model.hidden, width), plan.dtype, outward, "columns", 1, bool(stack))
    table = _matrix(plan, "gate_up", gate_up, model.mlp_bias) | _matrix(plan, "down", down, model.mlp_bias)
    if experts:
        name = "router" if model.naming == "gpt_oss" else "gate"
        router = _whole(plan, f"{prefix}.{name}.weight", experts.count, model.hidden)
        table |= _matrix(replace(plan, weights=None), "router", router, model.mlp_bias)
    return table


def layer_weights(plan: Blueprint, number: int) -> Table:
    model, prefix = plan.architecture, f"model.layers.{number}"
    norms = {"attention_norm": "input", "mlp_norm": "post_attention"}
    if model.output_norms:
        norms |= {"attention_output_norm": "post_attention", "mlp_norm": "pre_feedforward"}
        norms |= {"mlp_output_norm": "post_feedforward"}
    table = {name: _whole(plan, f"{prefix}.{stored}_layernorm.weight", model.hidden) for name, stored in norms.items()}
    return table | _attention(plan, f"{prefix}.self_attn") | _feed_forward(plan, prefix, model.layers[number].experts)


def outer_weights(plan: Blueprint) -> Table:
    model = plan.architecture
    table = {"norm": _whole(plan, "model.norm.weight", model.hidden)}
    for name, stored in {"embedding": "model.embed_tokens", **({} if model.tied else {"head": "lm_head"})}.items():
        whole = _whole(plan, f"{stored}.weight", model.vocabulary, model.hidden)
        table[name] = replace(whole, shape=(plan.padded_vocabulary, model.hidden), split="rows")
    return table


def all_weights(plan: Blueprint) -> Iterator[Weight]:
    yield from outer_weights(plan).values()
    for number in range(len(plan.architecture.layers)):
        yield from layer_weights(plan, number).values()


def _tables(plan: Blueprint) -> Iterator[tuple[Table, int]]:
    """Each distinct table, and how often the model has it."""
    layers: tuple[LayerKind, ...] = plan.architecture.layers
    yield outer_weights(plan), 1
    for kind in plan.architecture.kinds:
        yield layer_weights(plan, layers.index(kind)), layers.count(kind)


@functools.lru_cache(maxsize=64)
def weight_bytes(plan: Blueprint) -> int:
    """On each device."""
    return sum(times * each.device_bytes(plan.shards) for table, times in _tables(plan) for each in table.values())


def parameter_count(plan: Blueprint) -> int:
    plain = replace(plan, weights=None, shards=1)
    return sum(times * math.prod(each.shape) for table, times in _tables(plain) for each in table.values())
