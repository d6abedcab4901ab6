"""The kernel matrix of dense rows."""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from svmflow.kernels.background import compile_in_background
from svmflow.kernels.compiling import compile_inline
from svmflow.kernels.computed import (
    NONLINEARITY_WORK,
    RUN_COLUMNS,
    ComputedMatrix,
    SparseCoefficients,
)
from svmflow.kernels.dense_layout import (
    ColumnPairs,
    RowPanels,
    make_pairs_type,
    make_panels_type,
    pack_pairs,
    pack_panels,
    write_norms,
)
from svmflow.kernels.dense_loops import (
    compute_panel_entries,
    multiply_tiles,
    tabulate_first_column,
    tabulate_tiles,
)
from svmflow.kernels.formula import EXPONENTIAL, KERNEL_PARAMS_TYPE, KernelParams
from svmflow.kernels.matrix import NO_RIDGE, Ridge, register_block
from svmflow.kernels.simd import allocate_aligned, allocate_zeros, get_lane_count, get_width, store
from svmflow.parallel.threads import parallel_for
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, is_sparse

_MAX_EXPANDED_NORM = 1e3  # Above this norm, |u|² + |v|² - 2 u·v loses three digits to cancellation.
_PACKING_WORK = 16  # The cost of packing one value, in multiply-adds.


class DenseBlock(NamedTuple):
    """A `Block` whose rows are computed when they are read."""

    diagonal: NDArray[Any]
    params: KernelParams
    rows: RowPanels
    columns: ColumnPairs
    ridge: Ridge = NO_RIDGE


@compile_inline
def compute_block_entries(block: DenseBlock, panel: int, column: int) -> Any:
    return compute_panel_entries(block.params, block.rows, block.columns, panel, column)


def _write_dense_row(block: DenseBlock, row: int, first: int, out: NDArray[Any]) -> None:
    for start in range(0, len(out), get_width(out)):
        panel = (first + start) // get_width(out)
        store(out, start, compute_block_entries(block, panel, row))


register_block(
    DenseBlock,
    lambda float_type: [
        KERNEL_PARAMS_TYPE,
        make_panels_type(float_type),
        make_pairs_type(float_type),
    ],
    _write_dense_row,
)


@cache
def precompile_products() -> None:
    """Start compiling what a fit needs after SMO: products in float32, and then in float64."""
    compile_in_background(
        [(multiply_tiles, 0), (pack_pairs, 1), (pack_panels, 1), (multiply_tiles, 1)]
    )


