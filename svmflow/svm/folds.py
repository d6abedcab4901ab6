"""Folds for cross-validation."""

import warnings
from dataclasses import dataclass

from svmflow.utils.types import IndexArray


@dataclass(frozen=True)
class Fold:
    training_indices: IndexArray
    validation_indices: IndexArray


@dataclass(frozen=True)
class Folds:
    """The folds as they pass between stages. There are none if cross-validation is off."""

    folds: list[Fold]


def make_random_folds(row_count: int, count: int, seed: int) -> list[Fold]:
    from sklearn.model_selection import KFold  # Stages that only read folds skip it.

    splitter = KFold(count, shuffle=True, random_state=seed)
    return [Fold(*rows) for rows in splitter.split(range(row_count))]


def make_stratified_folds(labels: IndexArray, count: int, seed: int) -> list[Fold]:
    """Each fold has the classes in their shares. The largest class needs `count` rows."""
    from sklearn.model_selection import StratifiedKFold  # Stages that only read folds skip it.

    splitter = StratifiedKFold(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # Some folds go without it.
        warnings.filterwarnings("ignore", "The number of unique classes")
        return [Fold(*rows) for rows in splitter.split(labels, labels)]
