"""Feasible initial points, for cold and warm starts."""

import numpy as np
from numba import types

from svmflow.kernels.compiling import (
    compile_inline,
    compile_loop,
    make_readonly_type,
    make_writable_type,
)
from svmflow.solver.problem import Problem
from svmflow.utils.types import FloatArray, IndexArray

_PASS_COUNT = 16
_RELATIVE_TOLERANCE = 1e-12


def find_feasible_point(problem: Problem, initial_solution: FloatArray | None = None) -> FloatArray:
    """Return a feasible point near `initial_solution`, which may have other bounds or rows."""
    coefficients = (
        np.zeros(len(problem.rows)) if initial_solution is None else initial_solution.copy()
    )
    if initial_solution is not None or problem.totals.any():
        bounds = _select_bounds(problem, coefficients)
        _make_feasible(
            coefficients, bounds, problem.rows, problem.groups, problem.totals, problem.starts
        )
    return coefficients


def find_best_multiple(
    problem: Problem, coefficients: FloatArray, product: FloatArray
) -> tuple[FloatArray, float]:
    """Return the optimal feasible multiple of `coefficients`, and its factor.

    Every group's total must be zero. `product` is K @ coefficients.
    """
    support = np.flatnonzero(coefficients)
    bounds = _select_bounds(problem, coefficients)
    curvature = max(float(np.sum(coefficients * product)), 1e-100)
    slope = np.sum(problem.linear * coefficients - problem.epsilon * np.abs(coefficients))
    unbounded = max(float(slope), 0.0) / curvature
    factor = min(unbounded, float((bounds[support] / coefficients[support]).min()))
    return np.where(
        factor * coefficients / bounds > 1 - 1e-14, bounds, factor * coefficients
    ), factor


def _select_bounds(problem: Problem, coefficients: FloatArray) -> FloatArray:
    """Return each variable's nonzero bound or, if it has two, that of its coefficient's sign."""
    is_negative = (problem.upper == 0) | ((coefficients < 0) & (problem.lower < 0))
    return np.where(is_negative, problem.lower, problem.upper)


@compile_inline
def _clip_to_box(value: float, bound: float) -> float:
    """Clip `value`, and snap it to `bound` if it is within rounding error, or it would be free."""
    return bound if value / bound > 1 - _RELATIVE_TOLERANCE else value if value / bound > 0 else 0.0


@compile_inline
def _scale_group(
    coefficients: FloatArray, bounds: FloatArray, groups: IndexArray, group: int, total: float
) -> float:
    """Scale a group toward `total` and clip it to its box. Returns the remaining deficit."""
    initial_sum = absolute_sum = 0.0
    for index in range(len(coefficients)):
        if groups[index] == group and coefficients[index] / bounds[index] > 0:
            initial_sum += coefficients[index]
    factor, deficit = total / initial_sum if total * initial_sum > 0 else 1.0, total
    for index in range(len(coefficients)):
        if groups[index] == group:
            coefficients[index] = _clip_to_box(coefficients[index] * factor, bounds[index])
            deficit = deficit - coefficients[index]
            absolute_sum = absolute_sum + abs(coefficients[index])
    return deficit if abs(deficit) > _RELATIVE_TOLERANCE * absolute_sum else 0.0


@compile_loop(
    (
        *(
            make_writable_type(types.float64),
            make_readonly_type(types.float64),
            *[make_readonly_type(types.int64)] * 2,
        ),
        *(make_readonly_type(types.float64, 2), make_readonly_type(types.int64)),
    )
)
def _make_feasible(
    coefficients: FloatArray,
    bounds: FloatArray,
    rows: IndexArray,
    groups: IndexArray,
    totals: FloatArray,
    starts: IndexArray,
) -> None:
    for subproblem in range(len(totals)):
        span = slice(starts[subproblem], starts[subproblem + 1])
        for group in range(totals.shape[1]):
            deficit = _scale_group(
                coefficients[span], bounds[span], groups[span], group, totals[subproblem, group]
            )
            tolerance = _RELATIVE_TOLERANCE * abs(deficit)
            # Free variables absorb the deficit first, then bounded ones, then those at zero. Each
            # pass takes hashed rows, because the data may be sorted.
            for pass_index in range(3 * _PASS_COUNT):
                for index in range(starts[subproblem], starts[subproblem + 1]):
                    if abs(deficit) <= tolerance:
                        break
                    value, bound = coefficients[index], bounds[index]
                    rank = 2 if value == 0 else 1 if value == bound else 0
                    assigned_pass = (
                        rank * _PASS_COUNT + (rows[index] * 0x9E3779B1 >> 28) % _PASS_COUNT
                    )
                    if groups[index] == group and assigned_pass == pass_index:
                        reaches_zero = abs(value + deficit) <= tolerance
                        coefficients[index] = (
                            0.0 if reaches_zero else _clip_to_box(value + deficit, bound)
                        )
                        deficit -= coefficients[index] - value
