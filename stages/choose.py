"""Compare the default model with a learned kernel, by cross-validation."""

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
    config, sample = load_config(), load_artifact(paths.SEARCH_SAMPLE)
    # Each small fit depends on the previous one, so a cluster would add only latency.
    with open_stage_workers("choose", use_cluster=False) as workers:
        selection = workflow.select_model_config(sample, config, workers)
    save_artifact(paths.SELECTION, selection)


if __name__ == "__main__":
    run_main(main)
