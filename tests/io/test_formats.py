"""Each variant of a file matches the clean one, or raises an error that names the cause."""

import contextlib
import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.fitness import make_fitness_table
from benchmarks.table_loading import load_table
from svmflow.errors import InputError
from svmflow.io import delimited, header, loading

TABLE = make_fitness_table(60).assign(
    town=np.resize(["Zürich", "São Paulo", "Köln, Nord"], 60),
    income=np.arange(60)[::-1] * 1234.5 + 500,
    joined=pd.date_range("2023-01-05", periods=60, freq="3D"),
)
CLEAN = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()


def read(directory, content, target="is_fit"):
    (directory / "table").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_table(directory / "table", target)


def join_lines(*parts):
    return "\n".join(parts) + "\n"


def export_table(method, **options):
    buffer = io.BytesIO()
    getattr(TABLE, method)(buffer, index=False, **options)
    return buffer.getvalue()


def make_zip(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_ods():
    def format_cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string" office:string-value="{value}"/>'
        if pd.isna(value):
            return "<table:table-cell/>"
        if isinstance(value, pd.Timestamp):
            return f'<table:table-cell office:value-type="date" office:date-value="{value:%F}"/>'
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'

    rows = [
        f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>"
        for row in [TABLE.columns, *TABLE.itertuples(index=False)]
    ]
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<table:table table:name="A">{"".join(rows)}</table:table>',
    }
    return make_zip(**members)


def format_income(pattern, swap=False, **options):
    income = TABLE.income.map(pattern.format)
    income = income.str.translate(str.maketrans(",.", ".,")) if swap else income
    return TABLE.assign(income=income).to_csv(index=False, **options)


VARIANTS = {
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "tabs": export_table("to_csv", sep="\t"),
    "bars": export_table("to_csv", sep="|"),
    "decimal commas": export_table("to_csv", sep=";", decimal=","),
    "quoted decimal commas": export_table("to_csv", decimal=","),
    "all quoted": export_table("to_csv", quoting=1),
    "spaces and quotes": export_table("to_csv", quoting=1).replace(b'","', b'" , "'),
    "thousands": format_income("{:,.2f}"),
    "european thousands": format_income("{:,.2f}", swap=True, sep=";", decimal=","),
    "currency": format_income("${:,.1f}"),
    "units": format_income("{:.1f} EUR"),
    "title": join_lines("is_fit", "Members, 2024; a survey of is_fit", "", CLEAN),
    "padded with commas": export_table("to_csv", sep=";", decimal=",").replace(b"\n", b",,\n"),
    "padded with semicolons": CLEAN.replace("\n", ";;\n"),
    "totals": join_lines(HEADER, *LINES, "", "Total,10320,4000" + "," * 11),
    "sep line": b"sep=;\n" + export_table("to_csv", sep=";"),
    "empty rows": join_lines("", HEADER, "", *LINES[:9], "," * 13, " ", *LINES[9:], "", ""),
    "trailing separator": join_lines(*(line + "," for line in (HEADER, *LINES))),
    "trailing separator on rows": join_lines(HEADER, *(line + "," for line in LINES)),
    "repeated header": join_lines(HEADER, *LINES[:30], HEADER, *LINES[30:]),
    "letter case": CLEAN.upper().replace("_", " "),
    "missing spellings": export_table("to_csv", na_rep="N/A"),
    "yes and no": TABLE.replace({"smokes": {"yes": "TRUE", "no": "No "}}).to_csv(index=False),
    "day first": export_table("to_csv", date_format="%d/%m/%Y"),
    "month first": export_table("to_csv", date_format="%m/%d/%y"),
    "dotted dates": export_table("to_csv", date_format="%d.%m.%Y %H:%M"),
    "month names": export_table("to_csv", date_format="%b %d, %Y"),
    "pandas index": TABLE.to_csv(),
    "gzip": gzip.compress(CLEAN.encode()),
    "zip": make_zip(**{"data.csv": CLEAN, "README.md": "About", "__MACOSX/._data.csv": "x"}),
    "xlsx": export_table("to_excel", startrow=2, startcol=1),
    "parquet": export_table("to_parquet"),
    "ods": make_ods(),
    "json lines": TABLE.to_json(orient="records", lines=True, date_format="iso"),
}


