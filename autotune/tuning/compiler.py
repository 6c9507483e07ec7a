"""Compiling programs in this process, for devices that are real or only described."""

import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.devices.settings import without_jax_cache
from autotune.errors import AutotuneError, first_line
from autotune.tuning.buffers import read_buffers
from autotune.tuning.program import Buffer, Compilable, Memory, read_memory

if TYPE_CHECKING:
    import jax


@dataclass(frozen=True)
class Outcome:
    memory: Memory | None
    """None where the compiler refused the program as too large."""
    refusal: str = ""
    seconds: float = 0
    buffers: tuple[Buffer, ...] = ()
    executable: "jax.stages.Compiled | None" = None

    @property
    def required(self) -> int | None:
        return self.memory.required if self.memory else None


def _compile(lowered: "jax.stages.Lowered", program: Compilable, platform: str, with_buffers: bool) -> Outcome:
    import jax

    # Autotuning runs kernels on buffers of the real size, inside the compile.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0} if platform == "gpu" else {}
    options |= program.compiler_options
    start = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="autotune-") as dump:
        try:
            executable = lowered.compile(options | ({"xla_dump_to": dump} if with_buffers else {}))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return Outcome(None, first_line(error), time.perf_counter() - start)
            raise AutotuneError(
                f"XLA cannot compile the program ({first_line(error)}); --verbose shows more."
            ) from error
        buffers = read_buffers(Path(dump), program.argument_names, platform == "tpu") if with_buffers else []
    memory = read_memory(executable.memory_analysis(), program)
    return Outcome(memory, "", time.perf_counter() - start, tuple(buffers), executable)


def compile_programs(
    programs: Sequence[Compilable], devices: "Sequence[jax.Device]", with_buffers: bool = False
) -> list[Outcome]:
    """Compile side by side. Lowering stays in the caller's thread, where JAX's context managers apply."""
    pool = ThreadPoolExecutor(len(programs))
    try:
        with without_jax_cache():
            platform = devices[0].platform
            jobs = [pool.submit(_compile, each.lower(devices), each, platform, with_buffers) for each in programs]
            return [job.result() for job in jobs]
    finally:
        pool.shutdown(wait=False)
