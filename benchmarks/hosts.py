"""Two processes on one core each, against one on one core: python -m benchmarks.hosts

SmolLM2-135M in float32, greedy, on 192 chats that end at a stop token or at 48 tokens.
"""

import json
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import SMOLLM, Finished, report, run
from benchmarks.jobs import ASKS, TOPICS
from tests.support import free_port

ROUNDS = 3
READERS = "", " I am a student.", " Use plain words."


def on_cores(files: list[Path], out: Path, together: bool = False) -> list[Finished]:
    """A process for each file."""
    flags = "--dtype", "float32", "--max-output-length", 48, "--memory", "4GiB", "--overwrite", "--json"
    meeting = "--distributed", "--coordinator", f"127.0.0.1:{free_port()}", "--process-count", len(files)

    def process(number: int) -> Finished:
        pinned = "taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[number], sys.executable, "-m", "autotune"
        own = (out, *meeting, "--process-id", number) if together else (f"{out}{number}",)
        env = {"JAX_PLATFORMS": "cpu", "AUTOTUNE_CACHE_DIR": out.parent}
        return run(*pinned, "run", SMOLLM, files[number], *flags, "-o", *own, env=env)

    with ThreadPoolExecutor(len(files)) as threads:
        return list(threads.map(process, range(len(files))))


def written(path: Path, chats: list[object]) -> Path:
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path


if __name__ == "__main__":
    chats = [[{"role": "user", "content": ask.format(t) + who}] for who in READERS for t in TOPICS for ask in ASKS]
    with tempfile.TemporaryDirectory() as scratch:
        folder, half = Path(scratch), len(chats) // 2
        whole = written(folder / "whole.jsonl", chats)
        halves = [written(folder / f"{n}.jsonl", chats[n * half : (n + 1) * half]) for n in range(2)]
        on_cores([written(folder / "few.jsonl", chats[:2])] * 2, folder / "warm", together=True)
        rounds = [
            {
                "one": on_cores([whole], folder / "one"),
                "two": on_cores([whole] * 2, folder / "two", together=True),
                "two_apart_on_half_each": on_cores(halves, folder / "half"),
            }
            for _ in range(ROUNDS)
        ]
        same = (folder / "one0").read_bytes() == (folder / "two").read_bytes()
    figures = {"same_output": same, "compiles": sum(each.result["compiles"] for each in rounds[0]["two"])}
    for name, clock in {"working": lambda done: done.result["seconds"], "whole_command": lambda d: d.seconds}.items():
        seconds = {way: statistics.median(max(map(clock, each[way])) for each in rounds) for way in rounds[0]}
        figures[name] = {"seconds": seconds, "times_faster": {way: seconds["one"] / seconds[way] for way in seconds}}
    report(figures)
