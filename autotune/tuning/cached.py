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
from autotune.tuning.arguments import Leaf, Static, hide_static, split
from autotune.tuning.function import FunctionProgram, JitOptions, TracedFunction
from autotune.tuning.probe import Prober
from autotune.tuning.tune import target_for

P = ParamSpec("P")
R = TypeVar("R")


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
            return function, prober.executable(FunctionProgram(function, target, function.name))

    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        values, rest = split((hide_static(args, static_argnums), kwargs))
        if any(isinstance(value, jax.core.Tracer) for value in values):
            return fn(*args, **kwargs)  # Inside another transformation it becomes part of that program.
        types = tuple((leaf.shape, leaf.dtype, leaf.weak_type, leaf.sharding) for leaf in map(Leaf.of, values))
        kinds = tuple(type(each.value if isinstance(each, Static) else each) for each in rest.static)  # 1 equals 1.0.
        signature = rest, kinds, types, tuple(compiler_settings().items())
        try:
            hash(signature)
        except TypeError as error:
            raise AutotuneError(
                f"Static arguments must be hashable ({error}); use tuples and frozen classes."
            ) from error
        with preparing:
            if signature not in ready:
                ready[signature] = prepare(args, kwargs)
        function, executable = ready[signature]
        return function.run(executable, values)

    return call
