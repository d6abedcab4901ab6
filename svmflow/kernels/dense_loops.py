"""The compiled loops over packed dense rows. K[i, j] and K[j, i] are bit-identical.

A panel meets a run of columns in two passes: one sums over the features, and one applies the
nonlinearity. In a single loop, LLVM would spill the sums to make room for the constants.
"""

import math
from typing import Any

from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_inline, compile_loop, make_writable_type
from svmflow.kernels.computed import (
    RUN_COLUMNS,
    SPARSE_COEFFICIENTS_TYPE,
    SparseCoefficients,
    accumulate_run,
    get_flush_interval,
)
from svmflow.kernels.dense_layout import ColumnPairs, RowPanels, make_pairs_type, make_panels_type
from svmflow.kernels.formula import KERNEL_PARAMS_TYPE, KernelParams, apply_nonlinearity, clamp
from svmflow.kernels.matrix import FLOAT_TYPES
from svmflow.kernels.simd import (
    broadcast,
    compute_abs,
    get_width,
    load,
    load_scalar,
    multiply_add,
    store,
)
from svmflow.utils.types import FloatArray

_RUN_PAIRS = RUN_COLUMNS // 2
_SLICE_FEATURES = 96  # This many features of a panel stay in the L1 cache during a run.
# Columns are processed in batches of about this many values, which stay in the L2 cache.
_CACHED_FEATURES = 2**17


@compile_inline
def _add_feature(uses_differences: bool, is_l1: bool, total: Any, lanes: Any, value: float) -> Any:
    if uses_differences:
        difference = lanes - value
        if is_l1:
            return total + compute_abs(difference)
        return multiply_add(difference, difference, total)
    if is_l1:  # |u| + |v| - |u - v| is twice the overlap of the intervals [0, u] and [0, v].
        overlap = clamp(lanes, min(value, 0.0), max(value, 0.0))
        return multiply_add(overlap, math.copysign(2.0, value), total)
    return multiply_add(lanes, value, total)


@compile_inline
def compute_panel_entries(
    params: KernelParams, rows: RowPanels, columns: ColumnPairs, panel: int, column: int
) -> Any:
    values, lanes, side = rows.values[panel], get_width(rows.values), types.uint64(column & 1)
    total = broadcast(values, 0.0)
    if not params.uses_differences:
        total = load(rows.offsets, panel * lanes) + columns.offsets[types.uint64(column)]
    pair = types.uint64(column >> 1)
    for entry in range(
        types.uint64(columns.starts[pair]), types.uint64(columns.starts[pair + types.uint64(1)])
    ):
        features, value = load(values, columns.features[entry] * lanes), columns.values[entry, side]
        total = _add_feature(params.uses_differences, params.is_l1, total, features, value)
    if params.uses_differences:
        total = total * params.norm_weight
    return apply_nonlinearity(params, total)


@compile_inline
def _sum_features(
    uses_differences: bool, is_l1: bool, operands: Any, arguments: NDArray[Any]
) -> None:
    """Write the sums of a panel and a run of pairs to `arguments`, by slices of features."""
    values, offsets, starts, features, pair_values, pair_offsets = operands
    lanes, pair_count = get_width(arguments), len(starts) - 1
    last_slice = (starts[pair_count] - starts[0]) // (_RUN_PAIRS * (_SLICE_FEATURES + 1))
    for slice_index in range(last_slice + 1):
        for pair in range(pair_count):
            first = second = broadcast(arguments, 0.0)
            if slice_index:
                first = load(arguments, 2 * pair * lanes)
                second = load(arguments, (2 * pair + 1) * lanes)
            elif not uses_differences:
                first = load(offsets, 0) + load_scalar(pair_offsets, 2 * pair)
                second = load(offsets, 0) + load_scalar(pair_offsets, 2 * pair + 1)
            start = starts[pair] + slice_index * _SLICE_FEATURES
            stop = starts[types.uint64(pair + 1)]
            if slice_index < last_slice:
                stop = min(stop, start + _SLICE_FEATURES)
            entries = range(types.uint64(start), types.uint64(stop))
            # The overlap formula has registers for only one column at a time.
            is_paired = uses_differences or not is_l1
            for entry in entries:
                row_values = load(values, features[entry] * lanes)
                value = load_scalar(pair_values, entry + entry)
                first = _add_feature(uses_differences, is_l1, first, row_values, value)
                if is_paired:
                    value = load_scalar(pair_values, entry + entry + types.uint64(1))
                    second = _add_feature(uses_differences, is_l1, second, row_values, value)
            if not is_paired:
                for entry in entries:
                    row_values = load(values, features[entry] * lanes)
                    value = load_scalar(pair_values, entry + entry + types.uint64(1))
                    second = _add_feature(uses_differences, is_l1, second, row_values, value)
            store(arguments, 2 * pair * lanes, first)
            store(arguments, (2 * pair + 1) * lanes, second)


