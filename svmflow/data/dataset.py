"""A typed table as plain arrays, and the 64-bit hashes of its rows.

Model files store the hashes, so their values must never change.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svmflow.data.columns import ColumnSchema
from svmflow.kernels.definitions import Kernel
from svmflow.utils.math import mix_bits
from svmflow.utils.types import BoolArray, FeatureMatrix, FloatArray, IndexArray, TargetArray, Task


def assign_quantile_bins(values: FloatArray, targets: FloatArray, count: int) -> IndexArray:
    """Return each value's index among `count` quantile bins of `targets`."""
    return np.searchsorted(np.quantile(targets, np.arange(1, count) / count), values)


ROUNDING_TOLERANCE = 1e-13  # Some hundreds of roundings, or a spreadsheet's fifteen digits.


class SplitStrategy(StrEnum):
    """The unit of splitting and of resampling. Model files store the values."""

    RANDOM = "rows"
    GROUPS = "groups"
    DUPLICATES = "sets of copies"
    TIME = "blocks of time"


@dataclass(frozen=True)
class Categories:
    """A column's categories, in order: their normalized keys and their most frequent raw values."""

    keys: list[str] = field(default_factory=list)
    display_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Features:
    columns: list[ColumnSchema]
    categories: list[Categories]
    values: FloatArray  # Numbers, days since 1970, or category indices. NaN is missing.

    def iterate_columns(self) -> Iterator[tuple[ColumnSchema, Categories, FloatArray]]:
        return zip(self.columns, self.categories, self.values.T, strict=True)

    def take(self, indices: IndexArray | slice) -> Features:
        return replace(self, values=self.values[indices])

    def drop_columns(self, names: Collection[str]) -> Features:
        retained = [index for index, column in enumerate(self.columns) if column.name not in names]
        if len(retained) == len(self.columns):
            return self
        columns = [self.columns[index] for index in retained]
        categories = [self.categories[index] for index in retained]
        return Features(columns, categories, self.values[:, retained])


def to_category_indices(values: FloatArray) -> IndexArray:
    """Return category indices as integers. Missing is -1, which selects a list's last item."""
    return np.nan_to_num(values, nan=-1).astype(np.int64)


def _make_empty_indices() -> IndexArray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Dataset:
    features: Features
    target: str
    classes: list[str]  # With two, the positive one is second. Regression has none.
    targets: TargetArray  # Class indices, or regression targets.
    row_indices: IndexArray  # Positions among the file's data rows.
    notes: list[str]  # Each inferred decision, for the user.
    target_schema: ColumnSchema = field(default_factory=lambda: ColumnSchema("", "category"))
    line_numbers: IndexArray = field(default_factory=_make_empty_indices)  # In the file.
    # For the split alone: columns that are no features but may identify a group or a time, and
    # the rows of a test file, whose categories have their own indices.
    metadata_columns: Features | None = None
    test_file: Dataset | None = None
    dropped_columns: list[str] = field(default_factory=list)  # Under data.drop: never features.
    # From the split. Both are empty where they do not apply.
    group_indices: IndexArray = field(default_factory=_make_empty_indices)  # By `split_strategy`.
    times: FloatArray = field(default_factory=lambda: np.empty(0))  # Of a time series.
    split_strategy: SplitStrategy = SplitStrategy.RANDOM
    split_column: str = ""  # The one that gives the groups, or the blocks of time.
    group_column: Features | None = None  # Identifies groups, whether or not it is a feature.
    # In an oversampled table, the two `row_indices` that each row interpolates, or its own twice.
    source_rows: IndexArray | None = None
    has_duplicates: bool = False  # Significantly many rows are duplicates.
    split_description: str = ""
    suspected_leaks: list[str] = field(default_factory=list)  # Each nearly determines the target.

    @property
    def task(self) -> Task:
        return Task.CLASSIFICATION if self.classes else Task.REGRESSION

    def take(self, indices: IndexArray) -> Dataset:
        def take_optional(values: Any) -> Any:
            return values[indices] if len(values) else values

        return replace(
            self,
            features=self.features.take(indices),
            targets=self.targets[indices],
            row_indices=self.row_indices[indices],
            line_numbers=take_optional(self.line_numbers),
            metadata_columns=self.metadata_columns and self.metadata_columns.take(indices),
            group_column=self.group_column and self.group_column.take(indices),
            group_indices=take_optional(self.group_indices),
            times=take_optional(self.times),
            source_rows=None if self.source_rows is None else self.source_rows[indices],
        )

    def count_classes(self) -> IndexArray:
        return np.bincount(self.targets, minlength=len(self.classes))


