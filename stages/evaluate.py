"""Score the saved model on the test rows."""

from svmflow import workflow
from svmflow.project import (
    load_artifact,
    load_config,
    open_stage_workers,
    paths,
    print_status,
    run_main,
    write_evaluation,
    write_summary,
)


def main() -> None:
    config, model = load_config(), load_artifact(paths.MODEL)
    train, test = load_artifact(paths.TRAIN), load_artifact(paths.TEST)
    scenarios = load_artifact(paths.SCENARIOS)
    with open_stage_workers("evaluate") as workers:
        result, seconds = workflow.evaluate_model(model, train, test, config, workers, scenarios)
    print_status(f"Predicted {len(test.targets):,} test rows in {seconds:.2f} s.")
    write_evaluation(result, test, config)
    write_summary(model, result)


if __name__ == "__main__":
    run_main(main)
