"""Compiling programs in this process, for devices that are real or only described."""

import re
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.devices.peaks import core_count
from autotune.devices.settings import without_jax_cache
from autotune.devices.target import jaxlib_version
from autotune.errors import AutotuneError, first_line
from autotune.jit.compiles import through_the_cache
from autotune.search.buffers import read_buffers
from autotune.search.program import Buffer, Compilable, Memory, read_memory
from autotune.search.scratch import Scratch, read_scratch
from autotune.store.entry import Entry

if TYPE_CHECKING:
    import jax

# The TPU compiler names the memory that is short. On a real GPU, autotuning can run out of it.
_TOO_LARGE = re.compile(r" (hbm|vmem|smem)\b|would exceed memory|out of memory while trying to allocate", re.IGNORECASE)
_AT_ONCE = min(8, core_count())
_CUB_MODE, _CUB_FALLBACK = "xla_gpu_deviceless_cub_mode", "DEVICELESS_CUB_WITH_FALLBACK"


@dataclass(frozen=True)
class Outcome:
    memory: Memory | None
    """None where the compiler refused the program as too large."""
    refusal: str = ""
    seconds: float = 0
    buffers: tuple[Buffer, ...] = ()
    executable: "jax.stages.Compiled | None" = None
    stored: Entry | None = None
    """In place of the executable, from the process that compiles for a described device."""

    @property
    def required(self) -> int | None:
        return self.memory.required if self.memory else None


def is_refusal(message: str) -> bool:
    """Whether the compiler refused a program for its size. A full disk is RESOURCE_EXHAUSTED too, as is much else."""
    return "RESOURCE_EXHAUSTED" in message and bool(_TOO_LARGE.search(message))


def _options(program: Compilable, platform: str, described: bool, kernel_cache: str) -> dict[str, Any]:
    """With no `kernel_cache`, an executable for a described GPU is one that a card can run."""
    # Autotuning runs kernels on buffers of the real size, inside the compile.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0} if platform == "gpu" else {}
    if platform == "gpu" and described:
        options[_CUB_MODE] = "DEVICELESS_CUB_NO_FALLBACK"
    if platform == "gpu" and described and kernel_cache:
        # Making kernels comes after the plan and takes most of the time, and few of them depend on the size.
        options["xla_gpu_kernel_cache_file"] = kernel_cache
        if jaxlib_version() < (0, 12):
            # These ask the card about CUB's sort after the plan is made. With this the executable cannot run a sort.
            options["xla_gpu_mock_custom_calls"] = True
    return options | dict(program.compiler_options)


def _compile(
    lowered: "jax.stages.Lowered", program: Compilable, platform: str, options: dict[str, Any], with_buffers: bool
) -> Outcome:
    import jax

    start = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="autotune-") as dump:
        try:
            with through_the_cache(False):  # The prober stores it, under a key that needs no lowering.
                executable = lowered.compile(options | ({"xla_dump_to": dump} if with_buffers else {}))
        except jax.errors.JaxRuntimeError as error:
            if is_refusal(str(error)):
                return Outcome(None, first_line(error), time.perf_counter() - start)
            if "Missing deviceless CUB" in str(error) and options[_CUB_MODE] != _CUB_FALLBACK:
                return _without_cub(
                    _compile(lowered, program, platform, options | {_CUB_MODE: _CUB_FALLBACK}, with_buffers)
                )
            raise AutotuneError(
                f"XLA cannot compile the program ({first_line(error)}); --verbose shows more."
            ) from error
        buffers = read_buffers(Path(dump), program, platform == "tpu") if with_buffers else []
    memory = read_memory(executable.memory_analysis(), program)
    if program.counts_scratch:
        memory = replace(memory, scratch=read_scratch(executable.as_text() or "", platform))
    return Outcome(memory, "", time.perf_counter() - start, tuple(buffers), executable)


def _without_cub(outcome: Outcome) -> Outcome:
    if not outcome.memory:
        return outcome
    unbounded = (*outcome.memory.scratch.unbounded, "CUB's sort, which a card would use for this size and type")
    return replace(outcome, memory=replace(outcome.memory, scratch=Scratch((), unbounded)))


def compile_programs(
    programs: Sequence[Compilable],
    devices: "Sequence[jax.Device]",
    with_buffers: bool = False,
    described: bool = False,
    kernel_cache: str = "",
) -> list[Outcome]:
    """Compile side by side. Lowering stays in the caller's thread, where JAX's context managers apply."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        with without_jax_cache():
            platform = devices[0].platform
            jobs = [
                pool.submit(
                    _compile,
                    each.lower(devices),
                    each,
                    platform,
                    _options(each, platform, described, kernel_cache),
                    with_buffers,
                )
                for each in programs
            ]
            return [job.result() for job in jobs]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
