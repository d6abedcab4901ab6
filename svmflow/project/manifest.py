"""Record the template in svmflow.lock, and merge a newer template with the user's edits.

A project is made of parts: whole files, the stages and plots of dvc.yaml, and the lines of files
that users add lines to. svmflow.lock holds a digest of each part as it was written.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import svmflow
from svmflow.errors import InputError
from svmflow.project import paths
from svmflow.utils.yaml_text import Entry, index_by_key, insert_lines, parse_entries, parse_yaml

MANIFEST = paths.MANIFEST.name
PIPELINE = paths.PIPELINE.name
_REQUIREMENTS = paths.REQUIREMENTS.name
_LINE_FILES = (".gitignore", ".gitattributes", ".dvcignore", ".dvc/.gitignore", _REQUIREMENTS)
# Versions 0.1.0 and 0.1.1 wrote no manifest. This one has the parts of all their commits.
_FIRST_RELEASES = Path(__file__).with_name("first_releases.json")
# Users are expected to edit these, and no code needs their new versions.
_KEPT_IF_EDITED = ("README.md", ".dvc/config")


@dataclass(frozen=True)
class Manifest:
    version: str
    digests: dict[str, dict[str, str]]  # By file and part. Several are joined by spaces.

    @classmethod
    def from_files(cls, files: dict[str, str]) -> Manifest:
        digests = {
            name: {
                part: _compute_digest(content) for part, content in split_parts(name, text).items()
            }
            for name, text in files.items()
            if name != paths.PARAMS.name
        }
        return cls(svmflow.__version__, digests)

    @classmethod
    def from_json(cls, text: str | None) -> Manifest:
        try:
            return cls(**json.loads(_FIRST_RELEASES.read_text() if text is None else text))
        except ValueError, TypeError:
            raise InputError(
                f"{MANIFEST} is damaged. Restore it from an earlier commit, and commit."
            ) from None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    def get_digests(self, name: str, part: str) -> list[str]:
        return self.digests.get(name, {}).get(part, "").split()


def split_parts(name: str, text: str) -> dict[str, Any]:
    """Return a file's parts by name, in order."""
    if name == PIPELINE:
        return _split_pipeline(parse_yaml(text, name))
    if name in _LINE_FILES:
        lines = filter(str.strip, text.splitlines())
        return {_get_package_name(line) if name == _REQUIREMENTS else line: line for line in lines}
    return {"file": text}


def _get_part_name(section: str, item: Any) -> str:
    """A list item, such as a plot, is named by its first key."""
    return f"{section}: {next(iter(item)) if isinstance(item, dict) else item}"


