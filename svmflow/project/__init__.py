"""A project on disk: its files, its pinned environment, its Git repository and its DVC pipeline.

The names below are all that a stage script needs besides the steps of `svmflow.workflow`.
"""

lazy from svmflow.config import load_config
lazy from svmflow.project.artifacts import (
    load_artifact,
    load_table,
    save_artifact,
    write_baselines,
    write_cv_scores,
    write_evaluation,
    write_report,
    write_search,
    write_search_figures,
    write_summary,
    write_versions,
)
lazy from svmflow.project.stage import open_stage_workers, print_status, run_main, write_metrics

__all__ = [
    "load_artifact",
    "load_config",
    "load_table",
    "open_stage_workers",
    "print_status",
    "run_main",
    "save_artifact",
    "write_baselines",
    "write_cv_scores",
    "write_evaluation",
    "write_metrics",
    "write_report",
    "write_search",
    "write_search_figures",
    "write_summary",
    "write_versions",
]
