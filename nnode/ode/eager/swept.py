"""The torch executor with the solver's own reverse sweep.

Each evaluation of the field has a small graph of its own, and the arithmetic between them has none. Past a
budget the graphs are dropped, and the sweep takes those steps again.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.errors import SolverError
from nnode.ode.ambient import random_state, set_random_state, unchanged
from nnode.ode.eager.executor import Eager, Evaluation
from nnode.ode.eager.graphs import Parameters, activation_bytes, is_smooth
from nnode.ode.eager.outputs import output_cotangents, start_cotangent
from nnode.ode.failures import gradient_over_budget
from nnode.ode.inspection import CHANGED, Inspection, agree
from nnode.ode.problem import Problem
from nnode.ode.stepping import adjoint
from nnode.ode.stepping.rows import EVENT, Step
from nnode.ode.stepping.scheme import BY_END, BY_POLYNOMIAL, BY_START, COTANGENT, DEGREE, Y

ACTIVATION_BUDGET = 112 * 2**20
"""The heap's gaps between activations can double that. With the states, it stays near 256 MiB."""
STATE_BUDGET = 32 * 2**20
"""Past this, only about √n of n states are kept."""
_GROSS_ERROR = 1e-2
"""If the field cannot be called again, a step is taken as it is unless its relative error is above this."""
_STEP = np.dtype(Step)


@dataclass
class _Record:
    steps: np.ndarray
    """The `Step` of each of the controller's rows."""
    start: Tensor | None
    stages: list[Evaluation] | None
    random_states: list[Any] | None
    """For a random field, the generators' state before each stage."""


def _plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


