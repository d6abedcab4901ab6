"""Out-of-fold predictions, and the scores and decision threshold computed from them."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from svmflow.errors import InputError
from svmflow.metrics.scores import (
    METRICS,
    Metric,
    Predictions,
    ThresholdRule,
    compute_all_scores,
    get_default_metric,
)
from svmflow.metrics.threshold import require_threshold, select_threshold
from svmflow.parallel.workers import Workers
from svmflow.svm.calibration import Calibration
from svmflow.svm.folds import Fold
from svmflow.svm.model import LOCAL_WORKERS
from svmflow.svm.predictors import Classifier, Regressor
from svmflow.utils.types import FeatureMatrix, TargetArray


@dataclass(frozen=True)
class OutOfFoldResults:
    folds: list[Fold]  # Empty with `cv.folds` 0.
    by_fold: list[Predictions]
    calibration: Calibration | None
    warning: str | None  # About the first fold whose fit did not converge.

    def select_threshold(self, rule: ThresholdRule, metric: Metric) -> float:
        """Return the decision threshold that satisfies `rule` on the out-of-fold rows."""
        if rule.is_margin:
            return 0.0
        if (class_count := concatenate_predictions(self.by_fold).class_count) > 2:
            raise InputError(
                f"threshold needs two classes, and there are {class_count}. Set it to margin."
            )
        return require_threshold(rule, metric, concatenate_predictions(self.by_fold))

    def compute_scores(self, rule: ThresholdRule, metric: Metric) -> dict[str, float]:
        """Return the mean and deviation over the folds of the default metric and of `metric`."""
        if not self.folds:
            return {}
        by_fold = self._apply_nested_thresholds(rule, metric)
        class_count = self.by_fold[0].class_count
        scores: dict[str, float] = {}
        for reported in get_default_metric(self.by_fold[0].task), metric:
            values = _compute_fold_scores(reported, by_fold)
            scores |= {
                reported.name: statistics.fmean(values),
                f"{reported.name}_std": float(np.std(values)),
            }
        if class_count:
            scores["balanced_accuracy"] = statistics.fmean(
                _compute_fold_scores(METRICS["balanced_accuracy"], by_fold)
            )
        return scores

    def compute_pooled_scores(self, rule: ThresholdRule, metric: Metric) -> dict[str, float]:
        """Return every metric on the pooled folds, which `svmflow evaluate` prints."""
        return (
            compute_all_scores(concatenate_predictions(self._apply_nested_thresholds(rule, metric)))
            if self.folds
            else {}
        )

    def _apply_nested_thresholds(self, rule: ThresholdRule, metric: Metric) -> list[Predictions]:
        """Relabel each fold at a threshold selected on its training rows.

        In a time series the first fold has no earlier predictions, and is omitted.
        """
        if rule.is_margin:
            return self.by_fold
        all_folds = concatenate_predictions(self.by_fold)
        row_indices = np.concatenate([fold.validation_indices for fold in self.folds])
        thresholds = [
            select_threshold(
                rule, metric, all_folds.take(np.isin(row_indices, fold.training_indices))
            )
            for fold in self.folds
        ]
        pairs = zip(self.by_fold, thresholds, strict=True)
        return [
            batch.apply_threshold(threshold) for batch, threshold in pairs if threshold is not None
        ]


def concatenate_predictions(by_fold: list[Predictions]) -> Predictions:
    batches = by_fold or [Predictions(np.empty(0), np.empty(0), 0)]
    scores = [batch.scores for batch in batches if batch.scores is not None]
    probabilities = [batch.probabilities for batch in batches if batch.probabilities is not None]
    return Predictions(
        np.concatenate([batch.y_true for batch in batches]),
        np.concatenate([batch.y_pred for batch in batches]),
        batches[0].class_count,
        np.concatenate(scores) if scores else None,
        np.concatenate(probabilities) if probabilities else None,
    )


def _compute_fold_scores(metric: Metric, by_fold: list[Predictions]) -> list[float]:
    """Skip the folds where `metric` is undefined, as with one class."""
    return [value for value in map(metric.compute, by_fold) if not math.isnan(value)] or [math.nan]


def compute_predictions(
    model: Classifier | Regressor,
    X: FeatureMatrix,
    actual: TargetArray,
    workers: Workers = LOCAL_WORKERS,
) -> Predictions:
    if isinstance(model, Regressor):
        return Predictions(actual, model.predict_values(X, workers), 0)
    y_pred, scores, probabilities = model.predict_all(X, workers)
    return Predictions(actual, y_pred, model.class_count, scores, probabilities)
