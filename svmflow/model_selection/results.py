"""Results of model selection and grid search. Plotting reads these, so no solver is imported."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from svmflow.config import Config, KernelChoice, Scaling, TargetTransform, Weighting
from svmflow.metrics.scores import METRICS, get_default_metric
from svmflow.preprocessing.fitting import FoldPreprocessors, get_preprocessing_key
from svmflow.svm.model import Loss
from svmflow.utils.types import BoolArray, FloatArray

LEARNED_CANDIDATE = 1.0, 1.0  # The sigma and C that a kernel is learned for.

_TIE_STANDARD_ERRORS = 2
_MAX_TIE_MARGIN = 0.01  # A larger score difference is never a tie, whatever its variance.
_PLATEAU_TOLERANCE = 0.005  # Relative to the loss.
_ENHANCEMENT_LABELS = {
    ("scaling", "robust"): "robust scaling",
    ("column_weights", "learned"): "learned column weights",
    ("kernel", "laplace"): "the Laplace kernel",
    ("kernel", "learned"): "a learned kernel",
    ("loss", "squared_hinge"): "the squared loss",
    ("target_transform", "log"): "a log-transformed target",
}


@dataclass(frozen=True)
class ModelConfig:
    """The parameters that model selection chooses. Fields are keys of params.yaml."""

    scaling: Scaling = "standard"
    column_weights: Weighting = "none"
    kernel: KernelChoice = "rbf"
    loss: Loss = "hinge"
    epsilon: float | None = None  # None for classification, as is `target_transform`.
    target_transform: TargetTransform | None = None

    @classmethod
    def from_config(cls, config: Config, class_count: int) -> ModelConfig:
        common = cls(config.scaling, config.column_weights, config.kernel, config.loss)
        if class_count:
            return common
        return replace(common, epsilon=config.epsilon, target_transform=config.target_transform)

    def to_params(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def describe_enhancements(self) -> dict[str, str]:
        """Return a description of each non-default value, by parameter name."""
        return {
            name: _ENHANCEMENT_LABELS[name, value]
            for name, value in vars(self).items()
            if (name, value) in _ENHANCEMENT_LABELS
        }


@dataclass(frozen=True)
class Trial:
    """A configuration's cross-validation scores at its best sigma and C."""

    model_config: ModelConfig
    sigma: float
    C: float
    scores: FloatArray  # Shape (n_folds,), as is `tie_breaks`.
    tie_breaks: FloatArray

    @property
    def score(self) -> float:
        return float(self.scores.mean())

    def to_params(self) -> dict[str, Any]:
        return self.model_config.to_params() | {"sigma": self.sigma, "C": self.C}


@dataclass(frozen=True)
class SelectionResult:
    """The trials of model selection."""

    metric: str
    trials: list[Trial]  # The default configuration is first. Empty if cv.folds is 0.
    fold_preprocessors: FoldPreprocessors | None = None  # Of the best trial.

    @property
    def best_trial(self) -> Trial:
        scores = np.array([trial.scores for trial in self.trials])
        tie_breaks = np.array([trial.tie_breaks for trial in self.trials])
        best = select_best_index(METRICS[self.metric].sign * scores, tie_breaks)
        # Two classes' labels score noisily, and tuning sigma and C on the folds fits that noise.
        # The learned kernel has seen no validation row, so it wins a tie.
        kernels = [trial.model_config.kernel for trial in self.trials]
        if "learned" in kernels and kernels[best] != "learned" and tie_breaks.any():
            learned = kernels.index("learned")
            if not is_significant_gain(self.metric, scores, tie_breaks, learned, best):
                best = learned
        return self.trials[best]

    def get_fold_preprocessors(self, config: Config) -> FoldPreprocessors | None:
        """Return those of the best trial, unless `config` would fit others."""
        if not self.trials:
            return None
        selected = config.model_copy(update=self.best_trial.model_config.to_params())
        is_equal = get_preprocessing_key(selected) == get_preprocessing_key(config)
        return self.fold_preprocessors if is_equal else None

    def format_summary(self) -> list[str]:
        metric, best_trial, default_trial = METRICS[self.metric], self.best_trial, self.trials[0]
        if not (enhancements := best_trial.model_config.describe_enhancements()):
            return [f"The default scored best of {len(self.trials)} model configurations."]
        *others, last = enhancements.values()
        return [
            f"Selected {', '.join(others)}{' and ' if others else ''}{last}: CV {metric.label} "
            f"{metric.format_value(best_trial.score)}, against "
            f"{metric.format_value(default_trial.score)} for the default configuration. "
            + (
                "Both scores are optimistic (selection bias)."
                if metric.sign * best_trial.score >= metric.sign * default_trial.score
                else "That difference is not significant, so ROC AUC or the preference for the "
                "learned kernel decided."
            )
        ]


