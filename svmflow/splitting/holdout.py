"""The train/test split: at random, by group, in time order, or by a test file."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy from sklearn.model_selection import train_test_split

from svmflow.config import Config, SplitConfig
from svmflow.data.columns import get_natural_sort_key
from svmflow.data.dataset import (
    Dataset,
    Features,
    SplitStrategy,
    compute_duplicate_fraction,
    hash_cells,
    hash_rows,
    is_constant,
)
from svmflow.errors import InputError, quote_text
from svmflow.splitting.duplicates import detect_exact_duplicates
from svmflow.splitting.folds import (
    AlternativeSplit,
    Scenario,
    SearchSample,
    assign_folds,
    assign_time_blocks,
    exclude_interpolated,
    hold_out_dependent_rows,
)
from svmflow.splitting.groups import compute_groups
from svmflow.splitting.leakage import find_harmful_time_columns, find_suspected_leaks
from svmflow.splitting.similarity import Candidate, get_candidates
from svmflow.splitting.structure import Detection, Structure, describe_structure, detect_structure
from svmflow.splitting.time_series import compute_times
from svmflow.svm.folds import Fold
from svmflow.utils.types import Task


@dataclass(frozen=True)
class Split:
    train: Dataset
    test: Dataset
    alternatives: list[AlternativeSplit]


def prepare_split(dataset: Dataset, config: Config) -> tuple[Split, list[Fold], SearchSample]:
    """Return the split, the folds of its training rows, and the sample for the search."""
    split = split_dataset(dataset, config.split, config.test_size, config.seed)
    folds = assign_folds(split.train, config.cv.folds, config.seed)
    max_rows = config.tune.max_rows
    return split, folds, SearchSample.from_dataset(split.train, max_rows, len(folds), config.seed)


def split_dataset(dataset: Dataset, settings: SplitConfig, test_size: float, seed: int) -> Split:
    """Return training and test rows, each shuffled, whose `split_description` says how and why."""
    detection, alternatives = detect_structure(dataset, settings), []
    structure, *others = detection.structures
    names = _select_feature_names(dataset, detection, 0 if dataset.test_file else test_size)
    table = _select_features(dataset, names, detection)
    if test_file := dataset.test_file:
        test = _select_features(test_file, names, detection)
        generator = np.random.default_rng(seed)
        train = _shuffle_rows(_annotate_rows(table, structure), generator)
        test_structure = _transfer_structure(test_file, structure)
        test = _shuffle_rows(_annotate_rows(test, test_structure), generator)
        sentences = [
            "Tested on the rows of split.test_path.",
            f"Folds are split {describe_structure(structure)}.",
            *_describe_overlaps(dataset, test_file, structure, test_structure),
        ]
    else:
        train, test = _split_rows(table, structure, test_size, seed)
        sentences = [f"Split {describe_structure(structure)}."]
        if unused_count := len(table.row_indices) - len(train.row_indices) - len(test.row_indices):
            sentences.append(f"{unused_count:,} row(s) that fit neither side are not used.")
        for other in others:
            with suppress(InputError):  # A scenario that lacks a class cannot be scored.
                partitions = map(_assign_blocks, _split_rows(table, other, test_size, seed))
                alternatives.append(
                    AlternativeSplit(*_name_scenario(other, structure), *partitions)
                )
                sentences.append(f"Also scored on {alternatives[-1].label}.")
    description = " ".join([*sentences, *_describe_choices(dataset, names, detection)])
    train, test = (
        replace(_assign_blocks(rows), split_description=description) for rows in (train, test)
    )
    return Split(train, test, alternatives)


def apply_structure(
    dataset: Dataset, settings: SplitConfig, seed: int, groups: Any = None
) -> Dataset:
    """Return all rows, shuffled and ready for `assign_folds`, with no test rows set aside.

    `groups` is a label for each row, in place of `settings.group`.
    """
    detection = detect_structure(dataset, settings, groups)
    structure = detection.structures[0]
    names = _select_feature_names(dataset, detection, 0)
    table = _select_features(dataset, names, detection)
    table = _shuffle_rows(_annotate_rows(table, structure), np.random.default_rng(seed))
    sentences = _describe_features(dataset, names, detection)
    description = " ".join([f"Split {describe_structure(structure)}.", *sentences])
    return replace(_assign_blocks(table), split_description=description)


def stack_columns(candidates: list[Candidate]) -> Features:
    columns, categories = [c.column for c in candidates], [c.categories for c in candidates]
    return Features(columns, categories, np.column_stack([c.values for c in candidates]))


def _select_feature_names(dataset: Dataset, detection: Detection, test_size: float) -> list[str]:
    """Return the features, without identifiers, and with a time axis only if it forecasts."""
    structure, excluded = detection.structures[0], {*detection.serial_columns}
    if structure.grouping:
        excluded.add(structure.grouping.column)
    names = [column.name for column in dataset.features.columns if column.name not in excluded]
    if axis := structure.time_axis:
        # The reader takes a counter or a named time for metadata.
        candidates, ignored = get_candidates(dataset), {*names, *dataset.dropped_columns}
        available = get_candidates(dataset.test_file or dataset).keys() - ignored
        restorable = (name for name in axis.columns if name in available)
        names += [name for name in restorable if not candidates[name].column.is_categorical]
    if axis and names:
        features = stack_columns([candidates[name] for name in names])
        is_past = axis.values <= np.quantile(axis.values, 1 - test_size)
        past = replace(dataset, features=features, times=axis.values).take(np.flatnonzero(is_past))
        harmful = find_harmful_time_columns(past, axis.columns)
        names = [name for name in names if name not in harmful]
    if not names:
        raise InputError(
            f"there is no column to learn from but {', '.join(map(quote_text, sorted(excluded)))}, "
            "which would leak the target. Add columns, or set split.group to none.",
            parameter="split.group",
        )
    return names


def _select_features(dataset: Dataset, names: list[str], detection: Detection) -> Dataset:
    candidates, features = get_candidates(dataset), dataset.features
    if names != [column.name for column in features.columns]:
        features = stack_columns([candidates[name] for name in names])
    table = replace(dataset, features=features, metadata_columns=None, test_file=None)
    if group_column := candidates.get(detection.group_column):
        table = replace(table, group_column=stack_columns([group_column]))
    axis = detection.structures[0].time_axis
    leaks = [name for name in find_suspected_leaks(table) if not (axis and name in axis.columns)]
    return replace(table, has_duplicates=detection.has_duplicates, suspected_leaks=leaks)


def _annotate_rows(dataset: Dataset, structure: Structure) -> Dataset:
    """Return `dataset` with the groups, times and source rows that folds are built from."""
    fields: dict[str, Any] = {"source_rows": structure.source_rows}
    if (sets := structure.duplicate_sets) is not None:
        fields.update(group_indices=sets, split_strategy=SplitStrategy.DUPLICATES)
    if axis := structure.time_axis:
        fields.update(times=axis.values, split_column=axis.column)
        fields.update(split_strategy=SplitStrategy.TIME)
    if grouping := structure.grouping:
        fields.update(group_indices=grouping.values, split_column=grouping.column)
        fields.update(split_strategy=SplitStrategy.GROUPS)
    return replace(dataset, **fields)


def _shuffle_rows(dataset: Dataset, generator: np.random.Generator) -> Dataset:
    return dataset.take(generator.permutation(len(dataset.row_indices)))


def _assign_blocks(partition: Dataset) -> Dataset:
    """Give one partition of a time series the blocks that its confidence intervals resample."""
    if partition.split_strategy is not SplitStrategy.TIME:
        return partition
    return replace(partition, group_indices=assign_time_blocks(partition.times))


def _split_rows(
    table: Dataset, structure: Structure, test_size: float, seed: int
) -> tuple[Dataset, Dataset]:
    table = _annotate_rows(table, structure)
    if table.split_strategy is SplitStrategy.RANDOM:
        fold = _hold_out_random_rows(table, test_size, seed)
    else:
        fold = hold_out_dependent_rows(table, test_size, seed)
        shuffle = np.random.default_rng(seed).permutation
        fold = Fold(shuffle(fold.training_indices), shuffle(fold.validation_indices))
    fold = exclude_interpolated(table, fold)
    train, test = table.take(fold.training_indices), table.take(fold.validation_indices)
    if not len(train.row_indices) or not len(test.row_indices):
        raise InputError(
            "no rows are left for one side once each group stays whole. Add rows, or set "
            "split.group: none.",
            parameter="split.group",
        )
    if table.task is Task.CLASSIFICATION:
        _validate_classes(table, train, structure, test_size)
    elif is_constant(train.targets):
        raise InputError(
            f"with test_size {test_size:g}, the {len(train.row_indices):,} training row(s) hold "
            f"only one value of {quote_text(table.target)}. Lower test_size, or add rows.",
            parameter="test_size",
        )
    return train, test


def _hold_out_random_rows(dataset: Dataset, test_size: float, seed: int) -> Fold:
    """Return the rows that scikit-learn selects when given the target's own values."""
    # The draw follows the order of the classes, which must not depend on the positive one.
    ordered = sorted(dataset.classes, key=lambda name: get_natural_sort_key(name.casefold()))
    ranks = np.array([ordered.index(name) for name in dataset.classes])
    strata = ranks[dataset.targets] if dataset.classes else None
    rows = np.arange(len(dataset.row_indices))
    try:
        return Fold(
            *train_test_split(rows, test_size=test_size, stratify=strata, random_state=seed)
        )
    except ValueError:
        shortage = f"fewer rows than the {len(ranks)} classes" if dataset.classes else "no rows"
        raise InputError(
            f"test_size {test_size:g} of {len(rows):,} rows leaves one side with {shortage}. "
            "Change test_size, or add rows.",
            parameter="test_size",
        ) from None


