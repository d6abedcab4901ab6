"""Parse the target column, and infer whether the task is classification or regression."""

from dataclasses import dataclass, replace

import numpy as np

from svmflow.data.columns import ColumnSchema, get_natural_sort_key, normalize_text
from svmflow.data.dataset import Categories, is_constant, to_category_indices
from svmflow.errors import InputError, format_close_matches, quote_text
from svmflow.io import legacy
from svmflow.io.categories import compute_category_key, infer_category_schema
from svmflow.io.cells import Cells, RawColumn
from svmflow.io.datetimes import find_durations
from svmflow.io.inference import (
    LOW_CARDINALITY,
    find_sentinels,
    infer_numeric_schema,
    infer_special_values,
    is_numeric_column,
)
from svmflow.io.numbers import NumberCandidates
from svmflow.io.parsing import Parser, parse_as_trained
from svmflow.svm.multiclass import MAX_CLASSES
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray, Task

_MAX_GRADES = 12
_MIN_F_STATISTIC = 3  # For a feature's class means to differ by more than sampling noise.
_UNSEEN = -2
_REGRESSION_HINT = "To predict it as a number, set task: regression."
_POSITIVE_KEYS = ("1", "yes", "true", "+", "pos", "positive")


@dataclass(frozen=True)
class Target:
    schema: ColumnSchema
    classes: list[str]  # Empty for regression.
    values: TargetArray  # A missing class is -1, and a missing number NaN.
    notes: list[str]


@dataclass(frozen=True)
class TargetOptions:
    task: Task | None  # None infers it.
    positive: str
    is_categorical: bool  # data.categorical lists the target.
    is_numeric: bool  # data.numeric does.
    missing_values: list[str]


def read_target(parser: Parser, column: RawColumn, options: TargetOptions) -> Target:
    """Invalid cells are collected in `parser`."""
    has_positive = options.positive.casefold() != "auto"
    if options.task is Task.REGRESSION and (has_positive or options.is_categorical):
        conflict = "data.positive names a class" if has_positive else "data.categorical lists it"
        raise InputError(
            f"task is regression, so the target {quote_text(column.name)} is a number, but "
            f"{conflict}. Undo that, or set task: classification.",
            "data.positive" if has_positive else "data.categorical",
        )
    is_inferred = options.task is None and not (has_positive or options.is_categorical)
    if options.task is Task.REGRESSION or (
        is_inferred and (options.is_numeric or _is_continuous(parser, column))
    ):
        return _read_continuous_target(parser, column, options)
    return _read_classes(parser, column, options)


def read_labelled_target(cells: Cells, schema: ColumnSchema, classes: list[str]) -> TargetArray:
    """Parse a later file's target by the training schema. A missing value is -1 or NaN."""
    keys = [legacy.compute_key(name, schema) or "" for name in classes]
    (parsed,) = parse_as_trained(cells, [schema], [keys])
    if not classes:
        return parsed.get_values(slice(None))
    class_indices = {key: index for index, key in enumerate(keys)}
    lookup = np.array([*(class_indices.get(key, _UNSEEN) for key in parsed.categories.keys), -1])
    labels = lookup[to_category_indices(parsed.distinct_values)]
    (column,) = cells.get_columns([schema.name])
    names = ", ".join(map(quote_text, classes[:5])) + " and more" * (len(classes) > 5)
    cells.raise_if_any(
        column,
        labels == _UNSEEN,
        f"is a class that training never saw. It saw {names}.\nCorrect it, or remove the row.",
    )
    return labels[parsed.codes]


def has_target(targets: TargetArray) -> BoolArray:
    return targets >= 0 if targets.dtype.kind == "i" else ~np.isnan(targets)


def _is_continuous(parser: Parser, column: RawColumn) -> bool:
    """Numbers are continuous, except for two values, a few integer grades, or class numbers."""
    is_duration = find_durations(column)
    if is_duration.sum() > LOW_CARDINALITY and (is_duration | column.is_missing).all():
        return True
    is_number = parser.numbers.find_numbers(column)
    if column.is_missing.all() or not is_numeric_column(column, is_number):
        return False
    candidates = parser.numbers.get_candidates(column)
    values = np.where(is_number, candidates.select_values(), np.nan)
    is_number = is_number & ~np.isin(values, _find_class_sentinels(column, values))
    numbers, inverse = np.unique(values[is_number], return_inverse=True)
    counts = np.bincount(inverse, column.counts[is_number]).astype(np.int64)
    if len(numbers) <= 2:
        return False
    if (numbers % 1).any() or len(candidates.symbols.names) > 1 or len(numbers) > counts.sum() / 2:
        return True
    if len(numbers) <= _MAX_GRADES:  # A count has a tail too thin to split into classes.
        return len(numbers) > 3 and bool(counts[-1] == 1 or counts[0] == 1)
    if not _are_class_numbers(numbers, counts):
        return True
    labels = np.full(len(values), -1)
    labels[is_number] = inverse
    is_ordinal = _is_ordinal(parser, column, labels[column.codes], len(numbers))
    # With no evidence from the features, only a designed, balanced data set suggests classes.
    return bool(counts.max() > 1.2 * counts.min() + 1) if is_ordinal is None else is_ordinal


