"""The outputs that each step covers, from its dense polynomial."""

from contextlib import nullcontext
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.ode.problem import Problem
from nnode.ode.scheme import DEGREE, Scheme

_POWERS = np.arange(1, DEGREE + 1)
_FEW_TERMS = 5
"""Up to so many, separate sums cost less than one matrix product."""


def dense_weights(scheme: Scheme, x: Any) -> Any:
    """[outputs, stages]: each stage's weight at the fractions x of a unit step. Tensors or arrays."""
    if isinstance(x, Tensor):
        return x[:, None] ** x.new_tensor(_POWERS) @ x.new_tensor(scheme.dense)
    return x[:, None] ** _POWERS @ scheme.dense


class Outputs:
    """Collects pieces, and assembles them once: writing into one tensor would copy it in every backward."""

    def __init__(self, problem: Problem, count: int) -> None:
        self.problem, self.count = problem, count
        self.pieces: list[Tensor] = []
        self.places: list[np.ndarray] = []

    def _copies(self, y: Tensor, rows: np.ndarray, outputs: np.ndarray) -> None:
        if self.count == 1:
            self.pieces += [y] * len(rows)
        elif len(rows):
            self._add(y[rows], rows, outputs)

    def _add(self, piece: Tensor, rows: np.ndarray, outputs: np.ndarray) -> None:
        self.pieces.append(piece)
        self.places.append(outputs * self.count + rows)

    @staticmethod
    def _covered(first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and the index of each output."""
        if len(first) == 1:
            return np.zeros(last[0] - first[0], int), np.arange(first[0], last[0])
        rows = np.repeat(np.arange(len(first)), last - first)
        return rows, np.arange(len(rows)) - (np.cumsum(last - first) - last)[rows]

    def open(self, clocks: np.ndarray) -> None:
        self._copies(self.problem.y0, *self._covered(np.zeros_like(clocks["last"]), clocks["last"]))

    def write(self, executor: Any, after: Tensor) -> None:
        """`after` is the state at the end of the step, any impulse included."""
        clock, clocks, schedule = executor.clock, executor.clocks, self.problem.schedule
        if self.count == 1 and clock.first == clock.last:
            return
        if self.count == 1 and schedule.output_shifts is None:
            wanted = schedule.outputs[0, clock.first : clock.last].tolist()
            if wanted[0] == clock.end or len(wanted) * len(executor.k) <= _FEW_TERMS:
                self.pieces += [after if time == clock.end else self._at(executor, time) for time in wanted]
                return
        rows, outputs = self._covered(clocks["first"], clocks["last"])
        times = schedule.outputs[rows % len(schedule.outputs), outputs]
        inside = times < clocks["end"][rows]
        if schedule.output_shifts is not None:
            # An output that merely coincides with the step's end still moves with its own time.
            on_grid = not self.problem.scheme.tableau.adaptive and self.problem.forcing.kicks is None
            inside |= (clocks["landed"][rows] == 0) | on_grid
        if inside.any():
            self._interpolate(executor, rows[inside], outputs[inside], times[inside])
        self._copies(after, rows[~inside], outputs[~inside])

    def _at(self, executor: Any, time: float) -> Tensor:
        clock, y = executor.clock, executor.y
        (weights,) = dense_weights(self.problem.scheme, np.array([(time - clock.t) / clock.h])).tolist()
        for slope, weight in zip(executor.k, weights, strict=True):
            y = y.add(slope, alpha=executor.h * weight) if weight else y
        return y

    def _interpolate(self, executor: Any, rows: np.ndarray, outputs: np.ndarray, times: np.ndarray) -> None:
        schedule, y = self.problem.schedule, executor.y
        elapsed, h = times - executor.clocks["t"][rows], executor.clocks["h"][rows]
        if schedule.output_shifts is not None:
            (early, stretch), moved = executor.stretch, schedule.output_shifts
            elapsed = moved.new_tensor(elapsed) + moved[rows % len(moved), outputs] - early[rows]
            h = moved.new_tensor(h) + stretch[rows]
        weights = torch.as_tensor(
            schedule.sign * h[:, None] * dense_weights(self.problem.scheme, elapsed / h)
        ).to(y)
        # Autocast would round a matrix product to half precision.
        device = y.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            if self.count == 1:
                slopes = torch.stack(executor.k).reshape(len(executor.k), -1)
                piece = torch.addmm(y.reshape(-1), weights, slopes).view(-1, *y.shape)
            else:
                slopes = torch.stack(executor.k, 1).reshape(self.count, len(executor.k), -1)[rows]
                piece = y[rows] + torch.bmm(weights[:, None], slopes).view(-1, *y.shape[1:])
        self._add(piece, rows, outputs)

    def assembled(self) -> Tensor:
        y0, length = self.problem.y0, self.problem.schedule.outputs.shape[1]
        if self.count == 1:
            # The pieces are in order. Each is one state, or several along a new axis.
            runs = groupby(self.pieces, lambda piece: piece.ndim == y0.ndim)
            blocks = [
                block for single, run in runs for block in ([torch.stack(list(run))] if single else run)
            ]
            if missing := length - sum(map(len, blocks)):
                blocks.append(y0.new_full((missing, *y0.shape), torch.nan))
            return torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        values = torch.cat(self.pieces)
        places = torch.from_numpy(np.concatenate(self.places)).to(y0.device)
        empty = values.new_full((length * self.count, *values.shape[1:]), torch.nan)
        return empty.index_copy(0, places, values).view(length, *y0.shape)
