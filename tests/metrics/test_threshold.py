import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from svmflow.errors import InputError
from svmflow.metrics.scores import METRICS, Predictions, ThresholdRule
from svmflow.metrics.threshold import require_threshold
from svmflow.model_selection.out_of_fold import OutOfFoldResults
from svmflow.svm.folds import Fold


def make_predictions(row_count, signal=1.5) -> Predictions:
    rng = np.random.default_rng(0)
    y_true = (rng.random(row_count) < 0.2).astype(np.int64)
    scores = (signal * y_true + rng.standard_normal(row_count) - 2).round(1)
    return Predictions(y_true, y_true, 2, np.outer(scores, [-1, 1])).apply_threshold(0)


def tune_threshold(text, predictions, metric="accuracy"):
    return require_threshold(ThresholdRule.parse(text), METRICS[metric], predictions)


def score_cost(y_true, y_pred):
    (_, false_positives), (false_negatives, _) = metrics.confusion_matrix(y_true, y_pred)
    return -5 * false_negatives - false_positives


def score_recall_target(y_true, y_pred):
    return metrics.recall_score(y_true, y_pred) >= 0.8, -y_pred.sum()


def score_precision_target(y_true, y_pred):
    precision = metrics.precision_score(y_true, y_pred, zero_division=0)
    return precision >= 0.6, metrics.recall_score(y_true, y_pred), precision


@pytest.mark.parametrize(
    ("text", "metric", "objective"),
    [
        ("best", "f1", metrics.f1_score),
        ("best", "accuracy", metrics.accuracy_score),
        ("best", "roc_auc", metrics.balanced_accuracy_score),
        ("cost 5", "accuracy", score_cost),
        ("recall 80%", "accuracy", score_recall_target),
        ("precision 0.6", "accuracy", score_precision_target),
    ],
)
def test_selected_threshold_is_optimal(text, metric, objective):
    predictions = make_predictions(400)
    alternatives = [
        objective(predictions.y_true, predictions.apply_threshold(value).y_pred)
        for value in np.unique(predictions.scores[:, 1])
    ]
    assert objective(
        predictions.y_true,
        predictions.apply_threshold(tune_threshold(text, predictions, metric)).y_pred,
    ) == max(alternatives)


def test_probability_threshold_matches_true_posterior():
    # Two normal classes: the odds are 0.25 * exp(1.5 * (score + 2) - 1.5**2 / 2).
    assert tune_threshold("0.2", make_predictions(20_000)) == pytest.approx(-1.25, abs=0.05)


def test_unattainable_precision_reports_maximum():
    predictions = make_predictions(400, signal=0)
    with pytest.raises(InputError, match="unattainable") as error:
        tune_threshold("precision 0.9", predictions)
    suggested_rule = str(error.value).split('"')[1]
    y_pred = predictions.apply_threshold(tune_threshold(suggested_rule, predictions)).y_pred
    assert (
        metrics.precision_score(predictions.y_true, y_pred)
        >= float(suggested_rule.split()[1])
        > 0.15
    )


@pytest.mark.parametrize("text", ["1", "0", "recall", "recall 80", "cost -1", "0.5.1", "f1 0.5"])
def test_invalid_rule_is_rejected(text):
    with pytest.raises(ValueError):
        ThresholdRule.parse(text)


@pytest.mark.parametrize(("is_time_series", "accuracies"), [(False, [0.5, 0.5]), (True, [0.5])])
def test_fold_is_scored_at_threshold_from_other_folds(is_time_series, accuracies):
    # Each fold is separable at its own threshold, and at chance level at the other's.
    y_true, first, second = np.arange(20) % 2, np.arange(20), np.arange(20, 40)
    by_fold = [
        Predictions(y_true, y_true, 2, np.outer(y_true + value, [-1, 1])) for value in (0.0, 5.0)
    ]
    folds = [Fold(second[:0] if is_time_series else second, first), Fold(first, second)]
    scores = OutOfFoldResults(folds, by_fold, None, None).compute_scores(
        ThresholdRule.parse("best"), METRICS["accuracy"]
    )
    assert scores["accuracy"] == np.mean(accuracies)


@given(
    kind=st.sampled_from(["recall", "precision", "cost", ""]),
    separator=st.sampled_from([" ", "  ", "=", ": ", ""]),
    percent=st.integers(1, 99),
    layout=st.sampled_from(["{percent}%", "{percent} %", "{fraction}", "{percent}e-2"]),
)
def test_rule_is_parsed_in_any_spelling(kind, separator, percent, layout):
    number = layout.format(percent=percent, fraction=percent / 100)
    rule = ThresholdRule.parse(f"{kind}{separator}{number}")
    assert (rule.kind, rule.value) == (kind or "probability", percent / 100)


@given(st.lists(st.sampled_from(["recall", "cost", "e", "e-", "999", *"01.% -"])).map("".join))
def test_arbitrary_rule_is_in_range_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        rule = ThresholdRule.parse(text)
        assert 0 < rule.value <= (1e9 if rule.kind == "cost" else 1)
