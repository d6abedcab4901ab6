"""Parse the command line. Each command's module is imported only when it runs."""

from argparse import Action, ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import svmflow
from svmflow.errors import quote_text, sanitize_text
from svmflow.kernels.definitions import DEVICES
from svmflow.metrics.scores import METRICS
from svmflow.project import paths
from svmflow.project.stage import run_main


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(sanitize_text(message))  # It repeats the arguments, and so files' names.


class _FeatureAction(Action):
    """Collects each NAME=EXPRESSION into a dict."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, option_string: Any = None
    ) -> None:
        name, _, expression = (part.strip() for part in value.partition("="))
        if not name or not expression or expression.startswith("="):
            parser.error(f"--feature must be NAME=EXPRESSION, not {quote_text(value)}")
        if name in (features := getattr(namespace, self.dest)):
            parser.error(f"--feature defines {quote_text(name)} twice")
        setattr(namespace, self.dest, features | {name: expression})


def main() -> None:
    arguments = vars(_build_parser().parse_args())
    command = arguments.pop("command")
    run_main(lambda: getattr(import_module(f"svmflow.cli.{command}"), command)(**arguments))


def _build_parser() -> ArgumentParser:
    parser = _Parser(prog="svmflow", description=svmflow.__doc__)
    parser.add_argument("--version", action="version", version=f"svmflow {svmflow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    new = commands.add_parser("new", help="create a project from a table, then tune and train it")
    new.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")
    new.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help="CSV, TSV, xlsx, ods, Parquet, JSON Lines, ARFF or LIBSVM (default: a sample)",
    )
    new.add_argument("--target", metavar="COLUMN", help="the column to predict")
    new.add_argument("--positive", default="auto", metavar="CLASS", help="sets data.positive")
    new.add_argument(
        "--task",
        default="auto",
        type=str.lower,
        choices=["auto", "classification", "regression"],
        metavar="T",
        help="classification or regression (default: by the target)",
    )
    new.add_argument(
        "--metric",
        type=str.lower,
        choices=list(METRICS),
        metavar="M",
        help=f"one of {', '.join(METRICS)} (default: by the target)",
    )
    new.add_argument(
        "--group",
        default="auto",
        metavar="COLUMN",
        help="split by this group id; or none (default: detected)",
    )
    new.add_argument(
        "--time",
        default="auto",
        metavar="COLUMN",
        help="train on the past, test on the future; or none (default: detected)",
    )
    for name in "drop", "numeric", "categorical", "text":
        new.add_argument(
            f"--{name}",
            action="append",
            default=[],
            metavar="COLUMN",
            help=f"adds to data.{name}; may be repeated",
        )

    new.add_argument(
        "--missing-value",
        action="append",
        default=[],
        metavar="VALUE",
        help="adds to data.missing_values; may be repeated",
    )

    new.add_argument(
        "--feature",
        action=_FeatureAction,
        default={},
        metavar="NAME=EXPRESSION",
        help="adds to features, as in 'room_size=area / rooms'; may be repeated",
    )
    new.add_argument("--device", type=str.lower, choices=DEVICES, help="default: cpu")

    commands.add_parser("upgrade", help="bring this project's code and stages up to this version")

    predict = commands.add_parser("predict", help="add predictions to the rows of a table")
    evaluate = commands.add_parser("evaluate", help="score a model on new rows with known targets")
    explain = commands.add_parser("explain", help="compute each row's Shapley values")
    for command in predict, evaluate, explain:
        command.add_argument(
            "file", type=Path, metavar="FILE", help="rows with the training table's columns"
        )
        command.add_argument("--model", type=Path, default=paths.MODEL, help="default: %(default)s")
    for command in predict, evaluate:
        command.add_argument(
            "--device", default="cpu", type=str.lower, choices=DEVICES, help="default: cpu"
        )
    evaluate.add_argument(
        "--against", type=Path, metavar="OLD", help="another model file, to test the model against"
    )
    evaluate.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    explain.add_argument(
        "--rows", type=int, nargs="+", action="extend", metavar="N", help="from 0 (default: all)"
    )
    explain.add_argument("--plot", type=Path, metavar="FILE", help="draw the first as a waterfall")
    for command in predict, explain:
        command.add_argument(
            "-o", "--output", type=Path, metavar="OUT.csv", help="default: standard output"
        )

    for command in new, predict, evaluate, explain:
        command.add_argument(
            "--encoding", default="auto", metavar="E", help="of a text file (default: detected)"
        )

    export = commands.add_parser("export", help="write the model as an ONNX graph")
    export.add_argument("--model", type=Path, default=paths.MODEL, help="default: %(default)s")
    export.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="holds training rows"
    )

    compare = commands.add_parser(
        "compare", help="test whether commits or experiments differ significantly"
    )
    compare.add_argument(
        "revisions",
        nargs="*",
        metavar="REV",
        help="commits, tags or experiments (default: HEAD and its experiments)",
    )
    compare.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    compare.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the score against the swept parameter"
    )

    merge = commands.add_parser("merge", help="merge a branch, and make the results again")
    merge.add_argument("branch", metavar="BRANCH")

    check = commands.add_parser("check", help="reproduce, and write what changed as Markdown")
    check.add_argument("base", metavar="BASE", help="the branch or commit to compare with")
    return parser
