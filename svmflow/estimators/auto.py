"""`AutoSVC`, `AutoSVR` and `load_model`: from a raw table to a tuned model, in memory."""

import math
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted
lazy from sklearn.metrics import accuracy_score, r2_score

from svmflow.data.columns import get_input_names, match_names
from svmflow.errors import InputError
from svmflow.io.target import has_target
from svmflow.kernels.definitions import Device
from svmflow.model.files import read_model, write_model
from svmflow.model.inference import InferenceData, read_rows, read_targets
from svmflow.model.table_model import TableModel
from svmflow.parallel.threads import limit_threads
from svmflow.utils.types import FloatArray, TargetArray, Task
lazy from svmflow.estimators.auto_training import ARGUMENT_NAMES, fit_table
lazy from svmflow.estimators.notebook import render_summary
lazy from svmflow.inspection.explainer import explain_rows
lazy from svmflow.io.header import Header

_ARRAY_COLUMN_NAME = re.compile(r"x[0-9]+")
_PACKAGE_DIRECTORY = str(Path(__file__).parent)

_PARAMETERS = """\
    metric : str, default="auto"
        The score to select by. For classes: "accuracy", "balanced_accuracy", "f1", "roc_auc",
        "average_precision" or "log_loss". For regression: "rmse", "mae", "r2", "mape" or "rmsle".
        "auto" is RMSE, accuracy or, with class imbalance, balanced accuracy.
    drop, numeric, categorical, text : list of str, default=None
        Columns to leave out, or to read as that type whatever is inferred.
    missing_values : list of str, default=None
        More cell values to read as missing. "invalid" stands for every cell that does not parse.
    features : dict, default=None
        Derived features, as expressions over the columns: ``{"room_size": "log(area / rooms)"}``.
    group : str, default="auto"
        A column whose rows stay in one fold, such as a patient id. "auto" detects it, and "none"
        treats the rows as independent.
    time : str, default="auto"
        A column that orders a time series, so that each fold is validated on its future. "auto"
        detects it, and "none" ignores time.
    params : dict, default=None
        Values to use instead of choosing them, by the dotted keys of params.yaml, such as
        ``{"kernel": "rbf", "cv.folds": 3}``. They take precedence over the other arguments, and
        their lists may name columns that `X` lacks.
    device : {"cpu", "cuda"}, default="cpu"
        Where kernel products are computed.
    random_state : int, default=42
        The seed of the folds and of the search's sample.
    n_jobs : int, default=None
        The number of threads. None uses every core. The result does not depend on it.
    verbose : bool, default=False
        Whether to print each choice, and show progress.

    Attributes
    ----------
    params_ : dict
        The values that the model was trained with, by the dotted keys of params.yaml.
    cv_scores_ : dict
        Cross-validation scores by metric. They are optimistic, since the same rows chose `params_`.
    notes_ : list of str
        How each column was read, how the folds were made, and what was chosen.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The columns of `X` or, after `load_model`, those that the model reads.
    n_features_in_ : int
        The number of those columns."""


