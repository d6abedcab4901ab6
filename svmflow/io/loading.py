"""Build a typed data set from a file or from cells, with a note on every decision."""

from collections import defaultdict
from dataclasses import replace
from itertools import starmap
from pathlib import Path

import numpy as np

from svmflow.config import Config
from svmflow.data.columns import (
    ColumnSchema,
    get_input_names,
    is_column_name,
    match_names,
    normalize_name,
)
from svmflow.data.dataset import Dataset, Features
from svmflow.errors import InputError, format_close_matches, quote_text
from svmflow.io.categories import infer_category_schema
from svmflow.io.cells import Cells, RawColumn
from svmflow.io.exclusion import (
    ROLES,
    find_exclusion_reason,
    parse_metadata_as_trained,
    parse_metadata_column,
)
from svmflow.io.expressions import FeatureError, parse_expression
from svmflow.io.files import read_table
from svmflow.io.header import find_data_rows, validate_single_header
from svmflow.io.inference import (
    ExclusionReason,
    infer_numeric_schema,
    infer_schema,
    infer_special_values,
    is_integer_code,
)
from svmflow.io.parsing import (
    ParsedColumn,
    Parser,
    assemble_features,
    clear_missing_values,
    compute_feature,
    find_input_index,
    read_as_trained,
    validate_unique_name,
)
from svmflow.io.target import TargetOptions, has_target, read_labelled_target, read_target
from svmflow.utils.types import IndexArray, TargetArray

MAX_ROWS = 10_000_000
_MAX_LISTED_FEATURES = 12
_EXCLUDING_SETTINGS = {"drop": ExclusionReason.DROPPED, **ROLES}
_INVALID_CELLS_HINT = (
    "Correct each cell, or list its value under data.missing_values in params.yaml, where "
    "`invalid` stands for all of them. If a column holds categories, list it under "
    "data.categorical."
)
_KIND_DESCRIPTIONS = {
    "number": "numbers",
    "date": "dates",
    "binary": "two values, 0 and 1",
    "category": "categories",
    "text": "text",
    "list": "lists of tags",
}


def load_dataset(config: Config, *, infer_task: bool = False) -> Dataset:
    """Read the table at `data.path`, and the one at `split.test_path` if that is set.

    Parameters
    ----------
    config : Config
        Supplies `task`, `features` and the sections `data` and `split`.
    infer_task : bool, default=False
        Infer classification or regression from the target, and ignore `config.task`.

    Returns
    -------
    Dataset
        The labelled rows, with a note on each inferred decision.
    """
    path, encoding = Path(config.data.path), config.data.encoding
    dataset = build_dataset(
        read_table(path, [config.data.target], encoding, MAX_ROWS), config, infer_task=infer_task
    )
    if config.split.test_path is None:
        return dataset
    if (test_path := Path(config.split.test_path)).exists() and test_path.samefile(path):
        raise InputError(
            f"split.test_path is {path}, the table itself. Give other rows, or none.",
            "split.test_path",
        )
    test = _load_test_file(dataset, test_path, encoding)
    return replace(dataset, test_file=test, notes=dataset.notes + test.notes)


def build_dataset(cells: Cells, config: Config, *, infer_task: bool = False) -> Dataset:
    """Infer the schema of each column, and parse the cells by it.

    Parameters
    ----------
    cells : Cells
        The raw table, from `read_table` or `read_frame`. It must have the column `data.target`.
    config : Config
        Supplies `task`, `features` and the sections `data` and `split`. Their paths are ignored.
    infer_task : bool, default=False
        Infer classification or regression from the target, and ignore `config.task`.

    Returns
    -------
    Dataset
        The labelled rows, with a note on each inferred decision.
    """
    cells, row_notes = _select_data_rows(cells)
    missing_values = list(config.data.missing_values)
    cells = replace(
        cells, columns=[clear_missing_values(column, missing_values) for column in cells.columns]
    )
    (target_column,) = cells.get_columns([config.data.target])
    name = target_column.name
    validate_unique_name(cells, target_column)
    settings = _resolve_column_settings(cells, name, config)
    validate_single_header(cells, target_column)
    parser = Parser(cells)
    options = TargetOptions(
        None if infer_task else config.task,
        config.data.positive,
        is_categorical=settings.get(name) == "categorical",
        is_numeric=settings.get(name) == "numeric",
        missing_values=missing_values,
    )
    parsed_target = read_target(parser, target_column, options)

    rows, target_notes = _find_labelled_rows(cells, parsed_target.values)
    targets = parsed_target.values[rows]
    parser.select_rows(rows)
    reader = _FeatureReader(parser, config, settings, targets)
    features, metadata, column_notes = reader.read_features()
    notes = parsed_target.notes + target_notes + row_notes + column_notes + cells.notes
    return Dataset(
        features, name, parsed_target.classes, targets, rows, notes,
        target_schema=parsed_target.schema, line_numbers=cells.lines[rows].astype(np.int64),
        metadata_columns=metadata,
        dropped_columns=[column for column, setting in settings.items() if setting == "drop"],
    )  # fmt: skip


