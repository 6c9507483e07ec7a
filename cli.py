"""Run the command from a checkout, with the checkout's own compile cache."""

import os
from pathlib import Path

from autotune.cli import main

if __name__ == "__main__":
    os.environ.setdefault("AUTOTUNE_CACHE_DIR", str(Path(__file__).resolve().parent / "cache"))
    main()
