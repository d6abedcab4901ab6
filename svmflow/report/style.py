"""The palette, style, fonts and axis helpers that all figures use."""

import contextlib
import io
from collections.abc import Callable, Sequence
from colorsys import hls_to_rgb
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, ScalarFormatter
from numpy.typing import NDArray

from svmflow.errors import sanitize_text
from svmflow.utils.storage import atomic_write

# A colorblind-safe palette.
BLUE, ORANGE, GRAY, TEXT_COLOR = "#0072b2", "#e69f00", "#9aa5b1", "#1f2933"
_CLASS_COLORS = [BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7a6fbe", "#8c8c3a"]
_DEFAULT_FAMILY = "DejaVu Sans"
_MAX_TICKS = 40
_AXIS_WIDTH_CHARACTERS = 40
_STYLE: Any = {
    "text.parse_math": False,  # A class may be named $x_$.
    "font.size": 10,
    "axes.titlesize": 12,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    **dict.fromkeys(
        ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"],
        TEXT_COLOR,
    ),
}


def get_class_colors(count: int) -> list[str]:
    if count <= len(_CLASS_COLORS):
        return _CLASS_COLORS[:count]
    # Hues a golden angle apart keep neighboring classes distinct for any count.
    colors = (
        hls_to_rgb(index * 0.382 % 1, 0.42 + 0.1 * (index % 3), 0.55) for index in range(count)
    )
    return ["#" + bytes(round(255 * channel) for channel in color).hex() for color in colors]


def save_figure[Content](
    path: Path, plot_function: Callable[[Axes, Content], None], content: Content
) -> bytes:
    """Write `render_figure` to `path`, in the format of its suffix, and return the bytes."""
    image = render_figure(plot_function, content, path.suffix[1:].lower() or "png")
    with atomic_write(path) as file:
        file.write(image)
    return image


def render_figure[Content](
    plot_function: Callable[[Axes, Content], None], content: Content, image_format: str = "png"
) -> bytes:
    """Call `plot_function(axes, content)` on a new figure, and return the encoded image."""
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(5.6, 4.2), dpi=200, layout="constrained")
        axes = figure.add_subplot()
        plot_function(axes, content)
        for axis in axes.xaxis, axes.yaxis:
            _format_large_ticks(axis)
        for text in figure.findobj(Text):
            text.set_fontfamily(get_font_families(text.get_text()))
        buffer = io.BytesIO()
        figure.savefig(buffer, format=image_format)
    return buffer.getvalue()


def _format_large_ticks(axis: Axis) -> None:
    """Show 1,500,000 in full, since matplotlib's 1e6 offset label is easy to miss."""
    largest = max(map(abs, axis.get_view_interval()))
    if isinstance(axis.get_major_formatter(), ScalarFormatter) and 1e4 <= largest < 1e12:
        axis.set_major_formatter("{x:z,.15g}")
        if axis is axis.axes.xaxis:
            tick_count = _AXIS_WIDTH_CHARACTERS // (len(f"{largest:,.0f}") + 1)
            axis.set_major_locator(MaxNLocator(tick_count, steps=[1, 2, 2.5, 5, 10]))


def shorten_label(name: str, max_length: int = 18) -> str:
    name = escape_missing_glyphs(sanitize_text(name))
    return name if len(name) <= max_length else name[: max_length - 1] + "…"


def shorten_labels(names: Sequence[str]) -> list[str]:
    """Truncate `names`, and prefix their positions if truncation makes any two equal."""
    labels = [shorten_label(name) for name in names]
    if len({label.strip() for label in labels}) >= len(set(names)):
        return labels
    return [f"{position}: {label}" for position, label in enumerate(labels, 1)]


def set_category_ticks(axis: Axis, names: Sequence[str]) -> None:
    """Label a tick for each name, or for every nth name above `_MAX_TICKS`."""
    step = -(-len(names) // _MAX_TICKS)
    labels = shorten_labels(names)[::step]
    style: dict[str, Any] = {"fontsize": 10 if len(labels) <= 12 else 7}
    if (
        axis is axis.axes.xaxis
        and max(map(len, labels)) * len(labels) > 5.2 * 100 / style["fontsize"]
    ):
        style |= {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(range(0, len(names), step), labels, **style)


def set_log_ticks(axes: Axes, values: list[float]) -> None:
    axes.set_xscale("log")
    ticks = values[:: len(values) // 12 + 1]
    axes.set_xticks(ticks, [f"{value:g}" for value in ticks])
    axes.minorticks_off()


def configure_count_axis(axes: Axes) -> None:
    axes.set_ylabel("Test rows")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.17)  # Room for the legend.
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(axis="y")


def draw_notice(axes: Axes, text: str) -> None:
    """Replace a figure that does not apply, since dvc.yaml requires its file."""
    axes.set_axis_off()
    axes.text(0.5, 0.5, text, ha="center", va="center")


def draw_heatmap(axes: Axes, values: NDArray[Any], label: str, **limits: Any) -> None:
    image = axes.imshow(values, cmap="Blues", aspect="auto", interpolation="nearest", **limits)
    axes.figure.colorbar(image, label=label).outline.set_visible(False)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def annotate_cell(axes: Axes, row: int, column: int, text: str, size: float) -> None:
    image: Any = axes.images[0]
    is_dark = image.norm(image.get_array()[row, column]) > 0.55
    color = "white" if is_dark else TEXT_COLOR
    axes.text(column, row, text, ha="center", va="center", color=color, size=size, in_layout=False)


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font supports with its code point."""
    return "".join(
        character if _find_font_family(character) else f"[{ord(character):X}]" for character in text
    )


def get_font_families(text: str) -> list[str]:
    return list(dict.fromkeys([_DEFAULT_FAMILY, *filter(None, map(_find_font_family, text))]))


@cache
def _find_font_family(character: str) -> str | None:
    if character.isascii():
        return _DEFAULT_FAMILY
    # The Last Resort font maps every character to a placeholder glyph.
    upright = [
        font
        for font in fontManager.ttflist
        if font.style == "normal" and not font.name.startswith("Last Resort")
    ]
    for font in sorted(upright, key=lambda font: (font.name != _DEFAULT_FAMILY, font.name)):
        with contextlib.suppress(OSError, RuntimeError):  # The font cache may be stale.
            if FT2Font(font.fname).get_char_index(ord(character)):
                return font.name
    return None
