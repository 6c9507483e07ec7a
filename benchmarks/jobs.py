"""Two jobs as users bring them, beside CTranslate2: python -m benchmarks.jobs PYTHON_WITH_CTRANSLATE2

SmolLM2-135M in float32, greedy. `run` is given the output limit, as the peer is, and no other option.
"""

import json
import random
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import GIB, ROOT, SMOLLM, autotune, report, run

ROUNDS = 2
TOPICS = [
    "tides",
    "compound interest",
    "a binary search",
    "photosynthesis",
    "the printing press",
    "vaccines",
    "inflation",
    "a solar eclipse",
    "sourdough",
    "encryption",
    "plate tectonics",
    "a sonnet",
    "recycling glass",
    "chess openings",
    "the water cycle",
    "electric cars",
]
ASKS = [
    "Explain {} in one sentence.",
    "Give three facts about {}.",
    "Write a short note to a child about {}.",
    "What is one common mistake about {}?",
]
GOOD = [
    "arrived early and works well",
    "is sturdy and easy to clean",
    "was worth every cent",
    "fits exactly as described",
]
BAD = [
    "broke after two days of use",
    "smells of plastic and leaks",
    "came late with parts missing",
    "is far too loud to use",
]
THINGS = ["kettle", "backpack", "desk lamp", "keyboard", "tent", "blender", "bike pump", "monitor arm"]


def chat() -> str:
    return "".join(
        json.dumps({"messages": [{"role": "user", "content": ask.format(topic)}]}) + "\n"
        for topic in TOPICS
        for ask in ASKS
    )


def label(count: int = 96, shots: int = 28) -> str:
    rng = random.Random(7)

    def review() -> tuple[str, bool]:
        good = rng.random() < 0.5
        opinion = f"The {rng.choice(THINGS)} {rng.choice(GOOD if good else BAD)}"
        return f"Review: {opinion}, order {rng.randrange(9999)}.\nLabel:", good

    prefix = "".join(
        f"{text} {'positive' if good else 'negative'}\n\n" for text, good in (review() for _ in range(shots))
    )
    return "".join(json.dumps({"prompt": prefix + review()[0]}) + "\n" for _ in range(count))


def compare(peer_python: str, folder: Path, requests: str, longest: int, *peer_flags: str) -> dict[str, Any]:
    """The rounds are taken in turn, so that the machine's drift falls on both alike."""
    file, flags = folder / "in.jsonl", ["--dtype", "float32", "--max-output-length", longest]
    file.write_text(requests)
    autotune("estimate", SMOLLM, *flags, cache=folder)
    script, ours, peers = ROOT / "benchmarks/peers/ctranslate2_generate.py", [], []
    for _ in range(ROUNDS):
        ours.append(
            autotune("run", SMOLLM, file, "-o", folder / "out", "--overwrite", *flags, cache=folder, watch=True)
        )
        peers.append(
            run(peer_python, script, folder / "converted", SMOLLM, file, longest, "float32", *peer_flags).result
        )
    summary, peer_seconds = ours[0].result, statistics.median(each["seconds"] for each in peers)
    seconds = statistics.median(summary["generated_tokens"] / each.result["tokens_per_second"] for each in ours)
    whole = statistics.median(each.seconds for each in ours)
    return {
        "ctranslate2": peers[0] | {"seconds": peer_seconds},
        "autotune": {key: summary[key] for key in ("generated_tokens", "prompt_tokens", "prefill_tokens", "compiles")}
        | {"seconds": seconds, "whole_command_seconds": whole, "peak_gib": max(each.peak_bytes for each in ours) / GIB},
        "times_faster": peer_seconds / seconds,
        "times_faster_with_our_loading": peer_seconds / whole,
    }


def main(peer_python: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, converter = Path(scratch), Path(peer_python).with_name("ct2-transformers-converter")
        run(converter, "--model", SMOLLM, "--output_dir", folder / "converted", "--quantization", "float32")
        jobs = {"chat": (chat(), 256), "label": (label(), 2, "--shared")}
        report({name: compare(peer_python, folder, *job) for name, job in jobs.items()})


if __name__ == "__main__":
    main(sys.argv[1])
