"""The search, joined to the compiler and to a progress callback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.errors import AutotuneError, whole_number
from autotune.tuning.probe import Prober
from autotune.tuning.program import Program
from autotune.tuning.search import DEFAULT_CAP, Answer, Hints, search


@dataclass(frozen=True)
class Progress:
    """Sent before each round of probes."""

    stage: str
    """`guess` while a shortened model is probed, then `search`, then `timing` if the goal is throughput."""
    sizes: tuple[int, ...]
    """What is about to be probed."""
    fits: int | None
    """The largest size known to fit."""
    too_large: int | None
    """The smallest size above it that is known not to."""
    compiles: int


OnProgress = Callable[[Progress], object]


def size_range(max_batch_size: int | None, multiple_of: int) -> tuple[int, int]:
    """The cap and the step of a search."""
    step = whole_number("--multiple-of", multiple_of, 1, DEFAULT_CAP)
    cap = DEFAULT_CAP if max_batch_size is None else whole_number("--max-batch-size", max_batch_size)
    if cap < step:
        raise AutotuneError(f"No multiple of {step} is at most {cap}; raise --max-batch-size or lower --multiple-of.")
    return cap, step


def find_largest(
    prober: Prober,
    program_at: Callable[[int], Program],
    budget: int,
    cap: int,
    step: int,
    hints: Hints | None = None,
    progress: OnProgress | None = None,
) -> Answer:
    fitting: list[int] = []
    failing: list[int] = []

    def probe(sizes: Sequence[int]) -> list[int | None]:
        if progress:
            low = max(fitting, default=None)
            high = min((size for size in failing if size > (low or 0)), default=None)
            progress(Progress("search", tuple(sizes), low, high, prober.compiles))
        needs = [
            outcome.required for outcome in prober.probe([program_at(size) for size in sizes], budget, bool(fitting))
        ]
        for size, need in zip(sizes, needs, strict=True):
            (fitting if need is not None and need <= budget else failing).append(size)
        return needs

    return search(probe, budget, cap, step, hints)
