"""Latency and throughput of a served model: python -m benchmarks.serving

ONNX Runtime must be installed: npm ci --ignore-scripts --prefix tests/onnx
"""

import json
import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from sklearn.svm import SVC

from benchmarks.fitness import make_fitness_table
from svmflow import AutoSVC, load_model
from svmflow.cli.export import export
from svmflow.kernels.definitions import sigma_to_gamma

NODE_DIRECTORY = Path(__file__).parents[1] / "tests" / "onnx"
_BATCH_ROW_COUNT = 100_000
_SIGMA = 2.0
_PARAMS = {
    "kernel": "rbf",
    "sigma": _SIGMA,
    "C": 1.0,
    "loss": "hinge",
    "scaling": "standard",
    "column_weights": "none",
    "missing_indicator": False,
}


def run_onnx_runtime(path: Path, columns: Any, repeat_count: int = 0) -> dict[str, Any]:
    """Return the report of run_model.mjs for `columns`, with the outputs as arrays."""
    values = {
        name: [None if pd.isna(value) else value for value in column.tolist()]
        for name, column in columns.items()
    }
    command = ["node", str(NODE_DIRECTORY / "run_model.mjs"), str(path), str(repeat_count)]
    process = subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    report = json.loads(process.stdout)
    outputs = report["outputs"].items()
    return report | {"outputs": {n: np.reshape(out["data"], out["dims"]) for n, out in outputs}}


def _make_rows(row_count: int, seed: int) -> tuple[pd.DataFrame, pd.Series]:
    table = make_fitness_table(row_count, seed)
    table["smokes"] = table.smokes.replace({"0": "no", "1": "yes"})  # For OrdinalEncoder.
    return table.drop(columns="is_fit"), table.is_fit


def _fit_pipeline(X: pd.DataFrame, y: pd.Series) -> Any:
    encoder = make_column_transformer(
        (OrdinalEncoder(), make_column_selector(dtype_exclude="number")),
        remainder=SimpleImputer(strategy="median"),
    )
    svm = CalibratedClassifierCV(SVC(gamma=sigma_to_gamma("rbf", _SIGMA)), ensemble=False)
    return make_pipeline(encoder, StandardScaler(), svm).fit(X, y)


def _measure_seconds(estimator: Any, rows: pd.DataFrame, repeat_count: int) -> float:
    durations = timeit.repeat(lambda: estimator.predict_proba(rows), number=1, repeat=repeat_count)
    return statistics.median(durations)


def main() -> None:
    X, y = _make_rows(2000, seed=0)
    batch, _ = _make_rows(_BATCH_ROW_COUNT, seed=1)
    with tempfile.TemporaryDirectory() as directory:
        model_path, onnx_path = Path(directory, "model.npz"), Path(directory, "model.onnx")
        AutoSVC(params=_PARAMS).fit(X, y).save(model_path)
        export(model_path, onnx_path)
        model, pipeline = load_model(model_path), _fit_pipeline(X, y)
        reports = [run_onnx_runtime(onnx_path, *case) for case in ((X[:1], 1000), (batch, 3))]
    error = np.abs(reports[1]["outputs"]["probabilities"] - model.predict_proba(batch)).max()
    seconds = {"ONNX Runtime, Node.js": [report["seconds"] for report in reports]}
    for name, estimator, repeat_count in ("load_model", model, 3), ("scikit-learn", pipeline, 1):
        latency = _measure_seconds(estimator, X[:1], 200)
        seconds[name] = [latency, _measure_seconds(estimator, batch, repeat_count)]
    print(f"| | One row, ms | {_BATCH_ROW_COUNT:,} rows, rows/s |\n|---|---|---|")
    for name, (latency, duration) in seconds.items():
        print(f"| {name} | {1000 * latency:.2f} | {_BATCH_ROW_COUNT / duration:,.0f} |")
    reference = pipeline[-1].calibrated_classifiers_[0].estimator
    print(
        f"Support vectors: {len(model.model_.svm.solution.support):,} in svmflow, "
        f"{len(reference.support_):,} in scikit-learn. "
        f"ONNX Runtime's probabilities are within {error:.1e} of load_model's."
    )


if __name__ == "__main__":
    main()
