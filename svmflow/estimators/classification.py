"""SVC and NuSVC. Their probabilities are calibrated on out-of-fold decision values."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import assert_all_finite, check_random_state, column_or_1d, compute_class_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from svmflow.estimators.base import BaseSVM, KernelArgument
from svmflow.estimators.docstrings import fill_class_docstring, fill_method_docstring
from svmflow.estimators.validation import validate_prediction_data
from svmflow.kernels.definitions import Device
from svmflow.parallel.workers import Workers
from svmflow.svm.calibration import Calibration, fit_calibration
from svmflow.svm.folds import Fold, make_stratified_folds
from svmflow.svm.formulations import (
    CSvc,
    Formulation,
    NuSvc,
    TrainingSpec,
    compute_balanced_weights,
)
from svmflow.svm.model import Loss, SupportVectorModel
from svmflow.svm.multiclass import MAX_CLASSES
from svmflow.svm.predictors import Classifier
from svmflow.svm.training import train_svm
from svmflow.utils.math import log
from svmflow.utils.types import FeatureMatrix, FloatArray, IndexArray

_CALIBRATION_FOLDS = 5


class _BaseSVC(ClassifierMixin, BaseSVM):
    @fill_method_docstring
    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Compute the decision values of each sample.

        Parameters
        ----------
        {X}

        Returns
        -------
        decision_values : ndarray of shape (n_samples,) or (n_samples, n_columns)
            With two classes, one value per sample, positive for `classes_[1]`. Otherwise a
            column per class if decision_function_shape='ovr', or a column per pair of classes,
            positive for the pair's first class, if it is 'ovo'.
        """
        if self.decision_function_shape == "ovr" and len(getattr(self, "classes_", ())) > 2:
            return self._apply_classifier(Classifier.compute_scores, X)
        decision_values = self._compute_decision_values(X)
        # With several pairs, LIBSVM's values are positive for the first class.
        return decision_values[:, 0] if len(self.classes_) == 2 else -decision_values

    @fill_method_docstring
    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class of each sample by one-vs-one voting.

        Parameters
        ----------
        {X}

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            Labels from `classes_`.
        """
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'")
        class_indices = self._apply_classifier(Classifier.predict_labels, X)
        return self.classes_[class_indices]

    def _has_probabilities(self) -> bool:
        if isinstance(self.probability, str) or not self.probability:
            raise AttributeError("predict_proba is not available when probability=False")
        return True

    @available_if(_has_probabilities)
    @fill_method_docstring
    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Estimate class probabilities. Requires probability=True at the time of `fit`.

        Parameters
        ----------
        {X}

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            Columns follow `classes_`. The most probable class can differ from `predict`.
        """
        if hasattr(self, "classes_") and self._calibration is None:
            raise NotFittedError(
                "predict_proba is not available when fitted with probability=False"
            )
        return self._apply_classifier(Classifier.predict_probabilities, X)

    @available_if(_has_probabilities)
    @fill_method_docstring
    def predict_log_proba(self, X: ArrayLike) -> FloatArray:
        """Estimate log probabilities. Requires probability=True at the time of `fit`.

        Parameters
        ----------
        {X}

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            Natural logarithm of `predict_proba`.
        """
        return log(self.predict_proba(X))

    def _apply_classifier(
        self, method: Callable[[Classifier, FeatureMatrix], Any], X: ArrayLike
    ) -> Any:
        X_checked = validate_prediction_data(self, X)
        with self._limit_threads():
            classifier = Classifier(self._get_model(), self._calibration, self.break_ties)
            return method(classifier, X_checked)

    def _validate_targets(
        self, y: Any, sample_weight: FloatArray
    ) -> tuple[IndexArray, dict[str, Any]]:
        if not _is_plain_label_array(y):
            y = column_or_1d(y, warn=True)
            assert_all_finite(y, input_name="y")
            check_classification_targets(y)
        classes = np.unique(y)
        class_indices = np.searchsorted(classes, y)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise ValueError(
                f"y must contain 2 to {MAX_CLASSES} classes; got {len(classes)} class(es)"
            )
        if isinstance(self.class_weight, dict):
            class_weights = compute_class_weight(self.class_weight, classes=classes, y=y)
        else:
            class_weights = (
                compute_balanced_weights(class_indices)
                if self.class_weight
                else np.ones(len(classes))
            )
        if not (np.isfinite(class_weights) & (class_weights >= 0)).all():
            raise ValueError("class_weight must contain finite, non-negative numbers")
        return class_indices, {"classes_": classes, "class_weight_": class_weights}

    def _validate_class_totals(self, class_totals: FloatArray) -> None:
        if np.count_nonzero(class_totals) < 2:
            raise ValueError(
                "sample_weight and class_weight give fewer than two classes a weight above zero"
            )

    def _train(
        self,
        spec: TrainingSpec,
        X: FeatureMatrix,
        y: IndexArray,
        sample_weight: FloatArray,
        workers: Workers,
        fitted_attributes: dict[str, Any],
    ) -> SupportVectorModel:
        class_weights = fitted_attributes["class_weight_"]
        self._validate_class_totals(class_weights * np.bincount(y, sample_weight))
        spec = replace(spec, class_count=len(class_weights), class_weights=tuple(class_weights))
        model = super()._train(spec, X, y, sample_weight, workers, fitted_attributes)
        calibration = None
        if hasattr(self, "predict_proba"):
            calibration = self._calibrate(spec, X, y, sample_weight, workers)
            if model.solution.stop_reason is None and time.time() > spec.stopping.deadline:
                message = "svmflow: max_time stopped calibration early; probabilities are inexact."
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        fitted_attributes["_calibration"] = calibration
        fitted_attributes["probA_"] = -calibration.slopes if calibration else np.empty(0)
        fitted_attributes["probB_"] = calibration.intercepts if calibration else np.empty(0)
        return model

    def _calibrate(
        self,
        spec: TrainingSpec,
        X: FeatureMatrix,
        class_indices: IndexArray,
        sample_weight: FloatArray,
        workers: Workers,
    ) -> Calibration:
        row_indices = np.flatnonzero(spec.apply_class_weights(class_indices, sample_weight))
        fold_count = min(_CALIBRATION_FOLDS, int(np.bincount(class_indices[row_indices]).max()))
        if fold_count < 2:  # No sample can be held out, so calibrate on the class priors alone.
            return fit_calibration(
                np.zeros((len(row_indices), class_indices.max() + 1)),
                class_indices[row_indices],
                sample_weight[row_indices],
            )
        seed = check_random_state(self.random_state or 0).randint(2**31)
        folds = [
            Fold(row_indices[fold.training_indices], row_indices[fold.validation_indices])
            for fold in make_stratified_folds(class_indices[row_indices], fold_count, seed)
        ]
        return calibrate_out_of_fold(spec, X, class_indices, sample_weight, folds, workers)


