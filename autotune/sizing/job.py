"""A model, lengths and hardware, checked and ready to be sized or run."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from autotune.checkpoints.base import Checkpoint
from autotune.checkpoints.locate import locate
from autotune.checkpoints.model import Model
from autotune.devices.budget import Budget
from autotune.devices.resolve import Device, Hardware, Size
from autotune.devices.target import Target
from autotune.errors import AutotuneError, whole_number
from autotune.generation import GenerationProgram
from autotune.lm.blueprint import Blueprint, make_blueprint
from autotune.lm.shapes import Shapes
from autotune.lm.weights import weight_bytes

DEFAULT_LENGTH = 1024
MAX_TOP_LOGITS = 1024

ModelLike = str | os.PathLike[str] | Model


class Options(TypedDict, total=False):
    """The keyword arguments that `estimate`, `measure` and `generate` share. Each is the flag of the same name."""

    max_input_length: int | None
    max_output_length: int | None
    top_logits: int
    dtype: Any
    weights: Literal["int8", "int4"] | None
    kv_dtype: Literal["int8"] | None
    device: Device | None
    tp: int | Literal["auto"] | None
    memory: Size | None
    headroom: Size | None
    cache: bool


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    plan: Blueprint
    max_input_length: int
    max_output_length: int
    top_logits: int
    kv_int8: bool
    hardware: Hardware
    choose_tp: bool
    cache: bool
    loaded: Model | None

    @property
    def context(self) -> int:
        return self.max_input_length + self.max_output_length

    def split(self, shards: int) -> "Job":
        return replace(self, plan=self.plan.split(shards), choose_tp=False)

    def target(self) -> Target:
        if self.loaded and self.hardware.device is None:
            return self.loaded._target
        return self.hardware.target(self.plan.shards)

    def budget(self, target: Target) -> Budget:
        resident = self.loaded is not None and self.loaded._target == target
        return self.hardware.budget(target, weight_bytes(self.plan) if resident else 0)

    def shapes(self, target: Target, batch: int, context: int | None = None) -> Shapes:
        context = context or self.context
        prompt = min(self.max_input_length, context)
        return Shapes(self.plan, batch, prompt, context, self.top_logits, self.kv_int8, target.platform)

    def program(self, shapes: Shapes) -> GenerationProgram:
        return GenerationProgram(self.checkpoint.name, shapes)


def _lengths(checkpoint: Checkpoint, given_input: int | None, given_output: int | None) -> tuple[int, int]:
    prompt = whole_number("--max-input-length", DEFAULT_LENGTH if given_input is None else given_input)
    output = whole_number("--max-output-length", DEFAULT_LENGTH if given_output is None else given_output)
    if prompt + output > checkpoint.config.context:
        raise AutotuneError(
            f"{prompt} input and {output} output tokens are more than the {checkpoint.config.context} in the context "
            f"of {checkpoint.name}; lower --max-input-length or --max-output-length."
        )
    return prompt, output


def make_job(
    model: ModelLike | Checkpoint,
    *,
    to_run: bool = False,
    max_input_length: int | None = None,
    max_output_length: int | None = None,
    top_logits: int = 0,
    dtype: Any = None,
    weights: str | None = None,
    kv_dtype: str | None = None,
    device: Device | None = None,
    tp: int | str | None = None,
    memory: Size | None = None,
    headroom: Size | None = None,
    cache: bool = True,
) -> Job:
    hardware, loaded = Hardware(device, memory, headroom), model if isinstance(model, Model) else None
    if to_run:
        hardware.require_local("Models run")
    if isinstance(model, Model):
        checkpoint, held = model._checkpoint, model._decoder.plan
        dtype, weights = dtype or held.dtype, weights or held.weights
        tp = held.shards if tp is None or (tp == "auto" and hardware.is_local) else tp
    else:
        checkpoint = model if isinstance(model, Checkpoint) else locate(model)
        checkpoint = checkpoint.current() if to_run else checkpoint
    plan = make_blueprint(checkpoint.config, dtype, weights).split(1 if tp in (None, "auto") else tp)  # type: ignore[arg-type]
    if loaded and hardware.is_local and plan != loaded._decoder.plan:
        raise AutotuneError("dtype, weights and tp are fixed once a model is loaded; pass them to autotune.load.")
    if kv_dtype is not None and str(kv_dtype).lower() not in ("int8", plan.dtype):
        raise AutotuneError(f"--kv-dtype {kv_dtype} is not supported; use int8, or leave it at {plan.dtype}.")
    top = whole_number("--top-logits", top_logits, 0, min(MAX_TOP_LOGITS, plan.architecture.vocabulary))
    lengths = _lengths(checkpoint, max_input_length, max_output_length)
    return Job(checkpoint, plan, *lengths, top, str(kv_dtype).lower() == "int8", hardware, tp == "auto", cache, loaded)
