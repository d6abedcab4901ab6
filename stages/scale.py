"""Scale, weight and project the columns, as fitted on the training rows."""

from svmflow import workflow
from svmflow.project import load_artifact, load_config, paths, run_main, save_artifact


def main() -> None:
    config = load_config()
    encoder, encoded = load_artifact(paths.ENCODER), load_artifact(paths.ENCODED_TRAIN)
    weights = load_artifact(paths.COLUMN_WEIGHTS)
    preprocessor, scaled = workflow.scale_features(encoder, encoded, weights, config)
    save_artifact(paths.PREPROCESSOR, preprocessor)
    save_artifact(paths.SCALED_TRAIN, scaled)


if __name__ == "__main__":
    run_main(main)
