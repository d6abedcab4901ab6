"""Classification and regression metrics, with scikit-learn's definitions, and threshold rules.

They are reimplemented because importing scikit-learn would add a second to every experiment.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np

from svmflow.errors import InputError
from svmflow.utils.math import log
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray, Task

_MIN_PROBABILITY = float(np.finfo(np.float64).eps)  # As in scikit-learn's `log_loss`.


def compute_confusion_matrix(
    y_true: IndexArray, y_pred: IndexArray, class_count: int
) -> IndexArray:
    """Return counts with a row per true class and a column per predicted class."""
    counts = np.bincount(y_true * class_count + y_pred, minlength=class_count**2)
    return counts.reshape(class_count, class_count)


@dataclass(frozen=True)
class ClassScores:
    precision: FloatArray
    recall: FloatArray
    f1: FloatArray
    support: IndexArray

    @classmethod
    def from_confusion_matrix(cls, confusion: IndexArray) -> ClassScores:
        true_positives = confusion.diagonal(axis1=-2, axis2=-1)
        support, predicted_counts = confusion.sum(axis=-1), confusion.sum(axis=-2)
        return cls(
            true_positives / np.maximum(predicted_counts, 1),
            true_positives / np.maximum(support, 1),
            2 * true_positives / np.maximum(support + predicted_counts, 1),
            support,
        )


def compute_label_scores(confusion: IndexArray) -> dict[str, FloatArray]:
    """Return the label metrics of a confusion matrix, or of each in a stack.

    Precision, recall and F1 are for the positive class if binary, and macro-averaged otherwise.
    """
    by_class = ClassScores.from_confusion_matrix(confusion)
    is_present = confusion.sum(axis=-2) + by_class.support > 0
    is_averaged = np.array([False, True]) if confusion.shape[-1] == 2 else is_present
    return {
        "accuracy": confusion.trace(axis1=-2, axis2=-1) / by_class.support.sum(axis=-1),
        "balanced_accuracy": by_class.recall.mean(axis=-1, where=by_class.support > 0),
        "precision": by_class.precision.mean(axis=-1, where=is_averaged),
        "recall": by_class.recall.mean(axis=-1, where=is_averaged),
        "f1": by_class.f1.mean(axis=-1, where=is_averaged),
    }


@dataclass(frozen=True)
class ThresholdCounts:
    """One-vs-rest counts at each decision threshold, from the highest to the lowest."""

    true_positives: FloatArray
    false_positives: FloatArray
    scores: FloatArray  # Unique scores, in descending order.

    @classmethod
    def from_scores(cls, is_positive: BoolArray, scores: FloatArray) -> ThresholdCounts:
        order = np.argsort(-scores, kind="stable")
        ends = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
        true_positives = np.cumsum(is_positive[order])[ends]
        return cls(
            np.append(0.0, true_positives),
            np.append(0.0, ends + 1 - true_positives),
            scores[order[ends]],
        )

    @property
    def predicted_positives(self) -> FloatArray:
        return self.true_positives + self.false_positives

    @property
    def recall(self) -> FloatArray:
        return self.true_positives / self.true_positives[-1]

    @property
    def precision(self) -> FloatArray:
        return self.true_positives / np.maximum(self.predicted_positives, 1)

    @property
    def false_positive_rate(self) -> FloatArray:
        return self.false_positives / self.false_positives[-1]

    @property
    def thresholds(self) -> FloatArray:
        """Midpoints between consecutive scores. A row is positive if its score is greater."""
        scores = self.scores
        return np.concatenate([scores[:1] + 1, (scores[:-1] + scores[1:]) / 2, scores[-1:] - 1])

    def compute_confusion_matrices(self) -> IndexArray:
        false_negatives, true_negatives = (
            self.true_positives[-1] - self.true_positives,
            self.false_positives[-1] - self.false_positives,
        )
        counts = np.stack(
            [true_negatives, self.false_positives, false_negatives, self.true_positives], axis=1
        )
        return counts.reshape(-1, 2, 2).astype(np.int64)

    def compute_roc_auc(self) -> float:
        return float(np.trapezoid(self.recall, self.false_positive_rate))

    def compute_average_precision(self) -> float:
        return float(np.sum(np.diff(self.recall) * self.precision[1:]))


def compute_threshold_counts(y_true: IndexArray, scores: FloatArray) -> list[ThresholdCounts]:
    """Return counts for the positive class if binary, else each class; skip degenerate ones."""
    labels = [1] if scores.shape[1] == 2 else range(scores.shape[1])
    counts = np.bincount(y_true, minlength=scores.shape[1])
    return [
        ThresholdCounts.from_scores(y_true == label, scores[:, label])
        for label in labels
        if 0 < counts[label] < len(y_true)
    ]


@dataclass(frozen=True)
class Predictions:
    """True and predicted targets, with class scores and probabilities where available."""

    y_true: TargetArray
    y_pred: TargetArray
    class_count: int  # 0 for regression.
    scores: FloatArray | None = None  # Shape (n_samples, n_classes).
    probabilities: FloatArray | None = None  # Same shape. None if the model is not calibrated.

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.class_count else Task.REGRESSION

    def __len__(self) -> int:
        return len(self.y_true)

    def take(self, row_indices: IndexArray | BoolArray | slice) -> Predictions:
        return Predictions(
            self.y_true[row_indices],
            self.y_pred[row_indices],
            self.class_count,
            None if self.scores is None else self.scores[row_indices],
            None if self.probabilities is None else self.probabilities[row_indices],
        )

    def apply_threshold(self, threshold: float) -> Predictions:
        """Return binary predictions that are positive where the score exceeds `threshold`."""
        assert self.scores is not None
        return replace(self, y_pred=(self.scores[:, 1] > threshold).astype(np.int64))

    @property
    def is_correct(self) -> BoolArray:
        return self.y_true == self.y_pred

    @property
    def residuals(self) -> FloatArray:
        return self.y_true - self.y_pred

    @property
    def confusion_matrix(self) -> IndexArray:
        return compute_confusion_matrix(self.y_true, self.y_pred, self.class_count)

    @property
    def threshold_counts(self) -> list[ThresholdCounts]:
        assert self.scores is not None
        return compute_threshold_counts(self.y_true, self.scores)


@dataclass(frozen=True)
class InvalidTargets:
    """The targets for which a metric is undefined."""

    description: str
    get_mask: Callable[[FloatArray], BoolArray]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str  # The display name, in mid-sentence case.
    compute: Callable[[Predictions], float]  # Returns NaN where the metric is undefined.
    task: Task = Task.CLASSIFICATION
    needs_scores: bool = False  # Uses scores or probabilities, so the threshold has no effect.
    greater_is_better: bool = True
    bounds: tuple[float, float] = (0, 1)
    needs_probabilities: bool = False
    invalid_targets: InvalidTargets | None = None

    def validate_targets(self, targets: TargetArray) -> None:
        """Raise InputError if this metric, as `tune.metric`, is undefined for any of `targets`."""
        invalid = self.invalid_targets
        if invalid and (invalid_count := np.count_nonzero(invalid.get_mask(targets))):
            raise InputError(
                f"tune.metric {self.name} is undefined where the target is {invalid.description}, "
                f"as in {invalid_count:,} of {len(targets):,} rows. Use mae or rmse.",
                "tune.metric",
            )

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that makes greater values better."""
        return 1 if self.greater_is_better else -1

    def format_value(self, value: float, digits: int = 4, sign: str = "") -> str:
        if math.isnan(value):
            return "none"
        if self.greater_is_better:
            return f"{value:{sign}z.{digits}f}"
        return f"{value:{sign},.0f}" if 999.5 <= abs(value) < 1e12 else f"{value:{sign}.{digits}g}"


