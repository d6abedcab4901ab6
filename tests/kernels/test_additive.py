"""Weighted sums of kernels, against scikit-learn's precomputed kernel and the KKT checker."""

import pickle

import numpy as np
import pytest
import sklearn.svm
from scipy.sparse import csr_array

import svmflow
from benchmarks.kkt import compute_kkt_gap
from svmflow.errors import InputError
from svmflow.kernels import additive, factory
from svmflow.kernels.definitions import Kernel, KernelTerm
from svmflow.kernels.factory import TrainingKernel, build_kernel_matrices, build_kernel_matrix
from svmflow.utils.storage import load_record, save_record
from tests.problems import (
    ESTIMATORS,
    compute_reference_kernel,
    fit_with_kernel,
    make_mixed_features,
    make_targets,
)

LINEAR = Kernel("linear")
TERM_LISTS = {
    "typical": make_mixed_features(1)[1].terms,
    "dense_linear": [KernelTerm(Kernel("laplace", 0.3), 3, 0, 4), KernelTerm(LINEAR, 1, 4, 6)],
    "only_linear": [KernelTerm(LINEAR, 3, 0, 2), KernelTerm(LINEAR, 0.5, 30, 606)],
    "no_linear": [KernelTerm(Kernel("poly", 0.2, 2, 1), 2, 0, 3), KernelTerm(Kernel(), 1, 6, 606)],
}


