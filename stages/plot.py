"""Plot the test results, and write the HTML report."""

from svmflow.project import load_config, run_main, write_report


def main() -> None:
    write_report(load_config())


if __name__ == "__main__":
    run_main(main)
