"""Users' text reaches the terminal as text, never as commands to it."""

import pandas as pd
import pytest

from tests.projects import SAMPLE, SVMFLOW, Project

CODES = "\x1b[2J\x9b31m\x07"


def is_printable(text):
    return text.replace("\n", "").isprintable()


def test_stages_print_no_terminal_code(project, capsys):
    table = pd.read_csv(SAMPLE)[:200]
    extra_columns = {f"constant{CODES}": 1, f"kind{CODES}": table.gender + CODES}
    table.assign(is_fit=table.is_fit.map({0: f"a{CODES}", 1: "b"}), **extra_columns).to_csv(
        project / "table.csv", index=False
    )
    project.set({"data.path": "table.csv", "tune.sigma": [1], "tune.C": [1]})
    project.call()
    printed = "".join(capsys.readouterr())
    assert "constant [2J" in printed and is_printable(printed)


@pytest.mark.parametrize(
    "arguments",
    [
        ["new", "demo", "--data", f"absent{CODES}.csv", "--target", "y"],
        ["new", "demo", "--data", "table.csv", "--target", "y"],
        ["new", f"table.csv/{CODES}"],
        ["compare", f"--{CODES}"],
    ],
)
def test_errors_print_no_terminal_code(tmp_path, arguments):
    (tmp_path / "table.csv").write_text(f"a,y{CODES}z\n1,2\n")
    message = Project(tmp_path).run_expecting_error(SVMFLOW, *arguments)
    assert "[2J" in message and is_printable(message)