def _are_class_numbers(numbers: FloatArray, counts: IndexArray) -> bool:
    is_range = (
        numbers[0] in (0, 1) and len(numbers) <= MAX_CLASSES and (np.diff(numbers) == 1).all()
    )
    return bool(is_range and counts.max() <= 3 * counts.min())  # A count has a long tail.


def _is_ordinal(
    parser: Parser, target: RawColumn, labels: IndexArray, class_count: int
) -> bool | None:
    """Whether adjacent labels have similar features, or None if no feature depends on the label.

    The von Neumann ratio of a feature's class means is near 1 if the numbering is arbitrary, and
    near 0 if the label measures something.
    """
    ratios = []
    for column in parser.cells.columns:
        candidates = parser.numbers.get_candidates(column)
        values = np.where(candidates.is_number, candidates.select_values(), np.nan)[column.codes]
        is_valid = (np.abs(values) < 1e100) & (labels >= 0)
        values, classes = values[is_valid], labels[is_valid]
        counts = np.bincount(classes, minlength=class_count)
        if column.name == target.name or counts.min() < 2:
            continue
        means = np.bincount(classes, values) / counts
        within_variance = ((values - means[classes]) ** 2).sum() / (len(values) - class_count)
        # A row counter in a file sorted by class follows the labels whatever they mean.
        is_sorted = (np.diff(values) > 0).all()
        if means.var() * counts.mean() > _MIN_F_STATISTIC * within_variance > 0 and not is_sorted:
            ratios.append((np.diff(means) ** 2).mean() / (2 * means.var()))
    return bool(np.median(ratios) < 0.5) if ratios else None


def _find_class_sentinels(column: RawColumn, values: FloatArray) -> list[float]:
    """Only a negative code is missing among classes: 99 is often the class "other"."""
    sentinels = find_sentinels(values, column.counts, ColumnSchema(column.name, "number"))
    return [sentinel for sentinel in sentinels if sentinel < 0]


def _read_continuous_target(parser: Parser, column: RawColumn, options: TargetOptions) -> Target:
    cells = parser.cells
    location = f"{cells.source}, column {quote_text(column.name)}"
    if get_natural_sort_key(column.name)[0] == 0 and all(map(_is_name_data, cells.columns)):
        raise InputError(
            f"{location}: the names look like data. If the header is missing, add one."
        )
    schema = replace(
        infer_numeric_schema(column, parser.numbers), missing_values=options.missing_values
    )
    parsed, notes = infer_special_values(
        column, parser.parse(column, schema), not options.is_numeric
    )
    values = parsed.distinct_values[~np.isnan(parsed.distinct_values)]
    if not len(values) or is_constant(values):
        parser.raise_if_invalid("If the target has classes, set task: classification.", "task")
        content = "only one value" if len(values) else "no values"
        raise InputError(
            f"{location} holds {content}, so there is nothing to learn. Check data.target.",
            "data.target",
        )
    if schema.time_format:
        notes.append("Read the target's times in seconds.")
    elif schema.symbol == "%":
        notes.append("Read the target's percentages as fractions: 45% is 0.45.")
    elif schema.unit:
        notes.append(f"Read the target in {quote_text(schema.unit)}.")
    return Target(parsed.schema, [], parsed.get_values(slice(None)) + 0.0, notes)  # No -0.0.


