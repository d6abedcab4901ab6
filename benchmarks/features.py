"""Test scores on tables with text, lists, dates and missing values, and the growth of memory.

Run `python -m benchmarks.features [CASE ...]`. The case `scaling` takes several minutes.
"""

import sys
import time
from argparse import ArgumentParser
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from sklearn import metrics

from benchmarks.cases import PUBLIC_DATA, ROOT
from benchmarks.measure import THREAD_COUNT, print_heading, print_row, run_process
from svmflow import AutoSVC, AutoSVR, workflow
from svmflow.config import DEFAULT_CONFIG
from svmflow.io.columnar import read_frame

_TRAIN_FRACTION, _MAX_TRAIN_ROWS, _MAX_TEST_ROWS = 0.7, 2500, 2000
# Tuning uses at most `tune.max_rows` rows, so its cost does not grow with the table.
_SCALING_PARAMS = {
    "kernel": "rbf",
    "scaling": "robust",
    "column_weights": "none",
    "loss": "squared_hinge",
    "sigma": 4,
    "C": 0.3,
    "cv.folds": 2,
}


@dataclass(frozen=True)
class Case:
    target: str
    metric: Literal["accuracy", "1 - ROC AUC", "R²", "RMSE", "RMSE / std", "MAPE"]
    goal: float
    dropped_columns: tuple[str, ...] = ()
    max_rows: int | None = None
    forecast_rows: int | None = None  # If set, the rows stay in order, and this many test.


CASES = {
    "informative_missing": Case("y", "accuracy", 0.93),
    "daily_cycle": Case("y", "R²", 0.98, forecast_rows=180),
    "trend": Case("y", "RMSE", 2.9, forecast_rows=90),
    "tags": Case("y", "accuracy", 1.0),
    "king_county_houses": Case("price", "MAPE", 0.125, ("id",)),
    "king_county_houses:small": Case("price", "MAPE", 0.125, ("id",), max_rows=2500),
    "employee_salaries": Case("current_annual_salary", "RMSE / std", 0.326, ("is_eval",)),
    "netflix_titles": Case(
        "type", "1 - ROC AUC", 0.111, ("show_id", "duration", "listed_in", "director")
    ),
}


def load_split(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and test rows of a case, with its target."""
    case, (path,) = CASES[name], PUBLIC_DATA.parent.glob(f"*/{name.partition(':')[0]}.csv*")
    frame = pd.read_csv(path).drop(columns=list(case.dropped_columns))
    if path.parent == PUBLIC_DATA:
        frame = frame.drop_duplicates()
    if not case.forecast_rows:
        frame = frame.sample(frac=1, random_state=0)[: case.max_rows]
    boundary = int(_TRAIN_FRACTION * len(frame))
    test = frame[boundary : boundary + (case.forecast_rows or _MAX_TEST_ROWS)]
    return frame[: min(boundary, _MAX_TRAIN_ROWS)], test


def evaluate_case(name: str) -> tuple[float, float]:
    """Return the test score and the fit time of an automatic estimator with no options."""
    case, (train, test) = CASES[name], load_split(name)
    y_train, y_test = train.pop(case.target), test.pop(case.target)
    estimator = AutoSVC if case.metric in ("accuracy", "1 - ROC AUC") else AutoSVR
    start_time = time.perf_counter()
    model = estimator(n_jobs=THREAD_COUNT).fit(train, y_train)
    seconds = time.perf_counter() - start_time
    if case.metric == "1 - ROC AUC":
        return 1 - metrics.roc_auc_score(y_test, model.predict_proba(test)[:, 1]), seconds
    compute_score = {
        "accuracy": metrics.accuracy_score,
        "R²": metrics.r2_score,
        "MAPE": metrics.mean_absolute_percentage_error,
    }.get(case.metric, metrics.root_mean_squared_error)
    unit = y_train.std() if case.metric == "RMSE / std" else 1
    return compute_score(y_test, model.predict(test)) / unit, seconds


def make_review_table(row_count: int) -> tuple[pd.DataFrame, pd.Series]:
    """Return texts of 25 words, drawn by frequency from Netflix's descriptions, and two numbers."""
    rng = np.random.default_rng(0)
    corpus = " ".join(pd.read_csv(PUBLIC_DATA / "netflix_titles.csv.gz")["description"]).split()
    codes, words = pd.factorize(pd.Series(corpus))
    sampled, numbers = rng.choice(codes, (row_count, 25)), rng.normal(size=(row_count, 3))
    scores = rng.normal(size=len(words))[sampled].sum(axis=1)
    scores = (scores - scores.mean()) / scores.std() + numbers[:, 0] + 0.3 * numbers[:, 2]
    texts = list(map(" ".join, words.to_numpy()[sampled]))
    return pd.DataFrame({"text": texts, "a": numbers[:, 0], "b": numbers[:, 1]}), pd.Series(
        scores > 0
    )


def benchmark_scaling(row_counts: list[int]) -> None:
    """Fit `AutoSVC` in a new process for each of `row_counts`."""
    print_heading("A text column", ["Rows", "Encoding (s)", "Whole fit (s)", "Peak memory (MB)"])
    for row_count in row_counts:
        script = f"from benchmarks.features import fit_review_table; fit_review_table({row_count})"
        result = run_process(sys.executable, "-c", script, directory=ROOT)
        print_row(f"{row_count:,}", *result.output.split(), f"{result.megabytes:,.0f}")


def fit_review_table(row_count: int) -> None:
    """Print the CPU seconds of one encoding, and of a whole fit on one thread."""
    frame, y = make_review_table(row_count)
    config = DEFAULT_CONFIG.with_params({"data.target": "y"})
    dataset = workflow.build_dataset(read_frame(frame.assign(y=y), []), config)
    start_time = time.process_time()
    workflow.encode_features(dataset, config)
    encoded_time = time.process_time()
    AutoSVC(params=_SCALING_PARAMS, n_jobs=1).fit(frame, y)
    print(f"{encoded_time - start_time:.1f} {time.process_time() - encoded_time:.0f}")


def main() -> None:
    parser = ArgumentParser("python -m benchmarks.features", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*CASES, "scaling"], metavar="CASE")
    parser.add_argument("--rows", nargs="+", type=int, default=[12_500, 25_000, 50_000])
    arguments = parser.parse_args()
    names = arguments.cases or [*CASES, "scaling"]
    print_heading("Test scores", ["Table", "Metric", "Goal", "svmflow", "Fit (s)"])
    for name in filter(CASES.__contains__, names):
        score, seconds = evaluate_case(name)
        print_row(name, CASES[name].metric, CASES[name].goal, f"{score:.4f}", f"{seconds:.0f}")
    if "scaling" in names:
        benchmark_scaling(arguments.rows)


if __name__ == "__main__":
    main()
