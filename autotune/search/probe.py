"""Asking the compiler about programs on one target, through the cache."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Self

from autotune.devices.local import devices_of
from autotune.devices.settings import compiler_settings
from autotune.devices.target import Target, compiler_versions
from autotune.errors import AutotuneError, NothingFitsError
from autotune.search import cross, executables
from autotune.search.compiler import Outcome, compile_programs
from autotune.search.program import Buffer, Memory, Program
from autotune.search.scratch import Scratch
from autotune.search.worker import Worker
from autotune.store.cache import Cache
from autotune.store.entry import Entry, Key

if TYPE_CHECKING:
    import jax

# Raise this when the way of compiling, or of reading the compiler's figures, changes.
METHOD = 3


def _to_data(outcome: Outcome) -> dict[str, Any]:
    memory = outcome.memory and asdict(outcome.memory)
    return {"memory": memory, "refusal": outcome.refusal, "buffers": list(map(asdict, outcome.buffers))}


def _from_entry(entry: Entry) -> Outcome:
    if memory := entry.data["memory"]:
        memory = Memory(**memory | {"scratch": Scratch(**{name: tuple(v) for name, v in memory["scratch"].items()})})
    buffers = tuple(Buffer(**buffer) for buffer in entry.data["buffers"])
    return Outcome(memory, entry.data["refusal"], entry.seconds, buffers)


class Prober:
    def __init__(self, target: Target, cache: bool = True) -> None:
        self.target = target
        self.compiles = 0
        self._cache = Cache(cache)
        self._worker: Worker | None = None
        self._seen: dict[str, Outcome] = {}
        self._made: dict[str, jax.stages.Compiled] = {}
        self._loaded: dict[str, jax.stages.Compiled] = {}
        self._borrows = cross.is_wanted(target)
        self._borrowed: set[Program] = set()
        """Those whose figures and executable come from a compile with no device."""
        self._environment = {
            "method": METHOD,
            "python": sys.version_info[:2],
            "versions": compiler_versions(target.platform),
            "settings": compiler_settings(),
            "device": {name: value for name, value in asdict(target).items() if name != "name"},
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
        self._cache.close()

    def _parts(self, program: Program) -> dict[str, Any]:
        return {"program": program.identity(), "options": dict(program.compiler_options), **self._environment}

    def _key(self, kind: str, program: Program) -> Key:
        if kind in (cross.KIND, cross.BATCH):
            return cross.key_of(self._parts(program), self.target, kind)
        return Key(kind, self._parts(program) | ({"labels": program.labels()} if kind == "buffers" else {}))

    def _label(self, program: Program) -> str:
        return f"{program.label} on {self.target}"

    def _known(self, key: Key) -> Outcome | None:
        if key.digest not in self._seen and (entry := self._cache.get(key)):
            self._seen[key.digest] = _from_entry(entry)
        return self._seen.get(key.digest)

    def _record(self, kind: str, program: Program, outcome: Outcome) -> None:
        key, entry = self._key(kind, program), Entry(kind, self._label(program), outcome.seconds, _to_data(outcome))
        self._seen[key.digest] = _from_entry(entry)
        # On a real device a refusal may only mean that memory was short at that moment.
        if outcome.memory or not self.target.is_local:
            self._cache.put(key, entry)

    def _compile(self, programs: Sequence[Program], made: str) -> list[Outcome]:
        """`made` is the kind of entry that was missed."""
        if not programs:
            return []
        with_buffers = made == "buffers"
        self.compiles += len(programs)
        if self.target.is_local:
            outcomes = compile_programs(programs, devices_of(self.target), with_buffers)
        else:
            self._worker = self._worker or Worker(self.target)
            outcomes = self._worker.compile([each.portable() for each in programs], with_buffers, made == cross.KIND)
        for program, outcome in zip(programs, outcomes, strict=True):
            if made != cross.KIND:
                self._record("figures", program, outcome)
            self._cache.compiled(self._key(made, program), self._label(program), outcome.seconds)
        return outcomes

    def _keep(self, program: Program, outcome: Outcome) -> None:
        assert outcome.executable is not None
        key = self._key("executable", program)
        self._made[key.digest] = outcome.executable
        if self._cache.enabled and (
            entry := executables.to_entry(outcome.executable, self.target.ids, self._label(program), outcome.seconds)
        ):
            self._cache.put(key, entry)

    @contextlib.contextmanager
    def _making(self, programs: Sequence[Program], is_done: Callable[[Program], object]) -> Iterator[list[Program]]:
        """The programs that are left for this process to compile, while others that want them wait."""
        missing = [program for program in programs if not is_done(program)]
        locks = [self._key("figures", program) for program in missing]
        with self._cache.locks(locks) if missing else contextlib.nullcontext():
            yield [program for program in missing if not is_done(program)]

    def probe(self, programs: Sequence[Program], keep_within: int = 0) -> list[Outcome]:
        """The figures of each program. Any that is compiled and needs at most `keep_within` bytes is kept."""
        with self._making(
            programs, lambda each: self._known(self._key("figures", each)) or self._borrow(each)
        ) as wanted:
            for program, outcome in zip(wanted, self._compile(wanted, "figures"), strict=True):
                if outcome.executable and (outcome.required or 0) <= keep_within:
                    self._keep(program, outcome)
        return [self._seen[self._key("figures", program).digest] for program in programs]

    def _borrow(self, program: Program) -> bool:
        entry = self._cache.get(self._key(cross.KIND, program)) if self._borrows else None
        if entry and (outcome := cross.load(entry, program, self.target)) and outcome.executable:
            self._seen[self._key("figures", program).digest] = outcome
            self._loaded[self._key("executable", program).digest] = outcome.executable
            self._borrowed.add(program)
        return program in self._borrowed

    def give_back(self, programs: Iterable[Program]) -> bool:
        """Where any of them is cross-compiled: forget those, and borrow no more."""
        returned = self._borrowed.intersection(programs) if self._borrowed else set()
        for program in returned:
            del self._seen[self._key("figures", program).digest], self._loaded[self._key("executable", program).digest]
        self._borrowed -= returned
        self._borrows &= not returned
        return bool(returned)

    def cross_compile(self, programs: Sequence[Program]) -> None:
        """See that the cache has executables for a card like the described one."""
        with self._making(programs, lambda program: self._cache.get(self._key(cross.KIND, program))) as wanted:
            for program, outcome in zip(wanted, self._compile(wanted, cross.KIND), strict=True):
                if not outcome.stored:
                    raise AutotuneError(f"{program.label} cannot be stored with no card; run this on the card.")
                entry = cross.to_entry(outcome, self.target, self._label(program))
                self._cache.put(self._key(cross.KIND, program), entry)

    def note_cross_batch(self, program: Program, batch: int) -> None:
        """`program` stands for its workload."""
        self._cache.put(self._key(cross.BATCH, program), Entry(cross.BATCH, self._label(program), 0, {"batch": batch}))

    def cross_batch(self, program: Program) -> int | None:
        entry = self._cache.get(self._key(cross.BATCH, program)) if self._borrows else None
        return entry.data["batch"] if entry else None

    def discard(self, programs: Iterable[Program]) -> None:
        """Drop their executables, where it was this prober that made them."""
        for key in (self._key("executable", program) for program in programs):
            if self._made.pop(key.digest, None):
                self._cache.delete(key)

    def inspect(self, programs: Sequence[Program]) -> list[Outcome]:
        """Each program's figures with its largest buffers."""
        with self._making(programs, lambda program: self._known(self._key("buffers", program))) as wanted:
            outcomes = self._compile(wanted, "buffers")
            for program, outcome in zip(wanted, outcomes, strict=True):
                self._record("buffers", program, outcome)
        return [self._seen[self._key("buffers", program).digest] for program in programs]

    def timing(self, programs: Sequence[Program], conditions: Mapping[str, Any], measure: Callable[[], float]) -> float:
        """A measurement of running programs, made once on this machine."""
        key = Key("timing", {"programs": [self._key("executable", each).digest for each in programs], **conditions})
        if not (entry := self._cache.get(key)):
            self._cache.put(key, entry := Entry("timing", self._label(programs[-1]), 0, {"value": measure()}))
        return entry.data["value"]

    def _make(self, programs: Sequence[Program], is_there: Callable[[Key], object]) -> None:
        if not self.target.is_local:
            raise AutotuneError(
                f"This was sized for {self.target.name}, which is only described; drop --device to run."
            )

        def is_done(program: Program) -> object:
            key = self._key("executable", program)
            return key.digest in self._made or key.digest in self._loaded or is_there(key)

        with self._making(programs, is_done) as wanted:
            for program, outcome in zip(wanted, self._compile(wanted, "executable"), strict=True):
                if outcome.executable is None:
                    raise NothingFitsError(
                        f"The compiler refuses {program.label} ({outcome.refusal}); use a smaller batch."
                    )
                self._keep(program, outcome)
            self._cache.share_executables()

    def store(self, programs: Sequence[Program]) -> None:
        """See that the cache has their executables. Where it does, JAX is not imported."""
        if self._cache.enabled:
            self._make(programs, self._cache.get)

    def _load(self, key: Key) -> bool:
        entry = None if key.digest in self._loaded else self._cache.get(key)
        if entry and (executable := executables.from_entry(entry, self.target)):
            self._loaded[key.digest] = executable
        return key.digest in self._loaded

    def executables(self, programs: Sequence[Program]) -> "list[jax.stages.Compiled]":
        self._make(programs, self._load)
        ready = self._loaded | self._made
        return [ready[self._key("executable", program).digest] for program in programs]
