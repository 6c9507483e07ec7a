"""What the NVIDIA driver says of a card's memory."""

import contextlib
import ctypes
import os
import uuid
from dataclasses import dataclass


@dataclass(frozen=True)
class CardMemory:
    total: int
    """What CUDA calls the total: the card's memory less the driver's reserve."""
    free: int
    own: int | None
    """Held by this process. Unknown in a container, where NVML reports the host's process ids."""


def _uuid(ordinal: int) -> uuid.UUID:
    """NVML ignores CUDA_VISIBLE_DEVICES and may order cards differently, so the driver is asked which card it is."""
    driver = ctypes.CDLL("libcuda.so.1")
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetUuid_v2(raw, device):
        raise OSError(f"the CUDA driver does not know device {ordinal}")
    return uuid.UUID(bytes=raw.raw)


def card_memory(ordinal: int) -> CardMemory | None:
    """The memory of CUDA device `ordinal`, or None where NVML cannot tell."""
    import pynvml

    try:
        card = _uuid(ordinal)
        pynvml.nvmlInit()
    except (OSError, pynvml.NVMLError):
        return None
    try:
        for prefix in ("GPU", "MIG"):
            with contextlib.suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{card}")
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
                own = None
                with contextlib.suppress(pynvml.NVMLError):
                    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                    own = next((process.usedGpuMemory for process in processes if process.pid == os.getpid()), None)
                return CardMemory(memory.total - memory.reserved, memory.free, own)
        return None
    finally:
        pynvml.nvmlShutdown()
