"""Synthetic tables, each with one kind of dependence between rows, or only its appearance."""

import numpy as np
import pandas as pd

from benchmarks import split_cases
from benchmarks.table_loading import load_table
from svmflow.config import SplitConfig
from svmflow.splitting.holdout import split_dataset


def load_frame(directory, table, group="auto", time="auto", test=None, **options):
    table.to_csv(directory / "table.csv", index=False)
    if test is not None:
        test.to_csv(directory / "test.csv", index=False)
        options["test_path"] = directory / "test.csv"
    return load_table(directory / "table.csv", "y", task="auto", group=group, time=time, **options)


def split_table(directory, table, group="auto", time="auto", seed=0, **options):
    settings = SplitConfig(group=group, time=time)
    return split_dataset(load_frame(directory, table, group, time, **options), settings, 0.3, seed)


def get_feature_names(dataset):
    return [column.name for column in dataset.features.columns]


def make_words(count):
    return np.array(
        ["abcdefghij"[n % 10] + "klmnopqrst"[n // 10] * (2 + n % 3) for n in range(count)]
    )


def make_dates(offsets, start="2023-01-01"):
    return pd.Timestamp(start) + pd.to_timedelta(offsets, "D")


def make_independent(rng, row_count=600):
    a, b = rng.normal(size=(2, row_count)).round(4)
    return pd.DataFrame({"a": a, "b": b, "y": a + rng.normal(size=row_count) > 0})


def make_effect(rng, name, values, effect, regression=False):
    table = make_independent(rng, len(values))
    score = table.a + effect + rng.normal(size=len(table)) / 2
    return table.assign(y=score.round(3) if regression else score > 0, **{name: values})


def make_groups(
    rng, name="k", label="P{:03}".format, count=60, size=8, regression=False, attributes=False
):
    """With `attributes`, the features identify a group. Without, the target nearly does."""
    groups = rng.permutation(np.repeat(np.arange(count), size))
    effect = rng.normal(size=count)[groups] * (1.5 if attributes else 8)
    table = make_effect(rng, name, [label(n) for n in groups], effect, regression)
    if attributes:
        table["b"] += 2 * rng.normal(size=count)[groups]
        table["height"] = rng.integers(150, 200, count)[groups]
    return table


def make_category(rng, name, categories, row_count=1200):
    indices = rng.integers(len(categories), size=row_count)
    effect = rng.normal(size=len(categories))[indices]
    return make_effect(rng, name, np.asarray(categories)[indices], effect)


def make_breeds(rng):
    table = make_groups(rng, label=make_words(60).__getitem__, attributes=True)
    return table.assign(coat=table.k.str[0], lifespan=table.height % 7, litter=table.height % 5)


def make_quantity(rng, name):
    values = rng.integers(18, 80, 600)
    table = make_effect(rng, name, values, (values - 50) / 3)
    return table.assign(band=values // 10 * 10).sort_values(name)


def make_birth_dates(rng, name):
    offsets = np.sort(rng.integers(0, 20_000, 800))
    return make_effect(rng, name, make_dates(offsets, "1945-01-01"), offsets / 4000 - 2.5)


def make_series(rng, name="at", to_time=lambda n: make_dates(n / 24), regression=False):
    level = np.convolve(rng.normal(size=720 + 11), np.ones(12) / 2, "valid")
    return make_effect(rng, name, to_time(np.arange(720)), level, regression)


def make_random_walk(rng):
    level = rng.normal(size=720).cumsum()
    return make_effect(rng, "k", rng.random(720).cumsum().round(3), level, regression=True)


def make_drift(rng, name, span=400):
    offsets = np.sort(rng.integers(0, span, 800))
    return make_effect(rng, name, make_dates(offsets), 3 * offsets / span - 1.5)


def make_reversal(rng):
    table = make_independent(rng).assign(at=make_dates(np.arange(600)))
    return table.assign(y=table.y ^ (table.index >= 300))


def make_parts(rng, **formats):
    """Return a daily series with its date in columns of these formats, and its time."""
    table = make_series(rng, to_time=make_dates)
    parts = {name: table["at"].dt.strftime(code) for name, code in formats.items()}
    return table.assign(**parts).drop(columns="at")


def make_panel(rng):
    table = make_groups(rng, count=30, size=40, regression=True)
    visits = table.groupby("k").cumcount()
    return table.assign(at=make_dates(7 * visits), y=table.y + visits / 4)


def make_discrete(rng, column_count, value_count, row_count):
    table = pd.DataFrame(rng.integers(value_count, size=(row_count, column_count))).add_prefix("c")
    return table.assign(y=table.c0 + table.c1 >= value_count)


def make_factorial(rng):
    table = pd.MultiIndex.from_product([range(4)] * 3 + [range(3)] * 3).to_frame(index=False)
    return table.add_prefix("c").assign(y=table.sum(axis=1) + rng.normal(size=len(table)) > 7)


def make_clusters(rng):
    clusters = rng.integers(40, size=800)
    X = rng.normal(size=(40, 4))[clusters] + rng.normal(0, 0.4, (800, 4))
    return pd.DataFrame(X).add_prefix("c").assign(y=clusters % 2 == 0)


def make_survey(rng):
    table = pd.DataFrame({"age": rng.integers(18, 70, 600), "visits": rng.poisson(6, 600)})
    return table.assign(town=rng.choice(make_words(8), 600), y=rng.random(600) < 0.3)


def oversample(rng, table):
    minority = table[table.y].head(len(table) // 10)
    copies = minority.iloc[rng.integers(len(minority), size=5 * len(minority))]
    return pd.concat([table[~table.y], minority, copies], ignore_index=True)


def make_jittered(rng, copy_count, noise, regression=False):
    """Return noisy copies of rows, whose index is that of the original."""
    table = pd.DataFrame(rng.normal(size=(200, 5))).add_prefix("c")
    targets = rng.normal(size=200).round(3) if regression else rng.random(200) < 0.5
    table = pd.concat([table] * copy_count)
    return (table + rng.normal(0, noise, table.shape)).assign(y=np.tile(targets, copy_count))


def shuffle(table):
    return table.sample(frac=1, random_state=0)


GROUPED = {
    "codes": make_groups,
    "numbers": lambda rng: make_groups(rng, label=int, regression=True),
    "long numbers": lambda rng: make_groups(rng, label=lambda n: 10**8 + 7919 * n, attributes=True),
    "hashes": lambda rng: make_groups(
        rng, label=lambda n: f"{n * 2654435761 % 2**32:08x}", attributes=True
    ),
    "large groups": lambda rng: make_groups(rng, label=int, count=30, size=70, attributes=True),
    "pairs": lambda rng: make_groups(rng, count=300, size=2),
    "few machines": lambda rng: make_groups(rng, "machine", count=8, size=60, regression=True),
    "mostly single": lambda rng: pd.concat(
        [
            make_groups(rng, count=60, size=2),
            make_groups(rng, label="P9{:03}".format, count=800, size=1),
        ]
    ),
}
PREDICTIVE_CATEGORIES = {
    "words": lambda rng: make_groups(rng, label=make_words(60).__getitem__),
    "breeds": make_breeds,
    "job titles": lambda rng: split_cases.make_job_titles(rng)[0].rename(columns={"title": "k"}),
}
# Each table is in time order, which the tests also shuffle.
SERIES = {
    "hours": make_series,
    "uneven": lambda rng: make_series(
        rng, to_time=lambda n: make_dates(rng.random(len(n)).cumsum()).round("s")
    ),
    "unix": lambda rng: make_series(rng, "k", lambda n: 1_700_000_000 + 3600 * n),
    "steps": lambda rng: make_series(rng, "t", lambda n: n, regression=True),
    "unnamed steps": lambda rng: make_series(rng, "k", lambda n: n),
    "serial dates": lambda rng: make_series(rng, "k", lambda n: 44197 + n),
    "fractional years": lambda rng: make_series(rng, "k", lambda n: (1950 + n / 12).round(3)),
    "elapsed seconds": lambda rng: make_random_walk(rng).rename(columns={"k": "elapsed_s"}),
    "month and year": lambda rng: make_series(
        rng, to_time=lambda n: [f"{m % 12 + 1:02}/{2015 + m // 12}" for m in n // 10]
    ),
    "parts": lambda rng: make_parts(rng, dia="%-d", mes="%-m", ano="%Y"),
    "month names": lambda rng: make_parts(rng, p="%Y", q="%b", r="%-d"),
    "day of year": lambda rng: make_parts(rng, p="%Y", q="%-j"),
    "drift": lambda rng: make_drift(rng, "order_date"),
    "changing relation": make_reversal,
}
# Rows with one index are duplicates.
DUPLICATED = {
    "twice": lambda rng: pd.concat([make_groups(rng, size=1, count=200, regression=True)] * 2),
    "bootstrap": lambda rng: make_independent(rng).sample(frac=1, replace=True, random_state=0),
    "copies with neighbors": lambda rng: split_cases.make_copies_with_neighbors(rng)[0],
    "jittered minority": lambda rng: split_cases.make_jitter(rng)[0],
    "jittered pairs": lambda rng: make_jittered(rng, 2, 0.02),
    "jittered regression": lambda rng: make_jittered(rng, 5, 0.03, regression=True),
}
OVERSAMPLED = {
    "continuous": lambda rng: oversample(rng, make_independent(rng)),
    "survey": lambda rng: oversample(rng, make_survey(rng)),
    "one fine column": lambda rng: oversample(rng, make_independent(rng).eval("b = b > 0")),
}
INDEPENDENT = {
    "regions": lambda rng: make_category(rng, "region", [f"R{n:02}" for n in range(50)]),
    "unnamed category": lambda rng: make_category(rng, "k", make_words(40)),
    "coded category": lambda rng: make_category(rng, "k", [f"L{n}" for n in range(20)]),
    "numbered category": lambda rng: make_category(rng, "store_id", range(25)),
    "postcodes": lambda rng: make_category(rng, "zip", range(98001, 98081)),
    "hierarchy": lambda rng: make_category(rng, "k", make_words(40)).assign(
        parent=lambda table: table.k.str[0]
    ),
    "school subjects": lambda rng: make_category(rng, "subject", make_words(9)),
    "quantity": lambda rng: make_quantity(rng, "k"),
    "temperature sweep": lambda rng: make_effect(
        rng, "kelvin", np.arange(20, 320) + 0.5, np.linspace(-9, 9, 300)
    ),
    "irrelevant id": lambda rng: make_independent(rng).assign(user_id=rng.integers(100, size=600)),
    "birth date": lambda rng: make_birth_dates(rng, "k"),
    "hire date": lambda rng: make_drift(rng, "hire_date", 3000),
    "sorted by class": lambda rng: make_independent(rng).sort_values("y").assign(n=range(600)),
    "sorted by a feature": lambda rng: make_independent(rng).sort_values("a"),
    "irrelevant date": lambda rng: make_independent(rng).assign(date=make_dates(np.arange(600))),
    "sorted by month": lambda rng: make_category(rng, "month", range(1, 13)).sort_values("month"),
    "three binary": lambda rng: make_discrete(rng, 3, 2, 300),
    "ten binary": lambda rng: make_discrete(rng, 10, 2, 1000),
    "ratings": lambda rng: make_discrete(rng, 5, 5, 2000).eval("total = c0 + c1 + c2 + c3 + c4"),
    "one-hot": lambda rng: pd.get_dummies(make_discrete(rng, 2, 20, 900), columns=["c0", "c1"]),
    "rounded": lambda rng: make_independent(rng, 2000).round(1),
    "factorial design": make_factorial,
    "clusters": make_clusters,
    "survey": make_survey,
}
