"""Check the environment against its pins, and record the versions that the stages depend on."""

import sys

try:
    from svmflow.project import load_config, run_main, write_versions
except ImportError as error:
    sys.exit(
        f"error: {sys.executable} does not have the packages of requirements.txt ({error}).\n"
        "Run `make`, then activate the environment in .venv."
    )


def main() -> None:
    write_versions(load_config())


if __name__ == "__main__":
    run_main(main)
