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
from autotune.lm.blueprint import Blueprint, make_blueprint
from autotune.lm.weights import weight_bytes
from autotune.sizes import format_size

if TYPE_CHECKING:
    from autotune.checkpoints.reader import WeightReader
    from autotune.lm.decoder import Decoder


@dataclass(frozen=True, eq=False)
class Model:
    """What `load` returns. Pass it in place of a name, to `estimate`, `measure`, `generate` or `export`."""

    name: str
    _checkpoint: Checkpoint = field(repr=False)
    _target: Target = field(repr=False)
    _decoder: "Decoder" = field(repr=False)


def load_decoder(reader: "WeightReader", plan: Blueprint, target: Target) -> "Decoder":
    from autotune.lm.layout import place_decoder

    try:
        return place_decoder(plan, devices_of(target), reader.assemble)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise AutotuneError(
            f"{target.name} ran out of memory for the {format_size(weight_bytes(plan))} of weights; "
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
    plan = make_blueprint(checkpoint.config, dtype, weights).split(tp)
    target = hardware.target(plan.shards)
    return Model(checkpoint.name, checkpoint, target, load_decoder(WeightReader(checkpoint, plan), plan, target))
