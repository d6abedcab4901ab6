"""Baseline models, fitted on the same split and the same information as the SVM."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import dummy, ensemble, linear_model, neighbors, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from svmflow.config import Config
from svmflow.data.dataset import Dataset
from svmflow.evaluation.baseline_features import BaselineFeatures, LabeledRows
from svmflow.evaluation.results import Baseline, Baselines
from svmflow.metrics.scores import METRICS, Predictions
from svmflow.metrics.threshold import select_threshold
from svmflow.model_selection.out_of_fold import concatenate_predictions
from svmflow.splitting.folds import assign_folds, get_max_fold_count, sample_rows
from svmflow.svm.predictors import TargetScale
from svmflow.utils.types import FloatArray, Task

MAX_ROWS = 25_000
MAX_SVM_ROWS = 10_000
_FOLD_COUNT = 3
_DIGITS = 4  # Further digits depend on the processor.
_MIN_PROBABILITY = 5e-5  # A probability rounded to 0 would dominate the log loss.
_MAX_TUNING_ROWS = 3000
_TFIDF_ALPHAS = (1.0, 0.1, 0.01)  # Of the logistic loss. The squared loss takes ten times as much.
_TFIDF_TOLERANCE = 1e-14  # So that the processor does not affect the first `_DIGITS` digits.
_FOREST, _BOOSTING = "Random forest", "Gradient boosting"


# OpenMP gains little here, and is many times slower on a loaded machine.
@threadpool_limits.wrap(1)
def run_baselines(
    train: Dataset,
    test: Dataset,
    config: Config,
    on_timed: Callable[[str, float], None] = lambda name, seconds: None,
) -> Baselines:
    """Fit scikit-learn's standard models on the same split, and predict the test rows.

    Parameters
    ----------
    train, test : Dataset
        The two partitions.
    config : Config
        The baselines get the SVM's `class_weight`, `threshold`, `target_transform`,
        `missing_indicator` and `tune.metric`. The tree models get missing values unimputed.
    on_timed : callable, optional
        Called with each model's name and seconds. Timings are not reproducible, so are not stored.

    Returns
    -------
    Baselines
        Each model's predictions.
    """
    notes = _describe_row_limits(len(train.targets), len(test.targets))
    test = test.take(np.arange(min(len(test.targets), MAX_ROWS)))
    sample = sample_rows(train, MAX_ROWS, config.seed)
    features = BaselineFeatures.fit(train, test, sample, config)
    estimators = _build_estimators(train, config, features.categorical_mask.tolist())
    scaled, (tree_train, tree_test) = features.build_scaled(), features.build_ordinal()
    # Boosting is the strongest baseline, and fast enough to use all training rows.
    inputs = {_FOREST: (tree_train.take(sample), tree_test), _BOOSTING: (tree_train, tree_test)}
    models = []
    for name, estimator in estimators.items():
        started = time.perf_counter()
        predictions = _predict_test_rows(estimator, *inputs.get(name, scaled), config)
        models.append(Baseline(name, predictions))
        on_timed(models[-1].display_name, time.perf_counter() - started)
    if features.has_text:
        started = time.perf_counter()
        models.append(_run_tfidf_baseline(*features.build_sparse(), config))
        on_timed(models[-1].display_name, time.perf_counter() - started)
    importances = np.bincount(features.source_columns, estimators[_FOREST].feature_importances_)
    return Baselines(models, importances.astype(float).round(_DIGITS), notes)


def _run_tfidf_baseline(train: LabeledRows, test: LabeledRows, config: Config) -> Baseline:
    """Fit a linear model with a cross-validated penalty, since the default underfits TF-IDF."""
    if train.dataset.task is Task.REGRESSION:
        name, metric = "TF-IDF + ridge regression", METRICS["rmse"]
        candidates = [linear_model.Ridge(10 * alpha) for alpha in _TFIDF_ALPHAS]
    else:
        name, metric = "TF-IDF + logistic regression", METRICS["log_loss"]
        estimator = linear_model.LogisticRegression(
            solver="newton-cg", class_weight=config.class_weight
        )
        candidates = [clone(estimator).set_params(alpha=alpha) for alpha in _TFIDF_ALPHAS]
    sample = train.take(sample_rows(train.dataset, _MAX_TUNING_ROWS, config.seed))
    best = candidates[1]
    if get_max_fold_count(sample.dataset) >= 2:
        best = min(
            candidates,
            key=lambda candidate: metric.compute(_predict_out_of_fold(candidate, sample, config)),
        )
    best.set_params(tol=_TFIDF_TOLERANCE)
    return Baseline(name, _predict_test_rows(best, train, test, config))


def _build_estimators(train: Dataset, config: Config, is_categorical: list[bool]) -> dict[str, Any]:
    """Return the unfitted baselines by name. The first makes a constant prediction."""
    seeded, weighted = {"random_state": config.seed}, {"class_weight": config.class_weight}
    is_regression = train.task is Task.REGRESSION
    # Early stopping uses a random validation split, which would leak across groups.
    can_stop_early = not len(train.group_indices) and (
        is_regression or train.count_classes().min() > 20
    )
    boosting = seeded | {
        "early_stopping": "auto" if can_stop_early else False,
        "categorical_features": is_categorical,
    }
    if is_regression:
        strategy = "mean" if config.tune.metric in ("rmse", "r2") else "median"
        estimators = {
            f"The {strategy}": dummy.DummyRegressor(strategy=strategy),
            "Ridge regression": linear_model.Ridge(),
            # The conventional third of the features per split, which is three times faster.
            _FOREST: ensemble.RandomForestRegressor(max_features=1 / 3, **seeded),
            _BOOSTING: ensemble.HistGradientBoostingRegressor(**boosting),
            "5 nearest neighbours": neighbors.KNeighborsRegressor(),
            'scikit-learn SVR(gamma="scale")': svm.SVR(),
        }
    else:
        estimators = {
            "Majority class": dummy.DummyClassifier(strategy="prior"),
            "Logistic regression": linear_model.LogisticRegression(max_iter=1000, **weighted),
            _FOREST: ensemble.RandomForestClassifier(**seeded, **weighted),
            _BOOSTING: ensemble.HistGradientBoostingClassifier(**boosting, **weighted),
            "5 nearest neighbours": neighbors.KNeighborsClassifier(),
            'scikit-learn SVC(gamma="scale")': svm.SVC(**weighted),
        }
    # scikit-learn's SVC has no probabilities.
    if len(train.targets) > MAX_SVM_ROWS or METRICS[config.tune.metric].needs_probabilities:
        estimators.popitem()
    return estimators


def _predict_test_rows(
    estimator: Any, train: LabeledRows, test: LabeledRows, config: Config
) -> Predictions:
    """Fit `estimator` and predict `test`, with a decision threshold tuned for it."""
    predictions = _fit_and_predict(estimator, train, test, config)
    is_dummy = isinstance(estimator, dummy.DummyClassifier)
    if config.threshold_rule.is_margin or predictions.class_count != 2 or is_dummy:
        return predictions
    out_of_fold = _predict_out_of_fold(estimator, train, config)
    threshold = select_threshold(config.threshold_rule, METRICS[config.tune.metric], out_of_fold)
    return predictions if threshold is None else predictions.apply_threshold(threshold)


def _predict_out_of_fold(estimator: Any, train: LabeledRows, config: Config) -> Predictions:
    fold_count = min(_FOLD_COUNT, get_max_fold_count(train.dataset))
    return concatenate_predictions(
        [
            _fit_and_predict(
                clone(estimator),
                train.take(fold.training_indices),
                train.take(fold.validation_indices),
                config,
            )
            for fold in assign_folds(train.dataset, fold_count, config.seed)
        ]
    )


def _fit_and_predict(
    estimator: Any, train: LabeledRows, test: LabeledRows, config: Config
) -> Predictions:
    dataset, y_true = train.dataset, test.dataset.targets
    is_dummy = isinstance(estimator, dummy.DummyRegressor)
    scale = TargetScale.from_targets(
        dataset.targets, "none" if is_dummy else config.target_transform
    )
    if hasattr(estimator, "n_neighbors"):
        estimator.set_params(n_neighbors=min(5, len(dataset.targets)))
    if dataset.task is Task.CLASSIFICATION and np.count_nonzero(dataset.count_classes()) == 1:
        estimator = dummy.DummyClassifier()  # Most estimators reject a single-class fold.
    if is_forest := hasattr(estimator, "n_estimators"):
        estimator.set_params(n_jobs=-1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        estimator.fit(train.X, scale.transform(dataset.targets))
    if is_forest:
        estimator.set_params(n_jobs=1)  # The order of a threaded sum is not reproducible.
    if dataset.task is Task.REGRESSION:
        y_pred = scale.clip(scale.inverse_transform(estimator.predict(test.X).round(_DIGITS)))
        return Predictions(y_true, y_pred, 0)
    return _predict_classes(estimator, test)


def _predict_classes(estimator: Any, test: LabeledRows) -> Predictions:
    y_true, class_count = test.dataset.targets, len(test.dataset.classes)

    def align_outputs(outputs: FloatArray, absent_value: float) -> FloatArray:
        aligned = np.full((len(y_true), class_count), absent_value)
        aligned[:, estimator.classes_] = (
            np.outer(outputs, [-1, 1]) if outputs.ndim == 1 else outputs
        )
        return aligned

    probabilities = None
    if hasattr(estimator, "predict_proba"):
        scores = align_outputs(estimator.predict_proba(test.X), 0.0)
        probabilities = scores.round(_DIGITS).clip(_MIN_PROBABILITY)
    # Decision values rank better than probabilities, which round to ties near 0.
    if probabilities is None or (class_count == 2 and hasattr(estimator, "decision_function")):
        scores = align_outputs(estimator.decision_function(test.X), -1e9)
    rounded = scores.round(_DIGITS) + 0.0  # No negative zero.
    return Predictions(y_true, scores.argmax(axis=1), class_count, rounded, probabilities)


def _describe_row_limits(train_count: int, test_count: int) -> list[str]:
    notes = {
        f"scikit-learn's SVM is skipped above {MAX_SVM_ROWS:,} training rows: "
        "its fit time is quadratic in the row count.": train_count > MAX_SVM_ROWS,
        f"Gradient boosting is fitted on all {train_count:,} training rows, and the other "
        f"baselines on {MAX_ROWS:,}.": train_count > MAX_ROWS,
        f"All models are compared on {MAX_ROWS:,} of the {test_count:,} test rows.": (
            test_count > MAX_ROWS
        ),
    }
    return [note for note, applies in notes.items() if applies]