@dataclass(frozen=True)
class TransformedData:
    """A feature matrix and its targets, after preprocessing."""

    X: FeatureMatrix
    y: TargetArray
    class_count: int  # 0 for regression.
    linear_width: int = 0  # Trailing columns of X that belong to the linear kernel term.
    learned_kernel: Kernel | None = None  # Of all of X, at sigma 1.


def is_constant(values: FloatArray) -> BoolArray:
    """For each column, whether its values differ by no more than rounding error."""
    lowest, highest = values.min(axis=0), values.max(axis=0)
    size = np.maximum(-lowest, highest)
    # What is left of 0.1 + 0.2 - 0.3 is tiny and, unlike a tiny measurement, has only a few bits.
    is_zero = size < ROUNDING_TOLERANCE
    if is_zero.any():
        is_zero &= (np.ldexp(values.clip(-1, 1), 64) % 1 == 0).all(axis=0)
    return (highest - lowest <= ROUNDING_TOLERANCE * size) | is_zero


type _Bits = NDArray[Any]  # uint64. numpy's stubs infer a signed type for its shifts.

SKETCH_WIDTH = 4
_DROPPED_BITS = 16  # Eleven digits remain: a spreadsheet or pandas may change the last few.
_MANTISSA_STEPS = 2.0 ** (52 - _DROPPED_BITS)


def hash_rows(features: Features, targets: TargetArray | None = None) -> IndexArray:
    """Hash each row's values and target. Categories count by key, so tables are comparable."""
    if targets is None:
        targets = np.zeros(len(features.values))
    columns = (
        hash_cells(values, categories.keys) for _, categories, values in features.iterate_columns()
    )
    return combine_hashes(hash_cells(targets.astype(np.float64)), columns)


def sketch_rows(features: Features, targets: TargetArray) -> FloatArray:
    """Return a locality-sensitive hash of each row: random projections of its logarithms.

    If each number is rounded by a relative error e, a coordinate moves by about e at most.
    Categories and dates, which no export rounds, move it far with any change.
    """
    columns = [(False, list[str](), targets.astype(np.float64))] + [
        (column.kind != "number", categories.keys, values)
        for column, categories, values in features.iterate_columns()
    ]
    seeds = combine_hashes(np.arange(1, len(columns) * SKETCH_WIDTH + 1), ())
    weights = (seeds / 2.0**63 / math.sqrt(len(columns))).reshape(-1, SKETCH_WIDTH)
    sketches = np.zeros((len(targets), SKETCH_WIDTH))
    for (is_exact, keys, values), column_weights in zip(columns, weights, strict=True):
        bits = hash_cells(values, keys)
        # A float's bits are piecewise linear in its logarithm.
        logarithms = combine_hashes(bits, ()) / 2.0**53 if is_exact else bits / _MANTISSA_STEPS
        sketches += logarithms[:, None] * column_weights
    return sketches


def hash_cells(values: FloatArray, keys: Sequence[str] = ()) -> IndexArray:
    """Hash one column, whose `values` are numbers or, if it has `keys`, indices into those."""
    if not keys:
        return _round_to_bits(values).view(np.int64)
    digests = b"".join(blake2b(key.encode(), digest_size=8).digest() for key in keys)
    lookup = np.append(np.frombuffer(digests, "<i8"), hash_cells(np.full(1, np.nan)))
    return lookup[to_category_indices(values)]


def combine_hashes(first: IndexArray, others: Iterable[IndexArray]) -> IndexArray:
    """Combine the results of `hash_cells` for several columns, in order, into one for each row."""
    hashes = mix_bits(first.view(np.uint64))
    for column in others:
        hashes = mix_bits(hashes + column.view(np.uint64))
    return hashes.view(np.int64)


def compute_duplicate_fraction(hashes: IndexArray) -> float:
    """Return the fraction of rows whose hash occurs more than once."""
    counts = np.unique(hashes, return_counts=True)[1]
    return float(counts[counts > 1].sum() / max(len(hashes), 1))


def _round_to_bits(values: FloatArray) -> _Bits:
    bits = np.where(np.isnan(values), np.inf, values + 0.0).view(np.uint64)  # -0.0 + 0.0 is 0.0.
    bits += np.uint64(1 << (_DROPPED_BITS - 1))
    return bits >> _DROPPED_BITS
