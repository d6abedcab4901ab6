"""The profile of a table: its first rows, its classes, and each column with its outliers."""

from dataclasses import dataclass

import numpy as np

from svmflow.data.columns import ColumnSchema, split_tags
from svmflow.data.dataset import Categories, Dataset, assign_quantile_bins
from svmflow.errors import quote_text
from svmflow.utils.types import FloatArray, IndexArray

_MAX_OUTLIER_FRACTION = 0.1  # Of a column's cells, at each end.
_MIN_GAP = 8  # In multiples of the range of the inliers.
_MIN_DISTINCT_INLIERS = 5  # A column that is nearly all zeros has no range to judge by.
_MAX_LISTED_CELLS = 6
_MAX_LISTED_COLUMNS = 5


def compute_inlier_range(sorted_values: FloatArray) -> tuple[float, float]:
    """Return the minimum and maximum of sorted values, excluding a few beyond a wide gap."""
    max_count = int(_MAX_OUTLIER_FRACTION * len(sorted_values))
    lowest = -_find_last_inlier(-sorted_values[::-1][max_count:], max_count)
    return lowest, _find_last_inlier(sorted_values[sorted_values >= lowest], max_count)


def _find_last_inlier(sorted_values: FloatArray, max_count: int) -> float:
    gaps = np.diff(sorted_values)
    is_wide = gaps > _MIN_GAP * (sorted_values[:-1] - sorted_values[0])
    is_wide[: len(gaps) - max_count] = False
    is_wide &= np.cumsum(gaps > 0) >= _MIN_DISTINCT_INLIERS
    return float(sorted_values[is_wide.argmax() if is_wide.any() else -1])


def describe_outliers(dataset: Dataset) -> list[str]:
    """Return a note for each column that has extreme outliers."""
    notes = []
    for column, values in zip(dataset.features.columns, dataset.features.values.T, strict=True):
        non_missing = np.sort(values[~np.isnan(values)])
        if column.kind != "number" or not len(non_missing):
            continue
        lowest, highest = compute_inlier_range(non_missing)
        if len(outliers := np.flatnonzero((values < lowest) | (values > highest))):
            listed = outliers[:_MAX_LISTED_CELLS]
            cells = [
                f"{values[row]:.15g} in data row {dataset.row_indices[row] + 1:,}" for row in listed
            ]
            omitted = (
                f" and {len(outliers) - len(listed):,} more" if len(outliers) > len(listed) else ""
            )
            notes.append(
                f"{quote_text(column.name)} lies between {lowest:.6g} and {highest:.6g}, but for "
                f"{len(outliers):,} cell(s): {', '.join(cells)}{omitted}."
            )
    if len(notes) > _MAX_LISTED_COLUMNS:
        notes[_MAX_LISTED_COLUMNS:] = [
            f"{len(notes) - _MAX_LISTED_COLUMNS:,} more column(s) have far cells."
        ]
    hint = "If such a number stands for a missing value, list it under data.missing_values."
    return notes and [*notes, hint]


_FIRST_ROWS = 5
_BIN_COUNT = 16
_MAX_BARS = 8
_LENGTH_UNITS = {"text": "characters", "list": "tags"}
_THIRDS = ["Lowest third", "Middle third", "Highest third"]


@dataclass(frozen=True)
class ColumnProfile:
    name: str
    kind: str
    missing: int
    statistics: list[list[str]]  # Pairs of a name and a value.
    bins: list[str]
    counts: IndexArray  # By bin and class.


@dataclass(frozen=True)
class Profile:
    target: str
    classes: list[str]  # For regression, the terciles of the target.
    class_counts: IndexArray
    first_rows: list[list[str]]  # The columns in order, then the target.
    columns: list[ColumnProfile]
    continuous_target: ColumnProfile | None
    notes: list[str]


def build_profile(dataset: Dataset) -> Profile:
    targets = dataset.targets
    column_data = list(dataset.features.iterate_columns())
    classes, labels, target_profile = dataset.classes, targets, None
    if classes:
        first_targets = [classes[label] for label in labels[:_FIRST_ROWS]]
    else:
        classes, labels = _THIRDS, assign_quantile_bins(targets, targets, len(_THIRDS))
        as_column = ColumnSchema(dataset.target, "number"), Categories()
        first_targets = [format_cell(*as_column, value) for value in targets[:_FIRST_ROWS]]
        target_profile = _build_column_profile(*as_column, targets, labels, len(classes))
    first_rows = [
        [
            *(
                format_cell(column, categories, values[row])
                for column, categories, values in column_data
            ),
            target,
        ]
        for row, target in enumerate(first_targets)
    ]
    columns = [_build_column_profile(*data, labels, len(classes)) for data in column_data]
    counts = np.bincount(labels, minlength=len(classes))
    return Profile(
        dataset.target, classes, counts, first_rows, columns, target_profile, dataset.notes
    )


