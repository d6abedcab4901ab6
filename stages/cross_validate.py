"""Predict each training row out of fold, and calibrate probabilities."""

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    open_stage_workers,
    paths,
    print_status,
    run_main,
    save_artifact,
)


def main() -> None:
    config = load_config()
    train, folds = load_artifact(paths.TRAIN), load_artifact(paths.FOLDS)
    fold_preprocessors = load_artifact(paths.FOLD_PREPROCESSORS)
    alternatives = load_artifact(paths.ALTERNATIVE_SPLITS)
    scenario_preprocessors = load_artifact(paths.SCENARIO_PREPROCESSORS)
    with open_stage_workers("cross_validate") as workers:
        out_of_fold = workflow.cross_validate(train, folds, fold_preprocessors, config, workers)
        scenarios = workflow.predict_scenarios(
            alternatives, scenario_preprocessors, config, workers, out_of_fold.calibration
        )
    save_artifact(paths.OUT_OF_FOLD, out_of_fold)
    save_artifact(paths.SCENARIOS, scenarios.results)
    if out_of_fold.warning:
        print_status(f"Warning: in a fold, {out_of_fold.warning} Lower C, or raise tol.")


if __name__ == "__main__":
    run_main(main)
