"""The base class of matrices that compute entries on demand, and their weighted sums."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_writable_type,
)
from svmflow.kernels.formula import (
    EXPONENTIAL,
    KernelParams,
    apply_nonlinearity,
    compute_magnitude_bounds,
    count_roundings,
    raise_if_overflowing,
)
from svmflow.kernels.linalg import mirror_rows
from svmflow.kernels.matrix import FLOAT_TYPES, Block, Product, add_weighted_rows
from svmflow.kernels.simd import (
    allocate_aligned,
    broadcast,
    get_lane_count,
    get_width,
    load,
    load_scalar,
    multiply_add,
    store,
)
from svmflow.parallel.threads import parallel_for, parallel_map
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

CORRELATED_ERROR_FRACTION = 1 / 64

NONLINEARITY_WORK = 12  # The cost of one nonlinearity, in multiply-adds.
RUN_COLUMNS = (
    32  # Columns that are summed in the matrix's dtype before the sum is added in float64.
)
_MAX_FLOAT32_ERROR = 1e-2


class SparseCoefficients(NamedTuple):
    """A CSR matrix of weights, with a row per kernel matrix column and a column per output.

    `starts` has one extra empty row, which pads an odd column count.
    """

    starts: IndexArray
    outputs: IndexArray
    weights: FloatArray


SPARSE_COEFFICIENTS_TYPE = types.NamedTuple(
    [make_writable_type(types.int64)] * 2 + [make_writable_type(types.float64)], SparseCoefficients
)


def build_single_output(weights: FloatArray) -> SparseCoefficients:
    starts = np.arange(len(weights) + 2)
    starts[-1] -= 1
    return SparseCoefficients(starts, np.zeros(len(weights), np.int64), weights)


def compute_error_growth(sum_of_squares: Any, sum_of_magnitudes: Any) -> Any:
    """Return the error of a weighted sum, as a multiple of the error of one entry.

    Errors mostly accumulate as a random walk. Those of nearly equal rows are correlated, so a
    fraction of the absolute sum is added.
    """
    return 2 * np.sqrt(sum_of_squares) + sum_of_magnitudes * CORRELATED_ERROR_FRACTION


@compile_inline
def accumulate_entries(
    sums: NDArray[Any], coefficients: SparseCoefficients, column: int, entries: Any
) -> None:
    for entry in range(
        types.uint64(coefficients.starts[column]), types.uint64(coefficients.starts[column + 1])
    ):
        start = coefficients.outputs[entry] * get_width(sums)
        store(sums, start, multiply_add(entries, coefficients.weights[entry], load(sums, start)))


@compile_inline
def flush_sums(sums: NDArray[Any], out: FloatArray, first_row: int) -> None:
    """Add a panel's `sums` to the float64 totals in `out`, and reset them to zero."""
    for output in range(len(out)):
        totals = out[output, first_row:]
        for lane in range(get_width(sums)):
            totals[lane] += sums[output, lane]
        store(sums, output * get_width(sums), broadcast(sums, 0.0))


