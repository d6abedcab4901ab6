import numpy as np
import pytest
from scipy.sparse import csr_array

from svmflow.kernels.definitions import Kernel
from svmflow.kernels.dense import DenseMatrix
from svmflow.kernels.expansion import Expansion
from svmflow.kernels.factory import (
    TrainingKernel,
    build_computed_matrix,
    build_kernel_matrices,
    build_kernel_matrix,
)
from svmflow.kernels.formula import build_kernel_params
from svmflow.kernels.matrix import StoredMatrix
from svmflow.kernels.sparse import SparseMatrix
from svmflow.kernels.unique_rows import find_unique_rows
from svmflow.parallel.threads import limit_threads
from tests.problems import compute_reference_kernel, make_noisy_classes

KERNELS = [
    Kernel("rbf", 0.3),
    Kernel("laplace", 0.3),
    Kernel("linear"),
    Kernel("poly", 0.2, 3, 1.5),
    Kernel("sigmoid", 0.1, coef0=-0.5),
]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("rows", [1, 63, 64, 201])
@pytest.mark.parametrize("matrix_class", [DenseMatrix, SparseMatrix])
def test_entries_and_products_match_reference(kernel, rows, matrix_class):
    random = np.random.default_rng(rows)
    X = random.standard_normal((rows, 7)) * (random.random((rows, 7)) < 0.6)
    expected = compute_reference_kernel(kernel, X, X)
    matrix = matrix_class(build_kernel_params(kernel), X)
    np.testing.assert_allclose(
        matrix.compute_padded_gram(np.arange(rows))[:rows, :rows], expected, atol=1e-12, rtol=1e-12
    )

    row_indices, columns = np.arange(0, rows, 2), np.arange(rows)[::-3].copy()
    weights = random.standard_normal(len(columns))
    for provider, tolerance in (
        (matrix, 1e-11),
        (StoredMatrix(expected), 1e-11),
        (matrix.to_float32(), 1e-3),
    ):
        product = provider.prepare_product(row_indices)(columns, weights)
        np.testing.assert_allclose(
            product, expected[np.ix_(row_indices, columns)] @ weights, atol=tolerance
        )


@pytest.mark.parametrize("name", ["rbf", "laplace"])
def test_distant_rows_keep_entries_in_range(name):
    X, _ = make_noisy_classes(100)
    X[:, 0] = 1e8 + 1e7 * X[:, 0]
    X[3] *= 1e5
    gram = build_computed_matrix(Kernel(name, 0.5), X).compute_padded_gram(np.arange(100))[
        :100, :100
    ]
    assert gram.min() >= 0 and gram.max() <= 1
    assert (gram.diagonal() == 1).all() and (gram == gram.T).all()


@pytest.mark.parametrize("name", ["rbf", "laplace"])
def test_factories_share_the_storage_limit(name):
    X, kernel, all_indices = make_noisy_classes(100, 250)[0], Kernel(name, 0.01), np.arange(100)
    for max_megabytes, is_stored in (0.08, True), (0.07, False), (0, False):
        assert isinstance(build_kernel_matrix(kernel, X, max_megabytes), StoredMatrix) == is_stored
        assert (TrainingKernel.from_data(kernel, X, max_megabytes).entries is not None) == is_stored
        kernels = [Kernel(name, 0.001), Kernel(name, 0.02)]
        for scaled_kernel, matrix in zip(
            kernels, build_kernel_matrices(kernels, X, max_megabytes), strict=True
        ):
            assert isinstance(matrix, StoredMatrix) == is_stored
            expected = compute_reference_kernel(scaled_kernel, X, X) @ X[:, 0]
            actual = matrix.prepare_product(all_indices)(all_indices, X[:, 0].copy())
            np.testing.assert_allclose(actual, expected, atol=1e-11)


