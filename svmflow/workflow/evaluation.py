"""Evaluate a trained model on the test rows."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import Dataset
from svmflow.evaluation.effects import compute_learned_effects
from svmflow.evaluation.results import EvaluationResult, ScenarioResult, Timeline
from svmflow.inspection.importance import compute_permutation_importance
from svmflow.metrics.scores import METRICS, get_default_metric
from svmflow.metrics.threshold import compute_calibration_curve
from svmflow.model.table_model import TableModel
from svmflow.model_selection.out_of_fold import compute_predictions
from svmflow.parallel.workers import Workers
from svmflow.svm.predictors import Classifier
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, Task

# The split shuffles the rows, so the first ones are a random sample.
_MAX_SAMPLED_ROWS = 25_000  # For the training scores and the margins.


def evaluate_model(
    model: TableModel,
    train: Dataset,
    test: Dataset,
    config: Config,
    workers: Workers | None = None,
    scenarios: Sequence[ScenarioResult] = (),
) -> tuple[EvaluationResult, float]:
    """Score a model on the test rows, and compute its permutation importances.

    Parameters
    ----------
    model : TableModel
        The trained model.
    train, test : Dataset
        The two partitions.
    config : Config
        Gives `tune.metric`, `seed` and `device`.
    workers : Workers, optional
        Where prediction runs, and where progress is reported.
    scenarios : sequence of ScenarioResult, default=()
        From `predict_scenarios`, to report beside the test score.

    Returns
    -------
    result : EvaluationResult
        The predictions and what is derived from them.
    seconds : float
        The time that predicting the test rows took.
    """
    metric, workers = METRICS[config.tune.metric], workers or Workers()
    metric.validate_targets(test.targets)
    model = replace(model, svm=model.svm.to_device(config.device))
    started, transform = time.perf_counter(), model.preprocessor.transform
    X_test = transform(test.features)
    first_half = workers.with_progress(lambda fraction: workers.progress(0.5 * fraction))
    predictions = compute_predictions(model.predictor, X_test, test.targets, first_half)
    seconds = time.perf_counter() - started

    sample = slice(_MAX_SAMPLED_ROWS)
    train_predictions = compute_predictions(
        model.predictor, transform(train.features.take(sample)), train.targets[sample]
    )
    calibration, margins, timeline = None, np.empty(0), None
    if predictions.probabilities is not None:
        calibration = compute_calibration_curve(test.targets, predictions.probabilities)
    if predictions.class_count > 2:
        margins = _compute_margins(model.classifier, X_test[sample], test.targets[sample])
    if test.task is Task.REGRESSION and len(train.times) and len(test.times):
        timeline = Timeline.from_split(train, test, predictions.y_pred)
    if model.threshold:
        scenarios = [
            replace(scenario, predictions=scenario.predictions.apply_threshold(model.threshold))
            for scenario in scenarios
        ]
    result = EvaluationResult(
        target=test.target,
        classes=test.classes,
        metric_name=metric.name,
        predictions=predictions,
        group_indices=test.group_indices,
        split_strategy=test.split_strategy,
        split_description=train.split_description,
        threshold=model.threshold,
        intervals=model.predict_interval(test.features, predictions.y_pred),
        margins=margins,
        train_scores={
            reported.name: reported.compute(train_predictions)
            for reported in (get_default_metric(test.task), metric)
        },
        calibration=calibration,
        importances=compute_permutation_importance(
            model,
            test,
            metric,
            config.seed,
            lambda fraction: workers.progress(0.7 + 0.3 * fraction),
        ),
        scenarios=list(scenarios),
        suspected_leaks=train.suspected_leaks,
        timeline=timeline,
    )
    effects = compute_learned_effects(model, train.features, result.importances)
    return replace(result, effects=effects), seconds


def _compute_margins(classifier: Classifier, X: FeatureMatrix, y_true: IndexArray) -> FloatArray:
    """Return each row's minimum one-vs-one decision value in favor of its actual class."""
    *_, decision_values = classifier.predict_for_validation(X, y_true)
    signs = np.sign(y_true[:, None] - np.arange(classifier.class_count))
    return np.where(signs == 0, np.inf, signs * decision_values).min(axis=1)
