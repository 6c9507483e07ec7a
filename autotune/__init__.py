"""The largest batch that fits, from XLA's own memory plan. The names here are the whole public API.

They are imported on first use, so that importing this package neither loads JAX nor changes the environment.
"""

import importlib
from typing import TYPE_CHECKING

from autotune.errors import AutotuneError, AutotuneWarning, NothingFitsError

if TYPE_CHECKING:
    from autotune.batch.api import generate
    from autotune.batch.completions import Completion
    from autotune.checkpoints.export import export
    from autotune.checkpoints.model import Model, load
    from autotune.jit.compiles import enable_cache
    from autotune.search.session import Progress
    from autotune.sizing.api import estimate, measure
    from autotune.sizing.results import Estimate, Measurement
    from autotune.sizing.verify import Verification, verify
    from autotune.speculator.table import Speculator
    from autotune.workloads.function.batched import Batched, batched
    from autotune.workloads.function.cached import cached_jit
    from autotune.workloads.function.tune import FunctionMeasurement, Tuned, measure_function, tune
    from autotune.workloads.training.fit import Fitted, fit

__version__ = "0.1.0"

__all__ = [
    "AutotuneError",
    "AutotuneWarning",
    "Batched",
    "Completion",
    "Estimate",
    "Fitted",
    "FunctionMeasurement",
    "Measurement",
    "Model",
    "NothingFitsError",
    "Progress",
    "Speculator",
    "Tuned",
    "Verification",
    "batched",
    "cached_jit",
    "enable_cache",
    "estimate",
    "export",
    "fit",
    "generate",
    "load",
    "measure",
    "measure_function",
    "tune",
    "verify",
]

_MODULES = {
    "checkpoints.export": ("export",),
    "checkpoints.model": ("Model", "load"),
    "batch.api": ("generate",),
    "batch.completions": ("Completion",),
    "jit.compiles": ("enable_cache",),
    "sizing.api": ("estimate", "measure"),
    "sizing.results": ("Estimate", "Measurement"),
    "sizing.verify": ("Verification", "verify"),
    "speculator.table": ("Speculator",),
    "workloads.function.cached": ("cached_jit",),
    "workloads.function.batched": ("Batched", "batched"),
    "workloads.training.fit": ("Fitted", "fit"),
    "search.session": ("Progress",),
    "workloads.function.tune": ("FunctionMeasurement", "Tuned", "measure_function", "tune"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"autotune.{module}"), name)
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
