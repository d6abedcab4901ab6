"""One-vs-one classification: a binary problem per class pair, and voting.

Pairs are ordered (0, 1), (0, 2), ..., (1, 2), ... A positive decision value favors the second
class. Arrays of decision values have shape (n_pairs, n_samples).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np

from svmflow.utils.types import FloatArray, IndexArray

MAX_CLASSES = 256
_MAX_BATCHED_PAIR_ROWS = 2048


@dataclass(frozen=True)
class ClassPairs:
    """Builds the pairs' row indices in batches: all at once take n_samples * n_classes memory."""

    labels: IndexArray
    rows_by_class: IndexArray  # Row indices, sorted by class.
    class_sizes: IndexArray
    first_classes: IndexArray
    second_classes: IndexArray

    @classmethod
    def from_labels(cls, y: IndexArray, class_count: int) -> "ClassPairs":
        rows_by_class = np.argsort(y.astype(np.uint16), kind="stable")
        counts = np.bincount(y, minlength=class_count)
        return cls(y, rows_by_class, counts, *get_class_pairs(class_count))

    def count_rows(self, pair_indices: IndexArray) -> IndexArray:
        return (
            self.class_sizes[self.first_classes[pair_indices]]
            + self.class_sizes[self.second_classes[pair_indices]]
        )

    def split_into_batches(self, max_rows: int) -> list[IndexArray]:
        """Split the pairs whose classes both have rows into batches of about `max_rows` rows."""
        pair_indices = np.flatnonzero(
            self.class_sizes[self.first_classes] * self.class_sizes[self.second_classes]
        )
        sizes = self.count_rows(pair_indices)
        # A large pair costs a full batch, as does the pair after it, so it is alone in its batch.
        is_large = sizes > _MAX_BATCHED_PAIR_ROWS
        costs = np.where(is_large, max_rows, sizes + sizes * sizes // 1024)
        costs[1:][is_large[:-1]] = max_rows
        batch_indices = np.cumsum(costs) // max_rows
        ends = [*(np.flatnonzero(batch_indices[1:] != batch_indices[:-1]) + 1), len(pair_indices)]
        return [pair_indices[start:end] for start, end in pairwise([0, *ends]) if start < end]

    def gather_rows(self, pair_indices: IndexArray) -> tuple[IndexArray, FloatArray, IndexArray]:
        """Return the pairs' sorted row indices, signs (+1 for the second class) and offsets."""
        classes = np.empty(2 * len(pair_indices), np.int64)
        classes[::2], classes[1::2] = (
            self.first_classes[pair_indices],
            self.second_classes[pair_indices],
        )
        counts = self.class_sizes[classes]
        ends = counts.cumsum()
        shifts = (self.class_sizes.cumsum()[classes] - ends).repeat(counts)
        row_indices = self.rows_by_class[np.arange(len(shifts)) + shifts]
        sizes = counts[::2] + counts[1::2]
        sort_offsets = (np.arange(len(pair_indices)) * len(self.labels)).repeat(sizes)
        row_indices = np.sort(row_indices + sort_offsets) - sort_offsets
        signs = 2.0 * (self.labels[row_indices] == classes[1::2].repeat(sizes)) - 1
        return row_indices, signs, np.concatenate([[0], ends[1::2]])


def infer_class_count(pair_count: int) -> int:
    return math.isqrt(2 * pair_count) + 1


@cache
def get_class_pairs(class_count: int) -> tuple[IndexArray, IndexArray]:
    """Return the first and the second class index of each pair."""
    first, second = np.triu_indices(class_count, 1)
    first.flags.writeable = second.flags.writeable = False
    return first, second


def build_pair_index_matrix(class_count: int) -> IndexArray:
    """Return the symmetric matrix that maps two class indices to their pair index."""
    index_matrix = np.zeros((class_count, class_count), np.int64)
    index_matrix[get_class_pairs(class_count)] = np.arange(math.comb(class_count, 2))
    return index_matrix + index_matrix.T


def select_true_class_decisions(decision_values: FloatArray, y: IndexArray) -> FloatArray:
    """Return each sample's decision values for the pairs that contain its class in `y`.

    The result has a column per opposing class. The column of the sample's own class is unused.
    """
    pair_indices = build_pair_index_matrix(infer_class_count(len(decision_values)))[y]
    return decision_values[pair_indices, np.arange(len(y))[:, None]]


def count_votes(decision_values: FloatArray) -> IndexArray:
    vote_counts = np.zeros(
        (infer_class_count(len(decision_values)), decision_values.shape[1]), np.int64
    )
    for first, pair_decisions in _iter_by_first_class(decision_values):
        is_second_class = pair_decisions > 0
        vote_counts[first] += len(is_second_class) - is_second_class.sum(axis=0)
        vote_counts[first + 1 :] += is_second_class
    return vote_counts


def compute_class_scores(decision_values: FloatArray) -> FloatArray:
    """Return votes plus summed margins mapped into (-1/3, 1/3), as scikit-learn does."""
    vote_counts = count_votes(decision_values)
    margins = np.zeros(vote_counts.shape)
    for first, pair_decisions in _iter_by_first_class(decision_values):
        margins[first] -= pair_decisions.sum(axis=0)
        margins[first + 1 :] += pair_decisions
    return vote_counts + margins / (3 * (np.abs(margins) + 1))


def _iter_by_first_class(decision_values: FloatArray) -> Iterator[tuple[int, FloatArray]]:
    start, class_count = 0, infer_class_count(len(decision_values))
    for first in range(class_count - 1):
        stop = start + class_count - 1 - first
        yield first, decision_values[start:stop]
        start = stop
