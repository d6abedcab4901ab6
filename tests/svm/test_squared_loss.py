import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import svmflow
from benchmarks.cases import make_sparse
from benchmarks.kkt import compute_kkt_gap
from svmflow.errors import InputError
from svmflow.kernels.matrix import CachedMatrix
from tests.problems import make_noisy_classes, make_targets

parametrize_estimators = pytest.mark.parametrize("class_name", ["SVC", "SVR"])


def make_squared_loss_estimator(class_name, **options):
    return getattr(svmflow, class_name)(loss="squared_hinge", **options)


@settings(max_examples=30)
@given(
    class_name=st.sampled_from(["SVC", "SVR"]),
    rows=st.sampled_from([9, 120, 700]),
    C=st.sampled_from([1e-3, 0.3, 5]),
    epsilon=st.sampled_from([0, 0.2]),
    seed=st.integers(0, 1000),
)
def test_minimizes_primal_with_weights_and_duplicates(class_name, rows, C, epsilon, seed):
    generator = np.random.default_rng(seed)
    X = make_noisy_classes(rows, 3, seed=seed)[0]
    row_indices = np.append(np.arange(rows), generator.integers(0, rows, rows // 3))
    X, y = X[row_indices], make_targets(class_name, X, seed)[row_indices]
    sample_weight = generator.choice([0.3, 1, 2], len(row_indices))

    def compute_primal_objective(parameters):
        values = X @ parameters[:3] + parameters[3]
        if class_name == "SVC":
            violations = 1 - (2 * y - 1) * values
        else:
            violations = np.abs(y - values) - epsilon
        return parameters[:3] @ parameters[:3] / 2 + C * sample_weight @ violations.clip(min=0) ** 2

    optimum = minimize(compute_primal_objective, np.zeros(4), jac="3-point", options={"gtol": 1e-9})
    options = {"epsilon": epsilon} if class_name == "SVR" else {}
    model = make_squared_loss_estimator(class_name, kernel="linear", C=C, tol=1e-6, **options)
    model.fit(X, y, sample_weight)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), optimum.x, atol=1e-4)
    assert model.objective_ == pytest.approx(-optimum.fun, rel=1e-5)
    assert compute_kkt_gap(model, X, y, 1, sample_weight) <= 1e-6


@parametrize_estimators
@pytest.mark.parametrize("kernel", ["rbf", "laplace", "sparse"])
def test_working_sets_stay_exact_from_cold_and_warm_starts(class_name, kernel):
    X = make_sparse(2200, 500, 8)[0] if kernel == "sparse" else make_noisy_classes(2600)[0]
    y = make_targets(class_name, X)
    model = make_squared_loss_estimator(
        class_name, kernel=kernel.replace("sparse", "rbf"), gamma=0.3, warm_start=True
    )
    cold_iteration_count = np.sum(model.fit(X, y).n_iter_)
    assert compute_kkt_gap(model, X, y, 0.3) == pytest.approx(model.kkt_gap_, abs=1e-5)
    assert np.sum(model.fit(X, y).n_iter_) < cold_iteration_count / 10
    model.set_params(C=4).fit(X, y)
    assert model.fit_status_ == 0 and compute_kkt_gap(model, X, y, 0.3) <= 1e-3


@parametrize_estimators
def test_cached_float32_matrix_stays_exact(class_name, monkeypatch):
    calls, initialize = [], CachedMatrix.__init__
    monkeypatch.setattr(
        CachedMatrix, "__init__", lambda self, source: calls.append(initialize(self, source))
    )
    X = make_noisy_classes(2203, 50)[0]
    y = make_targets(class_name, X)
    model = make_squared_loss_estimator(class_name, gamma=0.02).fit(X, y)
    assert len(calls) == 1 and model.fit_status_ == 0
    assert compute_kkt_gap(model, X, y, 0.02) == pytest.approx(model.kkt_gap_, abs=1e-5)


def test_many_classes_are_exact():
    X, y = make_noisy_classes(150, classes=6)
    model = make_squared_loss_estimator("SVC", gamma=0.3, class_weight="balanced").fit(X, y)
    assert compute_kkt_gap(model, X, y, 0.3, model.class_weight_[y]) <= 1e-3


@parametrize_estimators
@pytest.mark.parametrize("options", [{"kernel": "sigmoid"}, {"kernel": "poly", "coef0": -1}])
def test_indefinite_kernel_raises(class_name, options):
    with pytest.raises(InputError, match="Set loss to hinge"):
        make_squared_loss_estimator(class_name, **options).fit(*make_noisy_classes(30))
