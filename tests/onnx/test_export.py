"""Exported graphs against the Python model, in onnx's reference evaluator and in ONNX Runtime."""

import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from onnx import helper

from benchmarks.serving import NODE_DIRECTORY, run_onnx_runtime
from svmflow import load_model
from svmflow.cli import export as export_command
from svmflow.cli.export import export
from svmflow.data.columns import ColumnSchema
from svmflow.errors import InputError
from svmflow.io.columnar import read_frame
from svmflow.io.parsing import assemble_features, parse_as_trained
from svmflow.kernels.definitions import Kernel, KernelTerm
from svmflow.model import onnx_export
from svmflow.model.files import read_model
from svmflow.model.onnx_export import generate_inputs, validate_outputs
from svmflow.model.onnx_expressions import FeatureTranslator
from svmflow.model.onnx_graph import DOUBLE, OPSET_IMPORTS, Graph, Tensor
from svmflow.model.onnx_inputs import StringInput
from svmflow.model.onnx_model import build_onnx_model
from svmflow.preprocessing.column_encoders import NumberEncoder
from tests.models import (
    FIXTURES,
    add_correlated_columns,
    make_commuter_table,
    make_plant_table,
    make_review_table,
    make_store_table,
    train_model_file,
)
from tests.projects import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Drift and unseen categories.
requires_runtime = pytest.mark.skipif(
    not (shutil.which("node") and (NODE_DIRECTORY / "node_modules/onnxruntime-node").is_dir()),
    reason="needs Node.js and `npm ci --ignore-scripts --prefix tests/onnx`",
)

FEATURES = {"ratio": "log(height) / noise", "is_wet_clay": 'watered and soil == "clay"'}
CASES = {
    "rbf_threshold": ("two", {"threshold": "recall 0.95", "features": FEATURES}),
    "laplace_robust": ("four", {"kernel": "laplace", "sigma": 8, "scaling": "robust"}),
    "poly_pca": ("three", {"kernel": "poly", "pca": 4}),
    "sigmoid_uncalibrated": ("two", {"kernel": "sigmoid", "sigma": 9, "cv__folds": 0}),
    "linear_many_classes": ("eleven", {"kernel": "linear"}),
    "learned_regression": ("continuous", {"column_weights": "learned", "features": FEATURES}),
    "learned_kernel_regression": ("continuous", {"kernel": "learned", "sigma": 1}),
    "learned_kernel_classes": ("eleven", {"kernel": "learned", "sigma": 0.5}),
    "log_regression": ("continuous", {"target_transform": "log", "scaling": "robust"}),
}


def make_table(row_count, target, seed=0):
    rng = np.random.default_rng(seed)
    table = make_plant_table(row_count, seed, target if target in ("two", "four") else "continuous")
    seconds = rng.integers(1_600_000_000, 1_700_000_000, row_count)
    table["sown"] = pd.to_datetime(seconds, unit="s")
    table["farm"] = [f"Farm {number}" for number in rng.zipf(1.4, row_count) % 60]
    postcodes = rng.integers(0, 25, row_count)
    table["postcode"] = 10_000.0 + 137 * postcodes
    if target not in ("two", "four"):
        table["y"] += 50 * np.sin(seconds / 86_400 * 2 * np.pi) + (seconds - 1.6e9) / 1e6
        table["y"] += 60 * (postcodes % 2) + rng.normal(0, 40, row_count) * (table.soil == "clay")
        table["y"] += 900 + 150 * table.light
    if class_count := {"three": 3, "eleven": 11}.get(target):
        table["y"] = pd.qcut(table.y, class_count, labels=False)
    for name in "height", "soil", "watered", "sown":
        table[name] = table[name].mask(rng.random(row_count) < 0.05)
    return table


def to_inputs(frame):
    columns = {}
    for name, column in frame.items():
        if column.dtype.kind == "M":
            columns[name] = (column - pd.Timestamp(0)).dt.total_seconds()
        else:
            columns[name] = column.fillna("") if column.dtype.kind == "O" else column
    return columns


def export_case(directory, case):
    target, params = CASES[case]
    params = {"missing_indicator": True, "linear_term": target == "continuous"} | params
    params["data__missing_values"] = ["-7", "unknown"]
    path = train_model_file(directory, make_table(500, target), **params)
    export(path, directory / "model.onnx")
    return path, directory / "model.onnx"


