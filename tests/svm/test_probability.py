import numpy as np
import pytest
import sklearn.svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import brier_score_loss, log_loss

from benchmarks.cases import make_synthetic
from svmflow import SVC
from tests.problems import make_noisy_classes


@pytest.mark.parametrize("classes", [2, 5])
def test_log_loss_is_within_five_percent_of_scikit_learn(classes):
    X, y = make_noisy_classes(3000, classes=classes)
    actual, expected = (
        log_loss(y[1000:], model.fit(X[:1000], y[:1000]).predict_proba(X[1000:]))
        for model in (
            SVC(probability=True),
            CalibratedClassifierCV(sklearn.svm.SVC(), ensemble=False),
        )
    )
    assert actual <= 1.05 * expected


@pytest.mark.parametrize("class_weight", [None, "balanced"])
@pytest.mark.parametrize("C", [0.01, 1, 100])
def test_imbalanced_calibration_is_accurate_and_preserves_labels(class_weight, C):
    X, y = make_synthetic(5000, 6, positive_share=0.12)
    settings, train_rows, test_rows = (
        {"C": C, "class_weight": class_weight},
        slice(1500),
        slice(1500, None),
    )
    model = SVC(**settings, probability=True).fit(X[train_rows], y[train_rows])
    reference = CalibratedClassifierCV(sklearn.svm.SVC(**settings), ensemble=False)
    reference.fit(X[train_rows], y[train_rows])
    actual, expected = (item.predict_proba(X[test_rows])[:, 1] for item in (model, reference))
    assert brier_score_loss(y[test_rows], actual) <= 1.03 * brier_score_loss(y[test_rows], expected)
    assert np.mean(np.abs(actual - 0.5) < 1e-3) < 0.005
    assert actual.mean() == pytest.approx(0.12, abs=0.02)
    uncalibrated = SVC(**settings).fit(X[train_rows], y[train_rows])
    assert (model.predict(X) == uncalibrated.predict(X)).all()


def test_separable_minority_class_gets_high_probability():
    y = (np.arange(200) < 20).astype(int)
    X = np.zeros((200, 200))
    X[:, 0] = y
    X[:, 1:] = np.random.default_rng(0).random((200, 199)) < 0.02
    probabilities = SVC(gamma="auto", probability=True).fit(X, y).predict_proba(X)[:, 1]
    assert probabilities[:20].min() > 0.9 and probabilities[20:].max() < 0.1


@pytest.mark.parametrize("counts", [[1, 1], [1, 1, 1], [2, 1], [24, 2, 2, 1]])
def test_tiny_classes_get_probabilities(counts):
    y = np.repeat(np.arange(len(counts)), counts)
    X, _ = make_noisy_classes(100)
    probabilities = SVC(probability=True).fit(X[: len(y)], y).predict_proba(X)
    assert probabilities.min() > 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_probability_is_monotonic_on_six_rows():
    X = np.array([[-3.0], [-2], [-1], [1], [2], [3]])
    model = SVC(kernel="linear", probability=True).fit(X, [0, 0, 0, 1, 1, 1])
    assert (np.diff(model.predict_proba(X)[:, 1]) > 0).all()


def test_predict_proba_requires_probability_parameter():
    assert not hasattr(SVC().fit(*make_noisy_classes()), "predict_proba")
