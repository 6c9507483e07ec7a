"""Executables that were compiled for a named GPU on a machine without one, and their use on such a card."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune.devices.deviceless import compute_capability
from autotune.devices.local import devices_of
from autotune.devices.target import Target
from autotune.errors import AutotuneError, is_switched_on
from autotune.search import executables
from autotune.search.compiler import Outcome
from autotune.search.program import Program, read_memory
from autotune.store.entry import Entry, Key

if TYPE_CHECKING:
    import jax

log = logging.getLogger(__name__)

KIND = "cross-compiled"
BATCH = "cross-compiled batch"
"""The kind of entry that says which size a search found there."""
VARIABLE = "AUTOTUNE_USE_CROSS_COMPILED"


def is_wanted(target: Target) -> bool:
    return target.is_local and is_switched_on(VARIABLE)


def key_of(parts: Mapping[str, Any], target: Target, kind: str) -> Key:
    """From any key's parts, without what differs between the two machines: the driver, the limit, the assembler."""
    versions = {name: version for name, version in parts["versions"].items() if name.startswith("jax")}
    card = {"kind": target.name if target.is_local else target.kind, "count": target.count}
    return Key(kind, {**parts, "versions": versions, "device": card})


def to_entry(outcome: Outcome, target: Target, label: str) -> Entry:
    assert outcome.stored and outcome.memory and target.topology
    capability = "{}.{}".format(*compute_capability(target.topology["target_config"]))
    data = outcome.stored.data | {"compute_capability": capability, "required_bytes": outcome.memory.required}
    return replace(outcome.stored, kind=KIND, label=label, data=data)


def _capability(device: "jax.Device") -> str:
    return str(getattr(device, "compute_capability", "")).rstrip("af")


def load(entry: Entry, program: Program, target: Target) -> Outcome | None:
    """With the loaded executable's own plan. None on any doubt; XLA itself refuses libraries that are too old."""
    devices = devices_of(target)
    if {*map(_capability, devices)} != {entry.data["compute_capability"]}:
        doubt = "the card has another compute capability"
    elif list(target.ids) != entry.data["device_ids"]:
        doubt = "it is for the first cards"
    elif not (executable := executables.from_entry(entry, target)):
        doubt = "it does not load"
    else:
        try:
            memory = read_memory(executable.memory_analysis(), program)
        except (AutotuneError, RuntimeError):
            memory = None
        if memory and memory.required <= entry.data["required_bytes"]:
            return Outcome(memory, "", entry.seconds, executable=executable)
        doubt = "its plan is missing, or larger than when it was compiled"
    log.info("%s is not used: %s", entry.label, doubt)
    return None
