"""Write a new project: this repository's own pipeline, and svmflow packed as a wheel.

svmflow is on no package index, so a project commits the wheel and pins it by its path.
"""

import base64
import hashlib
import io
import shutil
import tomllib
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from svmflow.config import DEFAULT_CONFIG, flatten_params
from svmflow.project import paths
from svmflow.project.environment import (
    PACKAGE_DIRECTORY,
    compute_source_version,
    pin_installed_versions,
    read_source_files,
)
from svmflow.project.manifest import MANIFEST, Manifest
from svmflow.utils.storage import atomic_write, write_text
from svmflow.utils.yaml_text import normalize_value, parse_yaml, set_values

_INSTALLED_TEMPLATE = PACKAGE_DIRECTORY / "template"
TEMPLATE = _INSTALLED_TEMPLATE if _INSTALLED_TEMPLATE.is_dir() else PACKAGE_DIRECTORY.parent
SAMPLE = paths.SAMPLE
# The wheel includes these to pack itself again, and to train on the sample.
_WHEEL_ONLY_FILES = ("pyproject.toml", "LICENSE", SAMPLE.as_posix())
_REPOSITORY_SECTION = b"\n# The rest is only for svmflow's own repository.\n"
_README = """\
# {title}

A support vector machine that predicts {target} from the table {table}, as a
[DVC](https://dvc.org) pipeline. You need Python {python}, Git and make.

    make                         # create .venv, and run the pipeline
    source .venv/bin/activate    # on Windows, in Git Bash: .venv/Scripts/activate
    dvc exp run -S sigma=2       # try another value from params.yaml
    dvc exp show --only-changed  # list the experiments' scores
    svmflow compare              # test whether the difference is significant
    svmflow predict new_rows.csv -o predictions.csv

| Path | Holds |
|---|---|
| `params.yaml` | The hyperparameters, and how the table is read and split |
| `dvc.yaml`, `stages/` | The pipeline, and a script for each stage |
| `metrics/`, `plots/` | The results. Start with `plots/report.html` |
| `models/model.npz` | The trained model |
| `requirements.txt`, `wheels/` | The pinned libraries, and svmflow (MIT license) |

Git tracks code, parameters and aggregate results. The table, the model and the report hold single
rows, so DVC stores them: add a private remote with `dvc remote add --default`, and run `dvc push`.
In a clone, `make` fetches the table from that remote.
"""


def _read_pyproject() -> dict[str, Any]:
    return tomllib.loads((TEMPLATE / "pyproject.toml").read_text(encoding="utf-8"))


