import pandas as pd
import pytest

from benchmarks.table_loading import load_table
from svmflow.io.columnar import is_data_frame, read_frame
from svmflow.io.files import read_table
from svmflow.io.parsing import read_as_trained


@pytest.fixture
def save(tmp_path):
    """Saves text, bytes, an openpyxl workbook or, as Parquet, a DataFrame."""

    def save_table(table):
        path = tmp_path / "table"
        if isinstance(table, pd.DataFrame):
            table.to_parquet(path)
        elif isinstance(table, str | bytes):
            path.write_bytes(table.encode() if isinstance(table, str) else table)
        else:
            table.save(path)
        return path

    return save_table


@pytest.fixture
def load(save):
    return lambda table, target="y", **options: load_table(save(table), target, **options)


@pytest.fixture
def parse_as_trained(save):
    """Parses a later table by the schema of training features."""

    def read(features, table):
        names = [column.name for column in features.columns]
        is_frame = is_data_frame(table)
        cells = read_frame(table, names) if is_frame else read_table(save(table), names)
        return read_as_trained(cells, features)

    return read
