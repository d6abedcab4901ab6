"""The kernel matrix of sparse rows, in time and memory proportional to the nonzero values."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svmflow.kernels.computed import (
    NONLINEARITY_WORK,
    RUN_COLUMNS,
    ComputedMatrix,
    SparseCoefficients,
)
from svmflow.kernels.formula import (
    EXPONENTIAL,
    KERNEL_PARAMS_TYPE,
    KernelParams,
    apply_nonlinearity_to_array,
)
from svmflow.kernels.matrix import NO_RIDGE, Ridge, register_block
from svmflow.kernels.simd import allocate_zeros, get_lane_count
from svmflow.kernels.sparse_loops import (
    SAMPLES_TYPE,
    IndexedPanels,
    SparseSamples,
    index_panels,
    make_panels_type,
    multiply_panel,
    tabulate_panel,
    write_entries,
)
from svmflow.parallel.threads import get_thread_count
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

# A feature is faster in the dense block if this fraction of the rows have it, and this many.
_MIN_FREQUENT_FRACTION, _MIN_FREQUENT_ROWS = 0.1, 16
_MAX_FREQUENT_FEATURES = 256
_MIN_PANEL_ROWS, _MAX_PANEL_ROWS = 256, 2048
_MAX_FEATURES_PER_VALUE = 8  # Limits the size of the arrays that have an element per feature.


class SparseBlock(NamedTuple):
    """A `Block` whose rows are computed when they are read."""

    diagonal: NDArray[Any]
    params: KernelParams
    rows: IndexedPanels  # One panel.
    columns: SparseSamples
    ridge: Ridge = NO_RIDGE


def _write_sparse_row(block: SparseBlock, row: int, first: int, out: NDArray[Any]) -> None:
    write_entries(block.params, block.rows, 0, first, block.columns, row, out)


register_block(
    SparseBlock,
    lambda float_type: [KERNEL_PARAMS_TYPE, make_panels_type(float_type), SAMPLES_TYPE],
    _write_sparse_row,
)


class SparseMatrix(ComputedMatrix):
    can_pack_samples = True

    def __init__(self, params: KernelParams, X: FeatureMatrix) -> None:
        X = self.convert_format(X)
        super().__init__(params, X, np.diff(X.indptr).max(initial=1))
        # Hashed feature indices can reach billions. Then only those that occur get an element.
        is_too_wide = X.shape[1] > _MAX_FEATURES_PER_VALUE * X.nnz
        self._used_features = np.unique(X.indices) if is_too_wide else None
        width = X.shape[1] if self._used_features is None else len(self._used_features) + 1
        counts = np.bincount(self._compact_features(X.indices), minlength=width)
        # Rank the features by frequency. All that `X` lacks share the last rank.
        self._rank_count = np.count_nonzero(counts) + 1
        self._ranks = np.empty(width, np.int32)
        order = np.argsort(~counts.clip(max=2**16 - 1).astype(np.uint16), kind="stable")
        self._ranks[order] = np.arange(width).clip(max=self._rank_count - 1)
        min_count = max(_MIN_FREQUENT_FRACTION * self.row_count, _MIN_FREQUENT_ROWS)
        self._frequent_count = min(int((counts >= min_count).sum()), _MAX_FREQUENT_FEATURES)
        self._ranked_arrays = self._rank_features(X)

    def convert_format(self, X: FeatureMatrix) -> FeatureMatrix:
        return X if isinstance(X, csr_array) else csr_array(X)

    def compute_norms(self, X: FeatureMatrix) -> FloatArray:
        with np.errstate(over="ignore"):
            summands = np.abs(X.data * self.params.scale) ** (1 if self.params.is_l1 else 2)
        row_indices = np.repeat(np.arange(X.shape[0]), np.diff(X.indptr))
        return np.bincount(row_indices, summands, X.shape[0]).astype(np.float64, copy=False)

    def to_float32(self) -> Self:
        return self._convert_to_float32(self.params)

    def build_block(self, rows: IndexArray) -> SparseBlock:
        samples = self.pack_columns(rows)
        panel = self._index_samples(samples, len(rows))
        diagonal = np.zeros(len(panel.offsets))
        if self.params.nonlinearity != EXPONENTIAL:
            diagonal[: len(rows)] = self.norms[rows] + 2 * self.params.half_coef0
        apply_nonlinearity_to_array(self.params, diagonal, 1.0, diagonal)
        return SparseBlock(diagonal.astype(self.dtype), self.params, panel, samples)

    def pack_rows(self, X: FeatureMatrix, norms: FloatArray, rows: IndexArray) -> IndexedPanels:
        samples, thread_count = self.pack_samples(X, norms, rows), get_thread_count()
        panel_count = thread_count * math.ceil(len(rows) / (thread_count * _MAX_PANEL_ROWS))
        values_per_row = (X.nnz + 1) / max(X.shape[0], 1)
        min_size = max(self._rank_count / _MAX_FEATURES_PER_VALUE / values_per_row, _MIN_PANEL_ROWS)
        size = max(len(rows) / max(panel_count, 1), min(min_size, len(rows)))
        return self._index_samples(samples, size)

    def pack_columns(self, columns: IndexArray) -> SparseSamples:
        return self.pack_samples(self.X, self.norms, columns)

    def pack_samples(self, X: FeatureMatrix, norms: FloatArray, rows: IndexArray) -> SparseSamples:
        arrays = self._ranked_arrays if X is self.X else self._rank_features(X)
        offsets = self.params.norm_weight * norms[rows] + self.params.half_coef0
        return SparseSamples(*arrays, rows.astype(np.int64), offsets)

    def _compact_features(self, features: IndexArray) -> IndexArray:
        """Return the positions in `_used_features`, or its length for the other features."""
        if (used := self._used_features) is None:
            return features
        positions = np.searchsorted(used, features)
        return np.where(np.append(used, -1)[positions] == features, positions, len(used))

    def _rank_features(self, X: FeatureMatrix) -> tuple[IndexArray, NDArray[Any], FloatArray]:
        """Return the CSR arrays of `X`, scaled, with sorted ranks in place of the features."""
        arrays = (
            X.data * self.params.scale,
            self._ranks[self._compact_features(X.indices)],
            X.indptr,
        )
        ranked = csr_array(arrays, (X.shape[0], self._rank_count))
        ranked.sort_indices()
        values = ranked.data.astype(np.float64, copy=False)
        return ranked.indptr.astype(np.int64), ranked.indices.astype(np.uint32), values

    def _index_samples(self, samples: SparseSamples, min_panel_size: float) -> IndexedPanels:
        lanes, rows = get_lane_count(self.dtype), samples.indices
        panel_size = lanes * max(math.ceil(min_panel_size / lanes), 1)
        panel_count, group_count = math.ceil(len(rows) / panel_size), math.ceil(len(rows) / lanes)
        max_value_count = (samples.starts[rows + 1] - samples.starts[rows]).sum()
        panels = IndexedPanels(
            panel_size,
            allocate_zeros((group_count, self._frequent_count, lanes), self.dtype),
            np.zeros((panel_count, self._rank_count + 1), np.int64),
            np.empty(max_value_count, np.uint32),
            np.empty(max_value_count, self.dtype),
            np.zeros(group_count * lanes, self.dtype),
        )
        panels.offsets[: len(rows)] = samples.offsets
        index_panels(samples, panels)
        return panels

    def _get_panel_size(self, rows: IndexedPanels) -> int:
        return rows.panel_size

    def _estimate_row_work(self, columns: SparseSamples) -> float:
        return 2 * NONLINEARITY_WORK * len(columns.offsets)

    def _multiply_panels(
        self,
        rows: IndexedPanels,
        panels: range,
        columns: SparseSamples,
        coefficients: SparseCoefficients,
        out: FloatArray,
    ) -> None:
        size, lanes = rows.panel_size, get_lane_count(self.dtype)
        # An odd number of lane groups per row keeps the rows in different cache sets.
        shapes = (RUN_COLUMNS, size | lanes), (RUN_COLUMNS, lanes), (size // lanes, len(out), lanes)
        buffers = [allocate_zeros(shape, self.dtype) for shape in shapes]
        for panel in panels:
            multiply_panel(self.params, rows, panel, columns, *buffers, coefficients, out)

    def _tabulate_panels(
        self, rows: IndexedPanels, panels: range, columns: SparseSamples, out: FloatArray
    ) -> None:
        for panel in panels:
            tabulate_panel(self.params, rows, panel, columns, out)
