"""The results of `svmflow evaluate`, as tables or as JSON."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from svmflow.errors import quote_text, sanitize_text
from svmflow.evaluation.new_data import Estimate
from svmflow.metrics.scores import Metric
from svmflow.metrics.significance import Verdict
from svmflow.model.table_model import TrainingRecord
from svmflow.monitoring.drift import Drift
from svmflow.project.stage import print_status, round_metrics

_MAX_LISTED_COLUMNS = 5


class GroupSubset(StrEnum):
    """Rows, by whether training saw their group."""

    ALL = "all"
    NEW = "new"
    KNOWN = "known"


_CONCLUSIONS = {
    Verdict.BETTER: "the new model is better. Switch to it.",
    Verdict.WORSE: "the new model is worse. Keep the old one.",
    Verdict.NOT_SIGNIFICANT: "the change is not significant. These rows give no reason to switch.",
}
_SUBSET_LABELS = {
    GroupSubset.ALL: "",
    GroupSubset.NEW: " of new groups",
    GroupSubset.KNOWN: " of groups that training saw",
}


@dataclass(frozen=True)
class SubsetScores:
    subset: GroupSubset
    row_count: int
    estimates: list[Estimate]

    def to_dict(self) -> dict[str, Any]:
        by_name = {estimate.metric.name: estimate for estimate in self.estimates}
        return {name: estimate.value for name, estimate in by_name.items()} | {
            "rows": self.row_count,
            "intervals": {name: _to_pair(score.low, score.high) for name, score in by_name.items()},
        }


@dataclass(frozen=True)
class EvaluationReport:
    paths: list[Path]  # Of the evaluated model, then of any reference model.
    training: TrainingRecord | None
    training_row_counts: list[int]  # In the file, for each model.
    excluded_row_count: int
    has_leakage: bool  # A model has seen some of the scored rows, or groups that the other has not.
    subsets: list[SubsetScores]  # The first is the main result.
    drifts: dict[str, Drift]

    def to_dict(self) -> dict[str, Any]:
        by_subset = {scores.subset: scores.to_dict() for scores in self.subsets}
        result = self.subsets[0].to_dict() | {
            "left_out": self.excluded_row_count,
            "groups": self.subsets[0].subset.value,
            "new_groups": by_subset.get(GroupSubset.NEW),
            "known_groups": by_subset.get(GroupSubset.KNOWN),
            "training": self._cv_scores,
            "shift": [
                {
                    "column": name,
                    "size": round_metrics(drift.size),
                    "is_beyond_chance": drift.is_significant,
                    "before": drift.training_description,
                    "now": drift.new_description,
                }
                for name, drift in self._ranked_drifts
            ],
        }
        if self.paths[1:]:
            result["against"] = {
                "metric": self._main_estimate.metric.name,
                "verdict": self._verdict,
                **{
                    estimate.metric.name: {
                        "old": estimate.reference_value,
                        "difference": difference.value,
                        "interval": _to_pair(difference.low, difference.high),
                        "p_value": difference.p_value,
                    }
                    for estimate in self.subsets[0].estimates
                    if (difference := estimate.difference)
                },
            }
        return round_metrics(result)

    def print_tables(self) -> None:
        main, *others = self.subsets
        print_status(
            f"Scored {self.paths[0]} on {main.row_count:,} row(s){_SUBSET_LABELS[main.subset]}.",
            self._describe_excluded_rows(),
        )
        if main.subset == GroupSubset.KNOWN:
            print_status("No row is of a new group, so these scores do not hold for new groups.")
        _print_scores(main, self._cv_scores)
        if self.training and not self._cv_scores:
            print_status("It has no cross-validation scores, since cv.folds was 0.")
        if self.paths[1:]:
            self._print_comparison()
        for scores in others:
            print_status(f"On the {scores.row_count:,} row(s){_SUBSET_LABELS[scores.subset]}:")
            _print_scores(scores, {})
        if self.drifts:
            self._print_drifts()

    def _print_comparison(self) -> None:
        print_status(f"Against {self.paths[1]}, on the same rows:")
        lines = []
        for estimate in self.subsets[0].estimates:
            if difference := estimate.difference:
                metric, p_value = estimate.metric, difference.p_value
                p_text = "none" if math.isnan(p_value) else f"{p_value:.3f}"
                lines.append(
                    [
                        metric.label,
                        metric.format_value(estimate.reference_value),
                        metric.format_value(difference.value, sign="+"),
                        _format_interval(metric, difference.low, difference.high, "+"),
                        "<0.001" if p_value < 0.001 else p_text,
                    ]
                )
        _print_table(["", "old", "change", "95% interval", "p"], lines)
        if verdict := self._verdict:
            print_status(f"By {self._main_estimate.metric.label}, {_CONCLUSIONS[verdict]}")
        else:
            print_status(
                "There is no verdict: one model was trained on some of these rows or their groups."
            )
        print()

    def _print_drifts(self) -> None:
        print_status("The columns with the most drift, by the fraction of rows that moved:")
        lines = [
            [
                quote_text(name, 26)[1:-1],
                f"{drift.size:.0%}{'*' if drift.is_significant else ' '}",
                drift.training_description,
                drift.new_description,
            ]
            for name, drift in self._ranked_drifts[:_MAX_LISTED_COLUMNS]
        ]
        _print_table(["", "drift", "at training", "now"], lines)
        is_any_significant = any(drift.is_significant for drift in self.drifts.values())
        print_status(
            "Numbers show their median (5% to 95%).",
            f"{'A drift with * is' if is_any_significant else 'No drift is'} statistically "
            "significant, if the rows are independent.",
        )

    def _describe_excluded_rows(self) -> str | None:
        if not self.excluded_row_count:
            return None
        if not self.paths[1:]:
            return f"Excluded {self.excluded_row_count:,} row(s) that it was trained on."
        new_count, old_count = self.training_row_counts
        return (
            f"Excluded {self.excluded_row_count:,} row(s) that a model was trained on: "
            f"{new_count:,} by the new one, and {old_count:,} by the old."
        )

    @property
    def _cv_scores(self) -> dict[str, float]:
        stored = self.training.cv_scores if self.training else {}
        names = [estimate.metric.name for estimate in self.subsets[0].estimates]
        return {name: stored[name] for name in names if not math.isnan(stored.get(name, math.nan))}

    @property
    def _main_estimate(self) -> Estimate:
        """That of `tune.metric` or, where that is undefined, of the task's default metric."""
        name, estimates = self.training and self.training.metric, self.subsets[0].estimates
        for estimate in estimates:
            value = estimate.difference.value if estimate.difference else estimate.value
            if estimate.metric.name == name and not math.isnan(value):
                return estimate
        return estimates[0]

    @property
    def _verdict(self) -> Verdict | None:
        metric, difference = self._main_estimate.metric, self._main_estimate.difference
        if difference is None or self.has_leakage:
            return None
        return difference.get_verdict(metric)

    @property
    def _ranked_drifts(self) -> list[tuple[str, Drift]]:
        return sorted(self.drifts.items(), key=lambda item: -item[1].size)


def _to_pair(low: float, high: float) -> list[float] | None:
    return (
        None if math.isnan(low + high) else [round_metrics(float(low)), round_metrics(float(high))]
    )


def _format_interval(metric: Metric, low: float, high: float, sign: str = "") -> str:
    if math.isnan(low + high):
        return "none"
    return " to ".join(metric.format_value(bound, sign=sign) for bound in (low, high))


def _print_scores(scores: SubsetScores, cv_scores: dict[str, float]) -> None:
    lines = []
    for estimate in scores.estimates:
        metric = estimate.metric
        interval = _format_interval(metric, estimate.low, estimate.high)
        cv_score = metric.format_value(cv_scores[metric.name]) if metric.name in cv_scores else ""
        lines.append([metric.label, metric.format_value(estimate.value), interval, cv_score])
    _print_table(["", "score", "95% interval", "at training (CV)" if cv_scores else ""], lines)


def _print_table(header: list[str], lines: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(name, justify="right" if name else "left", overflow="fold")
    for line in lines:
        table.add_row(*(Text(sanitize_text(cell)) for cell in line))
    Console().print(table)
