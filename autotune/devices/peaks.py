"""The most that a device can read, compute and send in a second."""

import functools
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from autotune.devices.deviceless import compute_capability
from autotune.devices.named import NAMED, Gpu, Tpu

# Dense 16-bit TFLOPS with float32 sums, and GB/s to a neighbour in one direction. They are nominal.
_GPUS = {
    "t4": (65, 16),
    "a100-40gb": (312, 300),
    "a100-80gb": (312, 300),
    "rtx-3090": (71, 32),
    "a10g": (70, 32),
    "a6000": (155, 32),
    "l4": (121, 32),
    "rtx-4090": (165, 32),
    "l40s": (362, 32),
    "h100-pcie": (756, 64),
    "h100": (989, 450),
    "gh200": (989, 450),
    "h200": (989, 450),
    "b200": (2250, 900),
    "gb200": (2500, 900),
    "b300": (2250, 900),
    "rtx-5090": (210, 64),
    "rtx-pro-6000": (468, 64),
}
# The same, and the memory's GB/s.
_TPUS = {"v4": (275, 150, 1200), "v5e": (197, 100, 819), "v5p": (459, 300, 2765), "v6e": (918, 200, 1640)}
_SINCE = {"float16": (7, 0), "bfloat16": (8, 0), "fp8": (8, 9), "nvfp4": (10, 0)}
_TIMES_16_BITS = {"float16": 1, "bfloat16": 1, "fp8": 2, "nvfp4": 4}


@dataclass(frozen=True)
class Peaks:
    bandwidth: float
    arithmetic: Mapping[str, float]
    """For float32, and for each other format that it has arithmetic for."""
    link: float

    def of(self, *formats: str) -> float:
        """The arithmetic of the first that it has."""
        return next(self.arithmetic[name] for name in (*formats, "float32") if name in self.arithmetic)


def _stated(gpu: Gpu, field: str) -> float:
    found = re.search(rf"\b{field}\s*:\s*([\d.e+]+)", gpu.config)
    return float(found[1]) if found else 0


def _cycles(gpu: Gpu) -> float:
    return _stated(gpu, "core_count") * _stated(gpu, "clock_rate_ghz") * 1e9


def peaks_of(device: Gpu | Tpu) -> Peaks:
    """A card that is not named is scaled from the first named one of its compute capability, or the nearest."""
    if isinstance(device, Tpu):
        tflops, link, bandwidth = _TPUS[device.generation]
        return Peaks(bandwidth * 1e9, {"bfloat16": tflops * 1e12, "float32": tflops * 1e12 / 6}, link * 1e9)
    capability, cards = compute_capability(device.config), {n: g for n in _GPUS if isinstance(g := NAMED[n], Gpu)}

    def distance(name: str) -> tuple[int, int, bool]:
        major, minor = compute_capability(cards[name].config)
        return abs(major - capability[0]), abs(minor - capability[1]), cards[name].kind != device.kind

    like = cards[name := min(cards, key=distance)]
    (tflops, link), scale = _GPUS[name], _cycles(device) / _cycles(like) or 1
    arithmetic = {n: tflops * 1e12 * scale * _TIMES_16_BITS[n] for n, since in _SINCE.items() if capability >= since}
    arithmetic["float32"] = 2 * _stated(like, "fpus_per_core") * _cycles(like) * scale
    return Peaks(_stated(device, "memory_bandwidth") or _stated(like, "memory_bandwidth"), arithmetic, link * 1e9)


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _least_seconds(action: Callable[[], object], rounds: int) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return min(seconds() for _ in range(rounds))


@functools.cache
def time_cpu() -> dict[str, float]:
    """With NumPy, in a tenth of a second, so that nothing is compiled. The large matrix is past most caches."""
    import numpy as np

    large, rows = np.ones((24576, 1024), np.float32), np.ones((256, 1024), np.float32)
    return {
        "bandwidth": large.nbytes / _least_seconds(lambda: large @ rows[0], 4),
        "arithmetic": 2 * rows.size * 1024 / _least_seconds(lambda: rows @ large[:1024].T, 8),
    }
