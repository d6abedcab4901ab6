"""Read CSV and other delimited text."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.csv

from svmflow.data.columns import match_names, normalize_name
from svmflow.errors import InputError, quote_text
from svmflow.io.cells import MISSING_MARKERS, PADDING, Cells, RawColumn, iterate_decodings
from svmflow.io.header import (
    MAX_HEADER_ROW,
    Header,
    MissingColumnError,
    ReadOptions,
    build_candidates,
    find_header,
    trim_trailing_blanks,
)
from svmflow.utils.types import IndexArray

UNSUPPORTED_FORMAT_HINT = (
    "which svmflow does not read. Save the table, with a header, as CSV, xlsx or Parquet."
)
_ENCODING_HINT = (
    "name its encoding (such as gb18030, cp932 or cp1250) with data.encoding or --encoding."
)
_SEPARATORS = ",;\t|"
_CHUNK_BYTES = 2**23
_HEAD_BYTES = 2**20  # The header starts within these, so a very wide table is refused quickly.
_SAMPLE_SIZE = 2000  # Lines or rows.
_NON_ASCII_WORD = re.compile(rb"(?<![@-~\x80-\xff])[@-~]*+[\x80-\xff][@-~\x80-\xff]*")
_NUMERIC_CHARACTERS = "0123456789+-.,:/eE%$€£ "


@dataclass(frozen=True)
class _Chunk:
    arrays: Sequence[Any]  # An Arrow string array for each column.
    lines: IndexArray


def read_delimited(content: bytes, options: ReadOptions) -> Cells:
    text, encoding = _convert_to_utf8(content, options)
    head_lines = io.BytesIO(text).readlines(_HEAD_BYTES)[:MAX_HEADER_ROW]
    head = [line.decode() for line in head_lines]
    header = _find_header_line(head, options, encoding)
    start = len("".join(head[: header.line]).encode())
    # A spreadsheet that assumed another separator pads the lines with that one.
    if (padding := head[header.line - 1].rstrip("\n")[-1]) in _get_paddings(
        header.separator, options
    ):
        text, start = re.sub(f"(?m)(?<!{padding}){padding}+$".encode(), b"", text[start:]), 0
    reader = _BodyReader(text, start, header, options.source)

    line_count = _count_newlines(text, start, len(text)) + 1
    if not options.is_within_limit(line_count):
        row_count = 0
        for chunk in reader.iterate_chunks():  # Counting first holds one chunk in memory at a time.
            row_count += len(chunk.lines) - len(reader.build_cells([chunk]).find_empty_rows())
            options.validate_row_count(row_count)
    cells = reader.build_cells(list(reader.iterate_chunks()))
    return replace(cells, notes=[f"Read the text as {encoding}."], encoding=encoding)


def _convert_to_utf8(content: bytes, options: ReadOptions) -> tuple[bytes, str]:
    """Return the text with a line feed for every line ending, and the name of its encoding."""
    encoding = options.encoding
    if encoding.casefold() == "auto":
        detected = chardet.detect(
            _sample_words(content),
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            prefer_superset=True,
        )["encoding"]
        encoding = "UTF-8" if not detected or detected.lower().startswith("utf-8") else detected
    try:
        text = (
            content
            if encoding == "UTF-8" and content.isascii()
            else content.decode(encoding).encode()
        )
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{options.source}, line {line}: this is not text in the encoding {encoding}.\n"
            f"Save the table as CSV in UTF-8, xlsx or Parquet, or {_ENCODING_HINT}"
        ) from None
    except LookupError, ValueError:
        raise InputError(
            f"there is no text encoding {quote_text(encoding)}. "
            "Give auto, or a name like utf-8, cp1252 or gb18030."
        ) from None
    if b"\0" in text:
        raise InputError(
            f"{options.source} is not text in the encoding {encoding}: it holds NUL bytes.\n"
            f"Save the table as CSV in UTF-8, xlsx or Parquet, or {_ENCODING_HINT}"
        )
    text = text.removeprefix(codecs.BOM_UTF8)
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text, encoding


def _sample_words(content: bytes) -> bytes:
    """Return the distinct non-ASCII words. Digits and repeats would skew chardet's statistics."""
    if b"\0" in content[:_SAMPLE_SIZE]:  # UTF-16 cannot be split at ASCII bytes.
        return content
    lines = () if content.isascii() else io.BytesIO(content)
    sample = b"".join(islice((line for line in lines if not line.isascii()), _SAMPLE_SIZE))
    return b" ".join(dict.fromkeys(_NON_ASCII_WORD.findall(sample)))


