"""`svmflow explain`: the Shapley value of each feature for each row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from svmflow.cli.inputs import build_no_rows_error, open_model, open_table, read_rows
from svmflow.cli.output import (
    Escape,
    open_csv_output,
    print_diagnostics,
    print_to_stderr,
    resolve_csv_path,
    resolve_output_path,
    validate_figure_suffix,
)
from svmflow.data.columns import get_input_names
from svmflow.errors import InputError
from svmflow.inspection.explainer import (
    Explanations,
    RowExplanation,
    explain_rows,
    format_mean_shap_values,
)
from svmflow.io.cells import Cells
from svmflow.io.header import Header
from svmflow.model.inference import InferenceData
from svmflow.model.table_model import TableModel
from svmflow.utils.progress import show_progress
from svmflow.utils.spreadsheet import format_csv
from svmflow.utils.types import IndexArray

_RESERVED_COLUMNS = ["row", "predicted", "baseline"]
_MAX_PRINTED_ROWS = 3
_MAX_PRINTED_SELECTED_ROWS = 20
_MAX_RELATIVE_ERROR = 0.01  # Relative to a row's largest Shapley value.


def explain(
    file: Path,
    model: Path,
    rows: list[int] | None = None,
    output: Path | None = None,
    plot: Path | None = None,
    encoding: str = "auto",
) -> None:
    table_model = open_model(model)
    if table_model.training is None:
        raise InputError(
            f"{model} is from an earlier svmflow, and holds no sample of its training rows to "
            "explain against. Train it again: run `svmflow upgrade`, then `dvc repro`."
        )
    destination = resolve_csv_path(output, [file, model])
    plot_path = _resolve_plot_path(plot, [file, model], destination)
    cells, data_indices = open_table(
        file, get_input_names(table_model.columns), encoding, "Skipped"
    )
    selected = _select_rows(cells, data_indices, rows)
    inference_data = read_rows(table_model, cells.take(data_indices))
    print_diagnostics(*inference_data.collect_diagnostics())

    printed_rows: list[RowExplanation] = []
    max_printed = _MAX_PRINTED_SELECTED_ROWS if rows else _MAX_PRINTED_ROWS
    mean_magnitudes, imprecise_count = np.zeros(len(table_model.columns)), 0
    with open_csv_output(destination) as (csv_file, escape):
        # A feature with a reserved name gets a numeric suffix, as in pandas.
        header = Header(0, _RESERVED_COLUMNS + table_model.feature_names).names
        csv_file.write(format_csv([list(map(escape, header))]).encode())
        for batch, explanations in _explain_batches(
            inference_data.take(np.searchsorted(data_indices, selected))
        ):
            csv_file.write(
                format_csv(
                    _format_rows(table_model, selected[batch], explanations, escape)
                ).encode()
            )
            printable = enumerate(selected[batch][: max_printed - len(printed_rows)].tolist())
            printed_rows += [
                RowExplanation.from_explanations(table_model, cells, row, explanations, index)
                for index, row in printable
            ]
            magnitudes = np.abs(explanations.shap_values)
            mean_magnitudes += magnitudes.sum(axis=0) / len(selected)
            imprecise_count += int(
                (explanations.errors > _MAX_RELATIVE_ERROR * magnitudes.max(axis=1) + 1e-9).sum()
            )
        if plot_path:
            _plot_waterfall(plot_path, printed_rows[0])

    print_to_stderr(*(line for row in printed_rows for line in row.format_lines()))
    if len(selected) > len(printed_rows):
        print_to_stderr(*format_mean_shap_values(table_model, mean_magnitudes, len(selected)))
    if imprecise_count:
        subject = f"the Shapley values of {imprecise_count:,} row(s)"
        print_diagnostics([], [f"{subject} may be off by over 2% of the largest."])
    if output:
        print_to_stderr(f"Wrote {len(selected):,} row(s) to {output}.")
    if plot:
        print_to_stderr(
            f"Drew row {selected[0]} in {plot}."
            + " Pick another with --rows." * (len(selected) > 1)
        )


def _resolve_plot_path(plot: Path | None, inputs: list[Path], csv_path: Path | None) -> Path | None:
    if plot is None:
        return None
    validate_figure_suffix(plot)
    if (resolved := resolve_output_path(plot, inputs)) == csv_path:
        raise InputError(f"--plot and -o are both {plot}. Give each its own file.")
    return resolved


def _plot_waterfall(path: Path, row: RowExplanation) -> None:
    from svmflow.report.figures import plot_waterfall
    from svmflow.report.style import save_figure  # matplotlib is slow to import.

    save_figure(path, plot_waterfall, row)


def _select_rows(cells: Cells, data_indices: IndexArray, rows: list[int] | None) -> IndexArray:
    """Return the row indices to explain, numbered from 0 as in the output of `predict`."""
    if not len(data_indices):
        raise build_no_rows_error(cells)
    for row in rows or []:
        if not 0 <= row < len(cells):
            raise InputError(
                f"--rows {row}: {cells.source} has {len(cells):,} row(s), numbered from 0 to "
                f"{len(cells) - 1}. Choose one of those."
            )
    if not rows:
        return data_indices
    if len(skipped := np.setdiff1d(rows, data_indices)):
        raise InputError(
            f"--rows {skipped[0]}: {cells.describe_row(skipped[0])} is empty, a header or a total. "
            "Choose another row."
        )
    return np.array(rows)


def _explain_batches(rows: InferenceData) -> Iterator[tuple[slice, Explanations]]:
    with show_progress("explain") as progress:
        row_counts: list[int] = []

        def report_progress(row_count: int) -> None:
            row_counts.append(row_count)
            progress((batch.start + sum(row_counts)) / len(rows))

        for batch in rows.iter_batches(min_width=1024):
            row_counts.clear()
            yield batch, explain_rows(rows.model, rows.get_features(batch), report_progress)


def _format_rows(
    model: TableModel, rows: IndexArray, explanations: Explanations, escape: Escape
) -> Iterator[list[Any]]:
    names = list(map(escape, model.classes))
    # Adding 0 turns a negative zero into 0.
    numbers = np.column_stack([explanations.baselines, explanations.shap_values]) + 0.0
    for row, prediction, shap_values in zip(
        rows, explanations.y_pred.tolist(), numbers, strict=True
    ):
        predicted = names[prediction] if names else f"{prediction:.10g}"
        yield [row, predicted, *(f"{number:.10g}" for number in shap_values.tolist())]
