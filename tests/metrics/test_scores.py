import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from svmflow.errors import InputError
from svmflow.metrics.scores import METRICS, Predictions, ThresholdRule, compute_all_scores
from svmflow.metrics.threshold import compute_precision_recall_curve, compute_roc_curve
from svmflow.model_selection.out_of_fold import OutOfFoldResults
from svmflow.svm.folds import Fold


@pytest.mark.parametrize("class_count", [2, 5])
def test_classification_metrics_match_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    y_true = rng.integers(0, class_count, 400)
    scores = (np.eye(class_count)[y_true] + rng.standard_normal((400, class_count))).round(1)
    y_pred = scores.argmax(axis=1).clip(max=3)
    average = "binary" if class_count == 2 else "macro"
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        y_true, y_pred, average=average, zero_division=0
    )
    averaged_labels = [1] if class_count == 2 else range(class_count)
    area, average_precision = (
        np.mean([score(y_true == label, scores[:, label]) for label in averaged_labels])
        for score in (metrics.roc_auc_score, metrics.average_precision_score)
    )
    probabilities = softmax(scores, axis=1)
    probabilities[0] = np.eye(class_count)[y_true[0] - 1]  # A certain error is clipped.
    predictions = Predictions(y_true, y_pred, class_count, scores, probabilities)
    assert compute_all_scores(predictions) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y_true, y_pred),
            "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_pred),
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "roc_auc": area,
            "average_precision": average_precision,
            "log_loss": metrics.log_loss(y_true, probabilities),
        }
    )
    roc = compute_roc_curve(predictions.threshold_counts)
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(area, abs=0.005)
    precisions = compute_precision_recall_curve(predictions.threshold_counts).y
    assert precisions.mean() == pytest.approx(average_precision, abs=0.01)


def test_regression_metrics_match_scikit_learn():
    y_true, noise = np.random.default_rng(0).lognormal(9, 1, (2, 300))
    y_pred = y_true + noise / 3
    assert compute_all_scores(Predictions(y_true, y_pred, 0)) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y_true, y_pred),
            "mae": metrics.mean_absolute_error(y_true, y_pred),
            "r2": metrics.r2_score(y_true, y_pred),
            "mape": metrics.mean_absolute_percentage_error(y_true, y_pred),
            "rmsle": metrics.root_mean_squared_log_error(y_true, y_pred),
        }
    )


@pytest.mark.parametrize(("name", "invalid_target"), [("mape", 0.0), ("rmsle", -0.5)])
def test_undefined_metric_is_nan_and_invalid_for_tuning(name, invalid_target):
    y_true = np.array([invalid_target, 1, 2])
    assert np.isnan(METRICS[name].compute(Predictions(y_true, np.ones(3), 0)))
    with pytest.raises(InputError, match=f"tune.metric {name} is undefined .* 1 of 3 rows"):
        METRICS[name].validate_targets(y_true)
    METRICS[name].validate_targets(y_true[1:])


@pytest.mark.parametrize(
    ("name", "detects_minority", "expected"),
    [("balanced_accuracy", False, 0.5), ("f1", True, 1)],
)
def test_single_class_fold_is_excluded_from_mean(name, detects_minority, expected):
    first, second = np.arange(10), np.arange(10, 20)
    by_fold = [
        Predictions(y_true, y_true * detects_minority, 2) for y_true in (first // 9, first * 0)
    ]
    out_of_fold = OutOfFoldResults([Fold(second, first), Fold(first, second)], by_fold, None, None)
    assert out_of_fold.compute_scores(ThresholdRule(), METRICS[name])[name] == expected
