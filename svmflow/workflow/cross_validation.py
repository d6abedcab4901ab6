"""Predict held-out rows: those of each fold, and those of each alternative split."""

from dataclasses import replace

import numpy as np

from svmflow.config import Config
from svmflow.data.dataset import Dataset, TransformedData
from svmflow.evaluation.results import ScenarioResult, ScenarioResults
from svmflow.metrics.scores import METRICS, Predictions
from svmflow.model_selection.out_of_fold import OutOfFoldResults, compute_predictions
from svmflow.model_selection.spec import build_training_spec
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.fitting import FoldPreprocessors, TransformedFold
from svmflow.preprocessing.preprocessor import Preprocessor
from svmflow.splitting.folds import AlternativeSplit
from svmflow.svm.calibration import Calibration, fit_calibration
from svmflow.svm.folds import Fold
from svmflow.svm.model import SupportVectorModel
from svmflow.svm.predictors import Classifier, Regressor
from svmflow.svm.training import train_svm
from svmflow.utils.types import FloatArray


def cross_validate(
    dataset: Dataset,
    folds: list[Fold],
    fold_preprocessors: FoldPreprocessors,
    config: Config,
    workers: Workers | None = None,
) -> OutOfFoldResults:
    """Predict each fold's validation rows, and calibrate probabilities on those predictions.

    Parameters
    ----------
    dataset : Dataset
        The training rows.
    folds : list of Fold
        The cross-validation folds.
    fold_preprocessors : FoldPreprocessors
        From `fit_column_weights`.
    config : Config
        The hyperparameters of every fold's model.
    workers : Workers, optional
        Where the fits run, and where progress is reported.

    Returns
    -------
    OutOfFoldResults
        The out-of-fold predictions. There are none without folds.
    """
    preprocessors, workers = fold_preprocessors.preprocessors, workers or Workers()
    if not folds:
        return OutOfFoldResults([], [], None, None)
    tasks = list(zip(folds, preprocessors, strict=True))
    needs_probabilities = METRICS[config.tune.metric].needs_probabilities
    context = dataset, config, needs_probabilities
    kernel_entries = max(len(fold.training_indices) for fold in folds) ** 2
    results = workers.map(_predict_fold, context, tasks, kernel_entries)
    by_fold, decisions, warnings, models = zip(*results, strict=True)
    calibration = None
    if dataset.classes:
        labels = np.concatenate([batch.y_true for batch in by_fold])
        calibration = fit_calibration(np.concatenate(decisions), labels, np.ones(len(labels)))
    if needs_probabilities:
        by_fold = tuple(
            replace(
                by_fold[index],
                probabilities=Classifier(
                    models[index], _fit_nested_calibration(by_fold, decisions, index)
                ).predict_probabilities(
                    preprocessor.transform(dataset.features.take(fold.validation_indices))
                ),
            )
            for index, (fold, preprocessor) in enumerate(tasks)
        )
    return OutOfFoldResults(folds, list(by_fold), calibration, next(filter(None, warnings), None))


def _fit_nested_calibration(
    by_fold: tuple[Predictions, ...], decisions: tuple[FloatArray, ...], fold_index: int
) -> Calibration:
    """Calibrate on the other folds, so that the fold's log loss is not optimistic."""
    indices = [index for index in range(len(by_fold)) if index != fold_index] or [fold_index]
    labels = np.concatenate([by_fold[index].y_true for index in indices])
    other_decisions = np.concatenate([decisions[index] for index in indices])
    return fit_calibration(other_decisions, labels, np.ones(len(labels)))


def _predict_fold(
    shared: tuple[Dataset, Config, bool], task: tuple[Fold, Preprocessor], workers: Workers
) -> tuple[Predictions, FloatArray | None, str | None, SupportVectorModel | None]:
    """Return predictions, decision values to calibrate, a solver warning and any needed model."""
    dataset, config, needs_model = shared
    fold = TransformedFold.from_preprocessor(dataset, *task)
    model = _train_svm(fold.train, config, workers)
    X, actual = fold.X_validation, fold.y_validation
    warning = model.solution.format_warning(model.tol)
    if not dataset.classes:
        regressor = Regressor(model, fold.target_scale)
        return compute_predictions(regressor, X, actual, workers), None, warning, None
    predicted, scores, decisions = Classifier(model).predict_for_validation(X, actual, workers)
    predictions = Predictions(actual, predicted, len(dataset.classes), scores)
    return predictions, decisions, warning, model if needs_model else None


def _train_svm(train: TransformedData, config: Config, workers: Workers) -> SupportVectorModel:
    spec = build_training_spec(config, train, config.sigma, config.C)
    return train_svm(spec, train.X, train.y, np.ones(len(train.y)), workers)


def predict_scenarios(
    splits: list[AlternativeSplit],
    preprocessors: FoldPreprocessors,
    config: Config,
    workers: Workers | None = None,
    calibration: Calibration | None = None,
) -> ScenarioResults:
    """Return each split's test predictions, from a model with the run's settings."""
    results, workers = [], workers or Workers()
    for split, preprocessor in zip(splits, preprocessors.preprocessors, strict=True):
        test = split.test
        fold = TransformedFold.from_datasets(split.train, test, preprocessor)
        svm = _train_svm(fold.train, config, workers)
        model = Classifier(svm, calibration) if test.classes else Regressor(svm, fold.target_scale)
        predictions = compute_predictions(model, fold.X_validation, test.targets, workers)
        results.append(ScenarioResult(split.scenario, split.label, predictions, test.group_indices))
    return ScenarioResults(results)
