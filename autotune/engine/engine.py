"""The executables of `generate_tokens`, together with the weights and state that they work on."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from autotune.devices.local import release_freed_memory
from autotune.engine import untouched
from autotune.engine.programs import Stage, Stages
from autotune.engine.sampler import Sampling
from autotune.engine.shapes import Shapes, round_up
from autotune.engine.stages import BlockInputs, Carry, Choice, Draws, EmbedInputs, HeadInputs, signature
from autotune.engine.step import Step
from autotune.model.batch import PageTable
from autotune.model.decoder import Weights


class _Block(NamedTuple):
    call: Callable[[BlockInputs], Carry]
    layers: slice


class Started:
    """A step that the device may still be working on."""

    def __init__(self, step: Step, hidden: jax.Array, choices: list[Choice]) -> None:
        self.step, self._hidden, self._choices = step, hidden, choices

    @functools.cached_property
    def choice(self) -> Choice:
        """The next token of each of `step.drawing`, in NumPy arrays. This waits, and frees what the step held."""
        self._hidden.block_until_ready().delete()
        choices, self._choices = self._choices or [Choice(np.zeros(0, np.int32), None)], []  # type: ignore[arg-type]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(self.step.drawing)], *choices)


class Engine:
    def __init__(
        self,
        shapes: Shapes,
        stages: Stages,
        executables: Mapping[Stage, Callable[..., Any]],
        weights: Weights,
        sampling: Sampling,
    ) -> None:
        calls = {stage: signature(stage).bind(executable) for stage, executable in executables.items()}
        ends = np.cumsum([len(block) for block in shapes.blocks]).tolist()
        runs = [slice(end - len(block), end) for end, block in zip(ends, shapes.blocks, strict=True)]
        self.shapes, self._weights, self._logit_rows = shapes, weights, shapes.logit_rows
        self._embed, self._head = calls[stages.embed], calls[stages.head]
        self._blocks = {
            rung: [_Block(calls[block], run) for block, run in zip(blocks, runs, strict=True)]
            for rung, blocks in stages.blocks.items()
        }
        self._embed_params, self._head_params = (
            {name: weights.outer[name] for name in stage.params} for stage in (stages.embed, stages.head)
        )
        self._pools = list(map(shapes.pool_of, shapes.spec.architecture.layers))
        self._everywhere = weights.outer["norm"].sharding
        self._sampling = jax.device_put(sampling, self._everywhere)
        release_freed_memory()
        self._state = jax.block_until_ready([calls[stage](None) if stage else {} for stage in stages.allocate])
        selection = shapes.selection and np.zeros(shapes.selection.shape, bool)
        self._selection = jax.device_put(selection, self._everywhere, may_alias=False)
        for address, used, size in self._lazy_arrays():
            untouched.fence(address + used, size - used)

    def _lazy_arrays(self) -> Iterator[tuple[int, int, int]]:
        """The address of each, the bytes of the pages that may be used, and its size."""
        for state, pool in zip(self._state, self._pools, strict=True) if self.shapes.kernels.lazy_pages else ():
            for data in (shard.data for array in state.values() for shard in array.addressable_shards):
                assert pool
                yield data.unsafe_buffer_pointer(), data.nbytes // pool.allocated * pool.pages, data.nbytes

    def touch_pages(self, byte: int = 0) -> None:
        """Make every page take its memory now, as it does in a job that fills the pool."""
        for address, used, _ in self._lazy_arrays():
            ctypes.memset(address, byte, used)

    def _draws(self, step: Step) -> Iterator[Draws]:
        """Logits are a row's largest temporary, so they are made for a few rows at a time."""
        at_once, count = self._logit_rows, len(step.drawing)
        rows, keys = np.zeros(round_up(count, at_once), np.int32), np.zeros((round_up(count, at_once), 2), np.uint32)
        rows[:count] = list(step.drawing)
        keys[:count] = np.reshape([sequence.task.key for sequence in step.drawing.values()], (count, 2))
        for start in range(0, count, at_once):
            some = slice(start, start + at_once)
            yield Draws(rows[some], step.positions[rows[some]], keys[some])  # type: ignore[arg-type]

    def start(self, step: Step, previous: Started | None = None) -> Started:
        """Hand a step to the device. Its tables go there before the tokens of `previous` are awaited."""
        on_host = step.positions, step.long, [PageTable(*table) for table in step.tables()]  # type: ignore[arg-type]
        positions, long, tables = jax.device_put(on_host, self._everywhere)
        if previous:
            step.feed(previous.step, previous.choice.tokens)
        table_of = dict(zip(self.shapes.pools, tables, strict=True))
        all_positions = np.resize(step.positions, len(step.tokens))
        hidden = self._embed(EmbedInputs(self._embed_params, step.tokens, all_positions))  # type: ignore[arg-type]
        for call, layers in self._blocks[step.rung]:
            carry = Carry(hidden, tuple(self._state[layers]), self._selection)
            own_tables = tuple(table_of[pool] if pool else None for pool in self._pools[layers])
            hidden, self._state[layers], self._selection = call(
                BlockInputs(self._weights.layers[layers], carry, positions, long, own_tables)
            )
        carry, choices = Carry(hidden), []
        for draws in self._draws(step):
            carry, choice = self._head(HeadInputs(self._head_params, carry, draws, self._sampling))
            choices.append(choice)
        return Started(step, carry.hidden, choices)

    def run(self, step: Step) -> Choice:
        return self.start(step).choice

    def close(self) -> None:
        """Free the state now, whoever still refers to this."""
        self._state = []
