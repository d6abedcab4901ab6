import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from svmflow import workflow
from svmflow.config import DEFAULT_CONFIG
from svmflow.data.dataset import Categories
from svmflow.errors import InputError
from svmflow.io.columnar import read_frame
from svmflow.model import schema
from svmflow.model.files import MIGRATIONS, read_model, write_model
from svmflow.model.inference import InferenceData
from svmflow.preprocessing import vocabulary
from svmflow.preprocessing.encoding import Encoder
from svmflow.preprocessing.fitting import fit_preprocessor
from svmflow.preprocessing.vocabulary import TokenCache, Vocabulary, split_into_words
from svmflow.utils.storage import load_record, save_record
from tests.preprocessing.test_preprocessing import make_column

REGRESSION = {"task": "regression", "tune.metric": "rmse"}
ENHANCED = {"scaling": "robust", "column_weights": "learned", "kernel": "laplace"}
WORDS = [first + second for first in ("ka", "lom", "ne", "rus", "ti") for second in "aeioumns"]


def build_dataset(frame, **params):
    task = REGRESSION if frame.y.dtype.kind == "f" else {}
    config = DEFAULT_CONFIG.with_params({"data.target": "y", "cv.folds": 0} | task | params)
    return workflow.build_dataset(read_frame(frame, []), config), config


def fit_model(frame, **params):
    return workflow.fit_model(*build_dataset(frame, **params))[0]


def parse_features(model, frame):
    return InferenceData.from_cells(model, read_frame(frame, [])).get_features()


def make_review_table(row_count, seed=0):
    """The target depends on one word, one tag, the weekend, a missing value and a number."""
    rng = np.random.default_rng(seed)
    has_word, has_tag, is_missing = rng.random((3, row_count)) < 0.4
    words, tags = rng.choice(WORDS, (row_count, 8)), rng.choice(WORDS[:9], (row_count, 2))
    frame = pd.DataFrame(
        {
            "review": [
                " ".join([*row, *["superb"] * int(flag)])
                for row, flag in zip(words, has_word, strict=True)
            ],
            "tags": [
                "|".join([*row, *["gold"] * int(flag)])
                for row, flag in zip(tags, has_tag, strict=True)
            ],
            "day": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(90, size=row_count), "D"),
            "age": np.where(is_missing, np.nan, rng.normal(size=row_count)),
            "size": rng.normal(size=row_count),
        }
    )
    effects = 1.0 * has_word + has_tag + is_missing + (frame.day.dt.day_of_week >= 5)
    return frame.assign(y=effects + frame["size"] + rng.normal(0, 0.05, row_count))


@pytest.mark.parametrize(
    ("analyzer", "options"),
    [
        ("words", {"ngram_range": (1, 2)}),
        ("characters", {"analyzer": "char_wb", "ngram_range": (3, 5)}),
    ],
)
def test_tf_idf_matches_scikit_learn(analyzer, options):
    rng = np.random.default_rng(0)
    strings = [*(" ".join(rng.choice(WORDS, 6)) for _ in range(40)), ""]
    string_indices, new_strings = rng.integers(41, size=60), ["", "kaa kaa lomas", "zzz", ""]
    fitted = Vocabulary.fit(0, analyzer, strings, string_indices, 0.5)
    reference = TfidfVectorizer(min_df=2, sublinear_tf=True, **options)
    reference.fit([strings[index] for index in string_indices])
    assert fitted.tokens == list(reference.get_feature_names_out())
    for texts in strings, new_strings:
        actual = fitted.transform(texts, np.arange(len(texts))).toarray()
        np.testing.assert_allclose(actual, 0.5 * reference.transform(texts).toarray())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Straße, CAFE\u0301!", ["strasse", "café"]),
        ("हिन्दी भाषा", ["हिन्दी", "भाषा"]),
        ("很好吃。ok", ["很", "好", "吃", "ok"]),
        ("win $100👍", ["win", "$", "100", "👍"]),
    ],
)
def test_words_are_split_in_any_script(text, expected):
    assert split_into_words(text) == expected


