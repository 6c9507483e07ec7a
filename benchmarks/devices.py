"""Batches from the GPU and TPU compilers, with no device, beside their ceilings: python -m benchmarks.devices"""

import tempfile
from typing import Any

from autotune.devices.target import has_compiler
from benchmarks.common import GIB, autotune, ceiling, report

ON_ONE_H100 = ("llama-3.2-1b", "llama-3.1-8b", "qwen3-30b-a3b")


def estimate(*arguments: object, env: dict[str, Any] | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (autotune("estimate", *arguments, cache=folder, env=env, watch=True) for _ in range(2))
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
    most = {"XLA_CLIENT_MEM_FRACTION": 0.95}
    figures["deepseek-v3 on 8 h200"] = estimate("deepseek-v3", "--device", "h200", "--tp", 8, env=most)
    seconds = {name.partition(" ")[0]: each["seconds"] for name, each in figures.items()}
    pairs = [("qwen3-30b-a3b", "llama-3.2-1b"), ("deepseek-v3", "llama-3.1-8b")]
    report(figures | {f"{large} over {small}": seconds[large] / seconds[small] for large, small in pairs})


if __name__ == "__main__":
    main()
