"""Input past each documented limit is refused quickly, by a process with little memory."""

import gzip
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.projects import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS"),
]

# Runs each command in a fork, so that all share the imports. Prints its error and CPU time.
RUNNER = """
import json, os, resource, sys
import svmflow.cli.new
from svmflow.cli.main import main

for sys.argv[1:] in json.load(sys.stdin):
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_AS, (5 * 2**28,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            main()
        except SystemExit as error:
            print(error.code, flush=True)
        os._exit(0)
    _, status, usage = os.wait3(0)
    print(f"status {status}, {usage.ru_utime + usage.ru_stime:.1f} s", end="\\0", flush=True)
"""
# Threads and Arrow's allocator reserve address space that they never use.
VARIABLES = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}
SMALL_TABLE = "x,y\n" + "1.5,a\n2.5,b\n4,b\n" * 9


def join_rows(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def write_sparse_file(path):
    with path.open("wb") as file:
        file.truncate(2**31 + 1)


def write_gzip(path):
    path.write_bytes(gzip.compress(b"1,a\n" * 2**22) * 129)


def write_zip(path):
    """The member's declared size is past the limit, which saves compressing 2 GiB."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("table.csv", SMALL_TABLE)
        archive.getinfo("table.csv").file_size = 2**31 + 1


def write_parquet(path, table, group_count, **options):
    with pyarrow.parquet.ParquetWriter(path, table.schema, compression="zstd", **options) as writer:
        for _ in range(group_count):
            writer.write_table(table)


def write_null_parquet(path, row_count, column_count):
    names = ["y", *map(str, range(1, column_count))]
    table = pa.table(dict.fromkeys(names, pa.nulls(10**6, pa.int8())))
    write_parquet(path, table, row_count // 10**6)


def write_repeated_text_parquet(path):
    """Decoded, its strings take 20 GB."""
    text = pa.DictionaryArray.from_arrays(np.zeros(10**5, np.int32), ["word " * 40_000])
    table = pa.table({"x": text, "y": np.arange(10**5) % 2})
    write_parquet(path, table, 1, store_schema=False, write_statistics=False)


def write_workbook(path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["x", "y"])
    workbook.active["XFD1048576"] = 1
    workbook.save(path)


def make_json_lines(key_count, row_count):
    return "".join(f'{{"y": 1, "k{row % key_count}": 1}}\n' for row in range(row_count))


def make_category_table(column_count):
    rows = np.random.default_rng(0).integers(0, 90, (1200, column_count))
    header = ["y", *(f"c{index}" for index in range(column_count))]
    return join_rows([header, *([row[0] % 2, *(f"v{cell}" for cell in row)] for row in rows)])


# For each case: the table's text or a function that writes it, the message, and further arguments.
CASES = {
    "file size": (write_sparse_file, "limit of 2 GiB"),
    "gzip size": (write_gzip, "limit of 2 GiB"),
    "zip size": (write_zip, "limit of 2 GiB"),
    "Parquet size": (
        lambda path: write_parquet(
            path, pa.table({"y": ["a" * 2**16] * 2**8}), 129, use_dictionary=False
        ),
        "limit of 2 GiB",
    ),
    "CSV rows": (lambda path: path.write_text("x,y\n" + "1,a\n" * (10**7 + 1)), "10,000,000 rows"),
    "Parquet rows": (lambda path: write_null_parquet(path, 11 * 10**6, 2), "10,000,000 rows"),
    "CSV columns": (
        lambda path: path.write_text("y" + ("10,20," * 10**5 + "\n") * 200),
        "columns is past the limit of 10,000",
    ),
    "JSON keys": (make_json_lines(10**5, 10**5), "limit of 10,000 columns"),
    "encoded columns": (make_category_table(130), "the limit is 10,000"),
    "Parquet cells": (lambda path: write_null_parquet(path, 10**7, 108), "limit of 1,073,741,824"),
    "JSON cells": (make_json_lines(10**4, 110_000), "limit of 1,073,741,824"),
    "LIBSVM cells": ("".join(f"1 {row % 9000}:1\n" for row in range(30_000)), "268,435,456 cells",
                     "--target", "label"),
    "workbook extent": (write_workbook, "far outside the table"),
    "classes": ("x,y\n" + join_rows([row / 7, f"c{row % 257}"] for row in range(9000)), "256"),
    "text cell": (SMALL_TABLE + "a " * 50_001 + ",a\n", "100,000 characters", "--text", "x"),
    "huge text cell": (
        lambda path: path.write_text(SMALL_TABLE + "a" * 10**8 + ",a\n"), "longer than"
    ),
    "repeated text cell": (write_repeated_text_parquet, "100,000 characters", "--text", "x"),
    "expression length": (SMALL_TABLE, "2,000 characters", "--feature", "a=" + "x+" * 10**5 + "x"),
    "expression depth": (SMALL_TABLE, "100 nested", "--feature", "a=" + "-" * 1900 + "x"),
    "features": (SMALL_TABLE, "up to 100", *(f"--feature=a{index}=x" for index in range(101))),
}  # fmt: skip


def test_input_past_each_limit_is_refused_under_a_memory_cap(tmp_path):
    commands = []
    for name, (table, _, *arguments) in CASES.items():
        path = tmp_path / name
        path.write_text(table) if isinstance(table, str) else table(path)
        commands.append(["new", "project", "--data", name, "--target", "y", *arguments])
    process = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(commands),
        cwd=tmp_path,
        env=os.environ | VARIABLES | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    outputs = dict(zip(CASES, process.stdout.split("\0")[:-1], strict=True))
    for name in CASES:
        (tmp_path / name).unlink()  # pytest keeps its temporary directories.
    unexpected = {name: output for name, output in outputs.items() if CASES[name][1] not in output}
    assert not unexpected, process.stderr
    assert not (tmp_path / "project").exists()
