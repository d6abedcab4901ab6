"""Figures of the predictions on the test rows, for classification and for regression.

Git tracks only the confusion matrix and the two distributions. The others show single rows.
"""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator, PercentFormatter

from svmflow.data.dataset import assign_quantile_bins
from svmflow.evaluation.results import EvaluationResult
from svmflow.metrics.scores import METRICS, Predictions
from svmflow.metrics.significance import compute_confidence_interval
from svmflow.report.style import (
    BLUE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    annotate_cell,
    configure_count_axis,
    draw_heatmap,
    draw_notice,
    set_category_ticks,
    shorten_label,
    shorten_labels,
)
from svmflow.utils.types import FloatArray, Task

_MAX_ANNOTATED_CLASSES = 12
_MAX_SCATTER_POINTS = 1500
_NOMINAL_COVERAGE = 0.9
_QUINTILES = ["Bottom", "2nd", "3rd", "4th", "Top"]


def plot_confusion_matrix(axes: Axes, result: EvaluationResult) -> None:
    if result.task is Task.REGRESSION:
        draw_notice(axes, "A confusion matrix does not apply to regression.")
        return
    counts = result.predictions.confusion_matrix
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    draw_heatmap(axes, fractions, "Fraction of the actual class", vmin=0, vmax=1)
    if len(counts) <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.ndindex(counts.shape):
            annotate_cell(
                axes, row, column, f"{counts[row, column]:,}", 15 if len(counts) <= 3 else 8
            )
    set_category_ticks(axes.xaxis, result.classes)
    set_category_ticks(axes.yaxis, result.classes)
    axes.set(
        title="Confusion matrix",
        xlabel=_format_axis_label("Predicted", result),
        ylabel=_format_axis_label("Actual", result),
    )


def plot_class_distribution(axes: Axes, result: EvaluationResult) -> None:
    positions, counts = np.arange(len(result.classes)), result.predictions.confusion_matrix
    for offset, totals, color, name in (
        (-0.2, counts.sum(axis=1), GRAY, "Actual"),
        (0.2, counts.sum(axis=0), BLUE, "Predicted"),
    ):
        bars = axes.bar(positions + offset, totals, 0.38, color=color, label=name)
        if len(positions) <= 7:
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, size=10 if len(positions) <= 4 else 7)
    set_category_ticks(axes.xaxis, result.classes)
    axes.set(title="Distribution of predictions", xlabel=shorten_label(result.target, 40))
    configure_count_axis(axes)
    axes.legend(ncols=2, loc="upper right")


def plot_class_scatter(axes: Axes, result: EvaluationResult) -> None:
    sample = result.predictions.take(slice(_MAX_SCATTER_POINTS))
    y_true, y_pred = sample.y_true, sample.y_pred
    x_jitter, y_jitter = np.random.default_rng(0).uniform(-0.33, 0.33, (2, len(y_true)))
    size = 12 if len(result.classes) <= 7 else 5
    for mask, color, marker, name in (
        (y_true == y_pred, BLUE, "o", "Correct"),
        (y_true != y_pred, ORANGE, "D", "Incorrect"),
    ):
        axes.scatter(
            (y_true + x_jitter)[mask],
            (y_pred + y_jitter)[mask],
            size,
            color,
            marker=marker,
            alpha=0.7,
            lw=0,
            label=name,
        )
    set_category_ticks(axes.xaxis, result.classes)
    set_category_ticks(axes.yaxis, result.classes)
    limits = (-0.5, len(result.classes) - 0.5)
    axes.set(title="Actual vs. predicted", xlim=limits, ylim=limits)
    sample_note = _describe_scatter_sample(result)
    axes.set(
        xlabel=f"{_format_axis_label('Actual', result)} ({sample_note})",
        ylabel=_format_axis_label("Predicted", result),
    )
    axes.legend(
        ncols=2,
        loc="lower right",
        bbox_to_anchor=(1, 0.985),
        handletextpad=0,
        columnspacing=0.6,
        borderaxespad=0,
        markerscale=1.8,
    )