def _select_data_rows(cells: Cells) -> tuple[Cells, list[str]]:
    rows, notes = find_data_rows(cells, "Skipped")
    if not len(rows):
        raise InputError(f"{cells.source} has a header, but no rows.")
    return cells.take(rows), notes


def _find_labelled_rows(cells: Cells, targets: TargetArray) -> tuple[IndexArray, list[str]]:
    rows = np.flatnonzero(is_labelled := has_target(targets))
    note = (
        f"Set aside {len(cells) - len(rows):,} row(s) with no target, "
        f"first on {cells.row_noun} {cells.lines[is_labelled.argmin()]}."
    )
    return rows, [] if is_labelled.all() else [note]


def _load_test_file(training: Dataset, path: Path, encoding: str) -> Dataset:
    required = [training.target, *get_input_names(training.features.columns)]
    cells, row_notes = _select_data_rows(read_table(path, required, encoding, MAX_ROWS))
    targets = read_labelled_target(cells, training.target_schema, training.classes)
    rows, target_notes = _find_labelled_rows(cells, targets)
    if not len(rows):
        raise InputError(f"{path} has no row with a target, so it cannot test the model.")
    cells = cells.take(rows)
    return replace(
        training,
        features=read_as_trained(cells, training.features),
        targets=targets[rows],
        row_indices=rows,
        notes=[f"In the test file: {note}" for note in target_notes + row_notes + cells.notes],
        line_numbers=cells.lines.astype(np.int64),
        metadata_columns=parse_metadata_as_trained(cells, training.metadata_columns),
    )


def _resolve_column_settings(cells: Cells, target: str, config: Config) -> dict[str, str]:
    """Map each column that `config` names to the key that names it."""
    settings: dict[str, str] = {}
    for setting in "drop", "numeric", "categorical", "text":
        parameter = f"data.{setting}"
        for listed in getattr(config.data, setting):
            name = _resolve_column_name(listed, parameter, cells)
            if name == target and setting in ("drop", "text"):
                raise InputError(
                    f"{parameter} lists the target, {quote_text(listed)}. Remove it from the list.",
                    parameter,
                )
            if settings.setdefault(name, setting) != setting:
                raise InputError(
                    f"{quote_text(listed)} is under both data.{settings[name]} and {parameter}. "
                    "Keep one.",
                    parameter,
                )
    for role, listed in ("group", config.split.group), ("time", config.split.time):
        if is_column_name(listed):
            parameter = f"split.{role}"
            name = _resolve_column_name(listed, parameter, cells)
            if name == target or settings.get(name) in ROLES:
                conflict = "the target" if name == target else "split.group as well"
                raise InputError(
                    f"{parameter}: {quote_text(name)} is {conflict}. Name another column.",
                    parameter,
                )
            settings[name] = role
    return settings


def _resolve_column_name(listed: str, parameter: str, cells: Cells) -> str:
    names = [column.name for column in cells.columns]
    if not (indices := match_names([listed], names)):
        raise InputError(
            f"{parameter}: {cells.source} has no column {quote_text(listed)}. "
            f"The nearest: {format_close_matches(listed, names)}.",
            parameter,
        )
    return names[indices[listed]]


