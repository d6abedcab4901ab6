from types import SimpleNamespace

import numpy as np
import pytest

from svmflow.config import DEFAULT_CONFIG
from svmflow.metrics.scores import METRICS, Predictions
from svmflow.report.results import diagnose_model

ALTERNATING, ALL_NEGATIVE = np.arange(20) % 2, np.zeros(20, np.int64)


def run_diagnosis(actual, predicted, best):
    result = SimpleNamespace(
        classes=["no", "yes"],
        metric=METRICS["accuracy"],
        predictions=Predictions(actual, predicted, 2),
        train_scores={"accuracy": 1.0},
    )
    return diagnose_model(result, SimpleNamespace(summarize_best=lambda: best), DEFAULT_CONFIG)


def test_constant_predictions_are_reported_only_if_wrong():
    assert run_diagnosis(ALL_NEGATIVE, ALL_NEGATIVE, {}) == []
    assert run_diagnosis(ALTERNATING, ALL_NEGATIVE, {}) == [
        'The model predicts one class only, "no", for every test row.'
    ]


@pytest.mark.parametrize(
    ("best", "expected"),
    [
        ({"sigma": 1, "C": 1}, []),
        ({"sigma": 0.5, "C": 10}, []),
        ({}, []),
        ({"sigma": 4, "C": 10}, ["raise sigma to 4 and raise C to 10."]),
    ],
)
def test_overfitting_is_reported_only_if_search_found_smoother_model(best, expected):
    messages = run_diagnosis(ALTERNATING, np.arange(20) // 10, best)
    assert [message.split(": ")[-1] for message in messages] == expected
