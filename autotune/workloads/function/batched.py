"""`batched`: a function over any number of rows, run in the largest chunks that fit."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from autotune.devices.resolve import Device, Hardware, Size
from autotune.errors import AutotuneError
from autotune.search.program import Memory
from autotune.search.session import OnProgress, Session, size_range
from autotune.workloads.function import nnx_graph
from autotune.workloads.function.arguments import is_array, positions
from autotune.workloads.function.cached import signature_of
from autotune.workloads.function.program import FunctionProgram
from autotune.workloads.function.rows import count_rows
from autotune.workloads.function.traced import JitOptions, TracedFunction
from autotune.workloads.function.workload import FunctionWorkload

_INDEPENDENT = "batched takes a function whose results have a row for each row that it is given, and nothing else"


class _Chunk(jax.ShapeDtypeStruct):
    """Stands for some rows of an array."""


def _with_rows(args: Sequence[Any], numbers: set[int], rows: int) -> tuple[Any, ...]:
    def chunk(array: Any) -> _Chunk:
        return _Chunk((rows, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True))

    return tuple(jax.tree.map(chunk, arg) if number in numbers else arg for number, arg in enumerate(args))


class _Chunks(FunctionWorkload):
    numbers: set[int]

    def total(self, size: int, memories: Mapping[FunctionProgram, Memory]) -> Memory:
        """While one chunk runs, the next one's rows arrive and the last one's results leave."""
        memory, function = super().total(size, memories), self.program(size).function
        rows = (leaf for leaf, at in zip(function.leaves, function.argument_numbers, strict=True) if at in self.numbers)
        arguments = memory.arguments + sum(leaf.device_bytes for leaf in rows)
        return replace(memory, arguments=arguments, outputs=2 * memory.outputs)

    def check_results(self) -> None:
        sizes = 2 * self.step, 3 * self.step
        one, other = (self.program(size).function for size in sizes)
        if one.updated_count:
            raise AutotuneError(
                f"{self.name} updates a module, so its rows are not independent; call its eval() first."
            )
        if not one.outputs or one.output_names != other.output_names:
            raise AutotuneError(f"The result of {self.name} has no row axis; {_INDEPENDENT}.")
        for name, few, more in zip(one.output_names, one.outputs, other.outputs, strict=True):
            if (*few.shape[:1], *more.shape[:1]) != sizes or few.shape[1:] != more.shape[1:]:
                raise AutotuneError(
                    f"The output of {self.name} has no row axis of its own: {name} has shape {list(more.shape)} for "
                    f"{sizes[1]} rows; {_INDEPENDENT}."
                )


@dataclass(frozen=True)
class _Ready:
    function: TracedFunction
    executable: jax.stages.Compiled
    rows: int
    required_bytes: int
    largest: bool
    """False where it is smaller than could be, since no call has had more rows."""

    def run(self, values: Sequence[Any], arrays: Sequence[np.ndarray], count: int) -> Any:
        """`values` are the call's, with a `_Chunk` for each of the arrays."""
        values, shardings = [*self.function.hoisted, *values], self.executable.input_shardings[0]
        chunked = dict(zip((at for at, each in enumerate(values) if isinstance(each, _Chunk)), arrays, strict=True))
        placed = [None if at in chunked else jax.device_put(each, shardings[at]) for at, each in enumerate(values)]
        results = [np.empty((count, *each.shape[1:]), each.dtype) for each in self.function.outputs]

        def send(start: int) -> list[Any]:
            """A short chunk repeats its own rows, which the function is known to take."""
            inputs, stop = list(placed), start + self.rows
            for at, array in chunked.items():
                rows = array[start:stop] if stop <= count else array[start + np.arange(self.rows) % (count - start)]
                inputs[at] = jax.device_put(rows, shardings[at])
            return inputs

        def receive(start: int, outputs: Sequence[jax.Array]) -> None:
            for result, output in zip(results, outputs, strict=False):
                result[start : start + self.rows] = np.asarray(output)[: count - start]

        last: tuple[int, Sequence[jax.Array]] = 0, ()
        for start in range(0, count, self.rows):
            inputs = send(start)
            jax.block_until_ready(last[1])  # Else two chunks could hold their temporaries at once.
            outputs = self.executable(*inputs)
            del inputs
            for output in outputs:
                output.copy_to_host_async()
            receive(*last)
            last = start, outputs
        receive(*last)
        return self.function.result.join(results)


