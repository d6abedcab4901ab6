"""Plot the grid search. It does not depend on sigma or C, so an experiment does not rerun it."""

from svmflow.project import load_artifact, load_config, paths, run_main, write_search_figures


def main() -> None:
    load_config()
    write_search_figures(load_artifact(paths.SEARCH))


if __name__ == "__main__":
    run_main(main)
