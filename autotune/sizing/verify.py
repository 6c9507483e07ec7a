"""`autotune verify`: run a batch in a child process, and compare its peak with the prediction.

A fresh process has no earlier peak, and if the batch does not fit after all, only the child dies.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from autotune.devices import nvml
from autotune.devices.local import devices_of, release_freed_memory
from autotune.devices.target import Target
from autotune.errors import AutotuneError, NothingFitsError, first_line, is_out_of_memory
from autotune.sizing.api import estimate, measure
from autotune.tuning.probe import Prober
from autotune.tuning.worker import python_command


def _gauges(target: Target) -> dict[str, Callable[[], int]]:
    """Ways to read the memory in use, on the fullest device."""
    if target.platform == "cpu":
        import psutil

        process = psutil.Process()
        return {"resident memory": lambda: process.memory_info().rss // target.count}
    devices, gauges = devices_of(target), {}
    if devices[0].memory_stats():
        gauges["allocator"] = lambda: max(each.memory_stats()["peak_bytes_in_use"] for each in devices)
    if target.platform == "gpu" and nvml.card_memory(devices[0].local_hardware_id):
        cards = [each.local_hardware_id for each in devices]
        gauges["NVML"] = lambda: max(card.total - card.free for card in map(nvml.card_memory, cards) if card)
    return gauges


def observe(target: Target, action: Callable[[], object]) -> dict[str, int]:
    """The peak of each gauge during `action`. Resident memory counts from where it stood; a device's from zero."""
    gauges, done = _gauges(target), threading.Event()
    release_freed_memory()  # Or reusing it would hide growth.
    peaks = {name: gauge() for name, gauge in gauges.items()}
    before = dict(peaks) if target.platform == "cpu" else {}

    def watch() -> None:
        finished = False
        while not finished:
            finished = done.wait(0.002)
            peaks.update({name: max(peaks[name], gauge()) for name, gauge in gauges.items()})

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return {name: peak - before.get(name, 0) for name, peak in peaks.items()}


def _run_batch(model: str, batch_size: int | None, search: Mapping[str, Any], options: Any) -> dict[str, Any]:
    from autotune.lm.engine import Engine, idle_slots, random_decoder, sampling_arrays

    sized = measure(model, batch_size=batch_size, **options) if batch_size else estimate(model, **search, **options)
    if sized.required_bytes > sized.budget_bytes:
        raise NothingFitsError(f"Batch {batch_size} is predicted not to fit, so it is not run; see `autotune measure`.")
    job = sized._job
    target = job.target()
    shapes = job.shapes(target, sized.batch_size)
    with Prober(target, job.cache) as prober:
        executable = prober.executable(job.program(shapes))

    def run() -> None:
        # The plan is static, so one call that takes every branch needs all that the whole job would.
        sampling = sampling_arrays(job.plan.architecture.vocabulary, 1.0, 8, 0.9)
        engine, slots = (
            Engine(executable, shapes, random_decoder(job.plan, devices_of(target)), sampling),
            idle_slots(shapes),
        )
        slots.unread[0], slots.remaining[:] = min(shapes.prompt, 2 * shapes.tile), 2
        engine.step(slots)

    report = {key: value for key, value in sized.to_dict().items() if key != "buffers"}
    report["compiles"] += prober.compiles
    try:
        return report | {"ran": True, "observed_bytes": observe(target, run)}
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return report | {"ran": False, "observed_bytes": {}, "failure": first_line(error)}


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    try:
        reply = _run_batch(*json.load(sys.stdin))
    except AutotuneError as error:
        reply = {"error": str(error), "nothing_fits": isinstance(error, NothingFitsError)}
    with replies:
        json.dump(reply, replies)


def verify(
    model: str, batch_size: int | None, search: Mapping[str, Any], options: Mapping[str, Any], verbose: bool = False
) -> dict[str, Any]:
    """The parent never starts JAX, which would take the GPU's memory from the child."""
    request, errors = json.dumps([model, batch_size, search, options]), None if verbose else subprocess.DEVNULL
    child = subprocess.run(python_command(__name__), input=request, stdout=subprocess.PIPE, stderr=errors, text=True)
    if not child.stdout:
        ending = "was killed, most likely for memory" if child.returncode == -9 else f"ended with {child.returncode}"
        raise NothingFitsError(f"The process that ran the batch {ending}; raise --headroom, or see --verbose.")
    reply = json.loads(child.stdout)
    if "error" in reply:
        raise (NothingFitsError if reply["nothing_fits"] else AutotuneError)(reply["error"])
    return reply
