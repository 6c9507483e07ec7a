"""Round-to-nearest quantization in groups along a matrix's rows. `kernels.linear.dequantize` undoes it."""

import numpy as np

from autotune.model.params import code_dtype, group_size, quantized_shapes

_ELEMENTS_AT_ONCE = 2**18


def _rows(rows: np.ndarray, weights: str, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    groups = rows.astype(np.float32).reshape(len(rows), -1, group_size(rows.shape[1]))
    low, high = groups.min(-1), groups.max(-1)
    # Four bits reach from -8 to 7, so a signed scale gives the extra step to the side with the largest value.
    exact = np.where(-low > high, low, high) / -8 if weights == "int4" else np.maximum(-low, high) / 127
    scales = exact.astype(dtype)
    divisors = scales.astype(np.float32)[..., None]
    steps = np.rint(groups / np.where(divisors == 0, 1, divisors)).reshape(rows.shape)
    if weights == "int8":
        return np.clip(steps, -127, 127).astype(np.int8), scales
    nibbles = (np.clip(steps, -8, 7) + 8).astype(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales


def quantize(matrix: np.ndarray, weights: str, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Codes, two to a byte for int4, and a scale in `dtype` for each group."""
    shapes = quantized_shapes(matrix.shape, weights)
    codes, scales = np.empty(shapes[0], code_dtype(weights)), np.empty(shapes[1], dtype)
    step = max(1, _ELEMENTS_AT_ONCE // matrix.shape[-1])
    for expert in np.ndindex(matrix.shape[:-2]):
        for start in range(0, matrix.shape[-2], step):
            rows = (*expert, slice(start, start + step))
            codes[rows], scales[rows] = _rows(matrix[rows], weights, dtype)
    return codes, scales
