"""SVR and NuSVR, which predict continuous targets."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils import assert_all_finite, column_or_1d

from svmflow.estimators.base import BaseSVM, KernelArgument
from svmflow.estimators.docstrings import fill_class_docstring, fill_method_docstring
from svmflow.kernels.definitions import Device
from svmflow.svm.formulations import (
    MAX_BOUND,
    EpsilonSvr,
    Formulation,
    NuSvr,
)
from svmflow.svm.model import Loss
from svmflow.utils.types import FloatArray


class _BaseSVR(RegressorMixin, BaseSVM):
    @fill_method_docstring
    def predict(self, X: ArrayLike) -> FloatArray:
        """Predict the target value of each sample.

        Parameters
        ----------
        {X}

        Returns
        -------
        y_pred : ndarray of shape (n_samples,)
            Predictions in the unit of the training `y`.
        """
        return self._compute_decision_values(X)[:, 0]

    def _validate_targets(
        self, y: Any, sample_weight: FloatArray
    ) -> tuple[FloatArray, dict[str, Any]]:
        targets = column_or_1d(y, dtype=np.float64, warn=True)
        assert_all_finite(targets, input_name="y")
        if np.abs(targets).max(initial=0) > MAX_BOUND:
            raise ValueError(f"y contains magnitudes above {MAX_BOUND:g}. Scale it.")
        return targets, {}


@fill_class_docstring
class SVR(_BaseSVR):
    """Epsilon-support vector regression, compatible with `sklearn.svm.SVR`.

    Only residuals larger than `epsilon` have a loss. `C`, `epsilon` and `tol` depend on the
    scale of `y`, and kernels on that of the features, so standardize both first.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    See Also
    --------
    NuSVR : Derives `epsilon` from the fraction of support vectors.
    AutoSVR : Preprocesses a raw table and selects the hyperparameters.

    Examples
    --------
    >>> from svmflow import SVR
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> model = SVR(kernel='linear', C=10).fit(X, [1, 3, 5, 7, 9, 11])
    >>> model.predict([[2.5]]).round(1).tolist()
    [6.0]
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
        epsilon: float = 0.1,
        kernel: KernelArgument = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        tol: float = 1e-3,
        cache_size: float = 200,
        verbose: bool = False,
        max_iter: int = -1,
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
        return EpsilonSvr(float(self.C), float(self.epsilon), self.loss)


@fill_class_docstring
class NuSVR(_BaseSVR):
    """Nu-support vector regression, compatible with `sklearn.svm.NuSVR`.

    `nu` replaces the `epsilon` of `SVR`: the solver finds the width of the tube.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    See Also
    --------
    SVR : The same model, with a fixed `epsilon`.

    Examples
    --------
    >>> from svmflow import NuSVR
    >>> X = [[0.0], [1.0], [2.0], [3.0], [4.0], [5.0]]
    >>> model = NuSVR(kernel='linear', C=10).fit(X, [1, 3, 5, 7, 9, 11])
    >>> model.predict([[2.5]]).round(1).tolist()
    [6.0]
    """

    def __init__(
        self,
        *,
        C: float = 1.0,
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
        return NuSvr(float(self.C), float(self.nu))
