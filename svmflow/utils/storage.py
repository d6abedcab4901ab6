"""Atomic file writes, and serialization of dataclasses to .npz files without pickle."""

import dataclasses
import glob
import hashlib
import json
import os
import shutil
import sys
import types
import typing
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import EnumType
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np

from svmflow.errors import InputError
from svmflow.utils.types import FloatArray, IndexArray

_MANIFEST = "manifest"
_MIN_COMPRESSED_BYTES = 2**20
# The exceptions that zipfile, zlib, numpy and json raise for a corrupt file.
_CORRUPTION_ERRORS = (
    *(ValueError, TypeError, KeyError, EOFError, RuntimeError, OverflowError, OSError),
    *(AttributeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that atomically replaces `path` on success, keeping its mode."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_partial_files(path)
        with _open_partial_file(path) as (partial, file):
            with suppress(FileNotFoundError, PermissionError):  # Some file systems lack modes.
                shutil.copymode(path, partial)
            yield file
            file.flush()
            if sys.platform == "win32":  # Windows cannot rename an open file.
                file.close()
            partial.replace(path)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}. "
            "Check the directory's permissions and the free space, then run again."
        ) from None


@contextmanager
def _open_partial_file(path: Path) -> Iterator[tuple[Path, IO[bytes]]]:
    """Yield a unique temporary file beside `path`, locked while this process holds it."""
    while True:
        partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
        try:
            with partial.open("xb") as file:
                with suppress(OSError):  # Without lock support, cleanup is skipped too.
                    _lock_file(file, wait=True)
                if partial.exists():  # Before the lock, another writer may have removed it.
                    yield partial, file
                    return
        finally:
            with suppress(OSError):
                partial.unlink()