def _is_plain_label_array(y: Any) -> bool:
    """Return whether `y` can skip scikit-learn's checks, which cost more than a small fit."""
    is_integer_vector = (
        type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iub" and len(y) > 0
    )
    return is_integer_vector and 2 * (int(y.max()) - int(y.min()) + 1) <= len(y)


@fill_class_docstring
class SVC(_BaseSVC):
    """C-support vector classification, compatible with `sklearn.svm.SVC`.

    Fits one maximum-margin classifier per pair of classes, on dense or sparse input.
    Kernels depend on the scale of the features, so standardize them first.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    See Also
    --------
    NuSVC : The same model, regularized by the fraction of support vectors.
    AutoSVC : Preprocesses a raw table and selects the hyperparameters.

    Examples
    --------
    >>> from svmflow import SVC
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> model = SVC(C=10).fit(X, ['low', 'low', 'low', 'high', 'high', 'high'])
    >>> model.predict([[0.5], [4.5]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: KernelArgument = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        loss: Loss = "hinge",
        sigma: float | None = None,
        warm_start: bool = False,
        max_time: float | None = None,
        n_jobs: int | None = None,
        scheduler: str | None = None,
        device: Device = "cpu",
    ) -> None:
        self._store_parameters(locals())

    def _build_formulation(self) -> Formulation:
        return CSvc(float(self.C), self.loss)


@fill_class_docstring
class NuSVC(_BaseSVC):
    """Nu-support vector classification, compatible with `sklearn.svm.NuSVC`.

    `nu` replaces the `C` of `SVC`. Class imbalance limits it: if `nu` is infeasible, `fit`
    raises a ValueError that gives the largest feasible value.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    See Also
    --------
    SVC : The same model, regularized by `C`.

    Examples
    --------
    >>> from svmflow import NuSVC
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> model = NuSVC(nu=0.5).fit(X, ['low', 'low', 'low', 'high', 'high', 'high'])
    >>> model.predict([[0.5], [4.5]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: KernelArgument = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool | str = False,
        tol: float = 1e-3,
        cache_size: float = 200,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = False,
        random_state: Any = None,
        sigma: float | None = None,
        warm_start: bool = False,
        max_time: float | None = None,
        n_jobs: int | None = None,
        scheduler: str | None = None,
        device: Device = "cpu",
    ) -> None:
        self._store_parameters(locals())

    def _build_formulation(self) -> Formulation:
        return NuSvc(float(self.nu))

    def _validate_class_totals(self, class_totals: FloatArray) -> None:
        super()._validate_class_totals(class_totals)
        if self.nu > (max_nu := NuSvc.compute_max_nu(class_totals)) * (1 + 1e-12):
            # Round down, so that the reported nu is feasible.
            scale = 10 ** (3 - math.floor(math.log10(max_nu)))
            raise ValueError(
                f"specified nu is infeasible: with classes of these sizes and weights, the largest "
                f"feasible nu is {math.floor(max_nu * scale * (1 + 1e-13)) / scale:g}; "
                f"got {self.nu:g}"
            )


def calibrate_out_of_fold(
    spec: TrainingSpec,
    X: FeatureMatrix,
    y: IndexArray,
    sample_weight: FloatArray,
    folds: list[Fold],
    workers: Workers,
) -> Calibration:
    decision_values = workers.map(
        _compute_fold_decisions, (spec, X, y, sample_weight), folds, len(y) ** 2
    )
    row_indices = np.concatenate([fold.validation_indices for fold in folds])
    return fit_calibration(
        np.concatenate(decision_values), y[row_indices], sample_weight[row_indices]
    )


def _compute_fold_decisions(
    shared: tuple[TrainingSpec, FeatureMatrix, IndexArray, FloatArray], fold: Fold, workers: Workers
) -> FloatArray:
    spec, X, y, sample_weight = shared
    if spec.kernel.is_precomputed:  # X is a kernel matrix, with a column per row.
        X = X[:, fold.training_indices]
    train_indices = fold.training_indices
    model = train_svm(
        spec, X[train_indices], y[train_indices], sample_weight[train_indices], workers
    )
    return Classifier(model).predict_for_validation(
        X[fold.validation_indices], y[fold.validation_indices], workers
    )[2]
