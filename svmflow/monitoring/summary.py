"""Summarize the training rows: statistics and ranges by column, and a representative sample."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Features, is_constant, to_category_indices
from svmflow.utils.types import BoolArray, FloatArray, IndexArray

_QUANTILE_COUNT = 21
_MAX_CATEGORIES = 20
_TAIL_FRACTION = 0.025
_OBSERVED_MARGIN = 0.1  # As a fraction of the range.
_PLAUSIBLE_MARGIN = 3  # In distances from the median to that end of the range.
_FLOAT32_EPSILON = 2.0**-23


@dataclass(frozen=True)
class ValueRange:
    low: float
    high: float
    min_magnitude: float  # Values centered on zero stay within `low` and `high` when scaled down.
    outside_fraction: float  # Expected of rows from the training distribution.

    def is_outside(self, numbers: FloatArray) -> BoolArray:
        return (numbers < self.low) | (numbers > self.high) | (np.abs(numbers) < self.min_magnitude)

    def widen(self, width_count: float) -> ValueRange:
        margin = width_count * (self.high - self.low)
        return replace(self, low=self.low - margin, high=self.high + margin)


@dataclass(frozen=True)
class DriftBounds:
    """Three nested ranges of a numeric column, which the drift warnings test against."""

    central: ValueRange  # Without the tails.
    observed: ValueRange  # All values, with a margin.
    plausible: ValueRange  # Even one value outside is suspect.
    ignores_zero: bool  # Set where zero is frequent: it is the same in any unit.
    row_count: int  # The values that `central` was fitted on.

    @classmethod
    def from_values(cls, values: FloatArray) -> DriftBounds | None:
        """Fit on non-missing `values`. Return None for a constant column."""
        if is_constant(values[:, None])[0]:
            return None
        ignores_zero = bool((values == 0).mean() > _TAIL_FRACTION)
        sample = values[values != 0] if ignores_zero else values
        low, negated_high, min_magnitude = (
            float(np.quantile(numbers, _TAIL_FRACTION, method="lower"))
            for numbers in (sample, -sample, np.abs(sample))
        )
        central = ValueRange(low, -negated_high, min_magnitude, 0.0)
        minimum, median, maximum = np.quantile(values, [0, 0.5, 1]).tolist()
        span, outside_fraction = maximum - minimum, 1 / (len(sample) + 1)
        # The extreme of a long tail grows with the row count, so that side gets a larger margin.
        below, above = (
            _PLAUSIBLE_MARGIN * max(side, span / 4) for side in (median - minimum, maximum - median)
        )
        return cls(
            replace(central, outside_fraction=float(central.is_outside(sample).mean())),
            ValueRange(minimum, maximum, 0.0, outside_fraction).widen(_OBSERVED_MARGIN),
            ValueRange(minimum - below, maximum + above, 0.0, outside_fraction),
            ignores_zero,
            len(sample),
        )

    @classmethod
    def from_moments(cls, mean: float, deviation: float, row_count: int) -> DriftBounds:
        """By Chebyshev's inequality, at most 1 / k² of the values lie k deviations from `mean`."""
        central, observed, plausible = (
            ValueRange(mean - k * deviation, mean + k * deviation, 0.0, 1 / k**2)
            for k in (3, 6, 100)
        )
        return cls(central, observed, plausible, False, row_count)


@dataclass(frozen=True)
class ColumnSummary:
    row_count: int
    missing_count: int | None  # None in format 1.
    bounds: DriftBounds | None = None
    quantiles: list[float] = field(default_factory=list)  # From the minimum to the maximum.
    keys: list[str] = field(default_factory=list)  # The most frequent categories, in that order.
    counts: list[int] = field(default_factory=list)  # Rows up to each quantile, or with each key.
    singleton_count: int = 0  # Categories with one row, which estimates the rate of unseen ones.

    @classmethod
    def from_column(
        cls, column: ColumnSchema, categories: Categories, values: FloatArray
    ) -> ColumnSummary:
        non_missing = np.sort(values[~np.isnan(values)])
        summary = cls(len(values), len(values) - len(non_missing))
        if column.is_text:  # A model file holds no whole text.
            return summary
        if column.is_categorical:
            counts = count_categories(non_missing, categories)
            top = np.argsort(-counts, kind="stable")[
                : min(_MAX_CATEGORIES, np.count_nonzero(counts))
            ]
            return replace(
                summary,
                keys=[categories.keys[index] for index in top],
                counts=counts[top].tolist(),
                singleton_count=int((counts == 1).sum()),
            )
        if not len(non_missing):
            return summary
        quantiles = np.quantile(non_missing, np.linspace(0, 1, _QUANTILE_COUNT), method="nearest")
        return replace(
            summary,
            bounds=DriftBounds.from_values(non_missing),
            quantiles=quantiles.tolist(),
            counts=np.searchsorted(non_missing, quantiles, "right").tolist(),
        )

    @property
    def value_range(self) -> tuple[float, float]:
        """The minimum and maximum. Format 1 has only an estimate, and a category has neither."""
        if self.quantiles:
            return self.quantiles[0], self.quantiles[-1]
        if self.bounds:
            return self.bounds.observed.low, self.bounds.observed.high
        return -np.inf, np.inf


