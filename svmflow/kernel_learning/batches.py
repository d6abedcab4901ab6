"""Sample the batches that the kernel is learned on.

A random batch is sparser than the table, and would give too smooth a kernel. So half of a large
table's batch is the nearest neighbors of a few anchor rows.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmflow.utils.types import FloatArray, IndexArray

_SMALL_BATCH_ROWS, _LARGE_BATCH_ROWS = 256, 384
_MIN_LARGE_TABLE_GROUPS = 2000
_ANCHOR_COUNT = 4
_SEARCH_INTERVAL = 8  # Batches whose neighbors are found in one search.


class BatchSampler:
    """A batch has one row of a group, unless there are too few groups to fill it."""

    def __init__(self, groups: IndexArray, labels: IndexArray | None) -> None:
        self.group_count = len(np.unique(groups))
        is_large = self.group_count >= _MIN_LARGE_TABLE_GROUPS
        self.batch_size = min(_LARGE_BATCH_ROWS if is_large else _SMALL_BATCH_ROWS, len(groups))
        self.repeats_groups = self.group_count < self.batch_size
        # A group's rows are worth between one independent row and all of theirs.
        self.effective_row_count = max(
            self.group_count, min(self.batch_size, math.isqrt(self.group_count * len(groups)))
        )
        self._groups, self._rng = groups, np.random.default_rng(0)
        # A small class is oversampled, since its rows carry most of the loss.
        weights = np.ones(len(groups)) if labels is None else 1 / np.bincount(labels)[labels]
        self._cumulative_weights = np.sqrt(weights).cumsum()
        self._anchor_weights = np.zeros(len(groups))
        self._neighborhoods: list[IndexArray] = []

    def sample(self, compute_similarities: Callable[[IndexArray], NDArray[Any]]) -> IndexArray:
        """`compute_similarities` returns a row for each anchor, and a column for each table row."""
        if self.repeats_groups:
            return self._rng.permutation(len(self._groups))[: self.batch_size]
        if self.group_count < 2 * self.batch_size:
            rows = self._rng.permutation(len(self._groups))
        else:
            if not self._neighborhoods:
                self._find_neighborhoods(compute_similarities)
            rows = np.concatenate(
                [
                    *(self._neighborhoods.pop() for _ in range(_ANCHOR_COUNT)),
                    self._draw(self._cumulative_weights, 3 * self.batch_size),
                ]
            )
        first_positions = np.unique(self._groups[rows], return_index=True)[1]
        return rows[np.sort(first_positions)[: self.batch_size]]

    def record_errors(self, rows: IndexArray, errors: FloatArray) -> None:
        """Make rows the next anchors in proportion to `errors`, to sample near class boundaries."""
        random_half = slice(len(rows) // 2, None)
        self._anchor_weights[rows[random_half]] = np.nan_to_num(errors[random_half], posinf=0)

    def _find_neighborhoods(
        self, compute_similarities: Callable[[IndexArray], NDArray[Any]]
    ) -> None:
        has_errors, count = self._anchor_weights.any(), self.batch_size // (2 * _ANCHOR_COUNT)
        weights = self._anchor_weights.cumsum() if has_errors else self._cumulative_weights
        self._anchor_weights.fill(0)
        for values in compute_similarities(self._draw(weights, _SEARCH_INTERVAL * _ANCHOR_COUNT)):
            # The order of `np.argpartition` depends on the processor.
            nearest = np.flatnonzero(values >= np.partition(values, -count)[-count])
            self._neighborhoods.append(nearest[np.argsort(-values[nearest], stable=True)[:count]])

    def _draw(self, cumulative_weights: FloatArray, count: int) -> IndexArray:
        return np.searchsorted(cumulative_weights, self._rng.random(count) * cumulative_weights[-1])
