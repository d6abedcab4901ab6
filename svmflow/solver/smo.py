"""Sequential minimal optimization (SMO) of one working set, compiled.

As in LIBSVM, each iteration selects i, the variable of I_up with the largest negative gradient, and
j, the variable of I_low with the largest second-order gain (Fan, Chen and Lin, JMLR 6, 2005). The
groups alternate. The direction e_i - e_j is made conjugate to the previous one, which avoids
zigzagging when a large C or unscaled features make the problem ill-conditioned. A kernel row is
computed when it is first needed, and cached.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import compile_inline, compile_loop, make_writable_type
from svmflow.kernels.matrix import BLOCK_TYPES, Block, add_weighted_rows, compute_row
from svmflow.kernels.simd import (
    allocate_aligned,
    broadcast,
    compute_abs,
    find_first,
    get_lane_count,
    get_width,
    load,
    multiply_add,
    reduce_max,
    select_if_greater,
    store,
)
from svmflow.solver.optimality import STATE_ARRAYS_TYPE, SolverState, StateArrays, compute_offsets
from svmflow.utils.types import FloatArray, IndexArray

_MAX_DIRECTION_SIZE = 12  # A direction with more nonzeros costs more than it saves.

# LIBSVM's tau: the curvature assumed along a flat or concave direction.
_MIN_CURVATURE = 1e-12
# A direction whose squared norm is outside this range is dominated by rounding error.
_MIN_SQUARED_NORM, _MAX_SQUARED_NORM = 1e-2, 1e12


class SmoBuffers(NamedTuple):
    """The memory of the workspaces. Compiled code allocates none."""

    vectors: NDArray[Any]
    slots: IndexArray
    direction_indices: IndexArray
    direction: FloatArray

    @classmethod
    def from_size(
        cls, dtype: Any, size: int, group_count: int, is_unaligned: bool = False
    ) -> "SmoBuffers":
        """Allocate for `size` variables. If `is_unaligned`, they may start at any lane."""
        length = size + -size % get_lane_count(dtype) + is_unaligned * get_lane_count(dtype)
        vectors = allocate_aligned((4 + 2 * group_count + size + 1, length), dtype)
        slots = np.empty(length + 1, np.int64)
        direction_indices = np.empty(_MAX_DIRECTION_SIZE, np.int64)
        return cls(vectors, slots, direction_indices, np.empty(_MAX_DIRECTION_SIZE))

    def multiply_cached_rows(
        self, state: SolverState, changed: IndexArray, weights: FloatArray
    ) -> FloatArray:
        """Return block[:, changed] @ weights, for positions that `run_smo` just changed."""
        total = np.zeros(len(state.rows))
        kernel_cache = self.vectors[4 + 2 * state.group_count :]
        add_weighted_rows(kernel_cache, self.slots[changed], weights, 0, total)
        return total


def _make_buffers_type(float_type: Any) -> Any:
    fields = [
        make_writable_type(float_type, 2),
        make_writable_type(types.int64),
        make_writable_type(types.int64),
        make_writable_type(types.float64),
    ]
    return types.NamedTuple(fields, SmoBuffers)


class _Workspace(NamedTuple):
    """Arrays in the block's dtype, over the whole lanes that cover one subproblem."""

    first: int  # The block position of the first element.
    negative_gradient: NDArray[Any]
    diagonal: NDArray[Any]
    scores: NDArray[Any]  # The values whose argmax is being selected.
    kernel_direction: NDArray[Any]  # K times the direction.
    up_offsets: NDArray[Any]  # By group, from `compute_offsets`.
    low_offsets: NDArray[Any]
    cache: NDArray[Any]
    slots: IndexArray  # Each row's cache slot, or -1. Last is the slot count.
    direction_indices: IndexArray  # The positions of the direction's nonzeros.
    direction: FloatArray


