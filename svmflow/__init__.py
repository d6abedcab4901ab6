"""A reproducible pipeline for tables around a fast, exact kernel SVM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from svmflow.estimators.auto import AutoSVC, AutoSVR, load_model
    from svmflow.estimators.classification import SVC, NuSVC
    from svmflow.estimators.outliers import OneClassSVM
    from svmflow.estimators.regression import SVR, NuSVR

__version__ = "0.3.0"
__all__ = ["SVC", "SVR", "AutoSVC", "AutoSVR", "NuSVC", "NuSVR", "OneClassSVM", "load_model"]

_MODULES = {
    "SVC": "estimators.classification",
    "NuSVC": "estimators.classification",
    "SVR": "estimators.regression",
    "NuSVR": "estimators.regression",
    "OneClassSVM": "estimators.outliers",
    "AutoSVC": "estimators.auto",
    "AutoSVR": "estimators.auto",
    "load_model": "estimators.auto",
}


def __getattr__(name: str) -> Any:
    # Every stage is a new process, and most need neither scikit-learn nor pandas.
    if name in _MODULES:
        return getattr(import_module(f"svmflow.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'svmflow' has no attribute {name!r}")
