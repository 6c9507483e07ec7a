"""AIConfigurator's milliseconds per output token for rows of its silicon sample: aiconfigurator_tpot.py ROWS.json"""

import contextlib
import json
import logging
import sys
from pathlib import Path

from aiconfigurator.cli.api import cli_estimate

_COUNTS = ("isl", "osl", "batch_size", "tp_size", "moe_tp_size", "moe_ep_size")


def estimate(row: dict[str, str]) -> float | None:
    """At its own version of the engine. None where it has no data, or finds that the row does not fit."""
    options = {key: int(row[key]) for key in _COUNTS if int(row[key] or 0)}
    options |= {
        key: row[key]
        for key in ("gemm_quant_mode", "moe_quant_mode")
        if row[key] and "gpt-oss" not in row["model_path"]
    }
    try:
        return cli_estimate(row["model_path"], row["system"], mode="agg", backend_name=row["backend"], **options).tpot
    except Exception as error:
        print(row["id"], repr(error)[:200], file=sys.stderr)
        return None


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    with contextlib.redirect_stdout(sys.stderr):
        found = list(map(estimate, json.loads(Path(sys.argv[1]).read_text())))
    print(json.dumps(found))
