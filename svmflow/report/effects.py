"""Lay out partial dependences for the report's charts, which share one output axis."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from svmflow.evaluation.effects import LearnedEffects, PartialDependence
from svmflow.model.table_model import TableModel
from svmflow.utils.types import FloatArray, IndexArray, Task

_MAX_CLASSES = 6
_MAX_PHASE_TICKS = 7
_TICK_STEPS = [1, 2, 5, 10]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]  # Values and their labels.

    def locate(self, value: float) -> float:
        """Return the position of `value`, from 0 to 1."""
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class EffectCharts:
    """The templates read its attributes by name."""

    effects: LearnedEffects
    model: TableModel
    outputs: list[int]  # The classes that are drawn, or [0] for regression.

    @classmethod
    def from_effects(
        cls, effects: LearnedEffects, model: TableModel, class_counts: IndexArray
    ) -> EffectCharts:
        largest = sorted(np.argsort(-class_counts, kind="stable")[:_MAX_CLASSES].tolist())
        return cls(effects, model, {0: [0], 2: [1]}.get(len(model.classes), largest))

    @property
    def output_axis(self) -> Axis:
        means = [self.effects.baseline, *(item.means for item in self.effects.dependences)]
        values = np.vstack(means)[:, self.outputs]
        ticks = _select_ticks(values, 5)
        ticks = ticks if self.model.task is Task.REGRESSION else np.unique(ticks.clip(0, 1))
        return Axis(ticks[0], ticks[-1], [(tick, self._format_tick(tick)) for tick in ticks])

    def build_column_axis(self, dependence: PartialDependence) -> Axis:
        column, values = self.model.columns[dependence.column_index], dependence.values
        low, high = values[0], values[-1]
        if dependence.cycle:
            phases = list(zip(values.tolist(), dependence.labels, strict=True))
            return Axis(low, high, phases[:: math.ceil(len(phases) / _MAX_PHASE_TICKS)])
        ticks = _select_ticks(values, 4)
        ticks = ticks[(ticks >= low) & (ticks <= high)]
        if column.kind == "date" or len(values) <= 3:
            ticks = values if len(values) <= 3 else np.linspace(low, high, 3)
        labels = list(map(column.format_value, ticks))
        if column.kind == "number" and len(set(labels)) < len(labels):  # A narrow range.
            labels = [f"{tick:.10g}" for tick in ticks]
        return Axis(low, high, list(zip(ticks.tolist(), labels, strict=True)))

    def format_output(self, value: float) -> str:
        if self.model.task is Task.CLASSIFICATION:
            return f"{value:.1%}"
        target = self.model.target_schema
        is_thousands = 1000 <= abs(value) < 1e12 and target.symbol != "%"
        return f"{value:,.0f}" if is_thousands else target.format_value(value)

    def _format_tick(self, value: float) -> str:
        if self.model.task is Task.CLASSIFICATION or self.model.target_schema.symbol == "%":
            return f"{100 * value:z.6g}%"
        return f"{value:z,.10g}"


def _select_ticks(values: FloatArray, max_intervals: int) -> FloatArray:
    """Return round numbers that enclose `values`."""
    locator = MaxNLocator(max_intervals, steps=_TICK_STEPS)
    return np.asarray(locator.tick_values(*locator.nonsingular(values.min(), values.max())))
