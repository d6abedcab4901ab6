"""The active sheet of a workbook is read as it is displayed."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from svmflow.errors import InputError


def fill_sheet(sheet, start=0.5):
    sheet.append(["x", "y"])
    for row in range(8):
        sheet.append([start + row, row % 2])
    return sheet


@pytest.fixture
def workbook():
    workbook = Workbook()
    fill_sheet(workbook.active)
    return workbook


def replace_in_archive(workbook, old, new):
    """The workbook's file, with a change to its first sheet that openpyxl cannot make."""
    workbook.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(changed := io.BytesIO(), "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"<v />", b"<v></v>").replace(old, new))
    return changed.getvalue()


@pytest.mark.parametrize(
    ("active", "hidden", "name", "first"),
    [
        (0, [], "Sheet", 0.5),
        (2, [], "New", 20.5),
        (1, ["Sheet"], "Old", 10.5),
        (3, ["Sheet", "Old"], "New", 20.5),
    ],
)
def test_active_sheet_is_read_and_reported(load, workbook, active, hidden, name, first):
    fill_sheet(workbook.create_sheet("Old"), 10.5)
    fill_sheet(workbook.create_sheet("New"), 20.5)
    workbook.create_sheet("Notes")["A1"] = "About these tables"
    workbook.active = active
    for title in hidden:
        workbook[title].sheet_state = "hidden"
    dataset = load(workbook)
    assert dataset.features.values[0, 0] == first
    assert f'Read the sheet "{name}".' in dataset.notes


def test_hidden_rows_count_and_numbers_keep_their_precision(load, workbook):
    sheet = workbook.active
    sheet["A2"], sheet["A3"] = 1.125, 0.123456789012345
    sheet["A3"].number_format = "0.0"
    sheet.row_dimensions[3].hidden = True
    sheet.auto_filter.ref = "A1:B9"
    sheet.auto_filter.add_filter_column(1, ["0"])
    values = load(workbook).features.values[:, 0]
    assert len(values) == 8 and list(values[:2]) == [1.125, 0.123456789012345]


def test_merged_cells_are_filled(load):
    index = pd.MultiIndex.from_product([["north", "south"], [1, 2, 7]], names=["site", "plot"])
    pd.DataFrame({"y": [0, 1] * 3}, index).to_excel(content := io.BytesIO())
    assert list(load(content.getvalue()).features.values[:, 0]) == [0, 0, 0, 1, 1, 1]


def test_merged_header_uses_lowest_row(load):
    workbook = Workbook()
    for row in (
        ["Title"],
        ["y", "Marks"],
        [None, "art", "music"],
        *[[n % 2, n / 3, n / 7] for n in range(6)],
    ):
        workbook.active.append(row)
    for cells in "A1:C1", "A2:A3", "B2:C2":
        workbook.active.merge_cells(cells)
    assert [column.name for column in load(workbook).features.columns] == ["art", "music"]


def test_merged_header_without_required_name_is_rejected(load, workbook):
    workbook.active.insert_rows(2)
    workbook.active.merge_cells("A1:A2")
    with pytest.raises(InputError, match=r'row 2: .*merged cells.*lacks "y"'):
        load(workbook)


def test_formula_requires_stored_result(load, workbook):
    workbook.active["A4"] = "=A3+1"
    for content in workbook, replace_in_archive(workbook, b"<v></v>", b"<v>0</v>"):
        with pytest.raises(InputError, match="cell A4: the formula has no stored result"):
            load(content)
    assert (
        load(replace_in_archive(workbook, b"<v></v>", b"<v>2.5</v>")).features.values[2, 0] == 2.5
    )
    for kind, value in (b"str", b""), (b"e", b"#DIV/0!"):
        stored = b'"A4" t="%s"><f>A3+1</f><v>%s</v>' % (kind, value)
        content = replace_in_archive(workbook, b'"A4"><f>A3+1</f><v></v>', stored)
        assert np.isnan(load(content).features.values[2, 0])


def test_outlying_cells_are_reported_or_rejected(load, workbook):
    workbook.active["C5"], workbook.active["H30"] = ".", "=1+1"
    dataset = load(workbook)
    assert dataset.features.values.shape == (8, 1)
    assert "Left out 1 cell(s) to the right of the table, first C5." in dataset.notes
    workbook.active["XFD5002"] = "."
    with pytest.raises(InputError, match="cell XFD5002: this is far outside"):
        load(workbook)


def test_cell_reference_determines_position(load, workbook):
    with pytest.raises(InputError, match="cell K500000: this is far outside"):
        load(replace_in_archive(workbook, b'r="B9"', b'r="K500000"'))
    workbook.active.insert_rows(1, 2)
    workbook.active["A11"] = "=A10"
    with pytest.raises(InputError, match="cell A11: the formula"):
        load(replace_in_archive(workbook, b"<row r=", b"<row unnumbered="))


def test_out_of_range_date_is_rejected(load, workbook):
    workbook.active.cell(2, 1, -1e18).number_format = "yyyy-mm-dd"
    with pytest.raises(InputError, match="not a readable workbook"):
        load(workbook)


def test_unnamed_column_is_rejected(load, workbook):
    for row in range(2, 10):
        workbook.active.cell(row, 3, row)
    with pytest.raises(InputError, match=r"cell C2.*Name their column"):
        load(workbook)


def test_percentages_agree_between_a_workbook_and_its_exports(load, parse_as_trained, workbook):
    for row in range(2, 10):
        workbook.active.cell(row, 1, row / 10).number_format = "0.0%"
    from_text = load("x,y\n" + "20%,0\n30%,0\n20%,1\n30%,1\n").features
    assert parse_as_trained(from_text, workbook).values[0, 0] == 0.2
    features = load(workbook).features
    for later in "x\n45%", "x\n0.45", pd.DataFrame({"x": [0.45]}):
        assert parse_as_trained(features, later).values[0, 0] == 0.45
    with pytest.raises(InputError, match="no percent sign"):
        parse_as_trained(features, "x\n45")
