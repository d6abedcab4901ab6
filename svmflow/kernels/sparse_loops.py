"""The packed layouts of sparse rows, and their compiled loops.

Matrix rows are indexed by feature in panels of many rows, so a column visits only the rows with
which it has a feature in common. The frequent features, which have the lowest indices, are stored
as a dense block instead, and are summed in SIMD registers.
"""

import math
from typing import Any, NamedTuple

from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_inline, compile_loop, make_writable_type
from svmflow.kernels.computed import (
    RUN_COLUMNS,
    SPARSE_COEFFICIENTS_TYPE,
    SparseCoefficients,
    accumulate_run,
)
from svmflow.kernels.formula import (
    EXPONENTIAL,
    KERNEL_PARAMS_TYPE,
    KernelParams,
    apply_nonlinearity,
)
from svmflow.kernels.matrix import FLOAT_TYPES
from svmflow.kernels.simd import (
    broadcast,
    compute_abs,
    get_width,
    load,
    load_scalar,
    multiply_add,
    select_if_greater,
    store,
)
from svmflow.utils.types import FloatArray, IndexArray


class SparseSamples(NamedTuple):
    """The rows `indices` of a CSR matrix with sorted features."""

    starts: IndexArray
    features: NDArray[Any]
    values: FloatArray
    indices: IndexArray
    offsets: FloatArray  # One for each of `indices`.


class IndexedPanels(NamedTuple):
    """Matrix rows: a dense block, and an inverted index for each panel."""

    panel_size: int  # A multiple of the lane count.
    frequent_values: NDArray[Any]  # group of rows, feature, lane
    starts: IndexArray  # panel, feature
    positions: NDArray[Any]  # The row of each of `values`, within its panel.
    values: NDArray[Any]
    offsets: NDArray[Any]  # Padded to whole lanes.


_INDICES_TYPE, _FLOATS_TYPE = make_writable_type(types.int64), make_writable_type(types.float64)
SAMPLES_TYPE = types.NamedTuple(
    [_INDICES_TYPE, make_writable_type(types.uint32), _FLOATS_TYPE, _INDICES_TYPE, _FLOATS_TYPE],
    SparseSamples,
)


def make_panels_type(float_type: Any) -> Any:
    fields = [
        types.int64,
        make_writable_type(float_type, 3),
        make_writable_type(types.int64, 2),
        make_writable_type(types.uint32),
        *[make_writable_type(float_type)] * 2,
    ]
    return types.NamedTuple(fields, IndexedPanels)


@compile_inline
def _get_entry_range(starts: IndexArray, index: int) -> range:
    return range(
        types.uint64(starts[types.uint64(index)]), types.uint64(starts[types.uint64(index + 1)])
    )


@compile_loop(*[(SAMPLES_TYPE, make_panels_type(float_type)) for float_type in FLOAT_TYPES])
def index_panels(samples: SparseSamples, out: IndexedPanels) -> None:
    """Sort each panel's values by feature. `out.frequent_values` and `out.starts` are zero."""
    frequent_count, lanes, panel_size = (
        out.frequent_values.shape[1],
        get_width(out.values),
        out.panel_size,
    )
    value_count = 0
    for panel in range(len(out.starts)):
        indices, starts = samples.indices[panel * panel_size :][:panel_size], out.starts[panel]
        for position in range(len(indices)):
            for entry in _get_entry_range(samples.starts, indices[position]):
                starts[samples.features[entry]] += 1
        for feature in range(frequent_count, len(starts)):
            value_count += starts[types.uint64(feature)]
            starts[types.uint64(feature)] = value_count
        # Each list is filled from its end, which leaves `starts` at its start.
        for position in range(len(indices)):
            for entry in _get_entry_range(samples.starts, indices[position]):
                feature, value = samples.features[entry], samples.values[entry]
                if feature < frequent_count:
                    row = types.uint64(panel * panel_size + position)
                    out.frequent_values[
                        row // types.uint64(lanes), feature, row % types.uint64(lanes)
                    ] = value
                else:
                    starts[feature] -= 1
                    target = types.uint64(starts[feature])
                    out.positions[target], out.values[target] = position, value


