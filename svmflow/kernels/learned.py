"""The kernel matrix of the learned kernel, whose four terms share one pass over the features.

Since x * z = (x² + z² - d²) / 2, the additive and linear terms are an offset for each row, minus a
weighted sum of d and d². So every term is a function of the same distances.
"""

import copy
import math
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_inline, compile_loop, make_writable_type
from svmflow.kernels.computed import (
    NONLINEARITY_WORK,
    SPARSE_COEFFICIENTS_TYPE,
    ComputedMatrix,
    SparseCoefficients,
    accumulate_entries,
    flush_sums,
)
from svmflow.kernels.definitions import Kernel, LearnedWeights
from svmflow.kernels.formula import build_kernel_params
from svmflow.kernels.matrix import FLOAT_TYPES, StoredBlock, build_stored_block
from svmflow.kernels.simd import (
    allocate_aligned,
    allocate_zeros,
    broadcast,
    compute_abs,
    exp2,
    get_lane_count,
    get_width,
    load,
    multiply_add,
    select_if_greater,
    store,
)
from svmflow.utils.math import LOG_2
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, is_sparse

# Per byte of the dtype: far below its rounding error, and products of entries stay normal numbers.
_MIN_EXPONENT_PER_BYTE = -10.0
_RUN_LENGTH = 32  # Columns that are summed in the matrix's dtype before a float64 addition.
_CACHED_VALUES = 2**16  # A batch of columns with this many values stays in the L2 cache.
_FEATURE_WORK = 5  # The cost of one feature of an entry, in multiply-adds.
_MAX_FLOAT32_CODE = 2**24
_MAX_FLOAT32_ERROR = 0.05


class Factors(NamedTuple):
    """`LearnedWeights` as the loops read them."""

    # Per feature: the limit of d, and the factors of d and d² in the two base-2 exponents and in
    # the additive and linear terms.
    by_feature: NDArray[Any]
    amplitudes: NDArray[Any]

    @classmethod
    def from_arrays(
        cls, is_category: Any, weights: FloatArray, amplitudes: Any, dtype: Any
    ) -> "Factors":
        """`weights` has a row for each term, in the order of `LearnedWeights`."""
        by_feature = np.empty((len(is_category), 5), dtype)
        by_feature[:, 0] = np.where(is_category, 1, np.inf)
        by_feature[:, 1:] = weights.T * [-1 / LOG_2, -1 / LOG_2, -0.5, -0.5]
        return cls(by_feature, np.array(amplitudes, dtype))


class PackedRows(NamedTuple):
    values: NDArray[Any]  # Rows are (panel, feature, lane), and columns are (1, column, feature).
    offsets: NDArray[Any]


def make_operand_types(float_type: Any) -> tuple[Any, ...]:
    """The numba types of `Factors` and of the packed rows and columns."""
    vector, matrix, tensor = (make_writable_type(float_type, count) for count in (1, 2, 3))
    packed = types.NamedTuple([tensor, vector], PackedRows)
    return types.NamedTuple([matrix, vector], Factors), packed, packed


def compute_offsets(X: FloatArray, is_category: Any, weights: FloatArray) -> FloatArray:
    """Return half of the additive and linear terms of each row's diagonal entry."""
    magnitudes = np.where(is_category, 0.5, np.abs(X))
    return (magnitudes * (weights[2] + weights[3] * magnitudes)).sum(axis=1) / 2


