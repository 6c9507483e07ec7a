"""The search for a generation program, started from a guess that a shortened model makes nearly exact."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from autotune.devices.budget import Budget
from autotune.errors import NothingFitsError
from autotune.generation import GenerationProgram
from autotune.lm.shapes import Shapes
from autotune.lm.weights import weight_bytes
from autotune.sizes import format_size
from autotune.sizing.job import Job
from autotune.tuning.largest import OnProgress, Progress, find_largest
from autotune.tuning.probe import Prober
from autotune.tuning.search import Answer, Hints


def floor_bytes(shapes: Shapes) -> int:
    """Weights and KV cache. No compiler can do with less."""
    return weight_bytes(shapes.plan) + shapes.kv_bytes


def _hints(
    job: Job, prober: Prober, shapes_at: Callable[[int], Shapes], budget: int, cap: int, progress: OnProgress | None
) -> Hints:
    def largest(overhead: Callable[[int], float]) -> int:
        sizes = range(1, 2 * cap + 1)
        return bisect.bisect_right(sizes, budget, key=lambda size: floor_bytes(shapes_at(size)) + int(overhead(size)))

    def overhead_at(size: int) -> int | None:
        """Temporaries are reused from layer to layer, so a few layers need about as many as all of them do."""
        shapes = shapes_at(size)
        short = replace(shapes, plan=replace(shapes.plan, architecture=shapes.plan.architecture.shortened()))
        if progress:
            progress(Progress("guess", (size,), None, None, prober.compiles))
        [outcome] = prober.probe([GenerationProgram(f"{job.checkpoint.name} (shortened)", short, only_a_guess=True)])
        return outcome.required and outcome.required - floor_bytes(short)

    ceiling = largest(lambda _: 0)
    slope = floor_bytes(shapes_at(ceiling + 2)) - floor_bytes(shapes_at(ceiling + 1))
    if ceiling == 0 or ceiling >= 2 * cap:
        return Hints(cap if ceiling else None, slope, ceiling)
    first = overhead_at(ceiling) or 0
    guess, if_proportional = largest(lambda _: first), largest(lambda size: first * size / ceiling)
    if guess + 1 < min(cap, if_proportional):  # It matters how much of the overhead grows with the size.
        other = max(1, guess) if guess < ceiling else ceiling
        second = overhead_at(other) or 0
        growth = max(0.0, (first - second) / max(1, ceiling - other))
        guess = largest(lambda size: second + growth * (size - other))
    return Hints(max(1, guess), slope, ceiling)


def fit(
    job: Job,
    prober: Prober,
    shapes_at: Callable[[int], Shapes],
    budget: int,
    cap: int,
    step: int = 1,
    progress: OnProgress | None = None,
) -> Answer:
    hints = _hints(job, prober, shapes_at, budget, cap, progress)
    return find_largest(prober, lambda size: job.program(shapes_at(size)), budget, cap, step, hints, progress)


def nothing_fits(job: Job, shapes: Shapes, required: int | None, budget: Budget) -> NothingFitsError:
    plan, weights = shapes.plan, weight_bytes(shapes.plan)
    options = [
        ("a smaller batch", shapes.batch > 1 and weights < budget.bytes),
        ("shorter --max-input-length and --max-output-length", weights < budget.bytes),
        ("--dtype bfloat16", plan.dtype == "float32"),
        ("--weights int8 or int4", plan.weights is None),
        ("more devices with --tp auto", shapes.platform != "cpu" and plan.shards < plan.shard_counts()[-1]),
        ((budget.hint or "").partition(" ")[0], bool(budget.hint)),
        ("more memory", True),
    ]
    needs = format_size(required) if required else f"over {format_size(floor_bytes(shapes))} (the compiler refuses it)"
    return NothingFitsError(
        f"Nothing fits: {job.checkpoint.name} at batch {shapes.batch} needs {needs}, {format_size(weights)} of it "
        f"weights, and the budget is {format_size(budget.bytes)}; "
        f"what would help: {'; '.join(remedy for remedy, helps in options if helps)}."
    )
