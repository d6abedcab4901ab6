"""Small invented tables, and model files trained on them by the pipeline's own stages."""

import contextlib
import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from svmflow.project import paths, template
from tests.projects import ROOT, Project, get_upstream_stages

FIXTURES = Path(__file__).parent / "fixtures"
_STAGES = (*get_upstream_stages("export"), "export")


def make_plant_table(row_count, seed=0, target="two"):
    """`target` is the number of classes, "two" or "four", or else "continuous"."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "height": rng.normal(50, 8, row_count).round(3),
            "light": rng.normal(0, 1, row_count).round(3),
            "soil": rng.choice(["clay", "loam", "sand"], row_count),
            "watered": rng.choice(["no", "yes"], row_count),
            "noise": rng.uniform(1, 9, row_count).round(2),
        }
    )
    growth = (table.height - 50) / 8 + table.light * np.where(table.watered == "yes", 1.5, -0.5)
    growth += (table.soil == "loam") + rng.normal(0, 0.4, row_count)
    table.loc[rng.random(row_count) < 0.05, "noise"] = np.nan
    targets = {
        "two": np.where(growth > 0.8, "tall", "usual"),  # The positive class sorts first.
        "four": np.array(["a", "B", "c", "D"])[np.digitize(growth, [-0.8, 0.3, 1.4])],
        "continuous": (300 + 40 * growth).round(2),
    }
    return table.assign(y=targets[target])


def train_model_file(directory, table, **params):
    """Return the model file's path. A double underscore in a parameter's name stands for a dot."""
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / paths.PARAMS, directory)
    table.to_csv(directory / "table.csv", index=False)
    values = {"data.path": "table.csv", "data.target": "y", "sigma": 2, "cv.folds": 3}
    values |= {name.replace("__", "."): value for name, value in params.items()}
    if table[values["data.target"]].dtype.kind == "f":
        values = {"task": "regression", "tune.metric": "rmse"} | values
    template.set_params(directory, values)
    with contextlib.redirect_stdout(io.StringIO()):
        Project(directory).call(*_STAGES)
    return directory / paths.MODEL


def write_csv(table, path):
    table.to_csv(path, index=False)
    return path


def make_commuter_table(day_count):
    """`y` rises by 0.002 a day, peaks in mid-July, and is 15 lower at weekends."""
    rng, days = np.random.default_rng(0), pd.date_range("2020", periods=day_count)
    table = pd.DataFrame({"day": days, "x": rng.normal(size=day_count)})
    season = 3 * np.cos(2 * np.pi * (days.day_of_year - 197) / 365.25)
    signal = 0.002 * np.arange(day_count) + season - 15 * (days.day_of_week >= 5)
    return table.assign(y=30 + signal + table.x + rng.normal(0, 0.5, day_count))


def make_review_table(row_count, target="two"):
    """`y` rises with the word "zorbish" and the tag "<b>vip</b>", and falls with "quaggly"."""
    rng = np.random.default_rng(0)
    filler_words = ["".join(letters) for letters in rng.choice(list("dfkmnptvw"), (150, 6))]
    sentiment, is_vip = rng.integers(-1, 2, row_count), rng.random(row_count) < 0.3
    reviews = [
        " ".join(rng.permutation([*rng.choice(filler_words, 7), keyword]))
        for keyword in np.array(["quaggly", "middlin", "zorbish"])[sentiment + 1]
    ]
    tags = [
        "|".join([*rng.choice(filler_words[:12], 2, replace=False), tag])
        for tag in np.where(is_vip, "<b>vip</b>", "basictier")
    ]
    rating = sentiment + 1.0 * is_vip + rng.normal(0, 0.1, row_count)
    targets = {
        "two": np.where(rating > 0.5, "yes", "no"),
        "three": np.array(["low", "medium", "top"])[sentiment + 1],
        "continuous": (50 + 10 * rating).round(2),
    }
    return pd.DataFrame({"review": reviews, "tags": tags, "y": targets[target]})


def make_store_table(row_count, target="continuous", seed=0):
    """A trend, a category with missing values, integer codes, and an interaction."""
    rng = np.random.default_rng(seed)
    region, branch = rng.integers(0, 6, row_count), rng.integers(0, 20, row_count)
    table = pd.DataFrame(
        {
            "area": rng.uniform(20, 200, row_count).round(1),
            "age": rng.normal(10, 3, row_count).round(2),
            "region": np.array(["north", "south", "east", "west", "<b>$x$</b>", None])[region],
            "branch": 100 + 7 * branch,
            "open": rng.choice(["no", "yes"], row_count),
        }
    )
    sales = table.area / 40 + np.cos(2.0 * region) + 2 * np.cos(2.5 * branch)
    sales += np.where(table.open == "yes", 1, -1) * np.sin(table.age / 2)
    sales += rng.normal(0, 0.3, row_count)
    table.loc[rng.random(row_count) < 0.05, "age"] = np.nan
    targets = {
        "two": np.where(sales > 3, "yes", "no"),
        "four": np.array(["a", "b", "c", "d"])[np.digitize(sales, [1.2, 2.8, 4.2])],
        "continuous": (500 + 50 * sales).round(2),
    }
    return table.assign(y=targets[target])


def add_correlated_columns(table):
    """Add columns that contrasts link with those of `make_store_table`: three, and two."""
    noise = np.random.default_rng(1).normal(size=(3, len(table)))
    return table.assign(
        rent=(table.area + 15 * noise[0]).round(1),
        distance=(300 - table.area + 15 * noise[1]).round(1),
        lease=(table.age + noise[2]).round(2),
    )
