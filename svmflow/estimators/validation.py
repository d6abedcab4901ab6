"""Validate an estimator's parameters and inputs, and convert the inputs to plain arrays."""

import math
from collections.abc import Callable
from numbers import Integral, Number, Real
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from svmflow.kernels.definitions import DEVICES, KERNEL_NAMES, PRECOMPUTED, Kernel, sigma_to_gamma
from svmflow.svm.model import LOSSES
from svmflow.utils.types import FeatureMatrix, FloatArray, is_sparse


class InvalidParameterError(ValueError, TypeError):
    """A constructor parameter has an invalid type or value. The bases are scikit-learn's."""


class _Constraint(NamedTuple):
    description: str
    is_satisfied: Callable[[Any], bool]


def _require_options(*options: str) -> _Constraint:
    description = f"one of {', '.join(map(repr, options))}"
    return _Constraint(description, lambda value: isinstance(value, str) and value in options)


def _require_type(description: str, types: Any) -> _Constraint:
    return _Constraint(description, lambda value: isinstance(value, types))


def _require_real(interval: str, is_inside: Callable[[Any], bool]) -> _Constraint:
    description = f"a float in the range {interval}"
    return _Constraint(description, lambda value: isinstance(value, Real) and is_inside(value))


def _require_integer(start: int, stop: float = math.inf) -> _Constraint:
    return _Constraint(
        f"an int in the range [{start}, {stop})",
        lambda value: isinstance(value, Integral) and start <= int(value) < stop,
    )


_NONE = _require_type("None", type(None))
_BOOLEAN = _require_type("a bool", (bool, np.bool_))
_POSITIVE = _require_real("(0, inf)", lambda value: 0 < value < math.inf)
_NON_NEGATIVE = _require_real("[0, inf)", lambda value: 0 <= value < math.inf)

# A value must satisfy one constraint of its list. Each estimator has a subset of these parameters.
_PARAMETER_CONSTRAINTS = {
    "C": [_require_real("(0, inf]", lambda value: value > 0)],
    "nu": [_require_real("(0, 1]", lambda value: 0 < value <= 1)],
    "epsilon": [_NON_NEGATIVE],
    "kernel": [_require_options(*KERNEL_NAMES, "precomputed"), _Constraint("a callable", callable)],
    "degree": [_require_integer(0)],
    "gamma": [_require_options("scale", "auto"), _NON_NEGATIVE],
    "coef0": [_require_real("(-inf, inf)", math.isfinite)],
    "shrinking": [_BOOLEAN],
    # scikit-learn's `get_params` returns "deprecated" for the default, which means False.
    "probability": [_BOOLEAN, _require_options("deprecated")],
    "tol": [_POSITIVE],
    "cache_size": [_POSITIVE],
    "class_weight": [_require_options("balanced"), _require_type("a dict", dict), _NONE],
    "verbose": [_BOOLEAN, _require_integer(0)],
    "max_iter": [_require_integer(-1)],
    "decision_function_shape": [_require_options("ovr", "ovo")],
    "break_ties": [_BOOLEAN],
    "random_state": [
        _require_integer(0, 2**32),
        _require_type("a RandomState", np.random.RandomState),
        _NONE,
    ],
    "loss": [_require_options(*LOSSES)],
    "sigma": [_POSITIVE, _NONE],
    "warm_start": [_BOOLEAN],
    "max_time": [_POSITIVE, _NONE],
    "n_jobs": [_require_type("an int", Integral), _NONE],
    "scheduler": [_require_type("a str", str), _NONE],
    "device": [_require_options(*DEVICES)],
}
PARAMETER_NAMES = frozenset(_PARAMETER_CONSTRAINTS)


def validate_parameter(estimator: Any, name: str, value: Any) -> None:
    """Raise InvalidParameterError if `value` satisfies no constraint of the parameter `name`."""
    constraints = _PARAMETER_CONSTRAINTS.get(name)  # A subclass may add parameters.
    if constraints and not any(constraint.is_satisfied(value) for constraint in constraints):
        expected = " or ".join(constraint.description for constraint in constraints)
        raise InvalidParameterError(
            f"The {name!r} parameter of {type(estimator).__name__} must be {expected}. "
            f"Got {value!r} instead."
        )


_CHECK_ARRAY_OPTIONS = {"accept_sparse": "csr", "dtype": np.float64, "order": "C"}