def _read_template_files() -> dict[str, bytes]:
    """Return the files that pyproject.toml includes in the wheel, as a project gets them."""
    files: dict[str, bytes] = {}
    for name in _read_pyproject()["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]:
        if (source := TEMPLATE / name).is_dir():
            files |= {f"{name}/{child}": data for child, data in read_source_files(source).items()}
        else:
            files[name] = source.read_bytes().partition(_REPOSITORY_SECTION)[0]
    # In a checkout, params.yaml is the file that its user edits and experiments on.
    params = replace_params(files[paths.PARAMS.name].decode(), DEFAULT_CONFIG.to_params())
    return files | {paths.PARAMS.name: params.encode()}


def get_wheel_path() -> Path:
    """The name holds the source's digest, so pip reinstalls svmflow whenever its code differs."""
    return paths.WHEELS / f"svmflow-{compute_source_version()}-py3-none-any.whl"


@cache
def build_wheel() -> bytes:
    """Pack the running svmflow. The result does not depend on how or when it was installed."""
    template_files = _read_template_files()
    members = {
        f"svmflow/{name}": content for name, content in read_source_files(PACKAGE_DIRECTORY).items()
    } | {f"svmflow/template/{name}": content for name, content in template_files.items()}
    metadata_directory = f"svmflow-{compute_source_version()}.dist-info"
    members[f"{metadata_directory}/licenses/LICENSE"] = template_files["LICENSE"]
    for name, lines in _build_metadata(_read_pyproject()["project"]).items():
        members[f"{metadata_directory}/{name}"] = "".join(f"{line}\n" for line in lines).encode()
    record_name = f"{metadata_directory}/RECORD"
    record = [_format_record_line(name, content) for name, content in members.items()]
    members[record_name] = "".join([*record, f"{record_name},,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)  # Its timestamp is a constant.
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _build_metadata(project: dict[str, Any]) -> dict[str, list[str]]:
    """Return the lines of each metadata file, from the [project] table of pyproject.toml."""
    fields = [
        "Metadata-Version: 2.4",
        "Name: svmflow",
        f"Version: {compute_source_version()}",
        f"Summary: {project['description']}",
        f"License-Expression: {project['license']}",
        "License-File: LICENSE",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {requirement}" for requirement in project["dependencies"]),
    ]
    for extra, requirements in project["optional-dependencies"].items():
        fields.append(f"Provides-Extra: {extra}")
        for package, _, marker in (requirement.partition(";") for requirement in requirements):
            condition = f"({marker.strip()}) and " if marker else ""
            fields.append(f"Requires-Dist: {package}; {condition}extra == '{extra}'")
    scripts = [f"{name} = {function}" for name, function in project["scripts"].items()]
    return {
        "METADATA": fields,
        "WHEEL": ["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"],
        "entry_points.txt": ["[console_scripts]", *scripts],
    }


def _format_record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(content)}\n"


def render_files(values: dict[str, Any] | None = None) -> dict[str, str]:
    """Return the text of each file of a project with these parameters, except wheel and table."""
    texts = {
        name: content.decode()
        for name, content in _read_template_files().items()
        if name not in _WHEEL_ONLY_FILES
    }
    requirements = pin_installed_versions(texts[paths.REQUIREMENTS.name])
    texts[paths.REQUIREMENTS.name] = f"./{get_wheel_path().as_posix()}\n{requirements}"
    texts[paths.PARAMS.name] = replace_params(texts[paths.PARAMS.name], values or {})
    params = DEFAULT_CONFIG.to_params() | (values or {})
    target = _format_code_span(str(params["data.target"]))
    texts["README.md"] = _README.format(
        title=f"Predicting {target}",
        target=target,
        table=_format_code_span(Path(params["data.path"]).name),
        python=texts[".python-version"].strip(),
    )
    return texts | {MANIFEST: Manifest.from_files(texts).to_json()}


def _format_code_span(text: str) -> str:
    """Markdown interprets nothing inside a code span but a backtick or an empty line."""
    return f"`{' '.join(text.replace('`', "'").split())}`"


def write_project(directory: Path, values: dict[str, Any] | None = None) -> None:
    """Write the files that `directory` lacks."""
    files = {Path(name): text.encode() for name, text in render_files(values).items()}
    for path, content in (files | {get_wheel_path(): build_wheel()}).items():
        if not (directory / path).exists():
            with atomic_write(directory / path) as file:
                file.write(content)


def copy_file(source: Path, destination: Path) -> None:
    """Copy the content only: the source may be read-only, as installed files often are."""
    with source.open("rb") as original, atomic_write(destination) as file:
        shutil.copyfileobj(original, file)


def set_params(directory: Path, values: dict[str, Any]) -> None:
    path = directory / paths.PARAMS
    write_text(path, replace_params(path.read_text(encoding="utf-8"), values))


def replace_params(text: str, values: dict[str, Any]) -> str:
    """Set parameters by dotted name. A number that is already set keeps its spelling."""
    current = flatten_params(parse_yaml(text, paths.PARAMS.name))
    changes = {name: new for name, new in values.items() if not _is_equal(current.get(name), new)}
    return set_values(text, changes)


def _is_equal(parsed: Any, value: Any) -> bool:
    if isinstance(parsed, list) and isinstance(value, list):
        return len(parsed) == len(value) and all(map(_is_equal, parsed, value, strict=True))
    return parsed == (value if isinstance(value, str) else normalize_value(value)) or (
        isinstance(value, float) and parsed == str(value)
    )
