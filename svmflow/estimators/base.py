"""The base class of the five estimators.

`LibsvmLayout` gives a solution the shapes and signs that scikit-learn inherits from LIBSVM.
"""

import copy
import inspect
import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, csr_matrix, issparse, spmatrix
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from svmflow.estimators.docstrings import fill_method_docstring
from svmflow.estimators.validation import (
    PARAMETER_NAMES,
    build_kernel,
    validate_parameter,
    validate_prediction_data,
    validate_sample_weight,
    validate_training_data,
)
from svmflow.parallel.threads import count_available_cores, limit_threads
from svmflow.parallel.workers import Workers, open_workers
from svmflow.solver.problem import StoppingCriteria
from svmflow.svm.formulations import Formulation, TrainingSpec
from svmflow.svm.model import DualSolution, SupportVectorModel
from svmflow.svm.multiclass import get_class_pairs, infer_class_count
from svmflow.svm.training import train_svm
from svmflow.utils.progress import show_progress
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray, is_sparse

KernelArgument = str | Callable[[Any, Any], Any]

_CONVERGENCE_HINTS = {
    "steps": "Raise max_iter or tol, lower C, or scale the features.",
    "time": "Raise max_time or tol.",
    "rounding": "Scale the features, lower C, or raise tol.",
    "margin": "Raise nu.",
}


