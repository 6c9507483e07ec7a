"""The largest buffers of a program, read from the buffer assignment that XLA dumps."""

import bisect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from autotune.errors import AutotuneError
from autotune.search.program import Buffer

KEPT = 64
# Smaller temporaries are loop counters and tuples, and there are thousands of them.
_SMALLEST_TEMPORARY = 256

_VALUE = re.compile(r"^ value: <\d+ ([\w.-]+).*?\(size=(\d+),offset=(\d+)\): (\w+\[[\d,]*\])", re.MULTILINE)
_OPERATION = re.compile(r'^\s*(?:ROOT )?%?([\w.-]+) = .*?op_name="([^"]*)"', re.MULTILINE)
_PARAMETER = re.compile(r"parameter (\d+), shape .* at ShapeIndex \{\}")
_CONTROL_FLOW = re.compile(r"while|body|cond|branch_\d+_fun|closed_call|shard_map|call_exported|jit\((program|call)\)")


def _operation(path: str) -> str:
    steps = [step for step in path.split(";")[0].split("/")[1:] if not _CONTROL_FLOW.fullmatch(step)]
    return re.sub(r"jit\((\w+)\)", r"\1", "/".join(steps))


def _disjoint(slots: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Temporaries share space over time. The largest that do not overlap show why that space is as large as it is."""
    taken: list[tuple[int, int]] = []
    for offset, size in sorted(slots, key=lambda slot: (-slot[1], slot[0])):
        at = bisect.bisect(taken, (offset, 0))
        if (at == 0 or sum(taken[at - 1]) <= offset) and (at == len(taken) or offset + size <= taken[at][0]):
            taken.insert(at, (offset, size))
            yield offset, size


def parse_buffers(assignment: str, hlo: str, argument_names: Sequence[str], on_tpu: bool) -> list[Buffer]:
    operations = {name: _operation(path) for name, path in _OPERATION.findall(hlo)}
    allocations = re.split(r"^allocation \d+: ", assignment, flags=re.MULTILINE)[1:]
    # Some versions of JAX put a program's constants ahead of its own arguments.
    extra = max(map(int, _PARAMETER.findall(assignment)), default=-1) + 1 - len(argument_names)
    names = ["constant"] * extra + [re.sub(r"(?<!^args)\[\d+\]", "[*]", name) for name in argument_names]
    found: Counter[tuple[str, str, str, int]] = Counter()
    for allocation in allocations:
        header = allocation.partition("\n")[0]
        if "thread-local" in header or (on_tpu and re.search(r"color [1-9]", header)):  # On-chip memories.
            continue
        slots = defaultdict(list)
        for value, size, offset, shape in _VALUE.findall(allocation):
            slots[int(offset), int(size)].append((operations.get(value, ""), shape))
        parameter = _PARAMETER.search(header)
        kind = "argument" if parameter else "constant" if "constant" in header else "temporary"
        if not parameter and "maybe-live-out" in header:
            kind = "output"
        for slot in _disjoint([slot for slot in slots if kind != "temporary" or slot[1] >= _SMALLEST_TEMPORARY]):
            name, shape = next((value for value in slots[slot] if value[0]), slots[slot][0])
            own_shape = re.search(r"\|(\w+\[[\d,]*\])", header)
            found[
                kind, names[int(parameter[1])] if parameter else name, own_shape[1] if own_shape else shape, slot[1]
            ] += 1
    buffers = [Buffer(kind, name, shape, count, size * count) for (kind, name, shape, size), count in found.items()]
    return sorted(buffers, key=lambda buffer: (-buffer.bytes, buffer.kind, buffer.name, buffer.shape))[:KEPT]


def read_buffers(dump: Path, argument_names: Sequence[str], on_tpu: bool) -> list[Buffer]:
    suffix = "-buffer-assignment.txt"
    files = list(dump.glob(f"*after_optimizations{suffix}"))
    if not files:
        raise AutotuneError("XLA wrote no buffer assignment; take any dump options out of XLA_FLAGS.")
    assignment = max(files, key=lambda file: file.stat().st_size)
    hlo = assignment.with_name(assignment.name.removesuffix(suffix) + ".txt")
    return parse_buffers(
        assignment.read_text(errors="replace"), hlo.read_text(errors="replace"), argument_names, on_tpu
    )
