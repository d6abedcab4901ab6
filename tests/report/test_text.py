"""The report's word weights, and the privacy of the words."""

import re

import numpy as np
import pytest
from matplotlib.text import Text

from svmflow.model.files import read_model
from svmflow.project import paths
from svmflow.report.results import rank_tokens
from tests.models import make_review_table, train_model_file
from tests.projects import Project


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("continuous", {None: ("zorbish", "quaggly")}),
        ("two", {"yes": ("zorbish", "quaggly")}),
        (
            "three",
            {"low": ("quaggly", None), "medium": ("middlin", None), "top": ("zorbish", None)},
        ),
    ],
)
def test_decisive_words_rank_first(tmp_path, target, expected):
    table = make_review_table(300, target)
    model = read_model(train_model_file(tmp_path, table, cv__folds=0))
    class_counts = table.y.value_counts().reindex(model.classes).to_numpy()
    rankings = {
        ranking.class_name: ranking
        for ranking in rank_tokens(model, class_counts, np.empty(0))
        if ranking.column == "review"
    }
    assert rankings.keys() == expected.keys()
    for class_name, (positive_word, negative_word) in expected.items():
        assert rankings[class_name].positive[0][0] == positive_word
        assert negative_word in (None, rankings[class_name].negative[0][0])


def test_words_are_escaped_in_the_report_and_absent_from_git(tmp_path, monkeypatch):
    figure_texts, draw_text = [], Text.draw  # The text of a PNG file is not searchable.

    def record_text(text, renderer):
        figure_texts.append(text.get_text())
        draw_text(text, renderer)

    monkeypatch.setattr(Text, "draw", record_text)
    project, table = Project.create(tmp_path), make_review_table(200)
    table.to_csv(project / "table.csv", index=False)
    project.set({"data.path": "table.csv", "data.target": "y", "tune.sigma": [2], "tune.C": [1]})
    project.set({"cv.folds": 2})
    project.run("git", "init")
    project.commit()
    project.call()

    page = (project / paths.REPORT).read_text()
    importance = page[page.index('id="importance"') : page.index('id="search"')]
    assert all(token in importance for token in ("zorbish", "quaggly", "&lt;b&gt;vip&lt;/b&gt;"))
    assert "<b>" not in page and "TF-IDF + logistic regression" in page

    new_files = project.run("git", "ls-files", "--others", "--exclude-standard").stdout.split()
    assert {str(paths.BASELINE_METRICS), str(paths.CONFUSION_FIGURE)} <= set(new_files)
    words = set(re.findall(r"\w{6,}", " ".join([*table.review, *table.tags])))
    for name in new_files:
        content = (project / name).read_bytes()
        assert not [word for word in words if word.encode() in content], name
    assert "Confusion matrix" in figure_texts
    assert words.isdisjoint(re.findall(r"\w+", " ".join(figure_texts)))