def plot_decision_function(axes: Axes, result: EvaluationResult) -> None:
    if len(result.classes) == 2:
        assert result.predictions.scores is not None
        values, is_highlighted = result.predictions.scores[:, 1], result.predictions.y_true == 1
        classes = shorten_labels(result.classes)
        names = [f"Actual: {name}" for name in classes]
        axes.set_xlabel(f"Decision value (above {result.threshold:.2g} predicts {classes[1]})")
    else:
        values, names = result.margins, ["Correct", "Incorrect"]
        is_highlighted = ~result.predictions.is_correct[: len(values)]
        axes.set_xlabel("Decision value of the actual class vs. the best other class")
    # Align a bin edge with the threshold, so that no bin straddles it.
    low, high = values.min() - result.threshold, values.max() - result.threshold
    width = (max(high, 0) - min(low, 0)) / 40 or 1
    edges = result.threshold + width * np.arange(np.floor(low / width), np.floor(high / width) + 2)
    for mask, color, name in zip(
        (~is_highlighted, is_highlighted), (BLUE, ORANGE), names, strict=True
    ):
        axes.stairs(
            np.histogram(values[mask], edges)[0],
            edges,
            fill=True,
            color=color,
            alpha=0.65,
            label=name,
        )
    axes.axvline(
        result.threshold,
        ymax=0.86,
        color=TEXT_COLOR,
        linestyle="--",
        linewidth=1.2,
        label="Decision threshold",
    )
    axes.set_title("Decision function")
    configure_count_axis(axes)
    axes.legend(ncols=3, loc="upper center", fontsize=8.5, columnspacing=1, handlelength=1.5)


def _format_axis_label(prefix: str, result: EvaluationResult) -> str:
    return f"{prefix} {shorten_label(result.target, 24)}"


