"""Matrix products and inverses with the same bits on any processor, which BLAS does not give."""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_inline, compile_loop, make_writable_type
from svmflow.kernels.matrix import FLOAT_TYPES
from svmflow.kernels.simd import (
    TILE_SIZE,
    allocate_aligned,
    get_width,
    load,
    mirror_tile,
    multiply_add,
    store,
)

SIZE_MULTIPLE = 64  # A multiple of every lane count.
_PACKED_ROWS = 128  # This many rows of a panel stay in the L1 cache.
_PIVOT_COUNT = 32  # Pivots whose updates are applied as one matrix product.
_BAND_ROWS = 128


def round_up_size(size: int) -> int:
    return -(-size // SIZE_MULTIPLE) * SIZE_MULTIPLE


def add_product(
    out: NDArray[Any], left: NDArray[Any], right: NDArray[Any], is_symmetric: bool = False
) -> None:
    """Add `left @ right` to `out`, which has an even row count and a width from `round_up_size`.

    With `is_symmetric`, only the lower triangle of `out` is valid. See `mirror_lower_triangle`.
    """
    if len(out) % 2 or out.shape[1] % SIZE_MULTIPLE or len(right) != left.shape[1]:
        raise ValueError(f"cannot add {left.shape} @ {right.shape} to {out.shape}")
    _run_product(out, left, right, is_symmetric, _allocate_packed(out.dtype))


def _allocate_packed(dtype: Any) -> NDArray[Any]:
    return allocate_aligned((_PACKED_ROWS * SIZE_MULTIPLE,), dtype)


def invert_matrix(matrix: NDArray[Any]) -> None:
    """Overwrite a positive definite matrix with its inverse. Only the lower triangle is read.

    The width is from `round_up_size`. This is the sweep operator (Goodnight, 1979) in blocks.
    """
    size = len(matrix)
    panel, right = (allocate_aligned((_PIVOT_COUNT, size), matrix.dtype) for _ in range(2))
    left = np.empty((size, _PIVOT_COUNT), matrix.dtype)
    _sweep_matrix(matrix, panel, left, right, _allocate_packed(matrix.dtype))
    np.negative(matrix, out=matrix)
    mirror_lower_triangle(matrix)


@compile_inline
def _add_product(
    out: NDArray[Any],
    left: NDArray[Any],
    right: NDArray[Any],
    is_symmetric: bool,
    packed: NDArray[Any],
) -> None:
    lanes = get_width(out)
    for start in range(0, len(right), _PACKED_ROWS):
        count = min(_PACKED_ROWS, len(right) - start)
        for column in range(0, out.shape[1], lanes):
            for index in range(count):
                store(packed, index * lanes, load(right[start + index], column))
            for row in range(column if is_symmetric else 0, len(out), 2):
                first, second = load(out[row], column), load(out[row + 1], column)
                first_factors, second_factors = left[row, start:], left[row + 1, start:]
                for index in range(count):
                    values = load(packed, index * lanes)
                    first = multiply_add(values, first_factors[index], first)
                    second = multiply_add(values, second_factors[index], second)
                store(out[row], column, first)
                store(out[row + 1], column, second)


@compile_loop(
    *[
        (*[make_writable_type(float_type, 2)] * 3, types.boolean, make_writable_type(float_type))
        for float_type in FLOAT_TYPES
    ]
)
def _run_product(
    out: NDArray[Any],
    left: NDArray[Any],
    right: NDArray[Any],
    is_symmetric: bool,
    packed: NDArray[Any],
) -> None:
    _add_product(out, left, right, is_symmetric, packed)


@compile_inline
def _sweep_panel(panel: NDArray[Any], start: int, left: NDArray[Any], right: NDArray[Any]) -> None:
    """Sweep the rows from `start`, and write the update of all other rows as `left @ right`."""
    lanes, size = get_width(panel), panel.shape[1]
    for row in range(len(panel)):
        for index in range(row):
            panel[index, start + row] = panel[row, start + index]
    for index in range(len(panel)):
        pivot_row, pivot_column = right[index], start + index
        inverse_pivot = panel.dtype.type(1) / panel[index, pivot_column]
        for column in range(0, size, lanes):
            values = load(panel[index], column)
            store(pivot_row, column, values)
            store(panel[index], column, values * inverse_pivot)
        for column in range(size):
            left[column, index] = -panel[index, column]
        for row in range(len(panel)):
            if row != index:
                factor, target = left[start + row, index], panel[row]
                for column in range(0, size, lanes):
                    values = load(pivot_row, column)
                    store(target, column, multiply_add(values, factor, load(target, column)))
                target[pivot_column] = -factor
        panel[index, pivot_column] = -inverse_pivot


@compile_loop(
    *[
        (*[make_writable_type(float_type, 2)] * 4, make_writable_type(float_type))
        for float_type in FLOAT_TYPES
    ]
)
def _sweep_matrix(
    matrix: NDArray[Any],
    panel: NDArray[Any],
    left: NDArray[Any],
    right: NDArray[Any],
    packed: NDArray[Any],
) -> None:
    """Replace the lower triangle with that of the negative inverse."""
    for start in range(0, len(matrix), _PIVOT_COUNT):
        stop = start + _PIVOT_COUNT
        for index in range(_PIVOT_COUNT):
            for column in range(0, stop, get_width(matrix)):
                store(panel[index], column, load(matrix[start + index], column))
        for row in range(types.uint64(stop), types.uint64(len(matrix))):
            entries = matrix[row, start:]
            for index in range(_PIVOT_COUNT):
                panel[index, row] = entries[index]
        _sweep_panel(panel, start, left, right)
        _add_product(matrix, left, right, True, packed)
        for index in range(_PIVOT_COUNT):
            for column in range(0, stop, get_width(matrix)):
                store(matrix[start + index], column, load(panel[index], column))
        for row in range(types.uint64(stop), types.uint64(len(matrix))):
            entries = matrix[row, start:]
            for index in range(_PIVOT_COUNT):
                entries[index] = panel[index, row]


def mirror_lower_triangle(matrix: NDArray[Any]) -> None:
    mirror_rows(matrix, 0, len(matrix))


@compile_loop(
    *[(make_writable_type(float_type, 2), types.int64, types.int64) for float_type in FLOAT_TYPES]
)
def mirror_rows(matrix: NDArray[Any], first_row: int, stop_row: int) -> None:
    """Copy these rows of the lower triangle to the same columns of the upper triangle."""
    for band_start in range(first_row, stop_row, _BAND_ROWS):
        band_stop = min(band_start + _BAND_ROWS, stop_row)
        for column in range(0, band_stop, TILE_SIZE):
            for row in range(max(band_start, column), band_stop, TILE_SIZE):
                if column + TILE_SIZE <= row <= band_stop - TILE_SIZE:
                    mirror_tile(matrix, row, column)
                    continue
                for source_row in range(row, min(row + TILE_SIZE, band_stop)):
                    for source_column in range(column, min(column + TILE_SIZE, source_row)):
                        matrix[source_column, source_row] = matrix[source_row, source_column]
