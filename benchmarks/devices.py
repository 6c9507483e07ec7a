"""Batches from the GPU and TPU compilers, with no device, beside their ceilings: python -m benchmarks.devices"""

import tempfile
from typing import Any

from autotune.devices.target import has_compiler
from benchmarks.common import GIB, autotune, ceiling, report

ON_ONE_H100 = ("llama-3.2-1b", "llama-3.1-8b", "qwen3-30b-a3b")


def estimate(*arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (autotune("estimate", *arguments, cache=folder, watch=True) for _ in range(2))
    return {
        "batch_size": cold.result["batch_size"],
        "of_ceiling": cold.result["batch_size"] / ceiling(cold.result),
        "compiles": cold.result["compiles"],
        "seconds": cold.seconds,
        "peak_gib": cold.peak_bytes / GIB,
        "compiles_when_repeated": warm.result["compiles"],
    }


def main() -> None:
    figures = {f"{name} on h100": estimate(name, "--device", "h100") for name in ON_ONE_H100}
    figures["llama-3-70b on 4 h100"] = estimate("llama-3-70b", "--device", "h100", "--tp", 4)
    if has_compiler("tpu"):
        figures["llama-3-70b on 4 tpu-v5p"] = estimate("llama-3-70b", "--device", "tpu-v5p", "--tp", 4)
    experts, small = (figures[f"{name} on h100"]["seconds"] for name in ("qwen3-30b-a3b", "llama-3.2-1b"))
    report(figures | {"qwen3-30b-a3b over llama-3.2-1b": experts / small})


if __name__ == "__main__":
    main()