def make_zipf_rows(row_count, column_count, seed=0):
    """Rows with both frequent and rare features, and an empty one."""
    random = np.random.default_rng(seed)
    rows = np.arange(1, row_count).repeat(12)
    features = (3000 ** random.random(len(rows))).astype(np.int64) * (column_count // 3000)
    return csr_array(
        (random.normal(0, 0.4, len(rows)), (rows, features)), (row_count, column_count)
    )


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("column_count", [3000, 3 * 10**9])
def test_sparse_sums_match_reference_for_any_thread_count(kernel, column_count):
    vectors, X = make_zipf_rows(301, column_count), make_zipf_rows(700, column_count, seed=1)
    weights = np.random.default_rng(0).standard_normal(301)
    dense_X, dense_vectors = (
        make_zipf_rows(700, 3000, 1).toarray(),
        make_zipf_rows(301, 3000).toarray(),
    )
    expected = compute_reference_kernel(kernel, dense_X[::10], dense_vectors) @ weights
    expansion = build_expansion(kernel, vectors, weights, 0.0)
    for tol in 1e-9, 1e-2:
        with limit_threads(1):
            actual = expansion.evaluate(X, tol)[0]
        np.testing.assert_allclose(actual[::10], expected, atol=tol, rtol=0)
        with limit_threads(3):
            assert (expansion.evaluate(X, tol)[0] == actual).all()
        assert [expansion.evaluate(X[[row]], tol)[0, 0] for row in range(4)] == list(actual[:4])


def test_symmetric_product_of_sparse_rows_matches_reference():
    X, kernel = make_zipf_rows(700, 3000), Kernel("rbf", 0.3)
    rows, weights = np.arange(700), np.random.default_rng(0).standard_normal(700)
    with limit_threads(2):
        actual = build_computed_matrix(kernel, X).multiply_gram(rows, weights)
    expected = compute_reference_kernel(kernel, X[::10].toarray(), X.toarray()) @ weights
    np.testing.assert_allclose(actual[::10], expected, atol=1e-11)


def test_wide_matrix_is_stored_in_float32():
    X, kernel = make_noisy_classes(700, 110)[0], Kernel("rbf", 0.01)
    matrix = build_kernel_matrix(kernel, X, 2, has_few_free_variables=True).to_float32()
    assert matrix.entries.dtype == np.float32
    errors = np.abs(matrix.entries[:700, :700] - compute_reference_kernel(kernel, X, X))
    assert (errors.max(axis=1) < matrix.estimate_errors(np.arange(700))).all()


def build_expansion(kernel, vectors, weights, bias):
    vector_indices = np.arange(len(weights))
    return Expansion(
        kernel, vectors, vector_indices, np.zeros_like(vector_indices), weights, np.array([bias])
    )


@pytest.mark.parametrize("weight", [1, 1e3, 1e6])
@pytest.mark.parametrize("scale", [1, 1e-7])
def test_decision_values_are_within_tol_for_any_weights(weight, scale):
    random = np.random.default_rng(0)
    signs = np.repeat([1.0, -1.0], 1500)
    vectors = scale * random.standard_normal((3000, 5)) + 0.3 * signs[:, None]
    X = random.standard_normal((200, 5)) * np.geomspace(0.1, 1e4, 200)[:, None]
    kernel = Kernel("rbf", 0.2)
    expansion = build_expansion(kernel, vectors, weight * signs, 0.0)
    expected = compute_reference_kernel(kernel, X, vectors) @ (weight * signs)
    assert np.abs(expansion.evaluate(X, 1e-3)[0] - expected).max() <= 1e-3


def test_signs_use_float64_only_near_the_boundary():
    random = np.random.default_rng(0)
    vectors, weights = random.standard_normal((3000, 5)), random.choice([-100.0, 100.0], 3000)
    X = random.standard_normal((400, 5))
    X[:200] = X[0] + 1e-9 * X[:200]
    kernel = Kernel("rbf", 0.2)
    sums = compute_reference_kernel(kernel, X, vectors) @ weights
    expected = sums - sums[:200].mean()  # The first half lies within 1e-5 of the boundary.

    actual = build_expansion(kernel, vectors, weights, -sums[:200].mean()).evaluate(X, 1e-3, True)[
        0
    ]
    assert ((actual > 0) == (expected > 0)).all()
    assert np.abs(actual - expected)[:200].max() < 1e-9 < np.median(np.abs(actual - expected)[200:])


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_find_unique_rows_merges_equal_rows_with_equal_targets(container):
    random = np.random.default_rng(0)
    X, y = random.integers(0, 4, (500, 3)).astype(float), random.integers(0, 2, 500)
    unique_indices, inverse_indices = find_unique_rows(container(X), y)
    assert len(unique_indices) == len(np.unique(np.column_stack([X, y]), axis=0))
    assert (X[unique_indices][inverse_indices] == X).all() and (
        y[unique_indices][inverse_indices] == y
    ).all()
