"""The decomposition method: select a working set, solve it with SMO, and update the gradient.

A working set is a sample of the KKT violators, with probabilities proportional to a power of the
violation. With few free variables the exponent is near zero: the largest violators are neighbors,
so a set of only those overshoots. With many, the problem is nearly a linear system, which converges
fastest with the largest violators first.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.kernels.matrix import KernelMatrix, Product
from svmflow.parallel.threads import raise_if_cancelled
from svmflow.solver.optimality import KktViolations, SolverState, prepare_variable_product
from svmflow.solver.smo import SmoBuffers, SubproblemLimits, get_round_max_iter, run_smo
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_RETAINED_FRACTION = 0.4
_MAX_SAMPLING_EXPONENT = 2.0
# Variables are binned by decreasing violation: first those of I_up, then those of I_low.
_BINS_PER_SIDE = 1024
# Most variables are not violators. Four overflow bins avoid a store dependency on one counter.
_OVERFLOW_BIN = 2 * _BINS_PER_SIDE
_PROBABILITY_SCALE = 2**32  # Probabilities are integers, which add exactly and fast.

# The fit time changes little within a factor of two of each of these constants.
_MAX_ACTIVE_FRACTION = 0.7  # Shrink when the active set is below this fraction of the variables.
_ACTIVE_SET_GAP_FRACTION = 0.05  # An active set is solved until the gap falls to this fraction,
_WORKING_SET_GAP_FRACTION = 0.3  # and a working set until it falls to this one.
_WORKING_SET_SIZE, _LARGE_WORKING_SET_SIZE = 1024, 1536
_MIN_LARGE_SET_VARIABLES = 12_000  # From this size, a round's cost justifies the larger set.
_MIN_NESTED_VARIABLES = 50_000  # From this size, a working set is itself decomposed.
_NESTED_SET_DIVISOR = 16
_SUBSET_MAX_ITER_FACTOR = 10


def select_working_set(
    state: SolverState, violations: KktViolations, previous: IndexArray, size: int
) -> IndexArray:
    """Return about `size` positions in `state`, the newly sampled ones first."""
    if len(state.rows) <= 2 * size:
        return np.arange(len(state.rows))
    # Retain free variables: they absorb the changes of the new ones, which prevents zigzagging.
    is_free = violations.up[previous] == violations.low[previous]
    max_violating_pair = violations.max_up_index, violations.min_low_index
    retained = previous[
        is_free & (previous != max_violating_pair[0]) & (previous != max_violating_pair[1])
    ]
    # The newest ones overfitted the most. Take them evenly, because the data may be sorted.
    retained_count = min(int(size * _RETAINED_FRACTION), len(retained))
    newest_count = min(size - retained_count, len(retained))
    retained = retained[np.arange(retained_count) * newest_count // retained_count]
    retained = np.concatenate([max_violating_pair, retained])
    sampled = np.empty(size, np.int64)
    count = _sample_violators(
        violations.up,
        violations.low,
        violations.max_up,
        violations.min_low,
        min(2 * violations.free_count / size, _MAX_SAMPLING_EXPONENT),
        retained,
        np.empty(len(state.rows), np.uint16),
        np.zeros(_OVERFLOW_BIN + 4, np.int64),
        sampled,
    )
    return np.concatenate([sampled[:count], retained])


@compile_inline
def _compute_power(base: float, exponent: float) -> float:
    """Round `exponent` to a quarter, since the last bits of `**` depend on the processor."""
    root, result = math.sqrt(math.sqrt(base)), 1.0
    for _ in range(int(4 * exponent + 0.5)):
        result *= root
    return result


@compile_inline
def _convert_to_probabilities(
    counts: IndexArray, bias_bin: int, sample_size: int, power: float
) -> None:
    """Replace each bin's count by a probability, so that `sample_size` variables are drawn."""
    # With too few violators, include the variables that are closest to violating.
    bin_count = covered_count = 0
    while bin_count < len(counts) and (bin_count <= bias_bin or covered_count < sample_size):
        covered_count += counts[bin_count]
        bin_count += 1
    remaining_weight = 0.0
    for index in range(bin_count):
        remaining_weight += counts[index] * _compute_power(float(bin_count - index), power)
    remaining_size = float(sample_size)
    for index in range(bin_count):
        weight = _compute_power(float(bin_count - index), power)
        # Despite rounding in the sum, no bin may exceed the remaining sample size.
        effective_count = max(remaining_weight / weight, counts[index], 1.0)
        probability = min(max(remaining_size, 0.0) / effective_count, 1.0)
        remaining_size -= counts[index] * probability
        remaining_weight -= counts[index] * weight
        counts[index] = int(probability * _PROBABILITY_SCALE)
    for index in range(bin_count, len(counts)):
        counts[index] = 0


