"""A kernel matrix of dense rows, whose large products run on the GPU."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np

from svmflow.kernels.computed import SparseCoefficients
from svmflow.kernels.cuda import operands
from svmflow.kernels.cuda.operands import Evaluator, PackedRows, Selection, Tensor, to_tensor
from svmflow.kernels.cuda.packing import FormulaEvaluator, LearnedEvaluator
from svmflow.kernels.dense import DenseMatrix
from svmflow.kernels.learned import LearnedMatrix
from svmflow.kernels.matrix import Block, Product, build_stored_block
from svmflow.utils.types import FloatArray, IndexArray

# Work is counted in the CPU's multiply-adds. A product of less does not repay its launch,
MIN_PRODUCT_WORK = 1e6
MIN_MATRIX_WORK = 1e8  # and a fit or a prediction of less does not repay the copy of its rows.
MIN_PREDICTION_COLUMNS = 128  # With fewer, copying a sample takes as long as its entries.
# With fewer features, the CPU computes a row of a block faster than it reads one from the GPU.
MIN_BLOCK_FEATURES = 40
_MAX_BLOCK_ROWS = 3072  # A larger block holds many small problems, and is read near its diagonal.
_MAX_TABULATED_ENTRIES = 2**27
_BYTES_PER_VALUE = 20  # A feature as given, and packed in float64 and in float32.
_MAX_PADDING_FEATURES = 64


class _DeviceRows:
    """The GPU's copy of the rows, which both precisions share. It is made on first use."""

    def __init__(self, X: FloatArray) -> None:
        self._X = X

    @cached_property
    def capacity(self) -> int:
        """The number of rows that take half of the free memory."""
        row_bytes = _BYTES_PER_VALUE * (self._X.shape[1] + _MAX_PADDING_FEATURES)
        return operands.get_free_bytes() // (2 * row_bytes)

    @property
    def is_resident(self) -> bool:
        return len(self._X) <= self.capacity

    @cached_property
    def tensor(self) -> Tensor:
        return to_tensor(self._X)


class CudaMatrix:
    """A `KernelMatrix` with the entries of `host`, in its precision, up to `rounding`.

    If the rows exceed the GPU's memory, each product copies those that it needs, in batches.
    """

    def __init__(self, host: DenseMatrix | LearnedMatrix, store: _DeviceRows | None = None) -> None:
        self.host = host
        self._store = store or _DeviceRows(host.X)
        self._evaluator: Evaluator = (
            LearnedEvaluator(host.get_factors(), host.dtype)
            if isinstance(host, LearnedMatrix)
            else FormulaEvaluator(*host.get_packing_params(), host.dtype)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaMatrix, (self.host,)  # A cluster's worker copies the rows to its own GPU.

    def to_float32(self) -> "CudaMatrix":
        return self._float32_matrix or self

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return self.estimate_errors_at_norms(self.host.norms[rows])

    def estimate_errors_at_norms(self, norms: FloatArray) -> FloatArray:
        return self.host.estimate_errors_at_norms(norms, self._evaluator.extra_roundings)

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self.host.get_magnitude_bounds(columns)

    def build_block(self, rows: IndexArray) -> Block:
        if (
            (isinstance(self.host, DenseMatrix) and self.host.X.shape[1] < MIN_BLOCK_FEATURES)
            or len(rows) > min(_MAX_BLOCK_ROWS, self._store.capacity)
            or not self._is_worth_launching(len(rows), len(rows))
        ):
            return self.host.build_block(rows)
        selection = self._select(rows)
        entries = operands.to_array(self._evaluator.tabulate(selection, selection))
        return build_stored_block(entries, np.arange(len(rows)))

    def prepare_product(self, rows: IndexArray) -> Product:
        host_product = self.host.prepare_product(rows)
        get_resident_rows = cache(lambda: self._select(rows))

        def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
            if not self._is_worth_launching(len(rows), len(columns)):
                return host_product(columns, weights)
            if self._store.is_resident:
                return self._evaluator.multiply(get_resident_rows(), self._select(columns), weights)
            sums = np.zeros(len(rows))
            for row_batch in _split_range(len(rows), self._batch_size):
                selection = self._select(rows[row_batch])
                sums[row_batch] = self._sum_columns(selection, columns, weights)
            return sums

        return multiply

    def is_worth_predicting(self, sample_count: int) -> bool:
        column_count = len(self.host.norms)
        is_large = self.host.estimate_work(sample_count, column_count) >= MIN_MATRIX_WORK
        return is_large and column_count >= MIN_PREDICTION_COLUMNS

    def multiply_samples(
        self, X: FloatArray, norms: FloatArray, coefficients: SparseCoefficients, output_count: int
    ) -> FloatArray:
        """Return the weighted sums of the kernel at the samples `X`, with a row for each output."""
        column_count = len(self.host.norms)
        columns = np.repeat(np.arange(column_count + 1), np.diff(coefficients.starts))
        sums = np.zeros((output_count, len(X)))
        for batch in _split_range(len(X), self._batch_size):
            rows = self._select_all(X[batch], norms[batch])
            if output_count == 1:
                sums[0, batch] = self._sum_columns(rows, columns, coefficients.weights)
                continue
            # An entry serves many outputs, so a block of entries is stored, and then summed.
            max_entries = min(_MAX_TABULATED_ENTRIES, operands.get_free_bytes() // 32)
            step = min(max_entries // len(rows.indices) + 1, self._batch_size)
            for span in _split_range(column_count, step):
                selected = slice(coefficients.starts[span.start], coefficients.starts[span.stop])
                outputs = coefficients.outputs[selected]
                order = np.argsort(outputs, kind="stable")
                starts = np.searchsorted(outputs[order], np.arange(output_count + 1))
                order += selected.start
                weights = starts, columns[order] - span.start, coefficients.weights[order]
                selection = self._select(np.arange(span.start, span.stop))
                sums[:, batch] += self._evaluator.multiply_sparse(rows, selection, weights)
        return sums

    @cached_property
    def _float32_matrix(self) -> "CudaMatrix | None":
        """Cached, so that the pairs of classes share one packed copy of the rows."""
        host = self.host.to_float32()
        return None if host is self.host else CudaMatrix(host, self._store)

    @cached_property
    def _resident_rows(self) -> PackedRows:
        return self._evaluator.pack(self._store.tensor, self.host.norms)

    @property
    def _batch_size(self) -> int:
        return max(self._store.capacity // 2, 1)  # A batch of rows, and one of columns.

    def _is_worth_launching(self, row_count: int, column_count: int) -> bool:
        return self.host.estimate_work(row_count, column_count) >= MIN_PRODUCT_WORK

    def _select(self, indices: IndexArray) -> Selection:
        if self._store.is_resident:
            return self._evaluator.select(self._resident_rows, indices)
        return self._select_all(self.host.X[indices], self.host.norms[indices])

    def _select_all(self, X: FloatArray, norms: FloatArray) -> Selection:
        packed = self._evaluator.pack(to_tensor(X), norms)
        return self._evaluator.select(packed, np.arange(len(X)))

    def _sum_columns(self, rows: Selection, columns: IndexArray, weights: FloatArray) -> FloatArray:
        sums = np.zeros(rows.size)
        for batch in _split_range(len(columns), self._batch_size):
            sums += self._evaluator.multiply(rows, self._select(columns[batch]), weights[batch])
        return sums


def is_worth_fitting(host: DenseMatrix | LearnedMatrix) -> bool:
    return host.estimate_work(len(host.norms), len(host.norms)) >= MIN_MATRIX_WORK


def _split_range(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))
