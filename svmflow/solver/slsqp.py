"""Solve the dual problem with scipy's SLSQP: slow, but an independent reference."""

import numpy as np

from svmflow.errors import InputError
from svmflow.kernels.matrix import KernelMatrix, add_ridge
from svmflow.solver.initialization import find_feasible_point
from svmflow.solver.optimality import KktVerifier, SolverState, has_repeated_rows
from svmflow.solver.problem import Problem, Solution, StoppingCriteria

MAX_ROWS = 2000


def validate_slsqp_size(row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise InputError(
            f"solver slsqp takes at most {MAX_ROWS:,} training rows, and there are "
            f"{row_count:,}. Set solver to smo."
        )


def solve_with_slsqp(
    problem: Problem, matrix: KernelMatrix, stopping: StoppingCriteria
) -> Solution:
    """Solve a `problem` that has one subproblem."""
    from scipy.optimize import Bounds, LinearConstraint, minimize

    rows, linear = problem.rows, problem.linear
    matrix = add_ridge(matrix, rows, problem.ridge)
    product = matrix.prepare_product(rows)
    gram = np.array([product(rows[[column]], np.ones(1)) for column in range(len(rows))])
    # SLSQP needs a smooth objective, so the L1 term splits each variable into its two signs.
    signs = np.repeat([1.0, -1.0], len(rows))
    signed_bounds = np.concatenate([problem.upper, problem.lower])
    signs, signed_bounds, variables = (
        values[signed_bounds != 0]
        for values in (signs, signed_bounds, np.tile(np.arange(len(rows)), 2))
    )
    hessian, slopes = (
        gram[np.ix_(variables, variables)],
        linear[variables] - problem.epsilon * signs,
    )
    constraint_matrix = np.eye(problem.groups.max() + 1)[problem.groups[variables]].T
    sums = problem.totals[0]
    result = minimize(
        lambda parts: (parts @ hessian / 2 - slopes) @ parts,
        find_feasible_point(problem)[variables],
        jac=lambda parts: hessian @ parts - slopes,
        method="SLSQP",
        bounds=Bounds(np.minimum(signed_bounds, 0), np.maximum(signed_bounds, 0)),
        constraints=LinearConstraint(constraint_matrix, sums, sums),
        options={"maxiter": 10 * len(variables) + 100, "ftol": stopping.tol**2 / 1e4},
    )
    # SLSQP leaves a bounded coefficient a rounding error away from its bound.
    coefficients = np.bincount(variables, result.x).astype(np.float64, copy=False)
    slack = 1e-9 * np.abs(coefficients).max()
    for bound in problem.lower, problem.upper, 0.0:
        coefficients = np.where(np.abs(coefficients - bound) <= slack, bound, coefficients)
    state = SolverState.from_problem(problem, coefficients, linear - gram @ coefficients)
    gap = KktVerifier(problem, matrix, has_repeated_rows(rows), stopping.tol).compute_gap_bound(
        state
    )
    return state.to_solution(problem, gap, result.nit, {0: "steps"} if gap > stopping.tol else {})
