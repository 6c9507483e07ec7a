"""Two processes on one core each, against one on one core: python -m benchmarks.hosts

SmolLM2-135M in float32, greedy, on 192 chats that end at a stop token or at 48 tokens.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import SMOLLM, Finished, report, run
from benchmarks.jobs import ASKS, TOPICS
from tests.support import free_port

READERS = "", " I am a student.", " Use plain words."


def on_cores(count: int, file: Path, out: Path) -> list[Finished]:
    flags = "--dtype", "float32", "--max-output-length", 48, "--memory", "4GiB", "--overwrite", "--json"
    meeting = "--coordinator", f"127.0.0.1:{free_port()}", "--process-count", count

    def process(number: int) -> Finished:
        pinned = "taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[number], sys.executable, "-m", "autotune"
        own = ("--distributed", *meeting, "--process-id", number) if count > 1 else ()
        env = {"JAX_PLATFORMS": "cpu", "AUTOTUNE_CACHE_DIR": out.parent}
        return run(*pinned, "run", SMOLLM, file, "-o", out, *flags, *own, env=env)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(process, range(count)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        chats = [[{"role": "user", "content": ask.format(t) + who}] for who in READERS for t in TOPICS for ask in ASKS]
        (file := Path(folder, "in.jsonl")).write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        (first := Path(folder, "first.jsonl")).write_text(json.dumps(chats[0]) * 2)
        on_cores(2, first, Path(folder, "warm"))
        one, two = (on_cores(count, file, Path(folder, str(count))) for count in (1, 2))
        same = Path(folder, "1").read_bytes() == Path(folder, "2").read_bytes()
    seconds = {"one": one[0].result["seconds"], "two": two[0].result["seconds"]}
    whole = {"one": one[0].seconds, "two": max(each.seconds for each in two)}
    report(
        {
            "seconds": seconds,
            "whole_command_seconds": whole,
            "times_faster": seconds["one"] / seconds["two"],
            "times_faster_with_loading": whole["one"] / whole["two"],
            "compiles": [one[0].result["compiles"], two[0].result["compiles"]],
            "same_output": same,
        }
    )
