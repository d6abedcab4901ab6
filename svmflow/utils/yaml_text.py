"""Parse YAML, and edit it as text so that comments and layout are preserved.

DVC reads params.yaml as YAML 1.2, and `dvc exp run -S` passes it through OmegaConf. Values are
written so that both read, and write back, the same string.
"""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from svmflow.errors import InputError, sanitize_text

_MAX_BYTES = 2**20
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_PLAIN_SCALAR = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)[A-Za-z][\w./-]*")
# OmegaConf interpolates `${x}` and rejects `???`, and its own escape `\${x}` lasts for only one
# rewrite of the file. A backslash inside the token, as in `$\{x}` and `?\??`, is left alone.
_TO_ESCAPE = re.compile(r"\$(?=\\*\{)|\A\\*\?(?=\\*\?\?\Z)")
_TO_UNESCAPE = re.compile(rf"({_TO_ESCAPE.pattern})\\")


class _TextLoader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> str:
        text = super().construct_scalar(node)
        if _SURROGATE.search(text):  # No encoding can represent one, even in an error message.
            raise yaml.MarkedYAMLError(
                problem="an escape from \\uD800 to \\uDFFF is only half a character",
                problem_mark=node.start_mark,
            )
        return _TO_UNESCAPE.sub(r"\1", text)


def parse_yaml(text: bytes | str, source: str) -> dict[str, Any]:
    """Parse a mapping. Scalars stay strings: YAML 1.1 would read a class named `no` as False."""
    if len(text) > _MAX_BYTES:
        raise InputError(f"{source} is larger than 1 MiB, and cannot be a file of parameters.")
    try:
        tree = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        problem = sanitize_text(getattr(error, "problem", None) or "it is not YAML text")
        raise InputError(f"{source}{location}: {problem}. Correct the YAML.") from None
    if not isinstance(tree, dict):
        raise InputError(f"{source} must hold keys with values, such as `sigma: 1.0`.")
    return tree


def normalize_value(value: Any) -> str:
    """Return a parsed value as one string, in which equal numbers are spelled alike."""
    if isinstance(value, list):
        return f"[{', '.join(map(normalize_value, value))}]"
    try:
        return f"{float(value):.12g}"
    except TypeError, ValueError:
        return str(value)


def set_values(text: str, values: Mapping[str, Any]) -> str:
    """Set values by dotted key. A missing key is appended to its section."""
    spans = _find_value_spans(text)
    for name in values.keys() - spans.keys():
        section, _, key = name.rpartition(".")
        siblings = parse_entries(text)
        last = (index_by_key(siblings)[section].children if section else siblings)[-1]
        text = insert_lines(text, [(last.end, f"{' ' * last.indent}{key}: none\n")])
    return _replace_values(text, {name: f": {_format(value)}" for name, value in values.items()})


def copy_values(text: str, source_text: str, names: Iterable[str]) -> str:
    """Set the dotted keys in `names` as `source_text` spells them."""
    spans = _find_value_spans(source_text)
    return _replace_values(text, {name: source_text[spans[name]] for name in names})


def _format(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format, value))}]"
    if isinstance(value, Mapping):
        items = (f"{_format(key)}: {_format(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if not isinstance(value, str):
        return str(value).lower()  # None, True and False are lowercase in params.yaml.
    if _PLAIN_SCALAR.fullmatch(value):
        return value
    escaped = _TO_ESCAPE.sub(r"\g<0>\\", value)
    return yaml.dump(escaped, default_style='"', allow_unicode=True, width=sys.maxsize).strip()


def _replace_values(text: str, replacements: Mapping[str, str]) -> str:
    spans = _find_value_spans(text)
    for name in sorted(replacements, key=lambda name: -spans[name].start):
        span, replacement = spans[name], replacements[name]
        suffix = text[span.stop :]
        if padding := re.match(r" +(?=#)", suffix):  # Keep the comment in its column.
            width = span.stop - span.start + padding.end() - 1
            replacement, suffix = replacement.ljust(width) + " ", suffix[padding.end() :]
        text = text[: span.start] + replacement + suffix
    return text


def _find_value_spans(text: str) -> dict[str, slice]:
    """Map each dotted key to the characters from its colon to the end of its value."""
    spans = {}
    pending = [("", _compose(text))]
    for prefix, mapping in pending:
        for key, value in mapping.value:
            if isinstance(value, yaml.MappingNode) and not prefix:
                pending.append((f"{key.value}.", value))
            # The end mark of a block collection is at the next token, after any comments.
            while isinstance(value, yaml.CollectionNode) and not value.flow_style and value.value:
                value = (
                    value.value[-1][1] if isinstance(value, yaml.MappingNode) else value.value[-1]
                )
            start, end = key.end_mark.index, len(text[: value.end_mark.index].rstrip())
            if end < start and (alias := re.compile(r"\*[\w-]+").search(text, start)):
                end = alias.end()  # An alias has the marks of its anchor.
            spans[prefix + key.value] = slice(start, end)
    return spans


def _compose(text: str) -> Any:
    return yaml.compose(text, yaml.BaseLoader)


@dataclass(frozen=True)
class Entry:
    """A mapping entry or list item in block style, as a run of lines."""

    lines: list[str]  # Including the comments directly above it.
    end: int  # The index of the line after its last.
    indent: int
    children: list[Entry]  # Empty unless its value is a collection in block style.
    key: str | None  # None in a list.

    @property
    def start(self) -> int:
        return self.end - len(self.lines)

    def to_text(self, indent: int) -> str:
        margin = " " * self.indent
        return "".join(
            " " * indent + line.removeprefix(margin) if line.strip() else line
            for line in self.lines
        )


def parse_entries(text: str) -> list[Entry]:
    lines = _split_lines(text)
    return _build_entries(_compose(text), lines, len(lines))


def index_by_key(siblings: list[Entry]) -> dict[str | None, Entry]:
    return {entry.key: entry for entry in siblings}


def insert_lines(text: str, insertions: list[tuple[int, str]]) -> str:
    """Insert each string before its line index. Those with one index keep their order."""
    lines = _split_lines(text)
    for index, insertion in sorted(insertions, key=lambda item: item[0])[::-1]:
        lines.insert(index, insertion)
    return "".join(lines)


def _split_lines(text: str) -> list[str]:
    return (text if text.endswith("\n") else text + "\n").splitlines(keepends=True)


def _build_entries(node: yaml.Node | None, lines: list[str], limit: int) -> list[Entry]:
    if not isinstance(node, yaml.CollectionNode) or node.flow_style:
        return []
    is_mapping = isinstance(node, yaml.MappingNode)
    pairs = node.value if is_mapping else [(item, item) for item in node.value]
    starts = [key.start_mark.line for key, _ in pairs]
    entries: list[Entry] = []
    for (key, value), start, end in zip(pairs, starts, [*starts[1:], limit], strict=True):
        indent = len(lines[start]) - len(lines[start].lstrip())
        is_nested = value.start_mark.line > start  # An alias has the marks of its anchor.
        while end > start + 1 and (not lines[end - 1].strip() or _is_comment(lines[end - 1])):
            end -= 1
        while start and _is_comment(lines[start - 1]):
            start -= 1
        children = _build_entries(value, lines, end) if is_nested else []
        name = key.value if is_mapping else None
        entries.append(Entry(lines[start:end], end, indent, children, name))
    return entries


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")
