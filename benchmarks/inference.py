"""Inference with a trained model: explanations, batch evaluation and single-record latency."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.cases import PUBLIC_DATA
from benchmarks.fitness import make_fitness_table
from benchmarks.measure import print_heading, print_row, run_process, time_interleaved
from svmflow import AutoSVC, load_model
from svmflow.data.dataset import Dataset, Features
from svmflow.inspection.explainer import explain_rows
from svmflow.model.files import read_model
from svmflow.monitoring.summary import select_background_rows
from svmflow.project import paths, template
from svmflow.utils.storage import load_record
from svmflow.utils.types import FloatArray

_ROW_COUNT, _SHAP_ROW_COUNT = 100, 4
_TARGET_ERROR = 0.02


def benchmark_after_training() -> None:
    """`explain` against shap, `evaluate` on a million rows, and one record from Python."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        fitness = partial(_train_project, file="fitness_dataset.csv", target="is_fit")
        adult = partial(_train_project, file="adult.csv", target="salary", sigma=7)
        models = {
            "fitness": fitness(Path(temporary_directory, "fitness")),
            "fitness, 6 components": fitness(Path(temporary_directory, "pca"), sigma=2, pca=6),
            "fitness, poly": fitness(
                Path(temporary_directory, "poly"), sigma=2, kernel="poly", coef0=1
            ),
            "adult": adult(Path(temporary_directory, "adult")),
            "fitness, learned": fitness(
                Path(temporary_directory, "learned"), kernel="learned", loss="squared_hinge"
            ),
        }
        columns = ["Model", "svmflow", "Error", "shap coalitions", "shap", "Error", "Ratio"]
        print_heading(
            "CPU seconds per row, and maximum error relative to the largest Shapley value", columns
        )
        for name, path in models.items():
            print_row(name, *_compare_with_shap(path))
        _benchmark_commands(models["adult"], Path(temporary_directory))
        _benchmark_record_latency(models["fitness"])


def benchmark_first_prediction() -> None:
    """A process that loads a model and predicts one row, with an empty and a warm cache."""
    program = """
from svmflow import AutoSVC, load_model
model = load_model("model.npz")
model.predict(dict.fromkeys(model.feature_names_in_))
"""
    table = make_fitness_table(2000, 0)
    params = {"kernel": "rbf", "sigma": 1.0, "C": 1.0, "loss": "hinge"}
    model = AutoSVC(params=params).fit(table.drop(columns="is_fit"), table.is_fit)
    print_heading("First prediction, in seconds", ["With an empty cache", "With a warm cache"])
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model.npz"))
        run = partial(run_process, "python", "-c", program, NUMBA_CACHE_DIR=directory)
        print_row(*(f"{run(directory=Path(directory)).seconds:.2f}" for _ in range(2)))


def _train_project(directory: Path, file: str, target: str, **params: object) -> Path:
    template.write_project(directory)
    data = {"data.path": str(PUBLIC_DATA / file), "data.target": target}
    template.set_params(directory, data | params)
    run_process("git", "init", directory=directory)
    run_process("dvc", "repro", "export", directory=directory)
    return directory / paths.MODEL


def _compare_with_shap(path: Path) -> list[str]:
    """Give shap the same background and decision function. All coalitions give the reference."""
    import shap

    model = read_model(path)
    train, test = (
        load_record(path.parents[1] / partition, Dataset).features
        for partition in (paths.TRAIN, paths.TEST)
    )

    def compute_decisions(values: FloatArray) -> FloatArray:
        batches = np.array_split(values, len(values) // 20_000 + 1)
        X_batches = (
            model.preprocessor.transform(replace(train, values=batch)) for batch in batches
        )
        return np.concatenate(
            [model.svm.compute_decision_values(batch)[:, 0] for batch in X_batches]
        )

    explainer = shap.KernelExplainer(compute_decisions, train.values[select_background_rows(train)])

    def explain_with_shap(coalition_count: int) -> FloatArray:
        np.random.seed(0)
        rows = test.values[:_SHAP_ROW_COUNT]
        return explainer.shap_values(rows, nsamples=coalition_count, l1_reg=False, silent=True)

    def explain_with_svmflow(rows: Features) -> FloatArray:
        return explain_rows(model, rows).shap_values

    def compute_error(shap_values: FloatArray) -> float:
        return float(
            (np.abs(shap_values - expected).max(axis=1) / np.abs(expected).max(axis=1)).max()
        )

    expected = explain_with_shap(2 ** len(model.columns))
    svmflow_error = compute_error(explain_with_svmflow(test.take(slice(_SHAP_ROW_COUNT))))
    _, svmflow_seconds = _measure_cpu_time(
        partial(explain_with_svmflow, test.take(slice(_ROW_COUNT)))
    )
    for coalition_count in (2**power for power in range(6, len(model.columns) + 1)):
        shap_values, seconds = _measure_cpu_time(partial(explain_with_shap, coalition_count))
        if compute_error(shap_values) <= _TARGET_ERROR:
            break
    svmflow_row_seconds, shap_row_seconds = svmflow_seconds / _ROW_COUNT, seconds / _SHAP_ROW_COUNT
    cells = (
        f"{svmflow_row_seconds:.3g}",
        f"{svmflow_error:.1e}",
        f"{coalition_count}",
        f"{shap_row_seconds:.3g}",
        f"{compute_error(shap_values):.1e}",
    )
    return [*cells, f"{shap_row_seconds / svmflow_row_seconds:.1f}"]


def _measure_cpu_time(job: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.process_time()
    return job(), time.process_time() - start_time


def _benchmark_commands(model: Path, directory: Path) -> None:
    table = pd.read_csv(PUBLIC_DATA / "adult.csv")
    large_table = table.sample(10**6, replace=True, random_state=0)
    # No row may be a training row, or `evaluate` would exclude it.
    large_table.assign(fnlwgt=large_table.fnlwgt + np.arange(10**6) % 999 + 1).to_csv(
        directory / "large.csv", index=False
    )
    print_heading("Commands on adult", ["Command", "Seconds", "MB"])
    for title, command in {
        "`evaluate`, a million rows": ["evaluate", "large.csv"],
        "`evaluate --against`, a million rows": ["evaluate", "large.csv", "--against", str(model)],
    }.items():
        completed = run_process("svmflow", *command, "--model", model, directory=directory)
        print_row(title, f"{completed.seconds:.1f}", f"{completed.megabytes:.0f}")


def _benchmark_record_latency(path: Path) -> None:
    model, table = load_model(path), pd.read_csv(PUBLIC_DATA / "fitness_dataset.csv")[:200]
    records_by_format = {
        "A dict": table.to_dict("records"),
        "A dict of strings": table.astype(str).to_dict("records"),
        "A DataFrame": [table[index : index + 1] for index in range(len(table))],
    }
    jobs = {
        name: partial(_predict_records, model.predict, rows)
        for name, rows in records_by_format.items()
    }
    print_heading("Single-record latency on the fitness model", ["Input", "Milliseconds"])
    for name, timing in time_interleaved(jobs).items():
        print_row(name, f"{1000 * timing.seconds / len(table):.2f}")


def _predict_records(predict: Callable[[Any], Any], records: list[Any]) -> None:
    for record in records:
        predict(record)