ARFF = join_lines(
    *("% Météo", "@RELATION weather", "@attribute 'air temp' numeric", "@attribute sky {sun,rain}"),
    *('@attribute day date "yyyy-MM-dd"', "@attribute is_fit {n,y}", "@data"),
    *("3.5,sun,1970-01-02,n", "?,rain,1970-01-03,n", "4,?,?,y", "-1,sun,1970-01-09,y"),
)
LIBSVM = join_lines("# toy", "-1 1:3 2:-1.5", "-1", "+1 1:3 70000:1e-3 # note", "+1 2:4")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(tmp_path_factory.mktemp("clean"), CLEAN)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("block_bytes", [2**23, 200])
def test_variant_matches_clean_file(tmp_path, monkeypatch, clean, name, block_bytes):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", block_bytes)
    variant = read(tmp_path, VARIANTS[name])
    np.testing.assert_array_equal(variant.features.values, clean.features.values)
    assert [categories.keys for categories in variant.features.categories] == [
        categories.keys for categories in clean.features.categories
    ]
    assert (variant.targets == clean.targets).all() and (
        variant.row_indices == clean.row_indices
    ).all()


def test_arff_values(tmp_path):
    dataset = read(tmp_path, ARFF)
    assert [column.name for column in dataset.features.columns] == ["air temp", "sky", "day"]
    expected = [[3.5, 1, 1], [np.nan, 0, 2], [4, np.nan, np.nan], [-1, 1, 8]]
    np.testing.assert_array_equal(dataset.features.values, expected)
    assert dataset.targets.tolist() == [0, 0, 1, 1]


def test_omitted_libsvm_index_is_zero(tmp_path, parse_as_trained):
    features = read(tmp_path, LIBSVM, "label").features
    assert [column.name[8:] for column in features.columns] == ["1", "2", "70000"]
    assert features.values.tolist() == [[3, -1.5, 0], [0, 0, 0], [3, 0, 0.001], [0, 4, 0]]
    assert parse_as_trained(features, "0 2:7 5:1\n").values.tolist() == [[0, 7, 0]]


def test_nested_json_keys_are_columns(tmp_path):
    lines = [f'{{"size": {{"cm": {size}}}, "is_fit": {size > 4:d}}}' for size in (1, 3, 5, 9)]
    features = read(tmp_path, join_lines(*lines, '{"is_fit": 0}')).features
    assert features.columns[0].name == "size.cm"
    np.testing.assert_array_equal(features.values[:, 0], [1, 3, 5, 9, np.nan])


def test_json_key_may_have_nan_and_mixed_types(tmp_path):
    sizes = ["1.5", "NaN", '"n/a"', '"7"', "null", "3", "4", "9.25"]
    lines = [
        f'{{"size": {size}, "is_fit": {"true" if row % 2 else "false"}}}'
        for row, size in enumerate(sizes)
    ]
    dataset = read(tmp_path, join_lines(*lines))
    expected = [1.5, np.nan, np.nan, 7, np.nan, 3, 4, 9.25]
    np.testing.assert_array_equal(dataset.features.values[:, 0], expected)
    assert dataset.classes == ["false", "true"]
    with pytest.raises(InputError, match='line 3, column "size": "inf" is too large'):
        read(tmp_path, join_lines("", *lines).replace("NaN", "Infinity"))


