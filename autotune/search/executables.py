"""Executables as cache entries."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from autotune.devices.local import devices_of
from autotune.devices.target import Target
from autotune.errors import first_line
from autotune.store.entry import Entry

if TYPE_CHECKING:
    import jax

log = logging.getLogger(__name__)


def to_entry(executable: "jax.stages.Compiled", ids: Sequence[int], label: str, seconds: float) -> Entry | None:
    from jax.experimental import serialize_executable

    try:
        payload, inputs, outputs = serialize_executable.serialize(executable)
    except Exception as error:  # Host callbacks, for one, do not serialize.
        log.info("%s cannot be stored: %s", label, first_line(error))
        return None
    data = {"inputs": inputs.num_leaves, "outputs": outputs.num_leaves, "device_ids": list(ids)}
    return Entry("executable", label, seconds, data, payload)


def from_entry(entry: Entry, target: Target) -> "jax.stages.Compiled | None":
    import jax
    from jax.experimental import serialize_executable

    # Programs are flat, so two counts stand for the trees.
    inputs = jax.tree.structure(((0,) * entry.data["inputs"], {}))
    outputs = jax.tree.structure((0,) * entry.data["outputs"])
    by_id = {device.id: device for device in devices_of(target)}
    try:
        devices = [by_id[number] for number in entry.data["device_ids"]]
        return serialize_executable.deserialize_and_load(entry.payload, inputs, outputs, devices[0].client, devices)
    except Exception as error:
        log.info("%s does not load: %s", entry.label, first_line(error))
        return None