class Swept(Eager):
    """See `Eager`.

    After `run`, `backward` gives the gradients by the problem's inputs and by `parameters.tensors`.
    """

    def __init__(
        self, problem: Problem, count: int, sample_times: np.ndarray | None, inspection: Inspection
    ) -> None:
        super().__init__(problem, count, sample_times)
        self.inspection, self.controller.keeps_stages = inspection, True
        call = inspection.call
        made = {
            id(x)
            for slot, x in enumerate(call.tensors)
            if x.is_leaf and x.requires_grad and slot not in call.externals
        }
        self.parameters = Parameters(inspection.parameters, len(made))
        self.records: list[_Record] = []
        self.random_states: list[Any] | None = [None] * self.scheme.stages if inspection.is_random else None
        self.restores_random_states = False
        self.smooth, self.stage_bytes, self.last_kept_start = True, 0, 0
        self.step_terms: list[Any] | None = None
        self.input_needs = [path.coefficients.requires_grad for path in self.term.paths]

    # The forward pass.

    def evaluate(self, out: int, stage: int, point: int, keep: bool) -> None:
        if self.random_states is not None and self.restores_random_states:
            set_random_state(self.y0.device, self.random_states[stage])
        elif self.random_states is not None:
            self.random_states[stage] = random_state(self.y0.device)
        if not keep:
            super().evaluate(out, stage, point, keep)
            return
        y = self.slots[point].detach().requires_grad_()
        inputs = [
            x.detach().requires_grad_(need)
            for x, need in zip(self.stage_inputs(stage), self.input_needs, strict=True)
        ]
        # The first evaluation repeats the inspection's, which has updated any running statistics already.
        with (
            torch.enable_grad(),
            unchanged(() if self.evaluations or self.records else self.inspection.buffers()),
        ):
            slope, nodes = self.parameters.evaluate(lambda: self.call_field(stage, y, inputs), [y, *inputs])
        if not self.records and stage == 0:
            self.smooth = is_smooth(nodes)
        if len(self.records) == 1 and not self.stage_bytes and self.problem.settings.gradient == "checkpoint":
            self.stage_bytes = activation_bytes(nodes) + 2 * y.nbytes
        self.kept[stage] = Evaluation(self.times[stage], y, inputs, slope)
        self.slots[out] = slope.detach()

    def commit(self) -> None:
        count, stages = len(self.records), self.scheme.stages
        fits = count * stages * self.stage_bytes <= ACTIVATION_BUDGET
        keeps_start = (
            fits or count * self.y0.nbytes <= STATE_BUDGET or count - self.last_kept_start > math.isqrt(count)
        )
        self.last_kept_start = count if keeps_start else self.last_kept_start
        steps = self.rows[list(_STEP.names or ())].astype(_STEP)
        random_states = self.random_states and list(self.random_states)
        self.records.append(
            _Record(
                steps,
                self.slots[Y] if keeps_start else None,
                list(self.kept) if fits else None,
                random_states,
            )
        )
        t, point, inputs, slope = self.kept[-1]
        self.inspection.late = [point.detach(), t, *inputs], slope.detach()
        super().commit()
        if self.controller.reuses_last_stage:
            self.kept[0] = self.kept[-1]
            if self.random_states:
                self.random_states[0] = self.random_states[-1]

    # The reverse sweep.

    def backward(
        self, by_outputs: Tensor | None, by_final: Tensor | None, retain: bool
    ) -> list[Tensor | None]:
        """Pull back the cotangents of `ys` and of `final`. With `retain`, it can be called again."""
        problem, leaves = self.problem, self.parameters.leaves
        self.by_outputs = by_outputs
        self.by_final = by_final
        self.observer = None
        self.evaluations = 0
        self.slots[COTANGENT], self.restores_random_states = None, True
        self.gradients: list[Tensor | None] = [None] * len(leaves)
        self.impulse_gradient = None if self.impulses is None else torch.zeros_like(self.impulses)
        self.path_gradients = [
            torch.zeros_like(x) if need else None
            for x, need in zip(self.coefficients, self.input_needs, strict=True)
        ]
        self.stage_terms: dict[bool, list[tuple[int, list[Tensor | None]]]] = {True: [], False: []}
        """By whether they are kept, each pullback's stage, and its cotangents of the parameters and then
        of the inputs."""
        self.terms = np.zeros((3, len(leaves) + sum(self.input_needs)))
        self.largest_cotangents = np.zeros(self.count)
        self.configure(largest_cotangents=self.largest_cotangents, substep_limit=0.0)
        # With a random field, the estimate would take the noise for error.
        controls = self.scheme.tableau.adaptive and self.random_states is None
        if controls:
            rtol, atol, floor = problem.settings.derivative_tolerances(self.y0.dtype, self.smooth)
            self.configure(cotangent_rtol=rtol, cotangent_atol=atol, cotangent_floor=floor)
            self.configure(may_alias=self.inspection.may_alias())
        self.configure(terms=self.terms, term_count=self.terms.shape[1])
        self.can_call_field = False
        with ExitStack() as self.contexts, internals.gradient_hooks_suspended(leaves):
            for index in reversed(range(len(self.records))):
                self._pull_back_step(index)
                if not retain:
                    del self.records[index:]
        by_start = _plus(
            self.slots[COTANGENT], None if by_outputs is None else start_cotangent(problem, by_outputs)
        )
        return [
            by_start,
            *([] if self.impulses is None else [self.impulse_gradient]),
            *self.path_gradients,
            *self.gradients,
        ]

    def _prepare_to_call_field(self) -> None:
        """Raises a `SolverError` if the field has changed beyond recovery."""
        if not self.can_call_field:
            self.term = self.inspection.as_it_was({})
            self.contexts.enter_context(self.inspection.again())
            self.can_call_field = True

    def _load(self, index: int) -> _Record:
        self.record = self.records[index]
        self.random_states = self.record.random_states
        self.configure(recorded=(Step * self.count).from_buffer(self.record.steps.data))
        return self.record

    def _retake(self, index: int) -> None:
        """Take a recorded step again, and give the next record its start or check the one that it has."""
        self._load(index)
        adjoint.retake(self, self.controller, 0.0, 1.0)
        if index + 1 < len(self.records):
            after, following = self.state_after_step(), self.records[index + 1]
            running = torch.from_numpy(following.steps["dt"] > 0).to(after.device).view(self.column)
            after = after.where(running, self.y0)  # rows that have ended wait at their start
            if following.start is None:
                following.start = after
            elif not agree(after, following.start, self.slots[Y]):
                raise SolverError(CHANGED)

    def _pull_back_step(self, index: int) -> None:
        if self.records[index].stages is None:
            self._prepare_to_call_field()
            first = next(n for n in range(index, -1, -1) if self.records[n].start is not None)
            for n in range(first, index + 1):
                self._retake(n)
        else:
            self.kept = list(self._load(index).stages or ())
        controller = self.controller
        error = adjoint.pull_back_whole_step(self, controller)
        fraction = controller.first_substep(error)
        if fraction < 1:
            try:
                self._prepare_to_call_field()
            except SolverError:
                if error * (controller.cotangent_rtol + controller.cotangent_atol) > _GROSS_ERROR:
                    raise
                fraction = 1.0
        if fraction == 1:
            adjoint.accept_pullback(self, controller)
        elif not adjoint.pull_back_substeps(self, controller, fraction):
            raise gradient_over_budget(self.problem)

    def load_start(self) -> None:
        self.slots[Y] = self.record.start

    def load_point(self, out: int, stage: int) -> None:
        self.slots[out] = self.kept[stage].point.detach()

    def load_slope(self, out: int, stage: int) -> None:
        self.slots[out] = self.kept[stage].slope.detach()

    def load_cotangents(self) -> None:
        rows, later = self.rows, self.slots[COTANGENT]
        if self.by_final is not None and (ending := rows["next_status"] == EVENT).any():
            later = _plus(
                later, self.by_final.where(torch.from_numpy(ending).to(self.y0.device).view(self.column), 0)
            )
        parts: list[Any] = [None] * (2 + DEGREE)
        if self.by_outputs is not None and (rows["first_output"] < rows["end_output"]).any():
            parts = output_cotangents(self.problem, rows, self.by_outputs)
        self.slots[BY_START] = _plus(later, parts[0])
        self.slots[BY_END] = _plus(later, parts[1])
        self.slots[BY_POLYNOMIAL : BY_POLYNOMIAL + DEGREE] = parts[2:]
        self.stage_terms, self.step_terms = {True: [], False: []}, None

    def pull_back(self, out: int, stage: int, cotangent: int, keep: bool) -> None:
        _, point, inputs, slope = self.kept[stage]
        self.slots[out], seed = None, self.slots[cotangent]
        if seed is not None and slope.requires_grad:
            sources = [
                point,
                *self.parameters.leaves[: len(self.gradients)],
                *(x for x in inputs if x.requires_grad),
            ]
            self.slots[out], *terms = internals.pull_back([slope], [seed], sources)
            self.stage_terms[keep].append((stage, terms))
            self.evaluations += 1

    def propagate(self, stage: int, slot: int) -> None:
        self.slots[slot] = self.matrices[stage].propagate(self.slots[slot])

    def _sum_over_stages(self, kept: bool, weights: Sequence[float]) -> list[Any]:
        totals: list[Any] = [None] * self.terms.shape[1]
        for stage, terms in self.stage_terms[kept]:
            _add_into(totals, terms, weights[stage])
        return totals

    def _terms_of_step(self) -> list[Any]:
        if self.step_terms is None:
            self.step_terms = self._sum_over_stages(True, [1.0] * self.scheme.stages)
        return self.step_terms

    def measure_gradient_terms(self, weighted: bool) -> None:
        weights = self.scheme.residual_weights.tolist() if weighted else [1.0] * self.scheme.stages
        tensors = [*self._sum_over_stages(weighted, weights), *self._terms_of_step()]
        present = [
            n for n, x in enumerate(tensors) if x is not None and x.numel() and x.layout == torch.strided
        ]
        self.terms[:2] = 0
        if present:
            sizes = internals.norm_of_each([tensors[n] for n in present], math.inf)
            self.terms.reshape(-1)[present] = torch.stack([x.to(self.y0) for x in sizes]).tolist()

    def accumulate(self) -> None:
        rows, count = self.rows, len(self.gradients)
        _add_into(self.gradients, self._terms_of_step()[:count], 1.0)
        for n, gradient in enumerate(x for x in self.path_gradients if x is not None):
            weights = self.path_weights(gradient)
            for stage, terms in self.stage_terms[True]:
                if (term := terms[count + n]) is not None:
                    self._add_by_interval(
                        gradient.movedim(1, -1), rows["interval"], term[..., None] * weights[stage]
                    )
        if (
            self.impulse_gradient is not None
            and self.slots[BY_END] is not None
            and rows["ends_on_stop"].any()
        ):
            jump = (
                self.slots[BY_END]
                .where(self.mask("ends_on_stop"), 0)
                .reshape(self.impulse_gradient.shape[1:])
            )
            self._add_by_interval(self.impulse_gradient, rows["interval"] + rows["ends_on_stop"], jump)

    def _add_by_interval(self, totals: Tensor, intervals: np.ndarray, values: Tensor) -> None:
        """The transpose of `by_interval`."""
        totals[int(intervals[0]) if self.count == 1 else (intervals.copy(), np.arange(self.count))] += values


def _add_into(totals: list[Any], terms: Sequence[Any], weight: float) -> None:
    """totals += weight·terms, where None is zero. The totals are tensors of their own."""
    both = [n for n, term in enumerate(terms) if term is not None and totals[n] is not None]
    if both:
        internals.add_each([totals[n] for n in both], [terms[n] for n in both], alpha=weight)
    new = [n for n, term in enumerate(terms) if term is not None and totals[n] is None]
    for n, total in zip(
        new, internals.multiply_each([terms[n] for n in new], weight) if new else (), strict=True
    ):
        totals[n] = total