class _FeatureReader:
    """Reads the columns other than the target, and computes those under `features`."""

    def __init__(
        self, parser: Parser, config: Config, settings: dict[str, str], targets: TargetArray
    ) -> None:
        self._parser, self._cells = parser, parser.cells
        self._config, self._settings, self._targets = config, settings, targets
        self._target_name = self._cells.get_columns([config.data.target])[0].name
        self._missing_values = list(config.data.missing_values)

    def read_features(self) -> tuple[Features, Features | None, list[str]]:
        """Return the features, the metadata columns, and notes on both."""
        features, metadata = [], []
        excluded, included = defaultdict(list), defaultdict(list)
        for column in self._cells.columns:
            if column.name == self._target_name:
                continue
            if isinstance(result := self._read_column(column), ExclusionReason):
                excluded[result.value].append(column.name)
                if parsed := parse_metadata_column(self._parser, column, result):
                    metadata.append(parsed)
            else:
                included[_describe_kind(result.schema)].append(column.name)
                features.append(result)
        derived = list(starmap(self._compute_feature, self._config.features.items()))
        self._parser.raise_if_invalid(_INVALID_CELLS_HINT, "data.missing_values")
        notes = [
            *(
                f"Left out, as {reason}: {_join_names(names)}."
                for reason, names in sorted(excluded.items())
                if reason != ExclusionReason.TIME.value  # The split may make it a feature.
            ),
            *(
                f"Read as {kind}: {_join_names(names, _MAX_LISTED_FEATURES)}."
                for kind, names in sorted(included.items())
            ),
            *dict.fromkeys(self._parser.notes),
            *map(_describe_derived_feature, derived),
        ]
        if not (features := features + derived):
            raise InputError(
                " ".join([f"{self._cells.source} has no column to learn from.", *notes])
            )
        return assemble_features(features), assemble_features(metadata) if metadata else None, notes

    def _read_column(self, column: RawColumn) -> ParsedColumn | ExclusionReason:
        if (setting := self._settings.get(column.name)) in _EXCLUDING_SETTINGS:
            return _EXCLUDING_SETTINGS[setting]
        if isinstance(schema := self._infer_schema(column), ExclusionReason):
            return schema
        parsed, notes = self._parse_column(column, schema)
        if setting is None:
            is_checkbox = ((parsed.distinct_values == 1) | column.is_missing).all()
            if schema.kind == "number" and is_checkbox:
                parsed, notes = self._parse_column(column, infer_category_schema(column))
            if reason := find_exclusion_reason(parsed, self._targets):
                return reason
            if is_integer_code(column, parsed):
                parsed = replace(parsed, schema=replace(parsed.schema, is_code=True))
        self._parser.notes += notes
        return parsed

    def _infer_schema(self, column: RawColumn) -> ColumnSchema | ExclusionReason:
        match self._settings.get(column.name):
            case "numeric":
                return infer_numeric_schema(column, self._parser.numbers)
            case "categorical":
                return infer_category_schema(column)
            case "text":
                return ColumnSchema(column.name, "text")
        return infer_schema(self._cells, column, self._parser.numbers)

    def _parse_column(
        self, column: RawColumn, schema: ColumnSchema
    ) -> tuple[ParsedColumn, list[str]]:
        is_repeated = self._cells.has_duplicate_name(column)
        schema = replace(schema, missing_values=self._missing_values, repeated=is_repeated)
        is_inferred = self._settings.get(column.name) != "numeric"
        return infer_special_values(column, self._parser.parse(column, schema), is_inferred)

    def _compute_feature(self, name: str, text: str) -> ParsedColumn:
        names = [column.name for column in self._cells.columns]
        other_names = [*names, *(other for other in self._config.features if other != name)]
        if normalize_name(name) in map(normalize_name, other_names):
            raise FeatureError(name, "a column has this name already. Choose another name.")
        input_names = parse_expression(name, text).column_names
        indices = dict.fromkeys(find_input_index(name, source, names) for source in input_names)
        inputs = [self._read_input(name, self._cells.columns[index]) for index in indices]
        schemas = [column.schema for column in inputs]
        parsed = compute_feature(
            ColumnSchema(name, "number", expression=text, inputs=schemas), inputs
        )
        if np.isnan(parsed.distinct_values).all():
            raise FeatureError(name, f"{quote_text(text)} is missing in every row. Correct it.")
        return parsed

    def _read_input(self, feature_name: str, column: RawColumn) -> ParsedColumn:
        """Parse a column that an expression uses, which need not be a feature itself."""
        if column.name != self._target_name:
            validate_unique_name(self._cells, column)
            if isinstance(schema := self._infer_schema(column), ExclusionReason):
                schema = infer_category_schema(column)
            parsed, notes = self._parse_column(column, schema)
            self._parser.notes += notes
            is_forced = self._settings.get(column.name) not in (None, *_EXCLUDING_SETTINGS)
            reason = find_exclusion_reason(parsed, self._targets)
            if is_forced or reason is not ExclusionReason.TARGET_COPY:
                return parsed
        role = "the target" if column.name == self._target_name else "a copy of the target"
        raise FeatureError(
            feature_name,
            f"{quote_text(column.name)} is {role}, so using it is data leakage. "
            "Remove it from the expression.",
        )


def _describe_derived_feature(parsed: ParsedColumn) -> str:
    schema, values = parsed.schema, parsed.distinct_values
    note = f"Computed {quote_text(schema.name)} as {quote_text(schema.expression, 100)}"
    if missing_count := np.count_nonzero(np.isnan(values)):
        note += f"; it is missing in {missing_count:,} row(s)"
    return note + ("; it is constant." if np.nanmin(values) == np.nanmax(values) else ".")


def _describe_kind(schema: ColumnSchema) -> str:
    if schema.time_format:
        return "times, in seconds"
    unit = f" in {quote_text(schema.unit)}" if schema.unit else ""
    return _KIND_DESCRIPTIONS[schema.kind] + unit


def _join_names(names: list[str], max_count: int | None = None) -> str:
    listed = names[:max_count]
    omitted = f" and {len(names) - len(listed):,} more" if len(listed) < len(names) else ""
    return ", ".join(map(quote_text, listed)) + omitted
