"""Store a run's test rows, and pair the test rows of two runs by their values.

`svmflow compare` reads these files from commits of any version, so their member names are a stored
format, independent of `Dataset`. Versions 0.1 and 0.2 used the same names in test.npz.
"""

import csv
import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from svmflow.data.columns import normalize_name
from svmflow.data.dataset import Dataset, combine_hashes, hash_cells
from svmflow.metrics.scores import Predictions
from svmflow.metrics.significance import ClassAlignment
from svmflow.utils.spreadsheet import escape_formula
from svmflow.utils.storage import atomic_write
from svmflow.utils.types import FloatArray, IndexArray


def save_test_rows(path: Path, test: Dataset) -> None:
    """Write the parts of `test` that `ScoredRows.from_files` reads."""
    features = {
        "columns": [{"name": column.name, "kind": column.kind} for column in test.features.columns],
        "levels": [{"keys": categories.keys} for categories in test.features.categories],
    }
    manifest = json.dumps({"content": {"features": features, "classes": test.classes}})
    members: dict[str, Any] = {
        "manifest": np.frombuffer(manifest.encode(), np.uint8),
        "rows": test.row_indices,
        "features.values": test.features.values,
        "units": test.group_indices,
    }
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **members)


@dataclass(frozen=True)
class ScoredRows:
    """Test rows with their predictions, in the order of the source file."""

    cell_hashes: dict[tuple[str, str], IndexArray]  # By column name and kind.
    classes: list[str]
    predictions: Predictions
    groups: IndexArray  # Empty for independent rows.

    @classmethod
    def from_files(cls, rows_path: Path, predictions_path: Path) -> ScoredRows:
        with np.load(rows_path, allow_pickle=False) as archive:
            content = json.loads(archive["manifest"].tobytes())["content"]
            order = np.argsort(archive["rows"])
            values = archive["features.values"][order]
            groups = archive.get("units", np.empty(0, np.int64))  # Absent in version 0.1.
        features, classes = content["features"], content["classes"]
        cell_hashes = {
            (normalize_name(column["name"]), column["kind"]): hash_cells(codes, categories["keys"])
            for column, categories, codes in zip(
                features["columns"], features["levels"], values.T, strict=True
            )
        }
        predictions = _read_predictions(predictions_path, classes)
        return cls(cell_hashes, classes, predictions, groups[order] if len(groups) else groups)


@dataclass(frozen=True)
class Pairing:
    shared_count: int
    # The candidate's, in the baseline's row and class order. None unless all rows are shared.
    predictions: Predictions | None


def pair_rows(baseline: ScoredRows, candidate: ScoredRows) -> Pairing:
    """Match rows that have the same target and the same values in all shared columns."""
    names = [[name.casefold() for name in run.classes] for run in (baseline, candidate)]
    shared_columns = [key for key in baseline.cell_hashes if key in candidate.cell_hashes]
    if sorted(names[0]) != sorted(names[1]) or not shared_columns:
        return Pairing(0, None)
    if len(set(names[0])) < len(names[0]):  # Only letter case distinguishes some classes.
        names = [baseline.classes, candidate.classes]
    predictions = ClassAlignment.from_keys(*names).align_predictions(candidate.predictions)
    baseline_hashes, candidate_hashes = (
        combine_hashes(
            hash_cells(targets.astype(np.float64)),
            (rows.cell_hashes[key] for key in shared_columns),
        )
        for rows, targets in (
            (baseline, baseline.predictions.y_true),
            (candidate, predictions.y_true),
        )
    )
    shared_count = (Counter(baseline_hashes.tolist()) & Counter(candidate_hashes.tolist())).total()
    if shared_count < max(len(baseline_hashes), len(candidate_hashes)):
        return Pairing(shared_count, None)
    ranks = np.argsort(np.argsort(baseline_hashes, kind="stable"))
    return Pairing(
        shared_count, predictions.take(np.argsort(candidate_hashes, kind="stable")[ranks])
    )


def _read_predictions(path: Path, classes: list[str]) -> Predictions:
    with path.open(encoding="utf-8", newline="") as file:
        header, *lines = csv.reader(file)
    columns = dict(zip(header, zip(*lines, strict=True), strict=True))
    target_columns = columns["actual"], columns["predicted"]
    if not classes:
        y_true, y_pred = np.array(target_columns, float)
        return Predictions(y_true, y_pred, 0)
    labels = {escape_formula(name): label for label, name in enumerate(classes)}
    y_true, y_pred = np.array([[labels[name] for name in column] for column in target_columns])

    def read_class_columns(prefix: str) -> FloatArray | None:
        if f"{prefix}_{classes[0]}" not in columns:
            return None
        return np.array([columns[f"{prefix}_{name}"] for name in classes], float).T

    scores = read_class_columns("score")
    if len(classes) == 2:
        scores = np.outer(np.array(columns["score"], float), [-1, 1])
    return Predictions(y_true, y_pred, len(classes), scores, read_class_columns("probability"))
