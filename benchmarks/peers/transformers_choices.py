"""transformers scoring each choice after each prompt, in one forward pass for each pair.

Arguments: a model, a JSONL file of prompts, a batch size, and the choices. It makes only the logits that it needs.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, file, size, choices = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
prompts = [json.loads(line)["prompt"] for line in file.read_text().splitlines()]


@torch.no_grad()
def scores(pairs: list[tuple[list[int], list[int]]]) -> list[float]:
    width, kept = max(len(p) + len(c) for p, c in pairs), max(len(c) for _, c in pairs)
    rows = torch.tensor([[-1] * (width - len(p) - len(c)) + p + c for p, c in pairs])
    tokens, mask = rows.clamp(min=0), (rows >= 0).long()
    logits = model(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=kept + 1, use_cache=False).logits
    found = logits[:, :-1].log_softmax(-1).gather(2, tokens[:, -kept:, None])[..., 0]
    return [row[-len(c) :].sum().item() for row, (_, c) in zip(found, pairs, strict=True)]


start = time.perf_counter()
pairs = [(tokenizer.encode(prompt), tokenizer.encode(choice)) for prompt in prompts for choice in choices]
logprobs = [value for at in range(0, len(pairs), size) for value in scores(pairs[at : at + size])]
print(json.dumps({"seconds": time.perf_counter() - start, "logprobs": logprobs}))
