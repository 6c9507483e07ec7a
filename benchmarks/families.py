"""Each family on the H100 compiler, beside its ceiling: python -m benchmarks.families [NAME...]"""

import math
import sys

import autotune
from benchmarks.common import ceiling, report

MODELS = {
    "llama-3.1-8b": {},
    "llama-3.1-8b, int8 KV cache": {"kv_dtype": "int8"},
    "mistral-7b": {},
    "qwen2.5-0.5b": {},
    "qwen3-8b": {},
    "gemma-2-2b": {},
    "gemma-3-1b": {},
    "phi-3-mini-128k": {},
    "mixtral-8x7b, 2 devices": {"tp": 2},
    "qwen3-30b-a3b, 2 devices": {"tp": 2},
    "gpt-oss-20b": {},
}


def main(wanted: list[str]) -> None:
    figures = {}
    for name, options in MODELS.items():
        if (model := name.partition(",")[0]) in wanted or not wanted:
            found = autotune.estimate(model, device="h100", max_input_length=4096, max_output_length=4096, **options)
            most = math.floor(ceiling(found.to_dict()))
            figures[name] = {
                "batch_size": found.batch_size,
                "ceiling": most,
                "share": found.batch_size / most,
                "compiles": found.compiles,
            }
            print(name, figures[name], file=sys.stderr)
    report(figures)


if __name__ == "__main__":
    main(sys.argv[1:])
