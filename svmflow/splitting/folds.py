"""Partitions and folds that divide no group, and never train on the future."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from svmflow.data.dataset import Dataset, SplitStrategy
from svmflow.errors import InputError, quote_text
from svmflow.svm.folds import Fold, make_random_folds, make_stratified_folds
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, Task

_TIME_BLOCK_COUNT = 20  # More would be too short to be independent of each other.


class Scenario(StrEnum):
    """What new rows may be like. The values are keys of the metrics."""

    NEW_GROUPS = "new_groups"
    KNOWN_GROUPS = "known_groups"
    FUTURE = "future"


@dataclass(frozen=True)
class AlternativeSplit:
    """A second split of the table, for a scenario that the first does not test."""

    scenario: Scenario
    label: str  # Names the test rows, as in 'new groups of "breed"'.
    train: Dataset
    test: Dataset


@dataclass(frozen=True)
class AlternativeSplits:
    splits: list[AlternativeSplit]


@dataclass(frozen=True)
class SearchSample:
    """The training rows and folds that hyperparameters are compared on."""

    dataset: Dataset
    folds: list[Fold]
    has_negative_targets: bool = False  # In any training row, sampled or not. It rules out the log.

    @classmethod
    def from_dataset(
        cls, train: Dataset, max_rows: int, fold_count: int, seed: int
    ) -> SearchSample:
        rows = train.take(sample_rows(train, max_rows, seed))
        return cls(rows, assign_folds(rows, fold_count, seed), bool((train.targets < 0).any()))


def assign_folds(dataset: Dataset, fold_count: int, seed: int) -> list[Fold]:
    """Return folds by the split's strategy. In a time series the first rows only train."""
    if not fold_count:
        return []
    max_count, limit = _get_fold_limit(dataset)
    if fold_count > max_count:
        raise InputError(
            f"cv.folds is {fold_count}, but {limit}. Lower cv.folds, or set it to 0.",
            parameter="cv.folds",
        )
    if len(dataset.times):
        return _assign_time_folds(dataset, fold_count, seed)
    if dataset.split_strategy != SplitStrategy.RANDOM:
        indices = _assign_group_folds(dataset, fold_count, seed)
        folds = [_build_fold(indices != index, indices == index) for index in range(fold_count)]
    elif dataset.task is Task.CLASSIFICATION:
        folds = make_stratified_folds(dataset.targets, fold_count, seed)
    else:
        folds = make_random_folds(len(dataset.row_indices), fold_count, seed)
    return [exclude_interpolated(dataset, fold) for fold in folds]


def get_max_fold_count(dataset: Dataset) -> int:
    """Return the largest count that `assign_folds` accepts: 0, or from 2 up."""
    max_count, _ = _get_fold_limit(dataset)
    return max_count if max_count > 1 else 0


def sample_rows(dataset: Dataset, max_rows: int, seed: int) -> IndexArray:
    """Return at most `max_rows` indices, ascending. Small classes keep a few rows each."""
    labels = dataset.targets if dataset.classes else np.zeros(len(dataset.row_indices), np.int64)
    return sample_stratified(labels, max_rows, seed)


def sample_stratified(labels: IndexArray, max_rows: int, seed: int) -> IndexArray:
    if len(labels) <= max_rows:
        return np.arange(len(labels))
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    ranks = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[by_class]]
    priorities = np.where(ranks < 5, ranks - 5, ranks / counts[labels[by_class]])
    return np.sort(by_class[np.argsort(priorities, kind="stable")[:max_rows]])


def assign_time_blocks(times: FloatArray) -> IndexArray:
    """Return the blocks that a time series is resampled in."""
    count = min(_TIME_BLOCK_COUNT, len(np.unique(times)))
    return _assign_periods(times, np.arange(1, count) / count)


def hold_out_dependent_rows(dataset: Dataset, fraction: float, seed: int) -> Fold:
    """Hold out about `fraction` of the rows: whole groups, the future, or both."""
    if not len(dataset.times):
        is_test = _select_groups(dataset, fraction, seed)
        return _build_fold(~is_test, is_test)
    boundary = np.array([1 - fraction])
    is_late = is_new = _assign_periods(dataset.times, boundary) == 1
    if dataset.split_strategy == SplitStrategy.GROUPS:
        is_new = _assign_periods(_rank_groups_by_start(dataset, seed), boundary) == 1
    return _build_fold(~is_late & ~is_new, is_late & is_new)


def exclude_interpolated(dataset: Dataset, fold: Fold) -> Fold:
    """Validate on real rows only, and train on no row that was interpolated from one of those."""
    if dataset.source_rows is None:
        return fold
    is_real = dataset.source_rows[:, 0] == dataset.row_indices
    validation_indices = fold.validation_indices[is_real[fold.validation_indices]]
    is_leaked = np.isin(
        dataset.source_rows[fold.training_indices], dataset.row_indices[validation_indices]
    ).any(axis=1)
    return Fold(fold.training_indices[~is_leaked], validation_indices)