def _validate_classes(
    table: Dataset, train: Dataset, structure: Structure, test_size: float
) -> None:
    if structure.grouping:
        pairs = np.unique(table.group_indices * len(table.classes) + table.targets)
        if (group_counts := np.bincount(pairs % len(table.classes))).min() == 1:
            raise InputError(
                f"the class {quote_text(table.classes[group_counts.argmin()])} lies in one group "
                f"of {structure.grouping.label}, so it cannot be both learned and tested.\n"
                "Add groups that have it, remove its rows, or set split.group: none.",
                parameter="split.group",
            )
    if (counts := train.count_classes()).all():
        return
    name = quote_text(table.classes[counts.argmin()])
    if structure.time_axis:
        raise InputError(
            f"the class {name} occurs only in the future of {structure.time_axis.label}"
            f"{' or in its new groups' if structure.grouping else ''}, so no training row has it.\n"
            "Lower test_size, remove its rows, or set split.time: none.",
            parameter="split.time",
        )
    raise InputError(
        f"test_size {test_size:g} leaves no training row of the class {name}, which has "
        f"{table.count_classes()[counts.argmin()]} rows. Lower test_size, or add rows.",
        parameter="test_size",
    )


def _name_scenario(alternative: Structure, primary: Structure) -> tuple[Scenario, str]:
    if alternative.grouping:
        return Scenario.NEW_GROUPS, f"new groups of {alternative.grouping.label}"
    if alternative.time_axis:
        return Scenario.FUTURE, f"later rows by {alternative.time_axis.label}"
    assert primary.grouping
    return Scenario.KNOWN_GROUPS, f"known groups of {primary.grouping.label}"


