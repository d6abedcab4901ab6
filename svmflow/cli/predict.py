"""`svmflow predict`: write the input's rows, each followed by its prediction."""

from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svmflow.cli.inputs import open_model, open_table, read_rows
from svmflow.cli.output import (
    Escape,
    open_csv_output,
    print_diagnostics,
    print_to_stderr,
    resolve_csv_path,
)
from svmflow.data.columns import get_input_names, normalize_name
from svmflow.data.dataset import Features
from svmflow.errors import InputError, quote_text
from svmflow.io.cells import Cells
from svmflow.kernels.definitions import Device
from svmflow.model.inference import InferenceData
from svmflow.model.table_model import TableModel
from svmflow.utils.progress import show_progress
from svmflow.utils.spreadsheet import format_csv
from svmflow.utils.types import IndexArray, Task

_FLAG_COLUMN = "out_of_range"


def predict(
    file: Path, model: Path, output: Path | None, encoding: str = "auto", device: Device = "cpu"
) -> None:
    table_model = open_model(model, device=device)
    destination = resolve_csv_path(output, [file, model])
    names = get_input_names(table_model.columns)
    cells, row_indices = open_table(file, names, encoding, "Gave no label to")
    header = _build_header(table_model, cells)
    rows = read_rows(table_model, cells.take(row_indices))
    with open_csv_output(destination) as (stream, escape):
        stream.write(format_csv([list(map(escape, header))]).encode())
        flagged_count, column_counts = _write_rows(cells, row_indices, rows, stream, escape)
        notes, warnings = rows.collect_diagnostics()
        if flagged_count:
            name = table_model.feature_names[column_counts.argmax()]
            notes.append(
                f"{flagged_count:,} row(s) lie outside the training range, "
                f"{column_counts.max():,} of them in {quote_text(name)}: see the column "
                f"{quote_text(header[-1])}."
            )
        print_diagnostics(notes, warnings)
    if output:
        print_to_stderr(f"Wrote {len(cells):,} rows to {output}.")


def _write_rows(
    cells: Cells, row_indices: IndexArray, rows: InferenceData, stream: IO[bytes], escape: Escape
) -> tuple[int, IndexArray]:
    """Write `cells`, with predictions at `row_indices`.

    Return the count of rows that are out of range, in all and for each column.
    """
    flagged_count, column_counts = 0, np.zeros(len(rows.model.columns), np.int64)
    with show_progress("predict") as progress:
        for batch in rows.iter_batches(len(cells), len(cells.columns)):
            data_rows = slice(*np.searchsorted(row_indices, [batch.start, batch.stop]))
            features = rows.get_features(data_rows)
            is_outside = rows.model.flag_out_of_range_cells(features)
            is_flagged = is_outside.any(axis=1)
            column_counts += is_outside.sum(axis=0)
            flagged_count += int(is_flagged.sum())
            outputs = _predict_columns(rows.model, features, escape)
            outputs.append(np.where(is_flagged, "true", "false").astype(object))
            frame = _build_frame(cells, batch, outputs, row_indices[data_rows], escape)
            frame.to_csv(stream, header=False, index=False, lineterminator="\n")
            progress(batch.stop / len(cells))
    return flagged_count, column_counts


def _build_header(model: TableModel, cells: Cells) -> list[str]:
    added = ["predicted"]
    if model.calibration:
        added += [f"probability_{name}" for name in model.classes]
    if model.residual_quantiles:
        added += ["predicted_lower", "predicted_upper"]
    existing = set(map(normalize_name, cells.header))
    if conflicts := [name for name in added if normalize_name(name) in existing]:
        raise InputError(
            f"{cells.source} already has a column {quote_text(conflicts[0])}. Rename or remove it."
        )
    flag_name = _FLAG_COLUMN
    while normalize_name(flag_name) in existing:  # It is a plausible name for a feature.
        flag_name = f"predicted_{flag_name}"
    return [*cells.header, *added, flag_name]


def _predict_columns(model: TableModel, features: Features, escape: Escape) -> list[NDArray[Any]]:
    """Return the values and their bounds, or the labels and each class's probability."""
    if model.task is Task.REGRESSION:
        predicted = model.predict(features)
        intervals = model.predict_interval(features, predicted)
        return [predicted, intervals.lower, intervals.upper] if intervals else [predicted]
    class_names = _escape_all(model.classes, escape)
    if not model.calibration:
        return [class_names[model.predict(features)]]
    X = model.preprocessor.transform(features)
    labels, probabilities = model.classifier.predict_with_probabilities(X)
    return [class_names[labels], *probabilities.round(6).T]


def _build_frame(
    cells: Cells, batch: slice, outputs: list[NDArray[Any]], row_indices: IndexArray, escape: Escape
) -> pd.DataFrame:
    """Join the raw cells of `batch` with `outputs`, which are empty outside `row_indices`."""
    raw_columns = [column.take(batch) for column in cells.columns]
    columns = [_escape_all(raw.raw_values.to_pylist(), escape)[raw.codes] for raw in raw_columns]
    for values in outputs:
        columns.append(np.full(batch.stop - batch.start, np.nan, values.dtype))
        columns[-1][row_indices - batch.start] = values
    return pd.DataFrame(
        {index: pd.Series(values, dtype=values.dtype) for index, values in enumerate(columns)}
    )


def _escape_all(values: list[str], escape: Escape) -> NDArray[Any]:
    return np.array([escape(value) for value in values], object)
