import warnings

import numpy as np
import pytest
import sklearn.svm
from hypothesis import given
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

from benchmarks.kkt import compute_kkt_gap
from svmflow import SVC
from svmflow.errors import InputError
from svmflow.kernels.definitions import Kernel
from svmflow.parallel.workers import Workers
from svmflow.solver import decomposition
from svmflow.solver.problem import StoppingCriteria
from svmflow.svm.formulations import CSvc, EpsilonSvr, NuSvc, NuSvr, OneClass, TrainingSpec
from svmflow.svm.training import train_svm
from tests.problems import (
    compute_gap_and_objective,
    compute_reference_kernel,
    get_coefficients,
    make_noisy_classes,
)


def assert_exact_fit(X, y, C=1.0, gamma=0.5, tol=1e-3):
    model = SVC(C=C, gamma=gamma, tol=tol).fit(X, y)
    gram = compute_reference_kernel(Kernel("rbf", gamma), X, X)
    gap, objective = compute_gap_and_objective(gram, y, C, get_coefficients(model, len(y)))
    assert gap <= tol
    assert model.kkt_gap_ == pytest.approx(max(gap, 0), abs=tol / 100)
    assert model.objective_ == pytest.approx(objective, rel=1e-6)
    return model


@given(
    rows=st.sampled_from([5, 40, 200, 700]),
    columns=st.integers(1, 12),
    C=st.sampled_from([0.01, 1, 30]),
    gamma=st.sampled_from([0.01, 0.3, 5]),
    name=st.sampled_from(["rbf", "rbf", "linear", "poly"]),
    seed=st.integers(0, 1000),
)
def test_random_problems_are_feasible_and_optimal(rows, columns, C, gamma, name, seed):
    X, y = make_noisy_classes(rows, columns, seed=seed)
    weights = np.random.default_rng(seed).choice([0.5, 1, 2], rows)
    kernel = Kernel(name, gamma if name == "rbf" else min(gamma, 0.3), 2, 1.0)
    settings = {"C": C, "kernel": name, "gamma": kernel.gamma, "degree": 2, "coef0": 1.0}
    gram = compute_reference_kernel(kernel, X, X)
    model = SVC(**settings).fit(X, y, weights)
    gap, objective = compute_gap_and_objective(gram, y, C * weights, get_coefficients(model, rows))
    reference = get_coefficients(sklearn.svm.SVC(**settings, tol=1e-6).fit(X, y, weights), rows)
    assert gap <= 1e-3
    assert objective == pytest.approx(
        reference @ gram @ reference / 2 - np.abs(reference).sum(), rel=1e-4, abs=1e-4
    )


@pytest.mark.parametrize(
    ("C", "gamma", "tol"), [(1, 0.2, 1e-3), (1000, 0.2, 1e-3), (1, 50, 1e-3), (1, 0.2, 1e-9)]
)
def test_working_sets_and_shrinking_stay_exact(C, gamma, tol):
    assert_exact_fit(*make_noisy_classes(4500), C, gamma, tol)


def test_stored_matrix_converges_with_working_sets():
    X, y = make_noisy_classes(2500)
    gram = compute_reference_kernel(Kernel("rbf", 0.5), X, X)
    model = SVC(kernel="precomputed", C=10).fit(gram, y)
    assert compute_gap_and_objective(gram, y, 10, get_coefficients(model, 2500))[0] <= 1e-3


@pytest.mark.parametrize(
    "formulation",
    [
        *(CSvc(1), NuSvc(0.5), EpsilonSvr(1, 0.1), NuSvr(1, 0.5), OneClass(0.5)),
        *(CSvc(1, "squared_hinge"), EpsilonSvr(1, 0.1, "squared_hinge")),
    ],
)
def test_smo_and_slsqp_agree(formulation):
    X, y = make_noisy_classes(50)
    specs = (
        TrainingSpec(
            formulation, Kernel("rbf", 0.5), stopping=StoppingCriteria(1e-4), solver=solver
        )
        for solver in ("smo", "slsqp")
    )
    smo, slsqp = (
        train_svm(spec, X, 2.0 * y - 1, np.ones(50), Workers()).solution for spec in specs
    )
    assert slsqp.objectives == pytest.approx(smo.objectives, rel=1e-4)
    assert slsqp.biases == pytest.approx(smo.biases, abs=1e-3)
    assert list(slsqp.support) == list(smo.support)


def test_slsqp_rejects_more_than_2000_rows():
    spec = TrainingSpec(CSvc(1), Kernel(), class_count=2, solver="slsqp")
    with pytest.raises(InputError, match="2,000 training rows, and there are 2,001"):
        train_svm(spec, *make_noisy_classes(2001), np.ones(2001), Workers())


def test_near_duplicates_with_large_C_converge_or_warn():
    random = np.random.default_rng(0)
    X, y = 1 + 1e-6 * random.random((20, 1)), np.arange(20) % 2
    for kernel in "rbf", "linear", "poly":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = SVC(C=1e6, kernel=kernel, gamma=1).fit(X, y)
        assert (model.kkt_gap_ > 1e-3) == any(
            item.category is ConvergenceWarning for item in caught
        )
        assert np.isfinite(model.decision_function(X)).all()


@pytest.mark.parametrize("rows", [300, 800])
def test_small_gamma_with_large_C_converges(rows):
    assert_exact_fit(*make_noisy_classes(rows), C=1e5, gamma=0.001)


def test_unattainable_tol_warns():
    with pytest.warns(ConvergenceWarning, match="KKT gap"):
        SVC(tol=1e-30).fit(*make_noisy_classes(100))


def test_decision_values_are_translation_invariant():
    X, y = make_noisy_classes(900)
    unshifted, shifted = assert_exact_fit(X, y), assert_exact_fit(X + 1e6, y)
    np.testing.assert_allclose(
        shifted.decision_function(X + 1e6), unshifted.decision_function(X), atol=2e-3
    )


@pytest.mark.parametrize("rows", [200, 900])
def test_unscaled_column_and_outlier_converge(rows):
    X, y = make_noisy_classes(rows)
    outlying, unscaled = X.copy(), X.copy()
    outlying[7] = 1e5
    unscaled[:, 0] = 1e8 * (1 + X[:, 0].round())
    assert_exact_fit(outlying, y)
    assert_exact_fit(unscaled, y)


def test_contradictory_and_identical_rows_reach_the_optimum():
    X, y = make_noisy_classes(60)
    assert_exact_fit(np.vstack([X, X[:5]]), np.append(y, 1 - y[:5]))
    same = assert_exact_fit(np.ones((10, 2)), (np.arange(10) < 3).astype(int))
    assert same.objective_ == pytest.approx(-6)
    assert same.intercept_ == pytest.approx([-1])


def test_50000_rows_cause_no_index_overflow():
    random = np.random.default_rng(0)
    X = random.standard_normal((50_000, 2))
    y = (np.hypot(*X.T) + 0.05 * random.standard_normal(50_000) > 1.2).astype(int)
    model = SVC(gamma=1).fit(X, y)
    assert compute_kkt_gap(model, X, y, 1) <= 1e-3


def test_nested_working_sets_stay_exact(monkeypatch):
    monkeypatch.setattr(decomposition, "_MIN_NESTED_VARIABLES", 3000)
    assert_exact_fit(*make_noisy_classes(4500), C=10)
