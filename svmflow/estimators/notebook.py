"""The HTML that a notebook shows for a fitted `AutoSVC` or `AutoSVR`."""

from collections.abc import Mapping
from html import escape
from typing import Any

from svmflow.metrics.scores import METRICS
from svmflow.utils.types import Task

_DISPLAYED_KEYS = ("kernel", "sigma", "C", "loss", "scaling", "column_weights", "tune.metric")
_TASK_KEYS = {
    Task.CLASSIFICATION: ("class_weight", "threshold"),
    Task.REGRESSION: ("epsilon", "target_transform"),
}


def render_summary(estimator: Any) -> str:
    """Return the estimator's hyperparameters, cross-validation scores and notes."""
    model, params = estimator.model_, estimator.params_
    keys = (*_DISPLAYED_KEYS, *_TASK_KEYS[model.task])
    scores = {
        METRICS[name].label: METRICS[name].format_value(value)
        for name, value in estimator.cv_scores_.items()
        if name in METRICS
    }
    title = (
        f"{type(estimator).__name__} for {model.target}: {len(model.columns):,} feature(s), "
        f"{model.svm.support_vectors.shape[0]:,} support vectors"
    )
    notes = "".join(f"<li>{escape(note)}</li>" for note in estimator.notes_)
    return (
        # These classes stop Jupyter from typesetting dollar signs in column names.
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(title)}</b></p>'
        '<div style="display: flex; flex-wrap: wrap; gap: 2em; align-items: start">'
        + _render_table("Hyperparameters", {key: params[key] for key in keys if key in params})
        + _render_table("Cross-validation (optimistic after tuning)", scores)
        + f"</div><ul>{notes}</ul></div>"
    )


def _render_table(title: str, values: Mapping[str, Any]) -> str:
    rows = "".join(
        f"<tr><td>{escape(key)}</td><td>{escape(str('none' if value is None else value))}</td></tr>"
        for key, value in values.items()
    )
    return f'<table><tr><th colspan="2">{title}</th></tr>{rows}</table>' if rows else ""