def select_best_index(scores: FloatArray, tie_breaks: FloatArray | None) -> int:
    """Return the index of the best row of `scores`, of shape (n_candidates, n_folds).

    Greater is better. Candidates that are not significantly worse than the best are ranked by
    `tie_breaks`, if given. Among equal candidates, the first is selected.
    """
    means = scores.mean(axis=1).round(10)
    best = int(means.argmax())
    if tie_breaks is None or scores.shape[1] < 3:
        return best
    standard_errors = (scores - scores[best]).std(axis=1, ddof=1) / np.sqrt(scores.shape[1])
    tied = np.flatnonzero(
        means >= means[best] - np.minimum(_TIE_STANDARD_ERRORS * standard_errors, _MAX_TIE_MARGIN)
    )
    return int(max(tied, key=lambda index: (tie_breaks[index].mean().round(10), means[index])))


def compute_smooth_loss(metric: str, scores: FloatArray, tie_breaks: FloatArray) -> FloatArray:
    """Sum the loss over folds (the last axis), adding the tie-break to smooth label metrics."""
    losses = 1 - scores if METRICS[metric].greater_is_better else scores
    return np.nansum(losses + (1 - tie_breaks) * tie_breaks.any(), axis=-1)


def is_significant_gain(
    metric: str, scores: FloatArray, tie_breaks: FloatArray, incumbent: Any, challenger: Any
) -> bool:
    """Return whether the smooth loss at the index `challenger` is clearly the lower of the two."""
    losses = compute_smooth_loss(metric, scores[..., None], tie_breaks[..., None])
    gains = losses[incumbent] - losses[challenger]
    if len(gains) < 2:
        return bool(gains.sum() > 0)
    return bool(gains.mean() > _TIE_STANDARD_ERRORS * gains.std(ddof=1) / math.sqrt(len(gains)))


