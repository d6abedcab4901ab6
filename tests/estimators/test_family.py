"""Compare the five estimators with scikit-learn's, on dense and sparse input."""

import pickle
import re
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
import sklearn.svm
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

import svmflow
from benchmarks.cases import make_sparse
from benchmarks.kkt import compute_kkt_gap, compute_nu_scale, iterate_subproblems
from svmflow import SVC, SVR, NuSVC, NuSVR
from svmflow.kernels.definitions import Kernel
from tests.problems import ESTIMATORS, compute_reference_kernel, make_noisy_classes, make_targets

parametrize_estimators = pytest.mark.parametrize("class_name", ESTIMATORS)


def compute_decision_values(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def make_sparse_matrix(rows, seed=0):
    """Return a matrix that stays sparse in the kernel, with both signs and some empty rows."""
    generator = np.random.default_rng(seed)
    X = make_sparse(rows, 70_000 // rows + 400, 8)[0]
    X.data *= generator.choice([-2, 2], X.nnz)
    return scipy.sparse.csr_matrix(X.multiply(generator.random((rows, 1)) > 0.02))


def compute_objective(class_name, model, gram, y, sample_weight):
    ((_, signed_targets, c),) = iterate_subproblems(model, y, sample_weight)
    if class_name == "NuSVC":
        c = c / compute_nu_scale(model, c, sample_weight)
    linear = 0 if class_name in ("NuSVC", "OneClassSVM") else signed_targets @ c
    return (
        c @ gram @ c / 2 - linear + (model.epsilon if class_name == "SVR" else 0) * np.abs(c).sum()
    )


@settings(max_examples=120)
@given(
    class_name=st.sampled_from(ESTIMATORS),
    name=st.sampled_from(["rbf", "laplace", "linear", "poly"]),
    rows=st.sampled_from([12, 150, 600]),
    is_sparse=st.booleans(),
    C=st.sampled_from([0.05, 1, 10]),
    nu=st.sampled_from([0.1, 0.4, 0.7]),
    seed=st.integers(0, 1000),
)
def test_random_problems_are_feasible_exact_and_optimal(
    class_name, name, rows, is_sparse, C, nu, seed
):
    X = make_sparse_matrix(rows, seed) if is_sparse else make_noisy_classes(rows, seed=seed)[0]
    dense = X.toarray() if is_sparse else X
    y = make_targets(class_name, dense, seed)
    sample_weight = np.random.default_rng(seed).choice([0.8, 1, 1.2], rows)
    gram = compute_reference_kernel(Kernel(name, 0.3, 2, 1.0), dense, dense)
    options = {"C": C, "nu": 0.65 if class_name == "NuSVC" else nu}
    options = {
        key: options[key] for key in options if key in getattr(svmflow, class_name)().get_params()
    }
    model = getattr(svmflow, class_name)(kernel=name, gamma=0.3, degree=2, coef0=1, **options)
    model.fit(X, y, sample_weight)
    reference = getattr(sklearn.svm, class_name)(
        kernel="precomputed", tol=1e-6, max_iter=10**5, **options
    )
    with warnings.catch_warnings(action="ignore"):  # Some of these would take minutes to converge.
        reference.fit(gram, y, sample_weight)

    ((_, _, c),) = iterate_subproblems(model, y, sample_weight)
    bounds = sample_weight * (
        compute_nu_scale(model, c, sample_weight) if class_name == "NuSVC" else options.get("C", 1)
    )
    assert (np.abs(c) <= bounds * (1 + 1e-12)).all()
    expected_sum = nu * sample_weight.sum() if class_name == "OneClassSVM" else 0
    assert c.sum() == pytest.approx(expected_sum, abs=1e-9 * bounds.sum())
    if class_name == "NuSVR":
        assert np.abs(c).sum() <= nu * bounds.sum() * (1 + 1e-9)
    gap = compute_kkt_gap(model, X, y, 0.3, sample_weight)
    assert model.fit_status_ == 0 and gap <= 1e-3
    assert class_name == "NuSVR" or model.kkt_gap_ == pytest.approx(max(gap, 0), abs=1e-5)
    actual_value, optimal_value = (
        compute_objective(class_name, model, gram, y, sample_weight) for model in (model, reference)
    )
    assert actual_value == pytest.approx(optimal_value, rel=1e-4, abs=1e-3) or (
        reference.fit_status_ and actual_value < optimal_value
    )
    expected = gram @ c + model.intercept_[0]
    np.testing.assert_allclose(compute_decision_values(model, X), expected, atol=1e-3)
    if class_name != "NuSVC":
        assert model.objective_ == pytest.approx(actual_value, rel=1e-4, abs=1e-3)


@parametrize_estimators
@pytest.mark.parametrize("is_sparse", [False, True])
def test_working_sets_and_shrinking_stay_exact(class_name, is_sparse):
    X = make_sparse_matrix(3000) if is_sparse else make_noisy_classes(3000)[0]
    y = make_targets(class_name, X)
    model = getattr(svmflow, class_name)(gamma=0.3).fit(X, y)
    assert compute_kkt_gap(model, X, y, 0.3) <= 1e-3
    single_thread_model = getattr(svmflow, class_name)(gamma=0.3, n_jobs=1).fit(X, y)
    assert (
        compute_decision_values(single_thread_model, X) == compute_decision_values(model, X)
    ).all()


@parametrize_estimators
@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_matrix])
def test_attributes_match_scikit_learn(class_name, kernel, container):
    X, class_indices = make_noisy_classes(120, classes=3)
    y = class_indices if class_name.endswith("SVC") else make_targets(class_name, X)
    X = container(X + 2)
    actual, expected = (
        getattr(module, class_name)(kernel=kernel, tol=1e-7).fit(X, y)
        for module in (svmflow, sklearn.svm)
    )
    names = ["support_", "n_support_", "support_vectors_", "dual_coef_", "intercept_", "shape_fit_"]
    for name in names + [name for name in ("coef_", "offset_") if hasattr(expected, name)]:
        pair = getattr(actual, name), getattr(expected, name)
        assert type(pair[0]) is type(pair[1]), name
        pair = [item.toarray() if scipy.sparse.issparse(item) else item for item in pair]
        assert np.shape(pair[0]) == np.shape(pair[1]), name
        np.testing.assert_allclose(*pair, atol=5e-3, rtol=1e-3, err_msg=name)
    np.testing.assert_allclose(
        compute_decision_values(actual, X), compute_decision_values(expected, X), atol=1e-3
    )
    assert type(actual.n_iter_) is type(expected.n_iter_)


