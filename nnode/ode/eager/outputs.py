"""The outputs that each step covers, from its polynomial, and their transpose."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.ode.problem import Problem
from nnode.ode.stepping.formulas import dense_basis
from nnode.ode.stepping.rows import Step
from nnode.ode.stepping.scheme import DEGREE, Y, slope


def basis(x: np.ndarray, dt: np.ndarray, orders: int) -> np.ndarray:
    """[outputs, orders, DEGREE]: the weights of a step's coefficients, for outputs at the fractions x of
    it."""
    weights = [
        [dense_basis(x, dt, power, order) for power in range(1, DEGREE + 1)] for order in range(orders)
    ]
    return np.array(weights).transpose(2, 0, 1)


def _exact_products(device: torch.device) -> Any:
    """Autocast would round a matrix product to half precision."""
    return (
        torch.autocast(device.type, enabled=False)
        if torch.is_autocast_enabled(device.type)
        else nullcontext()
    )


class Covered:
    """The outputs that the rows' present steps cover, as flat lists."""

    def __init__(self, problem: Problem, rows: np.ndarray) -> None:
        counts = rows["end_output"] - rows["first_output"]
        outputs = problem.schedule.outputs
        self.rows = np.repeat(np.arange(len(rows)), counts)
        self.outputs = np.arange(len(self.rows)) - (np.cumsum(counts) - rows["end_output"])[self.rows]
        times = outputs[self.rows % len(outputs), self.outputs]
        self.dt = rows["dt"][self.rows]
        self.at_end = times >= rows["t_end"][self.rows]
        self.needs_polynomial = problem.output_orders > 1 or not self.at_end.all()
        if self.needs_polynomial:
            self.basis = basis((times - rows["t"][self.rows]) / self.dt, self.dt, problem.output_orders)
            self.basis[self.at_end, 0] = 0  # these outputs are the step's end itself


class Outputs:
    """Collects pieces, and assembles them once: writing into one tensor would copy it in every backward pass.

    A piece is [outputs, orders, features], where the features are those of one row of the controller.
    """

    def __init__(self, problem: Problem, count: int) -> None:
        self.problem, self.count = problem, count
        self.pieces: list[Tensor] = []
        self.places: list[np.ndarray] = []

    def write_start(self, y0: Tensor, rows: np.ndarray) -> None:
        """Write the outputs at the starting time. Their derivatives by time are left at zero."""
        indices, outputs = np.nonzero(np.arange(rows["first_output"].max()) < rows["first_output"][:, None])
        piece = self._of_rows(y0, indices)[:, None]
        self._add(torch.nn.functional.pad(piece, (0, 0, 0, self.problem.output_orders - 1)), indices, outputs)

    def _of_rows(self, state: Tensor, rows: np.ndarray) -> Tensor:
        flat = state.reshape(self.count, -1)
        return flat.expand(len(rows), -1) if self.count == 1 else flat[rows]

    def _add(self, piece: Tensor, rows: np.ndarray, outputs: np.ndarray) -> None:
        self.pieces.append(piece)
        self.places.append(outputs * self.count + rows)

    def write(self, rows: np.ndarray, slots: list[Any], after: Tensor) -> None:
        """Write the outputs of the accepted steps.

        `after` is the state at their end, any impulse included.
        """
        if self.count == 1 and self._write_end(Step.from_buffer(rows.data), after):
            return
        if (rows["first_output"] == rows["end_output"]).all():
            return
        problem, covered = self.problem, Covered(self.problem, rows)
        piece = self._of_rows(after, covered.rows)[:, None]
        if covered.needs_polynomial:
            scheme, y = problem.scheme, slots[Y]
            weights = (
                (problem.schedule.direction * covered.dt)[:, None, None] * covered.basis @ scheme.polynomial
            )
            slopes = torch.stack(
                [slots[slope(stage)].reshape(self.count, -1) for stage in range(scheme.stages)], 1
            )
            with _exact_products(y.device):
                change = y.new_tensor(weights) @ (slopes[0] if self.count == 1 else slopes[covered.rows])
            start = self._of_rows(y, covered.rows)[:, None]
            if covered.at_end.any():
                start = torch.where(
                    torch.from_numpy(covered.at_end).to(y.device)[:, None, None], piece, start
                )
            piece = (
                torch.cat([start + change[:, :1], change[:, 1:]], 1)
                if problem.output_orders > 1
                else start + change
            )
        self._add(piece, covered.rows, covered.outputs)

    def _write_end(self, step: Step, after: Tensor) -> bool:
        """The quick way for a shared step with no output before its end. Returns whether it is one."""
        first, end = step.first_output, step.end_output
        if first < end:
            if self.problem.output_orders > 1 or self.problem.schedule.outputs.item(first) < step.t_end:
                return False
            self.pieces += [after.reshape(1, 1, -1)] * (end - first)
            self.places.append(np.arange(first, end))
        return True

    def assembled(self) -> Tensor:
        """All outputs, in the problem's `output_shape`, and NaN where none was written."""
        shape = self.problem.output_shape()
        values = torch.cat(self.pieces)
        if self.count > 1 or len(values) < shape[0]:
            places = torch.from_numpy(np.concatenate(self.places)).to(values.device)
            values = values.new_full((shape[0] * self.count, *values.shape[1:]), torch.nan).index_copy(
                0, places, values
            )
        return values.view(shape[0], self.count, *values.shape[1:]).transpose(1, 2).reshape(shape)


def output_cotangents(problem: Problem, rows: np.ndarray, cotangent: Tensor) -> list[Tensor | None]:
    """The transpose of `Outputs.write`.

    Returns what the outputs add to the cotangents of the state at the step's start, of the state at its end,
    and of each coefficient of its polynomial. `cotangent` is in the problem's `output_shape`.
    """
    covered = Covered(problem, rows)
    count = len(rows)
    shape = problem.y0.shape
    by_row = cotangent.reshape(len(cotangent), problem.output_orders, count, -1)
    # [outputs, orders, 2 + DEGREE]
    weights = np.zeros((len(covered.rows), problem.output_orders, 2 + DEGREE * covered.needs_polynomial))
    weights[:, 0, 0], weights[:, 0, 1] = 1, covered.at_end
    if covered.needs_polynomial:
        weights[..., 2:] = covered.basis
    with _exact_products(cotangent.device):
        if count == 1:
            mine = by_row[covered.outputs[0] : covered.outputs[-1] + 1].flatten(0, 2)
            sums = cotangent.new_tensor(weights.reshape(len(mine), -1).T) @ mine
        else:
            terms = cotangent.new_tensor(weights).mT @ by_row[covered.outputs, :, covered.rows]
            sums = terms.new_zeros(count, *terms.shape[1:]).index_add_(
                0, torch.from_numpy(covered.rows).to(terms.device), terms
            )
            sums = sums.transpose(0, 1)
    return [*(x.reshape(shape) for x in sums), *[None] * (2 + DEGREE - len(sums))]


def start_cotangent(problem: Problem, cotangent: Tensor) -> Tensor:
    """The transpose of `Outputs.write_start`."""
    outputs = problem.schedule.outputs
    at_start = (outputs == outputs[:, :1]).T
    count = int(at_start.any(1).sum())
    values = cotangent[:count].reshape(count, problem.output_orders, len(outputs), -1)[:, 0]
    if count > 1:
        values = values.where(torch.from_numpy(at_start[:count, :, None]).to(values.device), 0)
    return values.sum(0).view(problem.y0.shape)
