"""Decision thresholds: their selection, and the ROC, precision-recall and calibration curves."""

import math
from dataclasses import dataclass

import numpy as np

from svmflow.errors import InputError
from svmflow.metrics.scores import (
    Metric,
    Predictions,
    ThresholdCounts,
    ThresholdKind,
    ThresholdRule,
    compute_label_scores,
)
from svmflow.svm.calibration import Calibration, fit_calibration
from svmflow.utils.types import FloatArray, IndexArray

_MIN_PREDICTED_POSITIVES = 10  # With fewer, any precision is attainable by chance.


def select_threshold(rule: ThresholdRule, metric: Metric, predictions: Predictions) -> float | None:
    """Return the threshold that best satisfies `rule`, or None unless both classes occur."""
    if not len(predictions) or not (class_counts := predictions.threshold_counts):
        return None
    if rule.kind is ThresholdKind.PROBABILITY:
        return _convert_probability_to_threshold(rule.value, predictions)
    objective, thresholds = (
        _compute_objective(rule, metric, class_counts[0]).round(12),
        class_counts[0].thresholds,
    )
    best = thresholds[objective == objective.max()]
    return float(best[np.abs(best).argmin()])


def require_threshold(rule: ThresholdRule, metric: Metric, predictions: Predictions) -> float:
    """Return the threshold that satisfies `rule`, or raise InputError if there is none."""
    if (threshold := select_threshold(rule, metric, predictions)) is None:
        raise InputError(
            "threshold is tuned on out-of-fold predictions of both classes, and there are none. "
            "Set cv.folds to 2 or more, or threshold to margin."
        )
    if (
        rule.kind is ThresholdKind.PRECISION
        and (max_precision := _compute_reliable_precision(predictions.threshold_counts[0]).max())
        < rule.value
    ):
        raise InputError(
            f"threshold requires precision {rule.value:g}, which is unattainable on out-of-fold "
            f'predictions. The maximum is "precision {_floor_to_two_digits(max_precision):g}".'
        )
    return threshold


def _compute_objective(rule: ThresholdRule, metric: Metric, counts: ThresholdCounts) -> FloatArray:
    """Return the value to maximize under `rule`, at each threshold."""
    if rule.kind is ThresholdKind.BEST:
        name = "balanced_accuracy" if metric.needs_scores else metric.name
        return compute_label_scores(counts.compute_confusion_matrices())[name]
    if rule.kind is ThresholdKind.COST:
        return rule.value * counts.true_positives - counts.false_positives
    if rule.kind is ThresholdKind.RECALL:
        return np.where(counts.recall >= rule.value - 1e-12, -counts.predicted_positives, -np.inf)
    precisions = _compute_reliable_precision(counts)
    is_met = precisions >= min(rule.value, precisions.max())
    return np.where(is_met, counts.true_positives + precisions / 2, -np.inf)


def _compute_reliable_precision(counts: ThresholdCounts) -> FloatArray:
    min_positives = min(_MIN_PREDICTED_POSITIVES, counts.true_positives[-1] / 2)
    return np.where(counts.predicted_positives >= min_positives, counts.precision, 0)


def _convert_probability_to_threshold(probability: float, predictions: Predictions) -> float:
    assert predictions.scores is not None
    sigmoid = fit_calibration(
        predictions.scores[:, [1, 1]], predictions.y_true, np.ones(len(predictions))
    )
    logit = math.log(probability / (1 - probability))
    return float((logit - sigmoid.intercepts[0]) / sigmoid.slopes[0])


def _floor_to_two_digits(fraction: float) -> float:
    step = 10.0 ** (math.floor(math.log10(fraction)) - 1)
    return math.floor(fraction / step) * step


_GRID = np.linspace(0, 1, 101)
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Curve:
    x: FloatArray
    y: FloatArray


_EMPTY_CURVE = Curve(np.empty(0), np.empty(0))  # For a `y_true` with one class.


def compute_roc_curve(class_counts: list[ThresholdCounts]) -> Curve:
    if not class_counts:
        return _EMPTY_CURVE
    recalls = [
        np.interp(_GRID, counts.false_positive_rate, counts.recall) for counts in class_counts
    ]
    return Curve(np.append(0.0, _GRID), np.append(0.0, np.mean(recalls, axis=0)))


def compute_precision_recall_curve(class_counts: list[ThresholdCounts]) -> Curve:
    if not class_counts:
        return _EMPTY_CURVE
    precisions = []
    for counts in class_counts:
        indices = np.searchsorted(counts.recall, _GRID - 1e-12).clip(min=1)
        precisions.append(counts.precision[indices])
    return Curve(_GRID, np.mean(precisions, axis=0))


@dataclass(frozen=True)
class ThresholdCurves:
    """Metrics as functions of the probability threshold."""

    lines: dict[str, Curve]
    threshold_probability: float


def compute_threshold_curves(
    counts: ThresholdCounts, calibration: Calibration, threshold: float
) -> ThresholdCurves:
    predicted_probabilities = calibration.compute_probabilities(
        np.append(counts.scores, threshold)[None]
    )[:, 1]
    indices = np.searchsorted(-predicted_probabilities[:-1], -_GRID)
    has_positives = indices > 0
    lines = {
        "Precision": Curve(_GRID[has_positives], counts.precision[indices][has_positives]),
        "Recall": Curve(_GRID, counts.recall[indices]),
        "Predicted positive": Curve(
            _GRID, counts.predicted_positives[indices] / counts.predicted_positives[-1]
        ),
    }
    return ThresholdCurves(lines, float(predicted_probabilities[-1]))


def compute_calibration_curve(y_true: IndexArray, probabilities: FloatArray) -> Curve:
    """Return observed against predicted probability, of the positive or the top class."""
    labels = np.ones_like(y_true) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    predicted_probabilities = probabilities[np.arange(len(y_true)), labels]
    bins = np.array_split(
        np.argsort(predicted_probabilities, kind="stable"), min(_CALIBRATION_BINS, len(y_true))
    )
    return Curve(
        np.array([predicted_probabilities[row_indices].mean() for row_indices in bins]),
        np.array([(labels == y_true)[row_indices].mean() for row_indices in bins]),
    )
