"""The training record's part of the model file. Field names here are the format: never rename."""

from dataclasses import astuple, dataclass
from typing import Literal

import numpy as np

from svmflow.data.dataset import SKETCH_WIDTH, SplitStrategy
from svmflow.model.table_model import TrainingRecord
from svmflow.monitoring.summary import ColumnSummary, DriftBounds, ValueRange
from svmflow.monitoring.training_rows import TrainingGroups, TrainingRows
from svmflow.utils.types import FloatArray, IndexArray


@dataclass(frozen=True)
class StoredScore:
    name: str
    value: float


@dataclass(frozen=True)
class StoredRange:
    low: float
    high: float
    least_size: float
    share_outside: float

    @classmethod
    def from_range(cls, limits: ValueRange) -> StoredRange:
        return cls(limits.low, limits.high, limits.min_magnitude, limits.outside_fraction)

    def to_range(self) -> ValueRange:
        return ValueRange(self.low, self.high, self.least_size, self.share_outside)


@dataclass(frozen=True)
class StoredBounds:
    usual: StoredRange
    seen: StoredRange
    plausible: StoredRange
    skips_zero: bool
    rows: int

    @classmethod
    def from_bounds(cls, bounds: DriftBounds) -> StoredBounds:
        return cls(
            usual=StoredRange.from_range(bounds.central),
            seen=StoredRange.from_range(bounds.observed),
            plausible=StoredRange.from_range(bounds.plausible),
            skips_zero=bounds.ignores_zero,
            rows=bounds.row_count,
        )

    def to_bounds(self) -> DriftBounds:
        return DriftBounds(
            central=self.usual.to_range(),
            observed=self.seen.to_range(),
            plausible=self.plausible.to_range(),
            ignores_zero=self.skips_zero,
            row_count=self.rows,
        )


@dataclass(frozen=True)
class StoredSummary:
    rows: int
    blanks: int
    bounds: StoredBounds | None
    marks: list[float]
    keys: list[str]
    counts: list[int]
    lone_rows: int

    @classmethod
    def from_summary(cls, summary: ColumnSummary) -> StoredSummary:
        assert summary.missing_count is not None
        return cls(
            rows=summary.row_count,
            blanks=summary.missing_count,
            bounds=StoredBounds.from_bounds(summary.bounds) if summary.bounds else None,
            marks=summary.quantiles,
            keys=summary.keys,
            counts=summary.counts,
            lone_rows=summary.singleton_count,
        )

    def to_summary(self) -> ColumnSummary:
        return ColumnSummary(
            row_count=self.rows,
            missing_count=self.blanks,
            bounds=self.bounds.to_bounds() if self.bounds else None,
            quantiles=self.marks,
            keys=self.keys,
            counts=self.counts,
            singleton_count=self.lone_rows,
        )

    def is_consistent(self, is_categorical: bool) -> bool:
        ranges = astuple(self.bounds)[:3] if self.bounds else ()
        return bool(
            0 <= self.blanks <= self.rows > 0
            and len(self.counts) == len(self.keys if is_categorical else self.marks)
            and np.isfinite(self.marks).all()
            and np.isfinite(ranges).all()
        )


@dataclass(frozen=True)
class StoredRows:
    prints: IndexArray
    positions: IndexArray
    chance: float
    sketches: FloatArray | None


@dataclass(frozen=True)
class StoredGroups:
    column: str
    hashes: IndexArray


@dataclass(frozen=True)
class StoredTraining:
    metric: str
    scores: list[StoredScore]
    summaries: list[StoredSummary]
    background: FloatArray
    rows: StoredRows
    unit_kind: Literal["rows", "groups", "sets of copies", "blocks of time"]
    unit_column: str
    groups: StoredGroups | None
    linear_means: FloatArray | None

    @classmethod
    def from_record(cls, record: TrainingRecord) -> StoredTraining:
        rows, groups = record.rows, record.groups
        return cls(
            metric=record.metric,
            scores=[StoredScore(name, value) for name, value in record.cv_scores.items()],
            summaries=list(map(StoredSummary.from_summary, record.summaries)),
            background=record.background,
            rows=StoredRows(
                rows.hashes, rows.row_indices, rows.collision_probability, rows.sketches
            ),
            unit_kind=record.split_strategy.value,
            unit_column=record.split_column,
            groups=StoredGroups(groups.column_name, groups.hashes) if groups else None,
            linear_means=record.linear_means,
        )

    def to_record(self) -> TrainingRecord:
        rows, groups = self.rows, self.groups
        return TrainingRecord(
            metric=self.metric,
            cv_scores={score.name: score.value for score in self.scores},
            summaries=[summary.to_summary() for summary in self.summaries],
            background=self.background,
            rows=TrainingRows(rows.prints, rows.positions, rows.chance, rows.sketches),
            split_strategy=SplitStrategy(self.unit_kind),
            split_column=self.unit_column,
            groups=TrainingGroups(groups.column, groups.hashes) if groups else None,
            linear_means=np.empty(0) if self.linear_means is None else self.linear_means,
        )

    def is_consistent(self, kinds: list[str], encoded_width: int, linear_width: int) -> bool:
        """Check against the `kinds` of the table's columns, and their width once encoded."""
        rows, pairs = self.rows, zip(self.summaries, kinds, strict=False)
        sketches, linear_means = rows.sketches, self.to_record().linear_means
        return bool(
            len(self.summaries) == len(kinds)
            and all(
                summary.is_consistent(kind not in ("number", "date")) for summary, kind in pairs
            )
            and self.background.shape[1:] == (encoded_width,)
            and self.background.size
            and linear_means.shape == (linear_width,)
            and np.isfinite(linear_means).all()
            and np.isfinite(self.background).all()
            and rows.prints.shape == rows.positions.shape == (max(rows.prints.size, 1),)
            and rows.positions.min() >= 0
            and (sketches is None or sketches.shape == (rows.prints.size, SKETCH_WIDTH))
            and (sketches is None or np.isfinite(sketches).all())
        )
