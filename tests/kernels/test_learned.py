"""The learned kernel's matrix, against its formula in NumPy."""

import numpy as np
import pytest

from svmflow import SVC
from svmflow.kernels.definitions import Kernel, LearnedWeights
from svmflow.kernels.factory import build_computed_matrix
from tests.problems import (
    compute_gap_and_objective,
    compute_reference_kernel,
    fit_with_kernel,
    get_coefficients,
    make_targets,
)


def make_learned_problem(row_count, column_count=6, scale=1.0):
    """Return rows in which every third column is a category code, and a kernel for them."""
    rng, is_category = np.random.default_rng(0), np.arange(column_count) % 3 == 2
    shape = row_count, column_count
    X = np.where(is_category, rng.integers(-1, 5, shape), scale * rng.standard_t(4, shape))
    weights = rng.lognormal(size=(4, column_count)) / column_count
    weights[3, is_category] = 0
    learned = LearnedWeights(is_category.tolist(), *weights.tolist(), 0.7, 1.9)
    return X, Kernel("learned", learned=learned)


@pytest.mark.parametrize(
    ("row_count", "column_count", "scale"), [(1, 1, 1), (70, 6, 1), (90, 6, 4), (33, 200, 0.1)]
)
def test_entries_and_products_match_the_formula(row_count, column_count, scale):
    X, kernel = make_learned_problem(row_count, column_count, scale)
    expected, rows = compute_reference_kernel(kernel, X, X), np.arange(row_count)
    float64_matrix = build_computed_matrix(kernel, X)
    float32_matrix = float64_matrix.to_float32()
    assert float32_matrix.dtype == np.float32
    columns, weights = rows[::2].copy(), np.random.default_rng(1).normal(size=len(rows[::2]))
    for matrix in float64_matrix, float32_matrix:
        bounds = matrix.get_magnitude_bounds(rows)
        max_errors = np.outer(matrix.estimate_errors(rows), bounds)
        entries = matrix.compute_padded_gram(rows)[:row_count, :row_count]
        assert (np.abs(entries - expected) <= max_errors).all()
        assert (np.abs(expected) <= np.outer(bounds, bounds) * (1 + 1e-12)).all()
        errors = matrix.prepare_product(rows)(columns, weights) - expected[:, columns] @ weights
        assert (np.abs(errors) <= max_errors[:, columns] @ np.abs(weights)).all()
    entries = float64_matrix.compute_padded_gram(rows)[:row_count, :row_count]
    np.testing.assert_allclose(entries, expected, atol=1e-13 * expected.max(), rtol=0)
    assert np.linalg.eigvalsh(entries).min() > 0


def test_sigma_scales_both_bandwidths():
    X, kernel = make_learned_problem(20, 2)
    laplace, rbf = np.array(kernel.learned.laplace), np.array(kernel.learned.rbf)
    terms = kernel.learned.additive, kernel.learned.linear
    weights = LearnedWeights([False] * 2, list(laplace), list(rbf), *terms, 0, 0)
    unscaled_terms = compute_reference_kernel(Kernel("learned", learned=weights), X, X)
    differences = (X[:, None] - X) / 3
    expected = 0.7 * np.exp(-abs(differences) @ laplace) + 1.9 * np.exp(-(differences**2) @ rbf)
    actual = build_computed_matrix(kernel.scale_bandwidth(3), X).compute_padded_gram(np.arange(20))
    np.testing.assert_allclose(actual[:20, :20], expected + unscaled_terms, atol=1e-12)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_fit_meets_the_kkt_conditions_of_the_formula(loss):
    X, kernel = make_learned_problem(300)
    y, C = make_targets("SVC", X), 4
    model = fit_with_kernel(SVC(C=C, loss=loss, tol=1e-5), kernel, X, y)
    gram, coefficients = compute_reference_kernel(kernel, X, X), get_coefficients(model, 300)
    expected = gram @ coefficients + model.intercept_
    np.testing.assert_allclose(model.decision_function(X), expected, atol=1e-3)
    ridge, bound = (0, C) if loss == "hinge" else (0.5 / C, np.inf)
    assert compute_gap_and_objective(gram + ridge * np.eye(300), y, bound, coefficients)[0] <= 1e-5
