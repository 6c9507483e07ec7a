"""A model with its weights on this machine's devices."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autotune.checkpoints.base import Checkpoint
from autotune.checkpoints.locate import locate
from autotune.devices.local import devices_of
from autotune.devices.resolve import Hardware
from autotune.devices.target import Target
from autotune.errors import AutotuneError, is_out_of_memory
from autotune.families.config import make_spec
from autotune.model.spec import ModelSpec
from autotune.sizes import format_size

if TYPE_CHECKING:
    from autotune.checkpoints.reader import WeightReader
    from autotune.model.decoder import Weights


@dataclass(frozen=True, eq=False)
class Model:
    """What `load` returns. Pass it in place of a name, to `estimate`, `measure`, `generate` or `export`."""

    name: str
    _checkpoint: Checkpoint = field(repr=False)
    _target: Target = field(repr=False)
    _spec: ModelSpec = field(repr=False)
    _weights: "Weights" = field(repr=False)


def load_weights(reader: "WeightReader", spec: ModelSpec, target: Target) -> "Weights":
    from autotune.model.placement import place_weights

    try:
        return place_weights(spec, devices_of(target), reader.assemble)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise AutotuneError(
            f"{target.name} ran out of memory for the {format_size(spec.weight_bytes)} of weights; "
            "free some, or use --weights int8 or --tp."
        ) from None


def load(
    model: str | os.PathLike[str],
    *,
    dtype: object = None,
    weights: str | None = None,
    tp: int = 1,
    device: str | None = None,
) -> Model:
    """Load a model's weights, each array straight into its shards."""
    from autotune.checkpoints.reader import WeightReader

    hardware = Hardware(device)
    hardware.require_local("Weights are loaded")
    checkpoint = locate(model).current()
    spec = make_spec(checkpoint.config, dtype, weights).split(tp)
    target = hardware.target(spec.storage.shards)
    return Model(checkpoint.name, checkpoint, target, spec, load_weights(WeightReader(checkpoint, spec), spec, target))
