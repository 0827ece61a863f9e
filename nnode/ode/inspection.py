"""What the first call of a field shows, and how to call the same field again after the solve."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnode.compiler import internals
from nnode.compiler.specialising import Specialiser
from nnode.compiler.tracing.calls import Call, are_equal, name_of
from nnode.compiler.tracing.counters import Counters
from nnode.errors import SolverError
from nnode.ode import aliasing
from nnode.ode.ambient import Ambient
from nnode.ode.problem import Problem
from nnode.ode.terms import Term

CHANGED = (
    "The field is not what it was during the solve, so its derivative would be wrong. Call backward before "
    "changing its attributes or its mode."
)
_KINKED = re.compile(
    "relu|threshold|abs|clamp|clip|hard|where|maskedfill|(?<!soft)(max|min)(?!us)|(?<!g)elu|shrink|sort|topk|median"
    "|fmod|remainder|frac|gridsampl|sign"
)


def are_smooth(names: Iterable[str]) -> bool:
    """Whether none of these torch functions or autograd nodes has a jump in its first or second
    derivative."""
    return not _KINKED.search(" ".join(set(names)).lower().replace("_", ""))


def agree(again: Tensor, first: Tensor, origin: Tensor | float = 0.0) -> bool:
    """Whether a repeated result is the first, up to the rounding of a device's unordered sums."""
    again = again.detach().nan_to_num()
    first = first.detach().nan_to_num()
    precision = torch.finfo(first.dtype).eps
    allowed = precision**0.5 * (first - origin).abs().max() + 16 * precision * first.abs().max()
    return bool((again - first).abs().max() <= allowed)