def build_label_metric(name: str, label: str, needs_two_classes: bool = False) -> Metric:
    """Build the metric `name`, which is computed from the confusion matrix."""

    def compute(predictions: Predictions) -> float:
        confusion = predictions.confusion_matrix
        # On a single-class fold, a constant prediction would get a perfect score.
        if needs_two_classes and np.count_nonzero(confusion.sum(axis=1)) < 2:
            return math.nan
        return float(compute_label_scores(confusion)[name])

    return Metric(name, label, compute)


def _build_curve_metric(
    name: str, label: str, compute_area: Callable[[ThresholdCounts], float]
) -> Metric:
    def compute_mean_area(predictions: Predictions) -> float:
        areas = [compute_area(counts) for counts in predictions.threshold_counts]
        return float(np.mean(areas)) if areas else math.nan

    return Metric(name, label, compute_mean_area, needs_scores=True)


def _build_error_metric(
    name: str,
    aggregate: Callable[[Predictions], float],
    invalid_targets: InvalidTargets | None = None,
) -> Metric:
    def compute(predictions: Predictions) -> float:
        is_undefined = invalid_targets and invalid_targets.get_mask(predictions.y_true).any()
        return math.nan if is_undefined else float(aggregate(predictions))

    return Metric(
        name,
        name.upper(),
        compute,
        Task.REGRESSION,
        greater_is_better=False,
        bounds=(0, math.inf),
        invalid_targets=invalid_targets,
    )


