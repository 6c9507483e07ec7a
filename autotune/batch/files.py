"""`autotune run`: from an input file to an output file."""

import contextlib
import hashlib
import json
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from autotune.batch.api import complete
from autotune.batch.datasets import Dataset
from autotune.batch.output import Output, is_stream
from autotune.batch.runner import Runner
from autotune.checkpoints.base import Checkpoint, Tensors
from autotune.workloads.options import DEFAULT_LENGTH

_OF_NO_CONSEQUENCE = {"_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype"}


def _digest(pieces: Iterable[bytes]) -> str:
    """It has to tell accidents apart, and to keep up with the disk."""
    digest = xxhash.xxh3_128()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _digest_of_json(value: Any) -> str:
    return _digest([json.dumps(value, sort_keys=True).encode()])


def _sample_of_weights(checkpoint: Checkpoint, tensors: Tensors) -> str:
    """All that the first release's jobs record of a model. It ran an amended one as another, so that must differ."""
    first_layer = sorted(name for name in tensors.shapes if name.startswith("model.layers.0.self_attn."))
    sample = hashlib.sha256(b"amended" * checkpoint.config.amended)
    for name in [*first_layer, *({"model.norm.weight"} & tensors.shapes.keys())]:
        sample.update(tensors.read(name).tobytes())
    return sample.hexdigest()


def describe_job(runner: Runner, dataset: Dataset) -> dict[str, Any]:
    """All that decides the results. Batch size, budget and devices do not, so a job may resume on other hardware."""
    job, tokenizer = runner.job, runner.tokenizer
    tensors, config = job.checkpoint.tensors(), job.checkpoint.config.document
    return {
        "input": dataset.digest,
        "model weights": [len(job.spec.architecture.layers), _sample_of_weights(job.checkpoint, tensors)],
        "model weights (every tensor)": _digest(tensors.contents()),
        "model config": _digest_of_json({key: config[key] for key in config.keys() - _OF_NO_CONSEQUENCE}),
        "tokenizer": _digest_of_json(json.loads(tokenizer.definition)),
        "chat template": _digest_of_json([tokenizer.template, tokenizer.special]),
        "--dtype": job.spec.storage.dtype,
        "--weights": job.spec.storage.weights,
        "--kv-dtype": job.kv_format == "int8" or job.kv_format or False,  # The first release recorded a flag.
        # The first release recorded the default where none was given, and such a job must still resume.
        "--max-input-length": DEFAULT_LENGTH if runner.input_measured else job.max_input_length,
        "--max-input-length (taken from the input)": runner.input_measured and job.max_input_length > DEFAULT_LENGTH,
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
    with Output(path, {} if is_stream(path) else describe_job(runner, dataset), resume, overwrite) as output:
        on_results(resumed := output.count)
        for completion in complete(runner, dataset, output.has):
            with uninterrupted():
                output.write(completion.to_dict())
            on_results(output.count)
    counts = {"requests": dataset.count, "resumed": resumed, "errors": output.errors}
    return runner.summary() | counts | {"output": str(path)}
