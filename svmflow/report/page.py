"""Write the figure files, and the report: one HTML page with no script or external resource."""

import base64
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from svmflow.metrics.significance import Verdict
from svmflow.report import prediction_figures as figures
from svmflow.report.results import RunResults
from svmflow.report.style import get_class_colors, render_figure, save_figure
from svmflow.utils.storage import write_text
from svmflow.utils.types import Task

_VERDICT_LABELS = {
    Verdict.BETTER: "better",
    Verdict.WORSE: "worse",
    Verdict.NOT_SIGNIFICANT: "not significant",
}


@dataclass(frozen=True)
class ReportPaths:
    """The files of `write_report`. It reads the last two, and writes the others."""

    page: Path
    confusion_matrix: Path
    distribution: Path
    actual_vs_predicted: Path
    decision_function: Path  # For regression, the residuals.
    search_heatmap: Path
    score_vs_sigma: Path


def write_report(run: RunResults, paths: ReportPaths) -> None:
    """Write the figures of the test predictions, and the page that embeds them."""
    confusion_matrix = save_figure(
        paths.confusion_matrix, figures.plot_confusion_matrix, run.evaluation
    )
    if run.evaluation.task is Task.REGRESSION:
        result_images = _draw_regression_figures(run, paths)
    else:
        save = partial(save_figure, content=run.evaluation)
        result_images = {
            "Confusion matrix": confusion_matrix,
            "Distribution of predictions": save(
                paths.distribution, figures.plot_class_distribution
            ),
            "Actual vs. predicted": save(paths.actual_vs_predicted, figures.plot_class_scatter),
            "Decision function": save(paths.decision_function, figures.plot_decision_function),
        }
    search_images = {
        "Grid search": paths.search_heatmap.read_bytes(),
        "Score vs. sigma": paths.score_vs_sigma.read_bytes(),
    }
    write_text(paths.page, _render_page(run, result_images, search_images))


def _draw_regression_figures(run: RunResults, paths: ReportPaths) -> dict[str, bytes]:
    """Return the images by title. Those with no entry in `paths` exist only in the page."""
    result = run.evaluation
    save, render = partial(save_figure, content=result), partial(render_figure, content=result)
    images = {}
    if timeline := result.timeline:
        is_date = any(
            column.name == timeline.column and column.kind == "date"
            for column in run.profile.columns
        )
        images["Target over time"] = render(partial(figures.plot_target_over_time, is_date=is_date))
    images |= {
        "Actual vs. predicted": save(paths.actual_vs_predicted, figures.plot_target_scatter),
        "Distribution of predictions": save(paths.distribution, figures.plot_target_distribution),
        "Residuals vs. predicted": save(paths.decision_function, figures.plot_residuals),
        "Distribution of residuals": render(figures.plot_residual_distribution),
    }
    if result.intervals:
        images["Calibration of the prediction intervals"] = render(figures.plot_interval_coverage)
    return images


def _render_page(
    run: RunResults, result_images: dict[str, bytes], search_images: dict[str, bytes]
) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percent": "{:.1%}".format,
        "format_metric": lambda value, metric, sign="": metric.format_value(value, 3, sign),
        "format_score": "{:z.3f}".format,
        "format_weight": _format_weight,
        "format_count": "{:,}".format,
        "capitalize_first": lambda text: text[0].upper() + text[1:],
        "encode_base64": lambda image: base64.b64encode(image).decode(),
    }
    environment.globals |= {
        "zip": zip,
        "line_colors": get_class_colors(3),
        "class_colors": get_class_colors(len(run.profile.classes)),
        "verdict_labels": _VERDICT_LABELS,
    }
    # A table's directory is specific to one machine, and may contain a user name.
    params = run.config.to_params()
    for key in "data.path", "split.test_path":
        params[key] = params[key] and Path(params[key]).name
    return environment.get_template("report.html").render(
        run=run, params=params, result_images=result_images, search_images=search_images
    )


def _format_weight(weight: float) -> str:
    return f"{weight:+,.0f}" if 100 <= abs(weight) < 1e12 else f"{weight:+#.3g}"
