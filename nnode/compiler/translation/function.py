"""Translates the traced branches of a function into one graph."""

import hashlib
import math
import pickle
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nnode.compiler.errors import MixesRows
from nnode.compiler.ir.graph import Graph, Ids
from nnode.compiler.tracing.signature import Signature
from nnode.compiler.translation.symbolic import Builder
from nnode.compiler.translation.translator import Translator


@dataclass(frozen=True)
class Rows:
    """How a function's arguments and results divide into rows."""

    count: int
    shared: tuple[bool, ...]
    """For each argument, whether it has no row axis. Each row then gets a copy, which may differ."""
    dtype: torch.dtype
    """Of the program."""
    widens: bool = False
    """Whether a float64 program stands for a float32 function, and is more exact than that."""


@dataclass(frozen=True)
class Branch:
    """One path through the function's Python code."""

    signature: Signature
    captured: tuple[int, ...]
    """Where each of its captured tensors is among those of all branches."""


@dataclass
class Translation:
    builder: Builder
    inputs: list[Ids]
    outputs: list[Ids]
    """The function's results and then, if it has guards, one number that is 1 while some branch applies."""
    translators: list[Translator]
    """One for each branch."""

    def digest(self) -> bytes:
        """Equal only for translations that compute the same function of one row, from the same constants."""
        graph = self.builder.graph
        parts = graph.nodes, graph.differentiable, graph.literals, graph.zero_place, self.inputs, self.outputs
        return hashlib.sha256(pickle.dumps(parts)).digest()


def translate(branches: Sequence[Branch], rows: Rows) -> Translation:
    """Raises `MixesRows` if a row of the results depends on another row, and else `Unsupported`."""
    try:
        return _translate(branches, rows, splits_constants=True)
    except MixesRows:
        return _translate(branches, rows, splits_constants=False)


def _translate(branches: Sequence[Branch], rows: Rows, splits_constants: bool) -> Translation:
    shapes = {
        n: shape for b in branches for n, (shape, _) in zip(b.captured, b.signature.captured, strict=True)
    }
    starts = np.cumsum([0, *(math.prod(shapes[n]) for n in sorted(shapes))]).tolist()
    graph = Graph(starts[-1], sum(branch.signature.number_count for branch in branches))
    builder = Builder(graph, rows.count, splits_constants)
    inputs, arguments = [], []
    for window, shared in zip(branches[0].signature.arguments, rows.shared, strict=True):
        inputs.append(
            graph.input(math.prod(window.shape) // (1 if shared else rows.count), window.has_gradient)
        )
        codes = torch.from_numpy(builder.codes_of(inputs[-1], shared and rows.count > 1)).view(window.shape)
        arguments.append(codes if window.dtype == (torch.float32 if rows.widens else rows.dtype) else None)

    translators, results, first_number = [], [], starts[-1]
    for branch in branches:
        signature, builder.branch_mask = branch.signature, None
        captured = [builder.constants(starts[n], shapes[n]) for n in branch.captured]
        numbers = builder.constants(first_number, [signature.number_count]).unbind()
        first_number += signature.number_count
        translators.append(
            Translator(
                builder, signature, rows.dtype, arguments, captured, numbers, len(branches) > 1, rows.widens
            )
        )
        results.append([builder.row_ids(x.codes) for x in translators[-1].read(signature.results)])

    outputs = results[-1]
    if any(translator.guards for translator in translators):
        applies = translators[-1].holds()
        for translator, own in zip(translators[-2::-1], results[-2::-1], strict=True):
            holds = translator.holds()
            pairs = zip(own, outputs, strict=True)
            outputs = [graph.elementwise("where", holds.repeat(len(x)), x, other) for x, other in pairs]
            applies = graph.elementwise("maximum", holds, applies)
        outputs = [*outputs, applies]
    return Translation(builder, inputs, outputs, translators)
