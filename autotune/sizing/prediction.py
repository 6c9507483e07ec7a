"""A job's predicted speed on a target, in words that say what it is."""

from typing import Any

from autotune.devices.description import describe_local_gpu
from autotune.devices.named import NAMED
from autotune.devices.names import find_named
from autotune.devices.peaks import Peaks, core_count, peaks_of, time_cpu
from autotune.devices.target import Target
from autotune.store.cache import Cache
from autotune.store.entry import Entry, Key
from autotune.workloads.job import Job
from autotune.workloads.speed import OnTheCpu, SpeedModel, TunedEngine, predict
from autotune.workloads.work import Work

# The errors are those of docs/benchmarks.md.
_BASIS = {
    "cpu": "A prediction for `autotune run`, from a short timing of this CPU; on five jobs its error had a median of "
    "4%, and was 55% at most.",
    "gpu": "A prediction of what a tuned engine such as vLLM reaches; its median error on real cards was 13% for "
    "dense models and 15% with experts. The speed of `autotune run` on a GPU is unmeasured.",
    "tpu": "A prediction for a tuned engine, with the constants of GPUs; its error on a TPU is unmeasured, as is the "
    "speed of `autotune run` there.",
}


def basis(target: Target) -> str:
    return _BASIS[target.platform]


def _cpu_peaks(target: Target, cached: bool) -> Peaks:
    key, cache = Key("timing", {"of": "NumPy's products", "cpu": target.kind, "cores": core_count()}), Cache(cached)
    if not (entry := cache.get(key)):
        cache.put(key, entry := Entry("timing", "this CPU's bandwidth and arithmetic", 0, time_cpu()))
    cache.close()
    return Peaks(entry.data["bandwidth"], {"float32": entry.data["arithmetic"]}, entry.data["bandwidth"])


def speed_model_of(job: Job, target: Target, batch: int) -> SpeedModel | None:
    """None on a TPU of a generation that is not known."""
    work = Work(job.shapes(target, batch))
    if target.platform == "cpu":
        return OnTheCpu(work, _cpu_peaks(target, job.cache))
    if not target.is_local:
        return TunedEngine(work, peaks_of(job.hardware.described()[1]))
    if name := find_named(target.name):
        return TunedEngine(work, peaks_of(NAMED[name]))
    return TunedEngine(work, peaks_of(describe_local_gpu())) if target.platform == "gpu" else None


def predicted(job: Job, target: Target, batch: int) -> dict[str, Any] | None:
    """For requests of the job's full lengths."""
    if not (speed_model := speed_model_of(job, target, batch)):
        return None
    return predict(speed_model, batch, job.max_input_length, job.max_output_length)._asdict() | {"basis": basis(target)}