@dataclass(frozen=True)
class SearchResult:
    """The cross-validation scores of a grid search."""

    sigmas: list[float]
    C_values: list[float]
    metric: str
    row_count: int
    scores: FloatArray  # Shape (n_sigmas, n_C_values, n_folds). n_folds is 0 if cv.folds is.
    default_metric_scores: FloatArray  # Accuracy, or RMSE.
    is_unconverged: BoolArray  # Shape (n_sigmas, n_C_values): a fit reached the iteration limit.
    tie_breaks: FloatArray | None = None  # Same shape as `scores`. None if tune.sigma is a list.
    selection: SelectionResult | None = None  # Model selection on the same folds.
    better_trial: Trial | None = None  # Its best trial, if another configuration beats this grid.
    has_learned_kernel: bool = False  # Then only a significant gain moves the best from its center.

    @property
    def has_run(self) -> bool:
        return self.scores.size > 0

    @property
    def mean_scores(self) -> FloatArray:
        return self.scores.mean(axis=2)

    @cached_property
    def best_index(self) -> tuple[int, int]:
        """The (sigma, C) indices of the best candidate. Ties go to smaller C, then larger sigma."""
        grid_indices = sorted(
            np.ndindex(self.mean_scores.shape),
            key=lambda grid_index: (grid_index[1], -grid_index[0]),
        )
        best, interior = (
            self._select_best(grid_indices),
            [
                grid_index
                for grid_index in grid_indices
                if not self._describe_boundaries(grid_index)
            ],
        )
        if self.tie_breaks is None or not interior:
            return best
        sigma, C = LEARNED_CANDIDATE
        if self.has_learned_kernel and sigma in self.sigmas and C in self.C_values:
            center = self.sigmas.index(sigma), self.C_values.index(C)
            if not is_significant_gain(self.metric, self.scores, self.tie_breaks, center, best):
                return center
        # On a plateau, prefer an interior point, or the grid would keep extending into slow fits.
        best_interior, losses = (
            self._select_best(interior),
            compute_smooth_loss(self.metric, self.scores, self.tie_breaks),
        )
        is_plateau = losses[best_interior] <= losses[best] * (1 + _PLATEAU_TOLERANCE)
        return best_interior if self._describe_boundaries(best) and is_plateau else best

    def _select_best(self, grid_indices: list[tuple[int, ...]]) -> tuple[int, int]:
        coordinates = tuple(np.transpose(grid_indices))
        tie_breaks = None if self.tie_breaks is None else self.tie_breaks[coordinates]
        sigma_index, C_index = grid_indices[
            select_best_index(METRICS[self.metric].sign * self.scores[coordinates], tie_breaks)
        ]
        return sigma_index, C_index

    def is_decided_by_tie_break(self) -> bool:
        return self.best_score != replace(self, tie_breaks=None).best_score

    def with_selection(self, selection: SelectionResult, model_config: ModelConfig) -> SearchResult:
        """Return this result, which is for `model_config`, with the model selection attached."""
        if not (self.has_run and selection.trials):
            return self
        best_trial, grid_index = selection.best_trial, self.best_index
        tie_breaks = (
            best_trial.tie_breaks if self.tie_breaks is None else self.tie_breaks[grid_index]
        )
        grid_trial = Trial(
            model_config,
            self.sigmas[grid_index[0]],
            self.C_values[grid_index[1]],
            self.scores[grid_index],
            tie_breaks,
        )
        is_beaten = SelectionResult(self.metric, [grid_trial, best_trial]).best_trial is best_trial
        is_better_config = is_beaten and best_trial.model_config != model_config
        return replace(
            self,
            selection=replace(selection, fold_preprocessors=None),
            better_trial=best_trial if is_better_config else None,
        )

    def format_summary(self) -> str:
        metric = METRICS[self.metric]
        return (
            f"The best grid search candidate has CV {metric.label} "
            f"{metric.format_value(self.best_score)} on {self.row_count:,} rows, "
            "which is optimistic. If params.yaml has other values, apply it with:"
        )

    def summarize_best(self) -> dict[str, float]:
        if not self.has_run:
            return {}
        sigma_index, C_index = self.best_index
        default_metric = get_default_metric(METRICS[self.metric].task)
        return {
            "sigma": self.sigmas[sigma_index],
            "C": self.C_values[C_index],
            f"cv_{default_metric.name}": float(
                self.default_metric_scores[sigma_index, C_index].mean()
            ),
            f"cv_{self.metric}": self.best_score,
        }

    @property
    def best_score(self) -> float:
        return float(self.mean_scores[self.best_index])

    def to_table(self) -> list[tuple[object, ...]]:
        grid_indices = np.ndindex(self.is_unconverged.shape) if self.has_run else ()
        return [("sigma", "C", self.metric, "std")] + [
            (
                self.sigmas[sigma_index],
                self.C_values[C_index],
                round(fold_scores.mean(), 6),
                round(fold_scores.std(), 6),
            )
            for sigma_index, C_index in grid_indices
            for fold_scores in [self.scores[sigma_index, C_index]]
        ]

    def format_command(self) -> str:
        best = self.summarize_best()
        return _format_experiment_command({"sigma": best["sigma"], "C": best["C"]})

    def _describe_boundaries(self, grid_index: tuple[int, ...]) -> list[str]:
        return [
            f"tune.{name} {'below' if index == 0 else 'above'} {values[index]:g}"
            for name, values, index in zip(
                ("sigma", "C"), (self.sigmas, self.C_values), grid_index, strict=True
            )
            if len(values) > 1 and index in (0, len(values) - 1)
        ]

    def get_warnings(self) -> list[str]:
        boundaries = self._describe_boundaries(self.best_index)
        warnings = (
            [f"The best candidate is on the grid boundary: try {' and '.join(boundaries)}."]
            if boundaries
            else []
        )
        if count := int(self.is_unconverged.sum()):
            warnings.append(
                f"{count} candidate(s) reached the iteration limit, "
                "so their scores are approximate."
            )
        if better_trial := self.better_trial:
            metric = METRICS[self.metric]
            warnings.append(
                f"Another configuration scored {metric.format_value(better_trial.score)} "
                "on the same folds, which is better but also optimistic: "
                f"{_format_experiment_command(better_trial.to_params() | {'tune.sigma': 'auto'})}"
            )
        return warnings


def _format_experiment_command(parameters: dict[str, Any]) -> str:
    settings = [
        f"-S {name}={value if isinstance(value, str) else format(value, '.12g')}"
        for name, value in parameters.items()
    ]
    return " ".join(["dvc exp run", *settings])
