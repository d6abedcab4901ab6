"""Random typed tables, written in every format and spelling, read back as the same values."""

import datetime
import gzip
import io
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from svmflow.io import delimited

ROWS = 12
SWAP_SEPARATORS = str.maketrans(",.", ".,")
NUMBERS = {
    "plain": lambda number: f"{number}",
    "exponent": lambda number: f"{number:.10e}",
    "decimal comma": lambda number: f"{number}".replace(".", ","),
    "thousands": lambda number: f"{number:,}",
    "European": lambda number: f"{number:,}".translate(SWAP_SEPARATORS),
    "French": lambda number: f"{number:,}".translate(str.maketrans(",.", "\xa0,")),
    "Swiss": lambda number: f"{number:,}".replace(",", "'"),
    "accountants'": lambda number: f"(${-number:,})" if number < 0 else f"${number:,}",
    "euros": lambda number: f"{number:,} €".translate(SWAP_SEPARATORS),
    "percent": lambda number: f"{number * 100}%",
    "unit": lambda number: f"{number} kg",
}
DATES = [
    *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%m-%d-%y", "%d/%m/%y", "%d.%m.%Y"),
    *("%d.%m.%y", "%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%Y-%b-%d"),
]
TIMES = ["%H:%M:%S", "%I:%M:%S %p"]
ZONES = {"": 0, "Z": 0, "+02:00": 2, " GMT+5:30": 5.5, " -0800": -8, " EST": -5}
YES_AND_NO = [("no", "yes"), ("N", "Y"), ("FALSE", "TRUE"), ("f", "t"), ("0", "1")]
WORDS = ["Zürich", "São Paulo", "a, b", "c; d", 'the "old" one', "two\nlines", "£", "x|z"]
TEXT = [
    ("csv", separator, encoding)
    for separator in ",;\t|"
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")
]


@st.composite
def tables(draw):
    """The first rows are fixed, so that each column has several values and shows its order."""

    def column(first, others):
        rest = st.lists(st.none() | others, min_size=ROWS - 3, max_size=ROWS - 3)
        return pd.Series(first + draw(rest), dtype=object)

    moments = st.datetimes(datetime.datetime(1950, 1, 1), datetime.datetime(2029, 12, 31))
    return pd.DataFrame(
        {
            "amount": column(
                [Decimal("0.5"), Decimal("1234.25"), Decimal("1.125")],
                st.integers(-(10**9), 10**9)
                .filter(
                    lambda number: set(str(number).strip("-0")) != {"9"}
                )  # Nines are sentinels.
                .map(lambda number: Decimal(number) / 1000),
            ),
            "seen": column(
                [datetime.datetime(year, 3, 25, 12) for year in (1999, 2005, 2024)],
                moments.map(lambda moment: moment.replace(microsecond=0)),
            ),
            "start": column(
                [datetime.time(hour) for hour in (1, 12, 23)],
                st.times().map(lambda time: time.replace(microsecond=0, fold=0)),
            ),
            "member": column([True, False, True], st.booleans()),
            "town": column(WORDS[:2] + WORDS[:1], st.sampled_from(WORDS)),
            "y": ["p", "p", "q"] * (ROWS // 3),
        }
    )


def format_values(table, draw):
    def choose(options):
        return draw(st.sampled_from(list(options)))

    date, time, zone, pair = choose(DATES), choose(TIMES), choose(ZONES), choose(YES_AND_NO)
    shift = datetime.timedelta(hours=ZONES[zone])
    formatters = {
        "amount": NUMBERS[choose(NUMBERS)],
        "seen": lambda moment: (moment + shift).strftime(f"{date} {time}{zone}"),
        "start": lambda start: start.strftime(time),
        "member": lambda flag: pair[flag],
        "town": str,
    }
    blank = choose(["", "N/A", "?", "null", "#N/A"])
    return table.assign(
        **{
            name: [blank if value is None else formatter(value) for value in table[name]]
            for name, formatter in formatters.items()
        }
    )


def serialize_table(table, draw, kind, separator=None, encoding=None):
    content = io.BytesIO()
    if kind == "csv":
        ending, quoting = draw(st.sampled_from(["\n", "\r\n"])), draw(st.sampled_from([0, 1]))
        text = table.to_csv(index=False, sep=separator, lineterminator=ending, quoting=quoting)
        content.write(text.encode(encoding))
    elif kind == "xlsx":
        table.to_excel(content, index=False)
    else:
        table.to_parquet(content)
    packing = draw(st.sampled_from(["none", "gzip", "zip"]))
    if packing == "zip":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(f"table.{kind}", content.getvalue())
        return packed.getvalue()
    return gzip.compress(content.getvalue()) if packing == "gzip" else content.getvalue()


def assert_matches_table(features, table):
    converters = {
        "amount": float,
        "seen": lambda moment: moment.replace(tzinfo=datetime.UTC).timestamp() / 86400,
        "start": lambda time: time.hour * 3600 + time.minute * 60 + time.second,
        "member": float,
        "town": lambda word: features.categories[-1].display_names.index(word.replace("\n", " ")),
    }
    assert [column.name for column in features.columns] == list(converters)
    for values, (name, converter) in zip(features.values.T, converters.items(), strict=True):
        expected = [np.nan if value is None else converter(value) for value in table[name]]
        np.testing.assert_allclose(values, expected, rtol=1e-14, err_msg=name)


@pytest.mark.parametrize(
    "formats", [TEXT, [("xlsx",)], [("parquet",)]], ids=lambda formats: formats[0][0]
)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(table=tables(), data=st.data())
def test_table_round_trip(load, parse_as_trained, monkeypatch, formats, table, data):
    monkeypatch.setattr(delimited, "_CHUNK_BYTES", data.draw(st.sampled_from([2**23, 150])))
    form = data.draw(st.sampled_from(formats))
    is_formatted = form[0] == "csv" or data.draw(st.booleans())
    content = serialize_table(
        format_values(table, data.draw) if is_formatted else table, data.draw, *form
    )
    features = load(content).features
    assert_matches_table(features, table)
    assert_matches_table(parse_as_trained(features, content), table)
    if features.columns[0].symbol != "%":
        assert_matches_table(parse_as_trained(features, table), table)
