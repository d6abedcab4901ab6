"""Figures of the grid search, of a hyperparameter sweep, and of one row's SHAP values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from svmflow.metrics.scores import METRICS
from svmflow.model_selection.results import SearchResult
from svmflow.report.style import (
    BLUE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    annotate_cell,
    draw_heatmap,
    draw_notice,
    get_class_colors,
    set_category_ticks,
    set_log_ticks,
    shorten_label,
    shorten_labels,
)
from svmflow.utils.types import FloatArray
lazy from svmflow.inspection.explainer import RowExplanation

_MAX_ANNOTATED_CELLS = 120
_MAX_BARS = 10
_NO_SEARCH = "No grid search: cv.folds is 0."


def plot_search_heatmap(axes: Axes, search: SearchResult) -> None:
    if not search.has_run:
        draw_notice(axes, _NO_SEARCH)
        return
    means, metric = search.mean_scores.T, METRICS[search.metric]
    # The sign makes darker cells better for every metric.
    draw_heatmap(axes, metric.sign * means, _format_score_label(search), origin="lower")
    colorbar: Any = axes.images[0].colorbar
    colorbar.formatter = FuncFormatter(lambda value, _: f"{metric.sign * value + 0:,.12g}")
    if means.size <= _MAX_ANNOTATED_CELLS:
        for row, column in np.ndindex(means.shape):
            text = metric.format_value(float(means[row, column]), 3)
            annotate_cell(axes, row, column, text, min(9, 60 / means.shape[1]))
    column, row = search.best_index
    axes.add_patch(
        Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, ec=ORANGE, lw=3, clip_on=False)
    )
    set_category_ticks(axes.xaxis, [f"{sigma:g}" for sigma in search.sigmas])
    set_category_ticks(axes.yaxis, [f"{C:g}" for C in search.C_values])
    axes.set(title="Grid search (best candidate outlined)", xlabel="sigma", ylabel="C")


def plot_score_vs_sigma(axes: Axes, search: SearchResult) -> None:
    if not search.has_run:
        draw_notice(axes, _NO_SEARCH)
        return
    stds = search.scores.std(axis=2).T
    for C, means, std, color in zip(
        search.C_values,
        search.mean_scores.T,
        stds,
        get_class_colors(len(search.C_values)),
        strict=True,
    ):
        axes.fill_between(search.sigmas, means - std, means + std, color=color, alpha=0.1, lw=0)
        axes.plot(search.sigmas, means, "o-", color=color, markersize=4, label=f"C = {C:g}")
    set_log_ticks(axes, search.sigmas)
    axes.set(
        title="Score vs. sigma", xlabel="sigma", ylabel=f"{_format_score_label(search)} ± 1 SD"
    )
    axes.grid(axis="y")
    axes.legend(ncols=len(search.C_values) // 8 + 1)


def _format_score_label(search: SearchResult) -> str:
    return f"CV {METRICS[search.metric].label}"


@dataclass(frozen=True)
class Sweep:
    parameter: str
    values: list[str]
    metric: str
    cv_scores: list[float]  # NaN where cross-validation was off.
    test_scores: list[float]


def plot_score_vs_parameter(axes: Axes, sweep: Sweep) -> None:
    try:
        positions = np.array(sweep.values, float)
        if positions.min() > 0:
            set_log_ticks(axes, sorted(set(positions)))
    except ValueError:
        positions = np.arange(len(sweep.values))
        set_category_ticks(axes.xaxis, sweep.values)
    order = np.argsort(positions, kind="stable")
    for scores, color, name in (
        (sweep.cv_scores, BLUE, "Cross-validation"),
        (sweep.test_scores, ORANGE, "Test"),
    ):
        axes.plot(positions[order], np.array(scores)[order], "o-", color=color, label=name)
    axes.set(
        title=f"Score vs. {shorten_label(sweep.parameter)}",
        xlabel=shorten_label(sweep.parameter),
        ylabel=sweep.metric,
    )
    axes.grid(axis="y")
    axes.legend()


def plot_waterfall(axes: Axes, row: RowExplanation) -> None:
    """Plot the SHAP values as steps from the baseline to the model output."""
    labels, shap_values = _select_bars(row)
    # The largest value is on top, so the bars accumulate upward from the baseline.
    edges = row.baseline + np.cumulative_sum(shap_values, include_initial=True)
    positions = np.arange(len(shap_values))
    colors = np.where(shap_values > 0, ORANGE, BLUE).tolist()
    axes.barh(positions, shap_values, 0.66, edges[:-1], color=colors, zorder=3)
    axes.vlines(edges[1:-1], positions[:-1] - 0.33, positions[1:] + 0.33, color=GRAY, linewidth=0.8)
    for index, value in enumerate(shap_values):
        bar_end = max(edges[index : index + 2]), index
        _add_annotation(axes, row.format_value(value, "+"), bar_end, (3, 0), va="center")

    top = len(shap_values) - 1
    axes.vlines(edges[[0, -1]], [-0.7, top], [0, top + 0.7], color=TEXT_COLOR, linewidth=1)
    start, end = (row.format_value(edge) for edge in edges[[0, -1]])
    _add_annotation(axes, f"baseline {start}", (edges[0], -0.7), (0, -1), ha="center", va="top")
    _add_annotation(
        axes, end, (edges[-1], top + 0.7), (0, 1), ha="center", va="bottom", weight="bold"
    )
    x_values = list(edges)
    if row.threshold is not None:
        axes.axvline(row.threshold, color=GRAY, linewidth=1, linestyle=(0, (3, 3)), zorder=1)
        _add_annotation(axes, "threshold", (row.threshold, top + 1.5), (3, 0), va="top", color=GRAY)
        x_values.append(row.threshold)
    span = np.ptp(x_values) or 1.0
    axes.set_xlim(min(x_values) - 0.2 * span, max(x_values) + 0.24 * span)
    axes.set_ylim(-1.5, top + 1.5)
    axes.set_yticks(positions, labels, fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.locator_params(axis="x", nbins=5)
    axes.spines["left"].set_visible(False)
    axes.set_xlabel(shorten_label(row.quantity, 60), loc="right")
    axes.figure.suptitle(shorten_label(row.title, 52), x=0.02, ha="left", size=12, weight="bold")


def _select_bars(row: RowExplanation) -> tuple[list[str], FloatArray]:
    """Return labels and values by ascending magnitude, with the smallest merged into one bar."""
    order = np.argsort(-np.abs(row.shap_values), kind="stable")
    top_columns = order if len(order) <= _MAX_BARS else order[: _MAX_BARS - 1]
    names = shorten_labels([row.names[index] for index in top_columns])
    labels = [
        f"{name} = {shorten_label(row.values[column], 16)}"
        for name, column in zip(names, top_columns, strict=True)
    ]
    shap_values = row.shap_values[top_columns]
    if len(remaining := order[len(top_columns) :]):
        labels.append(f"{len(remaining):,} other columns")
        shap_values = np.append(shap_values, row.shap_values[remaining].sum())
    return labels[::-1], shap_values[::-1]


def _add_annotation(
    axes: Axes, text: str, position: tuple[float, float], offset: tuple[int, int], **style: Any
) -> None:
    background = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.annotate(
        text, position, offset, textcoords="offset points", size=8.5, bbox=background, **style
    )
