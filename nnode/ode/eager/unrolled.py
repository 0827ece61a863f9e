"""The torch executor within autograd's own graph.

That is the fastest way through a few fixed steps. It is also the only way for a field that keeps tensors for
a later loss or writes into its argument, since their gradients do not come through the solve's outputs.
"""

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.ode.eager.executor import Eager, Evaluation
from nnode.ode.eager.graphs import is_smooth, walk
from nnode.ode.problem import Problem
from nnode.ode.stepping.clock import ERROR_SIZE
from nnode.ode.stepping.scheme import ERROR, TEMP3, ZERO, Y


class Unrolled(Eager):
    """See `Eager`.

    Autograd's backward pass cannot refine a step, so an adaptive method controls the error of the derivative
    as it goes: it pulls a fixed irregular cotangent back through each step's error estimate.
    """

    def __init__(self, problem: Problem, count: int, sample_times: np.ndarray | None) -> None:
        super().__init__(problem, count, sample_times)
        y0, tableau = problem.y0, self.scheme.tableau
        self.slots[Y] = self.final = y0.view(y0.shape) if torch.is_grad_enabled() else y0.detach()
        self.impulses = problem.impulses
        self.coefficients = [path.coefficients for path in self.term.paths]
        self.controller.unrolls = True
        self.controls_derivative = tableau.adaptive and not tableau.diagonal
        self.derivative_tolerance = 0.0

    def evaluate(self, out: int, stage: int, point: int, keep: bool) -> None:
        y, inputs = self.slots[point], self.stage_inputs(stage)
        if keep and self.scheme.tableau.diagonal:  # Newton's method needs the Jacobian
            y = y.view(y.shape) if y.requires_grad else y.detach().requires_grad_()
            self.known_slope = None
        self.slots[out] = self.call_field(stage, y, inputs)
        self.kept[stage] = Evaluation(self.times[stage], y, inputs, self.slots[out])

    def synchronise(self) -> None:
        if self.controls_derivative and self.controller.trials and self.slots[Y].requires_grad:
            measurement, size = self.pending.pop(
                next(n for n, x in enumerate(self.pending) if x[0] == ERROR_SIZE)
            )
            self.pending.append((measurement, torch.maximum(size, self._derivative_error())))
        super().synchronise()

    def _derivative_error(self) -> Tensor:
        y = self.slots[Y]
        self.combine(TEMP3, ZERO, ERROR)
        error, size = self.slots[TEMP3], y.numel() // self.count
        if not error.requires_grad:
            return y.new_zeros(())
        if not self.derivative_tolerance:
            first = y.grad_fn is not None and internals.sequence_number(y.grad_fn) + 1
            smooth = is_smooth(walk(error, first)[0])
            rtol, atol, _ = self.problem.settings.derivative_tolerances(y.dtype, smooth)
            self.derivative_tolerance = rtol + atol
        golden = torch.arange(size, dtype=y.dtype, device=y.device) * 0.6180339887 % 1
        cotangent = (1 - 0.9 * golden).expand(self.count, -1).reshape(y.shape)
        (pulled,) = internals.pull_back([error], [cotangent], [y])
        if pulled is None:
            return y.new_zeros(())
        sizes = pulled.nan_to_num(0, 0, 0).abs().reshape(self.count, -1).amax(1) / self.derivative_tolerance
        return sizes[0] if self.count == 1 else sizes
