"""Open the model and the file that `predict`, `evaluate` and `explain` are given."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from svmflow.cli.output import print_diagnostics
from svmflow.errors import InputError
from svmflow.io.cells import Cells
from svmflow.io.files import read_table
from svmflow.io.header import find_data_rows
from svmflow.kernels.definitions import Device
from svmflow.model.files import read_model
from svmflow.model.inference import InferenceData
from svmflow.model.table_model import TableModel
from svmflow.utils.types import IndexArray


def open_model(path: Path, option: str = "--model", device: Device = "cpu") -> TableModel:
    if not path.exists():
        raise InputError(
            f"{path} does not exist. Give {option}, or run `dvc repro` to make it. "
            "In a fresh clone, run `dvc pull` first."
        )
    model = read_model(path)
    return replace(model, svm=model.svm.to_device(device))


def open_table(file: Path, names: list[str], encoding: str, verb: str) -> tuple[Cells, IndexArray]:
    """Return all rows and the indices of the data rows. `verb` begins the note on the others."""
    cells = read_table(file, names, encoding)
    data_rows, notes = find_data_rows(cells, verb)
    print_diagnostics(cells.notes + notes)
    return cells, data_rows


def read_rows(model: TableModel, cells: Cells) -> InferenceData:
    rows = InferenceData.from_cells(model, cells)
    pa.default_memory_pool().release_unused()  # What reading freed is of no use to numpy.
    return rows


def build_no_rows_error(cells: Cells) -> InputError:
    return InputError(f"{cells.source} has a header, but no rows. Add the rows below it.")