@compile_inline
def _initialize_workspace(
    block: Block, arrays: StateArrays, group_count: int, variables: range, buffers: SmoBuffers
) -> _Workspace:
    coefficients, negative_gradient, lower, upper, groups, epsilon = arrays
    vectors, slots, direction_indices, direction = buffers
    first, lanes = variables.start - variables.start % get_width(vectors), get_width(vectors)
    length, remaining = (variables.stop - first + lanes - 1) // lanes * lanes, vectors[4:]
    workspace = _Workspace(
        first,
        negative_gradient=vectors[0][:length],
        diagonal=vectors[1],
        scores=vectors[2],
        kernel_direction=vectors[3],
        up_offsets=remaining[:group_count],
        low_offsets=remaining[group_count : 2 * group_count],
        cache=remaining[2 * group_count :],
        slots=slots,
        direction_indices=direction_indices,
        direction=direction,
    )
    slots[-1] = 0
    for row in range(length):
        slots[row] = -1
        workspace.negative_gradient[row] = workspace.diagonal[row] = 0.0
        workspace.kernel_direction[row] = 0.0
    for group in range(group_count):
        for row in range(length):
            _store_offsets(workspace, group, row, (-np.inf, np.inf))
    for position in variables:
        row, value = position - first, coefficients[position]
        workspace.negative_gradient[row] = negative_gradient[position]
        workspace.diagonal[row] = block.diagonal[position]
        offsets = compute_offsets(value, lower[position], upper[position], epsilon)
        _store_offsets(workspace, groups[position], row, offsets)
    return workspace


@compile_inline
def _get_cache_slot(block: Block, workspace: _Workspace, row: int) -> int:
    if workspace.slots[row] < 0:
        workspace.slots[row] = workspace.slots[-1]
        workspace.slots[-1] += 1
        out = workspace.cache[workspace.slots[row]][: len(workspace.negative_gradient)]
        compute_row(block, workspace.first + row, workspace.first, out)
    return workspace.slots[row]


@compile_inline
def _store_offsets(
    workspace: _Workspace, group: int, row: int, offsets: tuple[float, float]
) -> None:
    workspace.up_offsets[group, row], workspace.low_offsets[group, row] = offsets


@compile_inline
def _reconstruct_gradient(
    block: Block,
    workspace: _Workspace,
    coefficients: FloatArray,
    linear: FloatArray,
    variables: range,
) -> None:
    for position in variables:
        workspace.negative_gradient[position - workspace.first] = linear[position]
    for position in variables:
        if coefficients[position] != 0:
            entries = workspace.cache[_get_cache_slot(block, workspace, position - workspace.first)]
            weight = -coefficients[position]
            for start in range(0, len(workspace.negative_gradient), get_width(entries)):
                total = multiply_add(
                    load(entries, start), weight, load(workspace.negative_gradient, start)
                )
                store(workspace.negative_gradient, start, total)


@compile_inline
def _update_direction(
    workspace: _Workspace, count: int, beta: float, i: int, j: int
) -> tuple[int, float]:
    """Set direction = beta * direction + e_i - e_j. Returns its size and squared norm."""
    direction_indices, direction = workspace.direction_indices, workspace.direction
    new_i = new_j = 1.0
    squared_norm = 0.0
    for index in range(count):
        is_i, is_j = direction_indices[index] == i, direction_indices[index] == j
        direction[index] = direction[index] * beta + (is_i - is_j)
        new_i, new_j = new_i - is_i, new_j - is_j
        squared_norm += direction[index] * direction[index]
    if new_i:
        direction_indices[count], direction[count], count = i, 1.0, count + 1
    if new_j:
        direction_indices[count], direction[count], count = j, -1.0, count + 1
    return count, squared_norm + new_i + new_j


@compile_inline
def _get_breakpoint(arrays: StateArrays, position: int, component: float) -> float:
    """Return the next bound in the direction of `component`, or zero if the L1 term bends there."""
    coefficients, _, lower, upper, _, epsilon = arrays
    if epsilon > 0 and coefficients[position] * component < 0:
        return 0.0
    return upper[position] if component > 0 else lower[position]


@compile_inline
def _update_coefficients(
    workspace: _Workspace, arrays: StateArrays, count: int, unconstrained_step: float
) -> tuple[float, bool]:
    """Step along the direction, up to a breakpoint. Returns the step, and whether it hit one."""
    coefficients, _, lower, upper, groups, epsilon = arrays
    step, blocking_index = unconstrained_step, -1
    for index in range(count):
        position = workspace.first + workspace.direction_indices[index]
        component = workspace.direction[index]
        distance = _get_breakpoint(arrays, position, component) - coefficients[position]
        if abs(step * component) >= abs(distance) and component != 0:
            step, blocking_index = distance / component, index
    for index in range(count):
        row, component = workspace.direction_indices[index], workspace.direction[index]
        position = workspace.first + row
        bound = _get_breakpoint(arrays, position, component)
        value = coefficients[position] + step * component
        # Set a blocking variable exactly to its bound, or it would be free.
        if index == blocking_index or (value - bound) * component > 0:
            value = bound
        coefficients[position] = value
        offsets = compute_offsets(value, lower[position], upper[position], epsilon)
        _store_offsets(workspace, groups[position], row, offsets)
    return step, blocking_index >= 0