@parametrize_estimators
def test_accepts_scikit_learn_parameters(class_name):
    expected = getattr(sklearn.svm, class_name)().get_params()
    defaults = getattr(svmflow, class_name)().get_params()
    assert all(defaults[name] == value for name, value in expected.items() if name != "probability")
    X, _ = make_noisy_classes(60)
    actual = getattr(svmflow, class_name)(**expected).fit(X, make_targets(class_name, X))
    assert expected.items() <= actual.get_params().items()
    assert not hasattr(actual, "predict_proba")


@parametrize_estimators
def test_warm_start_converges_in_fewer_iterations(class_name):
    X, _ = make_noisy_classes(900)
    y = make_targets(class_name, X)
    model = getattr(svmflow, class_name)(gamma=0.3, warm_start=True).fit(X, y)
    cold_iteration_count = np.sum(model.n_iter_)
    assert np.sum(model.fit(X, y).n_iter_) < cold_iteration_count / 10
    for change in {"C": 5, "nu": 0.7}, {"C": 0.1, "nu": 0.45}:
        change = {name: value for name, value in change.items() if name in model.get_params()}
        model.set_params(**change).fit(X, y)
        cold = getattr(svmflow, class_name)(gamma=0.3, **change).fit(X, y)
        assert compute_kkt_gap(model, X, y, 0.3) <= 1e-3
        np.testing.assert_allclose(
            compute_decision_values(model, X), compute_decision_values(cold, X), atol=0.01
        )


@parametrize_estimators
@pytest.mark.parametrize(
    ("limit", "cause"), [({"max_iter": 50}, "step"), ({"max_time": 1e-9}, "time")]
)
def test_early_stop_reports_true_kkt_gap(class_name, limit, cause):
    X, _ = make_noisy_classes(3000)
    y = make_targets(class_name, X)
    with pytest.warns(ConvergenceWarning, match=cause):
        model = getattr(svmflow, class_name)(gamma=0.3, **limit).fit(X, y)
    assert model.fit_status_ == 1
    gap = compute_kkt_gap(model, X, y, 0.3)
    # Before convergence both variables of a NuSVR row can be nonzero. kkt_gap sees their sum.
    if class_name == "NuSVR":
        assert model.tol < gap <= model.kkt_gap_
    else:
        assert model.kkt_gap_ == pytest.approx(gap, rel=1e-6)


@parametrize_estimators
def test_integer_weights_equal_repeated_rows(class_name):
    X, _ = make_noisy_classes(200)
    y, sample_weight = make_targets(class_name, X), np.resize([3, 1, 0, 1], 200)
    duplicated_data = X.repeat(sample_weight, axis=0), y.repeat(sample_weight)
    weighted = getattr(svmflow, class_name)(gamma=0.5).fit(X, y, sample_weight)
    duplicated_model = getattr(svmflow, class_name)(gamma=0.5).fit(*duplicated_data)
    np.testing.assert_allclose(
        compute_decision_values(weighted, X),
        compute_decision_values(duplicated_model, X),
        atol=1e-4,
    )
    assert compute_kkt_gap(duplicated_model, *duplicated_data, 0.5) <= 1e-3


def test_infeasible_nu_reports_maximum():
    X, _ = make_noisy_classes(90)
    y = np.repeat([0, 1, 2], [61, 18, 11])
    with pytest.raises(ValueError, match="infeasible") as error_info:
        NuSVC(nu=0.5).fit(X, y)
    max_nu = float(re.search(r"largest feasible nu is ([\d.]+)", str(error_info.value))[1])
    assert max_nu == pytest.approx(2 * 11 / 72, abs=1e-4)
    model = NuSVC(nu=max_nu, gamma=2, probability=True).fit(X, y)
    assert compute_kkt_gap(model, X, y, 2) <= 1e-3
    with pytest.raises(ValueError, match="infeasible"):
        sklearn.svm.NuSVC(nu=max_nu + 1e-3).fit(X, y)


