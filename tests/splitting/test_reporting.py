"""Second scores and warnings, in the output, the metrics and the report."""

import numpy as np

from benchmarks.split_cases import make_job_titles
from svmflow.metrics.scores import METRICS, Predictions
from svmflow.metrics.significance import detect_degradation
from svmflow.project import paths


def test_second_score_and_leak_reach_the_output_metrics_and_report(project, capsys):
    rng = np.random.default_rng(0)
    table = make_job_titles(rng)[0][:600]
    table.assign(**{"<b>tax": table.y + rng.normal(0, 0.5, 600)}).to_csv(
        project / "table.csv", index=False
    )
    project.set({"data.path": str(project / "table.csv"), "data.target": "y", "cv.folds": 2})
    project.set({"task": "regression", "tune.metric": "rmse", "tune.sigma": [1], "tune.C": [1]})
    project.call()
    scores, output = project.read_metrics("scores"), capsys.readouterr().out
    assert scores["new_groups"]["rmse"] != scores["test"]["rmse"]
    assert f'new groups of "title": RMSE {scores["new_groups"]["rmse"]:.4g}' in output
    assert 'Suspected data leakage: "<b>tax"' in output
    report = (project / paths.REPORT).read_text()
    assert report.index("&lt;b&gt;tax") < report.index("Test RMSE") < report.index("On new groups")


def test_degradation_is_detected_only_if_errors_grow():
    blocks, noise = np.arange(400) // 20, np.random.default_rng(0).normal(size=400)

    def detect(errors):
        return detect_degradation(METRICS["rmse"], Predictions(errors, 0 * errors, 0), blocks)

    early, late = detect(noise * (1 + blocks / 5))
    assert late > 2 * early
    assert detect(noise) is None and detect(noise * (5 - blocks / 5)) is None
