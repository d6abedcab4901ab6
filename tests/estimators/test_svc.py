import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.kkt import compute_kkt_gap
from svmflow import SVC
from tests.problems import make_noisy_classes


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kernel": "linear", "C": 0.1},
        {"kernel": "poly", "coef0": 1, "degree": 2, "gamma": "auto"},
        {"kernel": "sigmoid", "gamma": 0.02},
        {"class_weight": "balanced", "decision_function_shape": "ovo"},
        {"class_weight": {"b": 3}, "break_ties": True},
    ],
)
def test_attributes_match_scikit_learn(classes, settings):
    X, class_indices = make_noisy_classes(200, classes=classes)
    y = np.array(list("baedc"))[class_indices]
    actual, expected = (
        estimator_class(**settings, tol=1e-7).fit(X, y)
        for estimator_class in (SVC, sklearn.svm.SVC)
    )
    for name in (
        "classes_",
        "support_",
        "n_support_",
        "support_vectors_",
        "class_weight_",
        "shape_fit_",
    ):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    for name in "dual_coef_", "intercept_", *["coef_"] * (settings.get("kernel") == "linear"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3)
    np.testing.assert_allclose(
        actual.decision_function(X), expected.decision_function(X), atol=1e-3
    )
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))
    assert actual.n_iter_.shape == expected.n_iter_.shape


def test_every_form_of_input_gives_the_same_model():
    X, y = make_noisy_classes(classes=3)
    expected = SVC(gamma=0.5, tol=1e-6).fit(X, y).decision_function(X)
    for settings, inputs in [
        ({"sigma": 1}, X),
        ({"gamma": 0.5}, pd.DataFrame(X, columns=list("abcd"))),
        ({"gamma": 0.5}, scipy.sparse.csr_array(X)),
        ({"kernel": "precomputed"}, rbf_kernel(X, gamma=0.5)),
        ({"kernel": lambda left, right: rbf_kernel(left, right, gamma=0.5)}, X),
    ]:
        decision_values = SVC(**settings, tol=1e-6).fit(inputs, y).decision_function(inputs)
        np.testing.assert_allclose(decision_values, expected, atol=1e-4)


def test_works_in_a_parallel_search_and_survives_pickle():
    X, y = make_noisy_classes()
    actual, expected = (
        GridSearchCV(
            make_pipeline(StandardScaler(), estimator_class()), {"svc__C": [0.01, 1]}, n_jobs=2
        ).fit(X, y)
        for estimator_class in (SVC, sklearn.svm.SVC)
    )
    np.testing.assert_allclose(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=0.01
    )
    decision_values = actual.decision_function(X)
    assert (pickle.loads(pickle.dumps(actual)).decision_function(X) == decision_values).all()


def test_zero_weight_rows_are_ignored():
    X, y = make_noisy_classes()
    retained_indices = np.flatnonzero(np.arange(300) % 3)
    weighted = SVC(gamma=0.5).fit(X, y, np.arange(300) % 3 > 0)
    subset_model = SVC(gamma=0.5).fit(X[retained_indices], y[retained_indices])
    assert (weighted.support_ == retained_indices[subset_model.support_]).all()
    assert (weighted.decision_function(X) == subset_model.decision_function(X)).all()


def test_integer_weights_equal_repeated_rows():
    X, y = make_noisy_classes()
    sample_weight = np.where(np.arange(300) < 50, 3, 1)
    weighted = SVC(gamma=0.5).fit(X, y, sample_weight)
    duplicated_data = X.repeat(sample_weight, axis=0), y.repeat(sample_weight)
    duplicated_model = SVC(gamma=0.5).fit(*duplicated_data)
    np.testing.assert_allclose(
        weighted.decision_function(X), duplicated_model.decision_function(X), atol=1e-5
    )
    assert compute_kkt_gap(duplicated_model, *duplicated_data, 0.5) <= 1e-3


def test_zero_weight_class_keeps_column_and_is_never_predicted():
    X, y = make_noisy_classes(classes=3)
    model = SVC(probability=True).fit(X, y, y != 1)
    assert model.decision_function(X).shape == (300, 3)
    assert model.predict_proba(X)[:, 1].max() < 0.01
    assert set(model.predict(X)) == {0, 2}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": np.full((300, 4), np.nan)}, "NaN"),
        ({"X": np.full((300, 4), np.inf)}, "infinity"),
        ({"y": np.arange(299) % 2}, "inconsistent numbers"),
        ({"y": np.zeros(300)}, "1 class"),
        ({"y": np.arange(300) % 257}, "257 class"),
        ({"sample_weight": np.zeros(300)}, "weight"),
        ({"sample_weight": np.arange(300) == 0}, "sample_weight"),
        ({"sample_weight": -np.ones(300)}, "sample_weight"),
        ({"sample_weight": np.full(300, np.nan)}, "sample_weight"),
        ({"sample_weight": np.ones(3)}, "sample_weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_invalid_input_raises(change, message):
    X, y = make_noisy_classes()
    with pytest.raises(ValueError, match=message):
        SVC().fit(**{"X": X, "y": y} | change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sigma": 1, "gamma": 1}, "only one"),
        ({"C": 0}, "'C' parameter"),
        ({"class_weight": {0: -1}}, "class_weight"),
        ({"kernel": "precomputed"}, "square"),
        ({"kernel": "poly", "gamma": 1e100}, "overflow"),
    ],
)
def test_invalid_parameter_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        SVC(**settings).fit(*make_noisy_classes())


def test_warm_start_converges_in_fewer_iterations():
    X, y = make_noisy_classes(1500, classes=3)
    model = SVC(gamma=0.3, warm_start=True).fit(X, y)
    cold_iteration_count = model.n_iter_.sum()
    assert model.fit(X, y).n_iter_.sum() < cold_iteration_count / 10
    for C, rows in (5, slice(None)), (0.1, slice(None)), (1, slice(None, None, -1)):
        model.set_params(C=C).fit(X[rows], y[rows])
        assert compute_kkt_gap(model, X[rows], y[rows], 0.3) <= 1e-3
        assert abs(model.dual_coef_[0, : sum(model.n_support_[:2])].sum()) < 1e-8


@pytest.mark.parametrize("limit", [{"max_iter": 300}, {"max_iter": 0}, {"max_time": 1e-9}])
def test_early_stop_gives_usable_model_and_true_kkt_gap(limit):
    X, y = make_noisy_classes(3000)
    with pytest.warns(ConvergenceWarning):
        model = SVC(gamma=0.3, **limit).fit(X, y)
    assert model.fit_status_ == 1
    assert model.n_iter_[0] <= limit.get("max_iter", 1500)
    assert model.score(X, y) > 0.7 or limit == {"max_iter": 0}
    assert np.isfinite(model.decision_function(X)).all()
    expected = compute_kkt_gap(model, X, y, 0.3) if model.n_iter_[0] else 2
    assert model.kkt_gap_ == pytest.approx(expected)


def test_timeout_during_calibration_warns():
    with pytest.warns(ConvergenceWarning, match="calibration"):
        SVC(probability=True, max_time=1e-9).fit(*make_noisy_classes(100))


def test_predict_after_failed_refit_validates_feature_count():
    X, y = make_noisy_classes()
    model = SVC().fit(X, y)
    with pytest.raises(ValueError, match="1 class"):
        model.fit(X[:, :1], 0 * y)
    with pytest.raises(ValueError, match="expected 4 features"):
        model.predict(X[:, :1])