class Substitution(TorchFunctionMode):
    """Within the block, torch's functions get other tensors in place of some.

    `replacements` is keyed by `id`.
    """

    def __init__(self, replacements: dict[int, Tensor]) -> None:
        self.replacements = replacements

    def _replaced(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return self.replacements.get(id(item), item)
        if isinstance(item, tuple | list) and any(isinstance(each, Tensor | tuple | list) for each in item):
            return (list if isinstance(item, list) else tuple)(map(self._replaced, item))
        return item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: self._replaced(item) for key, item in kwargs.items()} if kwargs else {}
        return func(*map(self._replaced, args), **keywords)

    def applied_to(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The function, run within the block."""

        def substituted(*arguments: Tensor) -> Tensor:
            with self:
                return self._replaced(function(*arguments))

        return substituted


def substituted(term: Term, replacements: dict[int, Tensor]) -> Term:
    """The term, with some of the tensors that it captures replaced."""
    mode = Substitution(replacements)
    return replace(term, field=mode.applied_to(term.field), event=term.event and mode.applied_to(term.event))


class Inspection:
    """Calls a problem's term at the start of the solve.

    Attributes:
        specialiser: Can compile the term.
        counters: Those of the field, in Python objects.
        has_gradient: Whether the first slope or an input of the problem requires a gradient.
        needs_gradient: Whether the solve may be pulled back.
        is_random: Whether the field draws from torch's generators. The torch executor sets it.
        is_current: Whether the user's call of the solver is still in progress. `transforms` sets it.
        call: The call, as it was recorded. If it set something that was unset, such as a cache or a fixed
            sample of noise, then it is a second call, which is like those that follow.
        first_state, first_slope: The state that the field got at the start, and its value there.
        is_steady: False if that second call gave another value.
        writes_into_state: Whether the field changed the state in place.
        late: The arguments and the slope of a late evaluation, once the executor has set them.
    """

    def __init__(self, problem: Problem) -> None:
        self.term, self.ambient = problem.term, Ambient(problem.y0.device)
        self.specialiser = Specialiser(problem.term)
        self.late: tuple[Sequence[Tensor], Tensor] | None = None
        self.is_random = self.is_current = False
        self._is_implicit = bool(problem.scheme.tableau.diagonal)
        arguments = problem.first_arguments()
        version = internals.version(arguments[0])
        self.call = Call(self.term, arguments)
        self.first_state = arguments[0]
        self.first_slope = self.call.results[0]
        self.is_steady = True
        self.writes_into_state = internals.version(arguments[0]) != version
        if any(change.is_initialisation() for change in self.call.changes):
            self._call_again(problem)
        self.counters = Counters([change for change in self.call.changes if change.is_count()])
        self.has_gradient = torch.is_grad_enabled() and (
            self.first_slope.requires_grad or any(x.requires_grad for x in problem.inputs())
        )
        # A field that branches may come to a parameter that its first call did not use.
        self.needs_gradient = self.has_gradient or (torch.is_grad_enabled() and bool(self.call.read))

    def _call_again(self, problem: Problem) -> None:
        """The second call stands for the first, so it is not counted."""
        self.first_slope = self.first_slope.clone()
        self.ambient = Ambient(problem.y0.device)
        with self.again():
            self.call = Call(self.term, problem.first_arguments())
        self.is_steady = agree(self.call.results[0], self.first_slope)
        self.call.changes = [
            replace(x, old=2 * x.old - x.new, new=x.old) if x.is_count() else x for x in self.call.changes
        ]
        Counters([change for change in self.call.changes if change.is_count()]).set_to(1)

    def externals(self) -> list[Tensor]:
        """The tensors that the field captures."""
        return [self.call.tensors[slot] for slot in self.call.externals]

    @cached_property
    def parameters(self) -> list[Tensor]:
        """The captured tensors that need a gradient.

        An executor adds any that the first call did not show.
        """
        made = range(self.call.first_node, self.call.end_node)
        wanted = [x for x in self.externals() if x.requires_grad and not internals.is_func_wrapper(x)]
        return [x for x in wanted if x.grad_fn is None or internals.sequence_number(x.grad_fn) not in made]

    def differentiated(self) -> tuple[bool, ...]:
        """For each of the term's arguments, whether a compiled form needs the derivative by it."""
        inputs = (self.needs_gradient and requires_grad for *_, requires_grad in self.call.argument_kinds[2:])
        return self.needs_gradient or self._is_implicit, False, *inputs

    def shared_arguments(self) -> tuple[bool, ...]:
        """For each of the term's arguments, whether it has no axis for the rows."""
        time = not self.term.time_shape
        return (
            False,
            time,
            *(path.shared for path in self.term.paths),
            *[time] * (self.term.event is not None),
        )

    def only_counts(self) -> bool:
        """Whether the field changes no Python object, apart from counting its calls."""
        return self.is_steady and len(self.counters.changes) == len(self.call.changes)

    def reads_time(self) -> bool:
        """Whether the field may depend on t. A branch on a value may lead to code that does."""
        return bool(self.call.read) or self.call.uses_argument(1)

    def reads_numbers(self) -> bool:
        """Whether the field takes real numbers out of tensors, which torch allows only without a gradient."""
        return any(x.is_floating_point() for _, x in self.call.read)

    def keeps_tensors(self) -> bool:
        """Whether the field stores tensors, such as a penalty, that a loss may later be made from."""
        time = self.call.arguments[1]
        stored = internals.tree_leaves([change.new for change in self.call.changes])
        return any(
            isinstance(x, Tensor) and x is not time and (x.is_floating_point() or x.is_complex())
            for x in stored
        )

    def is_smooth(self) -> bool:
        """Whether the first call used no function with a kink, as far as their names tell."""
        return are_smooth(name_of(record[0]) for record in self.call.records)

    def may_alias(self) -> bool:
        """See `aliasing.has_hidden_term`."""
        return aliasing.has_hidden_term(self.call, self.parameters, self.reads_time())

    def again(self) -> AbstractContextManager[None]:
        """A context for calls that must leave no trace: they draw the solve's random numbers, and change
        no buffer."""
        return self.ambient.restored(self.buffers())

    def buffers(self) -> list[Tensor]:
        """The captured tensors that a call could write into, such as running statistics."""
        plain = [
            x for x in self.externals() if x.layout == torch.strided and not internals.is_func_wrapper(x)
        ]
        return [x for x in plain if not (x.requires_grad or x.is_inference() or 0 in x.stride())]

    def as_it_was(self, replacements: dict[int, Tensor]) -> Term:
        """The term as it was in the solve, with some captured tensors replaced. Use it within `again`.

        That is the user's own function if it still does the same. If not, as after `functional_call` has put
        a module's weights back, it is a replay of the recorded call, provided that this follows one path.
        Otherwise it raises a `SolverError`.
        """
        if self.is_current or self._is_unchanged:
            return substituted(self.term, replacements) if replacements else self.term
        call, has_event = self.call, self.term.event is not None

        def field(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
            return call.replay([y, t, *inputs, *[t] * has_event], replacements)[0]

        def event(t: Tensor, y: Tensor, *inputs: Tensor) -> Tensor:
            return call.replay([y, t, *inputs, t], replacements)[1]

        if call.read or call.opaque or not self._replay_matches(field):
            raise SolverError(CHANGED)
        return replace(self.term, field=field, event=event if has_event else None)

    def _replay_matches(self, field: Callable[..., Tensor]) -> bool:
        """A replay takes the result of an op that it did not see for a constant, which shows at another
        state."""
        if self.late is None or self.is_random:
            return True
        (y, t, *rest), slope = self.late
        return agree(field(t, y.detach().clone(), *rest[: len(self.term.paths)]), slope)

    @cached_property
    def _is_unchanged(self) -> bool:
        pairs = zip(self.call.arguments, self.call.argument_kinds, strict=True)
        try:
            with self.again(), torch.set_grad_enabled(self.call.grad_mode):
                arguments = [x.detach().requires_grad_(kind[-1]).clone() for x, kind in pairs]
                call = Call(self.term, arguments, undoes=True)
        except Exception:  # the field may have been taken apart since
            return False
        used = {id(x) for x in call.tensors}
        seen = set(map(id, self.externals())) & set(map(id, self.parameters))
        same_ops = [record[:3] for record in call.records] == [record[:3] for record in self.call.records]
        # At rest the slope is zero whatever the field's constants are, so those are compared too.
        constants = [
            [each.tensors[n] for n in each.externals if not each.tensors[n].requires_grad]
            for each in (call, self.call)
        ]
        same_constants = len(constants[0]) == len(constants[1]) and all(
            map(are_equal, *constants, strict=True)
        )
        same_call = (same_ops or bool(call.opaque)) and same_constants and seen <= used
        return same_call and agree(call.results[0], self.call.results[0])
