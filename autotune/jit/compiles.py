"""Answering JAX's compiles from the cache."""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from autotune.devices.local import target_of
from autotune.devices.peaks import core_count
from autotune.devices.settings import compiler_settings
from autotune.devices.target import compiler_versions, installed_version
from autotune.errors import AutotuneError, first_line, printing_errors, warn
from autotune.jit import agreement, internals
from autotune.jit.internals import Compile
from autotune.store.cache import Cache
from autotune.store.entry import Entry, Key

wanted: contextvars.ContextVar[bool | None] = contextvars.ContextVar("wanted", default=None)
"""Whether this thread's compiles go through the cache. With None, `enable_cache` decides."""

_everywhere = threading.Event()
_installing = threading.Lock()
_FAILED = "The compile cache failed, and the program goes on without it"


@contextlib.contextmanager
def through_the_cache(cached: bool) -> Iterator[None]:
    token = wanted.set(cached)
    try:
        yield
    finally:
        wanted.reset(token)


def _key(request: Compile) -> Key:
    """JAX's key lacks jax's own version, the CPU's features and cores, and the memory limit that steers a compiler."""
    target, digests = target_of(request.devices), request.digests()
    # XLA splits a CPU's loops for the cores that it finds when it compiles.
    own = {"cores": core_count()} if target.platform == "cpu" else {"limit": target.limit}
    options = {name: str(value) for name, value in request.compile_options.env_option_overrides}
    parts = {
        "function": request.function,
        "program": digests["program"],
        "shapes": request.shapes(),
        "flags": {"digest": digests["flags"], **compiler_settings(), **options},
        "versions": compiler_versions(target.platform),
        "device": {"kind": target.kind, "count": len(request.devices), "topology": digests["topology"], **own},
    }
    return Key("executable", parts)


def _payload(key: Key) -> bytes:
    if not (entry := Cache().get(key)):
        raise AutotuneError(f"{key.parts['function']} has left the cache, and cannot be serialized; run this again.")
    return entry.payload


class _Lookup:
    """One compile. Nothing that goes wrong with the cache reaches the program."""

    def __init__(self, request: Compile) -> None:
        self._request, self._key, self._reason = request, _key(request), ""
        self._cache = Cache(background=True, uploading=request.processes[0] == request.backend.process_index())

    def _load(self) -> Any:
        with printing_errors(_FAILED):
            if not self._reason and (entry := self._cache.get(self._key)):
                try:
                    return self._request.load(entry.payload, functools.partial(_payload, self._key))
                except Exception as error:
                    self._reason = f"its entry does not load ({first_line(error)})"
        return None

    def _compile(self) -> Any:
        start, label = time.perf_counter(), self._request.function
        executable = self._request.run()
        seconds = time.perf_counter() - start
        with printing_errors(_FAILED):
            try:
                payload = self._request.serialize(executable)
            except Exception as error:
                self._reason = f"XLA cannot store it ({first_line(error)})"
            else:
                self._cache.put(self._key, Entry("executable", label, seconds, {}, payload))
            self._cache.compiled(self._key, label, seconds, self._reason)
        return executable

    def _with_other_processes(self, loaded: Any) -> Any:
        """It takes no lock, since a process that held one could be waiting for another that wants it."""
        request, agreed = self._request, False
        if request.backend.platform in agreement.COMPILE_TOGETHER:
            with printing_errors(_FAILED):
                agreed = agreement.all_have(self._key.parts["program"], loaded is not None, request.processes)
            if loaded is not None and not agreed:
                loaded, self._reason = None, "another process of the job has to compile it"
        return self._compile() if loaded is None else loaded

    def executable(self) -> Any:
        with contextlib.ExitStack() as stack:
            stack.callback(printing_errors(_FAILED)(self._cache.close))
            loaded = self._load()
            if len(self._request.processes) > 1:
                return self._with_other_processes(loaded)
            if loaded is None:
                with printing_errors(_FAILED):
                    stack.enter_context(self._cache.locks([self._key], "jit-"))
                loaded = self._load()
            return self._compile() if loaded is None else loaded


def _handle(request: Compile, as_jax_would: Callable[[], Any]) -> Any:
    if not (_everywhere.is_set() if (cached := wanted.get()) is None else cached):
        return as_jax_would()
    lookup = None
    with printing_errors(_FAILED):
        if obstacle := request.obstacle:
            Cache().passed_over(request.function, obstacle)
        else:
            lookup = _Lookup(request)
    with through_the_cache(False):  # A compile can call Python, which must not then wait for this thread's own lock.
        return lookup.executable() if lookup else as_jax_would()


@functools.cache
def _install() -> bool:
    if not (installed := internals.install(_handle)):
        warn(
            f"The cache does not know jax {installed_version('jax')}, so this program runs uncached; "
            f"upgrade autotune, or use jax {internals.TESTED[0]} to {internals.TESTED[-1]}."
        )
    return installed


def join_jax() -> bool:
    """Until `enable_cache` is called, only the compiles that are `wanted` go through the cache."""
    Cache()  # A setting that is wrong is an error now, and not a warning at each compile.
    with _installing:
        return _install()


def enable_cache() -> bool:
    """Send every later compile of this process through the cache, in place of JAX's own.

    It starts no backend, so it may come before `jax.distributed.initialize`. On a jax that it does not know, it warns
    and returns False.
    """
    import jax  # noqa: F401 - under `cache exec` this import enables the cache, which must not find the lock held

    _everywhere.set()
    return join_jax()
