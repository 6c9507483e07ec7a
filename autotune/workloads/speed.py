"""Predicted speed: a model's work against a device's peaks, and the few constants that real timings have set."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from autotune.devices.peaks import Peaks
from autotune.workloads.work import Work

Seconds = Counter[str]
"""By what bounds them."""


class Constants(NamedTuple):
    """Of a tuned engine on a GPU. `benchmarks/prediction.py` fits them."""

    bandwidth_share: float = 0.73
    arithmetic_share: float = 0.69
    expert_arithmetic_share: float = 0.126
    """An expert's products are small, and its tokens have to be gathered."""
    part_seconds: float = 8.7e-6
    """Starting the kernels of a mixer or an MLP."""
    expert_seconds: float = 38e-6
    """Routing and sorting, on top of that."""
    sum_seconds: float = 9.3e-6
    """A sum over devices, for each doubling of their number."""
    token_seconds: float = 21e-6
    """The host's work for a token that is drawn."""


FITTED = Constants()
# A tuned engine takes about this many tokens of prompts in a step.
_PREFILL_TOKENS = 8192
# On the CPU: the share of NumPy's arithmetic that products and attention reach, the operations that it takes to make a
# stored weight a float32, and what calling a layer's executable costs.
_CPU_PRODUCTS, _CPU_ATTENTION, _CPU_LAYER_SECONDS = 0.8, 0.2, 1e-4
_CPU_WIDENING = {"float32": 0, "bfloat16": 0, "float16": 30}
_CPU_EXPANDING = 60


class Runner(Protocol):
    def decoding(self, batch: float, context: float) -> Seconds:
        """For one token of each sequence."""

    def prefill(self, length: float) -> Seconds:
        """For one prompt among many."""


def _times(seconds: Seconds, factor: float) -> Seconds:
    return Counter({name: each * factor for name, each in seconds.items()})  # type: ignore[misc]


@dataclass(frozen=True)
class TunedEngine:
    """Such as vLLM. Each part takes as long as the slower of its bytes and its operations."""

    work: Work
    peaks: Peaks
    constants: Constants = FITTED

    def _step(self, tokens: float, drawn: float, context: float, decoding: bool) -> Seconds:
        work, peaks, fitted, storage = self.work, self.peaks, self.constants, self.work.spec.storage
        seconds: Any = Counter()
        for load in work.step(tokens, drawn, context, decoding, sparse=True):
            share = fitted.expert_arithmetic_share if load.kind == "experts" else fitted.arithmetic_share
            reading = load.bytes / peaks.bandwidth / fitted.bandwidth_share
            computing = load.operations / peaks.of(load.format, storage.dtype) / share
            seconds["bandwidth" if reading > computing else "arithmetic"] += max(reading, computing)
        seconds["links"] = work.sent_bytes(tokens) / peaks.link / fitted.bandwidth_share
        seconds["links"] += work.parts * math.log2(storage.shards) * fitted.sum_seconds
        seconds["latency"] = work.parts * fitted.part_seconds + work.expert_layers * fitted.expert_seconds
        seconds["latency"] += drawn * fitted.token_seconds
        return seconds

    def decoding(self, batch: float, context: float) -> Seconds:
        return self._step(batch, batch, context, True)

    def prefill(self, length: float) -> Seconds:
        return _times(
            self._step(_PREFILL_TOKENS, _PREFILL_TOKENS / length, length / 2, False), length / _PREFILL_TOKENS
        )


@dataclass(frozen=True)
class OnTheCpu:
    """`autotune run` itself. A step costs its rung's rows, and reading does not hide behind arithmetic."""

    work: Work
    peaks: Peaks

    def _step(self, rows: int, tokens: float, drawn: float, context: float, decoding: bool) -> Seconds:
        shapes, peak, seconds = self.work.shapes, self.peaks.of(), Counter[str]()
        head_calls = math.ceil(drawn / shapes.logit_rows) if drawn > 1 else drawn
        for load in self.work.step(rows, shapes.logit_rows, context, decoding, sparse=False):
            times = {"head": head_calls, "attention": tokens / rows}.get(load.kind, 1) * shapes.spec.storage.shards
            operations = load.operations / (_CPU_ATTENTION if load.kind == "attention" else _CPU_PRODUCTS)
            operations += load.weights * _CPU_WIDENING.get(load.format, _CPU_EXPANDING)
            seconds.update(
                {"bandwidth": times * load.bytes / self.peaks.bandwidth, "arithmetic": times * operations / peak}
            )  # type: ignore[dict-item]
        seconds.update({"latency": len(shapes.spec.architecture.layers) * _CPU_LAYER_SECONDS})  # type: ignore[dict-item]
        return seconds

    def decoding(self, batch: float, context: float) -> Seconds:
        tokens = min(batch, rows := self.work.shapes.rung_for(math.ceil(batch)).tokens)
        return _times(self._step(rows, tokens, tokens, context, True), batch / tokens)

    def prefill(self, length: float) -> Seconds:
        """All tokens of a step read all of its pages."""
        rows = self.work.shapes.prefill.tokens
        return _times(self._step(rows, rows, rows / length, max(rows, (length + rows) / 2), False), length / rows)


class Speed(NamedTuple):
    seconds_per_output_token: float
    """Of one request, with its share of the others' prefill."""
    tokens_per_second: float
    bound_by: str


def predict(runner: Runner, batch: float, input_length: float, output_length: float) -> Speed:
    """For a steady stream of requests, of which `batch` run at once. Prefill gives each its first token."""
    decoding, prefill = runner.decoding(batch, input_length + output_length / 2), runner.prefill(input_length)
    waits = decoding + _times(prefill, (batch - 1) / output_length)
    whole = _times(decoding, output_length - 1) + _times(prefill, batch)
    return Speed(waits.total(), batch * output_length / whole.total(), whole.most_common(1)[0][0])
