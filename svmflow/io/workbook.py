"""Read the active sheet of a workbook, as it is displayed."""

import io
import re
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from svmflow.data.columns import match_names
from svmflow.errors import InputError, quote_text, sanitize_text
from svmflow.io.cells import Cells
from svmflow.io.columnar import Percent, format_cell, read_objects
from svmflow.io.header import (
    MAX_HEADER_ROW,
    Header,
    MissingColumnError,
    ReadOptions,
    build_candidates,
    find_header,
)

CellPosition = tuple[int, int]  # A cell's row and column, from 0.

_WORKBOOK, _RELATIONS, _STYLES = "xl/workbook.xml", "xl/_rels/workbook.xml.rels", "xl/styles.xml"
_BUILT_IN_PERCENTAGES = {"9", "10"}
_CORRUPTION_ERRORS = (
    *(CalamineError, ElementTree.ParseError, expat.ExpatError, zipfile.BadZipFile, zlib.error),
    *(LookupError, ValueError, OverflowError, EOFError, OSError, RuntimeError),
)
# calamine allocates every cell of the bounding box of a sheet's values, empty or not.
_MIN_CELL_LIMIT = 2**22
_MAX_CELLS_PER_VALUE = 50


def read_workbook(content: bytes, options: ReadOptions) -> Cells:
    try:
        return _read_first_table(content, options)
    except InputError:
        raise
    except BaseException as error:
        # A panic in calamine's Rust is no Exception, and its class cannot be imported.
        if not (isinstance(error, _CORRUPTION_ERRORS) or type(error).__name__ == "PanicException"):
            raise
        raise InputError(
            f"{options.source} is not a readable workbook ({sanitize_text(str(error))}). "
            "Save it again."
        ) from None


def _read_first_table(content: bytes, options: ReadOptions) -> Cells:
    """Read the active sheet or else the first visible one that has the required columns."""
    workbook, xlsx = (
        CalamineWorkbook.from_filelike(io.BytesIO(content)),
        _XlsxMetadata.from_bytes(content),
    )
    has_merged_ranges = bool(xlsx) or not content.startswith(b"PK")  # calamine: xlsx and xls.
    sheets = workbook.sheets_metadata
    active = xlsx.active_index if xlsx else 0
    errors = []
    for sheet in sheets[active : active + 1] + sheets[:active] + sheets[active + 1 :]:
        if sheet.visible != SheetVisibleEnum.Visible or sheet.typ != SheetTypeEnum.WorkSheet:
            continue
        source = (
            f"{options.source}, sheet {quote_text(sheet.name)}" if sheets[1:] else options.source
        )
        try:
            sheet_options = replace(options, source=source)
            cells = _Sheet(
                workbook, xlsx, sheet.name, sheet_options, has_merged_ranges
            ).read_cells()
        except MissingColumnError as error:
            errors.append(error)
            continue
        return replace(cells, notes=[f"Read the sheet {quote_text(sheet.name)}.", *cells.notes])
    raise errors[0] if errors else InputError(f"{options.source} has no visible sheet. Show one.")


