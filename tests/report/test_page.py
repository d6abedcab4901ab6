import shutil

import numpy as np
import pandas as pd
import pytest

from svmflow.project import paths
from tests.problems import make_noisy_classes

BROWSER = next(
    filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None
)
MARKUP_NAMES = ["<b>bold</b>", "$x_$", "=1+1", "<img src=x onerror=alert(1)>", "_hidden"]


@pytest.mark.skipif(BROWSER is None, reason="no Chromium or Chrome on the PATH")
@pytest.mark.parametrize("class_count", [0, 2, 26])
def test_report_loads_offline_and_escapes_user_text(project, class_count):
    playwright = pytest.importorskip("playwright.sync_api")
    X, labels = make_noisy_classes(600, 3, class_count or 2)
    labels[:260] = np.arange(260) % (class_count or 2)
    names = np.array([*MARKUP_NAMES, *(f"kind {number}" for number in range(21))])
    table = pd.DataFrame(X, columns=MARKUP_NAMES[:3]).assign(
        c=np.resize(MARKUP_NAMES, 600),
        **{"<i>$y_$": names[labels] if class_count else X.sum(axis=1)},
    )
    table.to_csv(project / "table.csv", index=False)
    project.set(
        {
            "data.path": str(project / "table.csv"),
            "data.target": "<i>$y_$",
            "tune.sigma": [1, 2],
            "tune.C": [1],
        }
    )
    if not class_count:
        project.set({"task": "regression", "tune.metric": "r2"})
    if class_count == 2:
        table[::3].to_csv(project / "test.csv", index=False)
        project.set({"threshold": "recall 0.8", "split.test_path": str(project / "test.csv")})
    project.call()

    console_errors, requests = [], []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page(
            viewport={"width": 375, "height": 700}
        )
        page.on("console", lambda message: console_errors.append(message.text))
        page.on("pageerror", console_errors.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto((project / paths.REPORT).as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert widths == [1120] * (6 if class_count else 7)
        assert page.locator("svg polyline").count() == {0: 0, 2: 6, 26: 3}[class_count]
        assert page.locator("b, script, h1 i").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        text = page.inner_text("body")
    assert console_errors == []
    assert [url for url in requests if not url.startswith("data:")] == [
        (project / paths.REPORT).as_uri()
    ]
    scores = project.read_metrics("scores")["test"]
    assert (f"{scores['accuracy']:.1%}" if class_count else f"{scores['r2']:.3f}") in text
    threshold_summary = f"(recall 0.8), test recall is {scores.get('recall', 0):.3f}"
    assert (threshold_summary in text) == (class_count == 2)
    assert all(name in text for name in MARKUP_NAMES)
    assert str(project.directory) not in text
    assert ",=1+1" not in (project / paths.PREDICTIONS).read_text()
