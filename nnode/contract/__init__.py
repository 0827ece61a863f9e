"""The interface between what is learned (a `Task` and its `Stage`s) and how it is optimised and stored."""

from nnode.contract.draw import Draw
from nnode.contract.results import Arrows, Band, Heatmap, Plot, Portable, Results, Series, reported_part
from nnode.contract.stage import Loss, NetworkStage, Stage
from nnode.contract.task import Task

__all__ = [
    "Arrows",
    "Band",
    "Draw",
    "Heatmap",
    "Loss",
    "NetworkStage",
    "Plot",
    "Portable",
    "Results",
    "Series",
    "Stage",
    "Task",
    "reported_part",
]