def _compute_digest(content: Any) -> str:
    """Hash the parsed content, since `dvc stage add` reformats all of dvc.yaml."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def _split_pipeline(tree: dict[str, Any]) -> dict[str, Any]:
    return {
        _get_part_name(section, item): items[item] if isinstance(items, dict) else item
        for section, items in tree.items()
        for item in items
    }


def _get_package_name(requirement: str) -> str:
    """Strip the version, so that another pin of a package is the same part."""
    if requirement.startswith(("#", "-")):
        return requirement
    if requirement.startswith(f"./{paths.WHEELS}/svmflow-"):
        return "svmflow"
    package, *marker = requirement.split(";", 1)
    return ";".join([re.split(r"[\s=<>!~]", package.strip())[0].lower(), *marker])


def get_uncached_outputs(pipeline: str | None) -> set[str]:
    """Return the outputs with `cache: false`. Git tracks all but the Gram matrix."""
    return {
        name
        for part, stage in split_parts(PIPELINE, pipeline or "{}").items()
        if part.startswith("stages: ")
        for kind in ("outs", "metrics", "plots")
        for output in stage.get(kind, [])
        if isinstance(output, dict)
        for name, options in output.items()
        if options and options.get("cache") == "false"
    }


def merge_template(
    name: str, old: str | None, new: str | None, manifest: Manifest
) -> tuple[str | None, list[str]]:
    """Return the merged text (None deletes the file), and the edited parts that conflict."""
    if old is None:
        return new, []
    old_parts, new_parts = split_parts(name, old), {} if new is None else split_parts(name, new)
    user_parts, conflicts = {}, []
    for part, content in old_parts.items():
        template_digests = manifest.get_digests(name, part)
        if content == new_parts.get(part) or _compute_digest(content) in template_digests:
            continue
        is_user_added = not template_digests and part not in new_parts
        is_unchanged_in_template = template_digests == [_compute_digest(new_parts.get(part))]
        if is_user_added or is_unchanged_in_template or name in _KEPT_IF_EDITED:
            user_parts[part] = content
        else:
            conflicts.append(name if part == "file" else f"{name} ({part})")
    before, after = (
        [item for item in side.items() if item[0] not in user_parts]
        for side in (old_parts, new_parts)
    )
    if before == after:
        return old, conflicts
    if not user_parts:
        return new, conflicts
    if name in _LINE_FILES:
        retained = [
            line
            for line in (new or "").splitlines()
            if not user_parts.keys() & split_parts(name, line)
        ]
        return "\n".join([*retained, "", *user_parts.values(), ""]), conflicts
    text = _merge_pipeline(user_parts, old, new or "")
    _validate_layout(name, split_parts(name, text) == new_parts | user_parts)
    return text, conflicts


def _merge_pipeline(user_parts: dict[str, Any], old: str, new: str) -> str:
    """Return the new pipeline, with `user_parts` at the ends of their sections."""
    sections = index_by_key(parse_entries(new))
    replaced = [
        entry
        for section in parse_entries(new)
        for part, entry in _list_named_children(section, new)
        if part in user_parts
    ]
    if replaced:
        removed_lines = {line for entry in replaced for line in range(entry.start, entry.end)}
        lines = new.splitlines(keepends=True)
        new = "".join(line for number, line in enumerate(lines) if number not in removed_lines)
        return _merge_pipeline(user_parts, old, new)
    insertions = []
    for section in parse_entries(old):
        if (new_section := sections.get(section.key)) and new_section.children:
            insertions += [
                (
                    new_section.end,
                    "\n" * bool(entry.key) + entry.to_text(new_section.children[0].indent),
                )
                for part, entry in _list_named_children(section, old)
                if part in user_parts
            ]
        elif any(part.startswith(f"{section.key}: ") for part in user_parts):
            insertions.append((len(new.splitlines()) + 1, "\n" + section.to_text(0)))
    return insert_lines(new, insertions)


def _list_named_children(section: Entry, text: str) -> list[tuple[str, Entry]]:
    items = parse_yaml(text, PIPELINE)[str(section.key)]
    return [
        (_get_part_name(str(section.key), item), entry)
        for item, entry in zip(items, section.children, strict=False)
    ]


def add_missing_keys(name: str, old: str, new: str) -> str:
    """Add each key that `old` lacks, after the key that precedes it in `new`."""
    old_tree = parse_yaml(old, name)
    insertions = _find_missing_entries(parse_entries(old), parse_entries(new))
    text = insert_lines(old, insertions) if insertions else old
    _validate_layout(
        name, parse_yaml(text, name) == _fill_defaults(old_tree, parse_yaml(new, name))
    )
    return text


def _find_missing_entries(old: list[Entry], new: list[Entry]) -> list[tuple[int, str]]:
    if not old:
        return []
    present, line_index, insertions = index_by_key(old), old[-1].end, []
    for entry in new:
        if entry.key in present:
            insertions += _find_missing_entries(present[entry.key].children, entry.children)
            line_index = present[entry.key].end
        else:
            insertions.append((line_index, entry.to_text(old[0].indent)))
    # A section's last key and the next section go after the same line, the deeper one first.
    return sorted(
        insertions, key=lambda insertion: len(insertion[1].lstrip(" ")) - len(insertion[1])
    )


def _fill_defaults(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return old
    return new | {key: _fill_defaults(value, new.get(key)) for key, value in old.items()}


def _validate_layout(name: str, is_expected: bool) -> None:
    if not is_expected:
        raise InputError(
            f"{name} has a layout that `upgrade` cannot add to. Write its sections with "
            "one entry to a line, not between brackets or braces, and commit."
        )