def summarize_columns(features: Features) -> list[ColumnSummary]:
    return [ColumnSummary.from_column(*column) for column in features.iterate_columns()]


def count_categories(non_missing: FloatArray, categories: Categories) -> IndexArray:
    return np.bincount(non_missing.astype(np.int64), minlength=len(categories.keys))


@dataclass(frozen=True)
class TrainingRanges:
    """The range or the categories of each training column."""

    minimums: FloatArray  # Infinite for a column with no numeric range, as are `maximums`.
    maximums: FloatArray
    categories: list[frozenset[str]]

    @classmethod
    def from_summaries(
        cls, summaries: Sequence[ColumnSummary], categories: Sequence[Collection[str]]
    ) -> TrainingRanges:
        minimums, maximums = np.array([summary.value_range for summary in summaries]).T
        return cls(minimums, maximums, list(map(frozenset, categories)))

    @classmethod
    def from_features(cls, features: Features) -> TrainingRanges:
        ranges, key_sets = [], []
        for column, categories, values in features.iterate_columns():
            values = values[~np.isnan(values)]
            has_range = len(values) and not column.is_categorical
            ranges.append((values.min(), values.max()) if has_range else (-np.inf, np.inf))
            indices = np.unique(values).astype(np.int64) if column.is_categorical else ()
            key_sets.append(frozenset(categories.keys[index] for index in indices))
        minimums, maximums = np.array(ranges).T
        return cls(minimums, maximums, key_sets)

    def clip(self, features: Features, tolerances: FloatArray, periods: FloatArray) -> Features:
        """Move each number to within `tolerances` of its column's range.

        A column with a period moves by whole periods, so that a Monday stays a Monday, and may
        remain up to one period further out.
        """
        values = features.values.clip(self.minimums - tolerances, self.maximums + tolerances)
        for index in np.flatnonzero(periods):
            days, period = features.values[:, index], periods[index]
            values[:, index] = days - np.trunc((days - values[:, index]) / period) * period
        return replace(features, values=values)

    def compute_excess(self, features: Features) -> FloatArray:
        """Return each cell's distance outside its column's range: 1 for an unseen category."""
        values = features.values
        excess = np.fmax(np.maximum(self.minimums - values, values - self.maximums), 0)
        # A training row stays in range after a round trip through float32.
        excess[excess <= _FLOAT32_EPSILON * np.abs(values)] = 0
        columns = zip(features.columns, features.categories, self.categories, strict=True)
        for index, (column, categories, seen) in enumerate(columns):
            if not column.is_text and not seen.issuperset(categories.keys):
                is_unseen = np.array([*(key not in seen for key in categories.keys), False])
                excess[:, index] = is_unseen[to_category_indices(values[:, index])]
        return excess


BACKGROUND_ROW_COUNT = 128
_BIN_COUNT = 16
_MAX_CANDIDATES = 4096
_MAX_CELLS = 2**18


def select_background_rows(features: Features, count: int = BACKGROUND_ROW_COUNT) -> IndexArray:
    """Select `count` rows whose histogram in every column matches the table's.

    From a seeded random sample, each step takes the row whose bins are most underrepresented.
    """
    row_count, column_count = features.values.shape
    if row_count <= count:
        return np.arange(row_count)
    candidate_count = min(max(_MAX_CELLS // column_count, 2 * count), _MAX_CANDIDATES)
    candidates = np.random.default_rng(0).permutation(row_count)[:candidate_count]
    columns = zip(features.columns, features.values[candidates].T, strict=True)
    bins = np.column_stack([_assign_bins(values, column) for column, values in columns])
    bin_counts = bins.max(axis=0) + 1
    bins += np.cumsum(bin_counts) - bin_counts
    expected_counts = np.bincount(bins.ravel())
    # Deficits stay integers: they are in rows times the number of candidates.
    deficits, is_selected = np.zeros_like(expected_counts), np.zeros(len(bins), bool)
    for _ in range(count):
        deficits += expected_counts
        best = np.where(is_selected, np.iinfo(np.int64).min, deficits[bins].sum(axis=1)).argmax()
        deficits[bins[best]] -= len(bins)
        is_selected[best] = True
    return np.sort(candidates[is_selected])


def _assign_bins(values: FloatArray, column: ColumnSchema) -> IndexArray:
    """Return each value's category or quantile bin from 1, and 0 for a missing value."""
    is_present = ~np.isnan(values)
    ordered = np.sort(values[is_present])
    has_categories = column.is_categorical and not column.is_text
    edges = np.unique(ordered if has_categories else ordered[:: len(ordered) // _BIN_COUNT + 1])
    return np.where(is_present, np.searchsorted(edges, values) + 1, 0)
