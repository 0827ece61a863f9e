"""A small network's forward and backward passes on the fused kernels, recorded once for many steps."""

import ctypes
import random
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from nnode.ode.fused.batches import Batch
from nnode.ode.fused.builder import Unfusable
from nnode.ode.fused.layout import Layout
from nnode.ode.fused.program import DTYPE_NAMES, Program, translate
from nnode.ode.fused.recording import Recording
from nnode.ode.native.library import library
from nnode.ode.problem import address
from nnode.ode.reach import Reach
from nnode.ode.stats import tally

MOST_WEIGHTS = 80_000
MOST_WORK = 1_000_000
"""Vector operations in a forward pass. Past these two, torch's matrix products and threads are as fast."""


def _record(network: nn.Module, x: Tensor) -> tuple[Recording, Tensor]:
    """One call that leaves no trace, so that it may come at any step of a run."""
    reach, generators = Reach(network), (random.getstate(), np.random.get_state())
    recording = Recording((x.new_zeros(len(x), 1), x))
    with torch.random.fork_rng(devices=[]), reach.keeping_buffers(), tally() as counts, recording:
        output = network(x)
    if random.getstate() != generators[0] or not all(
        map(np.array_equal, np.random.get_state(), generators[1])
    ):
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        raise Unfusable("it draws random numbers")
    if reason := reach.obstacle() or (counts.solves and "it holds a solve") or recording.reason:
        raise Unfusable(reason)
    if type(output) is not Tensor or output.shape[:1] != x.shape[:1] or output.dtype != x.dtype:
        raise Unfusable("it does not return a row for each row")
    recording.finish([output])
    return recording, output.detach()


class FusedNetwork:
    """`network` on batches shaped like `x`, or `Unfusable`.

    Its trained parameters must be views of `values`, which are read afresh on each pass. All else that it
    reads is taken to stay as it is, which `is_current` checks.
    """

    def __init__(self, network: nn.Module, x: Tensor, values: Tensor, gradient: Tensor) -> None:
        if not values.is_cpu or values.dtype not in DTYPE_NAMES or x.dtype != values.dtype or x.ndim < 2:
            raise Unfusable("it does not take rows of float32 or float64 on the CPU")
        if len(values) > MOST_WEIGHTS or x.numel() > MOST_WORK:
            raise Unfusable("it is so large that torch is as fast")
        self.network, self.values, self.gradient, self.probe = network, values, gradient, x
        recording, output = _record(network, x)
        self.key, self.constants = recording.key(), self._constants(recording)
        self.program = program = translate(recording, 2, len(x), [(1, x[0].numel())], True, moving=False)
        layout = program.layout
        if layout.own_count or program.cost * len(x) > MOST_WORK * layout.lanes:
            raise Unfusable("it has constants for each row, or is so large that torch is as fast")
        self.output = torch.empty(output.shape, dtype=x.dtype)
        self._targets = {(output.shape, x.dtype), (output.squeeze(-1).shape, x.dtype)}
        self._lay_out(program, recording)
        # What leaves no trace in a recording shows at a second point.
        self.probe = 1.1 * x + 0.01
        again, expected = _record(network, self.probe)
        wrong = (self.forward(self.probe) - expected).abs() > torch.finfo(x.dtype).eps ** 0.4 * (
            1 + expected.abs().max()
        )
        if wrong.any() or not self._matches(again):
            raise Unfusable("its program does not give the value that torch does")

    def _place(self, tensor: Tensor) -> int | None:
        """Where a trained parameter begins in `values`."""
        place = (tensor.data_ptr() - self.values.data_ptr()) // self.values.itemsize
        return place if 0 <= place < len(self.values) else None

    def _constants(self, recording: Recording) -> Tensor:
        own = {id(tensor) for tensor in chain(self.network.parameters(), self.network.buffers())}
        parts = []
        for tensor in recording.captured:
            if self._place(tensor) is not None and tensor.requires_grad and id(tensor) in own:
                continue
            # Anything else may have been computed from the weights, and would go stale.
            if self._place(tensor) is not None or not {id(tensor), id(tensor._base)} & own:
                raise Unfusable("it uses a tensor that is neither a parameter nor a buffer")
            parts.append(tensor.detach().reshape(-1))
        return torch.cat([*parts, self.values.new_tensor(recording.numbers)]).to(self.values.dtype)

    def _matches(self, recording: Recording) -> bool:
        return recording.key() == self.key and torch.allclose(
            self._constants(recording), self.constants, 0, 0, True
        )

    def is_current(self) -> bool:
        try:
            return self._matches(_record(self.network, self.probe)[0])
        except Unfusable:
            return False

    def _lay_out(self, program: Program, recording: Recording) -> None:
        """The program reads its numbers from `values`, followed by the constants and its own literals."""
        count, layout = len(self.values), Layout.from_buffer_copy(program.layout)
        places, end = [], count
        for tensor, size in zip([*recording.captured, None], program.sizes, strict=True):
            place = None if tensor is None else self._place(tensor)
            places.append(np.arange(size) + (end if place is None else place))
            end += size * (place is None)
        place_of, arrays = np.concatenate(places), program.arrays
        trained = np.append(np.where(place_of < count, place_of, -1), -1)
        self._indices = {name: place_of[arrays[name]] for name in ("weight_index", "static_index")}
        self._indices["gradient_index"] = trained[arrays["gradient_index"]]
        new, tiles = self.values.new_zeros, -(-layout.rows // layout.lanes)
        self._shared = {
            "flat": torch.cat([self.values, self.constants, self.values.new_tensor(program.literals)]),
            "weights": new(layout.weight_count),
            "sums": new(layout.gradient_count + layout.width),
            "flat_bar": self.gradient,
            "final": self.output,
        }
        self._own = {
            "frames": new(tiles * layout.frame),
            "statics": new(layout.statics),
            "bars": new(layout.frame),
        }
        for name, index in self._indices.items():
            setattr(layout, name, address(index))
        for name, tensor in self._shared.items():
            setattr(layout, name, tensor.data_ptr())
        self._layout = layout
        self._batch = Batch(
            ctypes.addressof(layout),
            self.values.data_ptr(),
            count,
            self.output[0].numel(),
            **{name: tensor.data_ptr() for name, tensor in self._own.items()},
        )
        self._address, self._native = (
            ctypes.addressof(self._batch),
            library(Batch, DTYPE_NAMES[program.dtype]),
        )

    def forward(self, x: Tensor) -> Tensor:
        """The outputs, in a tensor that the next call writes over."""
        x = x.contiguous()
        self._layout.y0 = x.data_ptr()
        self._native["forward"](self._address)
        return self.output

    def backward(self, cotangent: Tensor) -> None:
        """Adds to `gradient`, given that of the last outputs in their shape and dtype."""
        cotangent = cotangent.contiguous()
        self._layout.final_bar = cotangent.data_ptr()
        self._native["backward"](self._address)

    def fits(self, targets: Tensor) -> bool:
        """Whether `targets` lie in memory as the outputs do."""
        return (targets.shape, targets.dtype) in self._targets and targets.is_contiguous() and targets.is_cpu

    def least_squares(self, x: Tensor, targets: Tensor, divisor: float) -> float:
        """Both passes of Σ(outputs − targets)² / divisor, for targets that fit. Returns its value."""
        x, batch = x.contiguous(), self._batch
        self._layout.y0, batch.targets, batch.divisor = x.data_ptr(), targets.data_ptr(), divisor
        self._native["least_squares"](self._address)
        return batch.total
