"""The cache as the rest of the package sees it: a lookup that may miss, and a write that may not happen."""

import contextlib
import contextvars
import functools
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import platformdirs

from autotune.errors import first_line, warn
from autotune.sizes import parse_size
from autotune.store.disk import DEFAULT_LIMIT, FAILURES, Disk, Row, is_corruption
from autotune.store.entry import Entry, Key, decode, encode, flatten
from autotune.store.shared import shared_tier

T = TypeVar("T")
log = logging.getLogger(__name__)

publishing = contextvars.ContextVar("publishing", default=False)
"""While this is set, a local hit that the shared tier lacks is uploaded."""

_disk = functools.lru_cache(maxsize=4)(Disk)
_warned_of: set[Path] = set()


def cache_root() -> Path:
    return (
        Path(os.environ.get("AUTOTUNE_CACHE_DIR") or platformdirs.user_cache_dir("jax-autotune"))
        .expanduser()
        .absolute()
    )


def local_disk() -> Disk:
    limit = os.environ.get("AUTOTUNE_CACHE_SIZE")
    return _disk(cache_root(), "local", parse_size(limit, "AUTOTUNE_CACHE_SIZE") if limit else DEFAULT_LIMIT)


def read_tag(row: Row) -> dict[str, Any]:
    """An entry's kind, label and key parts, kept in the index so that listing reads no payload."""
    with contextlib.suppress(ValueError, TypeError):
        return {"kind": "?", "label": "?", "parts": {}} | json.loads(row.tag or "")
    return {"kind": "?", "label": "?", "parts": {}}


def explain_miss(disk: Disk, key: Key) -> str:
    wanted = flatten(key.parts)

    def differences(tag: dict[str, Any]) -> list[str]:
        names = sorted(wanted.keys() | tag["parts"].keys())
        pairs = ((name, wanted.get(name, "unset"), tag["parts"].get(name, "unset")) for name in names)
        return [f"{name} is {now}, not {before}" for name, now, before in pairs if now != before]

    others = [tag for tag in map(read_tag, reversed(disk.rows())) if tag["kind"] == key.kind]
    if not others:
        return "there is no entry of this kind yet"
    nearest = min(others, key=lambda tag: len(differences(tag)))
    return f"the nearest entry is {nearest['label']}; {'; '.join(differences(nearest)) or 'it was damaged'}"


class Cache:
    """The local tier, and the shared one behind it."""

    def __init__(self, enabled: bool = True) -> None:
        self._disk = local_disk() if enabled else None
        self._shared = shared_tier() if enabled else None
        self._unshared: dict[str, bytes] = {}
        self._missed: set[str] = set()
        self._saved: dict[str, float] = {}
        self._counts: Counter[str] = Counter()

    @property
    def enabled(self) -> bool:
        return bool(self._disk or self._shared)

    def get(self, key: Key) -> Entry | None:
        stored = self._attempt(lambda disk: disk.get(key.digest))
        again = key.digest in self._missed  # A second look, once another process has let go of the lock.
        if entry := decode(key.digest, stored):
            self._counts.update({"local_hits": 1, "local_misses": -again})
            if publishing.get() and self._shared and isinstance(stored, bytes) and self._shared.lacks(key.digest):
                self._shared.put(key.digest, stored)
        elif not again:
            self._missed.add(key.digest)
            self._counts["local_misses"] += 1
            entry = self._from_shared(key)
        if entry:
            self._saved[entry.label] = entry.seconds  # Figures and executable come from one compile.
            log.debug("cache hit: %s of %s", key.kind, entry.label)
        elif not again and log.isEnabledFor(logging.DEBUG) and self._disk:
            log.debug("cache miss for %s: %s", key.kind, self._attempt(lambda disk: explain_miss(disk, key)))
        return entry

    def _from_shared(self, key: Key) -> Entry | None:
        if not self._shared or key.kind == "timing":
            return None
        stored = self._shared.get(key.digest)
        entry = decode(key.digest, stored)
        self._counts["shared_hits" if entry else "shared_misses"] += 1
        if entry and stored:
            self._store(key, entry, stored)
        return entry

    def _store(self, key: Key, entry: Entry, stored: bytes) -> None:
        tag = json.dumps({"kind": entry.kind, "label": entry.label, "parts": flatten(key.parts)})
        self._attempt(lambda disk: disk.put(key.digest, stored, tag))

    def put(self, key: Key, entry: Entry) -> None:
        """An executable is shared only on closing, since the search may yet beat it. A timing holds only here."""
        stored = encode(key.digest, entry)
        self._store(key, entry, stored)
        if self._shared and key.kind == "executable":
            self._unshared[key.digest] = stored
        elif self._shared and key.kind != "timing":
            self._shared.put(key.digest, stored)

    def delete(self, key: Key) -> None:
        self._unshared.pop(key.digest, None)
        self._attempt(lambda disk: disk.delete(key.digest))

    def locks(self, keys: Sequence[Key]) -> contextlib.ExitStack:
        """Wait until no other process is making these entries, and keep others waiting in turn."""
        return self._attempt(lambda disk: disk.locks(key.digest for key in keys)) or contextlib.ExitStack()

    def share_executables(self) -> None:
        while self._shared and self._unshared:
            self._shared.put(*self._unshared.popitem())

    def close(self) -> None:
        """It can still be used afterwards."""
        self.share_executables()
        if self._counts:
            counts = {**self._counts, "seconds_saved": sum(self._saved.values())}
            self._attempt(lambda disk: disk.count(counts))
        self._counts.clear()
        self._missed.clear()
        self._saved.clear()

    def _attempt(self, action: Callable[[Disk], T]) -> T | None:
        disk = self._disk
        if disk is None:
            return None
        try:
            try:
                return action(disk)
            except FAILURES as error:
                if not is_corruption(error):
                    raise
                disk.destroy()
                result = action(disk)
                warn(f"The index of the cache in {disk.root} was damaged, so the cache starts afresh.")
                return result
        except FAILURES as error:
            self._disk = None
            if disk.root not in _warned_of:
                _warned_of.add(disk.root)
                warn(
                    f"Cannot use the cache in {disk.root} ({first_line(error)}), so nothing is kept; "
                    "set AUTOTUNE_CACHE_DIR to a folder of your own, or pass --no-cache."
                )
            return None
