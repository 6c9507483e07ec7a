"""`--goal throughput`: the largest batch that fits is not always the fastest."""

import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from autotune.devices.local import devices_of
from autotune.errors import AutotuneError
from autotune.lm.shapes import Shapes
from autotune.sizing.job import Job
from autotune.tuning.largest import OnProgress, Progress
from autotune.tuning.probe import Prober
from autotune.tuning.search import Answer

if TYPE_CHECKING:
    from autotune.lm.decoder import Decoder
    from autotune.lm.engine import Engine

TOLERANCE = 0.05
_MOST_SIZES = 5


def check_goal(goal: str, job: Job, fixed_batch: bool) -> None:
    if goal not in ("memory", "throughput"):
        raise AutotuneError(f"--goal {goal} is not known; choose from memory, throughput.")
    if goal == "throughput":
        job.hardware.require_local("Throughput is timed")
        if fixed_batch:
            raise AutotuneError("--goal throughput chooses the batch size; drop it or --batch-size.")


def candidates(largest: int, step: int) -> list[int]:
    """The largest, and powers of two below it, which later jobs are likely to find in the cache."""
    powers = [step * 2**n for n in range((largest // step).bit_length()) if 1.25 * step * 2**n < largest]
    return [*powers[-(_MOST_SIZES - 1) :], largest]


def choose(speeds: dict[int, float]) -> int:
    return min(size for size, speed in speeds.items() if speed >= (1 - TOLERANCE) * max(speeds.values()))


def _seconds(engine: "Engine", unread: int, steps: int) -> float:
    import numpy as np

    from autotune.lm.engine import idle_slots

    slots, random = idle_slots(engine.shapes), np.random.default_rng(0)
    for tokens in (slots.prompts, slots.tokens):  # Varied, so that a mixture's experts are all used.
        tokens[:] = random.integers(engine.shapes.plan.architecture.vocabulary, size=tokens.shape)
    slots.unread[:] = np.clip(unread - np.arange(len(slots.unread)) * engine.shapes.prompt, 0, engine.shapes.prompt)
    slots.remaining[:] = steps
    start = time.perf_counter()
    engine.step(slots)
    return time.perf_counter() - start


def _tokens_per_second(engine: "Engine") -> float:
    """For requests of the full lengths. A decoding step costs the same wherever in the sequence it is."""
    shapes = engine.shapes
    steps, unread = min(4, shapes.block), min(shapes.tile, shapes.batch * shapes.prompt)
    _seconds(engine, unread, 1)
    decode = min(_seconds(engine, 0, steps) for _ in range(3)) / steps / shapes.batch
    prefill = min(_seconds(engine, unread, 0) for _ in range(2)) / unread
    return 1 / (decode + prefill * shapes.prompt / max(1, shapes.context - shapes.prompt))


def fastest(
    job: Job,
    prober: Prober,
    shapes_at: Callable[[int], Shapes],
    largest: Answer,
    budget: int,
    step: int = 1,
    progress: OnProgress | None = None,
    decoder: "Callable[[], Decoder] | None" = None,
) -> tuple[Answer, tuple[dict[str, float], ...]]:
    """The smallest of a few sizes that is within the tolerance of the fastest, and each one's timing."""

    @functools.cache
    def weights() -> "Decoder":
        from autotune.lm.engine import random_decoder

        if job.loaded or decoder:
            return decoder() if decoder else job.loaded._decoder  # type: ignore[union-attr]
        return random_decoder(job.plan, devices_of(prober.target))

    def timed(shapes: Shapes) -> float:
        from autotune.lm.engine import Engine, sampling_arrays

        executable = prober.executable(job.program(shapes))
        return _tokens_per_second(
            Engine(executable, shapes, weights(), sampling_arrays(job.plan.architecture.vocabulary))
        )

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    speeds, needs = {}, {}
    for size in candidates(largest.size, step):
        if progress:
            progress(Progress("timing", (size,), largest.size, None, prober.compiles))
        program = job.program(shapes_at(size))
        [outcome] = prober.probe([program], budget, replace=False)
        if outcome.required is not None and outcome.required <= budget:
            needs[size] = outcome.required
            speeds[size] = prober.timing(program, {"cores": cores}, functools.partial(timed, program.shapes))
    best = choose(speeds)
    answer = largest if best == largest.size else Answer(best, "throughput", needs[best], None)
    return answer, tuple({"batch_size": size, "tokens_per_second": speed} for size, speed in speeds.items())
