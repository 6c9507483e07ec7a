"""What the cache saves, for one program, a second machine and twenty checks: python -m benchmarks.cache"""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.common import MAIN_JOB, autotune, in_child, report
from tests.servers import service

CHECK = """
[[checks]]
name = "{0}"
model = "smollm2-135m"
max-input-length = 24
max-output-length = 12
batch-size = {0}
"""


def until_ready(ours: bool) -> float:
    """Seconds from the end of the imports to SmolLM2-135M's executable. JAX's cache is set by the environment."""
    import jax

    from autotune.lm import layout
    from autotune.sizing.job import make_job
    from autotune.tuning.probe import Prober

    devices, start = jax.devices(), time.perf_counter()
    job = make_job("smollm2-135m", dtype="float32", max_input_length=512, max_output_length=128)
    shapes = job.shapes(job.target(), 32)
    if ours:
        with Prober(job.target()) as prober:
            prober.executable(job.program(shapes))
    else:
        layout.lower(shapes, devices).compile()
    return time.perf_counter() - start


def readiness(folder: str) -> dict[str, float]:
    ways = {
        "compiling": (False, {}),
        "jax_cache": (False, {"JAX_COMPILATION_CACHE_DIR": f"{folder}/jax"}),
        "autotune": (True, {"AUTOTUNE_CACHE_DIR": folder}),
    }
    rounds = [
        {
            name: in_child(until_ready, ours, env=env | {"JAX_PLATFORMS": "cpu"}).result
            for name, (ours, env) in ways.items()
        }
        for _ in range(4)
    ]
    seconds = {name: statistics.median(each[name] for each in rounds[1:]) for name in ways}
    return seconds | {
        f"times_faster_than_{name}": seconds[name] / seconds["autotune"] for name in ("compiling", "jax_cache")
    }


def second_machine(folder: str) -> dict[str, list[int]]:
    compiles, flags = {}, [*MAIN_JOB[1:], "--memory", "1GiB"]
    with service(f"{folder}/service") as (url, _):
        env = {"AUTOTUNE_REMOTE_CACHE": url, "AUTOTUNE_CACHE_SECRET": "for this benchmark"}
        for machine in ("first", "second"):
            jobs = (
                ["estimate", MAIN_JOB[0]],
                ["run", MAIN_JOB[0], "examples/prompts.jsonl", "-o", f"{folder}/{machine}.jsonl"],
            )
            compiles[machine] = [
                autotune(*job, *flags, cache=f"{folder}/{machine}", env=env).result["compiles"] for job in jobs
            ]
    return compiles


def checks(folder: str) -> dict[str, float]:
    """Warm checks read only configs and figures, so the catalog's smallest model stands for any."""
    for count in (1, 20):
        Path(folder, str(count)).mkdir()
        cases = (CHECK.format(batch) for batch in range(1, count + 1))
        Path(folder, str(count), "checks.toml").write_text("".join(cases))
        autotune("check", "--config", f"{folder}/{count}/checks.toml", "--update", cache=folder)
    rounds = [
        [autotune("check", "--config", f"{folder}/{count}/checks.toml", cache=folder) for count in (1, 20)]
        for _ in range(7)
    ]
    one, twenty = (statistics.median(each.seconds for each in side) for side in zip(*rounds, strict=True))
    return {
        "one_seconds": one,
        "twenty_seconds": twenty,
        "ratio": twenty / one,
        "compiles": rounds[0][1].result["compiles"],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        report(
            {
                "ready_seconds": readiness(scratch),
                "estimate_and_run_compiles": second_machine(scratch),
                "warm_checks": checks(scratch),
            }
        )
