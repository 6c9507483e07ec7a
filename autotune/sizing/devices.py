"""`--tp auto`: the fewest devices that fit."""

from autotune.devices.local import local_devices
from autotune.sizing.fit import floor_bytes
from autotune.sizing.job import Job
from autotune.tuning.probe import Prober


def _counts(job: Job) -> list[int]:
    counts = job.plan.shard_counts()
    if not job.hardware.is_local:
        return counts
    devices = local_devices(job.hardware.local_platform, wish=counts[-1])
    if devices[0].platform == "cpu" and job.hardware.memory is None:
        return [1]  # CPU devices share one memory.
    return [count for count in counts if count <= len(devices)]


def with_devices(job: Job, batch: int) -> tuple[Job, int]:
    """The job on the fewest devices that hold `batch`, or else on the most there are, and the compiles that took."""
    if not job.choose_tp:
        return job, 0
    *fewer, most = _counts(job)
    compiles = 0
    for count in fewer:
        split = job.split(count)
        target = split.target()
        shapes, budget = split.shapes(target, batch), split.budget(target).bytes
        if floor_bytes(shapes) <= budget:
            with Prober(target, job.cache) as prober:
                [outcome] = prober.probe([split.program(shapes)])
            compiles += prober.compiles
            if outcome.required is not None and outcome.required <= budget:
                return split, compiles
    return job.split(most), compiles
