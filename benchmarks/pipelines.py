"""End-to-end pipelines and commands, against a conventional pipeline."""

import itertools
import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.cases import PUBLIC_DATA
from benchmarks.fitness import make_fitness_table
from benchmarks.measure import (
    GIT_IDENTITY,
    ProcessResult,
    print_heading,
    print_row,
    run_process,
    time_interleaved,
)
from benchmarks.table_loading import load_table
from svmflow.project import paths, template
from svmflow.project.manifest import get_uncached_outputs

_STAGES = list(yaml.safe_load((template.TEMPLATE / "dvc.yaml").read_text())["stages"])


def _write_project(directory: Path, data: Path, target: str, sigma: float) -> None:
    template.write_project(directory)
    template.set_params(directory, {"data.path": str(data), "data.target": target, "sigma": sigma})


def benchmark_dvc() -> None:
    """`dvc repro` and `dvc exp run`, against a conventional pipeline."""
    print_heading("DVC commands, in seconds", ["Command", "svmflow", "Conventional", "Ratio"])

    def compare_jobs(title: str, jobs: Mapping[str, Callable[[], object]]) -> None:
        candidate, baseline = time_interleaved(jobs).values()
        print_row(title, candidate, baseline, f"{candidate.seconds / baseline.seconds:.2f}")

    for file, target, sigma in ("fitness_dataset.csv", "is_fit", 1), ("adult.csv", "salary", 7):
        with tempfile.TemporaryDirectory() as temporary_directory:
            directories = {
                name: Path(temporary_directory, name) for name in ("svmflow", "baseline")
            }
            _write_project(directories["svmflow"], PUBLIC_DATA / file, target, sigma)
            _write_baseline_project(directories["baseline"], PUBLIC_DATA / file, target, sigma)
            for directory in directories.values():
                run_process("git", "init", directory=directory)
            repro = {
                name: partial(run_process, "dvc", "repro", "--force", directory=directory)
                for name, directory in directories.items()
            }
            compare_jobs(f"`dvc repro`, {file}, sigma {sigma}", repro)
            if file == "fitness_dataset.csv":
                compare_jobs(
                    f"`dvc exp run -S sigma=2`, {file}",
                    {
                        name: _prepare_experiment(directory)
                        for name, directory in directories.items()
                    },
                )


def _prepare_experiment(directory: Path) -> Callable[[], object]:
    run_process("git", "add", "--all", directory=directory)
    run_process("git", "commit", "--message", "Run", directory=directory, **GIT_IDENTITY)
    # A new value each time, or DVC would restore the run from its cache.
    overrides = (f"sigma={2 + step / 1000}" for step in itertools.count())
    return partial(
        lambda: run_process(
            "dvc", "exp", "run", "-S", next(overrides), directory=directory, **GIT_IDENTITY
        )
    )


def benchmark_growth() -> None:
    """Each stage's time and peak memory on 2,000 and 200,000 rows."""
    _print_stage_usage(2000, 200_000)


def benchmark_million_pipeline() -> None:
    """Each stage's time and peak memory on a million rows, with the RBF kernel and two folds."""
    _print_stage_usage(2000, 1_000_000, fold_count=2)  # The small run compiles.


def _print_stage_usage(*row_counts: int, fold_count: int = 5) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        tables = {}
        for row_count in row_counts:
            make_fitness_table(row_count).to_csv(
                file := Path(temporary_directory, f"{row_count}.csv"), index=False
            )
            tables[f"{row_count:,} rows"] = file, "is_fit", 2
        columns = []
        for index, table in enumerate(tables.values()):
            _write_project(directory := Path(temporary_directory, str(index)), *table)
            template.set_params(directory, {"cv.folds": fold_count})
            completed = _run_stages(directory).values()
            tracked_outputs = get_uncached_outputs((directory / paths.PIPELINE).read_text()) - {
                paths.KERNEL.as_posix()
            }
            tracked_megabytes = (
                sum((directory / name).stat().st_size for name in tracked_outputs) / 1e6
            )
            report = (directory / paths.REPORT).stat().st_size / 1e6
            usage = [(stage.seconds, stage.megabytes) for stage in completed]
            usage.append((sum(seconds for seconds, _ in usage), max(peak for _, peak in usage)))
            cells = [f"{seconds:.1f} s, {peak:.0f} MB" for seconds, peak in usage]
            columns.append([*cells, f"{report:.2f} MB", f"{tracked_megabytes:.2f} MB"])
    print_heading("Stages", ["Stage", *tables])
    titles = [*_STAGES, "All stages", "Report size", "Results in Git"]
    for row_cells in zip(titles, *columns, strict=True):
        print_row(*row_cells)


