"""Pack rows on the GPU, in the layout that the programs read for a kernel and a precision."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from svmflow.kernels.cuda import programs
from svmflow.kernels.cuda.operands import Evaluator, PackedRows, Tensor, to_tensor
from svmflow.kernels.formula import KernelParams
from svmflow.kernels.learned import Factors
from svmflow.utils.types import FloatArray

_MAX_VALUES_PER_COPY = 2**24  # Bounds the temporary tensors of packing.
_FLOAT64_EXPONENT_MASK = 0x7FF << 52


def _allocate_transposed(X: Tensor, dtype: Any) -> Tensor:
    """The stride is a multiple of 16, since Triton compiles again for another divisibility."""
    return X.new_zeros((X.shape[1], len(X) + -len(X) % 16), dtype=dtype)


class FormulaEvaluator(Evaluator):
    """Evaluates `params` on (x - center) * params.scale."""

    def __init__(self, params: KernelParams, center: FloatArray, dtype: Any) -> None:
        self._params, self._center = params, center
        if params.is_l1 or params.uses_differences:
            method = programs.L1_DISTANCE if params.is_l1 else programs.SQUARED_DISTANCE
        else:
            method = programs.SPLIT_DOT if dtype is np.float32 else programs.DOT
        super().__init__(method.value, len(center), dtype, params.nonlinearity, params.degree)
        if self._method == programs.SPLIT_DOT:
            self.extra_roundings = 4 + self.tile.features / 4

    @cached_property
    def _device_center(self) -> Tensor:
        return to_tensor(self._center)

    def pack(self, X: Tensor, norms: FloatArray) -> PackedRows:
        params, (count, width), dtype = self._params, X.shape, self._tensor_dtype
        device_norms = to_tensor(norms)
        scales = torch.full_like(device_norms, params.norm_weight)
        if self._method == programs.SPLIT_DOT:
            # A power of two for each row brings its length just below 2**14, near the top of
            # float16's range, so that the low parts keep their digits.
            lengths = device_norms.sqrt().clamp(min=2.0**-100)
            scales = (lengths.view(torch.int64) & _FLOAT64_EXPONENT_MASK).view(
                torch.float64
            ) / 2**13
            values = X.new_zeros((count, 2, self._feature_count), dtype=torch.float16)
        elif self._method == programs.DOT:
            values = X.new_zeros((count, self._feature_count))
        else:
            values = _allocate_transposed(X, dtype)

        step = _MAX_VALUES_PER_COPY // width + 1
        for start in range(0, count, step):
            batch = slice(start, min(start + step, count))
            scaled = (X[batch] - self._device_center) * params.scale
            if self._method == programs.SPLIT_DOT:
                scaled /= scales[batch, None]
                high = scaled.to(torch.float16)
                values[batch, 0, :width], values[batch, 1, :width] = high, scaled - high
            elif self._method == programs.DOT:
                values[batch, :width] = scaled
            else:
                values[:, batch] = scaled.T
        offsets = params.norm_weight * device_norms + params.half_coef0
        return PackedRows(values, scales.to(dtype), offsets.to(dtype), values.stride(0))


class LearnedEvaluator(Evaluator):
    def __init__(self, factors: Factors, dtype: Any) -> None:
        self._factors = factors
        super().__init__(programs.LEARNED.value, len(factors.by_feature), dtype)

    def pack(self, X: Tensor, norms: FloatArray) -> PackedRows:
        by_feature, amplitudes = self._factors
        values = _allocate_transposed(X, self._tensor_dtype)
        values[:, : len(X)] = X.T
        factors = to_tensor(np.concatenate([amplitudes, by_feature.ravel()]))
        offsets = (norms - amplitudes.sum(dtype=np.float64)) / 2
        return PackedRows(values, factors, to_tensor(offsets.astype(self._dtype)), values.stride(0))
