"""The test loss of `AutoSVC` and `AutoSVR` on raw tables, against gradient boosting."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from benchmarks.cases import PUBLIC_DATA
from benchmarks.measure import THREAD_COUNT, print_heading, print_row
from benchmarks.peers import start_peer
from svmflow import AutoSVC, AutoSVR
from svmflow.utils.types import FloatArray


@dataclass(frozen=True)
class Table:
    target: str
    is_regression: bool = False
    dropped_columns: tuple[str, ...] = ()
    date_column: str | None = None
    is_all_categorical: bool = False  # For categories that are written as integers.


TABLES = {
    "blood_transfusion": Table("Class"),
    "credit_g": Table("class"),
    "concrete": Table("strength", is_regression=True),
    "qsar_biodeg": Table("experimental class"),
    "house": Table("SalePrice", is_regression=True, dropped_columns=("Id",)),
    "airfoil_self_noise": Table("sound_pressure", is_regression=True),
    "fitness_dataset": Table("is_fit"),
    "spambase": Table("target"),
    "students_dropout": Table("Target"),
    "polish_bankruptcy": Table("class"),
    "employee": Table("left"),
    "in_vehicle_coupon": Table("Y"),
    "amazon_employee_access": Table("ACTION", is_all_categorical=True),
    "bike": Table("cnt", is_regression=True, dropped_columns=("instant", "dteday")),
    "adult": Table("salary"),
    "king_county_houses": Table(
        "price", is_regression=True, dropped_columns=("id",), date_column="date"
    ),
    "california_houses": Table("medianHouseValue", is_regression=True),
    "diamonds": Table("price", is_regression=True),
    "magic04": Table("class"),
}
# No constant of the learned kernel was chosen on these, nor on nine of the others.
UNSEEN_TABLES = {
    "insurance": Table("charges", is_regression=True),
    "satellite": Table("Class"),
    "electrical_grid": Table("stabf"),
    "htru2_cr_endings": Table("class"),
    "credit_default": Table("default.payment.next.month", dropped_columns=("ID",)),
}
_TRAIN_FRACTION, _MAX_TEST_ROWS = 0.7, 8000
_MAX_TRAIN_ROWS, _MAX_ABLATION_ROWS = 12_000, 3000
_MAX_BOOSTING_CATEGORIES = 255  # The limit of `HistGradientBoosting`.
_TIME_LABEL = "svmflow, fit time"
_DEFAULTS = {"scaling": "standard", "kernel": "rbf", "column_weights": "none", "loss": "hinge"}
_OPTIONS = {
    "scaling": "robust",
    "kernel": "laplace",
    "column_weights": "learned",
    "loss": "squared_hinge",
}
_ABLATIONS = {
    "Default": _DEFAULTS,
    **{f"{key}: {value}": _DEFAULTS | {key: value} for key, value in _OPTIONS.items()},
    "All four": _OPTIONS,
    "kernel: learned": _DEFAULTS | {"kernel": "learned", "loss": "squared_hinge"},
}


@dataclass(frozen=True)
class Split:
    table: Table
    X_train: pd.DataFrame
    y_train: pd.Series
    X_test: pd.DataFrame
    y_test: pd.Series

    def compute_losses(self, call_method: Callable[[str], Any]) -> tuple[float, float]:
        """Return the test loss and the log loss, given a model's predictions by method name.

        The loss is 1 - ROC AUC for two classes, the error rate for more, or standardized RMSE.
        """
        if self.table.is_regression:
            error = root_mean_squared_error(self.y_test, call_method("predict"))
            return float(error / self.y_train.std()), math.nan
        probabilities = call_method("predict_proba")
        if probabilities.shape[1] == 2:
            loss = 1 - roc_auc_score(self.y_test, probabilities[:, 1])
        else:
            loss = np.mean(np.ravel(call_method("predict")) != self.y_test.to_numpy())
        return float(loss), float(log_loss(self.y_test, probabilities))


@dataclass(frozen=True)
class Result:
    loss: float
    fit_seconds: float
    log_loss: float  # NaN for regression.
    kernels: tuple[str, ...] = ()


def load_split(name: str, seed: int, max_train_rows: int | None) -> Split:
    """Drop ids and duplicate rows, shuffle by `seed`, and split. The features stay raw."""
    table, (path,) = (TABLES | UNSEEN_TABLES)[name], PUBLIC_DATA.glob(f"{name}.csv*")
    X = pd.read_csv(path).drop(columns=list(table.dropped_columns)).drop_duplicates()
    X = X.sample(frac=1, random_state=seed).reset_index(drop=True)
    y = X.pop(table.target)
    if not table.is_regression:
        y = pd.Series(pd.factorize(y, sort=True)[0], name=table.target)
    boundary = int(_TRAIN_FRACTION * len(X))
    train = slice(min(boundary, max_train_rows or boundary))
    test = slice(boundary, boundary + _MAX_TEST_ROWS)
    return Split(table, X.iloc[train], y.iloc[train], X.iloc[test], y.iloc[test])


def evaluate_svmflow(split: Split, params: dict[str, str] | None = None) -> Result:
    """Fit the automatic estimator, with `params` fixed. The fit time includes the tuning."""
    model = (AutoSVR if split.table.is_regression else AutoSVC)(
        categorical=list(split.X_train) if split.table.is_all_categorical else None,
        # The test rows are a random sample, so the folds must be random too.
        group="none",
        time="none",
        params=params,
        n_jobs=THREAD_COUNT,
    )
    start_time = time.perf_counter()
    model.fit(split.X_train, split.y_train)
    fit_seconds = time.perf_counter() - start_time
    loss, probability_loss = split.compute_losses(lambda name: getattr(model, name)(split.X_test))
    return Result(loss, fit_seconds, probability_loss, (model.params_["kernel"],))


def evaluate_peer(split: Split, library: Literal["catboost", "boosting"]) -> Result:
    """Fit `library` with its default parameters, and with the categorical columns declared."""
    X, categorical_indices = _encode_for_peers(split)
    suffix = "Regressor" if split.table.is_regression else "Classifier"
    params: dict[str, Any]
    if library == "catboost":
        path = f"catboost.CatBoost{suffix}"
        params = {"cat_features": categorical_indices, "thread_count": THREAD_COUNT}
        params |= {"verbose": False, "allow_writing_files": False}
    else:
        path = f"sklearn.ensemble.HistGradientBoosting{suffix}"
        params = {"categorical_features": categorical_indices or None, "random_state": 0}
        codes = X[:, categorical_indices]
        X[:, categorical_indices] = np.where(codes < _MAX_BOOSTING_CATEGORIES, codes, np.nan)
    X_train, X_test = np.split(X, [len(split.X_train)])
    with start_peer(path, params) as peer:
        fit_seconds = peer.fit(X_train, split.y_train.to_numpy()).seconds
        loss, probability_loss = split.compute_losses(lambda name: peer.predict(name, X_test).value)
    return Result(loss, fit_seconds, probability_loss)


def _encode_for_peers(split: Split) -> tuple[FloatArray, list[int]]:
    """Return the training and test rows as numbers. A category's code is its frequency rank."""
    frame, categorical_indices = pd.concat([split.X_train, split.X_test]), []
    for index, name in enumerate(frame.columns):
        if name == split.table.date_column:
            frame[name] = pd.to_datetime(frame[name]).astype("int64")
        elif split.table.is_all_categorical or not pd.api.types.is_numeric_dtype(frame[name]):
            categories = split.X_train[name].value_counts().index
            frame[name] = frame[name].map(pd.Series(range(len(categories)), categories))
            categorical_indices.append(index)
    return frame.to_numpy(float, copy=True), categorical_indices


