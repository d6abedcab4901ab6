from dataclasses import replace

import numpy as np
import pytest

from svmflow.errors import InputError
from svmflow.model import schema
from svmflow.model.files import MIGRATIONS, read_model, write_model
from svmflow.project import paths
from svmflow.project.artifacts import load_artifact
from svmflow.utils import storage
from tests.models import (
    add_correlated_columns,
    make_review_table,
    make_store_table,
    train_model_file,
)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    table = add_correlated_columns(make_store_table(300)).assign(
        review=make_review_table(300).review
    )
    table["year"] = np.random.default_rng(2).uniform(0, 20, 300).round(2)
    table["y"] += 30 * table.year
    return train_model_file(
        tmp_path_factory.mktemp("learned"),
        table,
        kernel="learned",
        linear_term=True,
        cv__folds=0,
    )


def test_learned_kernel_round_trips(model_path, tmp_path, monkeypatch):
    model = read_model(model_path)
    monkeypatch.chdir(model_path.parents[len(paths.MODEL.parts) - 1])
    assert model.svm.kernel == load_artifact(paths.SOLUTION).kernel
    dense, trend, text = model.svm.kernel.terms
    assert sum(dense.kernel.learned.is_category) == 2
    assert len({1.0, trend.weight, text.weight}) == 3
    write_model(tmp_path / "again.npz", model)
    assert (tmp_path / "again.npz").read_bytes() == model_path.read_bytes()


def list_damaged_kernels(kernel):
    learned, (trend, text) = kernel.learned, kernel.linear_terms
    for changes in (
        {"laplace": learned.laplace[1:]},
        {"rbf": [-1.0, *learned.rbf[1:]]},
        {"additive": [np.nan, *learned.additive[1:]]},
        {"linear": [1.0] * len(learned.linear)},
        {"rbf_amplitude": np.inf},
    ):
        yield replace(kernel, learned=replace(learned, **changes))
    for changes in ({"stop": text.stop + 1}, {"start": 0}, {"weight": -1.0}, {"weight": np.nan}):
        yield replace(kernel, linear_terms=[trend, replace(text, **changes)])
    yield replace(kernel, learned=None)
    yield replace(kernel, name="rbf")
    yield replace(kernel, name="rbf", learned=None)  # It would take the codes as magnitudes.


def list_damaged_preprocessors(preprocessor):
    region, branch = preprocessor.encodings[2:4]
    for index, changes in (
        (0, {"one_hot": True}),
        (2, {"keys": [region.keys[0], *region.keys]}),
        (2, {"codes": [1.0]}),
        (3, {"codes": branch.codes[::-1]}),
        (3, {"codes": [np.nan]}),
    ):
        encodings = list(preprocessor.encodings)
        encodings[index] = replace(encodings[index], **changes)
        yield replace(preprocessor, encodings=encodings)
    yield replace(preprocessor, factors=preprocessor.factors / 2)
    yield replace(preprocessor, means=preprocessor.means + 0.5)
    yield replace(preprocessor, encodings=[])
    yield replace(preprocessor, contrasts=None)
    contrasts = preprocessor.contrasts
    for changes in (
        {"pairs": contrasts.pairs + 1},
        {"pairs": contrasts.pairs[1:]},
        {"signs": contrasts.signs * np.nan},
        {"ranks": replace(contrasts.ranks, columns=contrasts.ranks.columns + 100)},
        {"warps": replace(contrasts.warps, columns=0 * contrasts.warps.columns)},
    ):
        yield replace(preprocessor, contrasts=replace(contrasts, **changes))


def test_damaged_learned_model_is_rejected(model_path, tmp_path):
    model = storage.load_record(model_path, schema.StoredModel, MIGRATIONS)
    for damaged in (
        *(replace(model, kernel=kernel) for kernel in list_damaged_kernels(model.kernel)),
        *(replace(model, preprocessor=p) for p in list_damaged_preprocessors(model.preprocessor)),
        replace(model, vectors=model.vectors / 2),
    ):
        storage.save_record(tmp_path / "damaged.npz", damaged, schema.FORMAT)
        with pytest.raises(InputError, match="damaged"):
            read_model(tmp_path / "damaged.npz")