def _get_paddings(separator: str, options: ReadOptions) -> str:
    """Return the other separators, except one that ends a required column name."""
    excluded = {separator, *(name[-1:] for name in options.required_columns)}
    return "".join(character for character in ",;" if character not in excluded)


def _find_header_line(head: list[str], options: ReadOptions, encoding: str) -> Header:
    keys = set(map(normalize_name, options.required_columns))

    def match_decoding(name: str) -> str:
        forms = iterate_decodings(name, encoding) if normalize_name(name) not in keys else ()
        return next((form for form in forms if normalize_name(form) in keys), name)

    candidates = []
    for separator in _SEPARATORS:
        rows = _split_head(head, separator, _get_paddings(separator, options))
        if not all(map(str.isascii, keys)):
            rows = [(line, list(map(match_decoding, cells))) for line, cells in rows]
        candidates += build_candidates(rows, separator)
    try:
        return find_header(candidates, options, "line")
    except MissingColumnError as error:
        if _is_space_separated(head, options):
            raise InputError(
                f"{options.source} has its columns split by spaces, {UNSUPPORTED_FORMAT_HINT}"
            ) from None
        if "".join([*options.required_columns, *head[:1]]).isascii():
            raise
        raise InputError(
            f"{error}\nThe text was read as {encoding}. If its letters are wrong, {_ENCODING_HINT}"
        ) from None


def _is_space_separated(lines: Sequence[str], options: ReadOptions) -> bool:
    rows, required = [line.split() for line in lines if line.strip()], options.required_columns
    if len(rows) < 2 or re.search(f"[{_SEPARATORS}]", "".join(lines[-5:])):
        return False
    is_grid = len({len(row) for row in rows[-20:]}) == 1 and len(rows[-1]) > 1
    return is_grid or any(len(match_names(required, row)) == len(required) for row in rows)


def _split_head(head: list[str], separator: str, paddings: str) -> list[tuple[int, list[str]]]:
    lines = (line.rstrip("\n").rstrip(paddings) + "\n" for line in head)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            rows.append((reader.line_num, cells))
    except csv.Error:
        pass  # With the wrong separator, a wide row is one oversized field.
    return rows


def _count_newlines(text: bytes, start: int, stop: int) -> int:
    codes = np.frombuffer(text, np.uint8)[start:stop]
    blocks = (codes[offset : offset + 2**18] for offset in range(0, len(codes), 2**18))
    return sum(int(np.count_nonzero(block == ord("\n"))) for block in blocks)


