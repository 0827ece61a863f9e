"""Finds the tensors that an evaluation of the field has a gradient for, by walking its autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.ode.inspection import Substitution, are_smooth


def walk(slope: Tensor, first_node: int) -> tuple[list[Any], list[Any]]:
    """The nodes of a slope's graph from the sequence number `first_node` on, and the older ones that they
    lead to.

    The nodes of leaves count as older.
    """
    root = slope.grad_fn or torch.autograd.graph.get_gradient_edge(slope).node
    end = internals.next_sequence_number()
    queue, seen, inner, outer = [root], {root}, [], []
    for node in queue:
        if not first_node <= internals.sequence_number(node) < end:
            outer.append(node)
            continue
        inner.append(node)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                queue.append(parent)
    return inner, outer


def is_smooth(nodes: Sequence[Any]) -> bool:
    """Whether none of the nodes belongs to an op with a kink."""
    return are_smooth(node.name() for node in nodes)


def activation_bytes(nodes: Sequence[Any]) -> int:
    """The memory that the nodes hold, apart from weights."""
    tensors = [
        internals.view_base(x)
        for node in nodes
        for x in internals.saved_tensors(node)
        if x.layout == torch.strided
    ]
    sizes = {internals.storage_id(x): x.nbytes for x in tensors if not (x.is_leaf and x.requires_grad)}
    return sum(sizes.values())


class Parameters(Substitution):
    """The captured tensors that a solve has a gradient for, which it finds as the field is called.

    A pullback through one evaluation must stop at each of them. So one that was itself computed, such as the
    output of an encoder, is replaced by a leaf within the field. Without that the pullback would run on
    through its graph, and count a weight twice that the field uses both ways.

    Attributes:
        tensors: Those found so far.
        leaves: For each, what to differentiate by.
    """

    def __init__(self, known: Sequence[Tensor], temporary_leaves: int) -> None:
        """`temporary_leaves` is how many leaves a call makes for its own use of autograd."""
        super().__init__({})
        self.tensors: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.is_substituting = False
        self._temporary_leaves, self._first_node = temporary_leaves, 0
        self._known: set[int] = set()
        self._seen_once: dict[int, Tensor] = {}
        for tensor in known:
            self._add(tensor)

    def _add(self, tensor: Tensor) -> None:
        leaf = tensor if tensor.is_leaf else tensor.detach().requires_grad_()
        self.tensors.append(tensor)
        self.leaves.append(leaf)
        self._known.add(id(leaf))
        if leaf is not tensor:
            self.replacements[id(tensor)], self.is_substituting = leaf, True

    def _replaced(self, item: Any) -> Any:
        is_new = isinstance(item, Tensor) and item.grad_fn is not None and id(item) not in self.replacements
        if (
            is_new
            and not self._first_node
            <= internals.sequence_number(item.grad_fn)
            < internals.next_sequence_number()
        ):
            self._add(item)
        return super()._replaced(item)

    def evaluate(self, field: Callable[[], Tensor], arguments: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
        """Call `field`, which uses these leaves as its arguments.

        Returns its result, and the nodes that it made.
        """
        self._first_node = internals.next_sequence_number()
        slope = self.applied_to(field)() if self.is_substituting else field()
        if not slope.requires_grad:
            return slope, []
        inner, outer = walk(slope, self._first_node)
        leaves = [node.variable for node in outer if hasattr(node, "variable")]
        if len(leaves) < len(outer):
            if not self.is_substituting:  # a branch has led to a computed tensor
                self.is_substituting = True
                return self.evaluate(field, arguments)
            # It went straight to TorchScript or to a custom function, so its graph is pulled through each
            # time.
            leaves = [node.variable for node in walk(slope, 0)[1] if hasattr(node, "variable")]
        given = set(map(id, arguments))
        unknown = [x for x in leaves if id(x) not in self._known and id(x) not in given]
        for leaf in unknown:
            lasts = isinstance(leaf, torch.nn.Parameter) or id(leaf) in self._seen_once
            if lasts or len(unknown) > self._temporary_leaves:
                self._add(leaf)
        self._seen_once = {id(x): x for x in unknown}
        return slope, inner
