"""First-order steps of a small network on the fused kernels, where Python would take most of the time."""

import torch
from torch import Tensor

from nnode.contract import Loss, NetworkStage
from nnode.ode.fused.builder import Unfusable
from nnode.ode.fused.network import FusedNetwork
from nnode.training.weights import FlatWeights

MOST_SHAPES = 16


class Fusing:
    def __init__(self, stage: NetworkStage, weights: FlatWeights) -> None:
        self.stage, self.weights = stage, weights
        self.networks: dict[tuple[torch.Size, torch.dtype], FusedNetwork | None] = {}

    def _network(self, x: Tensor) -> FusedNetwork | None:
        key = x.shape, x.dtype
        if key not in self.networks:
            # Batches of ever new shapes, such as padded sequences, would spend their time being recorded.
            if len(self.networks) >= MOST_SHAPES:
                return None
            try:
                self.networks[key] = FusedNetwork(
                    self.stage.network, x, self.weights.values, self.weights.gradient
                )
            except Unfusable:
                self.networks[key] = None
        return self.networks[key]

    def refresh(self) -> None:
        """Forget the programs of a network that has been changed, as a callback may have done."""
        self.networks = {
            key: fused for key, fused in self.networks.items() if not fused or fused.is_current()
        }

    def differentiate(self, batch: tuple[Tensor, ...]) -> Loss | float | None:
        """The loss, with its gradient added to the weights'. None if this batch must go through torch."""
        fused = self._network(batch[0]) if len(batch) == 2 else None
        if fused is None:
            return None
        x, targets = batch
        if fused.fits(targets) and (divisor := self.stage.divisor(targets)):
            return fused.least_squares(x, targets, divisor)
        outputs = fused.forward(x).detach().requires_grad_()
        loss = self.stage.compare(outputs, batch)
        if loss.total.requires_grad:
            loss.total.backward(inputs=[outputs, *self.weights.parameters])
        if outputs.grad is not None:
            fused.backward(outputs.grad)
        return loss