def benchmark_categories() -> None:
    """The model's size and the search's time, on 40 columns of 150 categories each."""
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 150, (3000, 40))
    scores = rng.standard_normal(150)[codes[:, :5]].sum(axis=1) + rng.logistic(size=3000)
    table = pd.DataFrame(codes).add_prefix("column").map("k{}".format).assign(y=scores > 0)
    print_heading("40 columns of 150 categories", ["Model", "`tune` (s)", "`choose` (s)"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        table.to_csv(file := Path(temporary_directory, "table.csv"), index=False)
        _write_project(directory := Path(temporary_directory, "project"), file, "y", 5)
        seconds = {stage: completed.seconds for stage, completed in _run_stages(directory).items()}
        size = (directory / paths.MODEL).stat().st_size / 1e6
    print_row(f"{size:.1f} MB", f"{seconds['tune']:.1f}", f"{seconds['choose']:.1f}")


def _run_stages(directory: Path) -> dict[str, ProcessResult]:
    return {
        stage: run_process("python", "-m", f"stages.{stage}", directory=directory)
        for stage in _STAGES
    }


def benchmark_tables() -> None:
    """Reading a million rows, and predicting them."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, large, small = (
            Path(temporary_directory, name) for name in ("project", "large.csv", "small.csv")
        )
        make_fitness_table(1_000_000).to_csv(large, index=False)
        make_fitness_table(10).to_csv(small, index=False)
        print_heading(
            "Reading and typing a million rows, in seconds", ["svmflow", "pandas.read_csv", "Ratio"]
        )
        candidate, baseline = time_interleaved(
            {
                "svmflow": partial(load_table, large, "is_fit"),
                "baseline": partial(pd.read_csv, large),
            }
        ).values()
        print_row(candidate, baseline, f"{candidate.seconds / baseline.seconds:.1f}")

        print_heading("Commands", ["Command", "Seconds", "Peak memory"])
        run_process("svmflow", "new", directory, directory=None, **GIT_IDENTITY)
        commands: dict[str, tuple[str | Path, ...]] = {
            "`svmflow predict`, 10 rows": ("predict", small, "-o", "out.csv"),
            "`svmflow predict`, 1,000,000 rows": ("predict", large, "-o", "out.csv"),
            "`svmflow compare`": ("compare", "HEAD", "HEAD"),
        }
        for title, arguments in commands.items():
            job = partial(run_process, "svmflow", *arguments, directory=directory)
            print_row(title, time_interleaved({title: job})[title], f"{job().megabytes:.0f} MB")


_BASELINE_PREAMBLE = """\
import json, pickle, yaml
params = yaml.safe_load(open("params.yaml"))
def read(name): return pickle.load(open(f"{name}.pkl", "rb"))
def write(name, value): pickle.dump(value, open(f"{name}.pkl", "wb"))
"""
# The baseline pipeline, around scikit-learn's SVC. Each stage has inputs, parameters and a script.
_BASELINE_STAGES = {
    "load": ([], ["path"], 'import pandas as pd\nwrite("load", pd.read_csv(params["path"]))'),
    "split": (
        ["load"],
        ["target"],
        """from sklearn.model_selection import train_test_split
table = read("load"); y = table.pop(params["target"])
write("split", train_test_split(table, y, test_size=0.3, stratify=y, random_state=42))""",
    ),
    "encode": (
        ["split"],
        [],
        """import pandas as pd
a, b, *labels = read("split"); medians = a.median(numeric_only=True)
a = pd.get_dummies(a.fillna(medians))
b = pd.get_dummies(b.fillna(medians)).reindex(columns=a.columns, fill_value=0)
write("encode", [a.to_numpy(float), b.to_numpy(float), *(y.to_numpy() for y in labels)])""",
    ),
    "scale": (
        ["encode"],
        [],
        """from sklearn.preprocessing import StandardScaler
a, b, *labels = read("encode"); scaler = StandardScaler().fit(a)
write("scale", [scaler.transform(a), scaler.transform(b), *labels])""",
    ),
    "kernel": (
        ["scale"],
        ["sigma"],
        """from sklearn.svm import SVC
write("kernel", SVC(gamma=0.5 / params["sigma"] ** 2))""",
    ),
    "solve": (
        ["kernel", "scale"],
        [],
        'a, _, y, _ = read("scale")\nwrite("solve", read("kernel").fit(a, y))',
    ),
    "evaluate": (
        ["solve", "scale"],
        [],
        """from sklearn.metrics import classification_report
a, b, y, actual = read("scale"); model = read("solve"); predicted = model.predict(b)
print(model.score(a, y), classification_report(actual, predicted, zero_division=0))
write("evaluate", [actual, predicted, model.decision_function(b)])""",
    ),
    "plot": (
        ["evaluate"],
        [],
        """import matplotlib.pyplot as plt
from sklearn.metrics import ConfusionMatrixDisplay
actual, predicted, scores = read("evaluate")
ConfusionMatrixDisplay.from_predictions(actual, predicted); plt.savefig("1.png")
plt.figure(); plt.hist(predicted); plt.savefig("2.png")
plt.figure(); plt.scatter(actual, predicted); plt.savefig("3.png")
plt.figure(); plt.hist(scores); plt.savefig("4.png"); write("plot", None)""",
    ),
}


def _write_baseline_project(directory: Path, data: Path, target: str, sigma: float) -> None:
    (directory / ".dvc").mkdir(parents=True)
    (directory / ".dvc" / "config").write_text("[core]\nanalytics = false\ncheck_update = false\n")
    (directory / ".gitignore").write_text("*.pkl\n*.png\n.dvc/tmp\n.dvc/cache\n")
    (directory / "params.yaml").write_text(f"path: {data}\ntarget: {target}\nsigma: {sigma}\n")
    stages = {}
    for name, (inputs, params, script) in _BASELINE_STAGES.items():
        (directory / f"{name}.py").write_text(_BASELINE_PREAMBLE + script + "\n")
        stages[name] = {
            "cmd": f"python {name}.py",
            "deps": [f"{name}.py", *(f"{input_stage}.pkl" for input_stage in inputs)],
            "params": params,
            "outs": [f"{name}.pkl"],
        }
    (directory / "dvc.yaml").write_text(json.dumps({"stages": stages}))