@pytest.fixture(scope="module")
def classifier_paths(tmp_path_factory):
    return export_case(tmp_path_factory.mktemp("onnx"), "laplace_robust")


@requires_runtime
@pytest.mark.parametrize("case", CASES)
def test_runtime_matches_load_model(tmp_path, case):
    model_path, onnx_path = export_case(tmp_path, case)
    rows = pd.concat([make_table(500, "two"), make_table(1501, "two", seed=1)], ignore_index=True)
    rows.loc[500::7, "soil"], rows.loc[501::7, "soil"] = "peat", " CLAY"
    rows.loc[502::9, "watered"], rows.loc[503::9, "watered"] = "TRUE", "perhaps"
    rows.loc[504::11, "farm"], rows.loc[505::11, "farm"] = "Unknown", "farm  999"
    rows.loc[506::13, "light"], rows.loc[507::13, "height"] = -7, 500
    rows.loc[508::17, "postcode"] = 10_001
    model, outputs = load_model(model_path), run_onnx_runtime(onnx_path, to_inputs(rows))["outputs"]
    model.model_ = replace(model.model_, svm=replace(model.model_.svm, tol=0.0))  # No float32.
    if CASES[case][0] == "continuous":
        actual = [outputs[f"predicted{suffix}"] for suffix in ("", "_lower", "_upper")]
        expected = [model.predict(rows), *model.predict_interval(rows).T]
        np.testing.assert_allclose(actual, expected, rtol=1e-9)
        encoder = model.model_.preprocessor.encoder
        assert len(model.model_.width_model.trees.leaf_factors)
        names = {name for column in encoder.column_encoders for name in column.output_names}
        kinds = {vocabulary.analyzer for vocabulary in encoder.linear.vocabularies}
        assert {"hour", "missing"} <= names and encoder.linear.trends
        if case == "learned_kernel_regression":
            assert encoder.get_code_mask().sum() == 3  # The postcode is one.
        else:
            assert "infrequent" in names and "values" in kinds
        return
    assert outputs.pop("predicted").tolist() == list(map(str, model.predict(rows)))
    if model.model_.calibration:
        expected = model.predict_proba(rows)
        np.testing.assert_allclose(outputs.pop("probabilities"), expected, atol=1e-9)
    assert not outputs


@requires_runtime
@pytest.mark.parametrize(
    "path",
    sorted({*FIXTURES.rglob("*.npz")} - {FIXTURES / "format_3/learned_text.npz"}),
    ids=lambda path: path.stem,
)
def test_models_of_released_formats(tmp_path, path):
    export(path, tmp_path / "model.onnx")
    model = read_model(path)
    inputs = generate_inputs(model, 300)
    metadata = {item.key: item.value for item in onnx.load(tmp_path / "model.onnx").metadata_props}
    class_order = list(map(model.classes.index, json.loads(metadata["classes"])))
    outputs = run_onnx_runtime(tmp_path / "model.onnx", inputs)["outputs"]
    validate_outputs(model, class_order, inputs, outputs)


@requires_runtime
@pytest.mark.parametrize("columns", [["shop"], ["light"], ["shop", "light"]], ids="_".join)
def test_learned_kernel_with_many_categories_or_one_column(tmp_path, columns):
    table = make_plant_table(2400, target="continuous")
    table["shop"] = [f"shop {number % 1200}" for number in range(len(table))]
    params = {"kernel": "learned", "cv__folds": 2, "split__group": "none"}
    params["data__categorical"] = [name for name in columns if name == "shop"]
    table = table[[*columns, "y"]][: None if len(columns) == 2 else 1300]
    path = train_model_file(tmp_path, table, **params)
    export(path, tmp_path / "model.onnx")
    model = read_model(path)
    assert len(model.categories[0]) > 800 or columns == ["light"]
    inputs = generate_inputs(model, 300)
    outputs = run_onnx_runtime(tmp_path / "model.onnx", inputs)["outputs"]
    validate_outputs(model, [], inputs, outputs)