class Batched:
    """Call it as the function. Its figures are of the latest call."""

    batch_size: int = 0
    """The rows of a chunk."""
    required_bytes: int = 0
    compiles: int = 0

    def __init__(
        self,
        fn: Callable[..., Any],
        batch_argnums: int | Sequence[int],
        options: JitOptions,
        hardware: Hardware,
        sizes: tuple[int, int],
        open_session: Callable[..., Session],
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._numbers, self._options = fn, batch_argnums, options
        self._hardware, self._sizes, self._open_session = hardware, sizes, open_session
        self._ready: dict[Any, list[_Ready]] = {}
        self._lock = threading.Lock()  # The budget is for one call at a time.

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any], numbers: set[int], count: int) -> _Ready:
        (cap, step), make_args = self._sizes, functools.partial(_with_rows, args, numbers)
        workload = _Chunks(self._fn, make_args, self._options, self._hardware, step, kwargs)
        workload.numbers, step = numbers, workload.step
        workload.check_results()
        enough = step << ((count - 1) // step).bit_length()
        with self._open_session(workload.target, workload.budget) as session:
            answer = session.largest(workload, workload.cap(min(cap, enough)), step)
            workload.warn_of_notes(session.need(workload, answer.size).memory)
            [executable] = session.prober.executables(workload.programs(answer.size))
        self.compiles += session.compiles
        return _Ready(
            workload.program(answer.size).function, executable, answer.size, answer.required, answer.size < enough
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        numbers = positions("batch_argnums", self._numbers, len(args))
        given = jax.tree.leaves_with_path({number: args[number] for number in numbers})
        shapes = {f"args{jax.tree_util.keystr(path)}": leaf.shape if is_array(leaf) else () for path, leaf in given}
        count = count_rows(shapes, "name the arguments that have rows in batch_argnums")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            raise AutotuneError("A batched function runs from the host; inside jit or grad, call the function itself.")
        with self._lock:
            self.compiles = 0
            with nnx_graph.updating():
                signature, values = signature_of(self._fn, _with_rows(args, numbers, 1), kwargs, self._options)
            made = self._ready.setdefault(signature, [])
            if not (ready := next((each for each in made if each.largest or each.rows >= count), None)):
                made.append(ready := self._prepare(args, kwargs, numbers, count))
            self.batch_size, self.required_bytes = ready.rows, ready.required_bytes
            return ready.run(values, [np.asarray(leaf) for _, leaf in given], count)


def batched(
    fn: Callable[..., Any],
    *,
    batch_argnums: int | Sequence[int] = -1,
    memory: Size | None = None,
    headroom: Size | None = None,
    device: Device | None = None,
    max_batch_size: int | None = None,
    multiple_of: int = 1,
    static_argnums: int | Sequence[int] = (),
    in_shardings: Any = None,
    out_shardings: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
    cache: bool = True,
    progress: OnProgress | None = None,
) -> Batched:
    """`fn` over any number of rows in host memory, with NumPy results. Its rows must be independent of each other."""
    if not callable(fn):
        raise AutotuneError(f"batched takes a function, not {fn!r:.60}.")
    hardware = Hardware(device, memory, headroom)
    hardware.require_local("A batched function runs")
    options = JitOptions((), static_argnums, in_shardings, out_shardings, compiler_options or {})
    open_session = functools.partial(Session, cache=cache, progress=progress)
    return Batched(fn, batch_argnums, options, hardware, size_range(max_batch_size, multiple_of), open_session)
