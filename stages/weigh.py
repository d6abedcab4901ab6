"""Fit the column weights, if any: on all training rows, in each fold and in any second split."""

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    open_stage_workers,
    paths,
    run_main,
    save_artifact,
)


def main() -> None:
    config = load_config()
    encoder, encoded = load_artifact(paths.ENCODER), load_artifact(paths.ENCODED_TRAIN)
    train, folds = load_artifact(paths.TRAIN), load_artifact(paths.FOLDS)
    with open_stage_workers("weigh", use_cluster=False) as workers:
        weights, fold_preprocessors = workflow.fit_column_weights(
            train, folds, encoder, encoded, config, workers
        )
    save_artifact(paths.COLUMN_WEIGHTS, weights)
    save_artifact(paths.FOLD_PREPROCESSORS, fold_preprocessors)
    alternatives = load_artifact(paths.ALTERNATIVE_SPLITS)
    save_artifact(
        paths.SCENARIO_PREPROCESSORS, workflow.fit_scenario_preprocessors(alternatives, config)
    )


if __name__ == "__main__":
    run_main(main)