@requires_runtime
def test_intervals_of_far_future_dates_with_cycles(tmp_path):
    table = make_commuter_table(3000)
    path = train_model_file(tmp_path, table[:1100], sigma=1)
    model, future = read_model(path), table[800::11].drop(columns="y")
    assert model.periods[0] == 364
    export(path, tmp_path / "model.onnx")
    outputs = run_onnx_runtime(tmp_path / "model.onnx", to_inputs(future))["outputs"]
    bounds = np.column_stack([outputs["predicted_lower"], outputs["predicted_upper"]])
    np.testing.assert_allclose(bounds, load_model(path).predict_interval(future), rtol=1e-4)


def test_contrasts(tmp_path):
    table = add_correlated_columns(make_store_table(300))
    path = train_model_file(tmp_path, table, kernel="learned", linear_term=True, cv__folds=2)
    export(path, tmp_path / "model.onnx")
    model = read_model(path)
    assert set(model.preprocessor.scaler.contrasts.signs) == {-1, 1}
    inputs = generate_inputs(model, 1000)
    outputs = run_onnx_runtime(tmp_path / "model.onnx", inputs)["outputs"]
    validate_outputs(model, [], inputs, outputs)


@requires_runtime
def test_sum_of_kernels(classifier_paths, tmp_path):
    model = read_model(classifier_paths[0])
    dense_width, width = model.preprocessor.encoder.output_count, model.svm.support_vectors.shape[1]
    terms = [
        KernelTerm(Kernel("rbf", 0.1), 0.5, 0, dense_width),
        KernelTerm(Kernel("laplace", 0.7), 0.3, 0, 2),
        KernelTerm(Kernel("laplace", 0.4), 0.2, 2, 3),
        KernelTerm(Kernel("poly", 0.1, 2, 1.0), 0.1, 1, 6),
        KernelTerm(Kernel("linear"), 0.05, 3, width),
    ]
    model = replace(model, svm=replace(model.svm, kernel=Kernel.from_terms(terms, width)))
    (path := tmp_path / "model.onnx").write_bytes(onnx_export.export_model(model, range(4)))
    inputs = generate_inputs(model, 300)
    validate_outputs(model, range(4), inputs, run_onnx_runtime(path, inputs)["outputs"])


def test_unused_constant_is_not_an_initializer():
    graph = Graph([])
    graph.add_constant(1.0)
    graph.add_constant(2.0).apply("Neg")
    assert [onnx.numpy_helper.to_array(tensor) for tensor in graph.get_initializers()] == [2.0]


def run_nodes(directory, frame, build_columns):
    """Run the float64 columns of `build_columns(graph, inputs)` in ONNX Runtime."""
    graph, columns = Graph(frame), to_inputs(frame)
    result = graph.concatenate(build_columns(graph, {name: Tensor(graph, name) for name in frame}))
    inputs = [
        helper.make_tensor_value_info(
            name, DOUBLE if column.dtype.kind == "f" else onnx.TensorProto.STRING, ["rows", 1]
        )
        for name, column in columns.items()
    ]
    outputs = [helper.make_tensor_value_info(result.name, DOUBLE, None)]
    proto = helper.make_graph(graph.nodes, "test", inputs, outputs, graph.get_initializers())
    path = directory / "nodes.onnx"
    onnx.save(helper.make_model(proto, opset_imports=OPSET_IMPORTS, ir_version=10), path)
    return run_onnx_runtime(path, columns)["outputs"][result.name].astype(float)


