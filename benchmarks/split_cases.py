"""Synthetic tables with dependent rows. Each function returns a table, and new rows to score."""

import numpy as np
import pandas as pd
from numpy.random import Generator

type Tables = tuple[pd.DataFrame, pd.DataFrame]


def make_time_in_parts(rng: Generator) -> Tables:
    times = pd.date_range("2021-01-01", periods=1200, freq="12h")
    parts = {"jahr": times.year, "monat": times.month, "tag": times.day}
    return _split_at(_make_series(rng).assign(**parts), 900)


def make_serial_dates(rng: Generator) -> Tables:
    return _split_at(_make_series(rng).assign(posted=44197 + np.arange(1200)), 900)


def make_elapsed_trend(rng: Generator) -> Tables:
    days, promotion = np.arange(1000), rng.normal(size=1000)
    target = days / 20 + 3 * promotion + rng.normal(0, 3, 1000)
    return _split_at(pd.DataFrame({"days_since_start": days, "x": promotion, "y": target}), 900)


def make_panel(rng: Generator) -> Tables:
    months, customers = np.divmod(np.arange(80 * 30), 80)
    usage, age = rng.normal(size=len(months)), rng.integers(20, 70, 80)[customers]
    target = rng.normal(50, 5, 80)[customers] + 0.8 * months + 2 * usage
    columns = {
        "customer_id": 1001 + customers,
        "month": pd.date_range("2022-01-01", periods=30, freq="MS")[months],
    }
    table = pd.DataFrame(columns).assign(age=age, x=usage, y=target + rng.normal(0, 2, len(age)))
    return _split_at(table, 80 * 24)


def make_jitter(rng: Generator) -> Tables:
    table = _make_noise(rng, 300, 30)
    copies = pd.concat([table[table.y == 1]] * 9)
    copies.iloc[:, :-1] += rng.normal(0, 0.05, (270, 6))
    return pd.concat([table, copies]).round(3), _make_noise(rng, 1000, 1000)


def make_smote(rng: Generator) -> Tables:
    table = _make_noise(rng, 500, 60)
    X = table[table.y == 1].to_numpy()
    neighbors = np.square(X[:, None] - X).sum(axis=2).argsort(axis=1)
    starts = rng.integers(60, size=440)
    ends = neighbors[starts, rng.integers(1, 6, 440)]
    interpolated = X[starts] + rng.random((440, 1)) * (X[ends] - X[starts])
    synthetic = pd.DataFrame(interpolated, columns=table.columns).astype({"y": int})
    return pd.concat([table, synthetic]).round(3), _make_noise(rng, 2500, 300)


def make_copies_with_neighbors(rng: Generator) -> Tables:
    values = rng.integers(20, 32, (2085, 8))
    values[60:85] = values[:25] + np.eye(8, dtype=int)[0]
    table = pd.DataFrame(values).add_prefix("x").assign(y=rng.integers(2, size=2085))
    return pd.concat([table[:85]] * 4), table[85:]


def make_respondents(rng: Generator) -> Tables:
    respondents = np.repeat(np.arange(400), 12)
    attributes = rng.integers([40, 2, 6, 12, 5], size=(400, 5))[respondents]
    table = pd.DataFrame(attributes, columns=["age", "sex", "education", "income", "household"])
    table = table.assign(price=rng.integers(4, size=4800), distance=rng.integers(3, size=4800))
    utility = rng.normal(0, 2, 400)[respondents] - table.price + 1.5 + rng.normal(size=4800)
    return _split_at(table.assign(y=(utility > 0) * 1), 1200)


def make_serial_number(rng: Generator) -> Tables:
    table, new_rows = _make_noise(rng, 100, 100), _make_noise(rng, 1000, 1000)
    invoices = 10_000 + rng.integers(1, 5, 2200).cumsum()
    return table.assign(invoice=invoices[:200]), new_rows.assign(invoice=invoices[200:])


def make_job_titles(rng: Generator) -> Tables:
    weights = 1 / np.arange(1, 81)
    titles = rng.choice(80, 3500, p=weights / weights.sum())
    names = np.array(["".join(rng.choice([*"abcdefgh"], 7)) for _ in range(80)])
    years = rng.integers(30, size=3500)
    salary = rng.normal(70, 20, 80)[titles] + years / 2 + rng.normal(0, 4, 3500)
    return _split_at(pd.DataFrame({"title": names[titles], "years": years, "y": salary}), 1500)


CASES = {
    "Time in parts": make_time_in_parts,
    "Serial dates": make_serial_dates,
    "Trend in elapsed days": make_elapsed_trend,
    "Panel": make_panel,
    "Jittered minority": make_jitter,
    "SMOTE": make_smote,
    "Copies with neighbors": make_copies_with_neighbors,
    "Respondents with no id": make_respondents,
    "Serial number, sorted file": make_serial_number,
    "Job titles": make_job_titles,
}


def _make_series(rng: Generator) -> pd.DataFrame:
    """Return two features and a target, each with its own slowly varying component."""
    noise = rng.normal(size=(3, 1229))
    first, second, level = (np.convolve(row, np.ones(30), "valid") / 5 for row in noise)
    target = first + level + rng.normal(0, 0.3, 1200)
    return pd.DataFrame({"temp": first, "wind": second, "y": target}).round(3)


def _make_noise(rng: Generator, negative_count: int, positive_count: int) -> pd.DataFrame:
    """Return features that are independent of the target, sorted by class."""
    labels = np.repeat([0, 1], [negative_count, positive_count])
    return pd.DataFrame(rng.normal(size=(len(labels), 6))).add_prefix("x").assign(y=labels)


def _split_at(table: pd.DataFrame, row_count: int) -> Tables:
    return table[:row_count], table[row_count:]