def test_clean_file_matches_pandas(tmp_path):
    values = read(tmp_path, CLEAN).features.values
    np.testing.assert_array_equal(values[:, :8], TABLE.iloc[:, :8])
    np.testing.assert_array_equal(values[:, 8], TABLE.smokes.isin(["yes", "1"]))
    np.testing.assert_array_equal(values[:, -1], (TABLE.joined - pd.Timestamp("1970")).dt.days)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (join_lines(*LINES), "if the header is missing"),
        (join_lines("5.1,is_fit", *["4.9,is_fit", "6.2,other"] * 3), "If the header is missing"),
        (join_lines("a,is_fit", *["5/14/38,0", "5/14/42,1"] * 3), "line 2.*century"),
        (CLEAN.replace("is_fit", "is_fat"), 'nearest names on line 1 are "is_fat"'),
        (CLEAN.replace("height_cm", "is_fit"), 'the name "is_fit" is repeated'),
        (join_lines("IS_FIT,Is_fit", "1,0"), 'could be "IS_FIT" or "Is_fit"'),
        (join_lines(HEADER, "years,cm,kg" + "," * 11, *LINES), "line 2 looks like a row of units"),
        (
            join_lines(HEADER, *LINES[:5], LINES[5] + ",1", *LINES[6:]),
            "line 7: the row has 15 fields",
        ),
        (join_lines(HEADER, *LINES[:2], '"' + LINES[3]), "line 4: a quote is never closed"),
        (
            join_lines("a,is_fit", *['"1,234",0', '"2,500",1'] * 3),
            'line 2, column "a": "1,234" is ambiguous',
        ),
        (
            join_lines("a;is_fit", *["1.234;0", "950;1"] * 3),
            'line 2, column "a": "1.234" is ambiguous',
        ),
        (
            join_lines("a,is_fit", *["01/02/2024,0", "03/04/2024,1"] * 3),
            'line 2, column "a".*day or the month',
        ),
        (
            join_lines("a,is_fit", *["13/02/2024,0"] * 3, *["02/14/2024,1"] * 2),
            'line 5.*"02/14/2024" is not a date',
        ),
        (
            join_lines("a,b,is_fit", '1,"x\ny",0', "", *["2,x,1"] * 9, "7x,x,0"),
            'line 14, column "a": "7x"',
        ),
        (join_lines("a,is_fit", *["1,0", "2,1"] * 3, "1e999,1"), "line 8.*too large"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "is not text"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged"),
        (make_zip(**{"train.csv": CLEAN, "test.csv": CLEAN}), '"train.csv", "test.csv"'),
        (export_table("to_parquet")[:-9], "damaged Parquet"),
        ('{"is_fit": 1}\n\n[1]\n', "line 3: invalid JSON Lines.*not an object"),
        ('{"is_fit": 1}\n{"is_fit": ', "line 2: invalid JSON Lines"),
        (b'{"is_fit": "\xff"}', "line 1: invalid JSON Lines"),
        ('{"is_fit": "\\ud800"}', "damaged JSON Lines"),
        ('{"is_fit": 1, "a": ' + "[" * 10**6, "line 1: invalid JSON Lines"),
        (ARFF.replace("3.5,sun", "3.5,fog"), "ARFF.*fog"),
        (ARFF.replace("numeric", "string"), "unsupported ARFF.*Save any other as CSV"),
        (ARFF.replace("sun", "été"), "unsupported ARFF"),
        (ARFF.replace("@data", ""), "ARFF"),
        (ARFF[:-8], "ARFF"),
        (LIBSVM + "1 5:1 2:1\n", "damaged LIBSVM.*increasing order"),
        (LIBSVM + "1 99999999999:1\n", "damaged LIBSVM"),
        (LIBSVM, 'no column "is_fit".*"label"'),
        (make_zip(**{"mimetype": "x", "content.xml": "<a/>"}), "not a readable workbook"),
    ],
    # Archives hold the time, and test ids must be the same in every process.
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_names_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_missing_file_error_names_path(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv does not exist"):
        load_table(tmp_path / "absent.csv", "is_fit")


@pytest.mark.parametrize("name", ["gzip", "zip", "no last line end"])
def test_size_limit_boundary(tmp_path, monkeypatch, name):
    size = len(CLEAN.encode())
    monkeypatch.setattr(header, "MAX_BYTES", size + 6)
    assert len(read(tmp_path, VARIANTS[name]).targets) == 60
    monkeypatch.setattr(header, "MAX_BYTES", size - 2)
    with pytest.raises(InputError, match="past the limit"):
        read(tmp_path, VARIANTS[name])


@pytest.mark.parametrize("name", ["empty rows", "parquet", "xlsx", "json lines"])
def test_row_limit_boundary(tmp_path, monkeypatch, name):
    monkeypatch.setattr(loading, "MAX_ROWS", 60)
    assert len(read(tmp_path, VARIANTS[name]).targets) == 60
    monkeypatch.setattr(loading, "MAX_ROWS", 59)
    with pytest.raises(InputError, match="limit of 59 rows"):
        read(tmp_path, VARIANTS[name])


@given(
    content=st.sampled_from([*VARIANTS.values(), ARFF, LIBSVM]),
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.binary(max_size=4), st.integers(0, 9)), min_size=1, max_size=4
    ),
)
def test_corrupted_file_loads_or_raises_input_error(tmp_path_factory, content, edits):
    content = content.encode() if isinstance(content, str) else content
    for position, replacement, deleted_count in edits:
        start = int(position * len(content))
        content = content[:start] + replacement + content[start + deleted_count :]
    with contextlib.suppress(InputError):
        assert not np.isinf(read(tmp_path_factory.getbasetemp(), content).features.values).any()