@compile_inline
def _compute_arguments(
    params: KernelParams,
    rows: RowPanels,
    panel: int,
    columns: ColumnPairs,
    first_column: int,
    arguments: NDArray[Any],
) -> None:
    """Write the nonlinearity's `arguments` for a panel and the run from `first_column`."""
    lanes, starts = get_width(arguments), columns.starts[first_column // 2 :][: _RUN_PAIRS + 1]
    offsets, pair_offsets = rows.offsets[panel * lanes :], columns.offsets[first_column:]
    operands = rows.values[panel], offsets, starts, columns.features, columns.values, pair_offsets
    # Constant flags give each formula a loop of its own. As literals, numba would compile each.
    yes, no = types.boolean(True), types.boolean(False)
    if params.uses_differences:
        if params.is_l1:
            _sum_features(yes, yes, operands, arguments)
        else:
            _sum_features(yes, no, operands, arguments)
        for start in range(0, 2 * (len(starts) - 1) * lanes, lanes):
            store(arguments, start, load(arguments, start) * params.norm_weight)
    elif params.is_l1:
        _sum_features(no, yes, operands, arguments)
    else:
        _sum_features(no, no, operands, arguments)


def _make_operand_types(float_type: Any) -> tuple[Any, ...]:
    panels_type, pairs_type = make_panels_type(float_type), make_pairs_type(float_type)
    return KERNEL_PARAMS_TYPE, panels_type, types.int64, types.int64, pairs_type


@compile_loop(
    *[
        (*_make_operand_types(float_type), make_writable_type(float_type))
        for float_type in FLOAT_TYPES
    ]
)
def tabulate_first_column(
    params: KernelParams,
    rows: RowPanels,
    start: int,
    stop: int,
    columns: ColumnPairs,
    out: NDArray[Any],
) -> None:
    for panel in range(start, stop):
        store(out, panel * get_width(out), compute_panel_entries(params, rows, columns, panel, 0))


@compile_loop(
    *[
        (
            *_make_operand_types(float_type),
            make_writable_type(float_type, 2),
            SPARSE_COEFFICIENTS_TYPE,
            make_writable_type(types.float64, 2),
        )
        for float_type in FLOAT_TYPES
    ]
)
def multiply_tiles(
    params: KernelParams,
    rows: RowPanels,
    start: int,
    stop: int,
    columns: ColumnPairs,
    scratch: NDArray[Any],
    coefficients: SparseCoefficients,
    out: FloatArray,
) -> None:
    arguments, sums, lanes = scratch[:RUN_COLUMNS], scratch[RUN_COLUMNS:], get_width(scratch)
    column_count, flush_interval = len(columns.offsets), get_flush_interval(len(out))
    batch = flush_interval * (
        _CACHED_FEATURES * column_count // (flush_interval * columns.starts[-1] + 1) + 1
    )
    for batch_start in range(0, column_count, batch):
        for panel in range(start, stop):
            for run in range(batch_start, min(batch_start + batch, column_count), RUN_COLUMNS):
                _compute_arguments(params, rows, panel, columns, run, arguments)
                accumulate_run(params, arguments, coefficients, run, sums, out, panel * lanes)


@compile_loop(
    *[
        (*_make_operand_types(float_type), *[make_writable_type(float_type, 2)] * 2)
        for float_type in FLOAT_TYPES
    ]
)
def tabulate_tiles(
    params: KernelParams,
    rows: RowPanels,
    start: int,
    stop: int,
    columns: ColumnPairs,
    arguments: NDArray[Any],
    out: NDArray[Any],
) -> None:
    lanes = get_width(out)
    for panel in range(start, stop):
        for run in range(0, len(columns.offsets), RUN_COLUMNS):
            _compute_arguments(params, rows, panel, columns, run, arguments)
            for index in range(min(RUN_COLUMNS, len(columns.offsets) - run)):
                entries = apply_nonlinearity(params, load(arguments, index * lanes))
                store(out[run + index], panel * lanes, entries)
