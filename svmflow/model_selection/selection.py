"""Select a model configuration by cross-validation: the default against the learned kernel."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from svmflow.config import DEFAULT_CONFIG, Config
from svmflow.metrics.scores import METRICS
from svmflow.model_selection.results import (
    LEARNED_CANDIDATE,
    ModelConfig,
    SelectionResult,
    Trial,
    compute_smooth_loss,
    is_significant_gain,
)
from svmflow.model_selection.search import COMPARISON_TOL, Candidate, CandidateEvaluator
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.fitting import FoldPreprocessors, TransformedFold
from svmflow.splitting.folds import SearchSample
from svmflow.utils.types import FloatArray, Task

_LEARNED = ModelConfig(kernel="learned", loss="squared_hinge")
_WEIGHTED = ModelConfig("robust", "learned", "laplace", "squared_hinge")  # Where that cannot be.
# The learned kernel raises `kernel_matrix_mb`, which must not invalidate the selection.
_TRIAL_PARAMS = {"tol": COMPARISON_TOL, "kernel_matrix_mb": DEFAULT_CONFIG.kernel_matrix_mb}
_DEFAULT_EPSILON, _NARROW_EPSILON = 0.1, 0.01
# From the initial sigma by factors of 2, and from C = 1 by factors of 4. A large C is slow to fit.
_MIN_STEPS, _MAX_STEPS = (-5, -5), (5, 2)
# Each step of the local search is scored on this many validation rows, or on this many folds.
_LOCAL_SEARCH_ROWS, _LOCAL_SEARCH_FOLDS = 1000, 2
_MIN_RELATIVE_GAIN = 0.01
_MIN_LOG_SKEWNESS = 0.25  # The log corrects right skew, so it is not tried on other targets.


def select_model_config(
    sample: SearchSample,
    config: Config,
    workers: Workers | None = None,
    fixed_keys: Collection[str] = (),
) -> SelectionResult:
    """Compare the default with the learned kernel, and with a log target, by cross-validation.

    With `pca` or another fixed kernel, learned column weights replace the learned kernel.

    Parameters
    ----------
    sample : SearchSample
        The rows and folds to compare on.
    config : Config
        The result does not depend on its values of the parameters that are selected.
    workers : Workers, optional
        Where the fits run, and where progress is reported.
    fixed_keys : collection of str, default=()
        Parameters that keep their values in `config` in every trial.

    Returns
    -------
    SelectionResult
        Each configuration's fold scores. It has no trials if there are no folds.
    """
    dataset, metric, workers = sample.dataset, config.tune.metric, workers or Workers()
    METRICS[metric].validate_targets(dataset.targets)
    if not sample.folds:
        return SelectionResult(metric, [])
    fixed = {key: getattr(config, key) for key in vars(ModelConfig()) if key in fixed_keys}
    can_learn_kernel = not config.pca and fixed.get("kernel", "learned") == "learned"
    default, enhanced = ModelConfig(), _LEARNED if can_learn_kernel else _WEIGHTED
    if dataset.task is Task.REGRESSION:
        default = replace(default, epsilon=_DEFAULT_EPSILON, target_transform="none")
        enhanced = replace(enhanced, epsilon=_NARROW_EPSILON, target_transform="none")
    default, enhanced = replace(default, **fixed), replace(enhanced, **fixed)
    fitted: dict[ModelConfig, FoldPreprocessors] = {}
    run_trial = partial(_run_trial, sample, config, fitted)
    trials = [run_trial(default, workers.with_progress_range(0, 0.15))]
    if not trials[0].scores.size:
        return SelectionResult(metric, [])
    if enhanced != default:
        trials.append(run_trial(enhanced, workers.with_progress_range(0.15, 0.65)))
    can_take_log = dataset.task is Task.REGRESSION and not sample.has_negative_targets
    if can_take_log and "target_transform" not in fixed and _is_right_skewed(dataset.targets):
        # The default is quick to fit, so it screens the log for the other.
        for trial, span in zip(trials[:2], [(0.65, 0.7), (0.7, 1)], strict=False):
            log_config = replace(trial.model_config, target_transform="log")
            log_workers, candidate = workers.with_progress_range(*span), (trial.sigma, trial.C)
            trials.append(run_trial(log_config, log_workers, candidate))
            if SelectionResult(metric, [trial, trials[-1]]).best_trial is trial:
                break
    best_trial = SelectionResult(metric, trials).best_trial
    return SelectionResult(metric, trials, fitted[best_trial.model_config])


def _run_trial(
    sample: SearchSample,
    config: Config,
    fitted: dict[ModelConfig, FoldPreprocessors],
    model_config: ModelConfig,
    workers: Workers,
    candidate: Candidate | None = None,
) -> Trial:
    """Score `model_config` on all folds: at `candidate`, or else after a local search.

    The folds' preprocessors are added to `fitted`.
    """
    config = config.model_copy(update=model_config.to_params() | _TRIAL_PARAMS)
    fitted[model_config] = FoldPreprocessors.fit(
        sample.dataset, sample.folds, config, workers.with_progress_range(0, 0.6)
    )
    folds = TransformedFold.transform_folds(sample.dataset, sample.folds, fitted[model_config])
    evaluator = CandidateEvaluator(folds, config, len(sample.dataset.classes))
    candidates = [candidate or _run_local_search(evaluator, workers.with_progress_range(0.6, 0.6))]
    if config.kernel == "learned" and not candidate:
        candidates.insert(0, LEARNED_CANDIDATE)
    scores, _, tie_breaks, _ = evaluator.evaluate(candidates, workers.with_progress_range(0.8, 1))
    has_score = ~np.isnan(scores).any(axis=0)  # A fold with one class may have no score.
    scores, tie_breaks = scores[:, has_score], tie_breaks[:, has_score]
    index = -1 if is_significant_gain(config.tune.metric, scores, tie_breaks, 0, -1) else 0
    return Trial(model_config, *candidates[index], scores[index], tie_breaks[index])


def _is_right_skewed(targets: FloatArray) -> bool:
    z_scores = (targets - targets.mean()) / (targets.std() or 1.0)
    return bool(np.mean(z_scores * z_scores * z_scores) > _MIN_LOG_SKEWNESS)


def _run_local_search(evaluator: CandidateEvaluator, workers: Workers) -> Candidate:
    """Move to the best neighbor until the gain is negligible, scoring on few folds."""
    base_sigma, point = evaluator.estimate_sigma(), np.zeros(2, np.int64)
    fold_count = math.ceil(_LOCAL_SEARCH_ROWS / len(evaluator.folds[-1].y_validation))
    steps = [(0, 0), (1, 0), (0, -1), (-1, 0), (0, 1)]
    if evaluator.config.kernel != "learned":  # A wider kernel needs a larger C.
        steps += [(1, 1), (-1, -1)]
    while True:
        neighbors = [
            item for item in point + steps if (item == item.clip(_MIN_STEPS, _MAX_STEPS)).all()
        ]
        candidates = [
            (math.ldexp(base_sigma, int(sigma_step)), math.ldexp(1, 2 * int(C_step)))
            for sigma_step, C_step in neighbors
        ]
        scores, _, tie_breaks, _ = evaluator.evaluate(
            candidates, workers, min(fold_count, _LOCAL_SEARCH_FOLDS)
        )
        losses = compute_smooth_loss(evaluator.config.tune.metric, scores, tie_breaks)
        point = neighbors[best_index := int(losses.argmin())]
        if losses[best_index] >= losses[0] * (1 - _MIN_RELATIVE_GAIN):
            return candidates[best_index]
