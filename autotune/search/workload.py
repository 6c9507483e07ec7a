"""What can be sized."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from autotune.devices.budget import Budget
from autotune.errors import NothingFitsError
from autotune.search.compiler import Outcome
from autotune.search.program import Buffer, Memory, Program


class Workload(Protocol):
    """Programs that run one at a time, at any size. The size is usually the batch."""

    def programs(self, size: int) -> Sequence[Program]: ...

    def resident_bytes(self, size: int) -> int:
        """What stays on the device whatever the compiler does, or zero where only the compiler can tell."""

    def expected_bytes(self, size: int) -> int:
        """A formula for all that it needs. It only chooses the size that is compiled first."""

    def total(self, size: int, memories: Mapping[Any, Memory]) -> Memory:
        """All that it needs, from what each of its programs does."""

    def buffers(self, size: int, outcomes: Mapping[Any, Outcome]) -> Sequence[Buffer]:
        """Its largest buffers, from those of its programs."""

    def describe(self, size: int, memory: Memory) -> dict[str, Any]:
        """Its own fields of a result, with `batch_size` and `breakdown`."""

    def nothing_fits(self, size: int, outcome: Outcome, budget: Budget) -> NothingFitsError: ...