class BaseSVM(BaseEstimator, ABC):
    """Base class of the five estimators: validation, training and the fitted attributes."""

    _model: SupportVectorModel

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store the constructor's arguments unchanged, as `get_params` and `clone` require."""
        for name, value in arguments.items():
            if name in PARAMETER_NAMES:
                setattr(self, name, value)

    def _validate_parameters(self) -> None:
        """Validate the parameters that differ from their defaults, to keep small fits fast."""
        for name, default in _get_defaults(type(self).__init__).items():
            if (value := getattr(self, name, default)) is not default:
                validate_parameter(self, name, value)

    @abstractmethod
    def _build_formulation(self) -> Formulation: ...

    @abstractmethod
    def _validate_targets(
        self, y: Any, sample_weight: FloatArray
    ) -> tuple[NDArray[Any], dict[str, Any]]:
        """Return the validated `y` and the fitted attributes that it determines."""

    def _train(
        self,
        spec: TrainingSpec,
        X: FeatureMatrix,
        y: NDArray[Any],
        sample_weight: FloatArray,
        workers: Workers,
        fitted_attributes: dict[str, Any],
    ) -> SupportVectorModel:
        can_warm_start = self.warm_start and all(
            np.array_equal(getattr(self, name, None), fitted_attributes.get(name))  # type: ignore[arg-type]
            for name in ("shape_fit_", "classes_")
        )
        initial_solution = self._model.solution if can_warm_start else None
        return train_svm(spec, X, y, sample_weight, workers, initial_solution)

    @fill_method_docstring
    def fit(self, X: ArrayLike, y: Any, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model by solving the SVM dual problem.

        Parameters
        ----------
        {X}
        y : array-like of shape (n_samples,)
            Class labels for a classifier, or target values for a regressor.
        {sample_weight}

        Returns
        -------
        self : object
            The fitted estimator.
        """
        self._validate_parameters()
        max_iter = None if self.max_iter == -1 else int(self.max_iter)
        stopping = StoppingCriteria(
            float(self.tol), max_iter, time.time() + (self.max_time or math.inf)
        )
        X_checked = validate_training_data(self, X, y)
        weights = validate_sample_weight(sample_weight, X_checked)
        targets, fitted_attributes = self._validate_targets(y, weights)
        if len(targets) != len(weights):
            check_consistent_length(X_checked, targets)
        has_callable_kernel = callable(self.kernel)
        fitted_attributes["shape_fit_"] = (
            getattr(X, "shape", X_checked.shape[:1]) if has_callable_kernel else X_checked.shape
        )
        fitted_attributes["_X_train"] = copy.copy(X) if has_callable_kernel else None
        kernel = build_kernel(self, X_checked)
        spec = TrainingSpec(
            self._build_formulation(), kernel, stopping=stopping, device=self.device
        )

        with (
            self._limit_threads(),
            show_progress("fit", is_visible=bool(self.verbose)) as progress,
            open_workers(self.scheduler, progress) as workers,
        ):
            model = self._train(spec, X_checked, targets, weights, workers, fitted_attributes)

        # Set last, so that a failed fit leaves the previous model intact.
        for name, value in fitted_attributes.items():
            setattr(self, name, value)
        self._set_fitted_attributes(
            model, X_checked, targets, csr_matrix if isinstance(X, spmatrix) else csr_array
        )
        if (stop_reason := model.solution.stop_reason) is not None:
            cause = model.solution.format_warning(model.tol)
            message = f"svmflow: {cause} {_CONVERGENCE_HINTS[stop_reason]}"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    @property
    def coef_(self) -> Any:
        """The feature weights of a linear kernel, with a row per decision function."""
        if self.kernel != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        check_is_fitted(self, "support_")
        coefficients: Any = get_libsvm_sign(self._model.solution) * (
            self._model.build_coefficient_matrix() @ self._model.support_vectors
        )
        if issparse(coefficients):
            coefficients = type(self.dual_coef_)(coefficients)
            coefficients.sort_indices()
        # Each access recomputes the array, so a write to it would be lost.
        (coefficients.data if issparse(coefficients) else coefficients).flags.writeable = False
        return coefficients

    @property
    def support_vectors_(self) -> Any:
        """The support vectors, built on access so that a pickle stores them once."""
        check_is_fitted(self, "support_")
        model = self._model
        if model.kernel.is_precomputed:
            return np.empty((0, 0))
        vectors = model.support_vectors[np.searchsorted(model.solution.support, self.support_)]
        return type(self.dual_coef_)(vectors) if is_sparse(vectors) else vectors

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = True
        return tags

    def _compute_decision_values(self, X: ArrayLike) -> FloatArray:
        X_checked = validate_prediction_data(self, X)
        with self._limit_threads():
            return self._get_model().compute_decision_values(X_checked)

    def _get_model(self) -> SupportVectorModel:
        """Return the fitted model on `device`, which may have been set after the fit."""
        if self._model.device != self.device:
            self._validate_parameters()
            self._model = self._model.to_device(self.device)
        return self._model

    def _limit_threads(self) -> AbstractContextManager[None]:
        is_relative = self.n_jobs is not None and self.n_jobs < 0
        return limit_threads(
            max(count_available_cores() + 1 + self.n_jobs, 1) if is_relative else self.n_jobs
        )

    def _set_fitted_attributes(
        self, model: SupportVectorModel, X: FeatureMatrix, y: NDArray[Any], sparse_type: Any
    ) -> None:
        has_classes, solution = hasattr(self, "classes_"), model.solution
        layout = LibsvmLayout.from_solution(solution, y if has_classes else None)
        self._model = model
        self.support_, self.n_support_ = layout.support, layout.support_counts
        dual_coef = layout.dual_coefficients
        self.dual_coef_ = sparse_type(dual_coef) if is_sparse(X) else dual_coef
        self.intercept_ = layout.intercepts
        self.n_iter_ = (
            solution.iteration_counts if has_classes else int(solution.iteration_counts[0])
        )
        self.kkt_gap_, self.objective_ = (
            float(solution.kkt_gaps.max()),
            float(solution.objectives.sum()),
        )
        self.fit_status_ = int(solution.stop_reason is not None)


@cache
def _get_defaults(constructor: Callable[..., None]) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in inspect.signature(constructor).parameters.items()
    }


@dataclass(frozen=True)
class LibsvmLayout:
    support: NDArray[np.int32]  # Sorted by class.
    support_counts: NDArray[np.int32]
    dual_coefficients: FloatArray  # For each support vector, a row per class other than its own.
    intercepts: FloatArray

    @classmethod
    def from_solution(cls, solution: DualSolution, y: IndexArray | None) -> "LibsvmLayout":
        """Convert `solution`. If `y` is None, all support vectors count as one class."""
        class_count = infer_class_count(len(solution.biases))
        support_classes = (
            np.zeros(len(solution.support), np.int64) if y is None else y[solution.support]
        )
        order = np.argsort(support_classes, kind="stable")
        first_classes, second_classes = (
            classes[solution.output_indices] for classes in get_class_pairs(class_count)
        )
        coefficient_rows = np.where(
            support_classes[solution.support_vector_indices] == first_classes,
            second_classes - 1,
            first_classes,
        )
        dual_coef = np.zeros((class_count - 1, len(support_classes)))
        dual_coef[coefficient_rows, solution.support_vector_indices] = (
            get_libsvm_sign(solution) * solution.coefficients
        )
        return cls(
            solution.support[order].astype(np.int32),
            np.bincount(support_classes, minlength=1 if y is None else class_count).astype(
                np.int32
            ),
            dual_coef[:, order],
            get_libsvm_sign(solution) * solution.biases,
        )


def get_libsvm_sign(solution: DualSolution) -> float:
    """Return -1 with several class pairs, where LIBSVM is positive for the first class."""
    return 1.0 if len(solution.biases) == 1 else -1.0
