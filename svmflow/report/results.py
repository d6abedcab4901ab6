"""The results of one run, and the diagnostics and recommendations that the report derives."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import SplitStrategy
from svmflow.data.profile import Profile
from svmflow.errors import quote_text
from svmflow.evaluation.results import (
    Baselines,
    EvaluationResult,
    LeaderboardEntry,
    ScenarioResult,
    build_leaderboard,
    describe_leaderboard,
)
from svmflow.kernels.definitions import Kernel
from svmflow.metrics.scores import METRICS, ClassScores, Metric, Predictions
from svmflow.metrics.significance import compute_confidence_interval, is_exact
from svmflow.metrics.threshold import (
    Curve,
    ThresholdCurves,
    compute_precision_recall_curve,
    compute_roc_curve,
    compute_threshold_curves,
)
from svmflow.model.table_model import TableModel
from svmflow.model.terms import compute_primal_weights
from svmflow.model_selection.out_of_fold import OutOfFoldResults, concatenate_predictions
from svmflow.model_selection.results import SearchResult
from svmflow.report.effects import EffectCharts
from svmflow.svm.multiclass import get_class_pairs
from svmflow.utils.types import FloatArray, IndexArray, Task

_LOW_RECALL = 0.5
_MAX_RANKED_COLUMNS = 20
_MAX_SECONDARY_METRICS = 3
_MAX_TOKENS, _MAX_TEXT_COLUMNS, _MAX_TOKEN_CLASSES = 10, 8, 6
_MAX_GENERALIZATION_GAP = 0.1  # In a score whose best value is 1.
_MIN_RELATIVE_STD = 0.05  # Of the predictions, as a fraction of the target's.
_RESAMPLING_UNITS = {
    SplitStrategy.RANDOM: "rows",
    SplitStrategy.GROUPS: "groups",
    SplitStrategy.DUPLICATES: "sets of duplicate rows",
    SplitStrategy.TIME: "time blocks",
}


@dataclass(frozen=True)
class TokenWeights:
    """The words or tags of one column that most raise and most lower one output."""

    column: str
    token_kind: str  # "words" or "tags".
    class_name: str | None  # The class that a positive weight favors. None for regression.
    positive: list[tuple[str, float]]
    negative: list[tuple[str, float]]


@dataclass(frozen=True)
class RunResults:
    """The stages' records. The templates read its attributes by name."""

    config: Config
    profile: Profile
    model: TableModel
    evaluation: EvaluationResult
    out_of_fold: OutOfFoldResults
    cv_scores: dict[str, float | None]
    search: SearchResult
    distance_fractions: FloatArray  # By column. Empty unless column weights are learned.
    baselines: Baselines

    @cached_property
    def diagnostics(self) -> list[str]:
        return diagnose_model(self.evaluation, self.search, self.config)

    @cached_property
    def test_scores(self) -> dict[str, float]:
        return self.evaluation.compute_test_scores()

    def compute_score_interval(
        self, result: EvaluationResult | ScenarioResult
    ) -> tuple[float, float]:
        """Return the 95% confidence interval of `tune.metric` on `result`, or NaN."""
        return compute_confidence_interval(
            self.evaluation.metric, result.predictions, result.group_indices
        )

    @cached_property
    def leaderboard(self) -> list[LeaderboardEntry]:
        return build_leaderboard(self.evaluation, self.baselines)

    @cached_property
    def headline(self) -> str:
        verdict = describe_leaderboard(self.evaluation, self.baselines, self.leaderboard)
        if self.config.threshold_rule.is_margin:
            return verdict
        return f"{self._describe_threshold()} {verdict}"

    def _describe_threshold(self) -> str:
        """Report precision and recall, which `threshold` constrains and `tune.metric` omits."""
        (_, false_positives), (false_negatives, true_positives) = (
            self.evaluation.predictions.confusion_matrix.tolist()
        )
        return (
            f"At the decision threshold ({self.config.threshold}), test recall is "
            f"{self.test_scores['recall']:.3f} and precision {self.test_scores['precision']:.3f}: "
            f"it finds {true_positives:,} of {true_positives + false_negatives:,} positives, "
            f"with {false_positives:,} false positive(s)."
        )

    @property
    def interval_width(self) -> str:
        """The median width of the prediction intervals: coverage alone hides useless ones."""
        intervals = self.evaluation.intervals
        assert intervals
        return METRICS["mae"].format_value(float(np.median(intervals.upper - intervals.lower)), 3)

    @property
    def significance_test_name(self) -> str:
        if is_exact(self.evaluation.metric, self.evaluation.group_indices):
            return "McNemar's exact test"
        return f"a paired jackknife over {_RESAMPLING_UNITS[self.evaluation.split_strategy]}"

    @property
    def secondary_metrics(self) -> list[Metric]:
        """The metrics that the leaderboard shows beside `tune.metric`."""
        names = [name for name in self.test_scores if name != self.evaluation.metric_name]
        defined = [
            name for name in names if name in METRICS and np.isfinite(self.test_scores[name])
        ]
        return [METRICS[name] for name in defined][:_MAX_SECONDARY_METRICS]

    @cached_property
    def class_scores(self) -> ClassScores:
        return ClassScores.from_confusion_matrix(self.evaluation.predictions.confusion_matrix)

    def compute_ranking_curves(self) -> tuple[Curve, Curve]:
        """Return the ROC curve and the precision-recall curve."""
        counts = self.evaluation.predictions.threshold_counts
        return compute_roc_curve(counts), compute_precision_recall_curve(counts)

    def compute_threshold_curves(self) -> ThresholdCurves | None:
        """Use out-of-fold rows: a threshold chosen on the test rows would bias their scores."""
        predictions = concatenate_predictions(self.out_of_fold.by_fold)
        calibration = self.model.calibration
        if predictions.class_count != 2 or not calibration:
            return None
        if not (counts := predictions.threshold_counts):
            return None
        return compute_threshold_curves(counts[0], calibration, self.model.threshold)

    def list_recommendations(self) -> list[str]:
        """Return what to try next, other than applying the grid search's best candidate."""
        recommendations = list(self.diagnostics)
        if self._has_low_minority_recall():
            is_binary = len(self.evaluation.classes) == 2
            recommendations.append(
                "Class imbalance: a minority class has low recall. Set class_weight to balanced, "
                "and tune.metric to balanced_accuracy"
                + (', or set threshold to "recall 0.8".' if is_binary else ".")
            )
        if not self.search.has_run:
            is_regression = self.evaluation.task is Task.REGRESSION
            output = "prediction intervals" if is_regression else "probabilities"
            return [
                *recommendations,
                f"Set cv.folds to 5 for cross-validation, a grid search and {output}.",
            ]
        recommendations += self.search.get_warnings()
        if not recommendations and self.has_best_hyperparameters:
            recommendations.append(
                "The model has the grid search's best hyperparameters. "
                "For a further gain, add rows or features."
            )
        return recommendations

    def _has_low_minority_recall(self) -> bool:
        is_adjusted = self.config.class_weight or self.model.threshold
        if self.evaluation.task is Task.REGRESSION or is_adjusted:
            return False
        recall, support = self.class_scores.recall, self.class_scores.support
        return bool(((recall < _LOW_RECALL) & (support > 0) & (support < support.max() / 2)).any())

    @property
    def has_best_hyperparameters(self) -> bool:
        return not _describe_hyperparameter_changes(self.search, self.config)

    def rank_columns(self, importances: FloatArray) -> list[tuple[str, float]]:
        """Return the names and values of the columns with the largest `importances`."""
        return [
            (self.model.columns[index].name, float(importances[index]))
            for index in np.argsort(-importances, kind="stable")[:_MAX_RANKED_COLUMNS]
        ]

    @cached_property
    def token_weights(self) -> list[TokenWeights]:
        return rank_tokens(self.model, self.profile.class_counts, self.evaluation.importances)

    @property
    def effect_charts(self) -> EffectCharts:
        assert self.evaluation.effects
        return EffectCharts.from_effects(
            self.evaluation.effects, self.model, self.profile.class_counts
        )

    @property
    def data_notes(self) -> list[str]:
        return self.profile.notes + self.model.preprocessor.encoder.get_notes(self.model.columns)