@compile_inline
def get_flush_interval(output_count: int) -> int:
    # With many outputs, each receives few of the summands.
    return RUN_COLUMNS * (1 + output_count // (2 * RUN_COLUMNS))


@compile_inline
def _has_one_weight_per_column(
    coefficients: SparseCoefficients, output_count: int, first_column: int, count: int
) -> bool:
    """Whether these columns have one sum, which can stay in registers."""
    starts = coefficients.starts
    return output_count == 1 and starts[first_column + count] - starts[first_column] == count


@compile_inline
def accumulate_run(
    params: KernelParams,
    arguments: NDArray[Any],
    coefficients: SparseCoefficients,
    first_column: int,
    sums: NDArray[Any],
    out: FloatArray,
    first_row: int,
) -> None:
    """Add a run's weighted entries to a panel's `sums`, and flush those to `out` when due.

    `arguments` has a row of lanes for each column from `first_column`.
    """
    remaining_count, lanes = len(coefficients.starts) - 2 - first_column, get_width(sums)
    count, first_weight = min(RUN_COLUMNS, remaining_count), coefficients.starts[first_column]
    is_one_sum = _has_one_weight_per_column(coefficients, len(out), first_column, count)
    if is_one_sum and params.nonlinearity == EXPONENTIAL:  # The common case has no branch.
        total = broadcast(sums, 0.0)
        for index in range(count):
            entries = apply_nonlinearity(params, load(arguments, index * lanes))
            weight = load_scalar(coefficients.weights, first_weight + index)
            total = multiply_add(entries, weight, total)
        store(sums, 0, total)
    else:
        for index in range(count):
            entries = apply_nonlinearity(params, load(arguments, index * lanes))
            accumulate_entries(sums, coefficients, first_column + index, entries)
    if count == remaining_count or (first_column + count) % get_flush_interval(len(out)) == 0:
        flush_sums(sums, out, first_row)


@compile_loop(
    *[
        (
            make_writable_type(float_type),
            make_writable_type(float_type, 2),
            SPARSE_COEFFICIENTS_TYPE,
            make_writable_type(types.float64, 2),
        )
        for float_type in FLOAT_TYPES
    ]
)
def _multiply_row(
    entries: NDArray[Any], sums: NDArray[Any], coefficients: SparseCoefficients, out: FloatArray
) -> None:
    """As `accumulate_run` and in the same order, for one row whose `entries` are given."""
    flush_interval = get_flush_interval(len(out))
    for start in range(0, len(entries), flush_interval):
        count = min(flush_interval, len(entries) - start)
        if _has_one_weight_per_column(coefficients, len(out), start, count):
            total, first_weight = broadcast(sums, 0.0), coefficients.starts[start]
            for index in range(count):
                weight = load_scalar(coefficients.weights, first_weight + index)
                total = multiply_add(load_scalar(entries, start + index), weight, total)
            store(sums, 0, total)
        else:
            for column in range(start, start + count):
                accumulate_entries(sums, coefficients, column, broadcast(sums, entries[column]))
        for output in range(len(out)):
            out[output, 0] += sums[output, 0]
            store(sums, output * get_width(sums), broadcast(sums, 0.0))


class ComputedMatrix(ABC):
    """Packs rows into panels, by default one row per SIMD lane, and columns into a second layout.

    A subclass defines both layouts, which have one of `offsets` per row, and the compiled loops.
    """

    dtype: type[np.floating[Any]] = np.float64
    can_pack_samples = False
    band_size = 128  # Gram matrix columns per task: a multiple of the lane count.

    def __init__(self, params: KernelParams, X: FeatureMatrix, summand_count: float) -> None:
        self.params = params
        self.X = X
        self.row_count: int = X.shape[0]
        self._summand_count = summand_count  # In the sum over the features.
        self.norms = self.compute_norms(X)
        self._max_norm = float(self.norms.max(initial=0.0))
        raise_if_overflowing(params, self._max_norm)

    @abstractmethod
    def convert_format(self, X: FeatureMatrix) -> FeatureMatrix:
        """Return `X` as dense or sparse, whichever this matrix uses."""

    @abstractmethod
    def compute_norms(self, X: FeatureMatrix) -> FloatArray: ...

    @abstractmethod
    def pack_rows(self, X: FeatureMatrix, norms: FloatArray, rows: IndexArray) -> Any: ...

    @abstractmethod
    def pack_columns(self, columns: IndexArray) -> Any: ...

    @abstractmethod
    def build_block(self, rows: IndexArray) -> Block: ...

    @abstractmethod
    def _estimate_row_work(self, columns: Any) -> float: ...

    @abstractmethod
    def _multiply_panels(
        self,
        rows: Any,
        panels: range,
        columns: Any,
        coefficients: SparseCoefficients,
        out: FloatArray,
    ) -> None:
        """Add K[row, :] · coefficients[:, output] to out[output, row].

        The order of a row's sum does not depend on its panel or thread.
        """

    @abstractmethod
    def _tabulate_panels(self, rows: Any, panels: range, columns: Any, out: FloatArray) -> None:
        """Write K[row, column] to out[column, row]."""

    def pack_samples(self, X: FeatureMatrix, norms: FloatArray, rows: IndexArray, /) -> Any:
        """As `pack_columns`, for new samples. Only if `can_pack_samples`."""
        raise NotImplementedError

    def _tabulate_column(self, rows: Any, panels: range, column: Any, out: NDArray[Any]) -> None:
        self._tabulate_panels(rows, panels, column, out[None])

    def _get_panel_size(self, rows: Any) -> int:
        return get_lane_count(self.dtype)

    def to_float32(self) -> Self:
        return self

    def _convert_to_float32(self, *candidates: KernelParams) -> Self:
        """Return a float32 copy with the first accurate one of `candidates`, or else `self`."""
        matrix, max_norm = copy.copy(self), np.array(self._max_norm)
        matrix.dtype = np.float32
        for matrix.params in candidates:
            error = matrix.estimate_errors_at_norms(max_norm)
            if error * compute_magnitude_bounds(self.params, max_norm) < _MAX_FLOAT32_ERROR:
                return matrix
        return self

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return compute_magnitude_bounds(self.params, self.norms[columns])

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return self.estimate_errors_at_norms(self.norms[rows])

    def estimate_errors_at_norms(
        self, norms: FloatArray, extra_roundings: float = 0.0
    ) -> FloatArray:
        """As `estimate_errors`, for any rows with these `norms`."""
        counts = count_roundings(
            self.params, norms, self._max_norm, self._summand_count, extra_roundings
        )
        return float(np.finfo(self.dtype).eps) / 2 * counts

    def estimate_work(self, row_count: int, column_count: int) -> float:
        return row_count * column_count * (self._summand_count + NONLINEARITY_WORK)

    def prepare_product(self, rows: IndexArray) -> Product:
        return _PackedProduct(self, rows)

    def multiply(
        self, rows: Any, columns: Any, coefficients: SparseCoefficients, output_count: int
    ) -> FloatArray:
        """Return (K @ coefficients) transposed, including the padding of the panels."""
        out = np.zeros((output_count, len(rows.offsets)))
        parallel_for(
            lambda panels: self._multiply_panels(rows, panels, columns, coefficients, out),
            -(-len(rows.offsets) // self._get_panel_size(rows)),
            len(rows.offsets) * self._estimate_row_work(columns),
        )
        return out

    def multiply_column(
        self, rows: Any, column: Any, coefficients: SparseCoefficients, output_count: int
    ) -> FloatArray:
        """As `multiply` for one sample, packed as a `column` since it would fill one lane."""
        entries = np.empty(len(rows.offsets), self.dtype)
        parallel_for(
            lambda panels: self._tabulate_column(rows, panels, column, entries),
            -(-len(entries) // self._get_panel_size(rows)),
            len(entries) * self._estimate_row_work(column),
        )
        sums = np.zeros((output_count, get_lane_count(self.dtype)), self.dtype)
        out = np.zeros((output_count, 1))
        _multiply_row(entries[: self.row_count], sums, coefficients, out)
        return out

    def compute_padded_gram(self, rows: IndexArray) -> FloatArray:
        """Return K[rows, rows], padded to whole panels. One triangle is computed and mirrored."""
        size, packed = len(rows), self.pack_rows(self.X, self.norms, rows)
        out = allocate_aligned((len(packed.offsets),) * 2, self.dtype)

        def fill_band(start: int) -> None:
            stop = min(start + self.band_size, size)
            panels = range(-(-stop // self._get_panel_size(packed)))
            self._tabulate_panels(packed, panels, self.pack_columns(rows[start:stop]), out[start:])

        def mirror_band(start: int) -> None:
            mirror_rows(out, start, min(start + self.band_size, size))

        # A band's last panel can extend into the upper triangle, so the mirroring must wait.
        for process_band in fill_band, mirror_band:
            parallel_map(process_band, range(0, size, self.band_size)[::-1])
        out[size:], out[:, size:] = 0, 0
        if self.params.nonlinearity == EXPONENTIAL:
            np.fill_diagonal(out, 1)
        return out

    def multiply_gram(self, rows: IndexArray, weights: FloatArray) -> FloatArray:
        """Return K[rows, rows] @ weights. One triangle is computed, and none of it is kept."""
        packed = self.pack_rows(self.X, self.norms, rows)
        panel_size = self._get_panel_size(packed)

        def multiply_band(start: int) -> FloatArray:
            stop = min(start + self.band_size, len(rows))
            panels, sums = range(-(-stop // panel_size)), np.zeros(stop)
            width = min(len(panels) * panel_size, len(packed.offsets))
            band = allocate_aligned((self.band_size, width), self.dtype)
            self._tabulate_panels(packed, panels, self.pack_columns(rows[start:stop]), band)
            add_weighted_rows(band, np.arange(stop - start), weights[start:stop], 0, sums)
            mirrored = band[: stop - start, :start]
            sums[start:] += np.multiply(mirrored, weights[:start], out=mirrored).sum(axis=1)
            return sums

        totals = np.zeros(len(rows))
        for sums in parallel_map(multiply_band, range(0, len(rows), self.band_size)[::-1]):
            totals[: len(sums)] += sums
        return totals


@dataclass
class _PackedProduct:
    matrix: ComputedMatrix
    rows: IndexArray

    @cached_property
    def _packed(self) -> Any:
        return self.matrix.pack_rows(self.matrix.X, self.matrix.norms, self.rows)

    def __call__(self, columns: IndexArray, weights: FloatArray) -> FloatArray:
        packed_columns = self.matrix.pack_columns(columns)
        sums = self.matrix.multiply(self._packed, packed_columns, build_single_output(weights), 1)
        return sums[0, : len(self.rows)]

    def __reduce__(self) -> tuple[Any, ...]:
        # The panel layout depends on the processor, and Dask may move a product to another.
        return _PackedProduct, (self.matrix, self.rows)