class _Sheet:
    def __init__(
        self,
        workbook: Any,
        xlsx: _XlsxMetadata | None,
        name: str,
        options: ReadOptions,
        has_merged_ranges: bool,
    ) -> None:
        self._options, self._xlsx = options, xlsx
        self._layout = layout = xlsx.scan_sheet(name) if xlsx else SheetLayout()
        max_cells = max(_MIN_CELL_LIMIT, _MAX_CELLS_PER_VALUE * layout.filled_count)
        if layout.height * layout.width > max_cells:
            raise InputError(
                f"{options.source}, cell {_format_reference(layout.farthest)}: this is far "
                "outside the table. Delete such cells, or copy the table to a new workbook."
            )
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merged_ranges)
        self._merged: list[tuple[CellPosition, CellPosition]] = (
            sheet.merged_cell_ranges if has_merged_ranges else []
        )
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        self._grid = np.array(rows or [[]], object)

    def read_cells(self) -> Cells:
        header = self._find_header()
        width = len(header.cells)
        self._validate_formulas(header)
        self._fill_merged_cells(width)
        for position in self._layout.percentages:
            if type(value := self._get_value(position)) in (int, float):
                self._grid[position] = Percent(value)
        header = replace(
            header, cells=list(map(_format_value, self._grid[header.line - 1, :width]))
        )
        self._validate_names(header)
        body = self._grid[header.line :]
        is_filled = np.not_equal(body, np.array(None))
        filled_rows = np.flatnonzero(is_filled[:, :width].any(axis=1))
        self._options.validate_row_count(len(filled_rows))
        body = body[: filled_rows.max(initial=-1) + 1]
        columns = [
            read_objects(
                name, (None if type(cell) is CellError else cell for cell in body[:, index])
            )
            for index, name in enumerate(header.names)
        ]
        lines = np.arange(len(body)) + header.line + 1
        notes = self._describe_outside_cells(
            np.argwhere(is_filled[:, width:]), header, len(filled_rows)
        )
        return Cells(self._options.source, "row", header.raw_names, columns, lines, notes=notes)

    def _find_header(self) -> Header:
        head = [list(map(_format_value, row)) for row in self._grid[:MAX_HEADER_ROW]]
        header = find_header(build_candidates(list(enumerate(head, 1))), self._options, "row")
        # Where names are merged over several rows, the lowest row has the most specific ones.
        line, width = header.line, len(header.cells)
        for (top, _), (bottom, right) in self._merged:
            if top == header.line - 1:
                line, width = max(line, bottom + 1), max(width, right + 1)
        padding = [""] * (min(width, self._grid.shape[1]) - len(header.cells))
        return Header(min(line, len(self._grid)), header.cells + padding)

    def _fill_merged_cells(self, width: int) -> None:
        for (top, left), (bottom, right) in self._merged:
            is_caption = left == 0 and right >= width - 1 > 0
            if not is_caption:
                self._grid[top : bottom + 1, left : right + 1] = self._get_value((top, left))

    def _validate_names(self, header: Header) -> None:
        """Merged cells may have moved the header down, or covered a name that it was found by."""
        indices = match_names(self._options.required_columns, header.names)
        if missing := [name for name in self._options.required_columns if name not in indices]:
            raise InputError(
                f"{self._options.source}, row {header.line}: the header's merged cells end here, "
                f"and this row lacks {quote_text(missing[0])}. Unmerge them, and keep one "
                "header row."
            )

    def _validate_formulas(self, header: Header) -> None:
        """Programs that write formulas omit their results, or store 0 for all of them."""
        formulas = [
            (row, column)
            for row, column in self._layout.formulas
            if row >= header.line - 1 and column < len(header.cells)
        ]
        unevaluated = [position for position in formulas if self._get_value(position) is None]
        is_stale = self._xlsx and self._xlsx.needs_recalculation
        if is_stale and all(self._get_value(position) == 0 for position in formulas):
            unevaluated = formulas
        if unevaluated:
            raise InputError(
                f"{self._options.source}, cell {_format_reference(unevaluated[0])}: the formula "
                "has no stored result. Open the workbook in a spreadsheet program, and save it."
            )

    def _describe_outside_cells(self, positions: Any, header: Header, row_count: int) -> list[str]:
        """Return a note on the cells to the right of the header, unless they form a column."""
        if not len(positions):
            return []
        first = _format_reference(
            (header.line + positions[0, 0], len(header.cells) + positions[0, 1])
        )
        if np.bincount(positions[:, 1]).max() > max(row_count / 2, 1):
            raise InputError(
                f"{self._options.source}, cell {first}: this is right of the header's last name, "
                "as are cells in most rows. Name their column, or delete them."
            )
        return [f"Left out {len(positions):,} cell(s) to the right of the table, first {first}."]

    def _get_value(self, position: CellPosition) -> Any:
        height, width = self._grid.shape
        return self._grid[position] if position[0] < height and position[1] < width else None


def _format_value(value: object) -> str:
    return value.value if isinstance(value, CellError) else format_cell(value)


