"""A problem as a function of explicit tensors, and the larger problems that give its tangent and its
batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.ode.inspection import Inspection
from nnode.ode.packing import Packing, packing_of
from nnode.ode.problem import Problem
from nnode.ode.terms import Path, Term

_TANGENT_AIM = 0.1
"""A tangent in the error norm gets this fraction of the error that the reverse sweep lets pass."""


@dataclass(frozen=True)
class Instance:
    """A system with its tensors filled in."""

    problem: Problem
    """All but the term's field and event, which `term_for` gives."""
    parameters: Sequence[Tensor]
    term_for: Callable[[Sequence[Tensor]], Term]
    """The term, with these tensors in place of `parameters`. Only its field and event count."""
    result: Callable[[Tensor], Tensor]
    """From the problem's outputs or its final state, the system's. It is linear."""

    def runnable(self) -> Problem:
        """The whole problem."""
        functions = self.term_for(self.parameters)
        return replace(
            self.problem, term=replace(self.problem.term, field=functions.field, event=functions.event)
        )


System = Callable[[Sequence[Tensor]], Instance]
"""Its problem's inputs and its parameters are linear in the tensors that it is given."""


def system_of(problem: Problem, inspection: Inspection) -> System:
    """The user's own problem.

    It takes the tensors of `Problem.inputs`, and then the inspection's parameters.
    """
    count = len(problem.inputs())
    originals = list(inspection.parameters)

    def term_for(parameters: Sequence[Tensor]) -> Term:
        return inspection.as_it_was(dict(zip(map(id, originals), parameters, strict=True)))

    def system(tensors: Sequence[Tensor]) -> Instance:
        y0, *rest = tensors[:count]
        impulses = None if problem.impulses is None else rest.pop(0)
        paths = tuple(Path(x, path.shared) for x, path in zip(rest, problem.term.paths, strict=True))
        settings = problem.settings if inspection.is_current else replace(problem.settings, observer=None)
        filled = replace(
            problem, y0=y0, impulses=impulses, term=replace(problem.term, paths=paths), settings=settings
        )
        return Instance(filled, tensors[count:], term_for, lambda x: x)

    return system


