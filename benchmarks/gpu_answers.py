"""The steps of `gpu_check.py` that ask whether a device computes the right values."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import autotune
from tests.support import DATA, FAMILY_JOB, PROMPTS, logits_of, write_checkpoint

FAMILIES = ("llama", "gpt_oss", "deepseek_v32", "qwen3_next", "nemotron_h", "gemma4_moe", "lfm2")
"""Between them they use windows, sinks, experts, latent and sparse attention, and each kind of recurrent state."""
TOLERANCE = 1e-4
_SETTINGS = (
    {},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.2},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "seed": 1},
    {"choices": ["a", "ab", "bca"]},
)


def _generate(name: str, requests: list[Any], **options: Any) -> list[autotune.Completion]:
    with tempfile.TemporaryDirectory() as folder:
        return list(autotune.generate(write_checkpoint(Path(folder), name), requests, **FAMILY_JOB, **options))


def _compare(tokens: Any, expected_tokens: Any, values: Any, expected_values: Any) -> dict[str, Any]:
    if tokens != expected_tokens:
        return {"ok": False, "same_tokens": False}
    difference = float(np.abs(np.subtract(values, expected_values)).max())
    return {"ok": difference <= TOLERANCE, "same_tokens": True, "largest_difference": difference}


def against_transformers(name: str) -> dict[str, Any]:
    results, expected = _generate(name, PROMPTS), np.load(DATA / "families" / f"{name}.npy")
    tokens = [each.token_ids for each in results]
    logits = [logits_of(each) for each in results if not each.error]
    return _compare(tokens, expected.argmax(-1).tolist(), logits, expected)


def job(dp: int | str) -> dict[str, list[Any]]:
    """Rows with settings of their own, which share steps."""
    rows = [{"token_ids": prompt, **settings} for prompt in PROMPTS for settings in _SETTINGS]
    results = _generate("llama", rows, dp=dp, logprobs=True)
    if errors := [each.error for each in results if each.error]:
        raise autotune.AutotuneError(errors[0])
    logprobs = [each.choice_logprobs.values() if each.choice_logprobs else each.logprobs for each in results]
    return {"tokens": [each.token_ids for each in results], "logprobs": [x for each in logprobs for x in each]}


def compare_jobs(found: dict[str, list[Any]], expected: dict[str, list[Any]]) -> dict[str, Any]:
    return _compare(found["tokens"], expected["tokens"], found["logprobs"], expected["logprobs"])
