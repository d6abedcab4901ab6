"""A model's results on the test rows: its scores, its rank among the baselines, and CSV files."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from svmflow.data.dataset import Dataset, SplitStrategy
from svmflow.errors import quote_text
from svmflow.evaluation.effects import LearnedEffects
from svmflow.metrics.scores import (
    METRICS,
    ClassScores,
    Metric,
    Predictions,
    ThresholdCounts,
    compute_all_scores,
)
from svmflow.metrics.significance import Difference, Verdict, detect_degradation
from svmflow.metrics.threshold import Curve, compute_precision_recall_curve, compute_roc_curve
from svmflow.splitting.folds import Scenario
from svmflow.svm.predictors import PredictionIntervals
from svmflow.utils.spreadsheet import escape_formula, format_csv
from svmflow.utils.types import FloatArray, IndexArray, Task

_MAX_TIMELINE_POINTS = 400
_MAX_LISTED_LEAKS = 5


@dataclass(frozen=True)
class ScenarioResult:
    """The test predictions of an `AlternativeSplit`."""

    scenario: Scenario
    label: str
    predictions: Predictions
    group_indices: IndexArray


@dataclass(frozen=True)
class ScenarioResults:
    results: list[ScenarioResult]


@dataclass(frozen=True)
class Timeline:
    """A time series' target and predictions, averaged within short periods."""

    column: str  # Empty unless one column alone defines the split.
    train: Curve
    actual: Curve
    predicted: Curve
    is_aggregated: bool  # Whether any period has several rows.

    @classmethod
    def from_split(cls, train: Dataset, test: Dataset, y_pred: FloatArray) -> Timeline:
        time_count = len(np.unique(np.append(train.times, test.times)))
        period_length = -(-time_count // _MAX_TIMELINE_POINTS)

        def average_by_period(dataset: Dataset, values: FloatArray) -> Curve:
            # The last period takes the remainder: the mean of a short one would be a spike.
            times, ranks = np.unique(dataset.times, return_inverse=True)
            indices = np.minimum(ranks // period_length, max(len(times) // period_length - 1, 0))
            counts = np.bincount(indices)
            return Curve(
                np.bincount(indices, dataset.times) / counts, np.bincount(indices, values) / counts
            )

        return cls(
            test.split_column if test.split_strategy is SplitStrategy.TIME else "",
            average_by_period(train, train.targets),
            average_by_period(test, test.targets),
            average_by_period(test, y_pred),
            period_length > 1 or time_count < len(train.times) + len(test.times),
        )


@dataclass(frozen=True)
class EvaluationResult:
    target: str
    classes: list[str]  # Empty for regression.
    metric_name: str
    predictions: Predictions
    group_indices: IndexArray
    split_strategy: SplitStrategy
    split_description: str
    threshold: float
    intervals: PredictionIntervals | None
    margins: FloatArray  # Multiclass only: the actual class's minimum decision value, by row.
    train_scores: dict[str, float]
    calibration: Curve | None
    importances: FloatArray  # Permutation importance by column; empty for very wide tables.
    scenarios: list[ScenarioResult] = field(default_factory=list)
    suspected_leaks: list[str] = field(default_factory=list)
    timeline: Timeline | None = None  # Only for regression on a time series.
    effects: LearnedEffects | None = None  # Only with a learned kernel.

    @property
    def task(self) -> Task:
        return self.predictions.task

    @property
    def metric(self) -> Metric:
        return METRICS[self.metric_name]

    @property
    def is_time_series(self) -> bool:
        return self.split_strategy is SplitStrategy.TIME

    def compute_test_scores(self) -> dict[str, float]:
        scores = compute_all_scores(self.predictions)
        if self.intervals:
            is_covered = self.intervals.contains(self.predictions.y_true)
            scores["coverage"] = float(is_covered.mean())
        return scores

    def summarize(self) -> dict[str, dict[str, float]]:
        """Return the content of scores.json."""
        scenarios = {
            result.scenario.value: compute_all_scores(result.predictions)
            for result in self.scenarios
        }
        return {"train": self.train_scores, "test": self.compute_test_scores(), **scenarios}

    def describe_scenario(self, result: ScenarioResult) -> str:
        metric = self.metric
        return (
            f"On {result.label}: {metric.label} "
            f"{metric.format_value(metric.compute(result.predictions))}."
        )

    def describe_warnings(self) -> list[str]:
        """Return the reasons why the test score may not hold on new rows."""
        warnings = [
            f"Suspected data leakage: {quote_text(name)} alone nearly determines the target. "
            "If it is not known at prediction time, the scores are too high: add it to data.drop."
            for name in self.suspected_leaks[:_MAX_LISTED_LEAKS]
        ]
        metric = self.metric
        if self.is_time_series and (
            scores := detect_degradation(metric, self.predictions, self.group_indices)
        ):
            early, late = map(metric.format_value, scores)
            warnings.append(
                f"Concept drift: {metric.label} goes from {early} in the first third of the test "
                f"period to {late} in the last, so later rows will score worse than the test rows. "
                "Lower test_size to train on more recent rows, and retrain often."
            )
        return warnings


def format_predictions(result: EvaluationResult, row_indices: IndexArray) -> str:
    """Format a line for each test row, ordered by `row_indices` in the input file."""
    predictions = result.predictions
    columns: dict[str, Any] = {"row": row_indices}
    if result.task is Task.CLASSIFICATION:
        columns |= _build_class_columns(result)
    else:
        columns |= {"actual": predictions.y_true, "predicted": predictions.y_pred}
        if result.intervals:
            columns |= {"lower": result.intervals.lower, "upper": result.intervals.upper}
    order = np.argsort(row_indices)
    lines = zip(*(column[order].tolist() for column in columns.values()), strict=True)
    return format_csv([list(columns), *lines])


def _build_class_columns(result: EvaluationResult) -> dict[str, Any]:
    """Return the labels, and the scores or probabilities that `compare` needs for the metric."""
    predictions, is_multiclass = result.predictions, len(result.classes) > 2
    assert predictions.scores is not None
    names = np.array(list(map(escape_formula, result.classes)), object)
    scores, scored_class = predictions.scores.round(6), predictions.y_pred if is_multiclass else 1
    columns = {
        "actual": names[predictions.y_true],
        "predicted": names[predictions.y_pred],
        "score": scores[np.arange(len(scores)), scored_class],
    }
    for index, name in enumerate(result.classes):
        if is_multiclass and result.metric.needs_scores:
            columns[f"score_{name}"] = scores[:, index]
        if result.metric.needs_probabilities and predictions.probabilities is not None:
            columns[f"probability_{name}"] = predictions.probabilities[:, index]
    return columns


# dvc.yaml declares the next four files for both tasks. For regression each is only a header.


def format_classification_report(result: EvaluationResult) -> str:
    lines: list[Any] = [("class", "precision", "recall", "f1", "rows")]
    if result.task is Task.CLASSIFICATION:
        scores = ClassScores.from_confusion_matrix(result.predictions.confusion_matrix)
        rates = np.round([scores.precision, scores.recall, scores.f1], 4).tolist()
        lines += zip(map(escape_formula, result.classes), *rates, scores.support, strict=True)
    return format_csv(lines)


def format_confusion_matrix(result: EvaluationResult) -> str:
    lines: list[Any] = [("actual", "predicted", "rows")]
    if result.task is Task.CLASSIFICATION:
        names = list(map(escape_formula, result.classes))
        counts = result.predictions.confusion_matrix
        cells = np.argwhere((counts > 0) | np.eye(len(names), dtype=bool))
        lines += [(names[row], names[column], counts[row, column]) for row, column in cells]
    return format_csv(lines)


def format_roc_curve(result: EvaluationResult) -> str:
    curve = compute_roc_curve(_get_threshold_counts(result))
    return _format_curve(curve, "false_positive_rate", "recall")


def format_precision_recall_curve(result: EvaluationResult) -> str:
    curve = compute_precision_recall_curve(_get_threshold_counts(result))
    return _format_curve(curve, "recall", "precision")


def _get_threshold_counts(result: EvaluationResult) -> list[ThresholdCounts]:
    return result.predictions.threshold_counts if result.task is Task.CLASSIFICATION else []


def _format_curve(curve: Curve, x_name: str, y_name: str) -> str:
    return format_csv([(x_name, y_name), *np.column_stack([curve.x, curve.y]).round(4).tolist()])


# These keys of metrics/baselines.json are displayed under another name.
_DISPLAY_NAMES = {
    "5 nearest neighbours": "5 nearest neighbors",
    "The mean": "Training mean",
    "The median": "Training median",
}


@dataclass(frozen=True)
class Baseline:
    name: str  # Its key in metrics/baselines.json.
    predictions: Predictions  # On the first test rows.

    @property
    def display_name(self) -> str:
        return _DISPLAY_NAMES.get(self.name, self.name)


@dataclass(frozen=True)
class Baselines:
    models: list[Baseline]  # The first makes a constant prediction.
    forest_importances: FloatArray  # By input column.
    notes: list[str]


@dataclass(frozen=True)
class LeaderboardEntry:
    name: str
    scores: dict[str, float]
    difference: Difference | None = None  # This score minus the SVM's. None for the SVM.
    verdict: Verdict | None = None


def build_leaderboard(result: EvaluationResult, baselines: Baselines) -> list[LeaderboardEntry]:
    """Return an entry for the SVM and for each baseline, with the best first."""
    metric, sample = result.metric, slice(len(baselines.models[0].predictions))
    svm_predictions, group_indices = result.predictions.take(sample), result.group_indices[sample]
    entries = [LeaderboardEntry("This SVM", compute_all_scores(svm_predictions))]
    for baseline in baselines.models:
        difference = Difference.from_predictions(
            metric, baseline.predictions, svm_predictions, group_indices
        )
        scores, verdict = compute_all_scores(baseline.predictions), difference.get_verdict(metric)
        entries.append(LeaderboardEntry(baseline.display_name, scores, difference, verdict))
    return sorted(entries, key=lambda entry: -metric.sign * entry.scores[metric.name])


def describe_leaderboard(
    result: EvaluationResult, baselines: Baselines, leaderboard: list[LeaderboardEntry]
) -> str:
    """Return the verdict: which baselines are significantly better than the SVM, if any."""

    def get_names(verdict: Verdict) -> list[str]:
        return [entry.name for entry in leaderboard if entry.verdict is verdict]

    label, constant_baseline = result.metric.label, baselines.models[0]
    if math.isnan(leaderboard[0].scores[result.metric_name]):
        return f"The models cannot be ranked: {label} is undefined on the test rows."
    # Random labels beat a constant one by F1, so that metric is no evidence of skill.
    has_skill = (
        constant_baseline.display_name in get_names(Verdict.WORSE) and result.metric_name != "f1"
    )
    caveat = "" if has_skill else _describe_lack_of_skill(result, constant_baseline)
    if better := get_names(Verdict.BETTER):
        finding = f"By {label}, significantly better than this SVM: {', '.join(better)}."
        return f"{caveat} {finding}".strip()
    if tied := get_names(Verdict.NOT_SIGNIFICANT):
        return caveat or (
            f"By {label}, no baseline is significantly better than this SVM. "
            f"Not significantly different: {', '.join(tied)}."
        )
    return caveat or f"By {label}, this SVM is significantly better than every baseline."


def _describe_lack_of_skill(result: EvaluationResult, constant_baseline: Baseline) -> str:
    """Return a caveat, or "" if the SVM is significantly better than a constant prediction.

    Classifiers are compared by ROC AUC, since a useful one may still give every row one label.
    """
    metric = METRICS["roc_auc"] if result.task is Task.CLASSIFICATION else result.metric
    sample = slice(len(constant_baseline.predictions))
    difference = Difference.from_predictions(
        metric,
        result.predictions.take(sample),
        constant_baseline.predictions,
        result.group_indices[sample],
    )
    if difference.get_verdict(metric) is Verdict.BETTER:
        return ""
    if min(metric.sign * difference.low, metric.sign * difference.high) <= 0:
        return "The model is not significantly better than a constant prediction."
    return "The test rows are too few to show that the model is better than a constant prediction."
