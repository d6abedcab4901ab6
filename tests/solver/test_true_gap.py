"""`kkt_gap_` against exact arithmetic, on inputs that maximize float64 rounding errors."""

import decimal
import warnings
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.exceptions import ConvergenceWarning

import svmflow
from benchmarks.kkt import compute_kkt_gap
from svmflow import SVC, SVR
from tests.problems import ESTIMATORS, make_noisy_classes, make_targets

to_fractions = np.vectorize(Fraction, otypes=[object])


def compute_exact_exp(number):
    with decimal.localcontext(prec=60):
        clipped = min(max(number, Fraction(-300)), Fraction(300))
        return Fraction((decimal.Decimal(clipped.numerator) / clipped.denominator).exp())


def compute_exact_entry(model, x, z):
    gamma = Fraction(model.gamma)
    if model.kernel in ("rbf", "laplace"):
        return compute_exact_exp(-gamma * sum(abs(x - z) ** (2 if model.kernel == "rbf" else 1)))
    argument = gamma * x.dot(z) + Fraction(model.coef0)
    if model.kernel == "sigmoid":
        return 1 - 2 / (compute_exact_exp(2 * argument) + 1)
    return x.dot(z) if model.kernel == "linear" else argument**model.degree


def compute_exact_sums(model, X, coefficients):
    X, weights = to_fractions(X), to_fractions(coefficients)
    if model.kernel == "linear":
        sums = list(X.dot(weights.dot(X)))
    else:
        support = np.flatnonzero(coefficients)
        sums = [sum(weights[j] * compute_exact_entry(model, x, X[j]) for j in support) for x in X]
    return np.array([float(value + Fraction(model.intercept_[0])) for value in sums])


def assert_gap_is_bounded(model, X, targets):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(X, targets)
    true_gap = compute_kkt_gap(
        model, X, targets, model.gamma, sums=partial(compute_exact_sums, model)
    )
    assert true_gap <= model.kkt_gap_ * (1 + 1e-9) + 1e-14
    assert model.fit_status_ == (model.kkt_gap_ > model.tol) or type(model).__name__ == "NuSVC"
    assert model.fit_status_ or model.kkt_gap_ <= model.tol
    assert [item.category for item in caught] == [ConvergenceWarning] * model.fit_status_
    return caught


@settings(max_examples=150)
@given(
    estimator_name=st.sampled_from(["SVC", *ESTIMATORS]),
    kernel=st.sampled_from(["linear", "poly", "rbf", "laplace", "sigmoid"]),
    defect=st.sampled_from(
        ["extreme values", "unscaled column", "offset", "near duplicates", "none"]
    ),
    size=st.sampled_from([1e3, 1e6, 1e9, 1e12]),
    C=st.sampled_from([1e-8, 1, 1e4, 1e9, 1e14]),
    tol=st.sampled_from([1e-3, 1e-8]),
    loss=st.sampled_from(["hinge", "squared_hinge"]),
    seed=st.integers(0, 1000),
)
def test_reported_gap_bounds_true_gap(estimator_name, kernel, defect, size, C, tol, loss, seed):
    random = np.random.default_rng(seed)
    X, _ = make_noisy_classes(16, 2, seed=seed)
    targets = make_targets(estimator_name, X, seed)
    if defect == "extreme values":
        X[random.integers(0, 16, 3), 0] = size
    elif defect == "unscaled column":
        X[:, 0] *= size
    elif defect == "offset":
        X += size
    elif defect == "near duplicates":
        X = X[random.integers(0, 5, 16)] + random.standard_normal((16, 2)) / size
    model = getattr(svmflow, estimator_name)(
        kernel=kernel, gamma=0.5, coef0=1, tol=tol, max_iter=50_000
    )
    options = {"C": C, "loss": "hinge" if kernel == "sigmoid" else loss}
    model.set_params(**{name: options[name] for name in options.keys() & model.get_params()})
    assert_gap_is_bounded(model, X, targets)


def test_extreme_values_converge_or_warn_with_cause():
    messages = []
    for seed in range(4):
        X, y = make_noisy_classes(700, 5, seed=seed)
        X[[3, 30, 300], [0, 0, 1]] = 999999999
        y[[3, 30]] = 0, 1
        messages += assert_gap_is_bounded(SVC(kernel="linear", gamma=1.0), X, y)
    assert messages
    assert all("features of a huge size" in str(item.message) for item in messages)


@pytest.mark.parametrize("kernel", ["rbf", "laplace"])
def test_distance_kernels_converge_with_extreme_values(kernel):
    X, y = make_noisy_classes(40, 2)
    X[:8, 0] = 1e15 + np.arange(8) / 8
    assert not assert_gap_is_bounded(SVC(kernel=kernel, gamma=0.3, C=1000, tol=1e-8), X, y)


def make_rare_positives(random):
    X = random.standard_normal((2000, 100))
    return X, (random.random(2000) < 0.02).astype(int), {"kernel": "linear", "C": 25}


def make_near_duplicates(random):
    X, y = make_noisy_classes(700, 5, seed=random.integers(1000))
    rows = random.integers(0, 140, 700)
    near = X[rows] + random.choice([1e-5, 1e-7]) * random.standard_normal((700, 5))
    return near, y[rows] ^ (random.random(700) < 0.1), {"kernel": "poly", "tol": 1e-6}


@pytest.mark.parametrize(
    ("make_problem", "seed"),
    [(make_rare_positives, 0), *((make_near_duplicates, n) for n in range(12))],
)
def test_rounding_errors_do_not_prevent_convergence(make_problem, seed):
    X, y, options = make_problem(np.random.default_rng(seed))
    # scikit-learn takes 80,000 iterations on the first case, and does not converge on some others.
    model = SVC(**options, gamma=0.2, max_iter=500_000).fit(X, y)
    assert model.fit_status_ == 0
    assert compute_kkt_gap(model, X, y, 0.2) <= model.tol


@pytest.mark.parametrize("row_count", [300, 900, 2600])
def test_epsilon_beyond_float32_resolution_converges(row_count):
    X = make_noisy_classes(row_count, 3)[0]
    signal = np.sin(X.sum(axis=1))
    y = 1e6 * np.sign(signal) + signal
    model = SVR(epsilon=1e6, gamma=0.5, max_iter=100_000).fit(X, y)
    assert model.fit_status_ == 0 and compute_kkt_gap(model, X, y, 0.5) <= 1e-3


def test_ill_conditioned_problem_converges_within_max_iter():
    X, y = make_noisy_classes(200, 3)
    X *= [1, 30, 300]
    model = SVC(kernel="linear", C=10, max_iter=300_000).fit(X, y)
    assert compute_kkt_gap(model, X, y, 1) <= 1e-3
