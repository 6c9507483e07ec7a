"""A user's function as a program: traced, with its weights as arguments, and keyed by its lowered text."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from autotune.devices.local import devices_of
from autotune.devices.target import Target
from autotune.errors import AutotuneError, first_line
from autotune.sizes import KIB
from autotune.tuning.arguments import Leaf, Split, Static, describe, hide_static, positions, split
from autotune.tuning.placement import ExportedProgram, Placement

# Closed-over arrays above this size become arguments, so that they are counted, and never stored or compiled in.
_LARGEST_CONSTANT = 4 * KIB


@dataclass(frozen=True)
class JitOptions:
    donate_argnums: int | Sequence[int] = ()
    static_argnums: int | Sequence[int] = ()
    in_shardings: Any = None
    out_shardings: Any = None
    compiler_options: Mapping[str, Any] = field(default_factory=dict)


def _per_leaf(name: str, prefix: Any, tree: Any) -> list[Any]:
    """A prefix tree of shardings, spread over the leaves of `tree`."""
    spread: list[Any] = []

    def visit(sharding: Any, subtree: Any) -> None:
        spread.extend([sharding] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(visit, prefix, tree, is_leaf=lambda node: node is None)
    except ValueError as error:
        raise AutotuneError(f"{name} must mirror the values it places ({first_line(error)}).") from error
    return spread


def _constants(jaxpr: Any) -> Iterator[Any]:
    """Every array built into a jaxpr, at any depth."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (var.val for var in equation.invars if hasattr(var, "val") and var.aval.shape)
        for parameter in equation.params.values():
            for inner in parameter if isinstance(parameter, tuple | list) else [parameter]:
                if hasattr(inner, "eqns"):
                    yield from _constants(inner)


def _donated_by_inner_jit(jaxpr: Any) -> list[bool]:
    """A function that is already jitted keeps its donations, which JAX would drop inside another `jit`."""
    calls = [equation for equation in jaxpr.eqns if "donated_invars" in equation.params]
    donated = {
        id(var) for call in calls for var, flag in zip(call.invars, call.params["donated_invars"], strict=False) if flag
    }
    return [id(var) in donated for var in jaxpr.invars[len(jaxpr.invars) - len(jaxpr.in_avals) :]]