class DenseMatrix(ComputedMatrix):
    can_pack_samples = True

    def __init__(self, params: KernelParams, X: FeatureMatrix) -> None:
        X = self.convert_format(X)
        self.center = np.zeros(X.shape[1])
        if params.nonlinearity == EXPONENTIAL and len(X):
            # Distances are translation invariant. Centering on the median preserves precision, and
            # makes a nearly constant column mostly zero, even after scaling.
            sample = np.sort(X[:: len(X) // 128 + 1], axis=0)
            self.center = sample[len(sample) // 2].copy()
        super().__init__(params, X, len(self.center))
        # Differences visit every feature, but for the L1 distance each takes fewer instructions.
        is_mostly_nonzero = len(X) > 0 and self.count_nonzero_features() > X.shape[1] / 2
        self._fastest_params = params._replace(uses_differences=params.is_l1 and is_mostly_nonzero)
        self.params = self._fastest_params
        if params.nonlinearity == EXPONENTIAL and self._max_norm > _MAX_EXPANDED_NORM:
            self.params = params._replace(uses_differences=True)

    def convert_format(self, X: FeatureMatrix) -> FloatArray:
        return np.ascontiguousarray(X.toarray() if is_sparse(X) else X, np.float64)

    def compute_norms(self, X: FloatArray) -> FloatArray:
        norms = np.empty(len(X))

        def compute_chunk(rows: range) -> None:
            chunk = slice(rows.start, rows.stop)
            write_norms(self.params, X[chunk], self.center, norms[chunk])

        parallel_for(compute_chunk, len(X), _PACKING_WORK * X.size)
        return norms

    def count_nonzero_features(self) -> float:
        """Return the mean number of features per row that the loops visit."""
        return float(np.count_nonzero(self.X[:128] != self.center) / len(self.X[:128]))

    def to_float32(self) -> Self:
        return self._convert_to_float32(self._fastest_params, self.params)

    def estimate_errors_at_norms(
        self, norms: FloatArray, extra_roundings: float = 0.0
    ) -> FloatArray:
        norms = np.ones_like(norms) if self._uses_raw_features else norms
        return super().estimate_errors_at_norms(norms, extra_roundings)

    def build_block(self, rows: IndexArray) -> DenseBlock:
        panels = self.pack_rows(self.X, self.norms, rows)
        return DenseBlock(
            panels.diagonal, self.get_packing_params()[0], panels, self.pack_columns(rows)
        )

    def pack_rows(self, X: FloatArray, norms: FloatArray, rows: IndexArray) -> RowPanels:
        lanes = get_lane_count(self.dtype)
        count = -(-len(rows) // lanes)
        buffer = allocate_aligned((len(self.center) + 2, count * lanes), self.dtype)
        panels = RowPanels(buffer[2:].reshape(count, len(self.center), lanes), buffer[0], buffer[1])
        source = *self.get_packing_params(), X, norms, rows

        def pack(chunk: range) -> None:
            pack_panels(*source, chunk.start, chunk.stop, panels)

        parallel_for(pack, count, _PACKING_WORK * buffer.size)
        return panels

    def pack_columns(self, columns: IndexArray) -> ColumnPairs:
        return self.pack_samples(self.X, self.norms, columns)

    def pack_samples(self, X: FloatArray, norms: FloatArray, columns: IndexArray) -> ColumnPairs:
        count = (len(columns) + 1) // 2
        max_entry_count = count * len(self.center)
        pairs = ColumnPairs(
            np.empty(count + 1, np.int64),
            np.empty(max_entry_count, np.uint32),
            np.empty((max_entry_count, 2), self.dtype),
            np.empty(2 * count, self.dtype),
        )
        pack_pairs(*self.get_packing_params(), X, norms, columns, pairs)
        return pairs

    @property
    def _uses_raw_features(self) -> bool:
        """Whether to skip centering and scaling, which would round the differences."""
        return self.params.uses_differences and self.dtype is np.float64

    def get_packing_params(self) -> tuple[KernelParams, FloatArray]:
        """Return the parameters and the center with which rows are packed."""
        params = self.params
        if not self._uses_raw_features:
            return params, self.center
        weight = params.norm_weight * params.scale * (1 if params.is_l1 else params.scale)
        return params._replace(scale=1.0, norm_weight=weight), np.zeros_like(self.center)

    def _estimate_row_work(self, columns: ColumnPairs) -> float:
        return 2 * int(columns.starts[-1]) + NONLINEARITY_WORK * len(columns.offsets)

    def _multiply_panels(
        self,
        rows: RowPanels,
        panels: range,
        columns: ColumnPairs,
        coefficients: SparseCoefficients,
        out: FloatArray,
    ) -> None:
        multiply_tiles(*self._build_operands(rows, panels, columns, len(out)), coefficients, out)

    def _tabulate_panels(
        self, rows: RowPanels, panels: range, columns: ColumnPairs, out: FloatArray
    ) -> None:
        tabulate_tiles(*self._build_operands(rows, panels, columns, 0), out)

    def _tabulate_column(
        self, rows: RowPanels, panels: range, column: ColumnPairs, out: NDArray[Any]
    ) -> None:
        params = self.get_packing_params()[0]
        tabulate_first_column(params, rows, panels.start, panels.stop, column, out)

    def _build_operands(
        self, rows: RowPanels, panels: range, columns: ColumnPairs, sum_count: int
    ) -> tuple[Any, ...]:
        scratch = allocate_zeros((RUN_COLUMNS + sum_count, get_lane_count(self.dtype)), self.dtype)
        return self.get_packing_params()[0], rows, panels.start, panels.stop, columns, scratch
