"""Quantities, dates, missing values, identifiers and non-data rows, as inference finds them."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.table_loading import load_table
from svmflow import load_model
from svmflow.errors import InputError
from svmflow.io.files import read_table
from svmflow.io.header import find_data_rows
from tests.models import train_model_file
from tests.projects import get_public_table_path

NAN = np.nan
LEVELS = [f"{number / 2 + 15}" for number in range(12)]


def make_frame(values, name="a"):
    """Each value occurs in both classes. The column "x" has decimal points."""
    size = 2 * len(values)
    labels = np.repeat(["p", "q"], len(values))
    return pd.DataFrame({name: [*values, *values], "x": np.arange(size) * 0.37, "y": labels})


def to_days(*dates):
    return [pd.Timestamp(date).timestamp() / 86400 for date in dates]


@pytest.fixture
def load_column(load):
    return lambda values, **options: load(make_frame(values).to_csv(index=False), **options)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["4.3K", "825", "12K", "1.1k"], [4300, 825, 12000, 1100]),
        (["950K", "1.2M", "2B"], [950e3, 1.2e6, 2e9]),
        (["1.5 million", "800,000", "2 billion"], [1.5e6, 8e5, 2e9]),
        (["1.2K views", "825 views", "3M views"], [1200, 825, 3e6]),
        (["$5.6M", "$900K", "($1.5bn)", "$-"], [5.6e6, 9e5, -1.5e9, 0]),
        (["5,6 M€", "1,25 M€", "- €"], [5.6e6, 1.25e6, 0]),
        (["\uff11\uff12\uff0e\uff15", "7"], [12.5, 7]),
        (["10,000+", "500+", "0"], [1e4, 500, 0]),
        (["USD 12.50", "USD 1,200.00", "-USD 3.00"], [12.5, 1200, -3]),
        (["R$ 12,50", "R$ 1.200,00"], [12.5, 1200]),
        (["Rs. 1,20,000", "Rs 45.5"], [120000, 45.5]),
        (["80 sq ft", "95 sq. ft.", "1,200 sqft", "7 sq ft", "8 sq ft"], [80, 95, 1200]),
        (["80 m2", "95 m2", "120m2"], [80, 95, 120]),
        (["300K", "295K", "310K"], [300, 295, 310]),
        (["1 day", "2 days", "5 Days", "9 days"], [1, 2, 5, 9]),
        (["2 kg", "3 KG", "4 kg", "500 g"], [2, 3, 4, 0.5]),
        (["2 m", "3 m", "1.5 m", "180 cm", "1.75"], [2, 3, 1.5, 1.8, 1.75]),
        (["20 °C", "25 °C", "30 °C", "212 °F"], [20, 25, 30, 100]),
        (["2h 50m", "45m", "1h"], [10200, 2700, 3600]),
        (["1 hr 5 mins", "2 hours and 1 minute", "90 sec"], [3900, 7260, 90]),
        (["1d 2h", "2w", "500ms"], [93600, 1209600, 0.5]),
        (["PT1H5M", "PT30S", "P1DT2H"], [3900, 30, 93600]),
        (["2pm", "10am", "7am", "6am"], [50400, 36000, 25200]),
        (["20200101T000000", "20200315T123000Z"], to_days("2020-01-01", "2020-03-15 12:30")),
        (["20200101", "20200315", "20211231"], to_days("2020-01-01", "2020-03-15")),
        (["Sep-20", "Jan-21", "Mar '99"], to_days("2020-09-01", "2021-01-01", "1999-03-01")),
        (["2020-03", "11/2021", "2022M07"], to_days("2020-03-01", "2021-11-01", "2022-07-01")),
        (["2020Q2", "Q4 2021", "2020-W07"], to_days("2020-04-01", "2021-10-01", "2020-02-10")),
        (["12 Sep 2020 - 15:00", "1 Oct 2020"], to_days("2020-09-12 15:00")),
        (["Wed Oct 10 20:19:24 +0200 2018", "1 Oct 2020"], to_days("2018-10-10 18:19:24")),
        (["10/Oct/2000:13:55:36 -0700", "1 Oct 2020"], to_days("2000-10-10 20:55:36")),
        (["2024-03-01 12:00 IST", "2024-03-02"], to_days("2024-03-01 06:30")),
        (["2024-03-01 12:00 SGT", "2024-03-01 12:00 ADT"], to_days("2024-03-01 04:00")),
        (["None", "Nil", "-", "", "1", "2", "4"], [0, 0, 0, NAN, 1]),
        (["None", "0", "1", "2"], [NAN, 0]),
        (["-", "1990", "1985", "2001"], [NAN, 1990]),
        (["-999", "-9999.0", *LEVELS], [NAN, NAN, 15]),
        (["-200", *LEVELS], [NAN, 15]),
        (["-99.9", "-3.5", "4", "12"], [NAN, -3.5]),
        (["99", "1", "2", "3", "5"], [NAN, 1]),
        (["-100", *LEVELS], [-100]),
        (["-200", "-150", *LEVELS], [-200, -150]),
        (["999", "120", "480", "760"], [999]),
        (["99.99", "9.99", "14.99", "19.99"], [99.99]),
        (["9999-12-31 23:59:59", "1900-01-01", "2020-03-04", "2021-05-06"], [NAN, NAN]),
        (["1900-01-01", "1950-01-01", "2000-01-01"], to_days("1900-01-01")),
    ],
    ids=lambda value: str(value[0]),
)
def test_values_are_parsed(load_column, parse_as_trained, values, expected):
    features = load_column(values).features
    assert features.columns[0].name == "a" and not features.columns[0].is_categorical
    np.testing.assert_allclose(features.values[: len(expected), 0], expected, rtol=1e-11)
    later = parse_as_trained(features, make_frame(values))
    np.testing.assert_array_equal(later.values, features.values)


@pytest.mark.parametrize(
    "values",
    [
        ["12A", "12B", "14C", "15A", "16B", "17D"],
        ["SKU 12", "SKU 13", "SKU 14"],
        ["2D", "3D", "none"],
        ["1M", "3M", "1Y", "5Y", "ON", "TN", "SN"],
        ["Sep-01", "Sep-15", "Oct-30"],
        ["12 Main St", "14 High St", "3 Mill Rd"],
    ],
    ids=str,
)
def test_codes_stay_categorical(load_column, values):
    assert load_column(values * 3).features.columns[0].kind == "category"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["5 mW", "6 mW", "7 mW", "8 MW"], '"8 MW" is not a number in mW'),
        (["300K", "295K", "280K", "310"], '"310" is not a number in K'),
        (["USD 5", "USD 6", "EUR 7"], '"EUR 7" is not in USD'),
        (["2024-03-01 12:00 XYZ", "2024-03-02", "2024-03-03"], "unknown or ambiguous time zone"),
        (["2024-07-01 12:00 IST", "2024-01-02 12:00 GMT"], "unknown or ambiguous time zone"),
    ],
)
def test_ambiguous_suffix_is_rejected(load_column, values, message):
    with pytest.raises(InputError, match=message):
        load_column(values)


@pytest.fixture
def invalid_table():
    rows = np.arange(40)
    table = pd.DataFrame(
        {
            "area": (rows * 7 % 31 + 50).astype(str),
            "seen": [f"2020-01-{row % 28 + 1:02}" for row in rows],
            "y": (rows * 11 % 17 / 4).astype(str),
        }
    )
    table.loc[3, "area"], table.loc[9, "area"] = "10 - 20", "ask"
    table.loc[5, "seen"], table.loc[7, "y"] = "0000-00-00", "tbd"
    return table.to_csv(index=False)


def test_one_error_lists_all_invalid_cells(load, invalid_table):
    with pytest.raises(InputError) as caught:
        load(invalid_table, task="regression")
    for line, name in (5, "area"), (11, "area"), (7, "seen"), (9, "y"):
        assert f'line {line}, column "{name}"' in str(caught.value)
    assert caught.value.parameter == "data.missing_values"


@pytest.mark.parametrize("missing_values", [["invalid"], ["10 - 20", "ASK", "0000-00-00", "tbd"]])
def test_missing_values_apply_in_training_and_later(
    load, parse_as_trained, invalid_table, missing_values
):
    dataset = load(invalid_table, task="regression", missing_values=missing_values)
    assert len(dataset.targets) == 39
    assert list(np.isnan(dataset.features.values).sum(axis=0)) == [2, 1]
    assert np.isnan(parse_as_trained(dataset.features, "area,seen\nask,0000-00-00").values).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stored_model_applies_missing_values_to_records(tmp_path):
    table = pd.DataFrame({"a": [*LEVELS, "-999", "0"] * 4, "y": np.arange(56) % 14 / 2})
    table["y"] += np.arange(56) % 3
    model = load_model(train_model_file(tmp_path, table, data__missing_values=["0", "n/k"]))
    expected = model.predict({"a": None})
    for value in -999, "-999.0", 0.0, "N/K":
        assert model.predict({"a": value}) == expected
        assert model.predict(pd.DataFrame({"a": [value] * 20}))[0] == pytest.approx(expected[0])
    assert model.predict({"a": 15}) != expected


def test_sentinel_is_reported_and_data_numeric_keeps_it(load_column):
    assert 'Read -999 in "a" as missing, in 2 row(s).' in load_column(["-999", *LEVELS]).notes
    assert load_column(["-999", *LEVELS], numeric=["a"]).features.values[0, 0] == -999


@pytest.mark.parametrize(
    ("labels", "classes", "row_count"),
    [
        (["NA", "EMEA", "APAC"], ["APAC", "EMEA", "NA"], 60),
        (["NA", "ham", "spam"], ["ham", "spam"], 40),
        (["-999", "0", "1"], ["0", "1"], 40),
        (["99", "1", "2", "3"], ["1", "2", "3", "99"], 60),
    ],
)
def test_missing_classes(load, labels, classes, row_count):
    table = pd.DataFrame({"x": np.arange(60) * 0.37, "y": np.resize(labels, 60)})
    dataset = load(table.to_csv(index=False), task="auto")
    assert (dataset.classes, len(dataset.targets)) == (classes, row_count)


@pytest.mark.parametrize("is_ordinal", [True, False])
def test_features_distinguish_counts_from_class_numbers(load, is_ordinal):
    random = np.random.default_rng(0)
    labels = random.integers(1, 31, 1500)
    centers = np.arange(31) if is_ordinal else random.permutation(31)
    table = pd.DataFrame({"x": centers[labels] + random.normal(0, 3, 1500), "y": labels})
    assert len(load(table, task="auto").classes) == (0 if is_ordinal else 30)


def test_full_width_letters_match_ascii(load_column):
    features = load_column(["ab", "\uff41\uff42", "cd", "ef"]).features
    assert features.categories[0].keys == ["ab", "cd", "ef"]


def test_count_with_single_top_row_is_regression(load):
    counts = [0, 0, 1, 1, 2, 3] * 10 + [4]
    assert not load(pd.DataFrame({"x": np.arange(61) * 0.37, "y": counts}), task="auto").classes


@pytest.mark.parametrize("is_typed", [False, True])
def test_long_ids_are_exact(load, is_typed):
    ids = [7_300_000_000_000_000_000 + number for number in range(30)]
    frame = make_frame(ids, "reference")
    features = load(frame if is_typed else frame.to_csv(index=False)).features
    assert features.categories[0].keys == list(map(str, ids))


def test_nanosecond_timestamps_stay_numeric(load_column):
    values = [1_600_000_000 * 10**9 + second * 10**9 for second in range(30)]
    assert load_column(values).features.columns[0].kind == "number"


def test_parameter_sweep_is_a_feature(load):
    table = pd.DataFrame({"temperature": range(20, 320), "y": np.sin(np.arange(300) / 20)})
    assert load(table, task="auto").features.columns[0].name == "temperature"


def test_parquet_period_is_a_date(load):
    features = load(make_frame(pd.period_range("2020-01", periods=3, freq="M"))).features
    assert list(features.values[:2, 0]) == to_days("2020-01-01", "2020-02-01")


def test_polars_frame_matches_pandas(load, parse_as_trained):
    frame = make_frame(["red", "green", None, "blue"])
    features = load(frame).features
    polars_frame = pl.from_pandas(frame).with_columns(pl.col("a").cast(pl.Categorical))
    np.testing.assert_array_equal(parse_as_trained(features, polars_frame).values, features.values)


@pytest.mark.parametrize(
    ("body", "skipped_rows"),
    [
        ("E,1,2\nE,3,4\nE Total,4,6\nW,5,1\nW,2,2\nW Total,7,3\nGrand Total,11,9", [2, 5, 6]),
        ("E,1,2\nE,3,4\nSubtotal,4,6\nW,5,1\nSubtotal,5,1", [2, 4]),
        ("Total E,4,6\nE,1,2\nE,3,4\nTotal W,7,3\nW,5,1\nW,2,2", [0, 3]),
        ("E,1,2\nE,3,4\nW,5,1\n,9,7", [3]),
        ("E,1,2\nE,3,4\nTotal Care,8,1\nW,5,1\n,2,2", []),
        ("---,---,---\nE,1,2\n-,-,-\nW,5,1\n(2 rows)", [0, 2, 4]),
        ("E,1,2\nW,5,1\nSource: annual report", [2]),
        ("E,1,2\nW,5,1\nNew York", []),
    ],
)
def test_non_data_rows_are_skipped(save, body, skipped_rows):
    cells = read_table(save(f"region,units,y\n{body}"), ["y"])
    assert sorted({*range(len(cells))} - {*find_data_rows(cells, "Skipped")[0]}) == skipped_rows


def test_king_county_date_is_a_date():
    features = load_table(
        get_public_table_path("king_county_houses.csv.gz"), "price", task="auto"
    ).features
    assert {column.name: column.kind for column in features.columns}["date"] == "date"
