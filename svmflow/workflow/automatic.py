"""The choices that `svmflow new`, `AutoSVC` and `AutoSVR` make, and all the steps in sequence."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from svmflow.config import DEFAULT_CONFIG, Config
from svmflow.data.dataset import Dataset
from svmflow.errors import quote_text
from svmflow.metrics.scores import METRICS, get_default_metric
from svmflow.model.table_model import TableModel
from svmflow.model_selection.results import ModelConfig, SearchResult, SelectionResult
from svmflow.parallel.workers import Workers
from svmflow.splitting.folds import assign_folds, get_max_fold_count
from svmflow.utils.types import Task
from svmflow.workflow.cross_validation import cross_validate
from svmflow.workflow.export import build_table_model
from svmflow.workflow.preprocessing import encode_features, fit_column_weights, scale_features
from svmflow.workflow.training import compute_kernel, solve_dual

_MAX_MAJORITY_FRACTION = 0.85  # Above this, always predicting the majority scores a good accuracy.
_MIN_THRESHOLD_ROWS = 100  # Of the smaller class. With fewer, a tuned threshold is noisy.
_METHOD_KEYS = frozenset(ModelConfig().to_params())
# The learned kernel is scaled so that C is near 1, and its entries are slow to compute again.
LEARNED_PARAMS = {"tune.C": [0.25, 1, 4], "kernel_matrix_mb": 640}

type Log = Callable[[str], None]


def infer_params(train: Dataset, params: Mapping[str, Any], log: Log) -> dict[str, Any]:
    """Choose the task, metric, treatment of imbalance and missing values, and number of folds.

    Parameters
    ----------
    train : Dataset
        The training rows.
    params : dict
        The user's values, by dotted key. They are never overridden.
    log : callable
        Called with a sentence on each choice.

    Returns
    -------
    dict
        `params`, with the chosen values added.
    """
    inferred: dict[str, Any] = {"task": train.task.value, "tune.sigma": "auto"}
    metric = get_default_metric(train.task)
    if np.isnan(train.features.values).any():
        inferred["missing_indicator"] = True
    if train.task is Task.REGRESSION:
        inferred["linear_term"] = True
        if "task" not in params:
            log(f"{quote_text(train.target)} is continuous, so the task is regression.")
    elif (counts := train.count_classes()).max() > _MAX_MAJORITY_FRACTION * counts.sum():
        metric = METRICS["balanced_accuracy"]
        # Balanced weights lower accuracy, and do not help a ranking metric.
        needs_weights = params.get("tune.metric", metric.name) in ("balanced_accuracy", "f1")
        if needs_weights and "class_weight" not in params:
            cause = f"One class is only {counts.min() / counts.sum():.1%} of the rows"
            if _can_tune_threshold(train, params):  # Unlike weights, it leaves the ranking intact.
                inferred["threshold"] = "best"
                log(f"{cause}, so the decision threshold is tuned.")
            else:
                inferred["class_weight"] = "balanced"
                log(f"{cause}, so class weights are balanced.")
    if "tune.metric" not in params:
        inferred["tune.metric"] = metric.name
        log(f"The metric is {metric.label}.")
    METRICS[(inferred | dict(params))["tune.metric"].strip().lower()].validate_targets(
        train.targets
    )
    default_count, max_count = DEFAULT_CONFIG.cv.folds, get_max_fold_count(train)
    if "cv.folds" not in params and max_count < default_count:
        inferred["cv.folds"] = max_count
        log(f"The table is too small for {default_count} folds, so cv.folds is {max_count}.")
    return inferred | dict(params)


def _can_tune_threshold(train: Dataset, params: Mapping[str, Any]) -> bool:
    return bool(
        len(train.classes) == 2
        and train.count_classes().min() >= _MIN_THRESHOLD_ROWS
        and "threshold" not in params
        and params.get("cv.folds", get_max_fold_count(train)) > 0
    )


def tune_params(
    select: Callable[[], SelectionResult],
    search: Callable[[dict[str, Any]], SearchResult],
    log: Log,
    fixed_keys: Collection[str] = (),
) -> dict[str, Any]:
    """Select a model configuration, and then its sigma and C.

    Parameters
    ----------
    select : callable
        Runs `select_model_config`, in memory or as a DVC stage.
    search : callable
        Runs `search_hyperparameters` with the given values applied.
    log : callable
        Called with a sentence on each choice.
    fixed_keys : collection of str, default=()
        Parameters that the user has set. Selection is skipped if they include `scaling`,
        `column_weights`, `kernel` and `loss`, and the search if they include `sigma` and `C`.

    Returns
    -------
    dict
        The chosen values, by key. It is empty if cross-validation is off.
    """
    params: dict[str, Any] = {}
    if not _METHOD_KEYS.issubset(fixed_keys) and (selection := select()).trials:
        params = selection.best_trial.model_config.to_params()
        for line in selection.format_summary():
            log(line)
        if params["kernel"] == "learned" and {"sigma", "C", "tune.C"}.isdisjoint(fixed_keys):
            # Its trial has tried the neighbors of sigma and C, so a grid would add only noise.
            defaults = {
                key: value for key, value in LEARNED_PARAMS.items() if key not in fixed_keys
            }
            log(_describe_choice(params := selection.best_trial.to_params()))
            return params | defaults
    if not {"sigma", "C"}.issubset(fixed_keys) and (best := search(params).summarize_best()):
        params = params | {"sigma": best["sigma"], "C": best["C"]}
        log(_describe_choice(params))
    return params


def _describe_choice(params: Mapping[str, Any]) -> str:
    return f"Chose sigma {params['sigma']:g} and C {params['C']:g}."


def fit_model(
    train: Dataset, config: Config, workers: Workers | None = None
) -> tuple[TableModel, dict[str, float]]:
    """Run the steps from `encode_features` to `build_table_model`, in memory.

    Parameters
    ----------
    train : Dataset
        The training rows, with their groups or times.
    config : Config
        Used as it is: nothing is tuned.
    workers : Workers, optional
        Where the fits run, and where progress is reported.

    Returns
    -------
    model : TableModel
        The model that the pipeline exports from the same rows.
    cv_scores : dict
        The mean scores over the folds. It is empty if cross-validation is off.
    """
    workers = workers or Workers()
    folds = assign_folds(train, config.cv.folds, config.seed)
    encoder, encoded = encode_features(train, config)
    weights, fold_preprocessors = fit_column_weights(
        train, folds, encoder, encoded, config, workers.with_progress_range(0, 0.3)
    )
    preprocessor, scaled = scale_features(encoder, encoded, weights, config)
    solution = solve_dual(
        compute_kernel(scaled, config), scaled, config, workers.with_progress_range(0.3, 0.45)
    )
    out_of_fold = cross_validate(
        train, folds, fold_preprocessors, config, workers.with_progress_range(0.45, 1)
    )
    return build_table_model(train, preprocessor, solution, out_of_fold, config)
