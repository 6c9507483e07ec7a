"""`cached_jit`: the compile cache for any function."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from autotune.devices.local import local_devices
from autotune.devices.resolve import Hardware
from autotune.devices.settings import compiler_settings
from autotune.errors import AutotuneError
from autotune.search.probe import Prober
from autotune.workloads.function import nnx_graph
from autotune.workloads.function.arguments import Leaf, Split, Static, split
from autotune.workloads.function.placement import ambient_mesh
from autotune.workloads.function.program import FunctionProgram
from autotune.workloads.function.traced import JitOptions, TracedFunction, pure_inputs
from autotune.workloads.function.workload import target_for

P = ParamSpec("P")
R = TypeVar("R")


def _signature(values: Sequence[Any], rest: Split) -> tuple[Any, ...]:
    """Differs wherever two calls need different executables."""
    types = tuple((a.shape, a.dtype, a.weak_type, a.sharding if a.committed else None) for a in map(Leaf.of, values))
    kinds = tuple(type(each.value if isinstance(each, Static) else each) for each in rest.static)  # 1 equals 1.0.
    # Any of JAX's settings may change a trace, and the default device is one of them.
    ambient = tuple(map(str, jax.config.values.values())), ambient_mesh(), jax.sharding.get_abstract_mesh()
    signature = rest, kinds, types, ambient, tuple(compiler_settings().items())
    try:
        hash(signature)
    except TypeError as error:
        raise AutotuneError(f"Static arguments must be hashable ({error}); use tuples and frozen classes.") from error
    return signature


def signature_of(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: JitOptions
) -> tuple[Any, list[Any]]:
    """Of a call, with its traced values. It is made within `nnx_graph.updating`."""
    own, *given = pure_inputs(fn, args, kwargs, options)
    (own_values, own_rest), (values, rest) = split(own), split(given)
    values = [*own_values, *values]
    return (own_rest.structure, _signature(values, rest)), values  # A module's mode is in its structure.


def cached_jit(
    fn: Callable[P, R],
    *,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    in_shardings: Any = None,
    out_shardings: Any = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Callable[P, R]:
    """Like `jax.jit`, but each set of shapes is compiled once for all processes that share the cache."""
    options = JitOptions(donate_argnums, static_argnums, in_shardings, out_shardings, compiler_options or {})
    ready: dict[Any, tuple[TracedFunction, jax.stages.Compiled]] = {}
    preparing = threading.Lock()

    def prepare(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[TracedFunction, jax.stages.Compiled]:
        local_devices()
        function = TracedFunction(fn, lambda: args, options, kwargs)
        target = target_for(function, Hardware())
        with Prober(target) as prober:
            [executable] = prober.executables([FunctionProgram(function, target, function.name, counts_scratch=False)])
        return function, executable

    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((fn, args, kwargs))):
            return fn(*args, **kwargs)  # Inside another transformation it becomes part of that program.
        with nnx_graph.updating():
            signature, values = signature_of(fn, args, kwargs, options)
            with preparing:
                if signature not in ready:
                    ready[signature] = prepare(args, kwargs)
            function, executable = ready[signature]
            return function.run(executable, values)

    return call
