"""Plot data drawn as PNG images, for TensorBoard and the report."""

import io
import math
import warnings
from itertools import groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnode.contract import Arrows, Band, Heatmap, Plot, Series

MAX_POINTS = 20_000
"""A scatter plot with more points is thinned."""
MAX_NUMBERED_CELLS = 400
"""A matrix with more cells is drawn without its names and values."""
MAX_LEGEND = 20
STYLE = {
    "text.parse_math": False,  # A column may be called $x$.
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "date.converter": "concise",
    "font.size": 9,
}


def learning_curve(history: list[dict[str, float]]) -> Plot:
    """Return the learning curve of the logged `history`."""
    layers: list[Series | Band | Heatmap | Arrows] = []
    for label, name in (("training", "train/loss"), ("validation", "validation/loss")):
        # Each stage has a loss of its own, so no line joins two of them.
        for _, stage in groupby(history, lambda entry: entry.get("train/stage")):
            if points := [(entry["step"], entry[name]) for entry in stage if name in entry]:
                steps, values = zip(*points, strict=True)
                layers.append(Series(label, steps, values, "line" if len(points) > 1 else "points"))
    losses = [value for entry in history for name, value in entry.items() if name.endswith("/loss")]
    return Plot("Learning curve", "step", "loss", layers, log_y=min(losses, default=0) > 0)


def draw(plot: Plot) -> bytes:
    """Return `plot` as the bytes of a PNG image."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Data has no positive values")
        figure = Figure(figsize=(6.4, 4), dpi=100)
        # Fixed margins: an automatic layout draws everything twice.
        figure.subplots_adjust(left=0.13, right=0.96, bottom=0.13, top=0.92)
        axes = figure.add_subplot(xlabel=_truncated(plot.x_label, 80), ylabel=_truncated(plot.y_label, 50))
        axes.set_title(_truncated(plot.title, 70), y=1.0)
        colours: dict[str, str] = {}
        legend: dict[str, Any] = {}
        for layer in plot.layers:
            if isinstance(layer, Series):
                colour = colours.setdefault(layer.label, f"C{len(colours)}")
                legend.setdefault(layer.label, _series(axes, layer, colour))
            elif isinstance(layer, Band):
                colour = colours.setdefault(layer.label, f"C{len(colours)}")
                x, lower, upper = (np.asarray(part) for part in (layer.x, layer.lower, layer.upper))
                legend.setdefault(
                    layer.label, axes.fill_between(x, lower, upper, color=colour, alpha=0.2, lw=0)
                )
            elif isinstance(layer, Heatmap):
                _heatmap(figure, axes, layer)
            else:
                vectors = (np.asarray(part) for part in (layer.x, layer.y, layer.dx, layer.dy))
                axes.quiver(*vectors, angles="xy", color="0.65")
        if plot.log_y:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            # The narrower the range, the more of the ticks between powers of ten get a label.
            low, high = axes.get_ylim()
            digits = "23456789" if high < 5 * low else "25" if high < 100 * low else ""
            axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:.0e}"[0] in digits else "")
        legend.pop("", None)
        if legend:
            _legend(figure, dict(list(legend.items())[:MAX_LEGEND]))
        png = io.BytesIO()
        figure.savefig(png, format="png")
    return png.getvalue()


def _legend(figure: Figure, handles: dict[str, Any]) -> None:
    """Add a legend with these labels and artists below the axes, where it hides no data."""
    labels = [_truncated(label, 36) for label in handles]
    # The figure is about 88 characters wide, and an entry's symbol takes 8.
    columns = 88 // (max(map(len, labels)) + 8)
    figure.subplots_adjust(bottom=figure.subplotpars.bottom + 0.01 + 0.046 * math.ceil(len(labels) / columns))
    figure.legend(
        list(handles.values()), labels, loc="lower center", ncols=columns, frameon=False, borderpad=0
    )


def _truncated(text: object, length: int) -> str:
    text = str(text)
    return text if len(text) <= length else text[: length - 1] + "…"


def _series(axes: Axes, series: Series, colour: str) -> object:
    """Draw a line, points or bars, and return the artist for the legend."""
    x, y = np.asarray(series.x), np.asarray(series.y)
    if series.style == "bars":
        if x.dtype.kind in "OUS":
            axes.set_xticks(
                range(len(x)), [_truncated(name, 12) for name in x], rotation=20 if len(x) > 6 else 0
            )
            return axes.bar(range(len(x)), y, color=colour)
        return axes.bar(x, y, width=0.9 * np.diff(x).min() if len(x) > 1 else 0.9, color=colour, alpha=0.8)
    if series.style == "points":
        stride = 1 + len(x) // MAX_POINTS
        size = 4 if len(x) < 500 else 2
        return axes.plot(
            x[::stride], y[::stride], "o", color=colour, markersize=size, markeredgewidth=0, alpha=0.7
        )[0]
    return axes.plot(x, y, "--" if series.style == "dashed" else "-", color=colour, linewidth=1.2)[0]


def _heatmap(figure: Figure, axes: Axes, heatmap: Heatmap) -> None:
    """Draw a heat map over numeric axes, or a matrix with named rows and columns that shows its values."""
    values, x, y = np.asarray(heatmap.values, dtype=float), np.asarray(heatmap.x), np.asarray(heatmap.y)
    if x.dtype.kind not in "OUS":
        figure.colorbar(axes.pcolormesh(x, y, values, shading="nearest"), label=heatmap.label)
        return
    figure.subplots_adjust(left=0.2, bottom=0.2)
    figure.colorbar(axes.imshow(values, cmap="Blues", aspect="auto"), label=heatmap.label)
    if values.size <= MAX_NUMBERED_CELLS:
        axes.set_xticks(range(len(x)), [_truncated(name, 12) for name in x], rotation=30 if len(x) > 5 else 0)
        axes.set_yticks(range(len(y)), [_truncated(name, 12) for name in y])
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > 0.6 * np.nanmax(values) else "black"
            axes.text(
                column,
                row,
                f"{value:.6g}" if value.is_integer() else f"{value:.2g}",
                ha="center",
                va="center",
                color=colour,
            )
