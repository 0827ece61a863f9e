"""First-order steps of a small network as compiled code, where Python would take most of the time."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnode.compiler import internals
from nnode.compiler.backend.batch import Batch
from nnode.compiler.backend.group import Group
from nnode.compiler.backend.lowering import DTYPE_NAMES
from nnode.compiler.errors import Unsupported
from nnode.compiler.specialising import Specialiser
from nnode.compiler.tracing.calls import Call
from nnode.compiler.tracing.effects import Effects
from nnode.compiler.translation.function import Rows
from nnode.compiler.verification import flat_constants
from nnode.contract import Loss, NetworkStage
from nnode.ode.ambient import Ambient
from nnode.training.weights import FlatWeights

MAX_WEIGHTS = 80_000
MAX_WORK = 1_000_000
"""Vector operations in a forward pass. Past these two, torch's matrix products and threads are as fast."""
ENSEMBLE_ALLOWANCE = 2
"""An ensemble is compiled whole or not at all, so one of its members may be this many times as large."""
MAX_SHAPES = 16
"""Batches of ever new shapes, such as padded sequences, would spend their time being compiled."""
CHECK_INTERVAL = 64
"""The network itself is run on one batch in so many, and on some of the first, and compared."""


class CompiledNetwork:
    """`network` on batches shaped like `x`.

    Raises `Unsupported` if it has no compiled form that trains alike, or if it exceeds `allowance` times
    `MAX_WEIGHTS` or `MAX_WORK`.
    """

    def __init__(self, network: nn.Module, x: Tensor, weights: FlatWeights, allowance: int = 1) -> None:
        values, max_work = weights.values, allowance * MAX_WORK
        if not values.is_cpu or values.dtype not in DTYPE_NAMES or x.dtype != values.dtype or x.ndim < 2:
            raise Unsupported("it does not take rows of float32 or float64 on the CPU")
        if (
            sum(one.numel() for one in network.parameters() if one.requires_grad) > allowance * MAX_WEIGHTS
            or x.numel() > max_work
        ):
            raise Unsupported("it is so large that torch is as fast")
        if x.requires_grad or any(map(internals.has_gradient_hooks, weights.parameters)):
            raise Unsupported("its gradient must pass through autograd")
        self.network, self.parameters, self.steps = network, weights.parameters, 0
        specialiser = Specialiser(self._outputs, weights.parameters)
        binding = specialiser.trace([x], differentiated=[False])
        assert binding.trace
        self.first_call, output = binding.trace.call, binding.trace.call.results[0]
        if self.first_call.changes or binding.counters:  # a counter is a Python number that each call raises
            raise Unsupported("it has a side effect")
        trained = set(map(id, weights.parameters))
        if any(x.requires_grad and id(x) not in trained for x in binding.captured):
            raise Unsupported("it uses a tensor that was computed from the weights beforehand")
        if output.shape[:1] != x.shape[:1] or output.dtype != x.dtype:
            raise Unsupported("it does not return a row for each row")
        executable, captured, numbers = specialiser.executable(
            [binding], Rows(len(x), shared=(False,), dtype=x.dtype), differentiated=[False]
        )
        program = executable.program
        if len(executable.output_sizes) > 1 or program.cost * len(x) > max_work * program.lanes:
            raise Unsupported("it branches on its input, or is so large that torch is as fast")
        with torch.no_grad():
            self.batch = Batch(executable, flat_constants(captured, numbers, x.dtype))
        self.trained = trained & set(map(id, captured))
        # Each pass then reads the weights as they are, and adds to their gradients.
        self.batch.follow(captured, [x.grad if id(x) in trained else None for x in captured])
        self.output = self.batch.output.view(output.shape)
        self._target_kinds = {(output.shape, x.dtype), (output.squeeze(-1).shape, x.dtype)}

    def _outputs(self, x: Tensor) -> list[Tensor]:
        output = self.network(x)
        if type(output) is not Tensor:
            raise Unsupported("it does not return one tensor")
        return [output]

    def is_due_for_check(self) -> bool:
        """Count a step, and say whether `agrees_with_network` should be asked before it."""
        self.steps += 1
        return self.steps in (2, 4, 8) or self.steps % CHECK_INTERVAL == 0

    def agrees_with_network(self, x: Tensor) -> bool:
        """Whether the network still does what was compiled, and gives the same outputs for this batch."""
        with Ambient(x.device).restored(self.network.buffers()):
            call = Call(self._outputs, [x.clone()], undoes=True)
        if (
            call.changes
            or not call.repeats(self.first_call)
            or any(map(internals.has_gradient_hooks, self.parameters))
        ):
            return False
        expected = call.results[0].detach()
        allowed = math.sqrt(torch.finfo(x.dtype).eps) * (1 + float(expected.nan_to_num(0, 0, 0).abs().max()))
        return torch.allclose(self.forward(x), expected, 0, allowed, equal_nan=True)

    def forward(self, x: Tensor) -> Tensor:
        """The outputs, in a tensor that the next call writes over."""
        self.batch.forward(x.contiguous())
        return self.output

    def matches(self, targets: Tensor) -> bool:
        """Whether `targets` lie in memory as the outputs do."""
        return (
            (targets.shape, targets.dtype) in self._target_kinds
            and targets.is_contiguous()
            and targets.is_cpu
        )