@dataclass
class SheetLayout:
    """The extent, formulas and formats of one sheet's cells."""

    filled_count: int = 0
    height: int = 0
    width: int = 0
    farthest: CellPosition = (0, 0)
    formulas: list[CellPosition] = field(default_factory=list)  # Except those with a text result.
    percentages: list[CellPosition] = field(default_factory=list)


class _XlsxMetadata:
    """The metadata of an xlsx file that calamine, which reads its values, does not expose."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        targets = {
            link.get("Id"): link.get("Target", "") for link in self._find_elements(_RELATIONS, "*")
        }
        self._parts = {
            sheet.get("name"): targets[value]
            for sheet in self._find_elements(_WORKBOOK, "sheet")
            for key, value in sheet.items()
            if key.endswith("}id")
        }
        views = self._find_elements(_WORKBOOK, "workbookView")
        self.active_index = int(views[0].get("activeTab", 0)) if views else 0
        self.needs_recalculation = any(
            setting.get("fullCalcOnLoad") in ("1", "true")
            for setting in self._find_elements(_WORKBOOK, "calcPr")
        )

    @classmethod
    def from_bytes(cls, content: bytes) -> _XlsxMetadata | None:
        """Return None for xls, xlsb and ods."""
        if not content.startswith(b"PK"):
            return None
        archive = zipfile.ZipFile(io.BytesIO(content))
        return cls(archive) if _WORKBOOK in archive.namelist() else None

    def scan_sheet(self, sheet: str) -> SheetLayout:
        layout, percent_styles = SheetLayout(), self._find_percent_styles()
        row, column, cell = -1, -1, dict[str, str]()

        def handle_start_tag(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column, cell
            tag = tag.rpartition(":")[2]
            if tag == "c":
                cell = attributes
                # calamine uses the cell's own reference, and ignores the number of its row.
                row, column = _parse_reference(cell["r"]) if "r" in cell else (row, column + 1)
            elif tag in ("v", "is"):
                layout.filled_count += 1
                if row >= layout.height or column >= layout.width:
                    layout.height = max(layout.height, row + 1)
                    layout.width = max(layout.width, column + 1)
                    layout.farthest = max(layout.farthest, (row, column), key=_compute_area)
                if cell.get("s") in percent_styles:
                    layout.percentages.append((row, column))
            elif tag == "row":
                row, column = int(attributes.get("r", row + 2)) - 1, -1
            elif tag == "f" and cell and cell.get("t") != "str":
                layout.formulas.append((row, column))

        def handle_end_tag(tag: str) -> None:
            if tag.endswith("sheetData"):  # Later parts use the same tags for other things.
                parser.StartElementHandler = None

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = handle_start_tag, handle_end_tag
        part = self._parts[sheet].lstrip("/")
        with self._archive.open(part if part.startswith("xl/") else f"xl/{part}") as file:
            parser.ParseFile(file)
        return layout

    def _find_percent_styles(self) -> set[str]:
        formats = _BUILT_IN_PERCENTAGES | {
            custom.get("numFmtId")
            for custom in self._find_elements(_STYLES, "numFmts/{*}numFmt")
            if "%" in re.sub(r'"[^"]*"|[\\_].', "", custom.get("formatCode", ""))
        }
        styles = self._find_elements(_STYLES, "cellXfs/{*}xf")
        return {
            str(index) for index, style in enumerate(styles) if style.get("numFmtId") in formats
        }

    def _find_elements(self, part: str, tag: str) -> list[ElementTree.Element]:
        if part not in self._archive.namelist():
            return []
        return ElementTree.fromstring(self._archive.read(part)).findall(f".//{{*}}{tag}")


def _format_reference(position: CellPosition) -> str:
    letters, remaining = "", position[1] + 1
    while remaining:
        remaining, letter = divmod(remaining - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{position[0] + 1}"


def _parse_reference(name: str) -> CellPosition:
    letters = name.rstrip("0123456789")
    return int(name[len(letters) :]) - 1, _parse_column_letters(letters)


@cache
def _parse_column_letters(letters: str) -> int:
    return sum((int(letter, 36) - 9) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _compute_area(position: CellPosition) -> int:
    return (position[0] + 1) * (position[1] + 1)
