"""Checks a finished fused solve against the real field, at states that the solve visited."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.compiler.errors import CHANGING, Unsupported
from nnode.compiler.specialising import Binding
from nnode.compiler.tracing.calls import Call
from nnode.compiler.translation.function import Rows
from nnode.ode.fused.launch import Launch
from nnode.ode.inspection import Inspection
from nnode.ode.problem import EPSILON

_ROUNDINGS = 8
"""A slope may differ by so many rounding errors of its largest term."""


def _spied_call(
    inspection: Inspection, launch: Launch, binding: Binding, arguments: Sequence[Tensor]
) -> Call:
    """Call the real field with its counters as they are at the end of the solve. It leaves no side effect."""
    pairs = zip(arguments, inspection.call.argument_kinds, strict=True)
    given = [x.detach().requires_grad_() if kind[-1] else x for x, kind in pairs]
    try:
        return inspection.counters.spy_on(
            lambda: Call(inspection.term, given, undoes=True), launch.evaluations - 1
        )
    finally:
        binding.count(-1)


def _is_computed(x: Tensor) -> bool:
    """Whether it is no view, which could show a large rate constant, and has numbers to take a norm of."""
    return internals.view_base(x) is x and x.layout == torch.strided and x.numel() > 0


def _gives_sampled_slope(launch: Launch, late: Call) -> bool:
    """Whether the real field gave the program's slope, to within rounding.

    Near a steady state the slope is a small difference of large terms, and has their rounding error.
    """
    slope, epsilon = late.results[0].detach(), EPSILON[launch.problem.y0.dtype]
    error = launch.sampled_slope_error(slope)
    if error <= math.sqrt(epsilon) or not slope.is_cpu:
        return error <= math.sqrt(epsilon)
    made = [late.tensors[n] for n in range(len(late.arguments), len(late.tensors)) if n not in late.externals]
    terms = [x.detach() for x in made if x.dtype == slope.dtype and _is_computed(x)]
    largest = max(map(float, internals.norm_of_each([slope, *terms], math.inf)))
    return error * float(slope.abs().max()) <= _ROUNDINGS * epsilon * largest < math.inf


def check_against_field(inspection: Inspection, launch: Launch, bindings: list[Binding], rows: Rows) -> None:
    """Call the real field at each row's last evaluation, and in each branch that the solve took.

    At the last it must do what was compiled, with the same tensors and numbers, and give the slope that the
    program did. If not, this raises `Unsupported`. `rows` is as the program was compiled for.
    """
    specialiser = inspection.specialiser
    first = inspection.call
    shared = inspection.shared_arguments()
    arguments = launch.sampled_arguments(first.arguments, shared)
    late = _spied_call(inspection, launch, bindings[0], arguments)
    # Each branch must count as the first call did, and change nothing else.
    for binding in bindings if len(bindings) > 1 else ():
        if [(id(x), n) for x, n in binding.counters] != [(id(x), n) for x, n in bindings[0].counters]:
            raise Unsupported(CHANGING)
        _spied_call(inspection, launch, binding, binding.arguments)
    inspection.late = arguments, late.results[0].detach()
    is_close = _gives_sampled_slope(launch, late)
    if is_close and bindings[0].is_determined and late.repeats(first):
        return
    # Rounding may have been amplified, so a larger difference calls for the check op by op.
    differentiated = inspection.differentiated()
    binding = (
        specialiser.bind(late, differentiated) if is_close else specialiser.trace(arguments, differentiated)
    )
    if not any(map(binding.agrees_with, bindings)):
        raise Unsupported(CHANGING)
    if not is_close:
        specialiser.verify(binding, rows)