@compile_loop(
    (
        *[make_readonly_type(types.float64)] * 2,
        *[types.float64] * 3,
        make_readonly_type(types.int64),
        make_writable_type(types.uint16),
        *[make_writable_type(types.int64)] * 2,
    )
)
def _sample_violators(
    up: FloatArray,
    low: FloatArray,
    max_up: float,
    min_low: float,
    power: float,
    retained: IndexArray,
    bins: NDArray[Any],
    histogram: IndexArray,
    sampled: IndexArray,
) -> int:
    """Fill the working set with variables not in `retained`. Returns the count in `sampled`."""
    bins_per_unit = _BINS_PER_SIDE / (max_up - min_low)
    for row in range(len(bins)):
        is_up = up[row] > -low[row]
        bin_index = (max_up - up[row] if is_up else low[row] - min_low) * bins_per_unit
        first_bin = 0 if is_up else _BINS_PER_SIDE
        bins[row] = (
            first_bin + np.int32(bin_index)
            if bin_index < _BINS_PER_SIDE
            else _OVERFLOW_BIN + (row & 3)
        )
    for position in range(len(retained)):
        bins[retained[position]] = _OVERFLOW_BIN
    for row in range(len(bins)):
        histogram[bins[row]] += 1

    sample_size = (len(sampled) - len(retained)) // 2
    for first_bin in range(0, _OVERFLOW_BIN, _BINS_PER_SIDE):
        bias_bin = int((-min_low if first_bin else max_up) * bins_per_unit)
        counts = histogram[first_bin : first_bin + _BINS_PER_SIDE]
        _convert_to_probabilities(counts, bias_bin, sample_size, power)
    for bin_index in range(_OVERFLOW_BIN, len(histogram)):
        histogram[bin_index] = 0

    # Systematic sampling: draw a variable when the cumulative probability passes an integer.
    cumulative_probability = 0
    for row in range(len(bins)):
        sampled[cumulative_probability // _PROBABILITY_SCALE] = row
        cumulative_probability += histogram[bins[row]]
    return cumulative_probability // _PROBABILITY_SCALE


@dataclass
class SolverLimits:
    """The iteration and time limits of a fit, and its iteration count so far."""

    max_iter: int
    deadline: float
    iteration_count: int = 0

    def is_exhausted(self) -> bool:
        # A class pair that starts after the deadline gets one round, to have a usable solution.
        return self.iteration_count >= self.max_iter or (
            self.iteration_count > 0 and time.time() >= self.deadline
        )


class DecompositionSolver:
    """Reduces the gap to `target_gap`, or as far as the matrix's precision and `limits` allow."""

    def __init__(
        self,
        matrix: KernelMatrix,
        rows: IndexArray,
        has_repeats: bool,
        target_gap: float,
        limits: SolverLimits,
        on_round: Callable[[SolverState, KktViolations], None],
    ) -> None:
        self._matrix = matrix
        self._has_repeats = has_repeats
        self._target_gap = target_gap
        self._limits = limits
        self._on_round = on_round
        self._magnitudes = np.zeros(rows.max() + 1)
        self._magnitudes[rows] = magnitudes = matrix.get_magnitude_bounds(rows)
        entry_errors = matrix.estimate_errors(rows)
        self._relative_entry_error = (
            float(np.max(entry_errors / np.maximum(magnitudes, 1e-150))) / 4
        )
        self._min_gradient_error = float(entry_errors.min()) / 8
        self._is_at_precision_limit = False
        self.squared_step_norm = 0.0  # Rounding errors grow with its square root.

    def run(
        self, state: SolverState, sufficient_gap: float = 0.0, max_iter: float = math.inf
    ) -> None:
        product = cache(lambda: self._prepare_product(state.rows))
        working_set = np.empty(0, np.int64)
        while self._limits.iteration_count < max_iter and not self._is_at_precision_limit:
            raise_if_cancelled()
            violations = state.compute_violations()
            precision_limit = self._min_gradient_error * math.sqrt(self.squared_step_norm)
            if (
                not violations.gap > max(self._target_gap, precision_limit, sufficient_gap)
                or self._limits.is_exhausted()
            ):
                return
            self._on_round(state, violations)
            previous_iteration_count = self._limits.iteration_count
            is_active = violations.get_active_mask()
            # A subset that lacks essential variables can be much harder than the full problem.
            subset_max_iter = min(
                max_iter, previous_iteration_count + _SUBSET_MAX_ITER_FACTOR * len(state.rows)
            )
            if np.count_nonzero(is_active) < _MAX_ACTIVE_FRACTION * len(is_active):
                self._solve_active_set(
                    state,
                    is_active,
                    max(sufficient_gap, _ACTIVE_SET_GAP_FRACTION * violations.gap),
                    subset_max_iter,
                )
            elif len(state.rows) >= _MIN_NESTED_VARIABLES:
                # A few large products are faster than many small ones, especially on a cluster.
                working_set = select_working_set(
                    state, violations, working_set, len(state.rows) // _NESTED_SET_DIVISOR
                )
                subset = state.take(working_set)
                self.run(
                    subset,
                    max(sufficient_gap, _WORKING_SET_GAP_FRACTION * violations.gap),
                    subset_max_iter,
                )
                changed, change = _store_coefficients(state, working_set, subset.coefficients)
                state.negative_gradient -= product()(state.rows[changed], change)
            else:
                is_large = len(state.rows) >= _MIN_LARGE_SET_VARIABLES
                size = _LARGE_WORKING_SET_SIZE if is_large else _WORKING_SET_SIZE
                working_set = select_working_set(state, violations, working_set, size)
                self._solve_working_set(state, working_set, violations, product)
            if self._limits.iteration_count == previous_iteration_count:
                return

    def _prepare_product(self, rows: IndexArray) -> Product:
        return prepare_variable_product(self._matrix, rows, self._has_repeats)

    def _solve_active_set(
        self, state: SolverState, is_active: BoolArray, sufficient_gap: float, max_iter: float
    ) -> None:
        """Shrinking: solve the active set, then update the inactive gradients with one product."""
        active_set, inactive_set = np.flatnonzero(is_active), np.flatnonzero(~is_active)
        subset = state.take(active_set)
        self.run(subset, sufficient_gap, max_iter)
        if self._has_repeats:  # Variables of one matrix row have the same gradient change.
            change_by_row = np.full(len(self._magnitudes), np.nan)
            change_by_row[subset.rows] = (
                subset.negative_gradient - state.negative_gradient[active_set]
            )
            change = change_by_row[state.rows[inactive_set]]
            state.negative_gradient[inactive_set] += np.nan_to_num(change)
            inactive_set = inactive_set[np.isnan(change)]
        state.negative_gradient[active_set] = subset.negative_gradient
        changed, change = _store_coefficients(state, active_set, subset.coefficients)
        if len(inactive_set):
            product = self._prepare_product(state.rows[inactive_set])
            state.negative_gradient[inactive_set] -= product(state.rows[changed], change)

    def _solve_working_set(
        self,
        state: SolverState,
        working_set: IndexArray,
        violations: KktViolations,
        product: Callable[[], Product],
    ) -> None:
        subset = state.take(working_set)
        is_full_set = len(working_set) == len(state.rows)
        target_gap = max(
            self._target_gap, 0.0 if is_full_set else _WORKING_SET_GAP_FRACTION * violations.gap
        )
        round_max_iter = min(
            get_round_max_iter(len(working_set)),
            self._limits.max_iter - self._limits.iteration_count,
        )
        block = self._matrix.build_block(subset.rows)
        biases = violations.biases[subset.groups]
        # float32 has the most absolute precision near zero.
        subset.negative_gradient -= biases
        smo_limits = SubproblemLimits.from_size(len(working_set), 0.95 * target_gap, round_max_iter)
        buffers = SmoBuffers.from_size(block.diagonal.dtype, len(working_set), state.group_count)
        iteration_count = int(
            run_smo(block, subset, smo_limits, self._relative_entry_error, buffers)[0]
        )
        self._limits.iteration_count += iteration_count
        changed, change = _store_coefficients(state, working_set, subset.coefficients)
        changed_rows = state.rows[changed]
        self.squared_step_norm += float(np.square(change * self._magnitudes[changed_rows]).sum())
        # Rounding can leave a gradient that no coefficients produce, and SMO would never converge.
        if iteration_count == round_max_iter:
            entry_error = (
                self._matrix.estimate_errors(changed_rows).mean() if len(changed_rows) else math.inf
            )
            gradient_error = 2 * entry_error * math.sqrt(self.squared_step_norm)
            self._is_at_precision_limit = not violations.gap > gradient_error
        if is_full_set and block.diagonal.dtype == np.float64:
            state.negative_gradient = subset.negative_gradient + biases
        elif is_full_set and not len(block.ridge):  # The error estimates need a float64 ridge.
            state.negative_gradient -= buffers.multiply_cached_rows(state, changed, change)
        else:
            state.negative_gradient -= product()(changed_rows, change)


def _store_coefficients(
    state: SolverState, positions: IndexArray, coefficients: FloatArray
) -> tuple[IndexArray, FloatArray]:
    """Store `coefficients`. Returns the positions of those that changed, and the changes."""
    change = coefficients - state.coefficients[positions]
    state.coefficients[positions] = coefficients
    changed = np.flatnonzero(change)
    return positions[changed], change[changed]
