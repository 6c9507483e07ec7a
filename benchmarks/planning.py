"""Predicted against real seconds of `run` on this CPU, and the time of `plan`: python -m benchmarks.planning"""

import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

from autotune.devices.target import has_compiler
from benchmarks.common import SMOLLM, autotune, report

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The model, its stop token, the requests, their input and output lengths, and flags.
JOBS = {
    "many short": (SMOLLM, 2, 96, 24, 24, ["--dtype", "float32"]),
    "long prompts": (SMOLLM, 2, 6, 900, 8, []),
    "one long answer": (LARGER, 2, 1, 16, 60, ["--dtype", "float32"]),
    "int4": (LARGER, 2, 12, 48, 24, ["--dtype", "float32", "--weights", "int4"]),
    "gpt2": ("gpt2", 50256, 20, 100, 100, []),
}


def job(folder: str, model: str, stop: int, count: int, prompt: int, answer: int, flags: list[str]) -> dict[str, float]:
    """Loading and compiling are in neither."""
    rng, prompts = random.Random(0), Path(folder, "prompts.jsonl")
    lines = (json.dumps({"token_ids": [rng.randrange(100, 40000) for _ in range(prompt)]}) for _ in range(count))
    prompts.write_text("\n".join(lines))
    given = model, prompts, "--max-input-length", prompt, "--max-output-length", answer, "--memory", "6GiB", *flags
    predicted = 3600 * autotune("plan", *given, "--device", "cpu", cache=folder).result["options"][0]["hours"]
    ran = autotune("run", *given, "-o", Path(folder, "out"), "--overwrite", "--ban-token", stop, cache=folder).result
    real = ran["generated_tokens"] / ran["tokens_per_second"]
    return {"predicted": predicted, "real": real, "error": predicted / real - 1}


def over_every_gpu() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        estimate = autotune("estimate", "llama-3.1-8b", "--device", "h100", cache=one)
        cold, warm = (autotune("plan", "llama-3.1-8b", cache=other) for _ in range(2))
    return {
        "options": len(cold.result["options"]),
        "seconds": cold.seconds,
        "over_one_estimate": cold.seconds / estimate.seconds,
        "seconds_when_repeated": warm.seconds,
        "compiles_when_repeated": warm.result["compiles"],
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {name: job(folder, *each) for name, each in JOBS.items()}
    median = statistics.median(abs(each["error"]) for each in jobs.values())
    report({"jobs": jobs, "median_error": median, "plan": over_every_gpu() if has_compiler("gpu") else None})


if __name__ == "__main__":
    main()
