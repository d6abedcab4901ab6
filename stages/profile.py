"""Summarize the table's columns and classes."""

from svmflow import workflow
from svmflow.project import load_artifact, load_config, paths, run_main, save_artifact


def main() -> None:
    load_config()
    save_artifact(paths.PROFILE, workflow.build_profile(load_artifact(paths.TABLE)))


if __name__ == "__main__":
    run_main(main)
