"""The solver's interface to a kernel matrix, and the stored and ridged implementations."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from svmflow.kernels.compiling import (
    INLINE_OPTIONS,
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.parallel.threads import parallel_for
from svmflow.utils.types import FloatArray, IndexArray

if TYPE_CHECKING:
    from svmflow.kernels.additive import SumMatrix
    from svmflow.kernels.computed import ComputedMatrix

FLOAT_TYPES = (types.float32, types.float64)

_READ_WORK = 8  # The cost of reading one entry, in multiply-adds.
_MIN_SYMMETRIC_ROWS = 512  # From this size, a product gains from computing one triangle.
_MAX_FLOAT32_RIDGE = 1e12  # SMO divides a gain by it, and needs a normal float32.


Ridge = FloatArray  # The value that is added to each diagonal entry of a block.
NO_RIDGE = np.empty(0)


class Block(Protocol):
    """A square submatrix that compiled code reads by row. See `register_block`."""

    @property
    def diagonal(self) -> NDArray[Any]: ...

    @property
    def ridge(self) -> Ridge: ...


# The numba type of each block class, by the class and the item size of its entries.
BLOCK_TYPES: dict[tuple[type, int], Any] = {}


def register_block(
    block_class: type, make_field_types: Callable[[Any], list[Any]], write_row: Callable[..., None]
) -> None:
    """Make `compute_row` call `write_row` for blocks of `block_class`.

    `make_field_types` maps a float type to the types of the fields between `diagonal` and `ridge`.
    """
    ridge_type = make_writable_type(types.float64)
    for float_type in FLOAT_TYPES:
        fields = [make_writable_type(float_type), *make_field_types(float_type), ridge_type]
        BLOCK_TYPES[block_class, float_type.bitwidth // 8] = types.NamedTuple(fields, block_class)

    @overload(_compute_kernel_row, jit_options=INLINE_OPTIONS, strict=False)
    def select_writer(block: Any, row: Any, first: Any, out: Any) -> Callable[..., None] | None:
        return write_row if block.instance_class is block_class else None


@compile_inline
def compute_row(block: Block, row: int, first: int, out: NDArray[Any]) -> None:
    """Write block[row, first:] to `out`, which covers the diagonal and whole lanes."""
    _compute_kernel_row(block, row, first, out)
    if len(block.ridge):
        out[row - first] += block.ridge[row]


def _compute_kernel_row(block: Any, row: int, first: int, out: NDArray[Any]) -> None:
    raise TypeError("only compiled code can call this")


# (columns, weights) -> K[rows, columns] @ weights, for fixed rows.
Product = Callable[[IndexArray, FloatArray], FloatArray]


class KernelMatrix(Protocol):
    """The kernel matrix of the training rows: stored, computed on demand, or distributed."""

    def build_block(self, rows: IndexArray) -> Block:
        """Return K[rows, rows], in the form that the compiled SMO reads."""

    def prepare_product(self, rows: IndexArray) -> Product:
        """Return a function that multiplies these rows of the matrix by a sparse vector."""

    def to_float32(self) -> "KernelMatrix":
        """Return a faster float32 version, or `self` if there is none that is accurate enough."""

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        """Return a conservative estimate: K[i, j] errs by at most errors[i] * bounds[j]."""

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        """Return `bounds` such that |K[i, j]| <= bounds[i] * bounds[j]."""


class StoredBlock(NamedTuple):
    diagonal: NDArray[Any]
    matrix: NDArray[Any]
    rows: IndexArray
    ridge: Ridge = NO_RIDGE


def build_stored_block(matrix: NDArray[Any], rows: IndexArray) -> StoredBlock:
    matrix = matrix.view()
    matrix.flags.writeable = False  # Memory maps then use the same compiled signature.
    return StoredBlock(matrix[rows, rows], matrix, rows)


def _write_stored_row(block: StoredBlock, row: int, first: int, out: NDArray[Any]) -> None:
    entries, rows = block.matrix[block.rows[row]], block.rows[first : first + len(out)]
    for position in range(len(rows)):
        out[position] = entries[types.uint64(rows[position])]
    for position in range(len(rows), len(out)):
        out[position] = 0.0


register_block(
    StoredBlock,
    lambda float_type: [make_readonly_type(float_type, 2), make_writable_type(types.int64)],
    _write_stored_row,
)


class StoredMatrix:
    def __init__(
        self, entries: NDArray[Any], source: "ComputedMatrix | SumMatrix | None" = None
    ) -> None:
        """`source` computed the entries and estimates their errors. Without it, they are exact."""
        self.entries = np.ascontiguousarray(entries, np.float64 if source is None else None)
        if source is None:
            self._magnitudes = np.sqrt(np.maximum(entries.max(axis=1), -entries.min(axis=1)))
            self._entry_errors = 4 * np.finfo(np.float64).eps * self._magnitudes
        else:
            rows = np.arange(source.row_count)
            self._magnitudes = source.get_magnitude_bounds(rows)
            self._entry_errors = source.estimate_errors(rows)

    def build_block(self, rows: IndexArray) -> StoredBlock:
        return build_stored_block(self.entries, rows)

    def prepare_product(self, rows: IndexArray) -> Product:
        def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
            total = np.zeros(len(self.entries))

            def add_chunk(chunk: range) -> None:  # The matrix is symmetric.
                add_weighted_rows(
                    self.entries, columns, weights, chunk.start, total[chunk.start : chunk.stop]
                )

            parallel_for(add_chunk, len(total), _READ_WORK * len(columns) * len(total))
            return total[rows]

        return multiply

    def to_float32(self) -> "StoredMatrix":
        return self

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return self._entry_errors[rows]

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self._magnitudes[columns]


_WEIGHTED_ROWS_TYPES = make_readonly_type(types.int64), make_readonly_type(types.float64)


@compile_loop(
    *[
        (
            make_readonly_type(float_type, 2),
            *_WEIGHTED_ROWS_TYPES,
            types.int64,
            make_writable_type(types.float64),
        )
        for float_type in FLOAT_TYPES
    ]
)
def add_weighted_rows(
    entries: NDArray[Any], rows: IndexArray, weights: FloatArray, first: int, total: FloatArray
) -> None:
    # Reading four rows at a time keeps more cache misses in flight.
    for index in range(0, len(rows), 4):
        row_a, weight_a = _get_weighted_row(entries, rows, weights, index, first)
        row_b, weight_b = _get_weighted_row(entries, rows, weights, index + 1, first)
        row_c, weight_c = _get_weighted_row(entries, rows, weights, index + 2, first)
        row_d, weight_d = _get_weighted_row(entries, rows, weights, index + 3, first)
        for column in range(len(total)):
            total[column] += (weight_a * row_a[column] + weight_b * row_b[column]) + (
                weight_c * row_c[column] + weight_d * row_d[column]
            )


@compile_inline
def _get_weighted_row(
    entries: NDArray[Any], rows: IndexArray, weights: FloatArray, index: int, first: int
) -> tuple[NDArray[Any], float]:
    """An `index` past the end gives the last row, with a weight of zero."""
    last = min(index, len(rows) - 1)
    return entries[rows[last]][first:], weights[last] if index == last else 0.0


class CachedMatrix:
    """Stores the float32 matrix, which the solver reads many times, and computes the float64 one.

    Fits on any subsets of the rows can share it, also concurrently.
    """

    def __init__(self, source: "ComputedMatrix") -> None:
        self.source = source
        float32_source = source.to_float32()
        entries = float32_source.compute_padded_gram(np.arange(source.row_count))
        self._stored = StoredMatrix(entries, float32_source)

    @staticmethod
    def can_store(source: "ComputedMatrix", max_megabytes: float) -> bool:
        is_within_limit = 0 < 4 * source.row_count**2 <= max_megabytes * 2**20
        return is_within_limit and source.to_float32() is not source

    def __reduce__(self) -> tuple[Any, ...]:
        # The padding depends on the processor, and recomputing is faster than a network.
        return CachedMatrix, (self.source,)

    def build_block(self, rows: IndexArray) -> Block:
        return self.source.build_block(rows)

    def prepare_product(self, rows: IndexArray) -> Product:
        product = self.source.prepare_product(rows)

        def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
            # The check of a squared loss's gap needs the row of nearly every support vector.
            is_column = np.isin(rows, columns, kind="table")
            if np.count_nonzero(is_column) < max(0.7 * len(columns), _MIN_SYMMETRIC_ROWS):
                return product(columns, weights)
            sums, other_rows = np.empty(self.source.row_count), rows[~is_column]
            sums[columns] = self.source.multiply_gram(columns, weights)
            if len(other_rows):
                sums[other_rows] = self.source.prepare_product(other_rows)(columns, weights)
            return sums[rows]

        return multiply

    def to_float32(self) -> StoredMatrix:
        return self._stored

    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return self.source.estimate_errors(rows)

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self.source.get_magnitude_bounds(columns)


def add_ridge(matrix: KernelMatrix, rows: IndexArray, ridge: FloatArray | None) -> KernelMatrix:
    if ridge is None:
        return matrix
    ridge_by_row = np.zeros(rows.max() + 1)
    ridge_by_row[rows] = ridge
    return RidgedMatrix(matrix, ridge_by_row)


@dataclass(frozen=True)
class RidgedMatrix:
    """`base` plus a diagonal, as the squared hinge loss needs."""

    base: KernelMatrix
    ridge: FloatArray

    def build_block(self, rows: IndexArray) -> Block:
        block: Any = self.base.build_block(rows)
        block.diagonal[: len(rows)] += self.ridge[rows]
        return block._replace(ridge=self.ridge[rows])

    def prepare_product(self, rows: IndexArray) -> Product:
        product, ridge = self.base.prepare_product(rows), self.ridge[rows]

        def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
            diagonal_weights = np.bincount(columns, weights, len(self.ridge))[rows]
            return product(columns, weights) + ridge * diagonal_weights

        return multiply

    def to_float32(self) -> "RidgedMatrix":
        float32_matrix = self.base.to_float32()
        is_usable = float32_matrix is not self.base and self.ridge.max() < _MAX_FLOAT32_RIDGE
        return replace(self, base=float32_matrix) if is_usable else self

    # The ridge term is added in float64, so its error is within that of the gradient itself.
    def estimate_errors(self, rows: IndexArray) -> FloatArray:
        return self.base.estimate_errors(rows)

    def get_magnitude_bounds(self, columns: IndexArray) -> FloatArray:
        return self.base.get_magnitude_bounds(columns)
