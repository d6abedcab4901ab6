"""The packed layouts of dense rows, and the compiled loops that fill them.

Matrix rows are packed into panels, one row per SIMD lane. Columns are packed in pairs that list
only their nonzero features, so one-hot data is cheap.
"""

from typing import Any, NamedTuple

from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.kernels.formula import (
    EXPONENTIAL,
    KERNEL_PARAMS_TYPE,
    KernelParams,
    apply_nonlinearity,
)
from svmflow.kernels.matrix import FLOAT_TYPES
from svmflow.kernels.simd import get_width, load, store
from svmflow.utils.types import FloatArray, IndexArray

_NORM_BATCH_ROWS = 8  # Interleaving rows hides the latency of each addition.


class RowPanels(NamedTuple):
    """Matrix rows, padded to whole panels with copies of the last row."""

    values: NDArray[Any]  # panel, feature, lane
    offsets: NDArray[Any]
    diagonal: NDArray[Any]


class ColumnPairs(NamedTuple):
    """Matrix columns in pairs, with a list of nonzero features per pair."""

    starts: IndexArray
    features: NDArray[Any]
    values: NDArray[Any]  # list entry, column of the pair
    offsets: NDArray[Any]


_SOURCE_TYPES = (
    KERNEL_PARAMS_TYPE,
    make_readonly_type(types.float64),
    make_readonly_type(types.float64, 2),
    make_readonly_type(types.float64),
    make_readonly_type(types.int64),
)


def make_panels_type(float_type: Any) -> Any:
    return types.NamedTuple(
        [
            make_writable_type(float_type, 3),
            make_writable_type(float_type),
            make_writable_type(float_type),
        ],
        RowPanels,
    )


def make_pairs_type(float_type: Any) -> Any:
    fields = [
        make_writable_type(types.int64),
        make_writable_type(types.uint32),
        make_writable_type(float_type, 2),
        make_writable_type(float_type),
    ]
    return types.NamedTuple(fields, ColumnPairs)


@compile_inline
def _compute_offset(params: KernelParams, norm: float) -> float:
    return params.norm_weight * norm + params.half_coef0


@compile_loop(
    (
        KERNEL_PARAMS_TYPE,
        make_readonly_type(types.float64, 2),
        make_readonly_type(types.float64),
        make_writable_type(types.float64),
    )
)
def write_norms(params: KernelParams, X: FloatArray, center: FloatArray, norms: FloatArray) -> None:
    for first in range(0, len(X), _NORM_BATCH_ROWS):
        rows = range(types.uint64(first), types.uint64(min(first + _NORM_BATCH_ROWS, len(norms))))
        for row in rows:
            norms[row] = 0.0
        for feature in range(len(center)):
            for row in rows:
                value = (X[row, feature] - center[feature]) * params.scale
                norms[row] += abs(value) if params.is_l1 else value * value


@compile_loop(
    *[
        (*_SOURCE_TYPES, types.int64, types.int64, make_panels_type(float_type))
        for float_type in FLOAT_TYPES
    ]
)
def pack_panels(
    params: KernelParams,
    center: FloatArray,
    X: FloatArray,
    norms: FloatArray,
    rows: IndexArray,
    start: int,
    stop: int,
    out: RowPanels,
) -> None:
    lanes, is_distance = get_width(out.values), params.nonlinearity == EXPONENTIAL
    for panel in range(start, stop):
        values, first = out.values[panel], panel * lanes
        for lane in range(lanes):
            row = rows[min(first + lane, len(rows) - 1)]
            sample = X[row]
            for feature in range(len(center)):
                values[feature, lane] = (sample[feature] - center[feature]) * params.scale
            out.offsets[first + lane] = _compute_offset(params, norms[row])
            out.diagonal[first + lane] = 0.0 if is_distance else norms[row] + 2 * params.half_coef0
        store(out.diagonal, first, apply_nonlinearity(params, load(out.diagonal, first)))


@compile_loop(*[(*_SOURCE_TYPES, make_pairs_type(float_type)) for float_type in FLOAT_TYPES])
def pack_pairs(
    params: KernelParams,
    center: FloatArray,
    X: FloatArray,
    norms: FloatArray,
    columns: IndexArray,
    out: ColumnPairs,
) -> None:
    entry_count = types.uint64(0)
    out.starts[0] = 0
    for pair in range(len(out.starts) - 1):
        first_row, second_row = columns[2 * pair], columns[min(2 * pair + 1, len(columns) - 1)]
        first_sample, second_sample = X[first_row], X[second_row]
        for feature in range(len(center)):
            first = (first_sample[feature] - center[feature]) * params.scale
            second = (second_sample[feature] - center[feature]) * params.scale
            out.features[entry_count] = feature
            out.values[entry_count, 0] = first
            out.values[entry_count, 1] = second
            entry_count += types.uint64((first != 0) | (second != 0) | params.uses_differences)
        out.starts[pair + 1] = entry_count
        out.offsets[2 * pair] = _compute_offset(params, norms[first_row])
        out.offsets[2 * pair + 1] = _compute_offset(params, norms[second_row])
