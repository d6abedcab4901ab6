"""Train other models on the same split."""

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    paths,
    print_status,
    run_main,
    write_baselines,
)


def main() -> None:
    config = load_config()
    train, test = load_artifact(paths.TRAIN), load_artifact(paths.TEST)
    baselines = workflow.run_baselines(
        train, test, config, lambda name, seconds: print_status(f"{name} took {seconds:.2f} s.")
    )
    write_baselines(baselines)
    print_status(*baselines.notes)


if __name__ == "__main__":
    run_main(main)
