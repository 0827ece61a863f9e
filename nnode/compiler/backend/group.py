"""Runs the passes of several batches side by side, one batch to a thread."""

import ctypes
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import torch
from torch import Tensor

from nnode.compiler.backend.batch import Batch
from nnode.compiler.backend.lowering import native
from nnode.compiler.native import threads
from nnode.compiler.native.library import address_of
from nnode.compiler.native.struct import Ints, Struct, call, entry, struct


@struct
class _Calls(Struct):
    """Calls of one C function, which the threads of a team share out."""

    TITLE = "the threads of an ensemble"
    SOURCES = ()

    team: Annotated[Any, threads.Team]
    worker: int
    """The address of `work`."""
    function: int
    arguments: Ints
    """[team.tasks, 2]"""

    @entry
    def work(self) -> None:
        team = self.team
        task = team.take_task()
        while task < team.tasks:
            call(self.function, self.arguments[2 * task], self.arguments[2 * task + 1])
            team.finish_task()
            task = team.take_task()
        team.leave()

    @entry
    def run(self) -> None:
        self.team.run(self.worker, self)


class Group:
    """Batches with one input each, such as the members of an ensemble. The methods are those of `Batch`.

    Each batch runs on one thread, so no result depends on the number of threads.

    Args:
        batches: The batches.
        independent: Whether they add to different gradients. If not, they run one after the other.
    """

    def __init__(self, batches: Sequence[Batch], independent: bool) -> None:
        self.batches = batches
        programs = [batch.executable.program for batch in batches]
        work = sum(program.cost * -(-program.rows // program.lanes) for program in programs)
        self.most_threads = min(len(batches), 1 + work // threads.WORK_FOR_A_THREAD) if independent else 1
        # The longest go first, so that the threads end at about the same time.
        self.order = sorted(range(len(batches)), key=lambda k: -programs[k].cost)

    def _run(self, function: Any, arguments: Sequence[int]) -> None:
        """Call an entry of `Passes` for each batch, with that batch's one argument."""
        pairs = [(self.batches[k].address, arguments[k]) for k in self.order]
        size = min(self.most_threads, threads.available())
        if size == 1:
            for pair in pairs:
                function(*pair)
            return
        compiled = native(_Calls, torch.float32)
        team = threads.Team(size=size, tasks=len(pairs), **threads.host_functions())
        table = (ctypes.c_int64 * (2 * len(pairs)))(*chain(*pairs))
        calls = _Calls(
            ctypes.addressof(team), address_of(compiled.work), address_of(function), ctypes.addressof(table)
        )
        compiled.run(ctypes.addressof(calls))

    def forward(self, inputs: Sequence[Tensor]) -> None:
        """Fill in each batch's `output`, from its contiguous input."""
        self._run(self.batches[0].native.forward_from, [x.data_ptr() for x in inputs])

    def backward(self, cotangents: Sequence[Tensor]) -> None:
        """Pull back the contiguous cotangent of each batch's last output."""
        self._run(self.batches[0].native.backward, [x.data_ptr() for x in cotangents])

    def squared_error(self, inputs: Sequence[Tensor], targets: Tensor, divisor: float) -> float:
        """The sum over the batches of Σ(output − targets)² / divisor, with both passes.

        The tensors are contiguous.
        """
        for batch in self.batches:
            batch.passes.targets, batch.passes.divisor = targets.data_ptr(), divisor
        self._run(self.batches[0].native.squared_error, [x.data_ptr() for x in inputs])
        return sum(batch.passes.loss for batch in self.batches)