@pytest.fixture(params=[True, False], ids=["stored", "on_demand"])
def storage(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(factory, "_MAX_STORED_SUM_ROWS", 0)


def compute_reference_gap(model, kernel, X, y):
    return compute_kkt_gap(
        model, X, y, 0, sums=lambda X, c: compute_reference_kernel(kernel, X, X) @ c
    )


def test_from_terms_drops_empty_terms_and_unwraps_a_single_term():
    terms = [
        KernelTerm(Kernel(), 1, 0, 5),
        KernelTerm(LINEAR, 1, 5, 5),
        KernelTerm(LINEAR, 0, 0, 5),
    ]
    assert Kernel.from_terms(terms, 5) == Kernel()
    assert Kernel.from_terms(terms, 6).terms == terms[:1]
    with pytest.raises(ValueError, match="feature_count=4"):
        Kernel.from_terms(terms, 4)
    with pytest.raises(ValueError, match="finite weight"):
        KernelTerm(LINEAR, -1, 0, 5)


@pytest.mark.parametrize("name", TERM_LISTS)
@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_blocks_and_products_are_within_the_rounding_estimate(name, container):
    X, kernel = make_mixed_features(301)[0], Kernel.from_terms(TERM_LISTS[name], 606)
    gram, matrix = (
        compute_reference_kernel(kernel, X, X),
        build_kernel_matrix(kernel, container(X), 0),
    )
    indices, rows = np.arange(301), np.random.default_rng(0).integers(0, 301, 400)
    magnitudes = matrix.get_magnitude_bounds(indices)
    assert (np.abs(gram) <= (1 + 1e-12) * np.outer(magnitudes, magnitudes)).all()
    np.testing.assert_allclose(matrix.build_block(rows).diagonal[:400], gram[rows, rows])
    entries = matrix.compute_padded_gram(indices)[:301, :301]
    assert (entries == entries.T).all()
    np.testing.assert_allclose(entries, gram, atol=1e-12)
    for provider in matrix, matrix.to_float32(), pickle.loads(pickle.dumps(matrix)):
        for column in 0, 17, 300:
            actual = provider.prepare_product(rows)(np.array([column]), np.ones(1))
            bounds = provider.estimate_errors(rows) * magnitudes[column]
            assert (np.abs(actual - gram[rows, column]) <= 2 * bounds).all()


@pytest.mark.parametrize("max_megabytes", [0, 512])
def test_search_and_training_kernel_give_each_kernel_its_matrix(tmp_path, max_megabytes):
    X, kernel = make_mixed_features(150)
    other_linear = Kernel.from_terms(TERM_LISTS["only_linear"], 606)
    kernels = [kernel, kernel.scale_bandwidth(2), other_linear, kernel]
    assert kernels[1].terms[0].kernel.gamma == 0.05
    save_record(
        tmp_path / "kernel.npz", TrainingKernel.from_data(kernel, csr_array(X), max_megabytes)
    )
    loaded = load_record(tmp_path / "kernel.npz", TrainingKernel)
    assert loaded.kernel == kernel and (loaded.entries is not None) == bool(max_megabytes)
    matrices = build_kernel_matrices(kernels, csr_array(X), max_megabytes)
    rows, weights = np.arange(150), X[:, 0].copy()
    for kernel, matrix in zip(kernels, matrices, strict=True):
        expected = compute_reference_kernel(kernel, X, X) @ weights
        np.testing.assert_allclose(
            matrix.prepare_product(rows)(rows, weights), expected, atol=1e-11
        )
    if max_megabytes:
        actual = loaded.to_matrix(csr_array(X)).prepare_product(rows)(rows, weights)
        np.testing.assert_allclose(actual, expected, atol=1e-11)


@pytest.mark.parametrize("class_name", ESTIMATORS)
def test_fit_matches_precomputed_kernel_in_scikit_learn(storage, class_name):
    X, kernel = make_mixed_features(700)
    X, X_test, y = X[:600], X[600:], make_targets(class_name, X)[:600]
    model = fit_with_kernel(getattr(svmflow, class_name)(tol=1e-7), kernel, csr_array(X), y)
    reference = getattr(sklearn.svm, class_name)(kernel="precomputed", tol=1e-7)
    reference.fit(compute_reference_kernel(kernel, X, X), y)
    method = "predict" if class_name.endswith("SVR") else "decision_function"
    expected = getattr(reference, method)(compute_reference_kernel(kernel, X_test, X))
    np.testing.assert_allclose(getattr(model, method)(csr_array(X_test)), expected, atol=2e-4)
    assert compute_reference_gap(model, kernel, X, y) <= 1e-7


@pytest.mark.parametrize("class_name", ["SVC", "SVR"])
@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("sparse_count", [3, 150], ids=["dense_blocks", "stored_blocks"])
def test_reported_gap_bounds_the_true_gap_with_working_sets(class_name, loss, sparse_count):
    X, kernel = make_mixed_features(2300, sparse_count)
    assert (build_kernel_matrix(kernel, X, 0).dense_pair is None) == (sparse_count == 150)
    y, estimator = make_targets(class_name, X), getattr(svmflow, class_name)(loss=loss)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(factory, "_MAX_STORED_SUM_ROWS", 0)
        model = fit_with_kernel(estimator, kernel, csr_array(X), y)
    assert compute_reference_gap(model, kernel, X, y) <= np.max(model.kkt_gap_) <= 1e-3


@pytest.mark.parametrize("name", TERM_LISTS)
@pytest.mark.parametrize("max_primal_coefficients", [0, 2**24])
def test_multiclass_decision_values_add_over_terms(monkeypatch, name, max_primal_coefficients):
    monkeypatch.setattr(additive, "_MAX_PRIMAL_COEFFICIENTS", max_primal_coefficients)
    X, kernel = make_mixed_features(240)[0], Kernel.from_terms(TERM_LISTS[name], 606)
    y = np.argsort(np.argsort(make_targets("SVR", X))) // 48
    estimator = fit_with_kernel(svmflow.SVC(), kernel, csr_array(X), y)
    assert compute_reference_gap(estimator, kernel, X, y) <= 1e-3
    model = pickle.loads(pickle.dumps(estimator._model))
    gram = compute_reference_kernel(kernel, X, X[model.solution.support])
    expected = gram @ model.build_coefficient_matrix().T + model.solution.biases
    for X_new in X, csr_array(X):
        actual = model.compute_decision_values(X_new)
        np.testing.assert_allclose(actual, expected, atol=1e-3)
        assert (model.compute_decision_values(X_new[7:8]) == actual[7]).all()
    term_values = [
        term_model.compute_decision_values(X[:, term.columns])
        for term, term_model in model.split_terms()
    ]
    np.testing.assert_allclose(sum(term_values) + model.solution.biases, expected, atol=1e-3)


@pytest.mark.parametrize("name", TERM_LISTS)
def test_model_without_support_vectors_predicts_its_bias(name):
    X, kernel = make_mixed_features(20)[0], Kernel.from_terms(TERM_LISTS[name], 606)
    model = fit_with_kernel(svmflow.SVR(), kernel, csr_array(X), np.full(20, 3.0))
    np.testing.assert_allclose(model.predict(X), 3)


def test_overflowing_linear_term_raises_input_error():
    X, kernel = make_mixed_features(20)
    X[0, -1] = 1e200
    with pytest.raises(InputError, match="overflow"):
        build_kernel_matrix(kernel, X, 0)
