"""How far smaller formats move SmolLM2-135M's logits from float32: python -m benchmarks.quantization

The positions are those of the reference completions in tests/data, each given its true prefix.
"""

import json
from typing import Any

import numpy as np

import autotune
from benchmarks.common import ROOT, SMOLLM, report

FORMATS = {
    "bfloat16": {"dtype": "bfloat16"},
    "int8 weights": {"weights": "int8"},
    "int4 weights": {"weights": "int4"},
    "fp8 weights": {"weights": "fp8"},
    "int8 KV cache": {"kv_dtype": "int8"},
    "fp8 KV cache": {"kv_dtype": "fp8"},
}
_CASES = json.loads((ROOT / "tests/data/smollm2-135m-greedy.json").read_text(encoding="utf-8"))["cases"]
PREFIXES = [
    case["prompt_token_ids"] + case["token_ids"][:step]
    for case in _CASES
    for step in range(len(case["token_ids"]))
    if len(case["prompt_token_ids"]) < 64
]


def top_logits(**options: Any) -> list[dict[int, float]]:
    shapes = {"max_input_length": 96, "max_output_length": 1, "top_logits": 1024, "batch_size": 32}
    results = autotune.generate(SMOLLM, PREFIXES, **shapes | {"dtype": "float32"} | options)
    return [dict(zip(each.top_token_ids[0], each.top_logits[0], strict=True)) for each in results]


def distance(exact: list[dict[int, float]], moved: list[dict[int, float]]) -> dict[str, float]:
    """Over the 32 tokens that float32 ranks highest."""
    pairs = [
        [(logit, other.get(token, min(other.values()))) for token, logit in list(row.items())[:32]]
        for row, other in zip(exact, moved, strict=True)
    ]
    logits = np.array(pairs)
    probs = np.exp(logits - logits.max(1, keepdims=True))
    probs /= probs.sum(1, keepdims=True)
    return {
        "mean_logit_change": float(np.abs(logits[..., 0] - logits[..., 1]).mean()),
        "kl_divergence": float((probs[..., 0] * np.log(probs[..., 0] / probs[..., 1])).sum(1).mean()),
        "same_top_token": float(np.mean([next(iter(a)) == next(iter(b)) for a, b in zip(exact, moved, strict=True)])),
    }


if __name__ == "__main__":
    reference = top_logits()
    report(
        {"positions": len(PREFIXES)}
        | {name: distance(reference, top_logits(**options)) for name, options in FORMATS.items()}
    )
