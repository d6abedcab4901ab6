"""Write a command's CSV to a file or stdout, and its messages to stderr."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from svmflow.errors import InputError, sanitize_text
from svmflow.project.git import raise_if_output_is_committable
from svmflow.utils.spreadsheet import escape_for_terminal, escape_formula
from svmflow.utils.storage import atomic_write

Escape = Callable[[str], str]


def resolve_csv_path(output: Path | None, inputs: list[Path]) -> Path | None:
    if output is None:
        return None
    resolved = resolve_output_path(output, inputs)
    if output.suffix.lower() in (".xlsx", ".parquet", ".gz", ".zip", ".tsv"):
        raise InputError(f"{output}: the output is CSV. Give it a name that ends in .csv.")
    return resolved


def resolve_output_path(output: Path, inputs: list[Path]) -> Path:
    """Resolve the links in `output`, and check that rows' values may be written there."""
    resolved = Path(os.path.realpath(output))
    if resolved.exists() and (
        not resolved.is_file() or any(path.exists() and resolved.samefile(path) for path in inputs)
    ):
        raise InputError(f"{output} is the input, the model or a directory. Choose another output.")
    raise_if_output_is_committable(output)
    return resolved


def validate_figure_suffix(plot: Path) -> None:
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {plot}: the name must end in .png, .svg or .pdf.")


@contextmanager
def open_csv_output(destination: Path | None) -> Iterator[tuple[IO[bytes], Escape]]:
    """Yield a file, and the function that escapes text for it. A failure writes nothing."""
    if destination:
        with atomic_write(destination) as file:
            yield file, escape_formula
        return
    # Buffer the rows until all are valid: truncated output would look complete.
    with tempfile.TemporaryFile() as buffer:
        yield buffer, escape_formula if _is_stdout_regular_file() else escape_for_terminal
        buffer.seek(0)
        shutil.copyfileobj(buffer, sys.stdout.buffer)
        sys.stdout.flush()


def print_diagnostics(notes: Iterable[str], warnings: Iterable[str] = ()) -> None:
    print_to_stderr(
        *(f"note: {note}" for note in notes), *(f"warning: {warning}" for warning in warnings)
    )


def print_to_stderr(*lines: str) -> None:
    for line in lines:
        print(sanitize_text(line), file=sys.stderr)


def _is_stdout_regular_file() -> bool:
    """A pipe does not count, since `| head` also ends at a terminal."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except OSError:
        return False