class TracedFunction:
    """`fn` traced at one set of shapes. The program's arguments are `bound`, then the traced leaves of the call."""

    def __init__(
        self,
        fn: Callable[..., Any],
        make_args: Callable[[], Sequence[Any]],
        options: JitOptions,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = getattr(fn, "__name__", type(fn).__name__)
        self.options = options
        own_values, own = split(fn)
        leaves, self._call = describe(lambda: (hide_static(make_args(), options.static_argnums), kwargs or {}))
        args, named = self._call.join(leaves)
        if options.in_shardings is not None:
            dynamic = tuple(None if isinstance(arg, Static) else arg for arg in args)
            given = options.in_shardings
            if isinstance(given, tuple | list):  # As in `jax.jit`, static arguments have no entry.
                rest = iter(given)
                given = tuple(None if isinstance(arg, Static) else next(rest, None) for arg in args)
            whole = dynamic, named
            spread = zip(jax.tree.leaves(whole), _per_leaf("in_shardings", (given, None), whole), strict=True)
            leaves = [replace(leaf, sharding=to or leaf.sharding) for leaf, to in spread if isinstance(leaf, Leaf)]
        self._call_leaves = leaves
        leaves = [*map(Leaf.of, own_values), *leaves]
        self._result: Split
        self._out_shardings: list[Any]

        def program(*values: Any) -> tuple[Any, ...]:
            given, keywords = self._call.join(values[len(own_values) :])
            shown = (arg.value if isinstance(arg, Static) else arg for arg in given)
            result = own.join(values[: len(own_values)])(*shown, **keywords)
            outputs, self._result = split(result)
            self._out_shardings = self._result.pick(_per_leaf("out_shardings", options.out_shardings, result))
            return tuple(outputs)

        closed = jax.jit(program).trace(*Placement.of(leaves).abstract_arguments(None)).jaxpr
        large = [Leaf.of(value).device_bytes > _LARGEST_CONSTANT for value in closed.consts]
        hoisted = [value for value, flag in zip(closed.consts, large, strict=True) if flag]
        self._closed, self._large = closed, large
        self.bound = [*hoisted, *own_values]
        self.leaves = [*map(Leaf.of, hoisted), *leaves]

        donated = positions("donate_argnums", options.donate_argnums, len(args))
        paths = [path for path, leaf in jax.tree.leaves_with_path(args) if isinstance(leaf, Leaf)]
        inner = _donated_by_inner_jit(closed)[len(own_values) :]
        donate = [len(self.bound) + n for n, path in enumerate(paths) if path[0].idx in donated or inner[n]]
        self.placement = Placement.of(self.leaves, self._out_shardings, donate)
        own_paths = own.pick(path for path, _ in jax.tree.leaves_with_path(fn))
        self.argument_names = [
            *["closed over"] * len(hoisted),
            *(f"fn{jax.tree_util.keystr(path)}" for path in own_paths),
            *(f"args{jax.tree_util.keystr(path)}" for path in paths),
            *["keyword argument"] * (len(self._call_leaves) - len(paths)),
        ]
        hoisted_ids = set(map(id, hoisted))
        self.constants = list({id(c): c for c in _constants(closed) if id(c) not in hoisted_ids}.values())

    def flat_function(self) -> Callable[..., tuple[Any, ...]]:
        closed, large = self._closed, self._large

        def program(*values: Any) -> tuple[Any, ...]:
            rest = iter(values)
            constants = [next(rest) if flag else value for value, flag in zip(closed.consts, large, strict=True)]
            return tuple(jax.core.eval_jaxpr(closed.jaxpr, constants, *rest))

        return program

    def call(self, executable: Callable[..., Any], args: Sequence[Any]) -> Any:
        values, rest = split((hide_static(args, self.options.static_argnums), {}))
        if rest != self._call:
            raise AutotuneError(
                f"These arguments differ in structure or in a static value from those that {self.name} was tuned "
                "with; pass what make_args describes."
            )
        for name, value, leaf in zip(self.argument_names[len(self.bound) :], values, self._call_leaves, strict=True):
            if (got := Leaf.of(value)).shape != leaf.shape or got.dtype != leaf.dtype:
                raise AutotuneError(
                    f"{name} is {got.dtype}{list(got.shape)} but {self.name} was compiled for "
                    f"{leaf.dtype}{list(leaf.shape)}; pad or cast it."
                )
        return self.run(executable, values)

    def run(self, executable: Callable[..., Any], values: Sequence[Any]) -> Any:
        return self._result.join(executable(*self.bound, *values))

    def devices(self) -> "list[jax.Device] | None":
        """The devices that the arguments ask for, if they name any."""
        shardings = [*(leaf.sharding for leaf in self.leaves), *self._out_shardings]
        meshes = [each.mesh for each in shardings if isinstance(each, NamedSharding)]
        for mesh in meshes:
            if isinstance(mesh, jax.sharding.Mesh):
                return list(mesh.devices.flat)
        single = (list(each.device_set) for each in shardings if each and not meshes)
        return next(single, None)

    def loaded_bytes(self, platform: str) -> int:
        on_device = [leaf for leaf in self.leaves if leaf.loaded is not None]
        here = [leaf for leaf in on_device if next(iter(leaf.sharding.device_set)).platform == platform]
        return sum({leaf.loaded: leaf.device_bytes for leaf in here}.values())


def _digest(value: Any) -> str:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()


@dataclass(frozen=True, eq=False)
class FunctionProgram:
    function: TracedFunction
    target: Target
    label: str

    @property
    def argument_names(self) -> Sequence[str]:
        return self.function.argument_names

    @property
    def argument_bytes(self) -> int:
        return sum(leaf.device_bytes for leaf in self.function.leaves)

    @property
    def constant_bytes(self) -> int:
        return sum(Leaf.of(value).device_bytes for value in self.function.constants)

    @property
    def compiler_options(self) -> Mapping[str, Any]:
        return self.function.options.compiler_options

    @property
    def _platform(self) -> str:
        return "cuda" if self.target.platform == "gpu" else self.target.platform

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        """Lowering before every load also starts LAPACK, without which a stored CPU executable that uses it crashes."""
        placement, flat = self.function.placement, self.function.flat_function()
        if self.target.is_local:
            return placement.lower(flat, devices_of(self.target))
        traced = placement.jit(flat, None).trace(*placement.abstract_arguments(None))
        return traced.lower(lowering_platforms=(self._platform,))

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        # Newer versions of JAX leave the values of constants out of the text, yet store them with the executable.
        constants = hashlib.sha256("".join(map(_digest, self.function.constants)).encode()).hexdigest()
        return {"text": hashlib.sha256(self._lowered.as_text().encode()).hexdigest(), "closed-over values": constants}

    def identity(self) -> Mapping[str, Any]:
        return self._identity

    def lower(self, devices: Sequence[jax.Device]) -> jax.stages.Lowered:
        return self._lowered

    def portable(self) -> ExportedProgram:
        return ExportedProgram.of(self, self.function.flat_function(), self.function.placement, self._platform)
