"""The Triton programs. They evaluate a kernel on tiles of rows, which index arrays select.

Index arrays are padded to whole tiles, so no program needs a mask. No program uses atomics, so a
result has the same bits on every run.
"""

import triton
import triton.language as tl

from svmflow.kernels import formula

# How the sum over the features is computed, and the layout of the packed values that this needs.
DOT = tl.constexpr(0)  # (row, feature), float64.
SPLIT_DOT = tl.constexpr(1)  # (row, high or low part, feature), float16.
L1_DISTANCE = tl.constexpr(2)  # (feature, row).
SQUARED_DISTANCE = tl.constexpr(3)  # (feature, row).
LEARNED = tl.constexpr(4)  # (feature, row).

_EXPONENTIAL, _TANH = tl.constexpr(formula.EXPONENTIAL), tl.constexpr(formula.TANH)


@triton.jit
def _compute_learned_tile(
    packed_rows: tl.tuple,
    rows: tl.tensor,
    packed_columns: tl.tuple,
    columns: tl.tensor,
    FEATURE_COUNT: tl.constexpr,
) -> tl.tensor:
    """As `learned.compute_terms`. The factors are its amplitudes, and then `by_feature`."""
    row_values, factors, row_offsets, row_stride = packed_rows
    column_values, _, column_offsets, column_stride = packed_columns
    left, right, by_term = row_values + rows, column_values + columns, factors + 2
    total = tl.load(row_offsets + rows)[:, None] + tl.load(column_offsets + columns)[None, :]
    laplace, rbf = tl.zeros_like(total), tl.zeros_like(total)
    for _feature in range(FEATURE_COUNT):
        distance = tl.abs(tl.load(left)[:, None] - tl.load(right)[None, :])
        distance = tl.minimum(distance, tl.load(by_term))
        laplace += distance * tl.load(by_term + 1)
        rbf += distance * distance * tl.load(by_term + 2)
        total += (distance * tl.load(by_term + 4) + tl.load(by_term + 3)) * distance
        left += row_stride
        right += column_stride
        by_term += 5
    return tl.exp2(laplace) * tl.load(factors) + tl.exp2(rbf) * tl.load(factors + 1) + total


