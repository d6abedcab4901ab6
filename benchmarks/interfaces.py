"""Each feature's run time through DVC, the command line and Python."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from warnings import catch_warnings

import pandas as pd

from benchmarks.cases import PUBLIC_DATA
from benchmarks.measure import GIT_IDENTITY, print_heading, print_row, run_process
from svmflow import AutoSVC, AutoSVR, load_model
from svmflow.data.dataset import Dataset
from svmflow.project import paths
from svmflow.utils.storage import load_record

_EXPLAINED_ROW_COUNT = 100

type Seconds = dict[str, list[float | None]]  # For each task, one value for each interface.


@dataclass(frozen=True)
class _Table:
    file: str
    target: str
    estimator_type: type[AutoSVC | AutoSVR]
    dropped_columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()  # In addition to those that are inferred.
    row_count: int | None = None

    def read(self) -> pd.DataFrame:
        frame = pd.read_csv(PUBLIC_DATA / self.file).drop(columns=list(self.dropped_columns))
        return frame.sample(self.row_count, random_state=0) if self.row_count else frame


_TABLES = (
    _Table("insurance.csv", "charges", AutoSVR),
    _Table(
        "netflix_titles.csv.gz",
        "type",
        AutoSVC,
        ("show_id", "duration", "listed_in", "director"),
        row_count=1000,
    ),
    _Table(
        "employee_salaries.csv.gz",
        "current_annual_salary",
        AutoSVR,
        ("is_eval",),
        ("employee_position_title", "division"),
    ),
)


def benchmark_interfaces() -> None:
    """Training, `predict`, `explain` and `evaluate`, through DVC, the command line and Python."""
    print_heading("Interfaces, in seconds", ["Data", "Task", "DVC", "Command line", "Python"])
    for table in _TABLES:
        # Some test rows have unseen categories, and the warning would interrupt the table.
        with TemporaryDirectory() as directory, catch_warnings(action="ignore"):
            seconds, description = _time_tasks(table, Path(directory))
        for task, values in seconds.items():
            print_row(
                description, task, *("" if value is None else f"{value:.3g}" for value in values)
            )
            description = ""


def _time_tasks(table: _Table, directory: Path) -> tuple[Seconds, str]:
    """Return the seconds of each task, and a description of the model."""
    frame, project = table.read(), directory / "project"
    frame.to_csv(directory / "table.csv", index=False)
    run = partial(run_process, directory=project, **GIT_IDENTITY)
    arguments = ["new", "project", "--data", "table.csv", "--target", table.target]
    arguments += [f"--text={column}" for column in table.text_columns]
    new_seconds = _measure_seconds(partial(run, "svmflow", *arguments, directory=directory))

    train, test = (
        frame.iloc[load_record(project / path, Dataset).row_indices]
        for path in (paths.TRAIN, paths.TEST)
    )
    test.to_csv(directory / "test.csv", index=False)
    test[:_EXPLAINED_ROW_COUNT].to_csv(directory / "explained.csv", index=False)
    X_train, X_test = (rows.drop(columns=table.target) for rows in (train, test))
    model = load_model(project / paths.MODEL)

    def bind_fit(**options: Any) -> Callable[[], object]:
        return partial(table.estimator_type(**options).fit, X_train, train[table.target])

    def bind_repro(*arguments: str) -> Callable[[], object]:
        return partial(run, "dvc", "repro", "--force", *arguments)

    def bind_command(name: str, file: str) -> Callable[[], object]:
        return partial(run, "svmflow", name, directory / file)

    is_regression = isinstance(model, AutoSVR)
    predict = model.predict_interval if isinstance(model, AutoSVR) else model.predict_proba
    model.explain(X_test[:1])  # The first call on a machine compiles.
    jobs: dict[str, tuple[Callable[[], object] | None, ...]] = {
        "Train with given parameters": (bind_repro("export"), None, bind_fit(params=model.params)),
        f"`predict`, with {'intervals' if is_regression else 'probabilities'}": (
            None,
            bind_command("predict", "test.csv"),
            partial(predict, X_test),
        ),
        f"`explain`, {_EXPLAINED_ROW_COUNT} rows": (
            None,
            bind_command("explain", "explained.csv"),
            partial(model.explain, X_test[:_EXPLAINED_ROW_COUNT]),
        ),
        "`evaluate`": (
            bind_repro("--single-item", "evaluate"),
            bind_command("evaluate", "test.csv"),
            partial(model.score, X_test, test[table.target]),
        ),
    }
    fit_seconds = _measure_seconds(bind_fit(text=list(table.text_columns)))
    seconds: Seconds = {"Select, tune and train": [None, new_seconds, fit_seconds]}
    for task, task_jobs in jobs.items():
        seconds[task] = [_measure_seconds(job) if job else None for job in task_jobs]
    name = table.file.partition(".")[0]
    return seconds, f"{name}: {len(frame):,} rows, {model.params_['kernel']} kernel"


def _measure_seconds(job: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time