def format_cell(column: ColumnSchema, categories: Categories, value: float) -> str:
    if np.isnan(value):
        return ""
    if not column.is_categorical:
        return column.format_value(value)
    if column.is_text:  # The profile is published, so it holds no word of a text.
        length = _measure_text(column, categories.keys[int(value)])
        return f"({length:,} {_LENGTH_UNITS[column.kind]})"
    if column.yes_no:
        return ("no", "yes")[int(categories.keys[int(value)])]
    return categories.display_names[int(value)]


def _build_column_profile(
    column: ColumnSchema,
    categories: Categories,
    values: FloatArray,
    labels: IndexArray,
    class_count: int,
) -> ColumnProfile:
    is_present = ~np.isnan(values)
    non_missing, labels = values[is_present], labels[is_present]
    statistics: list[list[str]] = []
    bins: list[str] = []
    bin_indices = np.empty(0, np.int64)
    if len(non_missing):
        summarize = _summarize_categories if column.is_categorical else _summarize_numbers
        summarize = _summarize_text if column.is_text else summarize
        statistics, bins, bin_indices = summarize(column, categories, non_missing)
    counts = np.bincount(bin_indices * class_count + labels, minlength=len(bins) * class_count)
    return ColumnProfile(
        column.name,
        column.kind,
        len(values) - len(non_missing),
        statistics,
        bins,
        counts.reshape(-1, class_count),
    )


def _summarize_numbers(
    column: ColumnSchema, categories: Categories, non_missing: FloatArray
) -> tuple[list[list[str]], list[str], IndexArray]:
    lowest, low, median, high, highest = np.quantile(non_missing, [0, 0.005, 0.5, 0.995, 1])
    figures = {"min": lowest, "median": median, "mean": non_missing.mean(), "max": highest}
    statistics = [[name, format_cell(column, categories, value)] for name, value in figures.items()]
    if column.kind == "number":
        statistics.append(["sd", format_cell(column, categories, non_missing.std())])
    # Outliers join the end bins, or they would squeeze all the other rows into one.
    edges = np.unique(non_missing.clip(low, high))
    if len(edges) > _BIN_COUNT:
        step = (high - low) / _BIN_COUNT
        if not (non_missing % 1).any():  # Or some bins would span more whole numbers than others.
            low, step = np.floor(low), np.ceil(step)
        edges = np.arange(low, high - step / 2, step)
    bin_indices = (np.searchsorted(edges, non_missing, "right") - 1).clip(min=0)
    return statistics, [format_cell(column, categories, edge) for edge in edges], bin_indices


def _measure_text(column: ColumnSchema, text: str) -> int:
    return len(split_tags(text, column.separator) if column.kind == "list" else text)


def _summarize_text(
    column: ColumnSchema, categories: Categories, non_missing: FloatArray
) -> tuple[list[list[str]], list[str], IndexArray]:
    """Summarize the lengths of the texts or lists."""
    lengths = np.array([_measure_text(column, text) for text in categories.keys], float)
    statistics, bins, bin_indices = _summarize_numbers(
        ColumnSchema(column.name, "number"), categories, lengths[non_missing.astype(np.int64)]
    )
    unit, median = _LENGTH_UNITS[column.kind], dict(statistics)["median"]
    return [["values", f"{len(lengths):,}"], [f"median {unit}", median]], bins, bin_indices


def _summarize_categories(
    column: ColumnSchema, categories: Categories, non_missing: FloatArray
) -> tuple[list[list[str]], list[str], IndexArray]:
    codes = non_missing.astype(np.int64)
    by_count = np.argsort(-np.bincount(codes, minlength=len(categories.keys)), kind="stable")
    bins = [format_cell(column, categories, code) for code in by_count[:_MAX_BARS]]
    if len(by_count) > _MAX_BARS:
        bins[-1] = "(others)"
    statistics = [["values", f"{len(by_count):,}"], ["commonest", bins[0]]]
    return statistics, bins, np.argsort(by_count)[codes].clip(max=_MAX_BARS - 1)
