"""The compiled SMO against a reference implementation, iteration by iteration."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from svmflow.kernels.definitions import Kernel
from svmflow.kernels.factory import build_computed_matrix
from svmflow.kernels.matrix import StoredMatrix
from svmflow.solver.optimality import SolverState
from svmflow.solver.smo import SubproblemLimits, run_smo
from tests.problems import compute_reference_kernel, make_noisy_classes


def run_reference_smo(gram, linear, lower, upper, start, groups, tol, max_iter):
    c, iteration_count, converged_groups, group = start.copy(), 0, 0, 0
    last, members = None, set()
    while converged_groups <= groups.max() and iteration_count < max_iter:
        group = (group + 1) % (groups.max() + 1)
        negative_gradient = linear - gram @ c
        up_gradient = np.where((groups == group) & (c < upper), negative_gradient, -np.inf)
        i = up_gradient.argmax()
        slopes = np.where(
            (groups == group) & (c > lower), up_gradient[i] - negative_gradient, 0
        ).clip(min=0)
        if slopes.max() <= tol:
            converged_groups, members = converged_groups + 1, set()
            continue
        curvatures = np.maximum(gram[i, i] + gram.diagonal() - 2 * gram[i], 1e-12)
        j = (slopes**2 / curvatures).argmax()
        pair = np.eye(len(c))[i] - np.eye(len(c))[j]
        if len(members) > 0:
            pair -= last * (pair @ gram @ last) / (last @ gram @ last)
        last, members = pair, members | {i, j}
        limits = np.where(pair > 0, upper, lower)
        bound_distances = np.divide(limits - c, pair, out=np.full(len(c), np.inf), where=pair != 0)
        step = min(slopes[j] / max(pair @ gram @ pair, 1e-12), bound_distances.min())
        c = np.where(bound_distances == step, limits, c + step * pair)
        if step == bound_distances.min() or len(members) > 10:
            members = set()
        iteration_count, converged_groups = iteration_count + 1, 0
    return c, iteration_count


@given(
    rows=st.sampled_from([2, 7, 32, 33, 150]),
    group_count=st.integers(1, 3),
    name=st.sampled_from(["rbf", "laplace", "linear"]),
    is_stored=st.booleans(),
    max_iter=st.sampled_from([0, 1, 25]),
    seed=st.integers(0, 1000),
)
def test_iterations_match_reference_smo(rows, group_count, name, is_stored, max_iter, seed):
    random = np.random.default_rng(seed)
    X, kernel = make_noisy_classes(rows, seed=seed)[0], Kernel(name, 0.3)
    gram = compute_reference_kernel(kernel, X, X)
    lower, upper = -random.random(rows), random.random(rows)
    start = np.where(random.random(rows) < 0.5, lower, 0)
    linear, groups = random.standard_normal(rows), np.arange(rows) % min(group_count, rows)
    # An unclipped step leaves its two gradients tied, and rounding would break the tie.
    linear *= 1000
    expected, iteration_count = run_reference_smo(
        gram, linear, lower, upper, start, groups, 1e-3, max_iter
    )

    matrix = StoredMatrix(gram) if is_stored else build_computed_matrix(kernel, X)
    all_indices = np.arange(rows)
    state = SolverState(
        all_indices, lower, upper, groups, groups.max() + 1, start, linear - gram @ start
    )
    assert (
        run_smo(
            matrix.build_block(all_indices),
            state,
            SubproblemLimits.from_size(rows, 1e-3, max_iter),
            0.0,
        )
        == iteration_count
    )
    np.testing.assert_allclose(state.coefficients, expected, atol=1e-9)
    np.testing.assert_allclose(state.negative_gradient, linear - gram @ expected, atol=1e-8)


@given(
    row_count=st.sampled_from([2, 33, 40]),
    epsilon=st.sampled_from([1e-3, 0.3, 10.0]),
    seed=st.integers(0, 1000),
)
def test_l1_term_matches_two_variables_per_row(row_count, epsilon, seed):
    X = make_noisy_classes(row_count, seed=seed)[0]
    gram = compute_reference_kernel(Kernel("laplace", 0.5), X, X)
    y, bounds = np.random.default_rng(seed).standard_normal(row_count), np.ones(row_count)
    zeros, groups = np.zeros(row_count), np.zeros(2 * row_count, np.int64)
    parts, _ = run_reference_smo(
        np.tile(gram, (2, 2)),
        np.r_[y - epsilon, y + epsilon],
        *(np.r_[zeros, -bounds], np.r_[bounds, zeros], np.r_[zeros, zeros]),
        *(groups, 1e-8, 10**5),
    )
    rows = np.arange(row_count)
    state = SolverState(rows, -bounds, bounds, groups[:row_count], 1, zeros, y.copy(), epsilon)
    limits = SubproblemLimits.from_size(row_count, 1e-8, 10**5)
    run_smo(StoredMatrix(gram).build_block(rows), state, limits, 0.0)
    expected = parts[:row_count] + parts[row_count:]
    np.testing.assert_allclose(state.coefficients, expected, atol=1e-5)
    np.testing.assert_array_equal(state.coefficients == 0, expected == 0)


def test_interior_optimum_matches_reference_smo():
    X, y = make_noisy_classes(90)
    gram, signs = compute_reference_kernel(Kernel("rbf", 0.5), X, X), 2.0 * y - 1
    box, groups = (np.minimum(9 * signs, 0), np.maximum(9 * signs, 0)), np.zeros(90, np.int64)
    expected, iteration_count = run_reference_smo(
        gram, signs, *box, np.zeros(90), groups, 1e-9, 10**5
    )
    state = SolverState(np.arange(90), *box, groups, 1, np.zeros(90), signs.copy())
    actual_count = run_smo(
        StoredMatrix(gram).build_block(state.rows),
        state,
        SubproblemLimits.from_size(90, 1e-9, 10**5),
        0.0,
    )[0]
    np.testing.assert_allclose(state.coefficients, expected, atol=1e-6)
    assert 0.7 * iteration_count < actual_count < 1.3 * iteration_count