def plot_target_distribution(axes: Axes, result: EvaluationResult) -> None:
    # Bin edges come from the predictions, and the outer bins are open, to disclose no target.
    low, high = np.quantile(result.predictions.y_pred, [0.01, 0.99])
    edges = np.asarray(
        MaxNLocator(min(16, len(result.predictions) // 10 + 2)).tick_values(low, high)
    )
    actual, predicted = (
        np.histogram(values.clip(edges[0], edges[-1]), edges)[0]
        for values in (result.predictions.y_true, result.predictions.y_pred)
    )
    axes.stairs(actual, edges, fill=True, color=GRAY, alpha=0.7, label="Actual")
    axes.stairs(predicted, edges, color=BLUE, linewidth=2, label="Predicted")
    axes.set_title("Distribution of predictions")
    axes.set_xlabel(f"{shorten_label(result.target, 24)} (the outer bins are open-ended)")
    axes.locator_params("x", nbins=5)
    configure_count_axis(axes)
    axes.legend(ncols=2, loc="upper right")


def plot_target_scatter(axes: Axes, result: EvaluationResult) -> None:
    _plot_scatter(axes, result, result.predictions.y_true, 1)
    axes.set(title="Actual vs. predicted", ylabel=f"Actual {shorten_label(result.target, 24)}")


def plot_residuals(axes: Axes, result: EvaluationResult) -> None:
    _plot_scatter(axes, result, result.predictions.residuals, 0)
    axes.set(title="Residuals vs. predicted", ylabel="Residual (actual - predicted)")


def _plot_scatter(axes: Axes, result: EvaluationResult, y_values: FloatArray, slope: int) -> None:
    """Plot `y_values` against the prediction, with the zero-error line of this `slope`."""
    predicted = result.predictions.y_pred[:_MAX_SCATTER_POINTS]
    x_range = np.array([predicted.min(), predicted.max()])
    if result.intervals:
        bounds = np.array([result.intervals.lower, result.intervals.upper])[:, :_MAX_SCATTER_POINTS]
        lower, upper = bounds - (1 - slope) * predicted
        # Only the markers set the axis limits: an extrapolating row's interval may be far longer.
        segments = np.stack([predicted, lower, predicted, upper], axis=1).reshape(-1, 2, 2)
        bars = LineCollection(
            list(segments), color=ORANGE, alpha=0.25, lw=1, label="90% prediction interval"
        )
        axes.add_collection(bars, autolim=False).set_zorder(0.9)
    axes.scatter(predicted, y_values[:_MAX_SCATTER_POINTS], 9, BLUE, alpha=0.55, lw=0)
    axes.plot(
        x_range, slope * x_range, color=TEXT_COLOR, linestyle="--", linewidth=1.2, label="No error"
    )
    axes.set_xlabel(
        f"Predicted {shorten_label(result.target, 24)} ({_describe_scatter_sample(result)})"
    )
    axes.locator_params(nbins=6)
    _add_legend_above_data(axes)
    axes.grid()


def plot_residual_distribution(axes: Axes, result: EvaluationResult) -> None:
    residuals = result.predictions.residuals
    clipped = residuals.clip(*np.quantile(residuals, [0.005, 0.995]))
    counts, edges = np.histogram(clipped, min(40, len(residuals) // 10 + 3))
    axes.stairs(counts, edges, fill=True, color=BLUE, alpha=0.75)
    axes.axvline(0, ymax=0.88, color=TEXT_COLOR, linestyle="--", linewidth=1.2, label="No error")
    bias = residuals.mean()
    label = f"Mean residual {METRICS['mae'].format_value(bias, 3, '+')}"
    axes.axvline(bias, ymax=0.88, color=ORANGE, linewidth=2, label=label)
    axes.set(
        title="Distribution of residuals",
        xlabel="Residual (actual - predicted; the outer bins are open-ended)",
    )
    configure_count_axis(axes)
    axes.legend(ncols=2, loc="upper left", fontsize=9)


def plot_interval_coverage(axes: Axes, result: EvaluationResult) -> None:
    """Plot the prediction intervals' coverage in each quintile of prediction and of width."""
    intervals, predictions = result.intervals, result.predictions
    assert intervals is not None
    # Coverage is the accuracy of always predicting "covered", which has a confidence interval.
    is_covered = intervals.contains(predictions.y_true).astype(np.int64)
    coverage, metric = Predictions(is_covered, np.ones_like(is_covered), 2), METRICS["accuracy"]
    groups = result.group_indices
    for offset, values, color, marker, name in (
        (-0.1, predictions.y_pred, BLUE, "o", "By prediction"),
        (0.1, intervals.upper - intervals.lower, ORANGE, "D", "By interval width"),
    ):
        # Rounding keeps the equal widths that differ by floating-point error in one quintile.
        values = values.astype(np.float32).astype(np.float64)
        quintiles = assign_quantile_bins(values, values, len(_QUINTILES))
        occupied, fractions = np.unique(quintiles), []
        for quintile in occupied:
            mask = quintiles == quintile
            fractions.append(metric.compute(subset := coverage.take(mask)))
            subset_groups = groups[mask] if len(groups) else groups
            bounds = compute_confidence_interval(metric, subset, subset_groups)
            axes.vlines(quintile + offset, *bounds, color=color, linewidth=1.5)
        axes.plot(occupied + offset, fractions, marker, color=color, label=name, clip_on=False)
    axes.axhline(
        _NOMINAL_COVERAGE, color=TEXT_COLOR, linestyle="--", linewidth=1.2, label="Nominal 90%"
    )
    set_category_ticks(axes.xaxis, _QUINTILES)
    axes.set(
        title="Calibration of the prediction intervals",
        xlabel="Quintile of the test rows (bars are 95% confidence intervals)",
        ylabel="Coverage",
        xlim=(-0.5, len(_QUINTILES) - 0.5),
        ylim=(min(axes.get_ylim()[0], 0.7), 1),
    )
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= 1 + 1e-9])
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y")
    _add_legend_above_data(axes)


def plot_target_over_time(axes: Axes, result: EvaluationResult, is_date: bool) -> None:
    """Plot the target and its prediction. If `is_date`, times are days since 1970."""
    timeline = result.timeline
    assert timeline is not None
    train, actual, predicted = timeline.train, timeline.actual, timeline.predicted
    marker = "." if len(actual.x) < 30 else ""
    axes.plot(train.x, train.y, color=GRAY, linewidth=1, label="Training")
    axes.plot(actual.x, actual.y, color=TEXT_COLOR, linewidth=1, marker=marker, label="Actual")
    axes.plot(
        predicted.x, predicted.y, color=ORANGE, linewidth=1.4, marker=marker, label="Predicted"
    )
    if is_date:
        axes.xaxis.set_major_locator(locator := AutoDateLocator(maxticks=8))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:  # The time may be a weighted sum of several columns, which has no unit.
        axes.set_xticks([])
    target = shorten_label(result.target, 24)
    axes.set(
        title="Target over time",
        xlabel=shorten_label(timeline.column or "Time", 40),
        ylabel=f"Mean {target} per period" if timeline.is_aggregated else target,
    )
    axes.grid()
    _add_legend_above_data(axes)


def _add_legend_above_data(axes: Axes) -> None:
    low, high = axes.get_ylim()
    axes.set_ylim(low, high + 0.12 * (high - low))
    box = {"frameon": True, "framealpha": 1, "edgecolor": "none"}  # Intervals may pass behind it.
    axes.legend(ncols=3, loc="upper left", fontsize=9, columnspacing=1.2, handletextpad=0.5, **box)


def _describe_scatter_sample(result: EvaluationResult) -> str:
    if len(result.predictions) > _MAX_SCATTER_POINTS:
        return f"a sample of {_MAX_SCATTER_POINTS:,} test rows"
    return "one point for each test row"