def _remove_stale_partial_files(path: Path) -> None:
    """Delete the partial files left by killed processes."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), partial.open("rb") as file:
            _lock_file(file, wait=False)
            if sys.platform == "win32":
                file.close()
            partial.unlink()


def _lock_file(file: IO[bytes], wait: bool) -> None:
    if sys.platform != "win32":  # Windows cannot delete an open file.
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def save_record(path: Path, record: object, version: int = 1) -> None:
    """Save the dataclass `record`: arrays as members named by field path, the rest as JSON."""
    arrays: dict[str, Any] = {}
    manifest = {"format": version, "content": _serialize(record, "", arrays)}
    arrays[_MANIFEST] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    write: Any = np.savez_compressed if _is_mostly_zeros(list(arrays.values())) else np.savez
    with atomic_write(path) as file:
        write(file, allow_pickle=False, **arrays)


def _is_mostly_zeros(arrays: list[Any]) -> bool:
    """Return whether compression is worth its time, as it is for one-hot matrices."""
    total = sum(array.nbytes for array in arrays)
    nonzero_bytes = (np.count_nonzero(array) * array.itemsize for array in arrays)
    return bool(total > _MIN_COMPRESSED_BYTES and sum(nonzero_bytes) < total / 10)


def load_record[Record](
    path: Path, record_type: type[Record], migrations: Sequence[Callable[[Any], Any]] = ()
) -> Record:
    """Load a `record_type` from `path`. `migrations[i]` upgrades format i + 1 to format i + 2."""
    version = len(migrations) + 1
    if not path.is_file():
        raise InputError(f"{path} does not exist. Run `dvc repro` to make it.")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            manifest = json.loads(archive[_MANIFEST].tobytes())
            if manifest["format"] > version:
                raise InputError(
                    f"{path} is in format {manifest['format']}, from a newer svmflow; "
                    f"this one reads up to format {version}. Upgrade svmflow."
                )
            content = manifest["content"]
            for migrate in migrations[range(1, version + 1).index(manifest["format"]) :]:
                content = migrate(content)
            return _deserialize(record_type, content, archive)
    except InputError:
        raise
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied.") from None
    except MemoryError:
        raise InputError(f"{path} is too large for this machine's memory.") from None
    except _CORRUPTION_ERRORS:
        raise InputError(
            f"{path} is damaged, or is not svmflow's. Run `dvc repro` to make it again."
        ) from None


def convert_record(record_type: Any, source: object, **overrides: Any) -> Any:
    """Build a `record_type` from the same-named attributes of `source`, and `overrides`."""
    if source is None:
        return None
    names = [field.name for field in dataclasses.fields(record_type) if field.name not in overrides]
    return record_type(**{name: getattr(source, name) for name in names}, **overrides)


@dataclasses.dataclass(frozen=True)
class _StoredCsr:
    """A CSR matrix. Model files store these fields."""

    values: FloatArray
    column_indices: IndexArray
    row_offsets: IndexArray
    column_count: int

    def to_matrix(self) -> Any:
        from scipy.sparse import csr_array  # Dense records need no scipy.

        shape = len(self.row_offsets) - 1, self.column_count
        matrix = csr_array((self.values, self.column_indices, self.row_offsets), shape)
        matrix.check_format()
        if not matrix.has_canonical_format:
            raise ValueError("column_indices must be sorted and unique in each row")
        return matrix


def _serialize(value: Any, key: str, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[key] = value
        return key
    if dataclasses.is_dataclass(value):
        return {
            field.name: _serialize(
                getattr(value, field.name), f"{key}.{field.name}".lstrip("."), arrays
            )
            for field in dataclasses.fields(value)
        }
    if getattr(value, "format", None) == "csr":
        indices, offsets = value.indices.astype(np.int64), value.indptr.astype(np.int64)
        return _serialize(_StoredCsr(value.data, indices, offsets, value.shape[1]), key, arrays)
    if isinstance(value, list):
        if all(type(item) is str for item in value):  # A vocabulary is long.
            return value
        return [_serialize(item, f"{key}.{index}", arrays) for index, item in enumerate(value)]
    return value.item() if isinstance(value, np.generic) else value


def _deserialize(annotation: Any, value: Any, archive: Any) -> Any:
    """Invert `_serialize`, validating `value` against `annotation`."""
    if isinstance(annotation, typing.TypeAliasType):
        annotation = annotation.__value__
    if hasattr(typing.get_origin(annotation), "__value__"):  # numpy's NDArray is a type alias.
        annotation = typing.get_origin(annotation).__value__[typing.get_args(annotation)]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        return _deserialize(_select_member(arguments, value), value, archive)
    if dataclasses.is_dataclass(annotation):
        fields = _get_type_hints(annotation).items()
        return annotation(
            **{name: _deserialize(hint, value[name], archive) for name, hint in fields}
        )  # type: ignore[operator]
    if isinstance(annotation, EnumType):
        return annotation(value)
    if origin is list and isinstance(value, list):
        if arguments[0] is str:
            "".join(value).encode()  # Rejects other types, and lone surrogates.
            return value
        return [_deserialize(arguments[0], item, archive) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _deserialize(arguments[1], item, archive) for key, item in value.items()}
    if origin is np.ndarray:
        array, element = archive[value], typing.get_args(arguments[1])[0]
        if element is Any:
            element = np.int64 if array.dtype.kind == "i" else np.float64
        return np.ascontiguousarray(array.astype(element, casting="equiv", copy=False))
    if annotation is Any:  # A feature matrix.
        if isinstance(value, dict):
            return _deserialize(_StoredCsr, value, archive).to_matrix()
        return _deserialize(FloatArray, value, archive)
    if annotation is float and isinstance(value, int | float):
        return float(value)
    if annotation is str and isinstance(value, str):
        return value.encode().decode()  # Reject lone surrogates, which JSON can encode.
    if value in arguments if origin is Literal else isinstance(value, annotation):
        return value
    raise TypeError(f"expected {annotation}")


def _select_member(members: tuple[Any, ...], value: Any) -> Any:
    """Return the union's dataclass whose fields are the keys of `value`, or its first member."""
    for member in filter(dataclasses.is_dataclass, members):
        if isinstance(value, dict) and value.keys() == _get_type_hints(member).keys():
            return member
    return members[0]


_get_type_hints: Any = cache(typing.get_type_hints)


@cache
def compute_source_digest(*directories: Path) -> str:
    """Return the SHA-256 digest of all Python files under `directories`, recursively."""
    files = [
        file for directory in dict.fromkeys(directories) for file in sorted(directory.rglob("*.py"))
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