@compile_inline
def _add_rare_features(
    params: KernelParams,
    rows: IndexedPanels,
    panel: int,
    first: int,
    columns: SparseSamples,
    column: int,
    sums: NDArray[Any],
) -> None:
    """Add to the `sums` of `column` and the panel's rows from `first`."""
    for entry in _get_entry_range(columns.starts, columns.indices[column]):
        if columns.features[entry] < rows.frequent_values.shape[1]:
            continue
        value = sums.dtype.type(columns.values[entry])
        for match in _get_entry_range(rows.starts[panel], columns.features[entry]):
            position, row_value = types.uint64(rows.positions[match] - first), rows.values[match]
            if position < types.uint64(len(sums)):
                if params.is_l1:
                    sums[position] += abs(row_value) + abs(value) - abs(row_value - value)
                else:
                    sums[position] += row_value * value


@compile_inline
def _compute_arguments(
    params: KernelParams,
    rows: IndexedPanels,
    group: int,
    columns: SparseSamples,
    column: int,
    total: Any,
) -> Any:
    """Add the frequent features and the offsets to `total`, the sum over the rare features."""
    frequent_values, lanes = rows.frequent_values[types.uint64(group)], get_width(rows.values)
    for entry in _get_entry_range(columns.starts, load_scalar(columns.indices, column)):
        if columns.features[entry] >= len(frequent_values):
            break
        values = load(frequent_values, columns.features[entry] * lanes)
        value = broadcast(frequent_values, columns.values[entry])
        if params.is_l1:
            magnitudes = compute_abs(values) + compute_abs(value)
            total = total + (magnitudes - compute_abs(values - value))
        else:
            total = multiply_add(values, value, total)
    total = total + (load(rows.offsets, group * lanes) + load_scalar(columns.offsets, column))
    # Rounding can make a distance negative.
    limit = 0.0 if params.nonlinearity == EXPONENTIAL else math.inf
    return select_if_greater(limit, total, total, limit)


@compile_inline
def write_entries(
    params: KernelParams,
    rows: IndexedPanels,
    panel: int,
    first: int,
    columns: SparseSamples,
    column: int,
    out: NDArray[Any],
) -> None:
    """Write the entries of `column` and the panel's rows from `first`."""
    lanes = get_width(out)
    for start in range(0, len(out), lanes):
        store(out, start, broadcast(out, 0.0))
    _add_rare_features(params, rows, panel, first, columns, column, out)
    for start in range(0, len(out), lanes):
        group = (panel * rows.panel_size + first + start) // lanes
        arguments = _compute_arguments(params, rows, group, columns, column, load(out, start))
        store(out, start, apply_nonlinearity(params, arguments))


def _make_operand_types(float_type: Any) -> tuple[Any, ...]:
    panels_type, matrix_type = make_panels_type(float_type), make_writable_type(float_type, 2)
    return KERNEL_PARAMS_TYPE, panels_type, types.int64, SAMPLES_TYPE, matrix_type


@compile_loop(
    *[
        (
            *_make_operand_types(float_type),
            make_writable_type(float_type, 2),
            make_writable_type(float_type, 3),
            SPARSE_COEFFICIENTS_TYPE,
            make_writable_type(types.float64, 2),
        )
        for float_type in FLOAT_TYPES
    ]
)
def multiply_panel(
    params: KernelParams,
    rows: IndexedPanels,
    panel: int,
    columns: SparseSamples,
    rare_sums: NDArray[Any],
    arguments: NDArray[Any],
    sums: NDArray[Any],
    coefficients: SparseCoefficients,
    out: FloatArray,
) -> None:
    """`rare_sums` (column of a run, row) and `sums` (group of rows, output, lane) are zero."""
    first_row, lanes = panel * rows.panel_size, get_width(sums)
    for run in range(0, len(columns.indices), RUN_COLUMNS):
        count = min(RUN_COLUMNS, len(columns.indices) - run)
        for index in range(count):
            _add_rare_features(params, rows, panel, 0, columns, run + index, rare_sums[index])
        for start in range(0, min(rows.panel_size, len(rows.offsets) - first_row), lanes):
            row = first_row + start
            for index in range(count):
                position = index * rare_sums.shape[1] + start
                total = load(rare_sums, position)
                store(rare_sums, position, broadcast(sums, 0.0))
                total = _compute_arguments(params, rows, row // lanes, columns, run + index, total)
                store(arguments, index * lanes, total)
            accumulate_run(params, arguments, coefficients, run, sums[start // lanes], out, row)


@compile_loop(*map(_make_operand_types, FLOAT_TYPES))
def tabulate_panel(
    params: KernelParams, rows: IndexedPanels, panel: int, columns: SparseSamples, out: NDArray[Any]
) -> None:
    for column in range(len(columns.indices)):
        entries = out[column][panel * rows.panel_size :][: rows.panel_size]
        write_entries(params, rows, panel, 0, columns, column, entries)
