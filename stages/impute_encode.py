"""Impute missing values and encode categories, as fitted on the training rows."""

from svmflow import workflow
from svmflow.project import load_artifact, load_config, paths, print_status, run_main, save_artifact


def main() -> None:
    config, train = load_config(), load_artifact(paths.TRAIN)
    encoder, encoded = workflow.encode_features(train, config)
    save_artifact(paths.ENCODER, encoder)
    save_artifact(paths.ENCODED_TRAIN, encoded)
    print_status(*encoder.get_notes(train.features.columns))


if __name__ == "__main__":
    run_main(main)