def pack_panels(X: FloatArray, offsets: FloatArray, dtype: Any) -> PackedRows:
    """Pack one row per SIMD lane, and pad the last panel with copies of the last row."""
    lanes = get_lane_count(dtype)
    rows = np.arange(-(-len(X) // lanes) * lanes).clip(max=len(X) - 1)
    values = allocate_aligned((len(rows) // lanes, X.shape[1], lanes), dtype)
    values[:] = X[rows].reshape(len(values), lanes, X.shape[1]).transpose(0, 2, 1)
    return PackedRows(values, offsets[rows].astype(dtype))


@compile_inline
def _add_distances(
    factors: Factors, values: NDArray[Any], sample: NDArray[Any], term: int, total: Any
) -> Any:
    """Return the exponent in d (`term` 0) or d² (1), and `total` plus the other term in it."""
    exponent, by_feature = broadcast(values, 0.0), factors.by_feature
    for feature in range(types.uint64(len(sample))):
        difference = load(values[feature], 0) - sample[feature]
        distance = difference * difference if term else compute_abs(difference)
        limit = by_feature[feature, 0]
        distance = select_if_greater(limit, distance, distance, limit)
        exponent = multiply_add(distance, by_feature[feature, 1 + term], exponent)
        total = multiply_add(distance, by_feature[feature, 3 + term], total)
    min_exponent = _MIN_EXPONENT_PER_BYTE * values.itemsize
    return select_if_greater(exponent, min_exponent, exponent, min_exponent), total


@compile_inline
def compute_terms(
    factors: Factors, rows: PackedRows, panel: int, columns: PackedRows, column: int
) -> Any:
    """Return a panel's Laplace term, its RBF term, and the sum of all terms."""
    values, sample = rows.values[panel], columns.values[0, column]
    total = load(rows.offsets, panel * get_width(values)) + columns.offsets[column]
    # One pass with three sums would spill the registers of AVX2.
    laplace, total = _add_distances(factors, values, sample, 0, total)
    rbf, total = _add_distances(factors, values, sample, 1, total)
    laplace, rbf = exp2(laplace) * factors.amplitudes[0], exp2(rbf) * factors.amplitudes[1]
    return laplace, rbf, laplace + rbf + total


@compile_loop(
    *[
        (
            *make_operand_types(float_type),
            types.int64,
            types.int64,
            SPARSE_COEFFICIENTS_TYPE,
            make_writable_type(float_type, 2),
            make_writable_type(types.float64, 2),
        )
        for float_type in FLOAT_TYPES
    ]
)
def _multiply_panels(
    factors: Factors,
    rows: PackedRows,
    columns: PackedRows,
    start: int,
    stop: int,
    coefficients: SparseCoefficients,
    sums: NDArray[Any],
    out: FloatArray,
) -> None:
    column_count, run_length = len(columns.offsets), _RUN_LENGTH * (1 + len(out) // 64)
    batch_size = run_length * (_CACHED_VALUES // (run_length * rows.values.shape[1]) + 1)
    for batch_start in range(0, column_count, batch_size):
        for panel in range(start, stop):
            for run in range(batch_start, min(batch_start + batch_size, column_count), run_length):
                for column in range(run, min(run + run_length, column_count)):
                    entries = compute_terms(factors, rows, panel, columns, column)[2]
                    accumulate_entries(sums, coefficients, column, entries)
                flush_sums(sums, out, panel * get_width(sums))


@compile_loop(
    *[
        (
            *make_operand_types(float_type),
            types.int64,
            types.int64,
            make_writable_type(float_type, 2),
        )
        for float_type in FLOAT_TYPES
    ]
)
def tabulate_panels(
    factors: Factors,
    rows: PackedRows,
    columns: PackedRows,
    start: int,
    stop: int,
    out: NDArray[Any],
) -> None:
    for panel in range(start, stop):
        for column in range(len(columns.offsets)):
            entries = compute_terms(factors, rows, panel, columns, column)[2]
            store(out[column], panel * get_width(out), entries)


class LearnedMatrix(ComputedMatrix):
    """A row's norm is its diagonal entry."""

    def __init__(self, weights: LearnedWeights, X: FeatureMatrix) -> None:
        X = self.convert_format(X)
        self._is_category = np.array(weights.is_category)
        self._weights = np.array([weights.laplace, weights.rbf, weights.additive, weights.linear])
        self._amplitudes = weights.laplace_amplitude, weights.rbf_amplitude
        super().__init__(build_kernel_params(Kernel("linear")), X, X.shape[1])
        # The offsets cancel, so an entry's error grows with the larger norm of its two rows.
        self._typical_norm = (float(np.median(self.norms)) if len(X) else 0.0) or 1.0
        # Rounding a number to the matrix's dtype also changes the two exponents.
        squares = np.square(np.abs(X).max(axis=0, initial=0.0) * ~self._is_category)
        sensitivities = np.square(self._weights[0]) + 2 * self._weights[1]
        self._rounding_count = 8 + math.sqrt(X.shape[1] + (squares * sensitivities).sum())

    def convert_format(self, X: FeatureMatrix) -> FloatArray:
        return np.ascontiguousarray(X.toarray() if is_sparse(X) else X, np.float64)

    def compute_norms(self, X: FloatArray) -> FloatArray:
        return 2 * compute_offsets(X, self._is_category, self._weights) + sum(self._amplitudes)

    def to_float32(self) -> Self:
        matrix = copy.copy(self)
        matrix.dtype = np.float32
        max_error = matrix.estimate_errors_at_norms(np.array(self._max_norm))
        is_accurate = max_error * math.sqrt(self._typical_norm) < _MAX_FLOAT32_ERROR
        return matrix if is_accurate and np.abs(self.X).max() < _MAX_FLOAT32_CODE else self

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self._scale_norms(self.norms[columns])

    def estimate_errors_at_norms(
        self, norms: FloatArray, extra_roundings: float = 0.0
    ) -> FloatArray:
        rounding_count = self._rounding_count + extra_roundings
        return float(np.finfo(self.dtype).eps) / 2 * rounding_count * self._scale_norms(norms)

    def estimate_work(self, row_count: int, column_count: int) -> float:
        entry_work = _FEATURE_WORK * self.X.shape[1] + 2 * NONLINEARITY_WORK
        return row_count * column_count * entry_work

    def build_block(self, rows: IndexArray) -> StoredBlock:
        unique_rows, inverse_indices = np.unique(rows, return_inverse=True)
        return build_stored_block(self.compute_padded_gram(unique_rows), inverse_indices)

    def pack_rows(self, X: FloatArray, norms: FloatArray, rows: IndexArray) -> PackedRows:
        return pack_panels(X[rows], (norms[rows] - sum(self._amplitudes)) / 2, self.dtype)

    def pack_columns(self, columns: IndexArray) -> PackedRows:
        offsets = (self.norms[columns] - sum(self._amplitudes)) / 2
        return PackedRows(self.X[None, columns].astype(self.dtype, "C"), offsets.astype(self.dtype))

    def get_factors(self) -> Factors:
        return Factors.from_arrays(self._is_category, self._weights, self._amplitudes, self.dtype)

    def _scale_norms(self, norms: FloatArray) -> FloatArray:
        """Return `bounds` such that bounds[i] * bounds[j] is at least the norm of either row."""
        return np.maximum(norms, self._typical_norm) / math.sqrt(self._typical_norm)

    def _estimate_row_work(self, columns: PackedRows) -> float:
        return self.estimate_work(1, len(columns.offsets))

    def _multiply_panels(
        self,
        rows: PackedRows,
        panels: range,
        columns: PackedRows,
        coefficients: SparseCoefficients,
        out: FloatArray,
    ) -> None:
        sums = allocate_zeros((len(out), get_lane_count(self.dtype)), self.dtype)
        operands = self.get_factors(), rows, columns, panels.start, panels.stop
        _multiply_panels(*operands, coefficients, sums, out)

    def _tabulate_panels(
        self, rows: PackedRows, panels: range, columns: PackedRows, out: NDArray[Any]
    ) -> None:
        tabulate_panels(self.get_factors(), rows, columns, panels.start, panels.stop, out)
