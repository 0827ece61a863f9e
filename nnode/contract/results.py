"""What a trained task reports: scores, a verdict and plot data. `nnode.runs` draws and stores them."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import ArrayLike
    from torch import Tensor, nn


@dataclass(frozen=True)
class Series:
    """A curve, a set of points or a set of bars, with one `y` for each `x`."""

    label: str
    """The legend's entry, if not empty. Series with the same label share a colour and one entry."""
    x: ArrayLike
    """Numbers or dates; for bars, names too."""
    y: ArrayLike
    """NaN breaks a line."""
    style: Literal["line", "dashed", "points", "bars"] = "line"


@dataclass(frozen=True)
class Band:
    """The shaded area between the curves `lower` and `upper`. Its `label` and `x` are as in `Series`."""

    label: str
    x: ArrayLike
    lower: ArrayLike
    upper: ArrayLike


@dataclass(frozen=True)
class Heatmap:
    """A grid of coloured cells. `label` names the colour bar."""

    values: ArrayLike
    """[len(y), len(x)]"""
    x: ArrayLike
    """The cells' centres, or their names. With names, each cell also shows its value."""
    y: ArrayLike
    label: str = ""


@dataclass(frozen=True)
class Arrows:
    """A vector field (dx, dy) at the points (x, y)."""

    x: ArrayLike
    y: ArrayLike
    dx: ArrayLike
    dy: ArrayLike


@dataclass(frozen=True)
class Plot:
    """One figure of the report and of TensorBoard. With `log_y`, its vertical axis is logarithmic."""

    title: str
    x_label: str
    y_label: str
    layers: list[Series | Band | Heatmap | Arrows]
    """Drawn in order."""
    log_y: bool = False


@dataclass(frozen=True)
class Results:
    """What `Task.results` returns, for metrics.json, the verdict, predictions.csv and the report."""

    metrics: dict[str, Any]
    """In the user's units: `train`, `validation` and `test` where they exist, each a dict of scores;
    `baselines`, a dict of such dicts; and `parameters`. NumPy numbers are fine; NaN is stored as null."""
    verdict: str
    """One or two plain sentences: how good the model is, against the baselines."""
    predictions: pd.DataFrame | None = None
    """The test rows, truth beside prediction."""
    plots: list[Plot] = field(default_factory=list)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Further tables for the run folder, each written as NAME.csv."""


def reported_part(parts: Container[str]) -> str:
    """Return the part that a verdict is about: the first of test, validation and train that is in `parts`."""
    return next(name for name in ("test", "validation", "train") if name in parts)


@dataclass(frozen=True)
class Portable:
    """The model as one module from a tensor in the user's units to another, scalers included."""

    module: nn.Module
    example: Tensor
    """Several plausible rows, made without the training data. The first axis is the batch."""
    inputs: list[str]
    """What the input's columns hold."""
    outputs: list[str]
    """What the output's columns hold."""
    exact: Callable[[Tensor], Tensor] | None = None
    """Set this if `module` takes fixed steps where the trained model solves adaptively: a function that
    maps the same input to the trained model's output. Export compares the two on `example`, and reports
    their deviation. Leave the default, None, if `module` is the trained model itself, even with adaptive
    `ODEBlock`s in it, which export converts and measures on its own."""
