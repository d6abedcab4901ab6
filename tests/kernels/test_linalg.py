import numpy as np
import pytest

from svmflow.kernels.linalg import add_product, invert_matrix, mirror_lower_triangle


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_product_and_inverse_match_numpy(dtype, tolerance):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(192, 301)).astype(dtype) / 17
    expected = factor.astype(float) @ factor.T + np.eye(192)

    matrix = np.eye(192, dtype=dtype)
    add_product(matrix, factor, factor.T.copy())
    np.testing.assert_allclose(matrix, expected, atol=tolerance)

    triangle = np.eye(192, dtype=dtype)
    add_product(triangle, factor, factor.T.copy(), is_symmetric=True)
    mirror_lower_triangle(triangle)
    np.testing.assert_array_equal(triangle, matrix)

    matrix = np.tril(matrix)
    invert_matrix(matrix)
    np.testing.assert_allclose(matrix, np.linalg.inv(expected), atol=tolerance)
