"""Detect data drift: compare a column of new rows with its training summary.

A warning needs a change that is both large and statistically significant, so that neither a large
file nor a small one raises false alarms.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories
from svmflow.errors import quote_text
from svmflow.monitoring.summary import (
    ColumnSummary,
    DriftBounds,
    ValueRange,
    count_categories,
)
from svmflow.utils.types import FloatArray, IndexArray

_ALPHA = 0.001  # For a whole file, with a Bonferroni correction over its columns.
_MIN_INCREASE = 0.3  # In the fraction of rows that are missing or unseen.
_MIN_OUTSIDE_FRACTION = 0.03
_MIN_IMPLAUSIBLE_FRACTION = 0.005
_EXTREME_WIDTHS = 30
_MAX_LISTED_CATEGORIES = 3


def compute_log_likelihood_ratio(
    fraction: float, row_count: float, reference_fraction: float, reference_count: float
) -> float:
    """Return half the G statistic, about -log(p), that `fraction` exceeds `reference_fraction`."""
    if fraction <= reference_fraction or not row_count or not reference_count:
        return 0.0
    samples = (fraction, row_count), (reference_fraction, reference_count)
    pooled = sum(observed * count for observed, count in samples) / (row_count + reference_count)
    return sum(count * _compute_kl_divergence(observed, pooled) for observed, count in samples)


def _compute_kl_divergence(observed: float, expected: float) -> float:
    outcomes = (observed, expected), (1 - observed, 1 - expected)
    return sum(p * math.log(p / q) for p, q in outcomes if p > 0 and q > 0)


@dataclass(frozen=True)
class Drift:
    """The largest change in the fraction of rows in a category, up to a quantile, or missing."""

    size: float
    is_significant: bool
    training_description: str
    new_description: str


@dataclass(frozen=True)
class ColumnComparison:
    column: ColumnSchema
    categories: Categories
    values: FloatArray
    training: ColumnSummary
    training_categories: Collection[str]
    column_count: int

    def get_warning(self) -> str | None:
        check_values = self._check_unseen if self.column.is_categorical else self._check_range
        cause = self._check_missing() or check_values()
        return cause and f"column {quote_text(self.column.name)} {cause}"

    def measure_drift(self) -> Drift:
        training, row_count = self.training, len(self.values)
        assert training.missing_count is not None
        before = np.array([*training.counts, training.missing_count]) / training.row_count
        after = np.append(self._count_rows(), row_count - len(self._non_missing)) / row_count
        changes = np.abs(after - before)
        index = int(changes.argmax())
        # Hoeffding's bound at the 5% level, for the largest of these changes over all columns.
        test_count = 2 * len(changes) * self.column_count
        critical_value = math.sqrt(
            math.log(test_count / 0.05) / 2 * (1 / row_count + 1 / training.row_count)
        )
        if abs(changes[-1] - changes[index]) < 1e-9 or not len(self._non_missing):
            descriptions = [f"{fractions[-1]:.0%} missing" for fractions in (before, after)]
        elif self.column.is_categorical:
            category = self._format_category(training.keys[index])
            descriptions = [f"{fractions[index]:.0%} {category}" for fractions in (before, after)]
        else:
            quantiles = np.quantile(self._non_missing, np.linspace(0, 1, len(training.quantiles)))
            descriptions = [
                self._format_quantiles(list(q)) for q in (training.quantiles, quantiles)
            ]
        return Drift(float(changes[index]), bool(changes[index] > critical_value), *descriptions)

    @property
    def unseen_row_count(self) -> int:
        return self._unseen_counts.total()

    @cached_property
    def _unseen_counts(self) -> Counter[str]:
        unseen = set(self.categories.keys).difference(self.training_categories)
        if self.column.is_text or not unseen:
            return Counter()
        counts = self._category_counts.items()
        return Counter({key: count for key, count in counts if count and key in unseen})

    @cached_property
    def _category_counts(self) -> dict[str, int]:
        counts = count_categories(self._non_missing, self.categories).tolist()
        return dict(zip(self.categories.keys, counts, strict=True))

    @cached_property
    def _non_missing(self) -> FloatArray:
        return self.values[~np.isnan(self.values)]

    def _count_rows(self) -> IndexArray:
        """Count the new rows as `training.counts` counts the training rows."""
        if not self.column.is_categorical:
            return np.searchsorted(np.sort(self._non_missing), self.training.quantiles, "right")
        return np.array([self._category_counts.get(key, 0) for key in self.training.keys], np.int64)

    def _is_significant(self, log_likelihood_ratio: float) -> bool:
        return log_likelihood_ratio > math.log(self.column_count / _ALPHA)

    def _is_new_majority(self, fraction: float, row_count: int, training_fraction: float) -> bool:
        training_count = self.training.row_count
        return fraction > max(0.5, training_fraction + _MIN_INCREASE) and self._is_significant(
            compute_log_likelihood_ratio(fraction, row_count, training_fraction, training_count)
        )

    def _check_missing(self) -> str | None:
        training, row_count = self.training, len(self.values)
        if training.missing_count is None or len(self._non_missing) == row_count:
            return None
        fraction = 1 - len(self._non_missing) / row_count
        training_fraction = training.missing_count / training.row_count
        if not self._is_new_majority(fraction, row_count, training_fraction):
            return None
        return (
            f"is missing in {fraction:.0%} of the rows, against {training_fraction:.0%} in "
            "training. Check how the file was exported."
        )

    def _check_unseen(self) -> str | None:
        training, row_count = self.training, len(self._non_missing)
        fraction = self.unseen_row_count / max(row_count, 1)
        expected_fraction = training.singleton_count / training.row_count
        if not self._is_new_majority(fraction, row_count, expected_fraction):
            return None
        unseen_keys = [key for key, _ in self._unseen_counts.most_common()]
        return (
            f"has new categories in {fraction:.0%} of the rows: "
            f"{self._format_categories(unseen_keys)}. Training had "
            f"{self._format_categories(training.keys)}. Check their spelling, or train again."
        )

    def _check_range(self) -> str | None:
        quantiles, bounds = self.training.quantiles, self.training.bounds
        if bounds is None or not self._is_outside(bounds):
            return None
        values, central = self._non_missing, [bounds.central.low, bounds.central.high]
        new = (
            f"ranges {self._describe_spread(values)}"
            if np.ptp(values)
            else f"is {self.column.format_value(values[0])}"
        )
        old = (
            self._describe_spread(quantiles)
            if quantiles
            else f"mostly from {self._format_range(central)}"
        )
        return (
            f"lies far from its training values: it {new}, and in training ranged {old}. "
            "Check its unit, and any transform such as a logarithm. If it has really changed, "
            "train again."
        )

    def _describe_spread(self, numbers: FloatArray | Sequence[float]) -> str:
        """Give the median too: most values may have moved within an unchanged range."""
        median = self.column.format_value(float(np.median(numbers)))
        return f"from {self._format_range(numbers)} (median {median})"

    def _is_outside(self, bounds: DriftBounds) -> bool:
        values = self._non_missing
        numbers = values[values != 0] if bounds.ignores_zero else values
        if not np.count_nonzero(bounds.central.is_outside(numbers)):
            return False

        def has_excess(limits: ValueRange, min_fraction: float, counts_repeats: bool) -> bool:
            outside = numbers[limits.is_outside(numbers)]
            fraction, expected = len(outside) / len(numbers), limits.outside_fraction
            if fraction <= max(min_fraction, 2 * expected):
                return False
            # One value in many rows, such as one patient's age, is one observation.
            row_count = len(outside if counts_repeats else np.unique(outside)) / fraction
            return self._is_significant(
                compute_log_likelihood_ratio(fraction, row_count, expected, bounds.row_count)
            )

        if 2 * np.count_nonzero(bounds.plausible.is_outside(numbers)) > len(values):
            return True
        # Extreme values, such as a sentinel of 999999, need no significance test.
        is_extreme = bounds.plausible.widen(_EXTREME_WIDTHS).is_outside(values)
        if is_extreme.mean() > _MIN_IMPLAUSIBLE_FRACTION:
            return True
        if has_excess(bounds.plausible, _MIN_IMPLAUSIBLE_FRACTION, counts_repeats=True):
            return True
        if self.column.kind == "date":  # New dates are expected to follow the training dates.
            return False
        tests = (bounds.observed, _MIN_OUTSIDE_FRACTION), (bounds.central, 0.5)
        return any(has_excess(*test, counts_repeats=False) for test in tests)

    def _format_range(self, numbers: FloatArray | Sequence[float]) -> str:
        return (
            f"{self.column.format_value(np.min(numbers))} to "
            f"{self.column.format_value(np.max(numbers))}"
        )

    def _format_quantiles(self, quantiles: list[float]) -> str:
        median = self.column.format_value(quantiles[len(quantiles) // 2])
        return f"{median} ({self._format_range(quantiles[1:-1])})"

    def _format_category(self, key: str) -> str:
        display_names = dict(zip(self.categories.keys, self.categories.display_names, strict=False))
        if self.column.yes_no:
            display_names = {"0": "no", "1": "yes"}
        return quote_text(display_names.get(key, key), 24)

    def _format_categories(self, keys: list[str]) -> str:
        listed = ", ".join(map(self._format_category, keys[:_MAX_LISTED_CATEGORIES])) or "none"
        return listed + (" and others" if keys[_MAX_LISTED_CATEGORIES:] else "")
