import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cases import make_synthetic
from svmflow import SVC
from svmflow.kernels.computed import ComputedMatrix
from svmflow.solver.decomposition import select_working_set
from svmflow.solver.optimality import SolverState


def make_random_state(row_count, free_fraction, scale, seed):
    random = np.random.default_rng(seed)
    limits = random.choice([-1.0, 1.0], row_count)
    bound_fractions = np.where(
        random.random(row_count) < free_fraction, 0.5, random.integers(0, 2, row_count)
    )
    negative_gradient = random.standard_normal(row_count) * scale ** random.random(row_count)
    lower, upper = np.minimum(limits, 0), np.maximum(limits, 0)
    return SolverState(
        np.arange(row_count),
        lower,
        upper,
        np.zeros(row_count, np.int64),
        1,
        limits * bound_fractions,
        negative_gradient,
    )


@given(
    row_count=st.integers(300, 3000),
    size=st.sampled_from([16, 128]),
    free_fraction=st.sampled_from([0, 0.02, 0.5, 1]),
    scale=st.sampled_from([1, 1e3, 1e12]),
    seed=st.integers(0, 1000),
)
def test_working_set_contains_max_violating_pair_and_free_variables(
    row_count, size, free_fraction, scale, seed
):
    state = make_random_state(row_count, free_fraction, scale, seed)
    previous = np.arange(size // 4)
    working_set = select_working_set(state, state.compute_violations(), previous, size)

    assert size - 3 <= len(set(working_set)) == len(working_set) <= size
    assert state.take(working_set).compute_violations().gap == state.compute_violations().gap
    assert set(previous[np.abs(state.coefficients[previous]) == 0.5]) <= set(working_set)


def test_free_variables_bias_sampling_to_large_violations():
    def compute_mean_violation(free_fraction):
        state = make_random_state(20_000, free_fraction, 1, 0)
        working_set = select_working_set(
            state, state.compute_violations(), np.empty(0, np.int64), 1000
        )
        return np.abs(state.negative_gradient[working_set]).mean()

    # The mean of |x| for a standard normal is 0.80. Weighted by |x| ** 2, it is 1.60.
    assert 0.7 < compute_mean_violation(0) < 0.9
    assert 1.4 < compute_mean_violation(1) < 1.8


def test_fit_recomputes_few_kernel_entries(monkeypatch):
    multiply, counts = ComputedMatrix.multiply, []

    def count_and_multiply(matrix, rows, columns, *arguments):
        counts.append(len(rows.offsets) * len(columns.offsets))
        return multiply(matrix, rows, columns, *arguments)

    monkeypatch.setattr(ComputedMatrix, "multiply", count_and_multiply)
    model = SVC(gamma=0.2).fit(*make_synthetic(20_000, 5))
    # Verifying the optimum takes one entry per row and support vector.
    assert 1 <= sum(counts) / (20_000 * len(model.support_)) < 1.5
    assert len(counts) < 70