def _compute_rmse(predictions: Predictions) -> float:
    return math.sqrt(np.mean(predictions.residuals**2))


def _compute_mae(predictions: Predictions) -> float:
    return float(np.mean(np.abs(predictions.residuals)))


def _compute_mape(predictions: Predictions) -> float:
    return float(np.mean(np.abs(predictions.residuals / predictions.y_true)))


def _compute_rmsle(predictions: Predictions) -> float:
    if (predictions.y_pred <= -1).any():
        return math.nan
    return math.sqrt(np.mean(log((1 + predictions.y_true) / (1 + predictions.y_pred)) ** 2))


def _compute_log_loss(predictions: Predictions) -> float:
    if predictions.probabilities is None:
        return math.nan
    likelihoods = predictions.probabilities[np.arange(len(predictions)), predictions.y_true]
    return -float(np.mean(log(likelihoods.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))))


def _compute_r2(predictions: Predictions) -> float:
    variance = float(np.var(predictions.y_true))
    return 1 - float(np.mean(predictions.residuals**2)) / variance if variance else math.nan


METRICS = {
    metric.name: metric
    for metric in (
        build_label_metric("accuracy", "accuracy"),
        build_label_metric("balanced_accuracy", "balanced accuracy", needs_two_classes=True),
        build_label_metric("f1", "F1", needs_two_classes=True),
        _build_curve_metric("roc_auc", "ROC AUC", ThresholdCounts.compute_roc_auc),
        _build_curve_metric(
            "average_precision", "average precision", ThresholdCounts.compute_average_precision
        ),
        Metric(
            "log_loss",
            "log loss",
            _compute_log_loss,
            needs_scores=True,
            greater_is_better=False,
            bounds=(0, math.inf),
            needs_probabilities=True,
        ),
        _build_error_metric("rmse", _compute_rmse),
        _build_error_metric("mae", _compute_mae),
        Metric("r2", "R²", _compute_r2, Task.REGRESSION, bounds=(-math.inf, 1)),
        _build_error_metric("mape", _compute_mape, InvalidTargets("0", lambda y: y == 0)),
        _build_error_metric("rmsle", _compute_rmsle, InvalidTargets("negative", lambda y: y < 0)),
    )
}


def get_default_metric(task: Task | None) -> Metric:
    """Return the metric that is always reported in addition to `tune.metric`."""
    return METRICS["rmse" if task is Task.REGRESSION else "accuracy"]


def compute_all_scores(predictions: Predictions) -> dict[str, float]:
    """Return every metric for the task, plus precision and recall for classification."""
    scores = (
        compute_label_scores(predictions.confusion_matrix)
        if predictions.task is Task.CLASSIFICATION
        else {}
    )
    return {name: float(value) for name, value in scores.items()} | {
        name: metric.compute(predictions)
        for name, metric in METRICS.items()
        if metric.task is predictions.task
    }


_THRESHOLD_PATTERN = re.compile(r"(recall|precision|cost|)[\s:=]*([0-9.]+(?:e-?[0-9]+)?)\s*(%?)")


class ThresholdKind(StrEnum):
    MARGIN = auto()
    BEST = auto()
    PROBABILITY = auto()
    RECALL = auto()
    PRECISION = auto()
    COST = auto()


@dataclass(frozen=True)
class ThresholdRule:
    kind: ThresholdKind = ThresholdKind.MARGIN
    value: float = 0.0

    @classmethod
    def parse(cls, text: str) -> ThresholdRule:
        """Parse text such as "best", "0.3" or "recall 80%". Raise ValueError if it is invalid."""
        if text in (ThresholdKind.MARGIN, ThresholdKind.BEST):
            return cls(ThresholdKind(text))
        if not (match := _THRESHOLD_PATTERN.fullmatch(text)):
            raise ValueError(text)
        kind = ThresholdKind(match[1]) if match[1] else ThresholdKind.PROBABILITY
        rule = cls(kind, float(match[2]) / (100 if match[3] else 1))
        max_value = {ThresholdKind.COST: 1e9, ThresholdKind.PROBABILITY: 1 - 1e-12}.get(kind, 1)
        if not 0 < rule.value <= max_value:
            raise ValueError(text)
        return rule

    @property
    def is_margin(self) -> bool:
        return self.kind is ThresholdKind.MARGIN
