"""Free text, lists of tags and integer codes."""

import numpy as np
import pandas as pd
import pytest

from svmflow.data.columns import split_tags
from svmflow.data.profile import build_profile
from svmflow.errors import InputError
from svmflow.io.parsing import MAX_TEXT_LENGTH
from svmflow.monitoring.drift import ColumnComparison
from svmflow.monitoring.summary import TrainingRanges, summarize_columns

ROW_COUNT = 600
WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heath", "inlet", "juniper"]


def make_strings(words, separator, min_count, max_count, seed=0):
    generator = np.random.default_rng(seed)
    counts = generator.integers(min_count, max_count + 1, ROW_COUNT)
    return [separator.join(generator.choice(list(words), count, replace=False)) for count in counts]


def make_table(values, name="c"):
    return pd.DataFrame({name: values, "y": np.resize(["a", "b", "b"], len(values))})


SENTENCES = make_strings(WORDS, " ", 5, 9)


@pytest.mark.parametrize(
    ("values", "kind", "separator"),
    [
        (SENTENCES, "text", ""),
        (
            [
                f"{first}, {second}"
                for first, second in zip(SENTENCES, SENTENCES[::-1], strict=True)
            ],
            "text",
            "",
        ),
        (make_strings(WORDS, " ", 2, 2), "text", ""),
        (make_strings(["очень", "плохой", "товар", "не", "советую"], " ", 3, 5), "text", ""),
        (make_strings("这个产品质量很好我非常喜欢", "", 6, 12), "text", ""),
        (make_strings(WORDS, "|", 1, 4), "list", "|"),
        (make_strings(WORDS, ", ", 1, 3), "list", ","),
        ([str(text.split()) for text in make_strings(WORDS, " ", 0, 3)], "list", ","),
        (
            [f"{word}, {state}" for word in WORDS for state in ("TX", "OH", "NY")] * 20,
            "category",
            "",
        ),
        ([f"store {index % 90}" for index in range(ROW_COUNT)], "category", ""),
        (SENTENCES[:5] * 100, "category", ""),
    ],
)
def test_kind_is_inferred(load, values, kind, separator):
    (column,) = load(make_table(values)).features.columns
    assert (column.kind, column.separator[:1]) == (kind, separator)


@pytest.mark.parametrize(
    "convert",
    ["|".join, "; ".join, ",".join, list, tuple, set, lambda tags: np.array(tags, object)],
)
def test_later_list_may_have_another_separator_or_type(load, parse_as_trained, convert):
    features = load(make_table(make_strings(WORDS, "|", 1, 4))).features
    later = parse_as_trained(features, pd.DataFrame({"c": [convert(["amber", "birch"])]}))
    (key,) = later.categories[0].keys
    assert split_tags(key, later.columns[0].separator) == ["amber", "birch"]


def test_separator_within_a_training_tag_does_not_split(load):
    (column,) = load(make_table(make_strings([*WORDS, "oak, red"], "|", 1, 4))).features.columns
    assert split_tags("oak, red;amber", column.separator) == ["oak, red", "amber"]


def test_split_tags():
    assert split_tags("['red wine', \"blue\", 'red wine']", ",") == ["red wine", "blue"]
    assert split_tags("[]", ",") == []


def test_data_text_overrides_inference(load):
    table = make_table([f"AB-{index}" for index in range(ROW_COUNT)])
    assert load(table, text=["c"]).features.columns[0].kind == "text"
    with pytest.raises(InputError, match=r"data\.text lists the target"):
        load(table, text=["y"])


def test_text_length_limit(load, parse_as_trained):
    features = load(make_table([*SENTENCES, "x" * MAX_TEXT_LENGTH]).to_csv(index=False)).features
    too_long = make_table([*SENTENCES, "x" * (MAX_TEXT_LENGTH + 1)])
    with pytest.raises(InputError, match=r"line 602.*longer than 100,000 characters"):
        load(too_long.to_csv(index=False))
    with pytest.raises(InputError, match="longer than 100,000 characters"):
        parse_as_trained(features, too_long)
    assert np.isnan(load(too_long, missing_values=["invalid"]).features.values[-1, 0])


@pytest.mark.parametrize("separator", [" ", "|"])
def test_new_text_is_not_drift(load, parse_as_trained, separator):
    dataset = load(make_table(make_strings(WORDS, separator, 5, 9)))
    new = parse_as_trained(dataset.features, make_table(make_strings(WORDS, separator, 5, 9, 1)))
    (summary,) = summarize_columns(dataset.features)
    comparison = ColumnComparison(*next(new.iterate_columns()), summary, [], 1)
    assert (comparison.unseen_row_count, comparison.get_warning()) == (0, None)
    assert not comparison.measure_drift().is_significant
    assert not TrainingRanges.from_features(dataset.features).compute_excess(new).any()
    assert not any(word in repr((summary, build_profile(dataset))) for word in WORDS)


def test_integer_codes_are_distinguished_from_quantities(load):
    generator = np.random.default_rng(0)
    table = make_table(generator.choice([98001, 98125, 98199, 98040], 3000), "zipcode").assign(
        resource=generator.choice(10**6, 200)[generator.zipf(1.5, 3000) % 200],
        elevation=generator.normal(5000, 40, 3000).round(),
        price=generator.choice(np.arange(1, 200) * 500, 3000, p=generator.dirichlet([0.3] * 199)),
        income=generator.lognormal(10, 1, 3000).round(),
        lot_size=np.where(
            generator.random(3000) < 0.5,
            generator.integers(500, 560, 3000) * 10,
            generator.integers(5000, 9000, 400)[generator.zipf(1.2, 3000) % 400],
        ),
    )
    columns = load(table).features.columns
    assert {column.kind for column in columns} == {"number"}
    assert [column.name for column in columns if column.is_code] == ["zipcode", "resource"]
    assert columns[0].format_value(98125.4) == "98125"
