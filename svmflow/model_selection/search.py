"""Cross-validated grid search over sigma and C, which caches each candidate's fold scores."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from svmflow.config import Config
from svmflow.kernels.definitions import Kernel
from svmflow.kernels.factory import build_kernel_matrices, can_share_distances
from svmflow.metrics.scores import METRICS, Predictions, ThresholdKind, get_default_metric
from svmflow.metrics.threshold import select_threshold
from svmflow.model_selection.out_of_fold import compute_predictions
from svmflow.model_selection.results import SearchResult, SelectionResult
from svmflow.model_selection.spec import build_training_spec
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.fitting import FoldPreprocessors, TransformedFold
from svmflow.preprocessing.scaling import compute_median_distance
from svmflow.splitting.folds import SearchSample
from svmflow.svm.formulations import CSvc, EpsilonSvr, TrainingSpec
from svmflow.svm.model import DualSolution
from svmflow.svm.predictors import Classifier, Regressor
from svmflow.svm.training import train_svm
from svmflow.utils.types import FloatArray, TargetArray

# Caps the time that a poor candidate can take. One that reaches it is marked unconverged.
_MAX_ITER_PER_ROW = 500

# Candidates differ by far more than the error of so loose a fit.
COMPARISON_TOL = 0.02

Candidate = tuple[float, float]  # (sigma, C)
# (score, default metric's score, tie-break score, is_unconverged)
_FoldResult = tuple[float, float, float, bool]


@dataclass(frozen=True)
class CandidateEvaluator:
    folds: list[TransformedFold]
    config: Config
    class_count: int
    _cache: dict[tuple[int, Candidate], _FoldResult] = field(default_factory=dict)

    def estimate_sigma(self) -> float:
        """Return the power of two nearest to the median distance between rows."""
        if self.config.kernel == "learned":  # Sigma multiplies the learned bandwidths.
            return 1.0
        train = self.folds[-1].train
        dense_block = train.X[:, : train.X.shape[1] - train.linear_width]
        distance = compute_median_distance(dense_block, Kernel(self.config.kernel).uses_l1)
        return math.ldexp(1, min(max(math.frexp(distance * math.sqrt(0.5))[1], -60), 60))

    def evaluate(
        self, candidates: Sequence[Candidate], workers: Workers, fold_count: int | None = None
    ) -> FloatArray:
        """Return the `_FoldResult` fields, with shape (4, n_candidates, n_folds).

        If `fold_count` is given, only the last folds are used: in a time series they have the most
        training rows.
        """
        fold_indices = range(len(self.folds))[-(fold_count or 0) :]
        if jobs := [
            job for fold_index in fold_indices for job in self._build_jobs(fold_index, candidates)
        ]:
            kernel_entries = max(len(fold.train.y) for fold in self.folds) ** 2
            job_results = workers.map(
                _fit_regularization_paths,
                (self.folds, self.config),
                jobs,
                kernel_entries,
            )
            for (fold_index, _), by_candidate in zip(jobs, job_results, strict=True):
                self._cache.update(
                    {(fold_index, candidate): result for candidate, result in by_candidate.items()}
                )
        results = [
            [self._cache[fold_index, candidate] for fold_index in fold_indices]
            for candidate in candidates
        ]
        return (
            np.array(results, float)
            .reshape(len(candidates), len(fold_indices), 4)
            .transpose(2, 0, 1)
        )

    def _build_jobs(
        self, fold_index: int, candidates: Sequence[Candidate]
    ) -> list[tuple[int, dict[float, list[float]]]]:
        """Return a job per sigma for uncached candidates, or one if the sigmas share distances."""
        paths = defaultdict(list)
        for sigma, C in sorted(
            candidate for candidate in set(candidates) if (fold_index, candidate) not in self._cache
        ):
            paths[sigma].append(C)
        if len(paths) > 1:
            spec = build_training_spec(self.config, self.folds[fold_index].train, *candidates[0])
            if can_share_distances(
                spec.kernel, self.folds[fold_index].train.X, spec.max_stored_megabytes
            ):
                return [(fold_index, dict(paths))]
        return [(fold_index, {sigma: C_values}) for sigma, C_values in paths.items()]


def _fit_regularization_paths(
    context: tuple[list[TransformedFold], Config],
    job: tuple[int, dict[float, list[float]]],
    workers: Workers,
) -> dict[Candidate, _FoldResult]:
    """For each sigma, fit and score increasing values of C with warm starts."""
    (folds, config), (fold_index, paths) = context, job
    build_spec, metric = (
        partial(build_training_spec, config, folds[fold_index].train),
        config.tune.metric,
    )
    fold, specs = (
        folds[fold_index],
        [build_spec(sigma, C_values[0]) for sigma, C_values in paths.items()],
    )
    first_spec, weights = specs[0], np.ones(len(fold.train.y))
    stopping = replace(first_spec.stopping, max_iter=_MAX_ITER_PER_ROW * max(len(weights), 1000))
    kernels = [spec.kernel for spec in specs if spec.kernel]
    matrices = build_kernel_matrices(kernels, fold.train.X, first_spec.max_stored_megabytes)
    results = {}
    for (sigma, C_values), matrix in zip(paths.items(), matrices, strict=True):
        initial_solution = None
        for C_index, C in enumerate(C_values):
            spec = replace(build_spec(sigma, C), stopping=stopping)
            model = train_svm(
                spec, fold.train.X, fold.train.y, weights, workers, initial_solution, matrix
            )
            initial_solution = model.solution
            predictor = (
                Classifier(model) if spec.class_count else Regressor(model, fold.target_scale)
            )
            if isinstance(predictor, Classifier) and METRICS[metric].needs_probabilities:
                predictor = predictor.calibrate_on(fold.X_validation, fold.y_validation)
            predictions = compute_predictions(predictor, fold.X_validation, fold.y_validation)
            if config.threshold_rule.kind is ThresholdKind.BEST and spec.class_count == 2:
                threshold = select_threshold(config.threshold_rule, METRICS[metric], predictions)
                predictions = predictions.apply_threshold(threshold or 0.0)
            results[sigma, C] = (
                *_score_predictions(predictions, metric),
                model.solution.stop_reason is not None,
            )
            if _is_optimal_for_larger_C(spec, model.solution, fold.train.y):
                results |= {(sigma, larger_C): results[sigma, C] for larger_C in C_values[C_index:]}
                break
    return results


def _is_optimal_for_larger_C(spec: TrainingSpec, solution: DualSolution, y: TargetArray) -> bool:
    """With hinge loss C is only an upper bound, so raising an inactive bound changes nothing."""
    formulation = spec.formulation
    if not isinstance(formulation, CSvc | EpsilonSvr) or formulation.loss != "hinge":
        return False
    bounds = formulation.C * spec.apply_class_weights(y, np.ones(len(y)))
    is_free = (
        np.abs(solution.coefficients)
        < 0.999 * bounds[solution.support[solution.support_vector_indices]]
    )
    return solution.stop_reason is None and bool(is_free.all())


def _score_predictions(predictions: Predictions, metric: str) -> tuple[float, float, float]:
    """Return the score, the default metric's score, and a tie-break score.

    Binary label metrics are noisy step functions, so ROC AUC breaks their near-ties.
    """
    score = METRICS[metric].compute(predictions)
    is_binary_label_metric = predictions.class_count == 2 and not METRICS[metric].needs_scores
    tie_break = METRICS["roc_auc"].compute(predictions) if is_binary_label_metric else 0.0
    return (
        score,
        get_default_metric(predictions.task).compute(predictions),
        0 if math.isnan(tie_break) else tie_break,
    )


_MAX_GRID_EXTENSIONS = 6
_C_LIMITS = 1e-3, 1e4
_C_STEP, _LEARNED_C_STEP = 10, 4


def search_hyperparameters(
    sample: SearchSample,
    config: Config,
    workers: Workers | None = None,
    selection: SelectionResult | None = None,
) -> SearchResult:
    """Cross-validate a grid of sigma and C.

    Parameters
    ----------
    sample : SearchSample
        The rows and folds to search on.
    config : Config
        `tune.sigma` and `tune.C` give the grid, which is extended as needed if `tune.sigma` is
        "auto". The result does not depend on `sigma` or `C`.
    workers : Workers, optional
        Where the fits run, and where progress is reported.
    selection : SelectionResult, optional
        From `select_model_config`, on the same sample. If `config` is its best configuration, the
        kernel or weights of each fold are not learned again.

    Returns
    -------
    SearchResult
        Each candidate's fold scores.
    """
    dataset, folds, tune, workers = sample.dataset, sample.folds, config.tune, workers or Workers()
    METRICS[tune.metric].validate_targets(dataset.targets)
    if tune.sigma == "auto":
        config = config.model_copy(update={"tol": max(config.tol, COMPARISON_TOL)})
    preprocessors = (
        selection and selection.get_fold_preprocessors(config)
    ) or FoldPreprocessors.fit(dataset, folds, config, workers.with_progress_range(0, 0.1))
    transformed_folds = TransformedFold.transform_folds(dataset, folds, preprocessors)
    evaluator, C_values = (
        CandidateEvaluator(transformed_folds, config, len(dataset.classes)),
        sorted(set(tune.C)),
    )
    listed_sigmas, has_sigma = (
        None if tune.sigma == "auto" else tune.sigma,
        config.kernel != "linear",
    )

    def evaluate_grid(
        sigmas: list[float], C_values: list[float], start: float, stop: float
    ) -> SearchResult:
        candidates = list(itertools.product(sigmas, C_values))
        results = evaluator.evaluate(candidates, workers.with_progress_range(start, stop))
        results = results.reshape(4, len(sigmas), len(C_values), len(folds))
        # Drop folds without a score, such as those with one class.
        scores, _, tie_breaks, _ = results[..., ~np.isnan(results[0]).any(axis=(0, 1))]
        row_count, is_unconverged = len(dataset.targets), results[3].any(axis=2)
        result = SearchResult(
            sigmas, C_values, tune.metric, row_count, scores, results[1], is_unconverged
        )
        if listed_sigmas:
            return result
        return replace(result, tie_breaks=tie_breaks, has_learned_kernel=config.kernel == "learned")

    if listed_sigmas or not folds:
        return evaluate_grid(
            sorted(set(listed_sigmas or [1]))[: None if has_sigma else 1], C_values, 0.1, 1
        )
    base_sigma = evaluator.estimate_sigma()
    result = evaluate_grid(
        [base_sigma / 2, base_sigma, base_sigma * 2] if has_sigma else [1], C_values, 0.1, 0.6
    )
    C_step = _LEARNED_C_STEP if config.kernel == "learned" else _C_STEP
    for step in range(_MAX_GRID_EXTENSIONS):
        if not result.has_run:
            return result
        result = evaluate_grid(
            *_extend_grid(result, C_step), 0.9 - 0.3 / 2**step, 0.9 - 0.15 / 2**step
        )
    return evaluate_grid(result.sigmas, _refine_C_values(result), 0.9, 1)


def _extend_grid(result: SearchResult, C_step: float) -> tuple[list[float], list[float]]:
    """Return the grid, extended by one step past each boundary that the best candidate is on."""
    sigma_index, C_index = result.best_index
    C_values = _extend_axis(result.C_values, C_index, C_step)
    is_in_limits = [C in result.C_values or _C_LIMITS[0] <= C <= _C_LIMITS[1] for C in C_values]
    return _extend_axis(result.sigmas, sigma_index, 2), list(
        itertools.compress(C_values, is_in_limits)
    )


def _extend_axis(values: list[float], best_index: int, step: float) -> list[float]:
    if len(values) > 1 and best_index == 0:
        return [float(f"{values[0] / step:.12g}"), *values]
    if len(values) > 1 and best_index == len(values) - 1:
        return [*values, float(f"{values[-1] * step:.12g}")]
    return values


def _refine_C_values(result: SearchResult) -> list[float]:
    """Return the C values, with one inserted in each large gap beside the best."""
    C_index = result.best_index[1]
    steps = itertools.pairwise(result.C_values[max(C_index - 1, 0) : C_index + 2])
    return sorted(
        [*result.C_values, *(float(f"{3 * low:.12g}") for low, high in steps if high > 6 * low)]
    )
