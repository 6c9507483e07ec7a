"""The main job's estimate beside lalamo's: python -m benchmarks.estimate PYTHON_WITH_LALAMO"""

import statistics
import sys
import tempfile

from benchmarks.common import MAIN_JOB, ROOT, SMOLLM, autotune, ceiling, report, run


def main(peer_python: str) -> None:
    command, cold = ["estimate", *MAIN_JOB, "--memory", "8GiB"], []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(3):
            cold.append(autotune(*command, cache=f"{folder}/{number}"))
            if number == 0:
                peer = run(peer_python, ROOT / "benchmarks/peers/lalamo_batch.py", SMOLLM)
        pairs = [
            (autotune(*command, cache=f"{folder}/0"), run(sys.executable, "-c", "import jax, equinox"))
            for _ in range(5)
        ]
    seconds = statistics.median(each.seconds for each in cold)
    warm, importing = (statistics.median(each.seconds for each in side) for side in zip(*pairs, strict=True))
    found = cold[0].result
    report(
        {
            "lalamo": peer.result | {"seconds": peer.seconds},
            "cold": {
                "batch_size": found["batch_size"],
                "ceiling": ceiling(found),
                "compiles": found["compiles"],
                "seconds": seconds,
            },
            "times_faster_than_lalamo": peer.seconds / seconds,
            "warm": {
                "compiles": pairs[0][0].result["compiles"],
                "seconds": warm,
                "import_jax_equinox_seconds": importing,
            },
        }
    )


if __name__ == "__main__":
    main(sys.argv[1])
