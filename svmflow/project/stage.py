"""What surrounds the work of a stage or a command: error handling, output and workers."""

import gc
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from svmflow.errors import InputError, sanitize_text
from svmflow.parallel.workers import Workers, open_workers
from svmflow.utils.progress import show_progress
from svmflow.utils.storage import write_json


def run_main(main: Callable[[], None]) -> None:
    """Call `main`. An `InputError` or an I/O error exits with its message, and no traceback."""
    gc.freeze()  # Imported objects live until exit, so no collection needs to visit them.
    gc.enable()
    try:
        main()
        sys.stdout.flush()
        gc.freeze()
    except InputError as error:
        _exit_with_error(str(error))
    except BrokenPipeError:  # The reader, such as `head`, has closed its end.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        _exit_with_error(f"{error.filename or 'input or output'}: {error.strerror or error}.")
    except MemoryError:
        _exit_with_error("out of memory. Use fewer rows or columns, or a larger machine.")
    except KeyboardInterrupt as interrupt:
        print(_sanitize_lines(f"Interrupted. {interrupt}".strip()), file=sys.stderr)
        sys.exit(130)


def _exit_with_error(message: str) -> NoReturn:
    sys.exit(f"error: {_sanitize_lines(message)}")


def _sanitize_lines(message: str) -> str:
    """File names and libraries' messages can contain terminal escape codes, as cells can."""
    return "\n".join(map(sanitize_text, message.split("\n")))


def print_status(*lines: str | None) -> None:
    """Print each line that is not empty, without terminal escape codes."""
    for line in filter(None, lines):
        print(sanitize_text(line))


def write_metrics(path: Path, metrics: Mapping[str, Any]) -> None:
    """Write a DVC metrics file, as JSON with rounded numbers."""
    write_json(path, round_metrics(metrics))


def round_metrics(value: Any) -> Any:
    """Round to about six digits, since later ones would only clutter a diff."""
    if isinstance(value, Mapping):
        return {key: round_metrics(item) for key, item in value.items()}
    if isinstance(value, float):
        if not math.isfinite(value):  # An undefined score.
            return None
        return round(value, 6) if abs(value) >= 0.1 else float(f"{value:.6g}")
    return value


@contextmanager
def open_stage_workers(label: str, use_cluster: bool = True) -> Iterator[Workers]:
    """Yield the threads or the Dask cluster for a step, with a progress bar named `label`."""
    # A cluster changes no result, so it is selected by Dask's own variable, not by a parameter.
    address = os.environ.get("DASK_SCHEDULER_ADDRESS") if use_cluster else None
    if address:
        print_status(f"Using the Dask cluster at {address}.")
        logging.getLogger("distributed.client").disabled = True  # Its tracebacks bury our errors.
    with show_progress(label) as progress, open_workers(address, progress) as workers:
        yield workers
