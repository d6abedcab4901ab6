"""Fit the decision threshold and the prediction intervals, and write the model file."""

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    paths,
    print_status,
    run_main,
    save_artifact,
    write_cv_scores,
)


def main() -> None:
    config = load_config()
    model, cv_scores = workflow.build_table_model(
        load_artifact(paths.TRAIN),
        load_artifact(paths.PREPROCESSOR),
        load_artifact(paths.SOLUTION),
        load_artifact(paths.OUT_OF_FOLD),
        config,
    )
    save_artifact(paths.MODEL, model)
    if model.threshold:
        print_status(f"The threshold lies at a decision value of {model.threshold:.4g}.")
    write_cv_scores(cv_scores, config)


if __name__ == "__main__":
    run_main(main)
