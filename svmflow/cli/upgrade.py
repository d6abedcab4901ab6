"""`svmflow upgrade`: update a project's wheel, stages and parameters to this version.

The plan is computed from HEAD alone, and each file is replaced atomically. So Git holds all that is
overwritten, and an interrupted run is completed by the next.
"""

import ast
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import svmflow
from svmflow.config import flatten_params, get_builtin_defaults
from svmflow.errors import InputError
from svmflow.project import paths, template
from svmflow.project.git import list_paths, read_committed_text, resolve_commit, run_git
from svmflow.project.manifest import (
    MANIFEST,
    PIPELINE,
    Manifest,
    add_missing_keys,
    get_uncached_outputs,
    merge_template,
    split_parts,
)
from svmflow.project.stage import print_status
from svmflow.utils.storage import atomic_write
from svmflow.utils.yaml_text import parse_yaml

type Plan = dict[str, bytes | None]  # The new content of each changed file. None deletes it.

_PARAMS = paths.PARAMS.name
# Projects of versions 0.1 and 0.2 have a copy of the library, which would shadow the wheel.
_LIBRARY_COPY = "svmflow/"
# Version 0.2 wrote this file, which Git ignores, while split.test_path was none.
_PLACEHOLDER = "none"
_PLACEHOLDER_PREFIX = b"DVC needs a file of this name"
_REMOVED_DEPENDENCY = re.compile(r'"(\.code\.json|svmflow(?:/[^"]*)?)"')
_README_KEYS = "data.path", "data.target"
_CODE_DIRECTORIES = "stages/", _LIBRARY_COPY
_UNDO_COMMAND = "git restore --source=HEAD --staged --worktree ."
_SPLIT_NOTE = """
The split is now `auto`: grouped rows and duplicate rows stay in one partition, and a time series
is tested on its latest rows. If your table has such rows, data leakage may have inflated its old
scores. For the old split, set split.group and split.time to none.
No other new key changes the model."""


def upgrade() -> None:
    _validate_project()
    manifest = Manifest.from_json(_read_head(MANIFEST))
    if _parse_version(manifest.version) > _parse_version(svmflow.__version__):
        raise InputError(
            f"this project is at version {manifest.version}, and this svmflow is only "
            f"{svmflow.__version__}. Install a newer one."
        )
    plan = _build_plan(manifest)
    _raise_if_uncommitted(plan)
    if not plan:
        print_status(f"The project is up to date with svmflow {svmflow.__version__}.")
        return
    _print_plan(plan)
    _apply_plan(plan)
    if "split" not in parse_yaml(_read_head(_PARAMS) or "split:", _PARAMS):
        print(_SPLIT_NOTE)
    _print_broken_references()
    print(
        f"\nUpgraded to svmflow {svmflow.__version__}. The changes are staged, and not committed.\n"
        "  To review:    git diff --staged\n"
        "  To continue:  make && git add . && git commit\n"
        f"  To undo:      {_UNDO_COMMAND}"
    )


def _validate_project() -> None:
    is_project = paths.MANIFEST.is_file() or (paths.PARAMS.is_file() and Path("stages").is_dir())
    if not paths.PIPELINE.is_file() or not is_project:
        raise InputError("this is no svmflow project. Run `svmflow upgrade` in a project's root.")
    if resolve_commit("HEAD") is None or _read_head(PIPELINE) is None:
        raise InputError("the project is in no commit, so Git could not undo this. Commit first.")
    if re.search(r'^name = "svmflow"$', _read_head("pyproject.toml") or "", re.MULTILINE):
        raise InputError("this is svmflow's own repository. Update it with `git pull`.")


def _read_head(name: str) -> str | None:
    return read_committed_text("HEAD", name)


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _build_plan(manifest: Manifest) -> Plan:
    params = flatten_params(parse_yaml(_read_head(_PARAMS) or "{}", _PARAMS))
    new = template.render_files({key: params[key] for key in _README_KEYS if key in params})
    copied_files = list_paths("ls-tree", "-r", "--name-only", "HEAD", _LIBRARY_COPY)
    old = {name: _read_head(name) for name in {*manifest.digests, *copied_files, *new}}
    defaults = template.replace_params(new[_PARAMS], get_builtin_defaults())
    texts: dict[str, str | None] = {
        MANIFEST: new[MANIFEST],
        _PARAMS: add_missing_keys(_PARAMS, old[_PARAMS] or defaults, defaults),
    }
    edited = [name for name in copied_files if name not in manifest.digests]
    for name in sorted(old.keys() - texts.keys() - set(edited)):
        texts[name], edited_parts = merge_template(name, old[name], new.get(name), manifest)
        edited += edited_parts
    if edited:
        raise InputError(
            _format_list(
                "you have edited what the upgrade would overwrite or remove", sorted(edited)
            )
            + "Nothing was changed. Undo those edits, or delete those files, stages or lines: "
            "`upgrade` writes what is missing. Move code of your own out of svmflow/. Commit, and "
            "run it again. Git keeps your versions."
        )
    # DVC refuses to cache a file that Git tracks, and one that no stage writes would be stale.
    for name in sorted(get_uncached_outputs(old[PIPELINE]) - get_uncached_outputs(texts[PIPELINE])):
        old[name], texts[name] = _read_head(name), None
    plan = {
        name: None if text is None else text.encode(errors="surrogateescape")
        for name, text in texts.items()
        if text != old[name]
    }
    return dict(sorted((plan | _plan_wheels()).items()))


