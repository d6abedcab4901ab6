"""The process that runs one peer estimator. It imports nothing of svmflow.

It reads pickled `(method, arguments)` requests from stdin, and answers each with a pickled
`(seconds, value)`. An exception ends the process, with its traceback on stderr.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

_FITTED_ATTRIBUTES = ("support_", "dual_coef_", "classes_", "cv_results_")


class _Worker:
    def create_model(self, path: str, params: dict[str, Any], thread_count: int) -> None:
        module, _, name = path.rpartition(".")
        self.model = getattr(import_module(module), name)(**params)
        self.thread_count, self.categorical_indices = thread_count, params.get("cat_features")
        if module.startswith("sklearnex"):
            import_module("daal4py").daalinit(thread_count)

    def wrap_in_grid_search(self, grid: dict[str, Any], folds: list[Any]) -> None:
        pipeline = make_pipeline(StandardScaler(), self.model)
        # Start joblib's workers and their imports now, so that the fit time excludes them.
        Parallel(self.thread_count)(delayed(clone)(pipeline) for _ in range(4 * self.thread_count))
        self.model = GridSearchCV(pipeline, grid, cv=folds, n_jobs=self.thread_count, refit=False)

    def fit(self, X: Any, y: Any) -> tuple[float, None]:
        return _time_call(self.model.fit, self._convert_input(X), y)[0], None

    def predict(self, method: str, X: Any) -> tuple[float, Any]:
        return _time_call(getattr(self.model, method), self._convert_input(X))

    def get_attributes(self) -> tuple[float, dict[str, Any]]:
        names = [name for name in _FITTED_ATTRIBUTES if hasattr(self.model, name)]
        fitted = {name: getattr(self.model, name) for name in names}
        return 0.0, fitted if "cv_results_" in fitted else self.model.get_params() | fitted

    def _convert_input(self, X: Any) -> Any:
        if not self.categorical_indices:
            return X
        # CatBoost accepts categories only as integers or strings.
        frame = pd.DataFrame(X).fillna(dict.fromkeys(self.categorical_indices, -1))
        return frame.astype(dict.fromkeys(self.categorical_indices, int))


def _time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start_time = time.perf_counter()
    value = function(*arguments)
    return time.perf_counter() - start_time, value


def main() -> None:
    responses, worker = os.fdopen(os.dup(1), "wb"), _Worker()
    os.dup2(2, 1)  # A library's own output must not corrupt the responses.
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(getattr(worker, method)(*arguments) or (0.0, None), responses)
        responses.flush()


if __name__ == "__main__":
    main()
