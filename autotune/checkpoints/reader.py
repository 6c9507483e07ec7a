"""Building the decoder's arrays on the host from a checkpoint's tensors, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from autotune.checkpoints.base import Checkpoint
from autotune.checkpoints.quantize import quantize
from autotune.errors import AutotuneError
from autotune.families.tensors import LAYERS, Source, Tensor, sources
from autotune.model.params import Param, quantized_shapes
from autotune.model.spec import ModelSpec

_ALIGNMENT = 64


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """JAX's CPU device takes over an aligned array instead of copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class WeightReader:
    """Every tensor's presence and shape is checked before any is read."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        if stored_as := checkpoint.config.foreign_quantization:
            raise AutotuneError(
                f"{checkpoint.name} is quantized as {stored_as}, which can be sized but not run; "
                "run its unquantized checkpoint with --weights int8 or int4."
            )
        self._storage, self._names = spec.storage, checkpoint.config.family.tensors
        self._tensors = checkpoint.tensors()
        self._stored_quantized = bool(checkpoint.config.stored_weights)
        self._scales: dict[str, np.ndarray] = {}
        wanted = dict(
            self._stored(source.tensor, param.content)
            for layer, param in spec.all_params()
            for source in self.sources(layer, param)
        )
        remedy = "check that config.json and the weights are from the same model"
        for name, shape in wanted.items():
            if (found := self._tensors.shapes.get(name)) != shape:
                problem = "is missing" if found is None else f"has shape {list(found)}, not {list(shape)}"
                raise AutotuneError(f"In {checkpoint.name}, the tensor {name} {problem}; {remedy}.")
        for name in self._tensors.shapes.keys() - wanted.keys():
            if name.startswith(LAYERS) and not name.endswith("inv_freq"):
                raise AutotuneError(
                    f"{checkpoint.name} has a tensor {name} that its config has no place for; {remedy}."
                )

    def sources(self, layer: int | None, param: Param) -> Iterator[Source]:
        return sources(self._names, layer, param)

    def _stored(self, tensor: Tensor, content: str) -> tuple[str, tuple[int, ...]]:
        if content != "values" and self._stored_quantized:
            codes, scales = quantized_shapes(tensor.shape, self._storage.weights or "")
            return f"{tensor.name}.{content}", scales if content == "scales" else codes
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
        codes, scales = quantize(values, self._storage.weights or "", self._storage.dtype)
        if content == "scales":
            return scales
        self._scales[tensor.name] = scales
        return codes

    def assemble(self, layer: int | None, param: Param) -> np.ndarray:
        array = aligned_zeros(param.shape, param.dtype)
        experts, rows = param.experts or 1, param.shape[bool(param.experts)]
        columns = array.size // (experts * rows)
        filled: Counter[int | None] = Counter()
        name, values = None, np.empty(0)
        for source in self.sources(layer, param):
            if source.tensor.name != name:
                del values
                name, values = source.tensor.name, self.read(source.tensor, param.content)
            into, count = (array, experts) if source.expert is None else (array[source.expert], 1)
            runs = values.reshape(count, -1, columns)[:, source.rows].reshape(count, source.runs, 1, -1, columns)
            start = filled[source.expert]
            filled[source.expert] = end = start + runs.shape[3]
            into.reshape(count, source.runs, -1, rows // param.runs, columns)[..., start:end, :] = runs
            del runs
        return array
