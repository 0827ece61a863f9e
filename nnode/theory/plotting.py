"""The log-log figure with which a result of `nnode.theory` draws itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def loglog_figure(
    curves: Mapping[str, tuple[Any, Any]], style: str, path: str | Path | None, **axis_settings: Any
) -> Figure:
    """Return a figure of these (x, y) `curves` by label, and save it to `path` unless that is None.

    `style` is a Matplotlib format such as "o-", and `axis_settings` go to `Axes.set`.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.loglog(x, y, style, label=label)
    axes.set(**axis_settings)
    axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure
