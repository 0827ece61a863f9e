"""Forward mode, higher derivatives and `torch.func`, from solves and their first reverse sweep alone.

Seen as a function F of its tensors, a solve has these rules:

- Its forward derivative is the solve of a larger system, the state with its tangent, whose steps suit both.
- The derivative of its pullback is the pullback of that larger solve, since second derivatives are symmetric.
- Under `vmap` it is a solve of more rows, or else one solve for each entry.

So every derivative of every order has error control, runs on either executor, and works with implicit
methods.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nnode.compiler import internals
from nnode.errors import NnodeError, UsageError
from nnode.ode.ambient import set_random_state
from nnode.ode.inspection import Inspection
from nnode.ode.problem import Outcome, Problem
from nnode.ode.stats import Stats
from nnode.ode.systems import System, batched_system, can_batch, system_of, tangent_system

Run = Callable[[Problem, Stats], Outcome]


def is_dual(x: Tensor) -> bool:
    """Whether the tensor carries a tangent of `torch.autograd.forward_ad`."""
    return forward_ad.unpack_dual(x).tangent is not None


def _is_transformed(x: Tensor) -> bool:
    return internals.is_func_wrapper(x) or (internals.forward_ad_is_active() and is_dual(x))


def applies(problem: Problem, inspection: Inspection) -> bool:
    """Whether a solve within a transform goes through `solve`.

    A pullback there comes after the transformed function has returned, and needs the field again. If that may
    have changed by then and cannot be replayed, since it branches, the solve is unrolled in place.
    """
    tensors = [*problem.inputs(), *inspection.externals()]
    if not internals.func_transform_is_active():
        return any(map(_is_transformed, tensors))
    return not (
        inspection.call.read and any(x.requires_grad and internals.is_func_wrapper(x) for x in tensors)
    )


@dataclass(eq=False)
class _Solver:
    """A system as a function of its tensors, which returns `ys` and `final`.

    Attributes:
        problem, inspection: The user's, from which the system was derived.
        stats: Those of the user's solve, while this is that solve. Any other only repeats it.
        outcomes: Of the user's solve, one for each entry of a batch that was solved alone.
    """

    system: System
    problem: Problem
    inspection: Inspection
    run: Run
    stats: Stats | None = None
    outcomes: list[Outcome] = field(default_factory=list)

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        instance, ambient = self.system(tensors), self.inspection.ambient
        if self.stats and self.inspection.is_current:
            set_random_state(ambient.device, ambient.random)
            outcome = self.run(instance.runnable(), self.stats)
            self.outcomes.append(outcome)
        else:
            with self.inspection.again():
                outcome = self.run(instance.runnable(), Stats(1))
        return instance.result(outcome.ys), instance.result(outcome.final)

    def tangent(self) -> _Solver:
        """Takes the tensors and then their tangents, and returns the tangents of the results."""
        return replace(self, system=tangent_system(self.system, self.inspection.is_smooth()), stats=None)

    def mapped(self, function: Any, size: int, dims: Sequence[int | None], tensors: Sequence[Tensor]) -> Any:
        """The results of `_Apply` or `_PullBack` under `vmap`, with the entries along their first axis."""
        if can_batch(self.problem):
            # In a pullback each entry has a gradient of its own, and so needs a copy of every tensor.
            is_mapped = [function is _PullBack or dim is not None for dim in dims]
            batch = [
                _leading(x, dim, size) if mapped else x
                for x, dim, mapped in zip(tensors, dims, is_mapped, strict=True)
            ]
            system = batched_system(self.system, size, is_mapped[:-2] if function is _PullBack else is_mapped)
            try:
                return function.apply(replace(self, system=system), *batch)
            except NnodeError:
                raise
            except RuntimeError:  # the field does what `vmap` cannot, such as branching or calling autograd
                pass
        results = [function.apply(self, *_entry(tensors, dims, index)) for index in range(size)]
        return tuple(map(torch.stack, zip(*results, strict=True)))


def _zeros_for_none(values: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(x) if value is None else value for value, x in zip(values, like, strict=True)]


def _entry(tensors: Sequence[Tensor], dims: Sequence[int | None], index: int) -> list[Tensor]:
    return [x if dim is None else x.select(dim, index) for x, dim in zip(tensors, dims, strict=True)]


def _leading(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


class _Apply(torch.autograd.Function):
    """F(tensors)"""

    @staticmethod
    def forward(solver: _Solver, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ys, final = solver(*(x.detach() for x in tensors))
        return ys.detach(), final.detach().clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.solver = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, *internals.map_batched(
            partial(_PullBack.apply, ctx.solver, *ctx.saved_tensors), cotangents
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        return _Apply.apply(
            ctx.solver.tangent(), *ctx.saved_tensors, *_zeros_for_none(tangents, ctx.saved_tensors)
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, solver: _Solver, *tensors: Tensor) -> Any:
        return solver.mapped(_Apply, info.batch_size, in_dims[1:], tensors), (0, 0)


class _PullBack(torch.autograd.Function):
    """The gradient of ⟨cotangents, F(tensors)⟩ by the tensors.

    Its arguments are those, and then the two cotangents.
    """

    @staticmethod
    def forward(solver: _Solver, *arguments: Tensor) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_(x.is_floating_point() or x.is_complex()) for x in arguments[:-2]]
        with torch.enable_grad():
            results = solver(*leaves)
        outputs = [x for x in results if x.requires_grad]
        cotangents = [g for x, g in zip(results, arguments[-2:], strict=True) if x.requires_grad]
        wanted = [x for x in leaves if x.requires_grad]
        found = iter(internals.pull_back(outputs, cotangents, wanted) if outputs else [None] * len(wanted))
        gradients = [next(found) if x.requires_grad else None for x in leaves]
        return tuple(x.clone() for x in _zeros_for_none(gradients, leaves))

    setup_context = _Apply.setup_context

    @staticmethod
    def _second_order(ctx: Any, directions: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The derivative of the gradient in a direction of the tensors."""
        tensors, cotangents = ctx.saved_tensors[:-2], ctx.saved_tensors[-2:]
        return _PullBack.apply(ctx.solver.tangent(), *tensors, *directions, *cotangents)[: len(tensors)]

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> Any:
        return None, *internals.map_batched(partial(_PullBack._pull_back, ctx), directions)

    @staticmethod
    def _pull_back(ctx: Any, *directions: Tensor) -> Any:
        by_cotangents: Any = None, None
        if any(ctx.needs_input_grad[-2:]):
            by_cotangents = _Apply.apply(ctx.solver.tangent(), *ctx.saved_tensors[:-2], *directions)
        return *_PullBack._second_order(ctx, directions), *by_cotangents

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> Any:
        tangents = _zeros_for_none(given, ctx.saved_tensors)
        through_cotangents = _PullBack.apply(ctx.solver, *ctx.saved_tensors[:-2], *tangents[-2:])
        return tuple(
            map(torch.add, _PullBack._second_order(ctx, tangents[:-2]), through_cotangents, strict=True)
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, solver: _Solver, *arguments: Tensor) -> Any:
        return solver.mapped(_PullBack, info.batch_size, in_dims[1:], arguments), (0,) * (len(arguments) - 2)


