"""The structure of the repository: dvc.yaml, the direction of imports, and the shipped files."""

import contextlib
import json
import re
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

import svmflow.project
from benchmarks.fitness import make_fitness_table
from svmflow import workflow
from svmflow.config import DEFAULT_CONFIG, Config
from svmflow.model_selection.results import ModelConfig
from svmflow.project import load_artifact, paths, save_artifact, template
from svmflow.project.environment import LIBRARY_GROUPS
from svmflow.splitting.folds import AlternativeSplit, Scenario
from tests.imports import find_direct_imports, find_transitive_imports, list_imported_names
from tests.projects import ROOT, SAMPLE, STAGES, Project, get_stage_outputs

# A package may import only those in the layers before its own.
LAYERS = [
    {"utils"},
    {"parallel"},
    {"kernels"},
    {"solver"},
    {"svm"},
    {"data", "metrics"},
    {"kernel_learning"},
    {"io", "monitoring", "preprocessing"},
    {"splitting", "model"},
    {"model_selection"},
    {"evaluation", "inspection"},
    {"workflow"},
    {"report", "estimators"},
    {"project"},
    {"cli"},
]
LIBRARY = [path.relative_to(ROOT) for path in (ROOT / "svmflow").glob("*/**/*.py")]
LIST_MODULES = """
import runpy, sys
runpy.run_module(sys.argv[1], run_name="__main__")
print(*sys.modules)
"""
SMALL_SEARCH = {"tune.sigma": [1], "tune.C": [1], "tune.max_rows": 100, "cv.folds": 2}


def get_declared_params(stage):
    """Return a stage's keys of params.yaml, and its keys of versions.json."""
    *keys, versions = STAGES[stage]["params"]
    return {key for key in keys if isinstance(key, str)}, versions["versions.json"]


def test_imports_follow_the_layers():
    ranks = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
    for file in LIBRARY:
        imported = find_direct_imports(file)
        packages = {Path(other).parts[1] for other in imported if other.count("/") >= 2}
        assert all(ranks[name] < ranks[file.parts[1]] for name in packages - {file.parts[1]}), file
        assert not any(other.startswith(("stages", "benchmarks")) for other in imported)


def test_prediction_does_not_import_training():
    imported = find_transitive_imports("svmflow/cli/predict.py")
    assert "svmflow/kernels/expansion.py" in imported
    assert not {file for file in imported if file.startswith("svmflow/solver/")}
    assert not imported & {"svmflow/svm/training.py", "svmflow/svm/formulations.py"}


def test_stages_import_only_documented_names():
    assert {path.stem for path in (ROOT / "stages").glob("[!_]*.py")} == STAGES.keys()
    exports = [*svmflow.project.__all__, "paths"]
    documented = set(re.findall(r"`(\w+)[(`]", (ROOT / "docs/stages.md").read_text()))
    assert {*exports, *workflow.__all__} <= documented
    allowed = {"svmflow.workflow", *(f"svmflow.project.{name}" for name in exports)}
    for stage in STAGES:
        names = list_imported_names(f"stages/{stage}.py")
        assert {name for name in names if name.startswith("svmflow")} <= allowed, stage


def test_stages_load_only_the_libraries_that_they_declare(trained_project):
    distributions = metadata.packages_distributions()
    for stage in list(STAGES)[1:]:
        output = trained_project.run("python", "-c", LIST_MODULES, f"stages.{stage}").stdout
        modules = output.splitlines()[-1].split()
        loaded = {name.lower() for module in modules for name in distributions.get(module, [])}
        groups = {group for group, names in LIBRARY_GROUPS.items() if loaded & set(names)}
        if "sklearn" in groups:  # It imports pandas and pyarrow to recognize their types.
            groups.discard("parsing")
        assert {"core"} <= groups <= set(get_declared_params(stage)[1]), stage


