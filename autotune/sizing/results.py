"""What `estimate` and `measure` return for a language model."""

import functools
from dataclasses import dataclass, field
from typing import Any

from autotune.devices.target import Target
from autotune.search.results import Inspected, Result, Searched
from autotune.sizing.prediction import predicted
from autotune.workloads.job import Job


@dataclass(frozen=True, kw_only=True)
class _OfModel(Result):
    model: str
    max_input_length: int
    max_output_length: int
    top_logits: int
    dtype: str
    weights: str
    kv_dtype: str
    parameter_count: int
    notes: tuple[str, ...]
    hosts: int | None
    """That `device_count` is spread over. None for TPUs, whose slices have their own layout."""
    _job: Job = field(repr=False, compare=False)
    _target: Target = field(repr=False, compare=False)

    @functools.cached_property
    def predicted(self) -> dict[str, Any] | None:
        """`seconds_per_output_token`, `tokens_per_second` and `bound_by` at this batch; `basis` says what they are."""
        return predicted(self._job, self._target, self.batch_size)

    def to_dict(self, *args: Any, **options: Any) -> dict[str, Any]:
        return super().to_dict(*args, **options) | {"predicted": self.predicted}


@dataclass(frozen=True, kw_only=True)
class Estimate(_OfModel, Searched):
    """The largest batch of a model that fits. Pass it to `generate` to run at that size."""

    solved_for: str
    """`batch`, or `context`, where the answer is `max_output_length`."""
    throughput: tuple[dict[str, float], ...] = field(default=(), repr=False)
    """With `goal="throughput"`: the `batch_size` and `tokens_per_second` of each size that was timed, or for a
    device that is only described predicted."""
    _multiple_of: int = field(default=1, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Measurement(_OfModel, Inspected):
    """What a model needs at one batch size."""
