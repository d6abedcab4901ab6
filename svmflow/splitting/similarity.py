"""The columns that a split can use, and a measure of how similar pairs of rows are."""

import math
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Dataset, to_category_indices
from svmflow.errors import quote_text
from svmflow.utils.types import BoolArray, FloatArray, IndexArray, TargetArray

type Pairs = tuple[IndexArray, IndexArray]

_MAX_COLUMNS = 50
MAX_SAMPLE_SIZE = 10_000
_MONTH_NAMES = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTHS = {name: number for number, name in enumerate(_MONTH_NAMES, 1)}


@dataclass(frozen=True)
class Candidate:
    """A feature, or a metadata column such as an id."""

    column: ColumnSchema
    categories: Categories
    values: FloatArray

    @property
    def is_integer(self) -> bool:
        has_unit = self.column.unit or self.column.symbol or self.column.time_format
        return self.column.kind == "number" and not (has_unit or (self.values % 1 > 0).any())

    def to_times(self) -> FloatArray:
        """Return values that sort in time order, with NaN for text that is no number or month."""
        keys = [key.casefold() for key in self.categories.keys]
        numbers = [float(key) if key.isdecimal() else _MONTHS.get(key[:3], np.nan) for key in keys]
        return (
            np.array([*numbers, np.nan])[to_category_indices(self.values)] if keys else self.values
        )


class Certainty(IntEnum):
    POSSIBLE = 0  # It gives a second score, and does not decide the split.
    LIKELY = 1
    NAMED = 2  # By the user.


@dataclass(frozen=True, order=True)
class Dependence:
    """Columns that link rows, as groups or as a time axis. The greatest is the best supported."""

    certainty: Certainty
    support: tuple[float, ...]  # Compared where the certainty is equal.
    columns: list[str]
    reason: str
    values: TargetArray = field(compare=False)  # Each row's group index or time.

    @property
    def is_likely(self) -> bool:
        return self.certainty >= Certainty.LIKELY

    @property
    def column(self) -> str:
        return self.columns[0] if len(self.columns) == 1 else ""

    @property
    def label(self) -> str:
        return ", ".join(map(quote_text, self.columns)) or "`groups`"


@dataclass(frozen=True)
class SortedRows:
    indices: IndexArray
    distinct_values: FloatArray
    counts: IndexArray  # The rows with each distinct value.

    def pair_rows(self, lag: int) -> Pairs:
        """Pair each row with another whose value is `lag` distinct values later, if any is."""
        starts = np.cumsum(self.counts) - self.counts
        later = np.repeat(np.arange(lag, len(starts)), self.counts[: -lag or None])
        first = np.arange(len(later))
        second = starts[later] + (first - starts[later] + 1) % self.counts[later]
        return self.indices[first[second > first]], self.indices[second[second > first]]


@dataclass(frozen=True)
class Similarity:
    """The target, then the first features, as category indices or as ranks from 0 to 1."""

    candidates: dict[str, Candidate]
    names: list[str]
    is_categorical: BoolArray
    values: FloatArray  # Shape (columns, rows).
    row_indices: IndexArray  # The rows to compare, in an order that no `seed` changes.

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: IndexArray, ignored: list[str]) -> Similarity:
        candidates = {k: v for k, v in get_candidates(dataset).items() if k not in ignored}
        shuffled = np.random.default_rng(0).permutation(rows)
        columns = dataset.features.columns[:_MAX_COLUMNS]
        is_categorical = np.array([bool(dataset.classes), *(c.is_categorical for c in columns)])
        values = np.vstack([dataset.targets, dataset.features.values.T[:_MAX_COLUMNS]])
        for index in np.flatnonzero(~is_categorical):
            sample = np.sort(values[index, shuffled[:MAX_SAMPLE_SIZE]])
            values[index] = np.searchsorted(sample, values[index]) / len(sample)
        names = [dataset.target, *(column.name for column in columns)]
        return cls(candidates, names, is_categorical, np.nan_to_num(values, nan=-1), shuffled)

    def sort_rows(self, values: TargetArray) -> SortedRows:
        """Sort the rows where `values` is not NaN, with ties in random order."""
        rows = self.row_indices[~np.isnan(values[self.row_indices])]
        rows = rows[np.argsort(values[rows], kind="stable")]
        return SortedRows(rows, *np.unique(values[rows], return_counts=True))

    def compute_gains(self, near: Pairs, far: Pairs | None = None, tests: int = 1) -> FloatArray:
        """Return how much less `near` pairs differ than `far` pairs, for each column.

        Against random pairs it is a correlation. It is 0 if not significant among `tests` tests.
        """
        if not len(near[0]):
            return np.zeros(len(self.names))
        baseline = self._compute_differences((self.row_indices[1:], self.row_indices[:-1]))
        close = self._compute_differences(near)
        distant = self._compute_differences(far) if far else baseline
        gap = distant.mean(axis=1) - close.mean(axis=1)
        variance = np.maximum(close.var(axis=1), distant.var(axis=1))
        error = np.sqrt(variance * (1 / close.shape[1] + 1 / distant.shape[1]))
        is_significant = gap > error * math.sqrt(7 + 2 * tests.bit_length())
        return gap * is_significant / np.maximum(baseline.mean(axis=1), 1e-12)

    def _compute_differences(self, pairs: Pairs) -> FloatArray:
        first, second = (
            self.values[:, rows[:: 1 + len(rows) // MAX_SAMPLE_SIZE]] for rows in pairs
        )
        return np.where(self.is_categorical[:, None], first != second, np.square(first - second))


def get_candidates(dataset: Dataset) -> dict[str, Candidate]:
    tables = filter(None, (dataset.features, dataset.metadata_columns))
    return {item[0].name: Candidate(*item) for table in tables for item in table.iterate_columns()}
