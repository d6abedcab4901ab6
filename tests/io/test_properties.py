"""Property-based tests of each parser, against the library or the arithmetic that wrote its input.

test_round_trip.py covers the spellings of numbers and dates, and test_expressions.py the features.
"""

import contextlib
import csv
import datetime
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from svmflow.data.columns import ColumnSchema, split_tags
from svmflow.errors import InputError
from svmflow.io.cells import Cells
from svmflow.io.columnar import read_objects
from svmflow.io.delimited import read_delimited
from svmflow.io.header import Header, ReadOptions, find_data_rows
from svmflow.io.inference import infer_schema
from svmflow.io.json_lines import read_json_lines
from svmflow.io.parsing import Parser

GRAMS = {"mg": 1e-3, "g": 1, "kg": 1e3, "lb": 453.59237, "oz": 28.349523125}
METERS = {"mm": 1e-3, "cm": 1e-2, "km": 1e3, "in": 0.0254, "ft": 0.3048, "miles": 1609.344}
MAGNITUDES = {"": 1, "K": 1e3, "k": 1e3, "M": 1e6, " million": 1e6, "B": 1e9, " bn": 1e9}
DURATIONS = [
    "{h}:{m:02}:{s:02}",
    "{h}h {m}m {s}s",
    "{h} hours, {m} min and {s} sec",
    "PT{h}H{m}M{s}S",
]
# Each format, and the first day of the period that holds a date.
PERIODS = {
    **dict.fromkeys(["%b %Y", "%B %Y", "%Y-%m", "%m/%Y"], lambda date: date.replace(day=1)),
    "%G-W%V": lambda date: date - datetime.timedelta(date.weekday()),
    "%YQ{quarter}": lambda date: date.replace(month=date.month - (date.month - 1) % 3, day=1),
    "%Y%m%d": lambda date: date,
}
TOKENS = [*"0123456789.,-+/: %$€()eTKPH", "2024", "12", "31", "kg", "pm", "Feb", "USD", " days"]
amounts = st.integers(1, 99_999).map(lambda hundredths: hundredths / 100)
words = st.text("abcdé北", min_size=1, max_size=6)


def parse_column(texts, schema=None):
    """Return the schema, which is inferred unless given, and each row's value."""
    column = read_objects("a", texts)
    parser = Parser(Cells("table", "row", ["a"], [column], np.arange(len(texts)), ","))
    schema = schema or infer_schema(parser.cells, column, parser.numbers)
    parsed = parser.parse(column, schema)
    parser.raise_if_invalid("")
    return schema, parsed.get_values(slice(None))


def get_rows(cells):
    columns = (column.raw_values.take(column.codes).to_pylist() for column in cells.columns)
    return [list(row) for row in zip(*columns, strict=True)]


@given(st.sampled_from([GRAMS, METERS]), st.sampled_from(["", " "]), st.data())
def test_mixed_units_are_converted(sizes, space, data):
    units = st.sampled_from(list(sizes))
    common_unit = data.draw(units)
    cells = [(number, common_unit) for number in (1.5, 2, 3, 4, 5)]
    cells += data.draw(st.lists(st.tuples(amounts, units), max_size=4))
    schema, values = parse_column([f"{number}{space}{unit}" for number, unit in cells])
    assert schema.unit == common_unit
    expected = [number * sizes[unit] / sizes[common_unit] for number, unit in cells]
    np.testing.assert_allclose(values, expected, rtol=1e-11)


@given(
    st.sampled_from(["$", "€", "USD ", "R$ "]),
    st.lists(st.tuples(amounts, st.sampled_from(list(MAGNITUDES))), min_size=3, max_size=8),
)
def test_magnitudes_multiply_amounts(currency, cells):
    _, values = parse_column([f"{currency}{number}{suffix}" for number, suffix in cells])
    np.testing.assert_allclose(values, [number * MAGNITUDES[suffix] for number, suffix in cells])


