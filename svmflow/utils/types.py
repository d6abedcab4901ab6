"""Type aliases for arrays, and the learning task."""

from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
TargetArray = NDArray[Any]  # Integer class indices, or continuous target values.
# Shape (n_samples, n_features): dense float64, or scipy CSR in canonical format.
type FeatureMatrix = Any


class Task(StrEnum):
    CLASSIFICATION = "classification"
    REGRESSION = "regression"


def is_sparse(X: FeatureMatrix) -> bool:
    """Return whether `X` is sparse, without importing scipy."""
    return not isinstance(X, np.ndarray)