def _iterate_splits(
    names: Sequence[str], seeds: Sequence[int], max_train_rows: int | None
) -> Iterator[tuple[str, list[Split]]]:
    # Compile the solver first, so that the first table's fit time excludes compilation.
    for name in "credit_g", "concrete", "students_dropout":
        evaluate_svmflow(load_split(name, 0, 1000))
    for name in names:
        yield name, [load_split(name, seed, max_train_rows) for seed in seeds]


def _average_results(results: list[Result]) -> Result:
    return Result(
        fmean(result.loss for result in results),
        fmean(result.fit_seconds for result in results),
        fmean(result.log_loss for result in results),
        tuple(kernel for result in results for kernel in result.kernels),
    )


def _print_ratio_summary(ratios_by_column: dict[str, list[float]]) -> None:
    print_heading("Ratios to CatBoost", ["Model", "Geometric mean", "Median", "Worst"])
    for name, ratios in ratios_by_column.items():
        # A mean of losses is clipped, so that no single table dominates it.
        clipped = ratios if name == _TIME_LABEL else np.clip(ratios, 0.5, 2)
        statistics = geometric_mean(clipped), median(ratios), max(ratios)
        print_row(name, *(f"{value:.3f}" for value in statistics))


def benchmark_accuracy(
    names: Sequence[str], seeds: Sequence[int], max_train_rows: int | None = _MAX_TRAIN_ROWS
) -> None:
    """Test loss and fit time on up to 12,000 training rows, against CatBoost and boosting."""
    columns = ["Table", "Training rows", "CatBoost loss", "svmflow ratio", "Boosting ratio"]
    columns += [
        "svmflow log loss",
        "CatBoost log loss",
        "svmflow fit (s)",
        "CatBoost fit (s)",
        "Learned kernel",
    ]
    print_heading(f"Test loss, seeds {', '.join(map(str, seeds))}", columns)
    ratios: dict[str, list[float]] = defaultdict(list)
    for name, splits in _iterate_splits(names, seeds, max_train_rows):
        svm = _average_results([evaluate_svmflow(split) for split in splits])
        catboost = _average_results([evaluate_peer(split, "catboost") for split in splits])
        boosting = _average_results([evaluate_peer(split, "boosting") for split in splits])
        ratios["svmflow"].append(svm.loss / catboost.loss)
        ratios["Boosting"].append(boosting.loss / catboost.loss)
        if not math.isnan(svm.log_loss):
            ratios["svmflow, log loss"].append(svm.log_loss / catboost.log_loss)
        ratios[_TIME_LABEL].append(svm.fit_seconds / catboost.fit_seconds)
        print_row(
            name,
            f"{len(splits[0].X_train):,}",
            f"{catboost.loss:.4f}",
            *(f"{values[-1]:.2f}" for values in (ratios["svmflow"], ratios["Boosting"])),
            *(f"{result.log_loss:.3f}".replace("nan", "") for result in (svm, catboost)),
            *(f"{result.fit_seconds:.1f}" for result in (svm, catboost)),
            f"{svm.kernels.count('learned')} of {len(splits)}",
        )
    _print_ratio_summary(ratios)


def benchmark_all_rows(names: Sequence[str], seeds: Sequence[int]) -> None:
    """The accuracy suite with no limit on the training rows."""
    benchmark_accuracy(names, seeds, None)


def benchmark_ablation(names: Sequence[str], seeds: Sequence[int]) -> None:
    """Each model option alone, with sigma and C tuned, on up to 3,000 training rows."""
    print_heading("Ablation: loss as a ratio to CatBoost's", ["Table", *_ABLATIONS])
    ratios: dict[str, list[float]] = {label: [] for label in _ABLATIONS}
    for name, splits in _iterate_splits(names, seeds, _MAX_ABLATION_ROWS):
        peer_loss = fmean(evaluate_peer(split, "catboost").loss for split in splits)
        for label, params in _ABLATIONS.items():
            loss = fmean(evaluate_svmflow(split, params).loss for split in splits)
            ratios[label].append(loss / peer_loss)
        print_row(name, *(f"{values[-1]:.2f}" for values in ratios.values()))
    _print_ratio_summary(ratios)
