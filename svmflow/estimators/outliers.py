"""OneClassSVM, which detects outliers."""

import math
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import OutlierMixin

from svmflow.estimators.base import BaseSVM, KernelArgument
from svmflow.estimators.docstrings import fill_class_docstring, fill_method_docstring
from svmflow.kernels.definitions import Device
from svmflow.parallel.workers import Workers
from svmflow.svm.formulations import Formulation, OneClass, TrainingSpec
from svmflow.svm.model import SupportVectorModel
from svmflow.utils.types import FeatureMatrix, FloatArray

_MAX_RESCALED_SUM = 100  # From this sum of coefficients on, `tol` is absolute, as in LIBSVM.


@fill_class_docstring
class OneClassSVM(OutlierMixin, BaseSVM):
    """Unsupervised outlier detection, compatible with `sklearn.svm.OneClassSVM`.

    Estimates a region that excludes about a fraction `nu` of the training samples.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}
    offset_ : ndarray of shape (1,)
        Threshold on `score_samples` between outliers and inliers. Equals `-intercept_`.

    See Also
    --------
    SVC : Classification, for outliers that have labels.

    Examples
    --------
    >>> from svmflow import OneClassSVM
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> model = OneClassSVM(nu=0.1, gamma=0.02).fit(X)
    >>> model.predict([[2.5], [30.0]]).tolist()
    [1, -1]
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
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
        sigma: float | None = None,
        warm_start: bool = False,
        max_time: float | None = None,
        n_jobs: int | None = None,
        scheduler: str | None = None,
        device: Device = "cpu",
    ) -> None:
        self._store_parameters(locals())

    def _build_formulation(self) -> Formulation:
        return OneClass(float(self.nu))

    def _train(
        self,
        spec: TrainingSpec,
        X: FeatureMatrix,
        y: FloatArray,
        sample_weight: FloatArray,
        workers: Workers,
        fitted_attributes: dict[str, Any],
    ) -> SupportVectorModel:
        """Scale `tol` with the sum of the coefficients, `nu * sum(sample_weight)`, if small.

        Decision values are proportional to the sum, so any feasible point would meet a fixed `tol`.
        """
        coefficient_sum = float(self.nu * sample_weight.sum())
        min_sum = min(max(len(sample_weight) / 10, 1), _MAX_RESCALED_SUM)
        # A power of two, so that a coefficient at its bound is exactly at it in both scales.
        scale = min(math.ldexp(0.5, math.frexp(coefficient_sum / min_sum)[1]), 1.0)
        model = super()._train(spec, X, y, sample_weight / scale, workers, fitted_attributes)
        biases = model.solution.biases
        if coefficient_sum < sample_weight[sample_weight > 0].min():
            # No coefficient reaches its bound, so no training row is an outlier. The support
            # vectors lie within `tol` of the boundary, and this puts them on its inner side.
            biases = biases + np.minimum(model.tol, np.abs(biases) / 2)
        solution = replace(
            model.solution,
            coefficients=model.solution.coefficients * scale,
            biases=biases * scale,
            objectives=model.solution.objectives * scale**2,
            kkt_gaps=model.solution.kkt_gaps * scale,
        )
        return replace(model, solution=solution, tol=model.tol * scale)

    @fill_method_docstring
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the boundary of the region that contains most training samples.

        Parameters
        ----------
        {X}
        y : None
            Ignored.
        {sample_weight}

        Returns
        -------
        self : object
            The fitted estimator.
        """
        super().fit(X, None, sample_weight)
        self.offset_ = -self.intercept_
        return self

    @fill_method_docstring
    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Compute the signed decision value of each sample.

        Parameters
        ----------
        {X}

        Returns
        -------
        decision_values : ndarray of shape (n_samples,)
            Positive for an inlier and negative for an outlier.
        """
        return self._compute_decision_values(X)[:, 0]

    @fill_method_docstring
    def score_samples(self, X: ArrayLike) -> FloatArray:
        """Compute each sample's weighted kernel sum over the support vectors.

        Parameters
        ----------
        {X}

        Returns
        -------
        scores : ndarray of shape (n_samples,)
            `decision_function(X) + offset_`. A lower score is more anomalous.
        """
        return self.decision_function(X) + self.offset_

    @fill_method_docstring
    def predict(self, X: ArrayLike) -> NDArray[np.intp]:
        """Classify each sample as an inlier or an outlier.

        Parameters
        ----------
        {X}

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            +1 for an inlier and -1 for an outlier.
        """
        return np.where(self.decision_function(X) > 0, 1, -1).astype(np.intp)

    def _validate_targets(
        self, y: Any, sample_weight: FloatArray
    ) -> tuple[FloatArray, dict[str, Any]]:
        return np.zeros(len(sample_weight)), {}
