"""A user's function as a workload."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from autotune.devices.budget import Budget
from autotune.devices.local import local_devices, target_of
from autotune.devices.resolve import Hardware
from autotune.devices.target import Target
from autotune.errors import AutotuneError, NothingFitsError, first_line, warn
from autotune.search.compiler import Outcome
from autotune.search.program import Buffer, Memory
from autotune.sizes import format_size
from autotune.workloads.function.program import FunctionProgram
from autotune.workloads.function.traced import JitOptions, TracedFunction

MakeArgs = Callable[[int], Any]


def target_for(function: TracedFunction, hardware: Hardware) -> Target:
    devices = function.devices()
    if hardware.is_local and devices and hardware.local_platform in (None, devices[0].platform):
        return target_of(devices)
    return hardware.target(function.placement.device_count)


class FunctionWorkload:
    """Its arguments decide the target, and the budget too where they are already on the device."""

    def __init__(
        self, fn: Callable[..., Any], make_args: MakeArgs, options: JitOptions, hardware: Hardware, first: int
    ) -> None:
        if not (callable(fn) and callable(make_args)):
            raise AutotuneError("Give a function, then a function from a batch size to its arguments.")
        local_devices()  # Before the user's code can start JAX with plugins that have no hardware.
        self._fn, self._make_args, self._options = fn, make_args, options
        self._traced = functools.cache(self._trace)
        self.program = functools.cache(self._program)
        function = self._traced(first)
        self.name, self.target = function.name, target_for(function, hardware)
        self.budget = hardware.budget(self.target, function.loaded_bytes(self.target.platform), "few")

    def args(self, size: int) -> Sequence[Any]:
        made = self._make_args(size)
        return made if type(made) in (tuple, list) else (made,)

    def _trace(self, size: int) -> TracedFunction:
        try:
            return TracedFunction(self._fn, functools.partial(self.args, size), self._options)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise AutotuneError(
                f"The function or make_args needs the value of a traced array ({first_line(error)}); "
                "list such arguments in static_argnums, and load real data outside make_args."
            ) from error

    def _program(self, size: int) -> FunctionProgram:
        return FunctionProgram(self._traced(size), self.target, f"{self.name} at batch {size}")

    def programs(self, size: int) -> Sequence[FunctionProgram]:
        return [self.program(size)]

    def resident_bytes(self, size: int) -> int:
        return 0

    def expected_bytes(self, size: int) -> int:
        return 0

    def total(self, size: int, memories: Mapping[FunctionProgram, Memory]) -> Memory:
        return memories[self.program(size)]

    def buffers(self, size: int, outcomes: Mapping[FunctionProgram, Outcome]) -> Sequence[Buffer]:
        return outcomes[self.program(size)].buffers

    def describe(self, size: int, memory: Memory) -> dict[str, Any]:
        notes = tuple(
            f"{self.name} calls {operation}, whose own memory cannot be bounded and is not counted; "
            "`verify` on the real device shows the peak."
            for operation in memory.scratch.unbounded
        )
        for note in notes:
            warn(note)
        return {"function": self.name, "batch_size": size, "breakdown": memory.breakdown, "notes": notes}

    def nothing_fits(self, size: int, outcome: Outcome, budget: Budget) -> NothingFitsError:
        needs = f"needs {format_size(outcome.required)}" if outcome.required else f"is refused ({outcome.refusal})"
        return NothingFitsError(
            f"Nothing fits: {self.name} at batch {size} {needs} and the budget is {format_size(budget.bytes)}; "
            "donate or shard its arguments, or give it more memory."
        )