def solve(problem: Problem, inspection: Inspection, stats: Stats, run: Run) -> Outcome:
    """Solve within a transform of `torch.func`, or with the dual tensors of forward mode."""
    parameters = [x for x in inspection.externals() if x.requires_grad or _is_transformed(x)]
    inspection.parameters, inspection.is_current = parameters, True
    solver = _Solver(system_of(problem, inspection), problem, inspection, run, stats)
    try:
        ys, final = _Apply.apply(solver, *problem.inputs(), *parameters)
    finally:
        inspection.is_current = False
    first, *others = (outcome.rows[: problem.packing.rows] for outcome in solver.outcomes)
    unrounded = solver.outcomes[0].unrounded_final
    solver.outcomes.clear()
    if any(
        (rows["status"] != first["status"]).any() or (rows["t_reached"] != first["t_reached"]).any()
        for rows in others
    ):
        raise UsageError(
            "Under vmap, all entries must have the same events and failures. Solve them as rows instead."
        )
    # Under vmap the solve had the rows of all entries, and its last state belongs to none of them.
    is_own = unrounded is not None and not internals.is_mapped(final)
    return Outcome(ys, final, first, int(first["status"].max()), unrounded if is_own else None)


def differentiable_pullback(
    problem: Problem, inspection: Inspection, cotangents: Sequence[Tensor | None], run: Run
) -> list[Tensor]:
    """A finished solve's gradients by the problem's inputs and the inspection's parameters, with a graph."""
    shapes = problem.output_shape(), problem.y0.shape
    given = [
        problem.y0.new_zeros(shape) if x is None else x for x, shape in zip(cotangents, shapes, strict=True)
    ]
    solver = _Solver(system_of(problem, inspection), problem, inspection, run)
    return internals.map_batched(
        partial(_PullBack.apply, solver, *problem.inputs(), *inspection.parameters), given
    )
