"""One function for each step from a table to a model.

The stage scripts, the command line, `AutoSVC`, `AutoSVR` and the benchmarks all call these. A step
takes records and a `Config`, and returns records. The imports are lazy, so that a stage loads only
the libraries of its own step.
"""

lazy from svmflow.data.profile import build_profile
lazy from svmflow.evaluation.baselines import run_baselines
lazy from svmflow.io.loading import build_dataset, load_dataset
lazy from svmflow.model_selection.search import search_hyperparameters
lazy from svmflow.model_selection.selection import select_model_config
lazy from svmflow.splitting.holdout import prepare_split
lazy from svmflow.workflow.automatic import fit_model, infer_params, tune_params
lazy from svmflow.workflow.cross_validation import cross_validate, predict_scenarios
lazy from svmflow.workflow.evaluation import evaluate_model
lazy from svmflow.workflow.export import build_table_model
lazy from svmflow.workflow.preprocessing import (
    encode_features,
    fit_column_weights,
    fit_scenario_preprocessors,
    scale_features,
)
lazy from svmflow.workflow.training import compute_kernel, solve_dual

__all__ = [
    "build_dataset",
    "build_profile",
    "build_table_model",
    "compute_kernel",
    "cross_validate",
    "encode_features",
    "evaluate_model",
    "fit_column_weights",
    "fit_model",
    "fit_scenario_preprocessors",
    "infer_params",
    "load_dataset",
    "predict_scenarios",
    "prepare_split",
    "run_baselines",
    "scale_features",
    "search_hyperparameters",
    "select_model_config",
    "solve_dual",
    "tune_params",
]