def rank_tokens(
    model: TableModel, class_counts: IndexArray, importances: FloatArray
) -> list[TokenWeights]:
    """Rank each column's words or tags by the linear term of a cell with that token alone.

    A word's weight so includes its character n-grams. Only the largest classes are ranked, and
    the columns with the largest `importances`, which may be empty.
    """
    linear = model.preprocessor.linear
    vocabularies = [item for item in linear.vocabularies if item.analyzer in ("words", "tags")]
    if not vocabularies:
        return []
    if len(importances):
        vocabularies.sort(key=lambda vocabulary: -importances[vocabulary.column_index])
    class_names, output_weights = _combine_outputs(model, class_counts)
    weights = compute_primal_weights(model.svm, output_weights)[-linear.width :].T
    offsets = np.cumsum([len(linear.trends), *(len(item.tokens) for item in linear.vocabularies)])
    blocks = list(zip(linear.vocabularies, np.hsplit(weights, offsets)[1:-1], strict=True))
    rankings = []
    for vocabulary in vocabularies[:_MAX_TEXT_COLUMNS]:
        # A pair of words would repeat the weights of both.
        is_tags = vocabulary.analyzer == "tags"
        tokens = [token for token in vocabulary.tokens if is_tags or " " not in token]
        effects = np.zeros((len(tokens), len(class_names)))
        for other, block in blocks:
            if other.column_index == vocabulary.column_index and other.analyzer != "values":
                effects += other.transform(tokens, np.arange(len(tokens))) @ block.T
        rankings += [
            TokenWeights(
                model.columns[vocabulary.column_index].name,
                vocabulary.analyzer,
                class_name,
                _select_largest(tokens, class_effects, 1),
                _select_largest(tokens, class_effects, -1),
            )
            for class_name, class_effects in zip(class_names, effects.T, strict=True)
        ]
    return rankings