def test_zero_margin_warns_to_raise_nu():
    X, _ = make_noisy_classes(300, 2)
    with pytest.warns(ConvergenceWarning, match="Raise nu"):
        model = NuSVC(nu=0.05, kernel="linear").fit(X, np.arange(300) % 2)
    assert model.fit_status_ == 1 and np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize("class_name", ["SVR", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.csr_array])
def test_single_row_and_constant_target_match_scikit_learn(class_name, rows, container):
    X, y = container(make_noisy_classes(40)[0]), np.full(rows, 7.0)
    actual, expected = (
        getattr(module, class_name)(gamma=0.5, tol=1e-6).fit(X[:rows], y)
        for module in (svmflow, sklearn.svm)
    )
    np.testing.assert_allclose(
        compute_decision_values(actual, X), compute_decision_values(expected, X), atol=1e-4
    )


@pytest.mark.parametrize("estimator", [SVR, NuSVR])
@pytest.mark.parametrize(("bad", "message"), [(np.nan, "NaN"), (1e200, "Scale"), ("a", "float")])
def test_invalid_target_raises(estimator, bad, message):
    with pytest.raises(ValueError, match=message):
        estimator().fit(make_noisy_classes(3)[0], np.array([1, 2, bad], object))


def test_large_targets_are_fitted_exactly():
    X, _ = make_noisy_classes(800)
    prices = 2e5 + 5e4 * make_targets("SVR", X)
    model = SVR(C=1e5, epsilon=1e3, gamma=0.3).fit(X, prices)
    assert model.fit_status_ == 0 and compute_kkt_gap(model, X, prices, 0.3) <= 1e-3


def test_non_canonical_csr_matches_canonical():
    X = make_sparse_matrix(300)
    y = make_targets("SVC", X)
    reversed_rows = np.concatenate(
        [np.arange(*ends)[::-1] for ends in zip(X.indptr, X.indptr[1:], strict=False)]
    )
    duplicated_indices = reversed_rows.repeat(2)
    non_canonical = scipy.sparse.csr_matrix(
        (X.data[duplicated_indices] / 2, X.indices[duplicated_indices], 2 * X.indptr), X.shape
    )
    expected = SVC().fit(X, y).decision_function(X)
    assert (SVC().fit(non_canonical, y).decision_function(non_canonical) == expected).all()
    assert non_canonical.nnz == 2 * X.nnz  # The caller's matrix is unchanged.
    non_canonical.data[5] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        SVC().fit(non_canonical, y)


def test_dense_and_sparse_inputs_are_interchangeable():
    X = make_sparse_matrix(400)
    y, X_test = np.arange(300) % 4, X[300:]  # X_test has features absent from training.
    expected = sklearn.svm.SVC(tol=1e-7, decision_function_shape="ovo").fit(X[:300], y)
    for training in X[:300], X[:300].toarray():
        model = SVC(tol=1e-7, decision_function_shape="ovo").fit(training, y)
        for rows in X_test, X_test.toarray(), X_test.tocoo():
            actual_value = model.decision_function(rows)
            np.testing.assert_allclose(actual_value, expected.decision_function(X_test), atol=1e-4)


@parametrize_estimators
def test_sparse_rows_stay_sparse(class_name):
    X = make_sparse_matrix(600)
    X = scipy.sparse.csr_matrix((X.data, X.indices * 10**6, X.indptr), (600, 2 * 10**9))
    y = make_targets(class_name, make_noisy_classes(600)[0])
    model = getattr(svmflow, class_name)(gamma=0.5)
    expected = compute_decision_values(model.fit(X, y), X)  # Compile before measuring memory.
    tracemalloc.start()
    saved = pickle.dumps(model.fit(X, y))
    assert (compute_decision_values(pickle.loads(saved), X) == expected).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and len(saved) < 30 * X.nnz


@pytest.mark.parametrize(("nu", "weight"), [(1e-6, 1), (1e-60, 1), (5e-4, 1e-9)])
def test_one_class_tolerance_follows_the_coefficient_sum(nu, weight):
    """Up to nu = 1 / row_count no bound is active, so the solutions differ only by a factor."""
    X, _ = make_noisy_classes(1000)
    reference = sklearn.svm.OneClassSVM(nu=1e-3, gamma=0.5, tol=1e-9).fit(X)
    model = svmflow.OneClassSVM(nu=nu, gamma=0.5).fit(X, sample_weight=np.full(1000, weight))
    scale, expected = nu * weight * 1000, reference.decision_function(X)
    assert model.fit_status_ == 0 and model.kkt_gap_ <= 1e-5 * scale
    assert model.dual_coef_.sum() / scale == pytest.approx(1)
    np.testing.assert_allclose(model.decision_function(X) / scale, expected, atol=3e-5)
    assert (model.predict(X) == 1).all() and (model.predict(X + 20) == -1).all()
