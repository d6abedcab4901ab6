"""The user's features: expressions over columns, from params.yaml to the model file."""

import math
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from svmflow import workflow
from svmflow.cli.predict import predict
from svmflow.config import DEFAULT_CONFIG
from svmflow.data.columns import ColumnSchema
from svmflow.data.dataset import Categories
from svmflow.errors import InputError
from svmflow.io.columnar import read_frame
from svmflow.io.expressions import parse_expression
from svmflow.io.loading import build_dataset, load_dataset
from svmflow.model.files import read_model, write_model
from svmflow.model.inference import read_rows

NAN = math.nan
TABLE = pd.DataFrame(
    {
        "a": [4, -3, 0, None],
        "floor m²": [2.0, 0.0, 5.0, 1.0],
        "city": ["Oslo", "ROME", "Nome", None],
        "member": ["yes", "no", "no", "no"],
        "sold": ["2024-02-29 23:59:00", "1969-12-31 07:00:00", "2023-01-01 00:00:00", None],
        "copy": ["p", "q", "p", "q"],
        "y": ["u", "v", "u", "v"],
    }
)


def compute_feature(expression, name="new"):
    config = DEFAULT_CONFIG.with_params({"data.target": "y", "features": {name: expression}})
    return build_dataset(read_frame(TABLE, []), config).features.values[:, -1]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("A / `floor m²`", [2, NAN, 0, NAN]),
        ('column("floor m²") - 1', [1, -1, 4, 0]),
        ("log(a)", [math.log(4), NAN, NAN, NAN]),
        ("a ** 2 + a ** 0", [17, 10, 1, NAN]),
        ("a ** 0.5", [2, NAN, 0, NAN]),
        ("a ** -1", [0.25, -1 / 3, NAN, NAN]),
        ("a ** 9 ** 2 ** 2 if a else 1", [NAN, NAN, 1, NAN]),
        ("-1 < a <= 4", [1, 0, 1, NAN]),
        ("a > 0 or not member", [1, 1, 1, 1]),
        ("a > 0 and member", [1, 0, 0, 0]),
        ("coalesce(a, 7) + is_missing(city)", [4, -3, 0, 8]),
        ('city == "rome"', [0, 1, 0, NAN]),
        ('city not in ["Oslo", "Nome"]', [0, 1, 0, NAN]),
        ('member != "true"', [0, 1, 1, 1]),
        ("a in (0, -3)", [0, 1, 1, NAN]),
        ('contains(city, "OME") * length(city)', [0, 4, 4, NAN]),
        ("year(sold) * 10000 + month(sold) * 100 + day(sold)", [20240229, 19691231, 20230101, NAN]),
        ("hour(sold) * 100 + minute(sold)", [2359, 700, 0, NAN]),
        ("weekday(sold) * 1000 + day_of_year(sold)", [3060, 2365, 6001, NAN]),
        ('floor(sold - date("2023-01-01"))', [424, -19359, 0, NAN]),
    ],
)
def test_expression_values(expression, expected):
    np.testing.assert_allclose(compute_feature(expression), expected, rtol=1e-15)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("__import__('os')", "is not a function"),
        ("a.real", "not allowed"),
        ("a[0]", "not allowed"),
        ("(lambda: a)()", "not allowed"),
        ("[x for x in a]", "not allowed"),
        ("f'{a}'", "not allowed"),
        ("log(x=a)", "not allowed"),
        ("max(*a)", "not allowed"),
        ("a ^ 2", "not allowed"),
        ("a + 'x'", "expected a number"),
        ("a + 1e999", "expected a number"),
        ("floor area", "backticks"),
        ("a\0", "not a valid expression"),
        ("(" * 900 + "a" + ")" * 900, "not a valid expression"),
        ("-" * 1500 + "a", "100 nested operations"),
        ("a + " * 10**5 + "a", "2,000 characters"),
        ("1 + 2", "uses no column"),
        ("cty", 'no column "cty".*"city"'),
        ("city + 1", "holds no numbers"),
        ("year(a)", r"year\(date_column\)"),
        ("log(a, 2)", r"log\(x\)"),
        ('sold > date("2023-13-01")', "Write date"),
        ("a / 0", "missing in every row"),
        ("Y == 'u'", "the target, so using it is data leakage"),
        ("copy == 'p'", "a copy of the target"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_expression_is_an_error(expression, message):
    with pytest.raises(InputError, match=f'features, "new": .*{message}') as error:
        compute_feature(expression)
    assert error.value.parameter == "features"


def test_feature_name_must_be_new():
    with pytest.raises(InputError, match="a column has this name"):
        compute_feature("a + 1", "City")


def generate_expression(generator, depth):
    if not depth:
        return generator.choice(["a", "b", "a", "b", "2", "0.5", "0"])
    templates = [
        *(f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "/", "//", "%", "<", "==")),
        *("-{}", "abs({})", "sqrt({})", "floor({})", "min({}, {})", "max({}, {})"),
        *("({} if {} else {})", "(not {})"),
    ]
    operands = (generate_expression(generator, generator.randrange(depth)) for _ in range(3))
    return generator.choice(templates).format(*operands)


