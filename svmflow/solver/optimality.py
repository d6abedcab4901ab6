"""The solver's state, its KKT violations, and a bound on the gap that includes rounding errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.kernels.computed import compute_error_growth
from svmflow.kernels.matrix import KernelMatrix, Product
from svmflow.solver.problem import Problem, Solution, StopReason
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

# The coefficients, negative gradient, lower bounds, upper bounds, groups and epsilon.
StateArrays = tuple[FloatArray, FloatArray, FloatArray, FloatArray, IndexArray, float]
STATE_ARRAYS_TYPE = types.Tuple(
    [*[make_writable_type(types.float64)] * 4, make_writable_type(types.int64), types.float64]
)

# Safety factors on the error estimates: for one product,
_PRODUCT_SAFETY_FACTOR = 2
_UPDATE_SAFETY_FACTOR = 8  # and for a gradient that many products have updated.
_EPSILON = np.finfo(np.float64).eps


class KktViolations:
    """The negative gradient minus its group's bias, restricted to I_up (`up`) and I_low (`low`).

    `up` is -inf outside I_up, and `low` is +inf outside I_low.
    """

    def __init__(self, arrays: StateArrays, group_count: int) -> None:
        _, negative_gradient, _, _, groups, _ = arrays
        self.up, self.low = np.empty((2, len(negative_gradient)))
        self.biases, self._max_ups, self._min_lows = np.empty((3, group_count))
        self._groups = groups
        self.gap: float
        (
            self.gap,
            self.max_up_index,
            self.min_low_index,
            self.max_up,
            self.min_low,
            self.free_count,
        ) = _scan_variables(arrays, self.up, self.low, self.biases, self._max_ups, self._min_lows)

    def get_active_mask(self) -> BoolArray:
        """Return which variables could now be in a violating pair. Shrinking removes the others."""
        max_ups = self._broadcast_groups(self._max_ups)
        min_lows = self._broadcast_groups(self._min_lows)
        return (self.up >= min_lows) | (self.low <= max_ups)

    def get_decisive_mask(self, error: FloatArray) -> BoolArray:
        """Return which variables could determine their group's gap, within `error`."""
        could_be_max = self.up + error >= self._broadcast_groups(self._max_ups)
        return could_be_max | (self.low - error <= self._broadcast_groups(self._min_lows))

    def compute_gap_bound(self, error: FloatArray) -> float:
        """Return the largest gap that gradient errors of at most `error` allow."""
        up, low = self.up + error, self.low - error
        group_masks = [self._groups == group for group in range(len(self.biases))]
        return float(max(up[mask].max() - low[mask].min() for mask in group_masks))

    def _broadcast_groups(self, by_group: FloatArray) -> FloatArray:
        return by_group if len(by_group) == 1 else by_group[self._groups]