class SubproblemLimits(NamedTuple):
    """Ranges of a block's variables that are solved independently, and when each stops."""

    starts: IndexArray
    target_gaps: FloatArray
    max_iters: IndexArray
    # If not empty, the gradient is reconstructed from it, before and after the iterations.
    linear: FloatArray = np.empty(0)

    @classmethod
    def from_size(cls, size: int, target_gap: float, max_iter: int) -> "SubproblemLimits":
        return cls(np.array([0, size]), np.array([target_gap]), np.array([max_iter]))


def get_round_max_iter(size: Any) -> Any:
    return 3 * size + 2000


def run_smo(
    block: Block,
    state: SolverState,
    limits: SubproblemLimits,
    relative_error: float,
    buffers: SmoBuffers | None = None,
) -> IndexArray:
    """Update `state` until each subproblem reaches its limits. Returns the iteration counts.

    `relative_error` is the rounding error of a kernel entry, and bounds the curvature below.
    Otherwise two nearly equal rows would be selected forever.
    """
    count = len(limits.target_gaps)
    if buffers is None:
        size = int((limits.starts[1:] - limits.starts[:-1]).max())
        buffers = SmoBuffers.from_size(block.diagonal.dtype, size, state.group_count, count > 1)
    iteration_counts = np.empty(count, np.int64)
    loop = _get_compiled_loop(type(block), block.diagonal.itemsize)
    loop(
        block,
        state.get_arrays(),
        state.group_count,
        limits,
        relative_error,
        buffers,
        iteration_counts,
    )
    return iteration_counts


@compile_inline
def _find_argmax(workspace: _Workspace, maxima: Any) -> int:
    """Return the first argmax of the scores. Tracking it with `maxima` would spill registers."""
    maximum, lanes = reduce_max(maxima), get_width(workspace.scores)
    for start in range(0, len(workspace.negative_gradient), lanes):
        lane = find_first(load(workspace.scores, start), maximum)
        if lane < lanes:
            return start + lane
    return 0


@compile_inline
def _update_gradient_and_select_first_index(
    workspace: _Workspace, step: float, beta: float, row_i: Any, row_j: Any, group: int
) -> int:
    """Apply the previous step to the gradient, and return i: its argmax over I_up in `group`."""
    maxima, offsets = broadcast(row_i, -np.inf), workspace.up_offsets[group]
    for start in range(0, len(workspace.negative_gradient), get_width(row_i)):
        kernel_direction = multiply_add(
            load(workspace.kernel_direction, start), beta, load(row_i, start) - load(row_j, start)
        )
        negative_gradient = multiply_add(
            kernel_direction, -step, load(workspace.negative_gradient, start)
        )
        scores = negative_gradient + load(offsets, start)
        store(workspace.kernel_direction, start, kernel_direction)
        store(workspace.negative_gradient, start, negative_gradient)
        store(workspace.scores, start, scores)
        maxima = select_if_greater(scores, maxima, scores, maxima)
    return _find_argmax(workspace, maxima)


@compile_inline
def _select_second_index(
    workspace: _Workspace, group: int, i: int, entries: NDArray[Any], min_curvature: float
) -> tuple[int, float]:
    """Return j, the variable of I_low with the largest second-order gain, and the group's gap."""
    max_up = workspace.negative_gradient[i] + workspace.up_offsets[group, i]
    diagonal_i = workspace.diagonal[i]
    maxima = gap = broadcast(entries, 0.0)
    offsets = workspace.low_offsets[group]
    for start in range(0, len(workspace.negative_gradient), get_width(entries)):
        violation = max_up - (load(workspace.negative_gradient, start) + load(offsets, start))
        gap = select_if_greater(violation, gap, violation, gap)
        curvature = multiply_add(
            load(entries, start), -2.0, load(workspace.diagonal, start) + diagonal_i
        )
        curvature = select_if_greater(curvature, min_curvature, curvature, min_curvature)
        gain = violation * compute_abs(violation) / curvature
        store(workspace.scores, start, gain)
        maxima = select_if_greater(gain, maxima, gain, maxima)
    return _find_argmax(workspace, maxima), reduce_max(gap) if reduce_max(maxima) > 0 else 0.0