def test_random_expressions_agree_with_python():
    generator = random.Random(0)
    rows = [(generator.randint(-4, 4) / 2, generator.uniform(-9, 9)) for _ in range(12)]
    columns = {
        name: (ColumnSchema(name, "number"), Categories(), values)
        for name, values in zip("ab", np.array(rows).T, strict=True)
    }
    for _ in range(400):
        text = f"a + {generate_expression(generator, 4)}"
        code, actual = compile(text, "", "eval"), parse_expression("new", text).evaluate(columns)
        for (a, b), value in zip(rows, actual, strict=True):
            try:
                expected = eval(code, {"sqrt": math.sqrt, "floor": math.floor, "a": a, "b": b})
            except ZeroDivisionError, ValueError:
                expected = NAN
            np.testing.assert_equal(value, expected + 0.0, text)


def test_random_tokens_give_values_or_an_input_error():
    generator, valid_count = random.Random(1), 0
    tokens = [*"aaaa()+-*,.[]`'\"1\\\n:", " in ", " if ", " else ", "==", "min(", "year(", "None"]
    column = ColumnSchema("a", "number"), Categories(), np.array([0.0, 2.0, NAN])
    for _ in range(3000):
        text = "".join(generator.choices(tokens, k=generator.randint(1, 6)))
        try:
            expression = parse_expression("new", text)
            values = expression.evaluate(dict.fromkeys(expression.column_names, column))
        except InputError:
            continue
        assert values.shape == (3,) and not np.isinf(values).any()
        valid_count += 1
    assert valid_count > 100


def test_stored_feature_is_computed_from_the_raw_file(tmp_path):
    generator = np.random.default_rng(0)
    area, rooms = generator.uniform(20, 200, 150).round(1), generator.integers(1, 9, 150)
    table = pd.DataFrame({"area": area, "rooms": rooms, "y": np.where(area / rooms > 25, "L", "S")})
    train_path, test_path, model_path, output_path = (tmp_path / name for name in "abcd")
    table[:100].to_csv(train_path, index=False)
    (test := table[100:]).to_csv(test_path, index=False)
    config = DEFAULT_CONFIG.with_params(
        {"data.path": str(train_path), "data.target": "y", "data.drop": ["area", "rooms"]}
        | {"split.test_path": str(test_path), "features.size": "log(area / rooms)", "C": 100}
    )
    dataset = load_dataset(config)
    expected = np.log(test.area / test.rooms)
    np.testing.assert_allclose(dataset.test_file.features.values[:, 0], expected)

    write_model(model_path, workflow.fit_model(dataset, config)[0])
    predict(test_path, model_path, output_path)
    assert (pd.read_csv(output_path).predicted.to_numpy() == test.y).mean() > 0.95
    model = read_model(model_path)
    for rows in test, test[:3], test[:3].to_dict("records"):
        values = read_rows(model, rows).get_features().values[:, 0]
        np.testing.assert_allclose(values, expected[: len(rows)])

    columns = [replace(model.columns[0], expression="open('file', 'w')")]
    write_model(model_path, replace(model, columns=columns))
    with pytest.raises(InputError, match='"open" is not a function'):
        predict(test_path, model_path, output_path)