def add_alternative_split(project):
    """`weigh` and `cross_validate` fit one more model for such a split."""
    with contextlib.chdir(project.directory):
        sides = load_artifact(paths.TRAIN), load_artifact(paths.TEST)
        split = AlternativeSplit(Scenario.NEW_GROUPS, "new groups", *sides)
        save_artifact(paths.ALTERNATIVE_SPLITS, [split])


def test_stages_declare_the_files_and_parameters_that_they_use(tmp_path, monkeypatch):
    table = make_fitness_table(200)
    regression = {"task": "regression", "tune.metric": "r2", "data.target": "age"}
    prefixes = {Config: ""} | {
        Config.model_fields[name].annotation: f"{name}." for name in ("data", "split", "cv", "tune")
    }
    used_keys = {stage: set() for stage in STAGES}
    read_files, open_file = set(), Path.open

    def record_key(model, name):
        if type(model) in prefixes:
            used_keys[stage].add(prefixes[type(model)] + name)
        return object.__getattribute__(model, name)

    def record_file(path, mode="r", *arguments, **options):
        if not path.is_absolute() and "r" in mode:
            read_files.add(str(path).replace("table.csv", "${data.path}"))
        return open_file(path, mode, *arguments, **options)

    # Some keys are read only for one task, or only with or without learned column weights.
    for index, values in enumerate([{"column_weights": "learned"}, regression]):
        project = Project.create(tmp_path / str(index))
        table.to_csv(project / "table.csv", index=False)
        project.set(SMALL_SEARCH | values | {"data.path": "table.csv"})
        with monkeypatch.context() as patch:
            patch.setattr(BaseModel, "__getattribute__", record_key, raising=False)
            patch.setattr(Path, "open", record_file)
            for stage in list(STAGES)[1:]:
                read_files.clear()
                existing_files = set(project.directory.rglob("*.*"))
                project.call(stage)
                outputs = set(get_stage_outputs(stage))
                inputs = read_files - outputs - {"params.yaml"} | {f"stages/{stage}.py"}
                assert inputs == set(STAGES[stage]["deps"]), stage
                new_files = set(project.directory.rglob("*.*")) - existing_files
                assert new_files == {project / name for name in outputs}
                if stage == "split":
                    add_alternative_split(project)

    # `choose` reads these from a copy, in which it has set them itself.
    used_keys["choose"] -= {*vars(ModelConfig()), "tol", "kernel_matrix_mb", "degree", "coef0"}
    all_keys = DEFAULT_CONFIG.to_params().keys()
    stages = STAGES.keys() - {"versions", "plot"}  # These depend on all of params.yaml.
    declared = {(stage, key) for stage in stages for key in get_declared_params(stage)[0]}
    used = {(stage, key) for stage in stages for key in used_keys[stage] & all_keys}
    assert sorted(used - declared) == sorted(declared - used) == []


def test_dvc_lock_belongs_to_this_code(project):
    """If this fails, run `dvc repro`, and commit what it changes."""
    template.copy_file(ROOT / "dvc.lock", project / "dvc.lock")
    project.run("git", "init")
    project.call("versions")
    status = json.loads(project.run("dvc", "status", "--json").stdout)
    changes = [change for stage in status.values() for change in stage if "changed deps" in change]
    changed = {name for change in changes for name in change["changed deps"]}
    assert changed  # No other stage has run here, so its inputs are missing.
    assert not {name for name in changed if name.startswith(("stages", "versions.json"))}


def test_compile_cache_is_keyed_by_all_compiled_code():
    """The key covers a loop's own package and kernels/, so it may inline code from no other."""
    compiling = {file.as_posix() for file in LIBRARY if "from numba" in (ROOT / file).read_text()}
    for file in compiling:
        packages = {Path(other).parts[1] for other in find_direct_imports(file) & compiling}
        assert packages <= {"kernels", Path(file).parts[1]}, file


def test_sample_comes_from_its_generator():
    table = make_fitness_table()
    assert table.to_csv(index=False, lineterminator="\n") == SAMPLE.read_text()
    assert (len(table), table.is_fit.mean(), table.sleep_hours.isna().mean()) == (2000, 0.4, 0.08)
