"""Model selection, the adaptive grid search, and their recommendations."""

import shlex

import numpy as np
import pytest

from svmflow.config import DEFAULT_CONFIG, TuneConfig, load_config
from svmflow.model_selection.results import ModelConfig, SelectionResult, Trial, select_best_index
from svmflow.preprocessing.fitting import FoldPreprocessors
from svmflow.splitting.folds import SearchSample
from svmflow.workflow import search_hyperparameters, select_model_config
from tests.preprocessing.test_weights import make_dataset
from tests.projects import get_upstream_stages

AUTO_CONFIG = DEFAULT_CONFIG.model_copy(update={"tune": TuneConfig(sigma="auto")})


def make_search_sample(X, y):
    return SearchSample.from_dataset(make_dataset(X, y), 5000, 5, 42)


def test_tie_break_applies_only_to_insignificant_differences():
    scores = np.array([[0.8, 0.9, 0.7], [0.82, 0.87, 0.7], [0.7, 0.8, 0.61]])
    tie_breaks = np.repeat([[0.1], [0.2], [0.3]], 3, axis=1)
    assert (select_best_index(scores, None), select_best_index(scores, tie_breaks)) == (0, 1)
    scores[1] = 0.9, 0.7, 0.65  # Not significant, but beyond the maximum tie margin.
    assert select_best_index(scores, tie_breaks) == 0


def test_summary_lists_enhancements_of_the_best_trial():
    errors = {ModelConfig(): 9, ModelConfig("robust"): 8, ModelConfig(kernel="laplace"): 5.5}
    errors[ModelConfig("robust", kernel="laplace")] = 5
    trials = [
        Trial(model_config, 1, 1, np.full(3, error), np.zeros(3))
        for model_config, error in errors.items()
    ]
    (selection_line,) = SelectionResult("rmse", trials).format_summary()
    assert "robust scaling and the Laplace kernel: CV RMSE 5, against 9" in selection_line
    assert "optimistic" in selection_line


@pytest.mark.parametrize(
    ("default_scores", "expected"),
    [([0.91, 0.9, 0.92, 0.89], "rbf"), ([0.95, 0.7, 0.9, 0.75], "learned")],
    ids=["significant", "noisy"],
)
def test_default_must_beat_the_learned_kernel_significantly(default_scores, expected):
    trials = [
        Trial(ModelConfig(kernel=kernel), 1, 1, np.array(scores), np.full(4, 0.9))
        for kernel, scores in (("rbf", default_scores), ("learned", [0.8] * 4))
    ]
    selection = SelectionResult("accuracy", trials)
    assert selection.best_trial.model_config.kernel == expected
    assert ("not significant" in selection.format_summary()[0]) == (expected == "learned")


def test_selection_keeps_the_default_for_a_smooth_isotropic_target():
    X = np.random.default_rng(0).normal(size=(150, 3))
    sample = SearchSample.from_dataset(make_dataset(X, np.square(X).sum(axis=1) - 3), 5000, 3, 42)
    config = DEFAULT_CONFIG.model_copy(update={"tune": TuneConfig(metric="rmse")})
    selection = select_model_config(sample, config)
    assert [trial.model_config.kernel for trial in selection.trials] == ["rbf", "learned"]
    assert selection.best_trial is selection.trials[0]


def test_initial_sigma_scales_with_feature_count():
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    X = rng.normal(size=(40, 2000)) + np.outer(y, np.arange(2000) < 200)
    best = search_hyperparameters(make_search_sample(X, y), AUTO_CONFIG).summarize_best()
    assert 32 <= best["sigma"] <= 512 and best["cv_accuracy"] > 0.9


def test_grid_extends_until_best_candidate_is_interior():
    X = np.random.default_rng(0).random((300, 1))
    config = AUTO_CONFIG.model_copy(
        update={"tune": TuneConfig(sigma="auto", metric="rmse", C=[0.01, 0.1])}
    )
    noise = np.random.default_rng(1).normal(0, 0.3, 300)
    result = search_hyperparameters(make_search_sample(X, np.sin(40 * X[:, 0]) + noise), config)
    assert result.summarize_best()["sigma"] <= 0.25 and result.summarize_best()["C"] > 0.1
    assert result.best_score < 0.35 and not result.get_warnings()


def test_selection_beats_default_and_ignores_current_config():
    X = np.random.default_rng(0).normal(size=(240, 12))
    y = (np.abs(X[:, 0]) > 0.7).astype(int)
    X[::40, 0] = 999999
    sample = make_search_sample(X, y)
    selection = select_model_config(sample, DEFAULT_CONFIG)
    assert selection.trials[0].score < 0.7 and selection.best_trial.score > 0.9
    assert selection.best_trial.model_config.kernel == "learned"
    overrides = {"kernel": "poly", "degree": 2, "loss": "squared_hinge", "scaling": "robust"}
    overrides |= {"column_weights": "learned", "sigma": 9, "C": 9, "epsilon": 1, "tol": 0.5}
    repeated = select_model_config(sample, DEFAULT_CONFIG.model_copy(update=overrides))
    assert [trial.score for trial in repeated.trials] == [trial.score for trial in selection.trials]


def test_search_reuses_the_kernels_of_the_selected_configuration(monkeypatch):
    X = np.random.default_rng(0).normal(size=(90, 8))
    dataset = make_dataset(X, (np.abs(X[:, 0]) > 0.7).astype(int))
    sample = SearchSample.from_dataset(dataset, 5000, 2, 42)
    selection = select_model_config(sample, DEFAULT_CONFIG)
    grid = {"tune.sigma": [1], "tune.C": [1, 4]}
    config = DEFAULT_CONFIG.with_params(selection.best_trial.to_params() | grid)
    assert config.kernel == "learned"
    assert selection.get_fold_preprocessors(DEFAULT_CONFIG) is None
    expected = search_hyperparameters(sample, config).scores
    monkeypatch.delattr(FoldPreprocessors, "fit")
    assert (search_hyperparameters(sample, config, selection=selection).scores == expected).all()


@pytest.mark.parametrize("y", [[0] * 14 + [1] * 13 + [2] * 3, np.arange(30.0)])
def test_selection_handles_few_rows_with_degenerate_columns(y):
    X = np.column_stack([np.ones(30), np.arange(30) == 4])
    config = AUTO_CONFIG
    if not isinstance(y, list):
        config = AUTO_CONFIG.model_copy(update={"tune": TuneConfig(sigma="auto", metric="r2")})
    selection = select_model_config(make_search_sample(X, np.array(y)), config)
    assert all(np.isfinite(trial.scores).all() for trial in selection.trials)


def test_recommended_command_applies_better_config_once(project, capsys):
    X = np.random.default_rng(0).normal(size=(200, 10))
    lines = [",".join([*map(str, row), str(int(abs(row[0]) > 0.7))]) for row in X]
    (project / "data/raw/t.csv").write_text("\n".join(["a,b,c,d,e,f,g,h,i,j,y", *lines]))
    project.set({"data.path": "data/raw/t.csv", "data.target": "y", "cv.folds": 3})
    project.call(*get_upstream_stages("tune"), "tune")
    command = capsys.readouterr().out.split("Another configuration")[1].split(": ")[1]
    project.set(dict(setting.split("=") for setting in shlex.split(command)[4::2]))
    assert load_config(project / "params.yaml").kernel == "learned"
    project.call()
    assert "Another configuration" not in capsys.readouterr().out
    assert project.read_metrics("scores")["test"]["accuracy"] > 0.9
    assert "What the model learned" in (project / "plots/report.html").read_text()