class _AutogradSearch(TorchFunctionMode):
    """Within the block, taking a gradient raises `Unsupported`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise Unsupported("its loss takes a gradient")
        return func(*args, **(kwargs or {}))


class Fusing:
    """Computes the loss and the gradient of a stage's batches with a compiled network, where there is one.

    If the stage's `network` is a `ModuleList`, it is an ensemble. A batch then holds the inputs of each
    member and then the targets. If there are several members, `compare` gets their outputs stacked as
    `[members, rows, ...]`. If `stage.divisor` returns c, the loss is the members' mean of ‖outputs −
    targets‖²/c. Each member is compiled on its own, so that its weights stay in the processor's cache, and
    the members share the threads.
    """

    def __init__(self, stage: NetworkStage, weights: FlatWeights) -> None:
        self.stage, self.weights = stage, weights
        self.members = list(stage.network) if type(stage.network) is nn.ModuleList else [stage.network]
        self.networks: dict[tuple[int, torch.Size, torch.dtype], CompiledNetwork | None] = {}
        self.may_have_changed: set[CompiledNetwork | None] = set()
        self.given_up = False
        """Whether all further steps go through torch."""

    def refresh(self) -> None:
        """Say that the network may have been changed, as by a callback.

        Before its next step it is compared with its compiled form, and compiled again if they differ.
        """
        self.may_have_changed = set(self.networks.values())

    def _give_up(self) -> None:
        self.networks, self.given_up = dict.fromkeys(self.networks), True

    def network_for(self, x: Tensor, member: int = 0) -> CompiledNetwork | None:
        """The compiled `member` for batches like `x`, if there is one. Now and then it is checked on `x`."""
        key = member, x.shape, x.dtype
        compiled = self.networks.get(key)
        if compiled and compiled in self.may_have_changed:
            self.may_have_changed.remove(compiled)
            if not compiled.agrees_with_network(x):
                del self.networks[key]
        elif compiled and compiled.is_due_for_check() and not compiled.agrees_with_network(x):
            self._give_up()  # it changes unannounced, so it cannot be trusted
        if not (self.given_up or key in self.networks) and len(self.networks) < MAX_SHAPES * len(
            self.members
        ):
            allowance = ENSEMBLE_ALLOWANCE if len(self.members) > 1 else 1
            try:
                self.networks[key] = CompiledNetwork(self.members[member], x, self.weights, allowance)
            except Unsupported:
                self.networks[key] = None
        return self.networks.get(key)

    def _compare(self, outputs: Tensor, batch: tuple[Tensor, ...], is_new: bool) -> Loss | None:
        """The loss of compiled outputs. None if it needs the network's graph, as a gradient penalty does.

        That is looked for only if `is_new`, on the first step of a newly compiled network. If computing
        the loss has a side effect, the compiled networks are checked again before their next step.
        """
        search = _AutogradSearch() if is_new else nullcontext()
        try:
            with Effects() as effects, search:
                loss = self.stage.compare(outputs, batch)
        except Unsupported:
            return None
        if effects.changes:  # a loss of the user's may change the network, as a callback may
            self.refresh()
        return loss

    def differentiate(self, batch: tuple[Tensor, ...]) -> Loss | float | None:
        """The loss, with its gradient added to the weights'. None if this batch must go through torch."""
        *inputs, targets = batch
        if len(inputs) != len(self.members):
            return None
        networks = [compiled for k, x in enumerate(inputs) if (compiled := self.network_for(x, k))]
        if len(networks) < len(inputs):
            return None
        count, inputs = len(networks), [x.contiguous() for x in inputs]
        used = [weight for one in networks for weight in one.trained]
        group = Group([one.batch for one in networks], independent=len(used) == len(set(used)))
        if all(one.matches(targets) for one in networks) and (divisor := self.stage.divisor(targets)):
            return group.squared_error(inputs, targets, count * divisor)
        group.forward(inputs)
        outputs = [one.output.detach().requires_grad_() for one in networks]
        # The loss may write into what it gets, so it gets a copy. An ensemble's are stacked.
        copy = torch.stack(outputs) if count > 1 else outputs[0].clone()
        loss = self._compare(copy, batch, networks[0].steps == 0)
        if loss is None:
            self._give_up()
            return None
        if loss.total.requires_grad:
            loss.total.backward(inputs=[*outputs, *self.weights.parameters])
        if cotangents := [output.grad.contiguous() for output in outputs if output.grad is not None]:
            group.backward(cotangents)  # the outputs were stacked, so either all have one or none has
        return loss