def test_vocabulary_limit_retains_most_frequent_tokens(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_TOKENS", 2)
    fitted = Vocabulary.fit(0, "words", list("abcd"), np.repeat(range(4), [2, 9, 3, 5]), 1)
    assert fitted.tokens == ["b", "d"]


def test_vocabulary_excludes_rows_outside_the_fold():
    frame = make_review_table(100)
    frame.loc[90:, "review"] += " zebra"
    dataset, config = build_dataset(frame)
    assert "zebra" in fit_preprocessor(dataset, config).linear.vocabularies[0].tokens
    fold_preprocessor = fit_preprocessor(dataset.take(np.arange(90)), config)
    assert not any("zebra" in item.tokens for item in fold_preprocessor.linear.vocabularies)


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (make_column("number", [1, 3, np.nan]), [[1, 0], [3, 0], [2, 1]]),
        (make_column("binary", [0, 1, 1, np.nan], "fm"), [[0, 0], [1, 0], [1, 0], [1, 1]]),
        (make_column("number", [1, 3]), [[1], [3]]),
    ],
)
def test_missing_indicator(features, expected):
    encoded = Encoder.fit(features, missing_indicator=True).transform(features)
    np.testing.assert_array_equal(encoded, expected)


def test_cycles_match_the_calendar():
    times = pd.date_range("1969-03-01", periods=3000, freq="7h")
    features = make_column("date", (times - pd.Timestamp(0)) / pd.Timedelta(days=1))
    encoded = Encoder.fit(features).transform(features)
    # Day 0 is a Thursday. Leap years shift the time of year by up to a day.
    turns = times.hour / 24, (times.day_of_week - 3) / 7, (times.day_of_year - 0.5) / 365.25
    for index, tolerance in enumerate((1e-9, 1e-9, 0.03)):
        angles = 2 * np.pi * np.array(turns[index])
        actual = encoded[:, 2 * index + 1 : 2 * index + 3].T
        np.testing.assert_allclose(actual, [np.sin(angles), np.cos(angles)], atol=tolerance)


def test_only_significant_cycles_are_encoded():
    rng, times = np.random.default_rng(0), pd.date_range("2024", periods=1000, freq="h")
    y = np.arange(1000) / 10 + (times.hour < 6) + rng.normal(size=1000)
    preprocessor = fit_preprocessor(*build_dataset(pd.DataFrame({"at": times, "y": y})))
    assert preprocessor.encoder.column_encoders[0].cycles == ["hour"]


@pytest.mark.parametrize("format_code", ["c{}".format, int])
def test_every_category_has_its_own_effect(format_code):
    rng = np.random.default_rng(0)
    indices, effects = rng.permutation(900) % 300, rng.normal(size=300)
    frame = pd.DataFrame({"k": map(format_code, indices), "y": effects[indices]})
    model = fit_model(frame, C=30, **{"data.numeric": ["k"]} if format_code is int else {})
    assert np.abs(model.predict(parse_features(model, frame)) - frame.y).max() < 0.15


def test_smooth_integer_column_is_not_a_code():
    rng = np.random.default_rng(0)
    ages = rng.integers(18, 80, 900)
    frame = pd.DataFrame({"age": ages, "y": np.sin(ages / 9) + rng.normal(0, 0.3, 900)})
    assert fit_preprocessor(*build_dataset(frame)).linear.width == 0


@pytest.mark.parametrize("params", [{"sigma": 3}, ENHANCED, {"sigma": 3, "pca": 2}])
def test_linear_term_extrapolates_only_linear_effects(params):
    rng = np.random.default_rng(0)
    size, dose = rng.uniform(50, 150, 400), rng.normal(size=400)
    y = 2 * size + 10 * np.tanh(4 * dose) + rng.normal(size=400)
    model = fit_model(
        pd.DataFrame({"size": size, "dose": dose, "y": y}), linear_term=True, **params
    )
    assert [trend.column_index for trend in model.preprocessor.linear.trends] == [0]
    features = parse_features(model, pd.DataFrame({"size": [290], "dose": [0.0]}))
    assert model.predict(features) == pytest.approx([580], rel=0.05)
    assert model.is_out_of_range(features).all()


