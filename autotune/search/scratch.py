"""Scratch: what a compiled program's library kernels allocate for themselves, outside the compiler's plan."""

import contextvars
import functools
import itertools
import operator
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from autotune.devices.peaks import core_count
from autotune.devices.target import jaxlib_version
from autotune.search import cpu_kernels
from autotune.search.hlo import Instruction, Module
from autotune.sizes import MIB

_FUSION_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_SINGLE_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_NARROW_PRODUCT = re.compile(r"dot_general.*: \(tensor<[\dx]*(?:bf16|u?i8)>.*-> tensor<[\dx]*(\w+)>")
_KERNELS = {
    "dot": cpu_kernels.dot,
    "convolution": cpu_kernels.convolution,
    "sort": cpu_kernels.sort,
    "fft": cpu_kernels.fft,
    "custom-call": cpu_kernels.custom_call,
}
_THREAD_COUNTS = tuple(2**n for n in range(9))
# glibc returns a larger block to the system when it is freed. A smaller one can stay with the thread that freed it.
KEPT_BY_MALLOC = 32 * MIB
# This much is left to the runtime's own allowance, so that a small program's figure is exactly the compiler's.
_UNCOUNTED = 5 * MIB

assumed_threads: contextvars.ContextVar[int | None] = contextvars.ContextVar("assumed_threads", default=None)
"""Set where figures must not depend on the machine."""


@dataclass(frozen=True)
class Scratch:
    by_threads: tuple[int, ...] = ()
    """Bytes with 1, 2, 4, ... threads, so that machines with more or fewer cores can share the figures."""
    unbounded: tuple[str, ...] = ()
    """Operations that may allocate any amount."""

    @property
    def bytes(self) -> int:
        place = ((assumed_threads.get() or core_count()) - 1).bit_length()
        return self.by_threads[: place + 1][-1] if self.by_threads else 0


def kept_in_the_heap(temporaries: int, heaps: int = 1) -> int:
    """Over many calls, a heap of glibc holds on to twice the largest block that it keeps at all."""
    return max(0, 2 * heaps * min(temporaries, KEPT_BY_MALLOC) - _UNCOUNTED)


def with_repeated_calls(scratch: Scratch, temporaries: int) -> Scratch:
    """Each call may run on another thread, and each thread has a heap of its own."""
    kept = (kept_in_the_heap(temporaries, heaps=threads + 1) for threads in _THREAD_COUNTS)
    return Scratch(tuple(map(sum, itertools.zip_longest(scratch.by_threads, kept, fillvalue=0))), scratch.unbounded)


def fast_products() -> Mapping[str, Any]:
    """Options that give every single product to YNNPACK, unless the environment has chosen."""
    return {} if _FUSION_OPTION in os.environ.get("XLA_FLAGS", "") else {_FUSION_OPTION: _SINGLE_PRODUCTS}


def plan_keeping_options(stablehlo: str) -> Mapping[str, Any]:
    """Options under which the CPU's compiler keeps a program's intermediates in its plan.

    By default it hands chains of operations to YNNPACK, which keeps theirs to itself. Single bfloat16 and int8 products
    may still go there, since without it their operands are widened to 32 bits.
    """
    if _FUSION_OPTION in os.environ.get("XLA_FLAGS", ""):
        return {}
    taken = {"f32", "i32", *["bf16"] * (jaxlib_version() >= (0, 11))} & set(_NARROW_PRODUCT.findall(stablehlo))
    return {_FUSION_OPTION: _SINGLE_PRODUCTS if taken else ""}


def _bounds(module: Module, instruction: Instruction) -> list[int]:
    """An instruction's scratch at each number of threads. Empty for one that is compiled."""
    if instruction.opcode in ("while", "call", "conditional"):
        return list(map(max, zip(*(_peaks(module, name) for name in instruction.called), strict=True)))
    if instruction.opcode == "fusion" and "kind=kCustom" in instruction.attributes:
        body = module.instructions(instruction.called[0])
        return [cpu_kernels.library_fusion(body, threads) for threads in _THREAD_COUNTS]
    kernel = _KERNELS.get(instruction.opcode)
    return [kernel(instruction, threads) or 0 for threads in _THREAD_COUNTS] if kernel else []


def _peak(sizes: Mapping[Instruction, int], in_turn: Callable[[Instruction, Instruction], bool], threads: int) -> int:
    """Kernels that do not depend on each other can run at once, so only one that does can reuse another's scratch."""
    chains: list[list[Instruction]] = []
    on_a_thread: list[int] = []
    queued = 0
    for kernel in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if len(on_a_thread) > threads and kernel.opcode != "convolution":
            continue
        if chain := next((chain for chain in chains if all(in_turn(kernel, each) for each in chain)), None):
            chain.append(kernel)
            on_a_thread += [sizes[kernel]] * (sizes[kernel] <= KEPT_BY_MALLOC)
            continue
        chains.append([kernel])
        # These take their memory when they are queued, and do not wait for a free thread.
        if kernel.opcode == "convolution" and re.search("lhs_dilate|feature_group_count", kernel.attributes):
            queued += sizes[kernel]
        else:
            on_a_thread.append(sizes[kernel])
    return queued + sum(on_a_thread[: threads + 1])  # The caller's thread works too.


def _peaks(module: Module, computation: str) -> list[int]:
    """A computation's scratch at each number of threads."""
    bounds: dict[Instruction, list[int]] = {}
    bit: dict[Instruction, int] = {}
    follows: dict[Instruction, int] = {}  # The bits of the kernels that it waits for, and its own.
    for instruction in module.instructions(computation):
        follows[instruction] = functools.reduce(operator.or_, (follows[each] for each in instruction.operands), 0)
        if any(sizes := _bounds(module, instruction)):
            bounds[instruction], bit[instruction] = sizes, 1 << len(bit)
            follows[instruction] |= bit[instruction]

    def in_turn(one: Instruction, other: Instruction) -> bool:
        return bool(follows[one] & bit[other] or follows[other] & bit[one])

    peaks = (
        _peak({kernel: sizes[at] for kernel, sizes in bounds.items()}, in_turn, threads)
        for at, threads in enumerate(_THREAD_COUNTS)
    )
    return list(itertools.accumulate(peaks, max))


def _unbounded(module: Module, platform: str) -> Iterator[str]:
    calling = (name for name, body in module.bodies.items() if " custom-call(" in body or " fft(" in body)
    for instruction in itertools.chain.from_iterable(map(module.instructions, calling)):
        if instruction.opcode == "fft" and platform == "gpu":
            yield "cuFFT"
        elif instruction.opcode == "custom-call":
            target = instruction.text("custom_call_target")
            if platform == "gpu":  # cuBLAS, cuDNN and CUB get their workspace from the plan.
                yield from [target] * target.startswith(("cusolver", "cusparse", "cu_lapack", "cuhybrid"))
            elif "python" in target and "callback" in target:
                yield f"the host callback {instruction.text('op_type') or target}"
            elif cpu_kernels.custom_call(instruction, 1) is None:
                yield target


def read_scratch(text: str, platform: str) -> Scratch:
    """From a compiled program's HLO. On a TPU, every kernel's memory is in the plan."""
    if platform == "tpu":
        return Scratch()
    module = Module(text)
    unbounded = tuple(sorted(set(_unbounded(module, platform))))
    if platform == "gpu":
        return Scratch((), unbounded)
    return Scratch(tuple(max(0, peak - _UNCOUNTED) for peak in _peaks(module, module.entry)), unbounded)
