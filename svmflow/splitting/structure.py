"""Decide which dependence between rows a split respects, from the settings and the evidence."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from svmflow.config import SplitConfig
from svmflow.data.columns import is_column_name, match_names
from svmflow.data.dataset import Dataset
from svmflow.errors import InputError, quote_text
from svmflow.splitting import duplicates, groups, leakage, time_series
from svmflow.splitting.similarity import Certainty, Dependence, Similarity, get_candidates
from svmflow.utils.types import IndexArray


@dataclass(frozen=True)
class Structure:
    """What a split respects. With none of it, the rows are independent."""

    grouping: Dependence | None = None
    time_axis: Dependence | None = None
    duplicate_sets: IndexArray | None = None
    source_rows: IndexArray | None = None  # As in `Dataset`.


@dataclass(frozen=True)
class Detection:
    structures: list[Structure]  # The first governs the split, and each other gets a second score.
    serial_columns: list[str]
    group_column: str
    has_duplicates: bool


def detect_structure(dataset: Dataset, settings: SplitConfig, labels: Any = None) -> Detection:
    """`labels` gives each row's group, in place of `settings.group`."""
    grouping = _get_named(dataset, settings.group, "split.group")
    time_axis = _get_named(dataset, settings.time, "split.time")
    if labels is not None:
        indices = groups.compute_groups([np.asarray(labels).astype(str)])
        grouping = Dependence(Certainty.NAMED, (), [], "they were given", indices)
    is_group_auto = not grouping and settings.group.strip().casefold() == "auto"
    serials, sets = [], None
    if grouping or is_group_auto:
        named = [dependence.column for dependence in (grouping, time_axis) if dependence]
        serials = [name for name in leakage.find_serial_numbers(dataset) if name not in named]
        dataset = replace(dataset, features=dataset.features.drop_columns(serials))
        sets = duplicates.detect_exact_duplicates(dataset)

    # Copies are similar in everything, which is no evidence about any column.
    distinct_rows = np.arange(len(dataset.targets)) if sets is None else np.unique(sets)
    similarity = Similarity.from_dataset(dataset, distinct_rows, serials)
    if is_group_auto:
        grouping = groups.detect_groups(similarity)
    if settings.time.strip().casefold() == "auto":
        time_axis = time_series.detect_time_axis(similarity, grouping)
    _validate(dataset, grouping, time_axis)
    if grouping and sets is not None:
        grouping = replace(grouping, values=duplicates.join_groups(grouping.values, sets))

    by_row = Structure(duplicate_sets=sets)
    if is_group_auto and not any(item.is_likely for item in (grouping, time_axis) if item):
        if (source_rows := duplicates.detect_interpolated_rows(dataset)) is not None:
            by_row = replace(by_row, source_rows=source_rows)
        elif (clusters := duplicates.detect_near_duplicates(dataset, similarity)) is not None:
            by_row = Structure(duplicate_sets=clusters)
    structures = _rank_structures(by_row, grouping, time_axis, dataset)
    group_column = next((item.grouping.column for item in structures if item.grouping), "")
    return Detection(structures, serials, group_column, sets is not None)


def describe_structure(structure: Structure) -> str:
    """Return a phrase that names columns and counts, and never a row's values."""
    phrases = []
    if grouping := structure.grouping:
        phrases.append(f"by group of {grouping.label}, since {grouping.reason}")
    if axis := structure.time_axis:
        phrases.append(f"into past and future by {axis.label}, since {axis.reason}")
    if (sets := structure.duplicate_sets) is not None:
        count = len(sets) - len(np.unique(sets))
        phrases.append(f"with duplicates on one side, since {count:,} rows (nearly) copy another")
    if structure.source_rows is not None:
        count = int(np.count_nonzero(np.diff(structure.source_rows)))
        phrases.append(f"with real test rows only, since {count:,} rows are interpolated (SMOTE)")
    return ", and ".join(phrases) or "at random, as independent rows"


def _rank_structures(
    by_row: Structure, grouping: Dependence | None, axis: Dependence | None, dataset: Dataset
) -> list[Structure]:
    """Return the likeliest structure, and then those that the table cannot rule out."""
    by_group, by_time, by_both = (
        Structure(grouping),
        Structure(None, axis),
        Structure(grouping, axis),
    )
    if not (axis and axis.is_likely):
        if grouping and grouping.is_likely:
            return [by_group] if grouping.certainty is Certainty.NAMED else [by_group, by_row]
        return [by_row, *[by_group] * bool(grouping), *[by_time] * bool(axis)]
    # The rows of one day form groups too, by their date or by its parts.
    if not grouping or len(grouping.columns) > 1 or grouping.column in axis.columns:
        return [by_group if grouping and grouping.certainty > axis.certainty else by_time]
    is_late = axis.values > np.median(axis.values)
    spanning = np.intersect1d(grouping.values[is_late], grouping.values[~is_late])
    is_short_lived = grouping.is_likely and np.isin(grouping.values, spanning).mean() <= 0.1
    if is_short_lived or grouping.certainty == axis.certainty == Certainty.NAMED:
        return [by_both]
    # A target that is fixed for each individual is already known in its future.
    is_fixed = groups.is_determined_by(dataset.targets * 1.0, grouping.values)
    if grouping.certainty > axis.certainty or (is_fixed and grouping.certainty == axis.certainty):
        return _rank_structures(by_row, grouping, None, dataset)
    return [by_time, by_both]


def _get_named(dataset: Dataset, setting: str, parameter: str) -> Dependence | None:
    if not is_column_name(setting):
        return None
    candidates = get_candidates(dataset)
    if not (indices := match_names([setting], [*candidates])):
        raise InputError(f"{parameter}: there is no column {quote_text(setting)}.", parameter)
    name, candidate = [*candidates.items()][indices[setting]]
    is_time = parameter == "split.time"
    values = candidate.to_times() if is_time else groups.compute_groups([candidate.values])
    return Dependence(Certainty.NAMED, (), [name], f"{parameter} names it", values.copy())


def _validate(dataset: Dataset, grouping: Dependence | None, axis: Dependence | None) -> None:
    if grouping and (count := grouping.values.max() + 1) < groups.MIN_GROUP_COUNT:
        raise InputError(
            f"split.group: {grouping.label} has too few groups: {count}, and a split needs "
            f"{groups.MIN_GROUP_COUNT}. Name a column with more, or set split.group: auto.",
            "split.group",
        )
    if not axis or np.ptp(axis.values) > 0:  # A missing time makes the range NaN.
        return
    problem = "holds only one time. Name another column"
    if len(missing := np.flatnonzero(np.isnan(axis.values))):
        lines, source = dataset.line_numbers, get_candidates(dataset)[axis.columns[0]]
        location = f", first on line {lines[missing[0]]}" if len(lines) else ""
        problem = f"is blank in {len(missing):,} row(s){location}. Fill them in, remove them"
        if not np.isnan(index := source.values[missing[0]]):
            example = quote_text(source.categories.display_names[int(index)])
            problem = f"holds text such as {example}. Name a column of dates or numbers"
    raise InputError(f"split.time: {axis.label} {problem}, or set split.time: none.", "split.time")