@triton.jit
def _compute_formula_tile(
    packed_rows: tl.tuple,
    rows: tl.tensor,
    packed_columns: tl.tuple,
    columns: tl.tensor,
    METHOD: tl.constexpr,
    NONLINEARITY: tl.constexpr,
    DEGREE: tl.constexpr,
    FEATURE_COUNT: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> tl.tensor:
    """Evaluate `KernelParams`. The factors are each row's scale on the sum over the features."""
    row_values, row_scales, row_offsets, row_stride = packed_rows
    column_values, column_scales, column_offsets, column_stride = packed_columns
    sums = tl.zeros((rows.shape[0], columns.shape[0]), row_offsets.dtype.element_ty)
    if METHOD >= L1_DISTANCE:
        left, right = row_values + rows, column_values + columns
        for _ in range(FEATURE_COUNT):
            difference = tl.load(left)[:, None] - tl.load(right)[None, :]
            sums += tl.abs(difference) if METHOD == L1_DISTANCE else difference * difference
            left += row_stride
            right += column_stride
        argument = sums * tl.load(row_scales + rows)[:, None]
    else:
        features = tl.arange(0, TILE_FEATURES)
        stride: tl.constexpr = FEATURE_COUNT * (2 if METHOD == SPLIT_DOT else 1)
        left = row_values + rows[:, None] * stride + features[None, :]
        right = column_values + columns[None, :] * stride + features[:, None]
        for start in range(0, FEATURE_COUNT, TILE_FEATURES):
            left_high, right_high = tl.load(left + start), tl.load(right + start)
            if METHOD == SPLIT_DOT:
                # Tensor cores truncate their accumulator. So the small terms come first, and each
                # tile of features starts from zero and joins `sums` by a rounded addition.
                small = tl.dot(tl.load(left + start + FEATURE_COUNT), right_high)
                small = tl.dot(left_high, tl.load(right + start + FEATURE_COUNT), small)
                partial = tl.dot(left_high, right_high, small)
                sums = partial if FEATURE_COUNT == TILE_FEATURES else sums + partial
            else:
                sums = tl.dot(left_high, right_high, sums, "ieee", out_dtype=tl.float64)
        if METHOD == SPLIT_DOT:
            sums *= tl.load(column_scales + columns)[None, :]
            sums *= tl.load(row_scales + rows)[:, None]
        argument = sums + tl.load(row_offsets + rows)[:, None]
        argument += tl.load(column_offsets + columns)[None, :]

    if NONLINEARITY == _EXPONENTIAL:
        entries = tl.exp2(argument)
    elif NONLINEARITY == _TANH:
        entries = 1 - 2 / (tl.exp(2 * tl.minimum(argument, 40)) + 1)
    else:
        entries = tl.full(argument.shape, 1, argument.dtype)
        for _ in range(DEGREE):
            entries *= argument
    return entries


@triton.jit
def _compute_tile(
    packed_rows: tl.tuple,
    rows: tl.tensor,
    packed_columns: tl.tuple,
    columns: tl.tensor,
    METHOD: tl.constexpr,
    NONLINEARITY: tl.constexpr,
    DEGREE: tl.constexpr,
    FEATURE_COUNT: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> tl.tensor:
    """Return K[rows, columns]. `packed_rows` and `packed_columns` are `PackedRows`."""
    rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    if METHOD == LEARNED:
        entries = _compute_learned_tile(packed_rows, rows, packed_columns, columns, FEATURE_COUNT)
    else:
        entries = _compute_formula_tile(
            packed_rows,
            rows,
            packed_columns,
            columns,
            METHOD,
            NONLINEARITY,
            DEGREE,
            FEATURE_COUNT,
            TILE_FEATURES,
        )
    return entries


@triton.jit(do_not_specialize=["column_count", "span"])
def multiply(
    packed_rows: tl.tuple,
    row_indices: tl.tensor,
    packed_columns: tl.tuple,
    column_indices: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    column_count: tl.tensor,
    span: tl.tensor,
    METHOD: tl.constexpr,
    NONLINEARITY: tl.constexpr,
    DEGREE: tl.constexpr,
    FEATURE_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """Write K[rows, columns] @ weights, over each `span` tiles of columns, to a row of `out`."""
    positions = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.load(row_indices + positions)
    totals = tl.zeros((TILE_ROWS,), tl.float64)
    first = tl.program_id(1) * span
    for tile in range(first, tl.minimum(first + span, column_count // TILE_COLUMNS)):
        indices = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        entries = _compute_tile(
            packed_rows,
            rows,
            packed_columns,
            tl.load(column_indices + indices),
            METHOD,
            NONLINEARITY,
            DEGREE,
            FEATURE_COUNT,
            TILE_FEATURES,
        )
        totals += tl.sum(entries * tl.load(weights + indices)[None, :], 1).to(tl.float64)
    tl.store(
        out + tl.program_id(1).to(tl.int64) * tl.num_programs(0) * TILE_ROWS + positions, totals
    )


@triton.jit
def tabulate(
    packed_rows: tl.tuple,
    row_indices: tl.tensor,
    packed_columns: tl.tuple,
    column_indices: tl.tensor,
    out: tl.tensor,
    METHOD: tl.constexpr,
    NONLINEARITY: tl.constexpr,
    DEGREE: tl.constexpr,
    FEATURE_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_FEATURES: tl.constexpr,
) -> None:
    """Write K[row, column] to out[column, row]."""
    row_positions = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column_positions = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    entries = _compute_tile(
        packed_rows,
        tl.load(row_indices + row_positions),
        packed_columns,
        tl.load(column_indices + column_positions),
        METHOD,
        NONLINEARITY,
        DEGREE,
        FEATURE_COUNT,
        TILE_FEATURES,
    )
    starts = column_positions.to(tl.int64) * tl.num_programs(0) * TILE_ROWS
    tl.store(out + starts[None, :] + row_positions[:, None], entries)


@triton.jit
def sum_weighted_entries(
    entries: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TILE_ROWS: tl.constexpr,
) -> None:
    """Write the sparse matrix (starts, columns, weights), in CSR form, times `entries` to `out`."""
    output = tl.program_id(1)
    positions = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    row_count = tl.num_programs(0).to(tl.int64) * TILE_ROWS
    totals = tl.zeros((TILE_ROWS,), tl.float64)
    for entry in range(tl.load(starts + output), tl.load(starts + output + 1)):
        values = tl.load(entries + tl.load(columns + entry) * row_count + positions)
        totals += values.to(tl.float64) * tl.load(weights + entry)
    tl.store(out + output * row_count + positions, totals)