def jvp(
    function: Callable[..., Tensor], primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """A function's value and its forward derivative.

    Outside `torch.func` it is the pullback of the pullback. That works for anything with a second derivative,
    even a function that calls autograd itself or has a custom backward, where torch's forward mode does not.
    """
    if internals.func_transform_is_active():
        return torch.func.jvp(
            function, tuple(x.clone() for x in primals), tuple(x.clone() for x in tangents)
        )[:2]
    keeps_graph, change = torch.is_grad_enabled(), None
    with torch.enable_grad():
        # New tensors, so that the derivative by one does not pass through another.
        variables = [(x if keeps_graph else x.detach()).clone().requires_grad_() for x in primals]
        value = function(*variables)
        if value.requires_grad:
            cotangent = torch.zeros_like(value).requires_grad_()
            gradients = torch.autograd.grad(value, variables, cotangent, create_graph=True, allow_unused=True)
            pairs = [
                (g, v) for g, v in zip(gradients, tangents, strict=True) if g is not None and g.requires_grad
            ]
            if pairs:
                outputs, directions = zip(*pairs, strict=True)
                (change,) = torch.autograd.grad(
                    outputs, cotangent, directions, create_graph=keeps_graph, allow_unused=True
                )
    return value if keeps_graph else value.detach(), torch.zeros_like(value) if change is None else change


def tangent_system(base: System, smooth: bool) -> System:
    """It takes the base's tensors and then their tangents, and its results are the tangents of the base's.

    Its state is the pair of the base's state and that state's tangent. `smooth` says whether the field has
    two continuous derivatives.
    """

    def system(tensors: Sequence[Tensor]) -> Instance:
        directions = tensors[len(tensors) // 2 :]
        primal = base(tensors[: len(tensors) // 2])
        tangent = base(directions)
        problem = primal.problem
        count = len(primal.parameters)
        path_count = len(primal.problem.term.paths)
        packing = Packing(True, *[(problem.y0.shape, problem.y0.dtype)] * 2)

        def term_for(parameters: Sequence[Tensor]) -> Term:
            def field(t: Tensor, pair: Tensor, *inputs: Tensor) -> Tensor:
                def slope(y: Tensor, *rest: Tensor) -> Tensor:
                    return primal.term_for(rest[path_count:]).field(t, y, *rest[:path_count])

                y, change = packing.unpack(pair)
                primals = y, *inputs[:path_count], *parameters[:count]
                return packing.pack(jvp(slope, primals, (change, *inputs[path_count:], *parameters[count:])))

            def event(t: Tensor, pair: Tensor, *inputs: Tensor) -> Tensor:
                own: Any = primal.term_for(parameters[:count]).event
                return own(t, packing.unpack(pair)[0], *inputs[:path_count])

            return replace(problem.term, field=field, event=problem.term.event and event)

        settings, y0 = problem.settings, problem.y0
        rtol, atol = (_TANGENT_AIM * x for x in settings.derivative_tolerances(y0.dtype, smooth)[:2])
        # The tangent is linear in the directions, so its atol scales with their largest entry.
        size = torch.stack([x.detach().abs().max().to(y0) for x in directions if x.numel()]).max()
        tolerances = (settings.rtol, rtol), (settings.atol, max(atol, rtol / 1000) * size.where(size > 0, 1))
        each = [packing.pack([x + torch.zeros_like(y0) for x in pair]) for pair in tolerances]
        doubled = replace(
            problem,
            y0=packing.pack((y0, tangent.problem.y0)),
            packing=packing,
            impulses=None
            if problem.impulses is None
            else torch.cat([problem.impulses, tangent.problem.impulses], 2),  # type: ignore[list-item]
            term=replace(problem.term, paths=(*problem.term.paths, *tangent.problem.term.paths)),
            settings=replace(settings, rtol=each[0], atol=each[1], norm=None, observer=None),
        )
        parameters = *primal.parameters, *tangent.parameters
        return Instance(doubled, parameters, term_for, lambda x: primal.result(packing.unpack(x)[1]))

    return system


def can_batch(problem: Problem) -> bool:
    """Whether copies of the problem can be rows of one.

    Events and failures are reported for the user's rows.
    """
    term, settings = problem.term, problem.settings
    rows_have_inputs = problem.impulses is not None or not all(path.shared for path in term.paths)
    is_plain = not (term.event or settings.flags_failures or settings.norm or settings.observer)
    return is_plain and (bool(term.time_shape) or not rows_have_inputs)


def batched_system(base: System, size: int, is_mapped: Sequence[bool]) -> System:
    """The base for `size` entries at once. Its results, and the tensors that are mapped, have a new first
    axis.

    If each row has its own time, the batch has size·rows rows. Otherwise each entry's whole state is one row.
    """
    dims = tuple(0 if mapped else None for mapped in is_mapped)

    def system(tensors: Sequence[Tensor]) -> Instance:
        first = [x[0] if mapped else x for x, mapped in zip(tensors, is_mapped, strict=True)]
        one = base(first)
        problem = one.problem
        term = one.problem.term
        settings = one.problem.settings
        schedule = one.problem.schedule
        by_row = bool(term.time_shape)

        def contents(*entry: Tensor) -> tuple[list[Tensor], list[Tensor], Sequence[Tensor]]:
            own = base(entry)
            tolerances = own.problem.settings.rtol, own.problem.settings.atol
            return (
                own.problem.inputs(),
                [x for x in tolerances if isinstance(x, Tensor)],
                list(own.parameters),
            )

        def merged(x: Tensor, axis: int = 0) -> Tensor:
            """From a first axis of entries to the axis of the rows."""
            return x.movedim(0, axis).flatten(axis, axis + by_row)

        def by_entry(x: Tensor, axis: int = 0) -> Tensor:
            return (x.unflatten(axis, (size, -1)) if by_row else x).movedim(axis, 0)

        (y0, *rest), tolerances, copies = torch.vmap(contents, dims)(*tensors)
        # A parameter that is not mapped stays one tensor, so that a product with it is one matrix product.
        shared = {id(x) for x, mapped in zip(first, is_mapped, strict=True) if not mapped}
        parameters = [x if id(x) in shared else each for x, each in zip(one.parameters, copies, strict=True)]
        parameter_dims = [None if id(x) in shared else 0 for x in one.parameters]

        def term_for(parameters: Sequence[Tensor]) -> Term:
            def slope(t: Tensor, y: Tensor, inputs: list[Tensor], own: list[Tensor]) -> Tensor:
                return one.term_for(own).field(t, y, *inputs)

            def field(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
                mapped = torch.vmap(slope, (0 if by_row else None, 0, 0, parameter_dims))
                return merged(
                    mapped(
                        by_entry(t) if by_row else t,
                        by_entry(y),
                        list(map(by_entry, inputs)),
                        list(parameters),
                    )
                )

            return replace(term, field=field)

        impulses = None if problem.impulses is None else merged(rest.pop(0), 1)
        rtol, atol = (
            merged(tolerances.pop(0)) if isinstance(x, Tensor) else x for x in (settings.rtol, settings.atol)
        )
        outputs, stops = (
            np.tile(x, (size if len(x) > 1 else 1, 1)) for x in (schedule.outputs, schedule.stops)
        )
        time_shape = (size * term.time_shape[0], *term.time_shape[1:]) if by_row else ()
        batch = replace(
            problem,
            y0=merged(y0),
            packing=packing_of(merged(y0)),
            impulses=impulses,
            term=replace(term, time_shape=time_shape, paths=tuple(Path(merged(x, 2)) for x in rest)),
            schedule=replace(schedule, outputs=outputs, stops=stops),
            settings=replace(settings, rtol=rtol, atol=atol),
        )
        return Instance(
            batch, parameters, term_for, lambda x: torch.vmap(one.result)(by_entry(x, x.ndim - batch.y0.ndim))
        )

    return system
