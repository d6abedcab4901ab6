"""Run a cross-validated grid search over sigma and C. params.yaml is not modified."""

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    open_stage_workers,
    paths,
    run_main,
    write_search,
)


def main() -> None:
    config, sample = load_config(), load_artifact(paths.SEARCH_SAMPLE)
    selection = load_artifact(paths.SELECTION)
    with open_stage_workers("tune") as workers:
        search = workflow.search_hyperparameters(sample, config, workers, selection)
    write_search(search, selection, sample, config)


if __name__ == "__main__":
    run_main(main)
