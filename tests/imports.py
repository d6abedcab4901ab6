"""Find the repository's files that a module imports, from the import statements in its source."""

import ast
from functools import cache

from tests.projects import ROOT


def list_imported_names(file):
    """Return the dotted names that `file` imports, lazily or inside functions too."""
    names, pending = set(), [ast.parse((ROOT / file).read_bytes())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += node.orelse
        else:
            pending += ast.iter_child_nodes(node)
    return names


@cache
def find_direct_imports(file):
    """Return the modules that `file` imports, as paths. A package's re-exports are not followed."""
    paths = {name.replace(".", "/") for name in list_imported_names(file)}
    candidates = {f"{module}.py" for path in paths for module in (path, path.rpartition("/")[0])}
    return {candidate for candidate in candidates if (ROOT / candidate).is_file()}


def find_transitive_imports(file):
    visited, pending = set(), [file]
    while pending:
        if (file := pending.pop()) not in visited:
            visited.add(file)
            pending.extend(find_direct_imports(file))
    return visited