def compute_gaps_and_biases(
    arrays: StateArrays, starts: IndexArray, group_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the gap and the biases of each subproblem."""
    gaps, biases = np.empty(len(starts) - 1), np.empty((len(starts) - 1, group_count))
    _scan_subproblems(arrays, *np.empty((2, starts[-1])), starts, gaps, biases)
    return gaps, biases


@compile_inline
def compute_offsets(
    value: float, lower: float, upper: float, epsilon: float
) -> tuple[float, float]:
    """Return what a variable adds to its negative gradient in I_up and in I_low.

    That is minus a one-sided derivative of the L1 term, or infinite outside the set.
    """
    up_offset = -epsilon if value >= 0 else epsilon
    low_offset = epsilon if value <= 0 else -epsilon
    return up_offset if value < upper else -np.inf, low_offset if value > lower else np.inf


@compile_inline
def _fill_candidates(arrays: StateArrays, up: FloatArray, low: FloatArray) -> None:
    coefficients, negative_gradient, lower, upper, _, epsilon = arrays
    for row in range(len(negative_gradient)):  # A separate loop, so that it vectorizes.
        up_offset, low_offset = compute_offsets(coefficients[row], lower[row], upper[row], epsilon)
        up[row], low[row] = negative_gradient[row] + up_offset, negative_gradient[row] + low_offset


@compile_inline
def _find_extremes(
    up: FloatArray, low: FloatArray, groups: IndexArray, group: int
) -> tuple[Any, ...]:
    """Return a group's max_up and min_low, their indices, its bias and its free variable count."""
    max_up, min_low, max_up_index, min_low_index = -np.inf, np.inf, 0, 0
    free_sum, free_count = 0.0, 0
    for row in range(len(up)):
        up_value, low_value = up[row], low[row]
        # Few variables pass the first test, so the branch is predictable.
        is_relevant = (up_value > max_up) | (low_value < min_low) | (up_value == low_value)
        if is_relevant and groups[row] == group:
            if up_value > max_up:
                max_up, max_up_index = up_value, row
            if low_value < min_low:
                min_low, min_low_index = low_value, row
            if up_value == low_value:
                free_sum, free_count = free_sum + up_value, free_count + 1
    # Only free support vectors lie on the margin, so bounded ones are excluded from the mean.
    bias = free_sum / free_count if free_count else _compute_midpoint(max_up, min_low)
    return max_up, min_low, max_up_index, min_low_index, bias, free_count


@compile_inline
def _compute_midpoint(max_up: float, min_low: float) -> float:
    if max_up == -np.inf:
        return min_low if min_low < np.inf else 0.0
    return (max_up + min_low) / 2 if min_low < np.inf else max_up


@compile_loop((STATE_ARRAYS_TYPE, *[make_writable_type(types.float64)] * 5))
def _scan_variables(
    arrays: StateArrays,
    up: FloatArray,
    low: FloatArray,
    biases: FloatArray,
    max_ups: FloatArray,
    min_lows: FloatArray,
) -> tuple[float, int, int, float, float, int]:
    """Fill the five output arrays.

    Returns the gap, the maximal violating pair, max_up and min_low over all groups, and the number
    of free variables.
    """
    _fill_candidates(arrays, up, low)
    groups = arrays[4]
    gap, max_violating_pair, total_free_count = -np.inf, (0, 0), 0
    overall_max, overall_min = 0.0, 0.0
    for group in range(len(biases)):
        max_up, min_low, max_up_index, min_low_index, bias, free_count = _find_extremes(
            up, low, groups, group
        )
        biases[group], max_ups[group], min_lows[group] = bias, max_up - bias, min_low - bias
        overall_max, overall_min = max(overall_max, max_up - bias), min(overall_min, min_low - bias)
        total_free_count += free_count
        if max_up - min_low > gap:
            gap, max_violating_pair = max_up - min_low, (max_up_index, min_low_index)
        for row in range(len(up)):
            shift = bias * (groups[row] == group)
            up[row] -= shift
            low[row] -= shift
    return (
        gap,
        max_violating_pair[0],
        max_violating_pair[1],
        overall_max,
        overall_min,
        total_free_count,
    )


@compile_loop(
    (
        STATE_ARRAYS_TYPE,
        *[make_writable_type(types.float64)] * 2,
        make_readonly_type(types.int64),
        make_writable_type(types.float64),
        make_writable_type(types.float64, 2),
    )
)
def _scan_subproblems(
    arrays: StateArrays,
    up: FloatArray,
    low: FloatArray,
    starts: IndexArray,
    gaps: FloatArray,
    biases: FloatArray,
) -> None:
    _fill_candidates(arrays, up, low)
    for subproblem in range(len(gaps)):
        gaps[subproblem], variables = -np.inf, slice(starts[subproblem], starts[subproblem + 1])
        for group in range(biases.shape[1]):
            max_up, min_low, _, _, bias, _ = _find_extremes(
                up[variables], low[variables], arrays[4][variables], group
            )
            gaps[subproblem] = max(gaps[subproblem], max_up - min_low)
            biases[subproblem, group] = bias


@dataclass
class SolverState:
    """A feasible point and its negative gradient, for a problem or a subset of its variables."""

    rows: IndexArray
    lower: FloatArray
    upper: FloatArray
    groups: IndexArray
    group_count: int
    coefficients: FloatArray
    negative_gradient: FloatArray
    epsilon: float = 0.0

    @classmethod
    def from_problem(
        cls, problem: Problem, coefficients: FloatArray, negative_gradient: FloatArray
    ) -> "SolverState":
        constraints = problem.lower, problem.upper, problem.groups, problem.totals.shape[1]
        return cls(problem.rows, *constraints, coefficients, negative_gradient, problem.epsilon)

    def take(self, positions: IndexArray) -> "SolverState":
        return SolverState(
            self.rows[positions],
            self.lower[positions],
            self.upper[positions],
            self.groups[positions] if self.group_count > 1 else self.groups[: len(positions)],
            self.group_count,
            self.coefficients[positions],
            self.negative_gradient[positions],
            self.epsilon,
        )

    def get_arrays(self) -> StateArrays:
        box = self.lower, self.upper
        return self.coefficients, self.negative_gradient, *box, self.groups, self.epsilon

    def compute_violations(self) -> KktViolations:
        return KktViolations(self.get_arrays(), self.group_count)

    def to_solution(
        self,
        problem: Problem,
        gap: float,
        iteration_count: int,
        stop_reasons: dict[int, StopReason],
    ) -> Solution:
        """Build the solution of a `problem` that has one subproblem."""
        biases = self.compute_violations().biases[None]
        objectives = self.compute_objectives(problem)
        return Solution(
            self.coefficients,
            biases,
            objectives,
            np.array([gap]),
            np.array([iteration_count]),
            stop_reasons,
        )

    def compute_objectives(self, problem: Problem) -> FloatArray:
        terms = self.coefficients * (problem.linear + self.negative_gradient)
        terms -= 2 * self.epsilon * np.abs(self.coefficients)
        return -0.5 * np.add.reduceat(terms, problem.starts[:-1])


def has_repeated_rows(rows: IndexArray) -> bool:
    return not (rows[1:] > rows[:-1]).all() and bool(np.bincount(rows).max() > 1)


def prepare_variable_product(matrix: KernelMatrix, rows: IndexArray, has_repeats: bool) -> Product:
    """As `matrix.prepare_product`, but computes a repeated row or column (NuSVR) only once."""
    if not has_repeats:
        return matrix.prepare_product(rows)
    unique_rows, inverse_indices = _find_unique(rows)
    product = matrix.prepare_product(unique_rows)

    def multiply(columns: IndexArray, weights: FloatArray) -> FloatArray:
        totals = np.bincount(columns, weights).astype(np.float64, copy=False)
        columns = np.flatnonzero(totals)
        return product(columns, totals[columns])[inverse_indices]

    return multiply


def _find_unique(rows: IndexArray) -> tuple[IndexArray, IndexArray]:
    is_present = np.bincount(rows) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[rows]


class KktVerifier:
    """Tracks the rounding errors of the gradient, and bounds the exact KKT gap."""

    def __init__(
        self, problem: Problem, matrix: KernelMatrix, has_repeats: bool, tol: float
    ) -> None:
        self._problem = problem
        self._matrix = matrix
        self._has_repeats = has_repeats
        self._tol = tol
        self._magnitudes = matrix.get_magnitude_bounds(problem.rows)
        self._entry_errors = matrix.estimate_errors(problem.rows)
        # Bounds on the difference from a gradient reconstructed in float64.
        self._gradient_error_bounds = np.zeros(len(problem.rows))

    def record_update(
        self, active_matrix: KernelMatrix, change: FloatArray, squared_step_norm: float = 0.0
    ) -> None:
        """Record that products with `active_matrix` applied `change` to the gradient."""
        entry_errors = (
            self._entry_errors
            if active_matrix is self._matrix
            else active_matrix.estimate_errors(self._problem.rows)
        )
        growth = self._compute_error_growth(change, squared_step_norm)
        self._gradient_error_bounds += _UPDATE_SAFETY_FACTOR * entry_errors * growth

    def compute_gap_bound(self, state: SolverState) -> float:
        """Return an upper bound on the exact gap. Reconstructs the gradients that could set it."""
        growth = self._compute_error_growth(state.coefficients)
        error = _PRODUCT_SAFETY_FACTOR * self._entry_errors * growth
        error += 4 * _EPSILON * (np.abs(self._problem.linear) + np.abs(state.negative_gradient))
        while True:
            violations = state.compute_violations()
            is_inexact = self._gradient_error_bounds > 1e-6 * self._tol
            uncertain = np.flatnonzero(
                violations.get_decisive_mask(self._gradient_error_bounds + error) & is_inexact
            )
            if not len(uncertain):
                return max(violations.compute_gap_bound(self._gradient_error_bounds + error), 0.0)
            self._reconstruct_gradient(state, uncertain)

    def refine_objective(self, state: SolverState, active_matrix: KernelMatrix) -> None:
        """Reconstruct the gradient if the objective's error, which grows with C, is significant."""
        magnitudes = np.abs(state.coefficients)
        objective_error = np.sum(
            active_matrix.estimate_errors(self._problem.rows) * self._magnitudes * magnitudes**2
        )
        objective_scale = max(np.sum(magnitudes * np.abs(self._problem.linear)), magnitudes.sum())
        if objective_error > 1e-5 * objective_scale:
            self._reconstruct_gradient(
                state, np.flatnonzero((magnitudes > 0) & (self._gradient_error_bounds > 1e-9))
            )

    def _compute_error_growth(self, weights: FloatArray, extra_squares: float = 0.0) -> float:
        magnitudes = np.abs(weights) * self._magnitudes
        return float(
            compute_error_growth(np.square(magnitudes).sum() + extra_squares, magnitudes.sum())
        )

    def _reconstruct_gradient(self, state: SolverState, positions: IndexArray) -> None:
        support = np.flatnonzero(state.coefficients)
        product = prepare_variable_product(self._matrix, state.rows[positions], self._has_repeats)
        reconstructed = self._problem.linear[positions] - product(
            state.rows[support], state.coefficients[support]
        )
        errors = np.abs(reconstructed - state.negative_gradient[positions])
        if (errors > self._gradient_error_bounds[positions] / 4).any():
            # An error came close to its bound, so distrust all bounds.
            self._gradient_error_bounds[self._gradient_error_bounds > 0] = 1e300
        state.negative_gradient[positions] = reconstructed
        self._gradient_error_bounds[positions] = 0