def validate_training_data(estimator: Any, X: Any, y: Any) -> FeatureMatrix:
    """Return the validated `X` or, with a callable or precomputed kernel, the kernel matrix."""
    if callable(estimator.kernel):
        # A callable kernel may accept any type, such as strings, so X is not converted.
        validate_data(estimator, X, y, skip_check_array=True)
        return _validate_kernel_matrix(estimator.kernel(X, X), (_count_samples(X),) * 2)
    if _is_plain_array(X) and not hasattr(estimator, "feature_names_in_"):
        estimator.n_features_in_ = X.shape[1]
    else:
        X = validate_data(estimator, X, **_CHECK_ARRAY_OPTIONS)
    if estimator.kernel == "precomputed":
        return _validate_kernel_matrix(X, (X.shape[0],) * 2)
    return _to_canonical_format(X)


def validate_prediction_data(estimator: Any, X: Any) -> FeatureMatrix:
    has_vectors = hasattr(estimator, "support_") and not estimator._model.kernel.is_precomputed
    can_skip_checks = has_vectors and not hasattr(estimator, "feature_names_in_")
    if can_skip_checks and _is_plain_array(X) and X.shape[1] == estimator.n_features_in_:
        return X
    check_is_fitted(estimator, "support_")
    if callable(estimator.kernel):
        kernel_matrix = estimator.kernel(X, estimator._X_train)
        return _validate_kernel_matrix(kernel_matrix, (_count_samples(X), estimator.shape_fit_[0]))
    X = validate_data(estimator, X, reset=False, **_CHECK_ARRAY_OPTIONS)
    if estimator.kernel == "precomputed":
        return _validate_kernel_matrix(X, (X.shape[0], estimator.shape_fit_[0]))
    return _to_canonical_format(X)


def validate_sample_weight(sample_weight: Any, X: FeatureMatrix) -> FloatArray:
    if sample_weight is None:
        return np.ones(X.shape[0])
    if isinstance(sample_weight, Number):
        sample_weight = np.full(X.shape[0], sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, order="C", input_name="sample_weight"
    )
    if weights.shape != X.shape[:1]:
        raise ValueError(
            f"sample_weight must have shape {X.shape[:1]}, one weight per sample; "
            f"got {weights.shape}"
        )
    if weights.min() < 0:
        raise ValueError(f"sample_weight must be non-negative; its minimum is {weights.min():g}")
    if not weights.any():
        raise ValueError("sample_weight is zero for every sample")
    return weights


def build_kernel(estimator: Any, X: FeatureMatrix) -> Kernel:
    name, gamma = estimator.kernel, estimator.gamma
    if callable(name) or name == "precomputed":
        return PRECOMPUTED
    if estimator.sigma is not None:
        if gamma != "scale":
            raise ValueError("sigma and gamma both set the kernel's width; give only one")
        gamma = sigma_to_gamma(name, estimator.sigma)
    elif gamma == "scale":
        variance = _compute_variance(X)
        gamma = 1 / (X.shape[1] * variance) if variance else 1.0
    elif gamma == "auto":
        gamma = 1 / X.shape[1]
    return Kernel(name, float(gamma), int(estimator.degree), float(estimator.coef0))


def _compute_variance(X: FeatureMatrix) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        if is_sparse(X):
            entry_count = float(X.shape[0]) * X.shape[1]
            mean = X.data.sum() / entry_count
            variance = (
                np.square(X.data - mean).sum() + (entry_count - X.nnz) * mean * mean
            ) / entry_count
        else:
            variance = X.var()
    if not np.isfinite(variance):
        raise ValueError("the variance of X overflows. Scale the features.")
    return float(variance)


def _count_samples(X: Any) -> int:
    return int(X.shape[0]) if hasattr(X, "shape") else len(X)


def _to_canonical_format(X: Any) -> FeatureMatrix:
    if not issparse(X):
        return X
    X = csr_array(X)
    if not X.has_canonical_format:
        X = X.copy()  # Do not modify the caller's matrix.
        X.sum_duplicates()
    return X


def _validate_kernel_matrix(kernel_matrix: Any, shape: tuple[int, int]) -> FloatArray:
    if np.shape(kernel_matrix) != shape:
        square = "square, " if shape[0] == shape[1] else ""
        raise ValueError(
            f"the kernel matrix must be {square}of shape {shape}, with a column for each training "
            f"row; got {np.shape(kernel_matrix)}"
        )
    kernel_matrix = np.asarray(
        kernel_matrix.toarray() if issparse(kernel_matrix) else kernel_matrix, np.float64
    )
    if not np.isfinite(kernel_matrix).all():
        raise ValueError("the kernel matrix contains NaN or infinity")
    return kernel_matrix


def _is_plain_array(X: Any) -> bool:
    """Return whether `X` can skip scikit-learn's checks, which cost more than a small fit."""
    is_float_matrix = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2 and X.size > 0
    return bool(is_float_matrix and X.flags.c_contiguous and np.isfinite(X).all())
