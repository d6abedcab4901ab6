"""Recognize training rows and training groups in a new file, by their hashes."""

import re
from dataclasses import dataclass, replace

import numpy as np
lazy from scipy.spatial import KDTree

from svmflow.data.dataset import (
    Categories,
    Dataset,
    compute_duplicate_fraction,
    hash_cells,
    hash_rows,
    sketch_rows,
)
from svmflow.monitoring.drift import compute_log_likelihood_ratio
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_NEGLIGIBLE_PROBABILITY = 0.01
_MIN_LOG_LIKELIHOOD_RATIO = 7.0
_TOLERANCES = 1e-5, 2.5e-7  # For six significant digits, and for float32.
_PADDED_INTEGER = re.compile(r"\A0*([0-9]+)(?:\.0*)?\Z")


@dataclass(frozen=True)
class TrainingRows:
    hashes: IndexArray  # From `hash_rows`.
    row_indices: IndexArray  # Among the data rows of the training table.
    collision_probability: float  # That a new row equals a training row by chance.
    sketches: FloatArray | None = None  # From `sketch_rows`. None in format 2.

    @classmethod
    def from_dataset(cls, train: Dataset) -> TrainingRows:
        hashes = hash_rows(train.features, train.targets)
        # If the table's repeated rows are true duplicates, so is any match in a new file.
        probability = 0.0 if train.has_duplicates else compute_duplicate_fraction(hashes)
        return cls(
            hashes, train.row_indices, probability, sketch_rows(train.features, train.targets)
        )

    def reindex(self, retained_indices: IndexArray) -> TrainingRows:
        """Index into a file reduced to `retained_indices`. Removed rows point past its end."""
        new_indices = np.searchsorted(retained_indices, self.row_indices)
        is_retained = np.isin(self.row_indices, retained_indices)
        return replace(self, row_indices=np.where(is_retained, new_indices, len(retained_indices)))

    def restore_hashes(self, hashes: IndexArray, sketches: FloatArray) -> IndexArray:
        """Give each row that is a rounded training row the hash that it had in training.

        The tolerance is the largest at which distinct training rows do not match each other.
        """
        if self.sketches is None:
            return hashes
        distinct, first_indices = np.unique(self.hashes, return_index=True)
        tree = KDTree(self.sketches[first_indices])
        gaps = tree.query(tree.data, [2], p=np.inf, distance_upper_bound=max(_TOLERANCES))[0]
        for tolerance in _TOLERANCES:
            if (gaps < tolerance).mean() < _NEGLIGIBLE_PROBABILITY:
                distances, nearest = tree.query(sketches, p=np.inf, distance_upper_bound=tolerance)
                return np.where(np.isfinite(distances), distinct.take(nearest, mode="clip"), hashes)
        return hashes

    def match(self, hashes: IndexArray) -> BoolArray:
        """Return which of a file's row `hashes` are training rows.

        In a low-cardinality table rows are often equal by chance. There they match only at their
        training indices, or if significantly more of them are equal than chance explains.
        """
        is_equal = np.isin(hashes, self.hashes)
        if self.collision_probability < _NEGLIGIBLE_PROBABILITY:
            return is_equal
        in_file = self.row_indices < len(hashes)
        indices, expected = self.row_indices[in_file], self.hashes[in_file]
        is_same = hashes[indices] == expected
        is_match = np.zeros(len(hashes), bool)
        if self._is_aligned(is_same):
            is_match[indices[is_same]] = True
            # An inserted or deleted row shifts all that follow it.
            is_shifted = _match_multiset(hashes[~is_match], expected[~is_same])
            is_match[np.flatnonzero(~is_match)[is_shifted]] = True
        elif self._is_significant(is_equal, self.collision_probability):
            is_match = _match_multiset(hashes, self.hashes)
        return is_match

    def _is_aligned(self, is_same: BoolArray) -> bool:
        """Return whether the file begins with the training table, in its order."""
        if 2 * is_same.sum() <= len(is_same):
            return False
        # No order of new rows matches more often than the most frequent row at every index.
        max_count = np.unique(self.hashes, return_counts=True)[1].max()
        return self._is_significant(is_same, max_count / len(self.hashes))

    def _is_significant(self, is_match: BoolArray, probability: float) -> bool:
        fraction, training_count = float(is_match.mean()), len(self.hashes)
        ratio = compute_log_likelihood_ratio(fraction, len(is_match), probability, training_count)
        return ratio > _MIN_LOG_LIKELIHOOD_RATIO


@dataclass(frozen=True)
class TrainingGroups:
    column_name: str
    hashes: IndexArray  # Of the distinct identifiers.

    @classmethod
    def from_dataset(cls, train: Dataset) -> TrainingGroups | None:
        if train.group_column is None:
            return None
        ((column, categories, values),) = train.group_column.iterate_columns()
        return cls(column.name, _hash_identifiers(categories, np.unique(values[~np.isnan(values)])))

    def match(self, categories: Categories, values: FloatArray) -> BoolArray:
        """Return which rows of a file's group column belong to a training group."""
        return np.isin(_hash_identifiers(categories, values), self.hashes) & ~np.isnan(values)


def _hash_identifiers(categories: Categories, values: FloatArray) -> IndexArray:
    """Hash 7, "7", "007" and "7.0" alike: the type of an identifier changes between files."""
    if not (keys := categories.keys):
        numbers, indices = np.unique(values, return_inverse=True)
        keys, values = list(map(repr, numbers.tolist())), indices.astype(float)
    return hash_cells(values, [_PADDED_INTEGER.sub(r"\1", key.casefold()) for key in keys])


def _match_multiset(hashes: IndexArray, expected: IndexArray) -> BoolArray:
    """Mark the first occurrences of each hash, as many as `expected` contains."""
    expected, order = np.sort(expected), np.argsort(hashes, kind="stable")
    ordered, is_match = hashes[order], np.empty(len(hashes), bool)
    counts = np.searchsorted(expected, ordered, "right") - np.searchsorted(expected, ordered)
    is_match[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered) < counts
    return is_match
