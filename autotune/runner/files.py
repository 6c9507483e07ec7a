"""`autotune run`: from an input file to an output file."""

import contextlib
import hashlib
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from autotune.runner.api import complete
from autotune.runner.datasets import Dataset
from autotune.runner.output import Output
from autotune.runner.runner import Runner


def describe_job(runner: Runner, dataset: Dataset) -> dict[str, Any]:
    """All that decides the results. Batch size, budget and devices do not, so a job may resume on other hardware."""
    job = runner.job
    tensors = job.checkpoint.tensors()
    # The small tensors tell one fine-tune from another at little cost, and one matrix catches a merged adapter.
    first_layer = sorted(name for name in tensors.shapes if name.startswith("model.layers.0.self_attn."))
    sample = hashlib.sha256()
    for name in [*first_layer, *({"model.norm.weight"} & tensors.shapes.keys())]:
        sample.update(tensors.read(name).tobytes())
    return {
        "input": dataset.digest,
        "model weights": [len(job.plan.architecture.layers), sample.hexdigest()],
        "--dtype": job.plan.dtype,
        "--weights": job.plan.weights,
        "--kv-dtype": job.kv_int8,
        "--max-input-length": job.max_input_length,
        "--max-output-length": job.max_output_length,
        "--top-logits": job.top_logits,
        **{f"sampling ({name})": value for name, value in asdict(runner.sampling).items()},
    }


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until a result is whole on disk."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if caught:
        signal.raise_signal(signal.SIGINT)


def run_file(
    runner: Runner, dataset: Dataset, path: Path, resume: bool, overwrite: bool, on_results: Callable[[int], object]
) -> dict[str, Any]:
    with Output(path, describe_job(runner, dataset), resume, overwrite) as output:
        on_results(resumed := output.count)
        for completion in complete(runner, dataset, output.has):
            with uninterrupted():
                output.write(completion.to_dict())
            on_results(output.count)
    counts = {"requests": dataset.count, "resumed": resumed, "errors": output.errors}
    return runner.summary() | counts | {"output": str(path)}