@pytest.mark.parametrize(
    "params", [{"sigma": 2}, ENHANCED | {"sigma": 16}, {"sigma": 2, "pca": 12}]
)
def test_saved_model_uses_every_kind_of_column(tmp_path, params):
    params = params | {"C": 10, "missing_indicator": True, "linear_term": True, "cv.folds": 3}
    model, test = fit_model(make_review_table(400), **params), make_review_table(200, seed=1)
    write_model(tmp_path / "model.npz", model)
    loaded = read_model(tmp_path / "model.npz")
    features = parse_features(loaded, test)
    predicted = loaded.predict(features)
    np.testing.assert_array_equal(predicted, model.predict(features))
    # Omitting any one of the effects would leave an RMSE above 0.45.
    assert np.sqrt(np.mean((predicted - test.y) ** 2)) < 0.3
    assert loaded.predict_interval(features).contains(test.y).mean() > 0.8
    assert loaded.is_out_of_range(features).mean() < 0.1
    assert loaded.predict(features.take(slice(7, 8))) == predicted[7]
    assert np.isfinite(loaded.predict(replace(features, values=features.values * np.nan))).all()


def test_inconsistent_linear_block_is_rejected(tmp_path):
    path = tmp_path / "model.npz"
    write_model(path, fit_model(make_review_table(400), linear_term=True))
    stored = load_record(path, schema.StoredModel, MIGRATIONS)
    preprocessor, out_of_bounds = stored.preprocessor, stored.vectors.copy()
    first, *others = preprocessor.vocabularies
    out_of_bounds.indices[-1] = out_of_bounds.shape[1]
    changes = [
        {"vocabularies": others},
        {"vocabularies": [replace(first, column_index=5), *others]},
        {"vocabularies": [replace(first, idf=first.idf[1:]), *others]},
        {"trends": [replace(preprocessor.trends[0], column_index=0)]},
    ]
    for broken in (
        replace(stored, vectors=out_of_bounds),
        replace(stored, training=replace(stored.training, linear_means=None)),
        *(replace(stored, preprocessor=replace(preprocessor, **change)) for change in changes),
    ):
        save_record(path, broken, schema.FORMAT)
        with pytest.raises(InputError, match="damaged"):
            read_model(path)


@pytest.mark.parametrize("analyzer", ["words", "characters"])
def test_token_cache_changes_no_feature(analyzer):
    rng, cache = np.random.default_rng(0), TokenCache()
    strings = [" ".join(f"w{word}" for word in row) for row in rng.integers(0, 90, (60, 5))]
    for subset in strings[:20], strings[10:35], [], strings[30:55], strings[5:], strings[:1]:
        indices = np.arange(len(subset))
        expected = Vocabulary.fit(0, analyzer, subset, indices, 1)
        actual = Vocabulary.fit(0, analyzer, subset, indices, 1, cache)
        assert actual.tokens == expected.tokens
        difference = actual.transform(subset, indices, cache) - expected.transform(subset, indices)
        assert difference.nnz == 0


def test_token_cache_is_shared_by_folds_and_bounded_over_batches():
    strings, categories = [f"row {index}" for index in range(100)], Categories()
    cache = TokenCache.from_categories(categories)
    for start in range(0, 100, 10):
        counts, _ = cache.count_tokens("words", strings[start : start + 10])
        assert counts.matrix.shape[0] <= 20
    cache.count_tokens("words", strings[:80])
    counts, _ = cache.count_tokens("words", strings[80:])
    assert TokenCache.from_categories(categories).count_tokens("words", strings[20:])[0] is counts
    reference = weakref.ref(cache)
    del cache, categories
    assert reference() is None
