from itertools import pairwise

import matplotlib
import pytest
from matplotlib.font_manager import fontManager

from svmflow.report import style
from svmflow.report.style import save_figure, set_category_ticks

# matplotlib warns of each character that it draws as a box.
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _bundled_fonts_only(monkeypatch):
    bundled_fonts = [
        font for font in fontManager.ttflist if font.fname.startswith(matplotlib.get_data_path())
    ]
    monkeypatch.setattr(fontManager, "ttflist", bundled_fonts)
    style._find_font_family.cache_clear()


def render_tick_labels(directory, names):
    ticks = []

    def plot_ticks(axes, _):
        set_category_ticks(axes.xaxis, names)
        ticks.extend(axes.get_xticklabels())

    save_figure(directory / "figure.png", plot_ticks, None)
    return [tick.get_text() for tick in ticks]


@pytest.mark.parametrize(
    "names",
    [
        ["猫", "狗"],
        ["中华人民共和国北京", "中华人民共和国上海"],
        ["customer left within a month", "customer left within a year"],
        ["a\x1bb", "a\x07b"],
    ],
)
def test_tick_labels_stay_distinct(tmp_path, names):
    assert len(set(render_tick_labels(tmp_path, names))) == 2


def test_missing_glyphs_use_fallback_font(tmp_path):
    names = ["の", "été", "да"]  # Of matplotlib's fonts, only STIX has the first.
    assert render_tick_labels(tmp_path, names) == names


@pytest.mark.parametrize("limits", [(0, 1.4e6), (-3e5, 2e5), (1e10, 9e11), (1.7e9, 1.7e9 + 40)])
def test_large_tick_labels_are_unabbreviated_and_do_not_overlap(tmp_path, limits):
    lines = []
    save_figure(
        tmp_path / "figure.png", lambda axes, _: lines.extend(axes.plot(limits, limits)), None
    )
    axes = lines[0].axes
    for axis in axes.xaxis, axes.yaxis:
        texts = [label.get_text().replace("\N{MINUS SIGN}", "-") for label in axis.get_ticklabels()]
        assert texts == [f"{tick:z,.0f}" for tick in axis.get_ticklocs()]
    boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))