def _select_groups(dataset: Dataset, fraction: float, seed: int) -> BoolArray:
    """Select whole groups that hold about `fraction` of each class's rows."""
    groups, sizes, strata, order = _shuffle_groups(dataset, seed)
    is_selected = np.zeros(len(sizes), bool)
    order = order[np.argsort(strata[order], kind="stable")]
    min_count = 1 if np.ptp(strata) else 2  # One test group gives no variance between groups.
    for stratum in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        row_count = fraction * sizes[stratum].sum()
        if len(stratum) > 1:  # A stratum of one group must train.
            max_size = max(row_count, np.sort(sizes[stratum])[min_count - 1])
            eligible = stratum[sizes[stratum] <= max_size]
            count = max(min_count, int(np.abs(np.cumsum(sizes[eligible]) - row_count).argmin()) + 1)
            is_selected[eligible[: min(count, len(stratum) - 1)]] = True
    return is_selected[groups]


def _assign_group_folds(dataset: Dataset, count: int, seed: int) -> IndexArray:
    """Return each row's fold. A class's groups are assigned by size, in serpentine order."""
    groups, sizes, strata, order = _shuffle_groups(dataset, seed)
    order = order[np.lexsort((-sizes[order], strata[order]))]
    # Reversing gives one fold two consecutive groups, which may be all that a class has.
    ranks = np.arange(len(order))
    is_reversed = (ranks // count % 2 == 1) & (np.bincount(strata)[strata].min() > 2)
    folds = np.empty(len(order), np.int64)
    folds[order] = np.where(is_reversed, count - 1 - ranks % count, ranks % count)
    return folds[groups]


def _assign_time_folds(dataset: Dataset, count: int, seed: int) -> list[Fold]:
    start = _get_first_learnable_time(dataset)
    first_fraction = max(1 / (count + 1), float(np.mean(dataset.times <= start)))
    boundaries = np.linspace(first_fraction, 1, count, endpoint=False)
    periods = cohorts = _assign_periods(dataset.times, boundaries, start)
    if dataset.split_strategy == SplitStrategy.GROUPS:
        cohorts = _assign_periods(_rank_groups_by_start(dataset, seed), boundaries)
    folds = [
        _build_fold((periods < index) & (cohorts != index), (periods == index) & (cohorts == index))
        for index in range(1, count + 1)
    ]
    if not all(len(fold.training_indices) and len(fold.validation_indices) for fold in folds):
        raise InputError(
            f"cv.folds is {count}, but some periods have no new group to test on. "
            "Lower cv.folds, or set split.group or split.time to none.",
            parameter="cv.folds",
        )
    return folds


def _assign_periods(
    times: FloatArray, boundaries: FloatArray, first_end: float = -np.inf
) -> IndexArray:
    """Return each row's period. `boundaries` are fractions of the rows; ties stay together."""
    distinct, inverse, counts = np.unique(times, return_inverse=True, return_counts=True)
    ends = np.searchsorted(np.cumsum(counts) - counts / 2, boundaries * len(times))
    ends = ends.clip(min=max(1, int(np.searchsorted(distinct, first_end, "right"))))
    offsets = np.arange(len(ends))  # Each period gets at least one time.
    ends = np.maximum.accumulate(ends - offsets).clip(max=len(distinct) - len(ends)) + offsets
    return np.searchsorted(ends, inverse, "right")


def _rank_groups_by_start(dataset: Dataset, seed: int) -> FloatArray:
    groups, sizes, _, order = _shuffle_groups(dataset, seed)
    starts = np.full(len(sizes), np.inf)
    np.minimum.at(starts, groups, dataset.times)
    return np.argsort(order[np.argsort(starts[order], kind="stable")])[groups].astype(float)


def _shuffle_groups(
    dataset: Dataset, seed: int
) -> tuple[IndexArray, IndexArray, IndexArray, IndexArray]:
    """Return each row's group; each group's size and stratum (its rarest class); a permutation."""
    _, groups, sizes = np.unique(dataset.group_indices, return_inverse=True, return_counts=True)
    strata = np.full(len(sizes), len(dataset.classes))
    if dataset.task is Task.CLASSIFICATION:
        rarity = np.argsort(np.argsort(dataset.count_classes(), kind="stable"))
        np.minimum.at(strata, groups, rarity[dataset.targets])
    return groups, sizes, strata, np.random.default_rng(seed).permutation(len(sizes))


def _get_fold_limit(dataset: Dataset) -> tuple[int, str]:
    """Return the maximum number of folds, and its cause."""
    limits = []
    if len(dataset.times):
        count = len(np.unique(dataset.times[dataset.times > _get_first_learnable_time(dataset)]))
        limits.append((count, f"only {count} time(s) have training rows before them to learn from"))
    if dataset.split_strategy in (SplitStrategy.GROUPS, SplitStrategy.DUPLICATES):
        count = len(np.unique(dataset.group_indices))
        cause = f"the training rows form only {count} {dataset.split_strategy}"
        limits.append((count - bool(len(dataset.times)), cause))
    if limits:
        return min(limits)
    if dataset.task is Task.REGRESSION:
        return len(dataset.row_indices), f"there are only {len(dataset.row_indices)} training rows"
    counts = dataset.count_classes()
    largest = quote_text(dataset.classes[counts.argmax()])
    return int(counts.max()), f"even the largest class, {largest}, has {counts.max()} training rows"


def _get_first_learnable_time(dataset: Dataset) -> float:
    """Return the first time by which the target has taken two values."""
    differs = dataset.targets != dataset.targets[dataset.times.argmin()]
    return float(dataset.times[differs].min(initial=np.inf))


def _build_fold(is_training: BoolArray, is_validation: BoolArray) -> Fold:
    return Fold(np.flatnonzero(is_training), np.flatnonzero(is_validation))
