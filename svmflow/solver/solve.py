"""Solve the dual problem: optimize in float32, then verify the KKT gap in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from svmflow.kernels.matrix import KernelMatrix, add_ridge
from svmflow.parallel.threads import hold_interpreter
from svmflow.parallel.workers import ProgressCallback
from svmflow.solver.decomposition import DecompositionSolver, SolverLimits
from svmflow.solver.initialization import find_best_multiple, find_feasible_point
from svmflow.solver.optimality import (
    KktVerifier,
    KktViolations,
    SolverState,
    compute_gaps_and_biases,
    has_repeated_rows,
    prepare_variable_product,
)
from svmflow.solver.problem import Problem, Solution, StoppingCriteria, StopReason
from svmflow.solver.smo import SubproblemLimits, get_round_max_iter, run_smo
from svmflow.utils.types import BoolArray, FloatArray

_INITIAL_GAP = 8  # The approximate gap until the support vectors are identified.

_EPSILON = float(np.finfo(np.float64).eps)
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_MIN_GAP_ROUNDINGS = 128
_MAX_BATCH_ROUNDS = 3  # A margin below 1 needs a smaller gap, and is known only after a round.
_MAX_PASSES = 6
_MAX_FLOAT64_VARIABLES = 512  # Up to this size, verification costs more than float32 saves.
_MAX_FLOAT32_LINEAR_TERM = 1e12  # Its square must fit a float32.
# A margin near zero needs unbounded precision. It gets this multiple of the iterations so far.
_NARROW_MARGIN_MAX_ITER_FACTOR = 50


@dataclass
class _ProgressEstimator:
    """Identifying the support vectors and reducing the gap each count for half of a fit."""

    variable_count: int
    tol: float
    on_progress: Callable[[float], None]
    _support_fraction: float = 0.0

    def report(self, state: SolverState, violations: KktViolations) -> None:
        if len(state.rows) == self.variable_count:
            is_support = state.coefficients != 0
            is_candidate = is_support | (violations.up > 0) | (violations.low < 0)
            candidate_count = max(int(np.count_nonzero(is_candidate)), 1)
            self._support_fraction = np.count_nonzero(is_support) / candidate_count
        digits = math.log(_INITIAL_GAP / min(violations.gap, _INITIAL_GAP))
        gap_fraction = min(digits / math.log(_INITIAL_GAP / min(self.tol, 1)), 1)
        self.on_progress((self._support_fraction + gap_fraction) / 2)


def _solve_batch(
    problem: Problem,
    matrix: KernelMatrix,
    stopping: StoppingCriteria,
    initial_coefficients: FloatArray,
) -> tuple[Solution, BoolArray]:
    """Solve each small subproblem as one float64 working set. Also returns which converged."""
    state = SolverState.from_problem(problem, initial_coefficients, problem.linear.copy())
    block = matrix.build_block(problem.rows)
    starts, counts = problem.starts[:-1], problem.starts[1:] - problem.starts[:-1]
    max_iters = get_round_max_iter(counts)
    if stopping.max_iter is not None:
        max_iters = np.minimum(max_iters, min(stopping.max_iter, 2**62))
    iteration_counts, target_gaps = np.zeros_like(counts), np.full(len(counts), stopping.tol)
    for _ in range(_MAX_BATCH_ROUNDS):
        limits = SubproblemLimits(
            problem.starts, 0.9 * target_gaps, max_iters - iteration_counts, problem.linear
        )
        iteration_counts += run_smo(block, state, limits, 4 * _EPSILON)
        gaps, biases = compute_gaps_and_biases(
            state.get_arrays(), problem.starts, state.group_count
        )
        previous_gaps, target_gaps = target_gaps, problem.compute_target_gaps(biases, stopping.tol)
        if not ((gaps > target_gaps) & (target_gaps < previous_gaps)).any():
            break

    # The gradient was just reconstructed. Accept it where this coarse error bound is negligible.
    magnitudes = matrix.get_magnitude_bounds(problem.rows)
    entry_errors = 2 * np.maximum.reduceat(matrix.estimate_errors(problem.rows), starts)
    entry_errors += _EPSILON * np.sqrt(counts) * np.maximum.reduceat(magnitudes, starts)
    errors = entry_errors * np.add.reduceat(np.abs(state.coefficients) * magnitudes, starts)
    gradient_magnitudes = np.abs(problem.linear) + np.abs(state.negative_gradient)
    errors += 4 * _EPSILON * np.sqrt(counts) * np.maximum.reduceat(gradient_magnitudes, starts)
    gaps = np.maximum(gaps + 2 * errors, 0)
    objectives = state.compute_objectives(problem)
    is_converged = (gaps <= target_gaps) & (errors < target_gaps / 200)
    solution = Solution(state.coefficients, biases, objectives, gaps, iteration_counts, {})
    return solution, is_converged


@hold_interpreter()
def solve(
    problem: Problem,
    matrix: KernelMatrix,
    stopping: StoppingCriteria,
    on_progress: ProgressCallback,
    initial_solution: FloatArray | None = None,
) -> Solution:
    """Minimize, with `initial_solution` as a warm start. A gap above `tol` gets a stop reason.

    If `problem` has several subproblems, each must be small.
    """
    matrix = add_ridge(matrix, problem.rows, problem.ridge)
    initial_coefficients = find_feasible_point(problem, initial_solution)
    if len(problem.totals) == 1 and len(initial_coefficients) > _MAX_FLOAT64_VARIABLES:
        return _solve_subproblem(problem, matrix, stopping, on_progress, initial_coefficients)
    solution, is_converged = _solve_batch(problem, matrix, stopping, initial_coefficients)
    for subproblem in np.flatnonzero(~is_converged).tolist():
        initial_coefficients = solution.coefficients[problem.get_slice(subproblem)]
        iteration_count = int(solution.iteration_counts[subproblem])
        report = on_progress if len(is_converged) == 1 else lambda fraction: None
        result = _solve_subproblem(
            problem.extract_subproblem(subproblem),
            matrix,
            stopping,
            report,
            initial_coefficients,
            iteration_count,
        )
        solution.update_subproblem(problem, subproblem, result)
    return solution


def _solve_subproblem(
    problem: Problem,
    matrix: KernelMatrix,
    stopping: StoppingCriteria,
    on_progress: ProgressCallback,
    initial_coefficients: FloatArray,
    initial_iteration_count: int = 0,
) -> Solution:
    size, has_repeats, tol = len(problem.rows), has_repeated_rows(problem.rows), stopping.tol
    default_max_iter = max(30_000_000, 2000 * size)
    max_iter = default_max_iter if stopping.max_iter is None else stopping.max_iter
    limits = SolverLimits(max_iter, stopping.deadline, initial_iteration_count)
    uses_float32 = (
        size > _MAX_FLOAT64_VARIABLES and np.abs(problem.linear).max() < _MAX_FLOAT32_LINEAR_TERM
    )
    active_matrix = initial_matrix = matrix.to_float32() if uses_float32 else matrix

    state = _initialize_state(problem, active_matrix, has_repeats, initial_coefficients)
    verifier = KktVerifier(problem, matrix, has_repeats, tol)
    verifier.record_update(active_matrix, state.coefficients)
    progress = _ProgressEstimator(size, tol, on_progress)
    # Aim slightly below tol, so that float32 rounding seldom requires a second pass.
    solver_gap = 0.95 * tol
    for _ in range(_MAX_PASSES):
        previous_coefficients = state.coefficients.copy()
        # Free variables have gradients of ±epsilon, whose rounding would make SMO cycle.
        roundoff = _EPSILON if active_matrix is matrix else _FLOAT32_EPSILON
        solver_gap = max(solver_gap, _MIN_GAP_ROUNDINGS * roundoff * problem.epsilon)
        solver = DecompositionSolver(
            active_matrix, problem.rows, has_repeats, solver_gap, limits, progress.report
        )
        solver.run(state)
        verifier.record_update(
            active_matrix, state.coefficients - previous_coefficients, solver.squared_step_norm
        )
        gap = verifier.compute_gap_bound(state)
        violations = state.compute_violations()
        target_gap = float(problem.compute_target_gaps(violations.biases[None], tol)[0])
        gap_uncertainty = gap - max(violations.gap, 0)
        if (
            gap <= target_gap
            or limits.is_exhausted()
            or (gap_uncertainty >= target_gap and violations.gap < gap_uncertainty)
        ):
            break
        if gap <= tol:
            margin_max_iter = _NARROW_MARGIN_MAX_ITER_FACTOR * max(limits.iteration_count, 10_000)
            limits.max_iter = min(limits.max_iter, margin_max_iter)
        active_matrix = matrix
        solver_gap = 0.95 * max(target_gap - gap_uncertainty, gap_uncertainty / 2)
    if initial_matrix is not matrix:
        verifier.refine_objective(state, initial_matrix)

    stop_reasons: dict[int, StopReason] = {}
    if gap > target_gap:
        stop_reasons[0] = "margin" if gap <= tol else _get_stop_reason(limits, max_iter)
    return state.to_solution(problem, gap, limits.iteration_count, stop_reasons)


def _initialize_state(
    problem: Problem, matrix: KernelMatrix, has_repeats: bool, coefficients: FloatArray
) -> SolverState:
    support = np.flatnonzero(coefficients)
    if not len(support):
        return SolverState.from_problem(problem, coefficients, problem.linear.copy())
    multiply = prepare_variable_product(matrix, problem.rows, has_repeats)
    product = multiply(problem.rows[support], coefficients[support])
    if not problem.totals.any():
        coefficients, factor = find_best_multiple(problem, coefficients, product)
        product *= factor
    return SolverState.from_problem(problem, coefficients, problem.linear - product)


def _get_stop_reason(limits: SolverLimits, max_iter: int) -> StopReason:
    if limits.iteration_count >= max_iter:
        return "steps"
    return "time" if limits.is_exhausted() else "rounding"
