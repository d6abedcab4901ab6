"""A column is read from its own cells and, at prediction, as it was in training."""

import csv
import io
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories, Features
from svmflow.errors import InputError
from svmflow.io.files import read_table


def make_table(values, separator=",", other_value="", times=1):
    """The column "a" holds each value in both classes. `other_value` is the first value of "b"."""
    rows = [[value, 7, label] for label in "pq" * times for value in values]
    rows[0][1] = other_value
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["a", "b", "y"], *rows])
    return text.getvalue()


def to_days(*moments):
    return [pd.Timestamp(moment).timestamp() / 86400 for moment in moments]


def assert_result(read, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read()
    else:
        np.testing.assert_allclose(read()[: len(expected), 0], expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("values", "separator", "other_value", "expected"),
    [
        (["1.125", "2.375"], ",", "1,2", [1.125, 2.375]),
        (["1.125", "2.375"], "\t", "1,2", [1.125, 2.375]),
        (["1.125", "2.375"], ";", "1.2", [1.125, 2.375]),
        (["1.125", "2.375"], ";", "1,2", "line 2.*ambiguous"),
        (["1,125", "2,375"], ";", "1,2", [1.125, 2.375]),
        (["1,125", "2,375"], ";", "1.2", "ambiguous"),
        (["1,125", "2,375"], ",", "1.2", [1125, 2375]),
        (["1,125", "2,375"], ",", "1,2", "ambiguous"),
        (["45.123", "950"], "\t", "1,2", "ambiguous"),
        (["45.000", "950"], ";", "1.2", [45000, 950]),
        (["1.125", "2.375", "1,5"], ",", "", "ambiguous"),
        (["$5", "7", "$0.5"], ",", "", [5, 7, 0.5]),
        (["68.80-", "$1,234.50-", "7"], ",", "", [-68.8, -1234.5, 7]),
        (["68,80-", "1.234,50-", "7"], ";", "", [-68.8, -1234.5, 7]),
        (["1", "2", "2-"], ",", "", 'line 4.*"2-" is not a number'),
        (["$5", "$6", "€7"], ",", "", 'line 4.*"€7" is not in \\$'),
        (["45%", "0", "5.5 %"], ",", "", [0.45, 0, 0.055]),
        (["45%", "50%", "45"], ",", "", 'line 4.*"45" has no percent sign'),
        (["02:36", "4:07 PM", "12:00:30 a.m."], ",", "", [9360, 58020, 30]),
        (["59:30", "1:02:03"], ",", "", [3570, 3723]),
        (["1:23.5", "1:20"], ",", "", [83.5, 80]),
        (["1 days 00:00:01", "-1 days +23:00:00"], ",", "", [86401, -3600]),
        (
            ["05-Mar-50", "Mar 5, 24", "5MAR99"],
            ",",
            "",
            to_days("1950-03-05", "2024-03-05", "1999-03-05"),
        ),
        (["05-Mar-38", "05-Mar-45"], ",", "", "century"),
        (["March 2024", "2024-Apr-02"], ",", "", to_days("2024-03-01", "2024-04-02")),
        (["20/05/01", "21/05/12", "23/05/30"], ",", "", "year could be first or last"),
        (["24.05.01", "24.05.02"], ",", "", "year could be first or last"),
        (["20/05/24", "01/06/23"], ",", "", to_days("2024-05-20", "2023-06-01")),
        (["2023-02-28", "2023-02-29", "2023-03-01"], ",", "", 'line 3.*"2023-02-29" is not a date'),
    ],
)
def test_column_parsing_in_training(load, values, separator, other_value, expected):
    assert_result(
        lambda: load(make_table(values, separator, other_value)).features.values, expected
    )


@pytest.mark.parametrize(
    ("time", "in_utc"),
    [
        (" 2:00:00 PM GMT+5:30", "08:30"),
        (" 2:00 PM UTC-3", "17:00"),
        (" 14:00:00 GMT+0530 (India Standard Time)", "08:30"),
        (" 14:00:00 -0330", "17:30"),
        ("T14:00:00.250+01:00", "13:00"),
        ("T14:00:00+10", "04:00"),
        ("T14:00Z", "14:00"),
        (" 2:15:07\N{NARROW NO-BREAK SPACE}PM EST", "19:15:07"),
        (" 14:00 CEST", "12:00"),
        (" 12:05 AM", "00:05"),
    ],
)
def test_times_are_converted_to_utc(load, time, in_utc):
    values = load(make_table([f"2024/03/01{time}", "2024/03/09"])).features.values
    assert [values[0, 0]] == to_days(f"2024-03-01 {in_utc}")


MONTH_FIRST = ["1/14/1970", "1/2/1970"]


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (make_table(["45%", "5%"]), "a\n45", 'line 2.*"45" has no percent sign'),
        (make_table(["45%", "5%"]), pd.DataFrame({"a": [45]}), "no percent sign"),
        (make_table(["45%", "5%"]), "a\n0\n120%", [0, 1.2]),
        (make_table(["45", "5"]), "a\n45%", "is a percentage"),
        (make_table(["$45", "$5"]), "a\n€45", "is not in \\$"),
        (make_table(["$45", "$5"]), "a\n45", [45]),
        (make_table(["7 kg", "8 kg", "9 kg"]), "a\n7 lb", [3.17514659]),
        (make_table(["7 kg", "8 kg", "9 kg"]), "a\n7 cm", "not a number in kg"),
        (make_table(["16:07", "09:00"]), "a\n16", "not a time"),
        (make_table(["1:23.5", "1:20"]), "a\n1:30", [90]),
        (make_table(["45.000", "950"], "\t"), "a\tb\n45.000\t2.5", [45000]),
        (make_table(["45,000", "950"]), 'a,b\n"45,125","2,5"', [45125]),
        (make_table(["1.234,5", "2,5"]), "a,b\n1.234,x", [1234]),
        (make_table(["1,5", "2"], ";"), "a;b\n45,125;2.5", [45.125]),
        (make_table(["1,5", "2"], ";"), "a,b\n45.125,x", [45.125]),
        (make_table(["1,5", "2"], ";"), pd.DataFrame({"a": [1.125]}), [1.125]),
        (make_table(["1.5", "2"]), "a;b\n1,125;x\n1,5;x\n2,5;x\n3,5;x", [1.125, 1.5]),
        (make_table(["1.5", "2"]), "a;b\n1,125;x\n1,5;x", "ambiguous"),
        (make_table(MONTH_FIRST), "a\n02/03/70", [33]),
        (make_table(MONTH_FIRST), "a\n2/3/70\n13/3/70", "ambiguous"),
        (make_table(MONTH_FIRST), "a\n2/3/70\n13/3/70\n14/3/70\n15/3/70", [60]),
        (make_table(MONTH_FIRST), "a\n02.03.1970", "ambiguous"),
        (make_table(["1970-01-14", "1970-01-02"]), "a\n24/05/13", "year could be first"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_column_parsing_at_prediction(load, parse_as_trained, training, later, expected):
    features = load(training).features
    assert_result(lambda: parse_as_trained(features, later).values, expected)


@pytest.mark.parametrize(
    ("schema", "later", "expected"),
    [
        (ColumnSchema("a", "number"), "a\n45%\n$3\n7", [0.45, 3, 7]),
        (ColumnSchema("a", "number"), pd.DataFrame({"a": np.array([5], "m8[ms]")}), [5]),
        (ColumnSchema("a", "number", decimal_comma=True), 'a,b\n1.125,"1,2"', [1125]),
        (ColumnSchema("a", "date"), "a\n05-Mar-50\n05-Mar-38", to_days("2050-03-05", "2038-03-05")),
        (ColumnSchema("a", "date"), "a\n2024/03/01 2:00 PM GMT+5:30", to_days("2024-03-01 19:30")),
        (ColumnSchema("a", "date", day_first=True), "a\n20/05/01", to_days("2001-05-20")),
    ],
)
def test_format_1_values_are_unchanged(parse_as_trained, schema, later, expected):
    schema = replace(schema, legacy_format=1)
    assert_result(
        lambda: parse_as_trained(Features([schema], [Categories()], None), later).values, expected
    )


@pytest.mark.parametrize(
    ("key", "later"),
    [
        ("+1", "a\n+1"),
        ("4.0123456789e+10", pd.DataFrame({"a": [40123456789.0]})),
        ("â‰¤50k", "a\n≤50K"),
        ("ìîñêâà", "a\n" + "Москва"),
        ("äð", "a\n男"),
    ],
)
def test_format_1_categories_match(parse_as_trained, key, later):
    features = Features(
        [ColumnSchema("a", "category", legacy_format=1)], [Categories([key, "other"])], None
    )
    assert parse_as_trained(features, later).categories[0].keys == [key]


def make_labelled_frame(**columns):
    frame = pd.DataFrame(columns)
    return pd.concat([frame.assign(y="p"), frame.assign(y="q")])


@pytest.mark.parametrize("values", [[1.125, 2.375], [Decimal("1.125"), Decimal("2.375")]])
def test_typed_number_is_unambiguous(load, parse_as_trained, values):
    frame = make_labelled_frame(a=values, b=["1,2", "3"]).reset_index(drop=True)
    features = load(frame).features
    assert list(features.values[:2, 0]) == [1.125, 2.375]
    assert list(parse_as_trained(features, frame).values[:2, 0]) == [1.125, 2.375]


@pytest.mark.parametrize(
    "stamps", [pd.to_timedelta(["90s", "86400.5s"]), pd.to_datetime([0, 9], unit="D")]
)
def test_values_are_independent_of_time_resolution(load, parse_as_trained, stamps):
    frame = make_labelled_frame(a=stamps.as_unit("ns")).reset_index(drop=True)
    features = load(frame).features
    assert list(features.values[:2, 0]) in ([90, 86400.5], [0, 9])
    for later in frame.assign(a=frame.a.dt.as_unit("us")), frame.astype(object), frame.to_csv():
        np.testing.assert_array_equal(parse_as_trained(features, later).values, features.values)


def test_pandas_index_is_excluded_unless_named(load):
    frame = make_labelled_frame(a=[1.5, 2.5, 4.0]).set_axis([8, 3, 3, 5, 1, 40])
    dataset = load(frame)
    assert [column.name for column in dataset.features.columns] == ["a"]
    assert """Left out, as pandas' row index: "__index_level_0__".""" in dataset.notes
    assert len(load(frame.rename_axis("depth")).features.columns) == 2


def test_int96_maximum_date_does_not_overflow(save):
    stamps = np.array(["9999-12-31", "2024-01-01"] * 2, "M8[us]")
    content = io.BytesIO()
    pyarrow.parquet.write_table(
        pa.table({"a": stamps, "y": [0, 0, 1, 1]}),
        content,
        use_deprecated_int96_timestamps=True,
        store_schema=False,
    )
    assert (
        read_table(save(content.getvalue()), ["a"]).columns[0].typed_values["date"][0] == 2_932_896
    )


@pytest.mark.parametrize(
    "values",
    [
        pd.arrays.SparseArray([0.0, 1.5, np.nan, 0.0]),
        pd.arrays.SparseArray([True, False, False, True]),
        pd.cut([1, 5, 9, np.nan], [0, 3, 6, 10]),
        pd.Categorical([1, "a", "b", None]),
        pd.Categorical([3, 1, 2, None]),
        [40123456789.0, 40123456790.0, 1e16, np.nan],
        [1e-5, 0.1, 2.0, 3.0],
        np.array([0.5, 1, 2, 3], np.float16),
        pd.array([1, 2, 3, None], "Int64"),
        pd.array([True, False, True, None], "boolean"),
        pd.period_range("2024-01", periods=4, freq="M"),
        np.array([1, "2", 2.5, Decimal(4)], object),
        [[1], [2], [1, 2], None],
    ],
    ids=lambda values: str(pd.Series(values).dtype),
)
@pytest.mark.parametrize("categorical", [[], ["a"]])
def test_frame_matches_csv(load, parse_as_trained, values, categorical):
    frame = make_labelled_frame(a=values)
    features = load(frame.to_csv(index=False), categorical=categorical).features
    later = parse_as_trained(features, frame)
    assert later.categories[0].keys == features.categories[0].keys
    np.testing.assert_array_equal(later.values, features.values)


def test_spreadsheet_serial_number_is_named_in_a_date_column(load, parse_as_trained):
    features = load(make_table(["2024-02-13", "2024-03-01", "2023-12-24"])).features
    with pytest.raises(InputError, match=r'"45335" is a number, not a date; .* format the column'):
        parse_as_trained(features, make_table(["45335"]))


def test_typed_number_matches_category_by_value(load, parse_as_trained):
    features = load(make_table(["007", "1.50", "x"], times=9)).features
    assert parse_as_trained(features, pd.DataFrame({"a": [7, 1.5]})).categories[0].keys == [
        "1.50",
        "007",
    ]