@given(st.sampled_from(DURATIONS), st.lists(st.integers(0, 10**6), min_size=3, unique=True))
def test_durations_are_seconds(layout, seconds):
    texts = [layout.format(h=total // 3600, m=total // 60 % 60, s=total % 60) for total in seconds]
    assert parse_column(texts)[1].tolist() == seconds


@given(
    st.sampled_from(list(PERIODS)),
    st.lists(st.dates(datetime.date(1901, 1, 1), datetime.date(2098, 12, 31)), max_size=6),
)
def test_periods_are_their_first_day(layout, dates):
    dates = [*(datetime.date(year, 5, 17) for year in (1999, 2010, 2024)), *dates]
    texts = [date.strftime(layout.format(quarter=(date.month + 2) // 3)) for date in dates]
    expected = [(PERIODS[layout](date) - datetime.date(1970, 1, 1)).days for date in dates]
    assert parse_column(texts)[1].tolist() == expected


@pytest.mark.parametrize(
    "schema",
    [
        ColumnSchema("a", "number", unit="kg", has_magnitudes=True),
        ColumnSchema("a", "number", time_format="h:m"),
        ColumnSchema("a", "date"),
    ],
    ids=["number", "duration", "date"],
)
@given(st.lists(st.lists(st.sampled_from(TOKENS), max_size=6).map("".join), min_size=1, max_size=9))
def test_arbitrary_cells_are_finite_or_missing_or_invalid(schema, texts):
    with contextlib.suppress(InputError):
        values, column = parse_column(texts, schema)[1], read_objects("a", texts)
        assert (np.isfinite(values) | column.is_missing[column.codes]).all()


@given(
    st.lists(st.lists(st.text("a1é ,;\t|\"'\\\n"), min_size=2, max_size=2), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_delimited_text_matches_csv_writer(pairs, separator, ending, quoting):
    rows = [[str(index), f"x{first}", f"x{second}x"] for index, (first, second) in enumerate(pairs)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([["y", "a", "b"], *rows])
    try:
        cells = read_delimited(text.getvalue().encode(), ReadOptions("table", ["y"]))
    except InputError as error:
        # A value whose next line is also a complete row is ambiguous.
        assert "would merge those rows" in str(error)
        assert any("\n" in cell and separator in "".join(pair) for pair in pairs for cell in pair)
    else:
        assert get_rows(cells) == rows


@given(
    st.lists(st.sampled_from(["", "Report", "y", "Sales, by region", "Exported;2024", "sep=,"])),
    st.lists(words, min_size=2, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["", "(3 rows)", "Source: the annual survey"]),
    st.data(),
)
def test_header_and_data_rows_are_found_among_other_lines(titles, names, separator, footer, data):
    header = data.draw(st.permutations(["y", *names]))
    rows = [[str(10 * row + index) for index in range(len(header))] for row in range(3)]
    fillers = st.lists(st.sampled_from([[], [""] * len(header), ["---"] * len(header), header]))
    body = [line for row in rows for line in (*data.draw(fillers)[:2], row)]
    lines = [*titles, *map(separator.join, [header, *body]), footer]
    cells = read_delimited("\n".join(lines).encode(), ReadOptions("table", ["y"]))
    cells = cells.take(find_data_rows(cells, "Skipped")[0])
    assert (cells.header, get_rows(cells)) == (header, rows)
    assert [lines[line - 1].split(separator) for line in cells.lines] == rows


@given(st.lists(st.sampled_from(["a", "a.1", "a.2", "a.1.1", "", "column 1", " a"])))
def test_column_names_are_unique_and_first_occurrences_are_unchanged(cells):
    header = Header(1, cells)
    assert len(set(header.names)) == len(cells)
    assert all(header.names[header.raw_names.index(name)] == name for name in header.raw_names)


@given(st.lists(words | st.just("two words")), st.sampled_from(["|", " | ", ";", ",", ", "]))
def test_lists_split_into_their_distinct_tags(tags, separator):
    expected = list(dict.fromkeys(tags))
    assert split_tags(separator.join(tags), separator.strip()) == expected
    for text in repr(tags), json.dumps(tags, ensure_ascii=False), "{" + ",".join(tags) + "}":
        assert split_tags(text, ",") == expected


@given(
    st.lists(
        st.dictionaries(st.sampled_from("abc"), st.none() | st.integers() | words, min_size=1),
        min_size=1,
    ),
    st.booleans(),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
)
def test_json_lines_match_json_dumps(records, is_ascii, ending):
    content = ending.join(json.dumps(record, ensure_ascii=is_ascii) for record in records)
    cells = read_json_lines(content.encode(), ReadOptions("table", []))
    assert cells.header == list(dict.fromkeys(key for record in records for key in record))
    assert get_rows(cells) == [
        ["" if record.get(name) is None else str(record[name]) for name in cells.header]
        for record in records
    ]