@requires_runtime
def test_expressions_have_the_same_bits(tmp_path):
    expressions = [
        *("a + b - a * b / 3", "a // b", "a % b", "a ** b", "a ** 2", "-a + +b", "not a"),
        *("a * 1.00000001", "a + 1e-60", "a and b", "a or b", "a < b <= 3", "a > b", "a >= b"),
        *("a == b", "a != b", "a in [1, 2]", "a if b else 2", "abs(a)", "sqrt(a)", "log(a)"),
        *("exp(a)", "floor(a)", "ceil(a)", "round(a)", "min(a, b, 2)", "max(a, b)"),
        *("coalesce(a, b, 0)", "is_missing(a / b)", "is_missing(s)", 's == "Straße"', "flag * 2"),
        *('s not in ["x", 1]', 'contains(s, "stras")', 'contains(s, "big  Cat")', 's != "N/A"'),
        *("year(t)", "month(t)", "day(t)", "day_of_year(t)", "weekday(t)", "hour(t)", "minute(t)"),
        't - date("2024-02-29")',
    ]
    rng, row_count = np.random.default_rng(0), 4000
    numbers = [np.nan, *range(-3, 5), 0.1, 0.5, 2.5, -1.5, 1000, 1e90, *rng.lognormal(0, 4, 20)]
    strings = ["", "null", "X", "1.0", "STRASSE", "Hauptstraße", "a BIG\tcat\nsat", "bigcat"]
    seconds = rng.integers(-3e9, 5e9, row_count)
    seconds[::2] = rng.integers(10_500, 12_000, row_count // 2) * 86_400  # Around 2000-02-29.
    frame = pd.DataFrame(
        {
            "a": rng.choice(numbers, row_count),
            "b": rng.choice(numbers, row_count),
            "s": rng.choice(strings, row_count),
            "flag": rng.choice(["", "Y", "no", "1", "perhaps"], row_count),
            "t": pd.Series(pd.to_datetime(seconds, unit="s")).mask(seconds % 13 == 0),
        }
    )
    kinds = {"a": "number", "b": "number", "s": "text", "flag": "binary", "t": "date"}
    sources = [ColumnSchema(name, kind, yes_no=name == "flag") for name, kind in kinds.items()]
    schemas = [ColumnSchema(e, "number", expression=e, inputs=sources) for e in expressions]
    parsed = parse_as_trained(read_frame(frame, list(frame)), schemas, [()] * len(schemas))
    actual = run_nodes(
        tmp_path,
        frame,
        lambda graph, inputs: [FeatureTranslator(graph, s, inputs).translate() for s in schemas],
    )
    for text, *pair in zip(expressions, actual.T, assemble_features(parsed).values.T, strict=True):
        np.testing.assert_array_equal(*pair, err_msg=text)


@requires_runtime
def test_spellings_of_categories_match_the_parser(tmp_path):
    words = ["Straße", "new york", "Café", "ΟΔΟΣ", "İzmir", "東京", "한국", "a.b*(c)\\", "it's"]
    words += ["1", "0", "-2", "1.5", "NA", "None", "Aa", "yes", "F", "office", "-999", "Unknown"]
    others = ["", " ", "n/a", "#N/A", "—", "axb*(c)\\", "newyork", "Cafe", "Cafe\u0301", "oﬃce"]
    others += [
        "1.0",
        "1,00",
        "1.000",
        "+1",
        "+1.0",
        "+1,0",
        "+1.5",
        "-2.0",
        "-0999.000",
        "\uff21\uff21",
    ]
    others += [
        "new\u00a0\tyork",
        "true",
        "n",
        "\uff11",
        "STRAẞE",
        "item 2999",
        "ITEM 1500",
        "item 3000",
    ]
    forms = [str, str.upper, str.lower, " {}\n".format, '"{}"'.format, "\u2003{}\u200b".format]
    frame = pd.DataFrame({"s": [form(word) for word in words + others for form in forms]})
    plain = ColumnSchema("s", "category")
    schemas = [
        plain,
        replace(plain, case_sensitive=True, literal=["na", "none"]),
        replace(plain, yes_no=True),
        replace(plain, missing_values=["unknown", "-999"]),
        replace(plain, legacy_format=1),
        replace(plain, legacy_format=2),
    ]

    def parse_keys(strings, schema):
        (column,) = parse_as_trained(
            read_frame(pd.DataFrame({"s": strings}), ["s"]), [schema], [()]
        )
        indices = column.get_values(slice(None))
        return [None if np.isnan(i) else column.categories.keys[int(i)] for i in indices]

    for schema in schemas:
        training = words + [f"item {number}" for number in range(3000 * (schema is plain))]
        keys = sorted(set(parse_keys(training, schema)) - {None})
        actual = run_nodes(
            tmp_path,
            frame,
            lambda _, inputs, schema=schema, keys=keys: [
                StringInput(inputs["s"], schema).find_indices(keys).to_float()
            ],
        )
        expected = [
            key if key is None or key in keys else "unseen" for key in parse_keys(frame.s, schema)
        ]
        actual = [[*keys, "unseen", None][int(index)] for index in actual[:, 0]]
        assert dict(zip(frame.s, actual, strict=True)) == dict(zip(frame.s, expected, strict=True))


@requires_runtime
def test_memory_is_bounded_and_any_batch_size_runs(classifier_paths):
    model, row_count = read_model(classifier_paths[0]), 40_000
    small, large = (
        run_onnx_runtime(classifier_paths[1], generate_inputs(model, count))
        for count in (0, row_count)
    )
    assert small["outputs"]["probabilities"].shape == (0, 4)
    kernel_matrix_bytes = 8 * row_count * len(model.svm.solution.support)
    assert large["peakBytes"] - small["peakBytes"] < kernel_matrix_bytes


@requires_runtime
def test_documented_node_service(classifier_paths):
    (source,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    frame = make_table(40, "two", seed=2).drop(columns="y")
    rows = json.loads(pd.DataFrame(to_inputs(frame)).to_json(orient="records"))
    environment = {"PATH": os.environ["PATH"], "MODEL": str(classifier_paths[1]), "PORT": "0"}
    command = ["node", "--input-type=module", "--eval", source]
    with subprocess.Popen(
        command, cwd=NODE_DIRECTORY, env=environment, stdout=subprocess.PIPE, text=True
    ) as server:

        def send_request(route, body=None):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                response = opener.open(url + route, body and json.dumps(body).encode(), timeout=30)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                return response.status, json.load(response)

        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            for value, message in ("tall", '"height" must be a number'), (1e200, "height is out"):
                status, body = send_request("/predict", [rows[0] | {"height": value}])
                assert status == 400
                assert message in body["error"]
            first, *others = (
                send_request("/predict", [rows[0] | {"watered": value}])
                for value in ("yes", 1, True)
            )
            assert first[0] == 200 and others == [first, first]
            assert send_request("/health") == (200, {"status": "ok"})
            results = pd.DataFrame(send_request("/predict", rows)[1])
        finally:
            server.terminate()
    model = load_model(classifier_paths[0])
    assert results.predicted.tolist() == model.predict(frame).tolist()
    np.testing.assert_allclose(
        results.probabilities.tolist(), model.predict_proba(frame), atol=1e-5
    )


def test_graph_that_differs_is_not_written(classifier_paths, tmp_path, monkeypatch):
    def build_with_other_median(model, class_order):
        encoder = model.preprocessor.encoder
        first, *others = encoder.column_encoders
        assert isinstance(first, NumberEncoder)
        encoder = replace(encoder, column_encoders=[replace(first, fill_value=60.0), *others])
        preprocessor = replace(model.preprocessor, encoder=encoder)
        return build_onnx_model(replace(model, preprocessor=preprocessor), class_order)

    monkeypatch.setattr(onnx_export, "build_onnx_model", build_with_other_median)
    with pytest.raises(InputError, match="differs from the model's"):
        export(classifier_paths[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_text_is_rejected_and_export_works_after_following_hint(tmp_path):
    table, output = make_review_table(200), tmp_path / "model.onnx"
    with pytest.raises(InputError, match=r'"review", "tags".*data\.drop'):
        export(train_model_file(tmp_path / "text", table), output)
    params = {"data__drop": ["review", "tags"], "features": {"size": "length(review)"}}
    params["features"]["is_positive"] = 'contains(review, "zorbish")'
    table.loc[::2, "review"] += " too"
    with pytest.raises(InputError, match=r'features, "size".*length\(review\)'):
        export(train_model_file(tmp_path / "length", table, **params), output)
    assert not output.exists()
    del params["features"]["size"]
    export(train_model_file(tmp_path / "keyword", table, **params), output)
    assert [value.name for value in onnx.load(output).graph.input] == ["review"]


def test_garbled_categories_of_format_1_are_refused():
    model = read_model(FIXTURES / "model_format_1.npz")
    index = model.feature_names.index("soil")
    model.categories[index][0] = "café"
    build_onnx_model(model, [0, 1])
    model.categories[index][0] = "café".encode().decode("cp1252").casefold()
    with pytest.raises(InputError, match=r'"soil".*wrongly decoded'):
        build_onnx_model(model, [0, 1])


def test_committable_output_is_refused(classifier_paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    for name in "dvc.yaml", "versions.json":
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="Git does not ignore it"):
        export(classifier_paths[0], tmp_path / "model.onnx")
    shutil.copy(ROOT / ".gitignore", tmp_path)
    export(classifier_paths[0], tmp_path / "model.onnx")


def test_missing_extra_is_reported(classifier_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(export_command, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install onnx"):
        export(classifier_paths[0], tmp_path / "model.onnx")