@compile_inline
def _iterate_smo(
    block: Block,
    workspace: _Workspace,
    arrays: StateArrays,
    target_gap: float,
    max_iter: int,
    relative_error: float,
) -> int:
    iteration_count = converged_groups = group = direction_size = 0
    step = beta = curvature = 0.0
    # The first step is zero, so any finite row works.
    row_i = row_j = workspace.kernel_direction
    while converged_groups < len(workspace.up_offsets):
        group = group + 1 if group + 1 < len(workspace.up_offsets) else 0
        i = _update_gradient_and_select_first_index(workspace, step, beta, row_i, row_j, group)
        if iteration_count == max_iter:
            break
        row_i = workspace.cache[_get_cache_slot(block, workspace, i)]
        min_curvature = max(relative_error * abs(workspace.diagonal[i]), _MIN_CURVATURE)
        j, gap = _select_second_index(workspace, group, i, row_i, min_curvature)
        if gap <= max(target_gap, 0.0):
            step, beta, direction_size, converged_groups = 0.0, 0.0, 0, converged_groups + 1
            continue
        row_j = workspace.cache[_get_cache_slot(block, workspace, j)]

        # Use the same entries as the gradient update, or the steps could overshoot forever.
        pair_curvature = (row_i[i] - row_j[i]) - (row_i[j] - row_j[j])
        cross_curvature = workspace.kernel_direction[i] - workspace.kernel_direction[j]
        beta = -cross_curvature / curvature if direction_size else 0.0
        while True:  # Without a previous direction, the squared norm is 2.
            direction_size, squared_norm = _update_direction(workspace, direction_size, beta, i, j)
            if _MIN_SQUARED_NORM < squared_norm < _MAX_SQUARED_NORM:
                break
            beta, direction_size = 0.0, 0
        curvature = max(pair_curvature + beta * cross_curvature, min_curvature * squared_norm / 2)
        violation = (workspace.negative_gradient[i] + workspace.up_offsets[group, i]) - (
            workspace.negative_gradient[j] + workspace.low_offsets[group, j]
        )
        unconstrained_step = violation / curvature
        step, is_clipped = _update_coefficients(
            workspace, arrays, direction_size, unconstrained_step
        )
        if is_clipped or direction_size + 2 > len(workspace.direction_indices):
            direction_size = 0
        iteration_count, converged_groups = iteration_count + 1, 0
    return iteration_count


def _solve_subproblems(
    block: Block,
    arrays: StateArrays,
    group_count: int,
    limits: SubproblemLimits,
    relative_error: float,
    buffers: SmoBuffers,
    iteration_counts: IndexArray,
) -> None:
    for subproblem in range(len(iteration_counts)):
        variables = range(limits.starts[subproblem], limits.starts[subproblem + 1])
        workspace = _initialize_workspace(block, arrays, group_count, variables, buffers)
        for is_before in True, False:
            if len(limits.linear):
                _reconstruct_gradient(block, workspace, arrays[0], limits.linear, variables)
            if is_before:
                criteria = (
                    limits.target_gaps[subproblem],
                    limits.max_iters[subproblem],
                    relative_error,
                )
                iteration_counts[subproblem] = _iterate_smo(block, workspace, arrays, *criteria)
        for position in variables:
            arrays[1][position] = workspace.negative_gradient[position - workspace.first]


def _make_signature(block: Any) -> tuple[Any, ...]:
    integers, floats = make_writable_type(types.int64), make_writable_type(types.float64)
    limits_type = types.NamedTuple([integers, floats, integers, floats], SubproblemLimits)
    return (
        block,
        STATE_ARRAYS_TYPE,
        types.int64,
        limits_type,
        types.float64,
        _make_buffers_type(block[0].dtype),
        integers,
    )


@cache
def _get_compiled_loop(block_class: type, item_size: int) -> Callable[..., None]:
    """Each block type takes seconds to compile, and most fits need only one."""
    return compile_loop(_make_signature(BLOCK_TYPES[block_class, item_size]))(_solve_subproblems)
