"""The latest estimate of the state at each training row, from which new windows take their first guess."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnode.data import Table
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.scales import means
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.systems.base import System, shared
from nnode.tasks.dynamics.windows import Windows


@dataclass(frozen=True)
class Track:
    """It is kept by row of the file, which every way of cutting records shares, and before any dose."""

    system: System
    table: Table
    scratch: dict[str, Tensor]

    def _rows(self, records: Records, points: Tensor) -> Tensor:
        return torch.from_numpy(records.rows).to(points.device)[points]

    def reset(self, records: Records, states: Tensor) -> None:
        track = self.system.centre.repeat(len(self.table.lines), 1)
        track[records.rows] = states
        self.scratch["track"] = track

    def follow(self, records: Records, shooting: Shooting, nodes: Tensor) -> None:
        """Take the states of a run, which may be that of a system with only the first states."""
        system, windows = shooting.system, shooting.windows
        states = shooting.run(nodes).states
        if system.data.impulses:
            states = states - system.jump(shared, windows.doses)
        alive, track = ~states[..., 0].isnan(), self.scratch["track"]
        track[self._rows(records, windows.points[alive]), : system.size] = states[alive].to(track)

    def nodes(self, records: Records, windows: Windows) -> Tensor:
        return self.scratch["track"][self._rows(records, windows.points[0])]

    def starts(self, records: Records, trained: np.ndarray) -> Tensor:
        """A guess for each record: the track where its first row is `trained`, else from its outputs."""
        first = records.edges[:-1]
        guess = self.system.guess(self.system.constant(means(records)[first]))
        guess[trained] = self.scratch["track"][records.rows[first][trained]]
        return guess