def _plan_wheels() -> Plan:
    committed = list_paths("ls-tree", "-r", "--name-only", "HEAD", paths.WHEELS)
    current = template.get_wheel_path().as_posix()
    plan: Plan = {} if current in committed else {current: template.build_wheel()}
    outdated = [name for name in committed if name != current and Path(name).match("svmflow-*.whl")]
    return plan | dict.fromkeys(outdated)


def _raise_if_uncommitted(plan: Plan) -> None:
    status = run_git("status", "--porcelain", "-z", "--no-renames", "--untracked-files=no", ".")
    prefix = run_git("rev-parse", "--show-prefix").rstrip("\n")
    changed = {entry[3:].removeprefix(prefix) for entry in status.split("\0") if entry}
    untracked = plan.keys() - list_paths("ls-files")
    obstructing = {name for name in untracked if Path(name).exists()}
    obstructing.update(list_paths("ls-files", "--others", "--exclude-standard", _LIBRARY_COPY))
    # A file that already matches the plan was written by an interrupted run.
    applied = {name for name, content in plan.items() if _read_bytes(name) == content}
    if uncommitted := sorted((changed | obstructing) - applied):
        raise InputError(
            _format_list("there is uncommitted work", uncommitted)
            + "Nothing was changed. Commit it or move it away, so that Git can undo the upgrade."
        )


def _read_bytes(name: str) -> bytes | None:
    return Path(name).read_bytes() if Path(name).is_file() else None


def _format_list(heading: str, names: list[str]) -> str:
    return f"{heading}:\n" + "".join(f"  {name}\n" for name in names)


def _print_plan(plan: Plan) -> None:
    """Code files are only counted, since there may be hundreds."""
    committed = set(list_paths("ls-tree", "-r", "--name-only", "HEAD"))
    actions = {
        name: "remove" if content is None else "update" if name in committed else "add"
        for name, content in plan.items()
    }
    for directory in _CODE_DIRECTORIES:
        counts = Counter(action for name, action in actions.items() if name.startswith(directory))
        summary = ", ".join(f"{count} to {action}" for action, count in sorted(counts.items()))
        action = "remove" if counts.keys() == {"remove"} else "update"
        print_status(f"{action}  {directory} (files: {summary})" if counts else None)
    for name, content in plan.items():
        if not name.startswith(_CODE_DIRECTORIES):
            print_status(f"{actions[name]:6}  {name}")
        if content and name in (_PARAMS, PIPELINE) and (old := _read_head(name)):
            changes = _describe_changes(name, old, content.decode(errors="surrogateescape"))
            print_status(*(f"          {change}" for change in changes))


def _describe_changes(name: str, old: str, new: str) -> list[str]:
    if name == _PARAMS:
        before, after = (flatten_params(parse_yaml(side, name)) for side in (old, new))
        return [f"add {key}: {after[key]}" for key in after if key not in before]
    old_stages, new_stages = _list_stages(old), _list_stages(new)
    return [
        *(f"add {stage}" for stage in new_stages if stage not in old_stages),
        *(f"remove {stage}" for stage in old_stages if stage not in new_stages),
    ]


def _list_stages(pipeline: str) -> list[str]:
    """Plots are omitted: one that has moved into its stage would appear to be removed."""
    return [part for part in split_parts(PIPELINE, pipeline) if part.startswith("stages:")]


def _apply_plan(plan: Plan) -> None:
    for name, content in plan.items():
        if content is None:
            _remove_file(Path(name))
        else:
            with atomic_write(Path(name)) as file:
                file.write(content)
    if (_read_bytes(_PLACEHOLDER) or b"").startswith(_PLACEHOLDER_PREFIX):
        Path(_PLACEHOLDER).unlink()
    run_git("update-index", "--add", "--remove", "--", *plan)


def _remove_file(path: Path) -> None:
    """Also remove empty parent directories, which Python would import as packages."""
    path.unlink(missing_ok=True)
    for directory in path.parents:
        if directory.is_dir() and {child.name for child in directory.iterdir()} <= {"__pycache__"}:
            shutil.rmtree(directory)


def _print_broken_references() -> None:
    """Name the user's stages and imports that refer to what this version no longer has."""
    problems = [
        f"{PIPELINE} ({part}) depends on {name}. Replace that with its script in `deps`, and "
        "{versions.json: [core]} in `params`."
        for part, stage in split_parts(PIPELINE, paths.PIPELINE.read_text(encoding="utf-8")).items()
        for name in dict.fromkeys(_REMOVED_DEPENDENCY.findall(json.dumps(stage)))
    ]
    scripts = list_paths("ls-files", "--cached", "--others", "--exclude-standard", "*.py")
    problems += [
        f"{script}, line {line_number} imports {name}. Use `svmflow.project` and "
        "`svmflow.workflow`, as the scripts in stages/ do."
        for script in scripts
        for line_number, name in _list_library_imports(Path(script))
        if not _is_importable(name)
    ]
    if problems:
        print("\nWarning: your own code refers to files or names that have moved, and will fail:")
        print_status(*(f"  {problem}" for problem in problems))


def _list_library_imports(script: Path) -> Iterator[tuple[int, str]]:
    try:
        tree = ast.parse(script.read_bytes())
    except OSError, SyntaxError, ValueError:  # Such a script did not run before, either.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{prefix}{alias.name}".removesuffix(".*") for alias in node.names)
            yield from ((node.lineno, name) for name in names if name.startswith("svmflow."))


def _is_importable(name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    try:
        return hasattr(import_module(module), attribute) or find_spec(name) is not None
    except ImportError:
        return False
