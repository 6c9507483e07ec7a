"""`--goal throughput`: the largest batch that fits is not always the fastest."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from autotune.devices.local import devices_of
from autotune.devices.peaks import core_count
from autotune.errors import AutotuneError
from autotune.search.bracket import Answer
from autotune.search.session import Session
from autotune.sizing.prediction import predicted
from autotune.workloads.generation import Generation
from autotune.workloads.job import Job

if TYPE_CHECKING:
    from autotune.engine.engine import Engine
    from autotune.model.decoder import Weights

TOLERANCE = 0.05
_MOST_SIZES = 5


def check_goal(goal: str, fixed_batch: bool) -> None:
    if goal not in ("memory", "throughput"):
        raise AutotuneError(f"--goal {goal} is not known; choose from memory, throughput.")
    if goal == "throughput" and fixed_batch:
        raise AutotuneError("--goal throughput chooses the batch size; drop it or --batch-size.")


def candidates(largest: int, step: int) -> list[int]:
    """The largest, and powers of two below it, which later jobs are likely to find in the cache."""
    powers = [step * 2**n for n in range((largest // step).bit_length()) if 1.25 * step * 2**n < largest]
    return [*powers[-(_MOST_SIZES - 1) :], largest]


def choose(speeds: dict[int, float]) -> int:
    return min(size for size, speed in speeds.items() if speed >= (1 - TOLERANCE) * max(speeds.values()))


def _tokens_per_second(engine: "Engine", job: Job) -> float:
    """For requests of the full lengths, from one step of each kind at its mean length."""
    from autotune.engine.trial import seconds_of, trial_step

    shapes = engine.shapes
    engine.touch_pages()
    prefill = trial_step(shapes, shapes.prefill, -(-job.max_input_length // 2))
    decoding = trial_step(shapes, shapes.rung_for(shapes.batch), job.max_input_length + job.max_output_length // 2)
    per_prompt_token, per_output_token = (seconds_of(engine, step) / step.used for step in (prefill, decoding))
    return 1 / (per_output_token + per_prompt_token * job.max_input_length / job.max_output_length)


def _speeds(speeds: dict[int, float]) -> tuple[dict[str, float], ...]:
    return tuple({"batch_size": size, "tokens_per_second": speed} for size, speed in speeds.items())


def _predicted_fastest(
    session: Session, workload: Generation, largest: Answer, step: int
) -> tuple[Answer, tuple[dict[str, float], ...]]:
    """Only the one that is chosen is compiled."""
    sizes = candidates(largest.size, step)
    speeds = {size: (predicted(workload.job, session.target, size) or {})["tokens_per_second"] for size in sizes}
    outcome = session.need(workload, best := choose(speeds))
    smaller = best < largest.size and session.fits(outcome)
    return Answer(best, "throughput", outcome.required or 0, None) if smaller else largest, _speeds(speeds)


def fastest(
    session: Session, workload: Generation, largest: Answer, step: int = 1, load: "Callable[[], Weights] | None" = None
) -> tuple[Answer, tuple[dict[str, float], ...]]:
    """The smallest of a few sizes that is within the tolerance of the fastest, and each one's timing."""
    job = workload.job

    @functools.cache
    def weights() -> "Weights":
        from autotune.model.placement import random_weights

        if load:
            return load()
        return job.loaded._weights if job.loaded else random_weights(job.spec, devices_of(session.target))

    def timed(size: int) -> float:
        return _tokens_per_second(workload.engine(session, size, weights()), job)

    if not session.target.is_local:
        return _predicted_fastest(session, workload, largest, step)
    speeds, needs = {}, {}
    for size in candidates(largest.size, step):
        session.report("timing", [size], largest.size)
        if session.fits(outcome := session.need(workload, size)):
            needs[size] = outcome.required or 0
            lengths = [job.max_input_length, job.max_output_length]
            conditions = {"cores": core_count(), "lengths": lengths, "layers": len(job.spec.architecture.layers)}
            speeds[size] = session.prober.timing(workload.programs(size), conditions, functools.partial(timed, size))
    best = choose(speeds)
    answer = largest if best == largest.size else Answer(best, "throughput", needs[best], None)
    return answer, _speeds(speeds)
