"""Building the decoder's arrays on the host from a checkpoint's tensors, one tensor at a time."""

import math
from collections import Counter

import numpy as np

from autotune.checkpoints.base import Checkpoint
from autotune.checkpoints.quantize import quantize, stored_shapes
from autotune.errors import AutotuneError
from autotune.lm.blueprint import Blueprint
from autotune.lm.weights import Tensor, Weight, all_weights

_ALIGNMENT = 64


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """JAX's CPU device takes over an aligned array instead of copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class WeightReader:
    """Every tensor's presence and shape is checked before any is read."""

    def __init__(self, checkpoint: Checkpoint, plan: Blueprint) -> None:
        if stored_as := checkpoint.config.foreign_quantization:
            raise AutotuneError(
                f"{checkpoint.name} is quantized as {stored_as}, which can be sized but not run; "
                "run its unquantized checkpoint with --weights int8 or int4."
            )
        self._plan, self._tensors = plan, checkpoint.tensors()
        self._stored_quantized = bool(checkpoint.config.stored_weights)
        self._scales: dict[str, np.ndarray] = {}
        wanted = dict(self._stored(part.tensor, each.content) for each in all_weights(plan) for part in each.parts)
        remedy = "check that config.json and the weights are from the same model"
        for name, shape in wanted.items():
            if (found := self._tensors.shapes.get(name)) != shape:
                problem = "is missing" if found is None else f"has shape {list(found)}, not {list(shape)}"
                raise AutotuneError(f"In {checkpoint.name}, the tensor {name} {problem}; {remedy}.")
        for name in self._tensors.shapes.keys() - wanted.keys():
            if name.startswith("model.layers.") and not name.endswith("inv_freq"):
                raise AutotuneError(
                    f"{checkpoint.name} has a tensor {name} that its config has no place for; {remedy}."
                )

    def _stored(self, tensor: Tensor, content: str) -> tuple[str, tuple[int, ...]]:
        if content != "values" and self._stored_quantized:
            return f"{tensor.name}.{content}", stored_shapes(tensor.shape, self._plan.weights or "")[
                content == "scales"
            ]
        shape = tensor.shape
        return tensor.name, (*shape[:-2], shape[-1], shape[-2]) if tensor.transposed else shape

    def read(self, tensor: Tensor, content: str) -> np.ndarray:
        """A tensor's values, codes or scales, with rows before columns. Scales must be asked for after codes."""
        if content == "scales" and tensor.name in self._scales:
            return self._scales.pop(tensor.name)
        name = self._stored(tensor, content)[0]
        stored = self._tensors.read(name)
        if name != tensor.name:
            return stored
        values = stored.swapaxes(-1, -2) if tensor.transposed else stored
        if content == "values":
            return values
        codes, scales = quantize(values, self._plan.weights or "", self._plan.dtype)
        if content == "scales":
            return scales
        self._scales[tensor.name] = scales
        return codes

    def assemble(self, weight: Weight) -> np.ndarray:
        array = aligned_zeros(weight.shape, weight.dtype)
        experts, rows = weight.shape[0] if weight.stacked else 1, weight.shape[weight.stacked]
        columns = array.size // (experts * rows)
        filled: Counter[int | None] = Counter()
        name, source = None, np.empty(0)
        for part in weight.parts:
            if part.tensor.name != name:
                del source
                name, source = part.tensor.name, self.read(part.tensor, weight.content)
            into = array if part.expert is None else array[part.expert]
            count = experts if part.expert is None else 1
            start = filled[part.expert]
            runs = source.reshape(count, -1, columns)[:, slice(*part.rows)].reshape(count, part.blocks, 1, -1, columns)
            filled[part.expert] += runs.shape[3]
            into.reshape(count, part.blocks, -1, rows // weight.blocks, columns)[
                ..., start : filled[part.expert], :
            ] = runs
            del runs
        return array
