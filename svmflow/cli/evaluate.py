"""`svmflow evaluate`: score a saved model on labeled new rows, or compare it with another."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from svmflow.cli.evaluation_report import EvaluationReport, GroupSubset, SubsetScores
from svmflow.cli.inputs import build_no_rows_error, open_model, open_table, read_rows
from svmflow.cli.output import print_diagnostics
from svmflow.data.columns import get_input_names, normalize_name
from svmflow.data.dataset import SplitStrategy
from svmflow.errors import InputError, quote_text
from svmflow.evaluation import new_data
from svmflow.evaluation.new_data import LabeledRows, estimate_scores, select_ranking_sample
from svmflow.io.cells import Cells
from svmflow.io.header import MissingColumnError
from svmflow.io.target import has_target, read_labelled_target
from svmflow.kernels.definitions import Device
from svmflow.metrics.significance import ClassAlignment
from svmflow.model.inference import InferenceData
from svmflow.model.table_model import TableModel
from svmflow.parallel.workers import ProgressCallback
from svmflow.utils.progress import show_progress
from svmflow.utils.types import BoolArray, IndexArray, TargetArray

_RETRAIN_HINT = "Train it again: run `svmflow upgrade`, then `dvc repro`."


def evaluate(
    file: Path,
    model: Path,
    against: Path | None = None,
    as_json: bool = False,
    encoding: str = "auto",
    device: Device = "cpu",
) -> None:
    paths = [model, against] if against else [model]
    options = zip(paths, ["--model", "--against"], strict=False)
    models = [open_model(path, option, device) for path, option in options]
    with show_progress("evaluate") as progress:
        report = _build_report(file, encoding, paths, models, progress)
    if as_json:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False))
    else:
        report.print_tables()


def _build_report(
    file: Path,
    encoding: str,
    paths: list[Path],
    models: list[TableModel],
    progress: ProgressCallback,
) -> EvaluationReport:
    model, training, alignment = models[0], models[0].training, None
    if models[1:]:
        alignment = new_data.align_models(model, models[1], list(map(str, paths)))
    cells, y_true, row_indices = _read_labeled_cells(file, models, encoding)
    by_model = [read_rows(table_model, cells) for table_model in models]
    rows = LabeledRows(by_model, y_true, new_data.read_split_values(model, cells))
    group_masks = [new_data.find_known_groups(table_model, cells) for table_model in models]
    del cells  # They take more memory than the parsed values.

    targets = [y_true, alignment.to_second_labels(y_true)] if alignment else [y_true]
    is_training = np.array(
        [
            new_data.find_training_rows(*pair, row_indices)
            for pair in zip(by_model, targets, strict=True)
        ]
    )
    if not (is_new := ~is_training.any(axis=0)).any():
        raise InputError(
            f"{'a' if alignment else 'the'} model was trained on every one of the {len(y_true):,} "
            f"row(s) in {file}, so scores would say nothing of new rows. Give other rows."
        )
    rows = rows.take(is_new)
    has_leakage = any(list(map(_check_unrecorded_training, paths, rows.by_model, strict=True)))
    _log_input_diagnostics(rows, paths, targets[-1][is_new])
    _log_group_warnings(rows, paths, group_masks)

    known_by_model = np.array([mask[is_new] for mask in group_masks if mask is not None])
    subsets = _partition_by_group(model, known_by_model, len(rows))
    primary, is_primary = next(iter(subsets.items()))
    # A model has an advantage on the groups that only it was trained on.
    has_leakage |= (
        primary == GroupSubset.KNOWN and (known_by_model != known_by_model[0])[:, is_primary].any()
    )
    comparisons = rows.by_model[0].compare_columns() if training else ()
    return EvaluationReport(
        paths,
        training,
        is_training.sum(axis=1).tolist(),
        len(y_true) - len(rows),
        has_leakage,
        _score_subsets(rows, subsets, alignment, progress),
        {comparison.column.name: comparison.measure_drift() for comparison in comparisons},
    )


def _partition_by_group(
    model: TableModel, known_by_model: BoolArray, row_count: int
) -> dict[GroupSubset, BoolArray]:
    """Return the non-empty subsets to score. The first is comparable with cross-validation."""
    subsets = {GroupSubset.ALL: np.ones(row_count, bool)}
    if not len(known_by_model):
        return subsets
    if model.training and model.training.split_strategy is SplitStrategy.GROUPS:
        subsets.clear()  # Every validation row was of a new group.
    is_known_group = known_by_model.any(axis=0)
    subsets |= {GroupSubset.NEW: ~is_known_group, GroupSubset.KNOWN: is_known_group}
    return {subset: mask for subset, mask in subsets.items() if mask.any()}


def _score_subsets(
    rows: LabeledRows,
    subsets: dict[GroupSubset, BoolArray],
    alignment: ClassAlignment | None,
    progress: ProgressCallback,
) -> list[SubsetScores]:
    """Score each subset. Only the first is tested against the reference model."""
    results: list[SubsetScores] = []

    def report_progress(fraction: float) -> None:
        progress((len(results) + fraction) / len(subsets))

    for subset, mask in subsets.items():
        if results and mask.all():  # The same rows as the first subset.
            results.append(replace(results[0], subset=subset))
        else:
            reference = None if results else alignment
            estimates = estimate_scores(rows.take(mask), reference, report_progress)
            results.append(SubsetScores(subset, int(mask.sum()), estimates))
    return results


def _log_input_diagnostics(
    rows: LabeledRows, paths: list[Path], reference_targets: TargetArray
) -> None:
    notes, warnings = rows.by_model[0].collect_diagnostics()
    for path, reference_rows in zip(paths[1:], rows.by_model[1:], strict=True):
        _, reference_warnings = reference_rows.collect_diagnostics()
        warnings += [f"for {path}, {text}" for text in reference_warnings if text not in warnings]
        if reference_rows.model.classes and (count := np.count_nonzero(reference_targets < 0)):
            notes.append(f"{path} never saw the class of {count:,} row(s), and gets them wrong.")
    class_count = len(rows.by_model[0].model.classes)
    if (size := len(select_ranking_sample(rows.y_true, class_count))) < len(rows):
        notes.append(f"ROC AUC, average precision and log loss use a sample of {size:,} rows.")
    print_diagnostics(notes, warnings)


def _log_group_warnings(
    rows: LabeledRows, paths: list[Path], group_masks: list[BoolArray | None]
) -> None:
    warnings, records = [], [data.model.training for data in rows.by_model]
    if records[0] and records[0].split_column and rows.split_values is None:
        warnings.append(
            f"training was split by {quote_text(records[0].split_column)}, which is absent from "
            "the file or has missing values. The confidence intervals assume that dependent rows "
            "are adjacent."
        )
    for path, training, mask in zip(paths, records, group_masks, strict=True):
        if training and training.split_strategy is SplitStrategy.GROUPS and mask is None:
            hint = _RETRAIN_HINT if training.split_column else "Give only rows of new groups."
            if training.groups:
                hint = f"Add the column {quote_text(training.groups.column_name)}."
            warnings.append(
                f"rows of the groups that {path} was trained on cannot be identified, and would "
                f"inflate its scores. {hint}"
            )
    print_diagnostics([], warnings)


def _read_labeled_cells(
    file: Path, models: list[TableModel], encoding: str
) -> tuple[Cells, TargetArray, IndexArray]:
    """Return the rows that have a target, those targets, and their indices among the data rows."""
    model = models[0]
    input_names: dict[str, str] = {}
    for table_model in models:
        for name in get_input_names(table_model.columns):
            input_names.setdefault(normalize_name(name), name)
    required_columns = [*input_names.values(), model.target]
    try:
        cells, row_indices = open_table(file, required_columns, encoding, "Skipped")
    except MissingColumnError as error:
        if error.names != [model.target]:
            raise
        raise InputError(
            f"{error}\nScores need the target. For rows without it, use `svmflow predict`."
        ) from None
    if not len(row_indices):
        raise build_no_rows_error(cells)
    cells = cells.take(row_indices)
    y_true = read_labelled_target(cells, model.target_schema, model.classes)
    if not (is_labeled := has_target(y_true)).any():
        raise InputError(
            f"{file}: the target, {quote_text(model.target)}, is missing in every row. "
            "Fill it in, or use `svmflow predict`."
        )
    if count := np.count_nonzero(~is_labeled):
        line = cells.lines[is_labeled.argmin()]
        print_diagnostics(
            [f"Skipped {count:,} row(s) with no target, first on {cells.row_noun} {line}."]
        )
    labeled_indices = np.flatnonzero(is_labeled)
    return cells.take(labeled_indices), y_true[labeled_indices], labeled_indices


def _check_unrecorded_training(path: Path, rows: InferenceData) -> bool:
    """Warn of a model with no training record. Return whether it was trained on any of `rows`."""
    if rows.model.training:
        return False
    absent = "its training rows, its cross-validation scores or its column ranges"
    print_diagnostics(
        [f"{path} is from an earlier svmflow, and does not record {absent}. {_RETRAIN_HINT}"]
    )
    if count := np.count_nonzero(new_data.find_support_vectors(rows)):
        warning = (
            f"{path} was trained on at least {count:,} of these rows, and cannot identify the "
            "others, so its scores are biased. Give only new rows, or train it again."
        )
        print_diagnostics([], [warning])
    return bool(count)