def _describe_features(dataset: Dataset, names: list[str], detection: Detection) -> list[str]:
    """Name each column that the split removes from the features, or restores to them."""
    structure = detection.structures[0]
    reasons = dict.fromkeys(detection.serial_columns, "numbers the rows in the order of the target")
    reasons[detection.group_column if structure.grouping else ""] = "identifies the groups"
    sentences = [
        f"{quote_text(column.name)} is not a feature: it "
        f"{reasons.get(column.name, 'restates the time, and does not improve a forecast')}."
        for column in dataset.features.columns
        if column.name not in names
    ]
    described = {*(column.name for column in dataset.features.columns), *dataset.dropped_columns}
    return sentences + [
        f"{quote_text(name)} orders the rows, and is "
        f"{'a feature too' if name in names else 'not a feature'}."
        for name in (structure.time_axis.columns if structure.time_axis else ())
        if name not in described
    ]


def _describe_choices(dataset: Dataset, names: list[str], detection: Detection) -> list[str]:
    structure, sentences = detection.structures[0], _describe_features(dataset, names, detection)
    has_copies = structure.duplicate_sets is not None or structure.source_rows is not None
    parameters = ["split.group"] * bool(
        detection.serial_columns or structure.grouping or has_copies
    )
    if parameters := parameters + ["split.time"] * bool(structure.time_axis):
        return [*sentences, f"To overrule, set {' or '.join(parameters)} to none or to a column."]
    return ["To overrule, name a column in split.group or split.time."]


def _transfer_structure(test: Dataset, structure: Structure) -> Structure:
    """Return the table's structure in a test file, as far as that has the columns for it."""
    candidates, grouping, axis = get_candidates(test), None, None
    if structure.grouping and candidates.keys() >= {*structure.grouping.columns}:
        values = compute_groups([candidates[name].values for name in structure.grouping.columns])
        grouping = replace(structure.grouping, values=values)
    if structure.time_axis and candidates.keys() >= {*structure.time_axis.columns}:
        times = compute_times(candidates, structure.time_axis.columns)
        axis = None if np.isnan(times).any() else replace(structure.time_axis, values=times)
    sets = None if structure.duplicate_sets is None else detect_exact_duplicates(test)
    return Structure(grouping, axis, sets)


def _describe_overlaps(
    table: Dataset, test: Dataset, structure: Structure, test_structure: Structure
) -> list[str]:
    """Return a sentence for each way in which a test file leaks the training rows."""
    trained = hash_rows(table.features, table.targets)
    is_copy = np.isin(hash_rows(test.features, test.targets), trained)
    is_beyond_chance = is_copy.mean() > 2 * compute_duplicate_fraction(trained) + 0.01
    overlaps = {"are copies of training rows": is_copy & is_beyond_chance}
    if test_structure.grouping and (name := test_structure.grouping.column):
        labels = get_candidates(test)[name], get_candidates(table)[name]
        hashes = [hash_cells(label.values, label.categories.keys) for label in labels]
        is_present = ~np.isnan(labels[0].values)
        overlaps["are of groups that training has"] = np.isin(hashes[0], hashes[1]) & is_present
    if (axis := structure.time_axis) and test_structure.time_axis:
        overlaps["are no later than training"] = (
            test_structure.time_axis.values <= axis.values.max()
        )
    return [
        f"{mask.sum():,} test row(s) {problem}, so the score may be optimistic."
        for problem, mask in overlaps.items()
        if mask.any()
    ]
