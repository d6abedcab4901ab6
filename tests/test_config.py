import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from svmflow.config import get_builtin_defaults, load_config
from svmflow.errors import InputError
from svmflow.model_selection.results import ModelConfig

RELEASED = Path(__file__).parent / "fixtures/params_format_1.yaml"
TEXT = RELEASED.read_text()


def load_edited_config(directory, old, new):
    assert old in TEXT
    (directory / "params.yaml").write_text(TEXT.replace(old, new, 1))
    return load_config(directory / "params.yaml")


def test_params_of_version_0_2_still_open():
    config = load_config(RELEASED.with_name("params_format_2.yaml"))
    assert ModelConfig.from_config(config, 2) == ModelConfig(
        "robust", "learned", "laplace", "squared_hinge"
    )
    assert (config.sigma, config.cv.folds, config.data.target) == (8, 3, "y")


def test_first_released_file_still_opens():
    params = load_config(RELEASED)
    assert ModelConfig.from_config(params, 2) == ModelConfig()
    assert (params.C, params.pca, params.class_weight, params.tune.C) == (
        1,
        None,
        None,
        [0.1, 1, 10, 100],
    )


def test_values_are_normalized(tmp_path):
    assert load_edited_config(tmp_path, "sigma: 1.0", "sigma: 1e-05").sigma == 1e-5
    assert load_edited_config(tmp_path, "positive: auto", "positive: no").data.positive == "no"
    assert (
        load_edited_config(tmp_path, "class_weight: none", "class_weight: Balanced").class_weight
        == "balanced"
    )
    assert load_edited_config(tmp_path, "pca: none", "pca: null").pca is None
    assert load_edited_config(tmp_path, "drop: []", "drop: age").data.drop == ["age"]
    assert load_edited_config(tmp_path, "[0.1, 0.5, 1, 2, 5, 10, 20]", "Auto").tune.sigma == "auto"
    assert (
        load_edited_config(tmp_path, "pca:", "column_weights: null\npca:").column_weights == "none"
    )


def test_features_are_one_parameter(tmp_path):
    assert load_edited_config(tmp_path, "pca:", "features:\npca:").features == {}
    config = load_edited_config(tmp_path, "pca:", "features:\n  a.b: x / y\npca:")
    assert config.get_model_params()["features"] == {"a.b": "x / y"}
    assert config.with_params(config.to_params()) == config
    assert list(config.with_params({"features.c": "x"}).features) == ["a.b", "c"]
    assert config.with_params(get_builtin_defaults()).features == {}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sigma: 1.0", "sigma: 0", "sigma must be a number above 0"),
        ("C: 1.0", "C: -1", "C must be a number above 0"),
        ("C: 1.0", "C: nan", "C must be a number above 0"),
        ("test_size: 0.3", "test_size: 1.5", "test_size must be a number above 0 and below 1"),
        ("sigma: 1.0", "sigam: 1.0", '"sigam" is not a parameter. The nearest: "sigma"'),
        ("sigma: 1.0", "sigma:\xa01.0", "line 2: YAML does not read the no-break space"),
        ("sigma: 1.0", "sigma\xa0: 1.0", "line 2: YAML does not read the no-break space"),
        ("  folds: 5", "\u3000folds: 5", "YAML does not read the ideographic space"),
        ("folds: 5", "fold: 5", '"cv.fold" is not a parameter. The nearest: "folds"'),
        ("folds: 5", "folds: 1", "cv.folds must be 0, or a whole number from 2"),
        ("pca: none", "pca: 0", "pca must be none, or a whole number"),
        ("[0.1, 1, 10, 100]", "[1, x]", "tune.C must be a list"),
        ("[0.1, 0.5, 1, 2, 5, 10, 20]", "wide", "tune.sigma must be auto, or a list"),
        ("pca:", "scaling: rank\npca:", 'scaling must be standard or robust, not "rank"'),
        ("pca:", "features: [x]\npca:", "features must be a mapping"),
        ("pca:", "features: {a: [x]}\npca:", "features must be a mapping"),
        ("seed: 42", "", "seed is missing"),
        ("seed: 42", "seed: 42: 1", "line 4"),
        ("seed: 42", r'"\ud800": 42', "line 4.*half a character"),
        ("seed: 42", r'threshold: "\ud800"', "line 4.*half a character"),
    ],
)
def test_invalid_value_error_is_one_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message) as caught:
        load_edited_config(tmp_path, old, new)
    assert "\n" not in str(caught.value)


@given(start=st.integers(0, len(TEXT) - 5), patch=st.text("[]{}:,-?&*!|#'\"\n 0.e", max_size=5))
def test_corrupted_file_loads_or_raises_input_error(tmp_path_factory, start, patch):
    with contextlib.suppress(InputError):
        assert (
            load_edited_config(
                tmp_path_factory.getbasetemp(), TEXT[: start + 3], TEXT[:start] + patch
            ).sigma
            > 0
        )