def _read_classes(parser: Parser, column: RawColumn, options: TargetOptions) -> Target:
    cells = parser.cells
    location = f"{cells.source}, column {quote_text(column.name)}"
    if column.distinct_count > 4 * MAX_CLASSES:  # Too many, even if spellings are merged.
        raise _build_class_limit_error(location, column.distinct_count)
    missing_values, notes = options.missing_values, []
    candidates = parser.numbers.get_candidates(column)
    if not options.is_categorical and (candidates.is_number | column.is_missing).all():
        numbers = candidates.select_values()
        sentinels = _find_class_sentinels(column, numbers)
        column = column.clear_values(np.isin(numbers, sentinels))
        codes = [f"{sentinel:.15g}" for sentinel in sentinels]
        missing_values = [*missing_values, *codes]
        notes = [f"Read {code} in {quote_text(column.name)} as missing." for code in codes]
    schema = replace(infer_category_schema(column), missing_values=missing_values)
    parsed = parser.parse(column, schema)
    categories, labels = (
        parsed.categories,
        to_category_indices(parsed.distinct_values)[column.codes],
    )
    counts = np.bincount(labels[labels >= 0], minlength=len(categories.keys))

    if _contains_own_name(column) and sum(map(_is_name_data, cells.columns)) > 1:
        raise InputError(
            f"{location}: the name also occurs among its values. If the header is missing, add one."
        )
    if not len(counts):
        raise InputError(f"{location} holds no values. Check data.target.", "data.target")
    if len(counts) == 1:
        content = f"only the class {quote_text(categories.display_names[0])}"
        raise InputError(f"{location} holds {content}. A classifier needs at least two classes.")
    if len(counts) > MAX_CLASSES:
        raise _build_class_limit_error(location, len(counts))
    if not options.is_categorical and _is_continuous_or_id(column, counts):
        raise InputError(
            f"{location} has {len(counts):,} distinct values, and looks like a measurement or an "
            f"id. {_REGRESSION_HINT} If these are classes, list it under data.categorical.",
            "data.categorical",
        )
    if counts.min() == 1:
        is_first_row = labels[0] >= 0 and counts[labels[0]] == 1
        cells.raise_if_any(
            column,
            np.isin(parsed.distinct_values, np.flatnonzero(counts == 1)),
            "is a class with 1 row, and a split needs 2.\nCorrect it, add rows, or remove the row"
            + (", which may be an extra header row." if is_first_row else ".")
            + f" {_REGRESSION_HINT}" * _is_continuous(parser, column),
        )

    order = _order_classes(schema, categories, counts, options.positive)
    labels = np.where(labels >= 0, np.argsort(order)[labels], -1)
    classes = [categories.display_names[index] for index in order]
    return Target(schema, classes, labels, notes + _describe_spellings(column, schema, categories))


def _contains_own_name(column: RawColumn) -> bool:
    return column.values.index(column.name).as_py() >= 0


def _is_name_data(column: RawColumn) -> bool:
    return get_natural_sort_key(column.name)[0] == 0 or _contains_own_name(column)


def _build_class_limit_error(location: str, class_count: int) -> InputError:
    return InputError(
        f"{location} has {class_count:,} distinct values, and the limit is {MAX_CLASSES} classes. "
        f"{_REGRESSION_HINT} If it is an id, choose another target.",
        "task",
    )


def _is_continuous_or_id(column: RawColumn, counts: IndexArray) -> bool:
    if len(counts) <= LOW_CARDINALITY:
        return False
    if len(counts) > counts.sum() / 2:
        return True
    candidates = NumberCandidates.from_column(column)
    if not (candidates.is_number | column.is_missing).all():
        return False
    return not _are_class_numbers(np.unique(candidates.with_point[candidates.is_number]), counts)


def _order_classes(
    schema: ColumnSchema, categories: Categories, counts: IndexArray, positive: str
) -> list[int]:
    """Return the indices of the categories. Of two classes, the positive one is last."""
    if positive.casefold() == "auto":
        ranks = [
            (key.casefold() in _POSITIVE_KEYS, -count)
            for key, count in zip(categories.keys, counts, strict=True)
        ]
        is_first_positive = len(counts) == 2 and ranks[0] > ranks[1]
    elif len(counts) > 2:
        raise InputError(
            f"data.positive needs two classes, and there are {len(counts)}. Set it to auto.",
            "data.positive",
        )
    elif (key := compute_category_key(positive, schema)) in categories.keys:
        is_first_positive = key == categories.keys[0]
    else:
        raise InputError(
            f"data.positive: there is no class {quote_text(positive)}. "
            f"The nearest: {format_close_matches(positive, categories.display_names)}.",
            "data.positive",
        )
    return [1, 0] if is_first_positive else list(range(len(counts)))


def _describe_spellings(
    column: RawColumn, schema: ColumnSchema, categories: Categories
) -> list[str]:
    if schema.case_sensitive:
        return ["Classes are case-sensitive, since both letter cases are common."]
    names: dict[str | None, str] = dict(zip(categories.keys, categories.display_names, strict=True))
    merged = [
        f"{quote_text(spelling)} as {quote_text(names[key])}"
        for spelling in sorted({normalize_text(value) for value in column.values.to_pylist()})
        if (key := compute_category_key(spelling, schema)) is not None and spelling != names[key]
    ]
    omitted = f" and {len(merged) - 5} more" if merged[5:] else ""
    return [f"Read the class {', '.join(merged[:5])}{omitted}."] if merged else []
