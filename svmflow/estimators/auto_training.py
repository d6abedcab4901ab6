"""The fit of `AutoSVC` and `AutoSVR`: from a DataFrame and `y` to the workflow's steps."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svmflow import workflow
from svmflow.config import DEFAULT_CONFIG, Config
from svmflow.data.columns import normalize_name
from svmflow.data.dataset import Dataset
from svmflow.errors import InputError, quote_text, sanitize_text
from svmflow.io.cells import Cells
from svmflow.io.columnar import is_data_frame, read_frame, read_series
from svmflow.metrics.scores import get_default_metric
from svmflow.model.table_model import TableModel
from svmflow.parallel.workers import Workers
from svmflow.preprocessing.fitting import cache_fold_preprocessors
from svmflow.splitting.folds import SearchSample
from svmflow.splitting.holdout import apply_structure
from svmflow.utils.progress import show_progress
from svmflow.utils.types import Task

# The constructor's argument for each key of params.yaml that has one.
ARGUMENT_NAMES = {
    "tune.metric": "metric",
    "data.drop": "drop",
    "data.numeric": "numeric",
    "data.categorical": "categorical",
    "data.text": "text",
    "data.missing_values": "missing_values",
    "features": "features",
    "split.group": "group",
    "split.time": "time",
    "device": "device",
    "seed": "random_state",
}
_FILE_KEYS = ("data.path", "data.encoding", "split.test_path", "test_size")


@dataclass(frozen=True)
class FitResult:
    model: TableModel
    params: dict[str, Any]
    labels: NDArray[Any]  # The value of `y` for each of the model's classes.
    notes: list[str]
    warnings: list[str]


def fit_table(frame: Any, y: Any, groups: Any, params: dict[str, Any], verbose: bool) -> FitResult:
    """Tune and train. `params` has the user's values by dotted key, and they are kept."""
    try:
        return _fit_table(frame, y, groups, params, verbose)
    except InputError as error:
        if (key := error.parameter) is None:
            raise
        argument = f"{ARGUMENT_NAMES[key]}=" if key in ARGUMENT_NAMES else f'params["{key}"]'
        argument = "the choice of AutoSVC or AutoSVR" if key == "task" else argument
        raise InputError(f"{error}\n(In Python, {key} is {argument}.)", key) from None


def _fit_table(frame: Any, y: Any, groups: Any, params: dict[str, Any], verbose: bool) -> FitResult:
    notes: list[str] = []

    def log(note: str) -> None:
        notes.append(note)
        if verbose:
            print(sanitize_text(note))

    if file_keys := [key for key in _FILE_KEYS if key in params]:
        raise InputError(f"{file_keys[0]} is for the pipeline's files. Remove it from params.")
    target = _to_series(y, "y", frame)
    cells = _append_target(read_frame(frame, []), target)
    default_metric = get_default_metric(params["task"]).name
    config = DEFAULT_CONFIG.with_params({"tune.metric": default_metric} | params)
    params = params | {"data.target": cells.header[-1]}
    config = config.with_params(params)

    dataset = workflow.build_dataset(cells, config)
    if groups is not None:
        groups = _to_series(groups, "groups", frame).to_numpy()[dataset.row_indices]
    train = apply_structure(dataset, config.split, config.seed, groups)
    for note in *train.notes, train.split_description:
        log(note)
    config = config.with_params(workflow.infer_params(train, params, log))
    with show_progress("fit", verbose) as progress, cache_fold_preprocessors(train):
        workers = Workers(progress)
        config = _tune(train, config, params, workers.with_progress_range(0, 0.8), log)
        model, _ = workflow.fit_model(train, config, workers.with_progress_range(0.8, 1))

    warnings = [
        f"suspected leakage: {quote_text(name)} nearly determines the target. If it is "
        "not known at prediction time, list it in drop."
        for name in train.suspected_leaks
    ]
    if warning := model.svm.solution.format_warning(config.tol):
        warnings.append(warning)
    chosen = {key: value for key, value in config.to_params().items() if key not in _FILE_KEYS}
    return FitResult(model, chosen, _get_labels(dataset, target), notes, warnings)


def _tune(
    train: Dataset, config: Config, params: dict[str, Any], workers: Workers, log: Any
) -> Config:
    sample = SearchSample.from_dataset(train, config.tune.max_rows, config.cv.folds, config.seed)
    fixed_grid = {f"tune.{key}": [params[key]] for key in ("sigma", "C") if key in params}
    tuned_params = workflow.tune_params(
        lambda: workflow.select_model_config(
            sample, config, workers.with_progress_range(0, 0.6), params
        ),
        lambda selected: workflow.search_hyperparameters(
            sample, config.with_params(selected | fixed_grid), workers.with_progress_range(0.6, 1)
        ),
        log,
        params,
    )
    return config.with_params(tuned_params)


def _to_series(values: Any, argument: str, frame: Any) -> pd.Series:
    if not is_data_frame(frame):
        raise InputError(
            f"X must be a pandas or Polars DataFrame, or an array, not {type(frame).__name__}. "
            'Pass a single column as in pd.DataFrame({"review": texts}).'
        )
    if values is None or np.shape(values) not in ((len(frame),), (len(frame), 1)):
        raise InputError(
            f"{argument} must have one value for each of the {len(frame):,} rows of X, but its "
            f"shape is {np.shape(values)}."
        )
    if isinstance(values, pd.Series | pd.DataFrame):
        return pd.DataFrame(values).iloc[:, 0]
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    return pd.Series(array.ravel(), name=getattr(values, "name", None)).infer_objects()


def _append_target(cells: Cells, target: pd.Series) -> Cells:
    name = target.name if isinstance(target.name, str) and target.name.strip() else "target"
    # X may have a feature of the same name, as when y is that column shifted by a day.
    while normalize_name(name) in map(normalize_name, cells.header):
        name += " (target)"
    return replace(
        cells, header=[*cells.header, name], columns=[*cells.columns, read_series(name, target)]
    )


def _get_labels(dataset: Dataset, target: pd.Series) -> NDArray[Any]:
    """Return each class's commonest value in `y`, since a class may have several spellings."""
    if dataset.task is Task.REGRESSION:
        return np.empty(0)
    values = target.iloc[dataset.row_indices]
    modes = [
        values[dataset.targets == index].value_counts().idxmax()
        for index in range(len(dataset.classes))
    ]
    return pd.Series(modes).to_numpy()
