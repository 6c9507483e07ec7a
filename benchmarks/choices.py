"""`--choices` on the label job, beside transformers: python -m benchmarks.choices PYTHON_WITH_TRANSFORMERS"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, SMOLLM, autotune, report, run
from benchmarks.jobs import label

CHOICES = " positive", " negative"
PEER_BATCH = 4

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        file.write_text(label())
        autotune("estimate", SMOLLM, "--dtype", "float32", cache=folder)
        ours = autotune(
            "run", SMOLLM, file, "-o", out, "--dtype", "float32", "--choices", ",".join(CHOICES), cache=folder
        )
        peer = run(sys.argv[1], ROOT / "benchmarks/peers/transformers_choices.py", SMOLLM, file, PEER_BATCH, *CHOICES)
        found = [json.loads(line)["choice_logprobs"][each] for line in out.read_text().splitlines() for each in CHOICES]
    report(
        {
            "autotune": {key: ours.result[key] for key in ("seconds", "prompt_tokens", "prefill_tokens", "compiles")}
            | {"whole_command_seconds": ours.seconds},
            "transformers": {"seconds": peer.result["seconds"], "whole_command_seconds": peer.seconds},
            "times_faster": peer.result["seconds"] / ours.result["seconds"],
            "times_faster_with_loading": peer.seconds / ours.seconds,
            "largest_difference": max(abs(a - b) for a, b in zip(found, peer.result["logprobs"], strict=True)),
        }
    )
