"""Hold out the test rows, and assign the training rows to folds."""

from svmflow import workflow
from svmflow.project import load_artifact, load_config, paths, print_status, run_main, save_artifact


def main() -> None:
    config = load_config()
    split, folds, search_sample = workflow.prepare_split(load_artifact(paths.TABLE), config)
    save_artifact(paths.TRAIN, split.train)
    save_artifact(paths.TEST, split.test)
    save_artifact(paths.ALTERNATIVE_SPLITS, split.alternatives)
    save_artifact(paths.FOLDS, folds)
    save_artifact(paths.SEARCH_SAMPLE, search_sample)
    print_status(
        f"{len(split.train.targets):,} training rows, {len(split.test.targets):,} test rows.",
        split.train.split_description,
    )


if __name__ == "__main__":
    run_main(main)