class _AutoSVM(BaseEstimator):
    _task: ClassVar[Task]

    def __init__(
        self,
        *,
        metric: str = "auto",
        drop: Iterable[str] | None = None,
        numeric: Iterable[str] | None = None,
        categorical: Iterable[str] | None = None,
        text: Iterable[str] | None = None,
        missing_values: Iterable[str] | None = None,
        features: Mapping[str, str] | None = None,
        group: str = "auto",
        time: str = "auto",
        params: Mapping[str, Any] | None = None,
        device: Device = "cpu",
        random_state: int = 42,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.metric = metric
        self.drop = drop
        self.numeric = numeric
        self.categorical = categorical
        self.text = text
        self.missing_values = missing_values
        self.features = features
        self.group = group
        self.time = time
        self.params = params
        self.device = device
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: Any, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Infer the columns' types, tune by cross-validation, and train on all rows.

        Parameters
        ----------
        X : DataFrame or ndarray of shape (n_samples, n_features)
            Raw columns, in pandas or Polars: numbers, categories, text, dates, missing values.
        y : array-like of shape (n_samples,)
            The target. Rows where it is missing are left out.
        groups : array-like of shape (n_samples,), default=None
            A label for each row. Rows with one label stay in one fold.

        Returns
        -------
        self
            The fitted estimator.
        """
        frame = _to_frame(X) if _is_array(X) else X
        arguments = self.get_params(deep=False)
        params = {
            key: arguments[name]
            for key, name in ARGUMENT_NAMES.items()
            if arguments.get(name) is not None and (name != "metric" or self.metric != "auto")
        }
        params |= _remove_absent_columns(self.params or {}, frame) | {"task": self._task}
        with limit_threads(self.n_jobs):
            result = fit_table(frame, y, groups, params, self.verbose)
        for message in result.warnings:
            warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
        self._set_model(result.model, list(map(str, frame.columns)), result.labels)
        self.params_, self.notes_ = result.params, result.notes
        return self

    def explain(self, X: Any) -> pd.DataFrame:
        """Attribute each row's decision to the columns, as Shapley values.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.

        Returns
        -------
        DataFrame of shape (n_samples, 3 + n_columns)
            The columns of `svmflow explain`: `row`, `predicted`, `baseline`, and a value for each
            feature. The baseline and the values sum to the prediction or, of two classes, to the
            decision value in favor of `positive_class_`. With more classes they sum to the
            decision value of the label against the runner-up.
        """
        rows = self._read_rows(X)
        if self.model_.training is None:
            raise InputError("a model of format 1 has no background rows to explain against.")
        names = Header(0, ["row", "predicted", "baseline", *self.model_.feature_names]).names
        with limit_threads(self.n_jobs):
            batches = [
                explain_rows(self.model_, rows.get_features(batch)) for batch in rows.iter_batches()
            ]
        if not batches:
            return pd.DataFrame(columns=names)
        values = [np.column_stack([batch.baselines, batch.shap_values]) for batch in batches]
        table = pd.DataFrame(np.concatenate(values), columns=names[2:])
        predicted = np.concatenate([batch.y_pred for batch in batches])
        table.insert(0, "predicted", self._decode(predicted))
        table.insert(0, "row", table.index)
        return table.set_axis(X.index) if isinstance(X, pd.DataFrame) else table

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the target.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows. Columns are matched by name, and others are ignored.

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`, or values in the target's own units.
        """
        return self._decode(self._predict_encoded(X))

    def is_out_of_range(self, X: Any) -> NDArray[np.bool_]:
        """Flag the rows that lie outside the training range, where predictions are extrapolated.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The column `out_of_range` of `svmflow predict`.
        """
        features = self._read_rows(X).get_features()
        return self.model_.is_out_of_range(features)

    def warm_up(self) -> None:
        """Import and compile all that `predict` can need, so that no later call waits for it."""
        check_is_fitted(self)
        self.model_.svm.warm_up()
        empty_row = dict.fromkeys(self.feature_names_in_)
        with warnings.catch_warnings(action="ignore"):  # Empty rows look like data drift.
            for rows in [empty_row], [empty_row] * 2:
                self.predict(rows)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file, which `load_model` and `svmflow predict` read.

        Parameters
        ----------
        path : str or path-like
            The file to write. It holds training rows, so it is as private as the data.
        """
        check_is_fitted(self)
        write_model(Path(path), self.model_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        tags.input_tags.dict = True
        return tags

    def _repr_html_(self) -> str | None:
        return render_summary(self) if hasattr(self, "model_") else None

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, str]:
        bundle = {"text/plain": repr(self), "text/html": self._repr_html_()}
        return {mime_type: text for mime_type, text in bundle.items() if text}

    def _set_model(self, model: TableModel, names: list[str], labels: NDArray[Any]) -> None:
        self.model_, self._labels = model, labels
        self.feature_names_in_, self.n_features_in_ = np.array(names, object), len(names)
        scores = model.training.cv_scores if model.training else {}
        self.cv_scores_ = {name: score for name, score in scores.items() if not math.isnan(score)}

    def _decode(self, predicted: TargetArray) -> NDArray[Any]:
        return self._labels[predicted] if self._task is Task.CLASSIFICATION else predicted

    def _read_rows(self, X: Any) -> InferenceData:
        check_is_fitted(self)
        if self.model_.svm.device != self.device:  # As after `set_params(device=...)`.
            self.model_ = replace(self.model_, svm=self.model_.svm.to_device(self.device))
        # An array has no names, so it is safe only for a model that was fitted on one.
        if _is_array(X) and all(map(_ARRAY_COLUMN_NAME.fullmatch, self.feature_names_in_)):
            X = _to_frame(X)
            has_all_names = f"x{self.n_features_in_ - 1}" == self.feature_names_in_[-1]
            if has_all_names and X.shape[1] != self.n_features_in_:
                raise InputError(f"X has {X.shape[1]} columns, not {self.n_features_in_}.")
        rows = read_rows(self.model_, X)
        for messages in rows.collect_diagnostics():
            for message in messages:
                warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
        return rows

    def _predict_encoded(self, X: Any) -> TargetArray:
        features = self._read_rows(X).get_features()
        with limit_threads(self.n_jobs):
            return self.model_.predict(features)

    def _compute_score(self, metric: Any, X: Any, y: Any, sample_weight: Any) -> float:
        predicted, actual = self._predict_encoded(X), read_targets(self.model_, y)
        if len(actual) != len(predicted):
            raise InputError(f"X has {len(predicted):,} rows, but y has {len(actual):,}.")
        is_labeled = has_target(actual)
        weights = None if sample_weight is None else np.asarray(sample_weight)[is_labeled]
        return float(metric(actual[is_labeled], predicted[is_labeled], sample_weight=weights))


class AutoSVC(ClassifierMixin, _AutoSVM):
    __doc__ = f"""A support vector classifier for raw tables, which tunes itself.

    It makes the choices of `svmflow new`, with no DVC and no files: each column's type, folds that
    respect groups and time, class weights, the scaling, the column weights, the kernel, the loss,
    sigma and C.

    Parameters
    ----------
{_PARAMETERS}
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    positive_class_ : label or None
        Of two classes, the one that precision, recall and `threshold` refer to. Set it with
        ``params={{"data.positive": ...}}``. None with more classes.

    See Also
    --------
    AutoSVR : The same for regression.
    SVC : The plain classifier, for numeric arrays.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> AutoSVC().fit(X, y).predict(X[:2])
    array([0, 0])
    """

    _task = Task.CLASSIFICATION

    @property
    def classes_(self) -> NDArray[Any]:
        return self._labels[self._get_sorted_indices()]

    @property
    def positive_class_(self) -> Any:
        return self._labels.tolist()[1] if len(self._labels) == 2 else None

    def predict_proba(self, X: Any) -> FloatArray:
        """Estimate class probabilities, calibrated on out-of-fold decision values.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            A column for each of `classes_`. The label need not be the most probable class.
        """
        X_scaled = self._read_rows(X).transform()
        if self.model_.calibration is None:
            raise InputError("this model has no probabilities. Train it with cv.folds above 0.")
        with limit_threads(self.n_jobs):
            return self.model_.classifier.predict_probabilities(X_scaled)[
                :, self._get_sorted_indices()
            ]

    def decision_function(self, X: Any) -> FloatArray:
        """Compute decision values. `threshold` does not shift them.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            Of two classes, the value in favor of ``classes_[1]``. Otherwise a column for each.
        """
        X_scaled = self._read_rows(X).transform()
        with limit_threads(self.n_jobs):
            scores = self.model_.classifier.compute_scores(X_scaled)[:, self._get_sorted_indices()]
        return scores[:, 1] if scores.shape[1] == 2 else scores

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.
        y : array-like of shape (n_samples,)
            True labels, read as in training. Rows with none are left out.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        float
            The weighted fraction of correct labels.
        """
        return self._compute_score(accuracy_score, X, y, sample_weight)

    def _get_sorted_indices(self) -> NDArray[np.intp]:
        return np.argsort(self._labels, kind="stable")


class AutoSVR(RegressorMixin, _AutoSVM):
    __doc__ = f"""A support vector regressor for raw tables, which tunes itself.

    It makes the choices of `svmflow new`, with no DVC and no files: each column's type, folds that
    respect groups and time, the scaling, the column weights, the kernel, the loss, sigma and C.

    Parameters
    ----------
{_PARAMETERS}

    See Also
    --------
    AutoSVC : The same for classification.
    SVR : The plain regressor, for numeric arrays.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> AutoSVR().fit(X, y).predict_interval(X[:3]).shape
    (3, 2)
    """

    _task = Task.REGRESSION

    def predict_interval(self, X: Any) -> FloatArray:
        """Compute 90% conformal prediction intervals.

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and the upper bound of each row.
        """
        features = self._read_rows(X).get_features()
        with limit_threads(self.n_jobs):
            intervals = self.model_.predict_interval(features)
        if intervals is None:
            raise InputError("this model has no intervals. Train it with cv.folds above 0.")
        return np.column_stack([intervals.lower, intervals.upper])

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the coefficient of determination, R².

        Parameters
        ----------
        X : DataFrame, dict or list of dicts
            Raw rows.
        y : array-like of shape (n_samples,)
            True values, read as in training. Rows with none are left out.
        sample_weight : array-like of shape (n_samples,), default=None
            Each row's weight.

        Returns
        -------
        float
            1 for perfect predictions, and 0 for the mean of `y`.
        """
        return self._compute_score(r2_score, X, y, sample_weight)


def load_model(path: str | os.PathLike[str]) -> AutoSVC | AutoSVR:
    """Read a model file of any format, as a fitted estimator.

    Parameters
    ----------
    path : str or path-like
        A file from the pipeline, such as ``models/model.npz``, or from `save`.

    Returns
    -------
    AutoSVC or AutoSVR
        Its `params` are those that it was trained with, so a clone refits the same configuration.
        Files before format 3 do not record them, and a clone of those tunes again.
    """
    model = read_model(Path(path))
    estimator = (AutoSVC if model.task is Task.CLASSIFICATION else AutoSVR)(params=model.params)
    estimator._set_model(model, get_input_names(model.columns), parse_labels(model.classes))
    estimator.params_, estimator.notes_ = dict(model.params or {}), []
    return estimator


def parse_labels(classes: list[str]) -> NDArray[Any]:
    """Return the classes as pandas would read them, so that they compare equal to the column."""
    if {name.casefold() for name in classes} == {"false", "true"}:
        return np.array([name.casefold() == "true" for name in classes])
    names = np.array(classes, object)
    numbers = pd.to_numeric(names, errors="coerce")
    formatted = [str(number).removesuffix(".0") for number in numbers]
    is_lossless = formatted == [name.removeprefix("+") for name in classes]
    return numbers if is_lossless and np.isfinite(numbers).all() else names


def _remove_absent_columns(params: Mapping[str, Any], frame: Any) -> dict[str, Any]:
    """A loaded model's `params` list columns that it never reads, which `frame` may lack."""
    names = list(map(str, getattr(frame, "columns", ())))
    return dict(params) | {
        key: list(match_names(params[key], names))
        for key in ("data.drop", "data.numeric", "data.categorical", "data.text")
        if isinstance(params.get(key), list)
    }


def _is_array(X: Any) -> bool:
    is_nested_list = isinstance(X, list) and bool(X) and isinstance(X[0], list | tuple)
    return isinstance(X, np.ndarray) or is_nested_list


def _to_frame(X: Any) -> pd.DataFrame:
    if np.ndim(X) != 2:
        raise InputError(f"X must have 2 dimensions, not {np.ndim(X)}.")
    return pd.DataFrame(X).add_prefix("x")