class _BodyReader:
    """Reads the lines below the header. Empty lines are rows only in a table of one column."""

    def __init__(self, text: bytes, start: int, header: Header, source: str) -> None:
        self._text, self._start, self._header, self._source = text, start, header, source
        self._separator, self._width = header.separator, len(header.cells)

    def build_cells(self, chunks: list[_Chunk]) -> Cells:
        columns = [
            RawColumn.from_strings(name, [chunk.arrays[index] for chunk in chunks])
            for index, name in enumerate(self._header.names)
        ]
        lines = np.concatenate([np.empty(0, np.int64), *(chunk.lines for chunk in chunks)])
        return Cells(self._source, "line", self._header.raw_names, columns, lines, self._separator)

    def iterate_chunks(self) -> Iterator[_Chunk]:
        start, line = self._start, self._header.line
        while start < len(self._text):
            stop = self._text.find(b"\n", start + _CHUNK_BYTES) + 1 or len(self._text)
            line_count = _count_newlines(self._text, start, stop - 1) + 1
            chunk = self._read_with_arrow(start, stop, line, line_count)
            if chunk is None:
                chunk, stop, line_count = self._read_with_csv(start, stop, line)
            start, line = stop, line + line_count
            yield chunk

    def _read_with_arrow(
        self, start: int, stop: int, lines_before: int, line_count: int
    ) -> _Chunk | None:
        """Arrow is faster than `csv`, but needs a complete row per line and unpadded quotes."""
        text = self._text
        if text.find(b'"', start, stop) >= 0 and self._has_irregular_quotes(text[start:stop]):
            return None
        names = [str(number) for number in range(self._width)]
        column_types = dict.fromkeys(names, pa.dictionary(pa.int32(), pa.string()))
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(text)[start:stop],
                pyarrow.csv.ReadOptions(column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator, ignore_empty_lines=self._width > 1
                ),
                pyarrow.csv.ConvertOptions(column_types=column_types, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        lines = np.arange(line_count) + lines_before + 1
        if len(table) < line_count and self._width > 1:
            lines = lines[[bool(line) for line in text[start:stop].split(b"\n")[:line_count]]]
        return _Chunk(table.columns, lines) if len(table) == len(lines) else None

    def _has_irregular_quotes(self, block: bytes) -> bool:
        last_line = block.rstrip(b"\n").rpartition(b"\n")[2]
        padded_quotes = (f'{before} "'.encode() for before in (self._separator, " ", "\n"))
        return (
            last_line.count(b'"') % 2 == 1
            or block.startswith(b' "')
            or any(quote in block for quote in padded_quotes)
        )

    def _read_with_csv(self, start: int, stop: int, lines_before: int) -> tuple[_Chunk, int, int]:
        """Return the rows, the offset at which the last one ends, and their line count."""
        stream = io.BytesIO(self._text)
        stream.seek(start)
        row_lines: list[str] = []  # The lines of the row that is being read.

        def iterate_lines() -> Iterator[str]:
            for line in iter(stream.readline, b""):
                row_lines.append(line.decode())
                yield row_lines[-1]
            raise csv.Error  # Only an unclosed quote requests a line after the last.

        reader = csv.reader(iterate_lines(), delimiter=self._separator, skipinitialspace=True)
        rows, numbers, multiline_rows = [], [], {}
        while stream.tell() < stop:
            number = lines_before + reader.line_num + 1
            try:
                cells = next(reader)
            except csv.Error:
                raise InputError(
                    f"{self._source}, line {number}: a quote is never closed, or a value is "
                    f"longer than {csv.field_size_limit():,} characters. Correct that row."
                ) from None
            if len(row_lines) > 1:
                multiline_rows[number] = row_lines.copy()
            if len(cells) > 1 or self._width == 1 or row_lines[0].strip():
                rows.append(cells if len(cells) == self._width else self._resize_row(cells, number))
                numbers.append(number)
            row_lines.clear()
        if multiline_rows:
            self._validate_quotes(rows, multiline_rows)
        columns = zip(*rows, strict=True) if rows else [()] * self._width
        arrays = [pa.array(column, pa.string()).dictionary_encode() for column in columns]
        return _Chunk(arrays, np.array(numbers, np.int64)), stream.tell(), reader.line_num

    def _resize_row(self, cells: list[str], line: int) -> list[str]:
        """Pad or trim to the header's width. Spreadsheets omit and add trailing empty cells."""
        if len(filled := trim_trailing_blanks(cells)) > self._width:
            raise InputError(
                f"{self._source}, line {line}: the row has {len(filled)} fields, but the header "
                f"has {self._width} names. Add the missing name to the header, "
                "or put quotes around values that hold the separator."
            )
        return filled + [""] * (self._width - len(filled))

    def _validate_quotes(self, rows: list[list[str]], multiline_rows: dict[int, list[str]]) -> None:
        pattern = _RowPattern(rows, self._separator)
        for number, lines in multiline_rows.items():
            if self._width > 1 and pattern.has_several_rows(lines):
                raise InputError(
                    f"{self._source}, line {number}: a quote opens here and closes on line "
                    f"{number + len(lines) - 1}, which would merge those rows into one.\n"
                    "Remove unmatched quotes, and write out the values that ditto marks stand for."
                )


class _RowPattern:
    """Distinguishes a multiline value from an unmatched quote that would merge whole rows."""

    def __init__(self, rows: Sequence[Sequence[str]], separator: str) -> None:
        self._separator, self._width = separator, len(rows[0])
        sample = rows[:_SAMPLE_SIZE]
        columns = [
            {_normalize_cell(cell) for cell in column} for column in zip(*sample, strict=True)
        ]
        numeric: dict[int, Callable[[str], bool]] = {
            index: _is_numeric
            for index, values in enumerate(columns)
            if all(map(_is_numeric, values)) and not values.issubset(MISSING_MARKERS)
        }
        self._predicates = numeric or {
            index: values.__contains__
            for index, values in enumerate(columns)
            if len(values) <= len(sample) / 2
        }

    def has_several_rows(self, lines: Sequence[str]) -> bool:
        """Whether lines that quotes join into one row would also be rows on their own."""
        return sum(map(self._is_row, lines)) > 1

    def _is_row(self, line: str) -> bool:
        with_quotes = csv.reader([line[: csv.field_size_limit()]], delimiter=self._separator)
        splits = line.split(self._separator), next(with_quotes)
        return any(
            len(cells) == self._width
            and all(
                cells[index].count('"') % 2 or predicate(_normalize_cell(cells[index]))
                for index, predicate in self._predicates.items()
            )
            for cells in splits
        )


def _normalize_cell(cell: str) -> str:
    return cell.strip(PADDING).lower()


def _is_numeric(value: str) -> bool:
    return value in MISSING_MARKERS or not value.strip(_NUMERIC_CHARACTERS)
