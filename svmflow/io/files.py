"""Open a file, decompress it, and pass it to the reader for its format."""

import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from svmflow.errors import InputError, quote_text
from svmflow.io.cells import Cells
from svmflow.io.columnar import read_arff, read_libsvm, read_parquet
from svmflow.io.delimited import UNSUPPORTED_FORMAT_HINT, read_delimited
from svmflow.io.header import MAX_BYTES, ReadOptions
from svmflow.io.json_lines import read_json_lines
from svmflow.io.workbook import read_workbook

_TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".xlsx",
    ".ods",
    ".parquet",
    ".jsonl",
    ".ndjson",
    ".arff",
    ".libsvm",
)
_ZIP, _GZIP = b"PK\x03\x04", b"\x1f\x8b"
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "content.xml"}  # Of Excel and of OpenDocument.
_SIGNATURE_BYTES = 2**16
_READERS_BY_SIGNATURE = {
    rb"\xd0\xcf\x11\xe0": read_workbook,  # xls
    rb"PAR1": read_parquet,
    rb'\s*\{ *"[^"\n]*" *:': read_json_lines,
    rb"(?i)(\s|%.*\n)*+@relation\s": read_arff,
    rb"(\s|#.*\n)*+([-+.,\deE]+ *\r?\n)*+[-+.,\deE]+( +(qid|\d+):[-+.\deE]+)++"
    rb" *(#.*)?(\r?\n|$)": read_libsvm,
}
# The signatures of formats that are not supported, so that the error can name them.
_UNSUPPORTED_FORMATS = {
    "an Apple Numbers file": rb"(?s)PK\x03\x04.*Index/Document\.iwa",
    "JSON other than JSON Lines": rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:',
    "HTML or XML": rb"(?i)\s*<(\?xml|!doctype|html|table)\b",
    "a PDF file": rb"%PDF-\d",
    "an SQLite database": rb"SQLite format 3\0",
    "a Feather (Arrow) file": rb"ARROW1\0",
    "an HDF5 file": rb"\x89HDF",
    "a NumPy file": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an SPSS file": rb"\$FL[23]@",
    "a Stata file": rb"<stata_dta>",
    "a bzip2, xz, zstd, 7z or RAR archive": rb"BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd|7z\xbc\xaf|Rar!\x1a",
}


def read_table(
    path: Path, required_columns: Sequence[str], encoding: str = "auto", max_rows: int | None = None
) -> Cells:
    """Return the table in `path` whose header holds the `required_columns`."""
    source = str(path)
    options = ReadOptions(source, required_columns, encoding, max_rows)
    try:
        options.validate_size(path.stat().st_size)
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"{source} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}.") from None
    try:
        if content.startswith(_GZIP):
            content = _decompress_gzip(content, options)
        if content.startswith(_ZIP) and not _is_workbook(content, options):
            _validate_format(content, options)
            content = _extract_table(content, source)
        is_workbook = content.startswith(_ZIP) and _is_workbook(content, options)
    except InputError:
        raise
    except (
        OSError,
        EOFError,
        ValueError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
    ):
        raise InputError(
            f"{source} is a damaged or encrypted archive. Unpack it yourself, or fetch it again."
        ) from None

    if is_workbook:
        return read_workbook(content, options)
    without_bom = content.removeprefix(codecs.BOM_UTF8)
    for signature, read_format in _READERS_BY_SIGNATURE.items():
        if re.match(signature, without_bom):
            return read_format(without_bom, options)
    _validate_format(without_bom, options)
    return read_delimited(content, options)


def _decompress_gzip(content: bytes, options: ReadOptions) -> bytes:
    with gzip.GzipFile(fileobj=io.BytesIO(content)) as file:
        # gzip does not record a size above 4 GiB. Seeking measures it in constant memory.
        options.validate_size(file.seek(MAX_BYTES + 1))
    return gzip.decompress(content)


def _is_workbook(content: bytes, options: ReadOptions) -> bool:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        options.validate_size(sum(member.file_size for member in archive.infolist()))
        return not _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())


def _extract_table(content: bytes, source: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        files = [
            name
            for name in archive.namelist()
            if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")
        ]
        tables = [name for name in files if name.lower().endswith(_TABLE_SUFFIXES)] or files
        if len(tables) != 1:
            names = ", ".join(map(quote_text, tables[:5])) or "none"
            raise InputError(
                f"{source} must hold one table, and holds: {names}. Extract the one to read."
            )
        return archive.read(tables[0])


def _validate_format(content: bytes, options: ReadOptions) -> None:
    for name, pattern in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, content[:_SIGNATURE_BYTES]):
            raise InputError(f"{options.source} is {name}, {UNSUPPORTED_FORMAT_HINT}")
