"""Tokens per second of transformers' `generate`, counting only the tokens that were asked for.

Arguments: a model, a JSON file of requests, a dtype, and batch sizes. A folder with only a config gets random weights.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

name, requests, dtype = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), getattr(torch, sys.argv[3])
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    if Path(name).is_dir():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def complete(batch: list[dict[str, Any]], steps: int) -> None:
    width = max(len(each["token_ids"]) for each in batch)
    rows = torch.tensor([[-1] * (width - len(each["token_ids"])) + each["token_ids"] for each in batch]).to(
        model.device
    )
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps}
    model.generate(
        rows.clamp(min=0), attention_mask=(rows >= 0).long(), do_sample=False, pad_token_id=0, **lengths
    ).cpu()


def speed(size: int) -> float:
    complete(requests[:size], 2)
    start = time.perf_counter()
    for at in range(0, len(requests), size):
        complete(batch := requests[at : at + size], max(each["max_output_length"] for each in batch))
    return sum(each["max_output_length"] for each in requests) / (time.perf_counter() - start)


print(json.dumps({size: speed(int(size)) for size in sys.argv[4:]}))
