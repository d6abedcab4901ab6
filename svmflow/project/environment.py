"""The versions that decide a stage's output, and their pins in requirements.txt."""

import hashlib
import json
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import svmflow
from svmflow.config import Config
from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.project.dvc import compute_md5

PACKAGE_DIRECTORY = Path(svmflow.__file__).parent
# The keys of versions.json that dvc.yaml lists. `core` also holds svmflow and Python.
LIBRARY_GROUPS = {
    "core": ("numpy", "scipy", "numba", "llvmlite"),
    "parsing": ("pandas", "pyarrow", "python-calamine", "chardet", "pint", "iso4217"),
    "sklearn": ("scikit-learn",),
    "plotting": ("matplotlib", "pillow", "jinja2"),
}
_SOURCE_SUFFIXES = (".py", ".css", ".html", ".json", ".yaml")
_LIBRARY_PIN = re.compile(r"^(?P<name>[\w.-]+) *== *(?P<version>[\w.!+]+)", re.MULTILINE)
_WHEEL_PIN = re.compile(r"^[^#\n]*\bsvmflow-(?P<version>[^-\s]+)-\S+\.whl", re.MULTILINE)


def read_source_files(directory: Path) -> dict[str, bytes]:
    """Return the code under `directory` by relative path, without hidden files or the template."""
    files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    return {
        name: path.read_bytes()
        for name, path in sorted(files.items())
        if path.suffix in _SOURCE_SUFFIXES and not re.search(r"^template/|(^|/)\.", name)
    }


@cache
def compute_source_version() -> str:
    """Return svmflow's version, with a digest of its source as the local version label."""
    digest = hashlib.sha256()
    for name, content in read_source_files(PACKAGE_DIRECTORY).items():
        digest.update(name.encode() + hashlib.sha256(content).digest())
    # The letter keeps pip from normalizing a label that has only digits.
    return f"{svmflow.__version__}+s{digest.hexdigest()[:12]}"


def get_installed_version(name: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def pin_installed_versions(requirements: str) -> str:
    """Replace each pin with the installed version, since that version produces the results.

    A package that is not installed is dropped, unless its marker is for another platform.
    """
    lines = []
    for line in requirements.splitlines(keepends=True):
        pin = _LIBRARY_PIN.match(line)
        if pin and (version := get_installed_version(pin["name"])):
            lines.append(f"{pin['name']}=={version}{line[pin.end() :]}")
        elif not pin or ";" in line:
            lines.append(line)
    return "".join(lines)


def parse_pins(requirements: str) -> dict[str, str]:
    """Return the pinned versions by normalized package name. svmflow's is that of its wheel."""
    pins = {
        re.sub(r"[-_.]+", "-", pin["name"]).lower(): pin["version"]
        for pin in _LIBRARY_PIN.finditer(requirements)
    }
    if wheel_pin := _WHEEL_PIN.search(requirements):
        pins["svmflow"] = wheel_pin["version"]
    return pins


def _get_group_versions() -> dict[str, dict[str, str | None]]:
    groups = {
        group: {name: get_installed_version(name) for name in names}
        for group, names in LIBRARY_GROUPS.items()
    }
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    groups["core"] |= {"python": python, "svmflow": compute_source_version()}
    return groups


def describe_pin_mismatches(directory: Path = Path()) -> list[str]:
    """Describe each version in versions.json that would differ from the project's pin."""
    pins = parse_pins((directory / paths.REQUIREMENTS).read_text(encoding="utf-8"))
    return [
        f"{name}: {pins[name]} is pinned, and {version or 'none'} is installed"
        for group in _get_group_versions().values()
        for name, version in group.items()
        if pins.get(name, version) != version
    ]


def collect_versions(config: Config) -> dict[str, Any]:
    """Return the content of versions.json. Raise InputError if a version differs from its pin."""
    if mismatches := describe_pin_mismatches():
        raise InputError(
            f"the environment {sys.prefix} differs from {paths.REQUIREMENTS}:\n"
            + "".join(f"  {mismatch}\n" for mismatch in mismatches)
            + "To use the pinned versions, run `make --always-make`, then "
            "activate the environment in .venv.\n"
            f"To change a pin, edit {paths.REQUIREMENTS}, or for svmflow run `svmflow upgrade`."
        )
    # dvc.yaml has no optional dependency, so `load` depends on this digest in place of the file.
    test_table = config.split.test_path and Path(config.split.test_path)
    md5 = compute_md5(test_table) if test_table and test_table.is_file() else "none"
    # DVC copies each listed value into dvc.lock for every stage, and parses that file again after
    # each stage that it runs. So the stages list a digest of a group, and not its versions.
    groups = _get_group_versions()
    digests = {
        group: "sha256:" + hashlib.sha256(json.dumps(versions).encode()).hexdigest()[:12]
        for group, versions in groups.items()
    }
    return digests | {"test_table": md5, "versions": groups}