def _combine_outputs(
    model: TableModel, class_counts: IndexArray
) -> tuple[list[str | None], FloatArray]:
    """Return the classes to rank, and for each the weight of every decision function."""
    if model.task is Task.REGRESSION:
        return [None], np.array([[model.preprocessor.target_scale.deviation]])
    class_count = len(model.classes)
    largest = np.argsort(-class_counts, kind="stable")[:_MAX_TOKEN_CLASSES]
    indices = np.array([1]) if class_count == 2 else np.sort(largest)
    first, second = get_class_pairs(class_count)
    signs = 1.0 * (second == indices[:, None]) - (first == indices[:, None])
    return [model.classes[index] for index in indices], signs / (class_count - 1)


def _select_largest(tokens: list[str], effects: FloatArray, sign: int) -> list[tuple[str, float]]:
    order = np.argsort(-sign * effects, kind="stable")[:_MAX_TOKENS]
    return [(tokens[index], float(effects[index])) for index in order if sign * effects[index] > 0]


def diagnose_model(result: EvaluationResult, search: SearchResult, config: Config) -> list[str]:
    """Describe constant predictions or overfitting. Any hint comes from the grid search."""
    changes = _describe_hyperparameter_changes(search, config)
    hint = f" Cross-validation supports this: {' and '.join(changes)}." if changes else ""
    if finding := _describe_constant_predictions(result):
        if config.threshold != "margin":
            return [f"{finding} Choose another decision threshold."]
        return [finding + hint]
    best = search.summarize_best()
    is_best_smoother = changes and (best["C"] < config.C or best["sigma"] > config.sigma)
    if not (is_best_smoother and (finding := _describe_overfitting(result))):
        return []
    return [finding + hint]


def _describe_hyperparameter_changes(search: SearchResult, config: Config) -> list[str]:
    """Describe each hyperparameter in which the best candidate differs from `config`."""
    best, current = search.summarize_best(), {"sigma": config.sigma, "C": config.C}
    if Kernel(config.kernel).is_linear:
        del current["sigma"]
    return [
        f"{'raise' if best[key] > value else 'lower'} {key} to {best[key]:g}"
        for key, value in current.items()
        if best and best[key] != value
    ]


def _describe_overfitting(result: EvaluationResult) -> str | None:
    metric = result.metric
    train_score, test_score = result.train_scores[metric.name], metric.compute(result.predictions)
    if metric.greater_is_better:
        is_overfitted = train_score - test_score > _MAX_GENERALIZATION_GAP
    else:  # The increase in loss, as a fraction of the loss of a constant prediction.
        predictions = result.predictions
        power = 2 if predictions.task is Task.REGRESSION else 1  # As for a gap in R².
        constant_loss = metric.compute(_build_constant_predictions(predictions))
        gap = test_score**power - train_score**power
        is_overfitted = gap > _MAX_GENERALIZATION_GAP * constant_loss**power
    if not is_overfitted:
        return None
    return (
        f"The model overfits: {metric.label} is {metric.format_value(train_score, 3)} on "
        "training rows, "
        f"and {metric.format_value(test_score, 3)} on test rows."
    )


def _build_constant_predictions(predictions: Predictions) -> Predictions:
    """Predict the mean target, or the class frequencies, for every row."""
    y_true = predictions.y_true
    if predictions.task is Task.REGRESSION:
        return replace(predictions, y_pred=np.full(len(y_true), y_true.mean()))
    frequencies = np.bincount(y_true, minlength=predictions.class_count) / len(y_true)
    return replace(predictions, probabilities=np.tile(frequencies, (len(y_true), 1)))


def _describe_constant_predictions(result: EvaluationResult) -> str | None:
    predictions = result.predictions
    if predictions.task is Task.REGRESSION:
        is_flat = np.std(predictions.y_pred) < _MIN_RELATIVE_STD * np.std(predictions.y_true)
        return "The model predicts nearly one value for every test row." if is_flat else None
    if predictions.is_correct.all():  # The test rows may have only that class.
        return None
    counts = np.bincount(predictions.y_pred)
    other_count = len(predictions) - counts.max()
    is_accurate = predictions.is_correct.mean() >= 0.9
    if other_count and (other_count >= 0.01 * len(predictions) or is_accurate):
        return None
    scope = f"all but {other_count} of the test rows" if other_count else "every test row"
    label = quote_text(result.classes[counts.argmax()])
    return f"The model predicts one class only, {label}, for {scope}."
