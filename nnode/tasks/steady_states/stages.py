"""The two things that are fitted: how many states there are, and the solution function."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nnode.contract import Draw, Loss, Stage
from nnode.tasks.steady_states.network import SolutionNetwork, height

NEAR = 12
"""Samples around each point's own states."""
SHARED = 256
"""Samples at which all points of a batch are compared."""
VALIDATION_POINTS = 2048


@dataclass(frozen=True)
class Points:
    """`StateSets` in the network's units. Spare slots hold a state too far away to matter."""

    parameters: Tensor
    states: Tensor
    stable: Tensor
    counts: Tensor
    widths: Tensor


class Counting(Stage):
    name = "counts"
    share = 0.5

    def __init__(self, network: SolutionNetwork, parts: dict[str, Points]) -> None:
        self.counter, self.parts = network.counter, parts

    def parameters(self) -> Iterable[Tensor]:
        return self.counter.parameters()

    def batch(self, draw: Draw) -> Tensor:
        # Few points lie near a boundary, and a batch without them says nothing.
        return draw.rows(len(self.parts["train"].counts), draw.batch_size and 8 * draw.batch_size)

    def loss(self, batch: Tensor) -> Loss:
        train = self.parts["train"]
        return Loss(F.cross_entropy(self.counter(train.parameters[batch]), train.counts[batch]))

    def validate(self) -> dict[str, float]:
        if "validation" not in self.parts:
            return {}
        points = self.parts["validation"]
        right = self.counter(points.parameters).argmax(1) == points.counts
        return {"count_accuracy": right.double().mean().item()}


class Locating(Stage):
    name = "states"

    def __init__(self, network: SolutionNetwork, parts: dict[str, Points]) -> None:
        self.network, self.parts = network, parts
        self.rows = {name: points.counts.nonzero()[:, 0] for name, points in parts.items()}

    def parameters(self) -> Iterable[Tensor]:
        return [*self.network.of_parameters.parameters(), *self.network.of_states.parameters()]

    def _samples(
        self, part: str, rows: Tensor, generator: torch.Generator
    ) -> tuple[Points, Tensor, Tensor, Tensor]:
        points, landmarks = self.parts[part], self.network.landmarks
        shared = landmarks[torch.randint(len(landmarks), (SHARED,), generator=generator)]
        # Noise belongs to a row and a step, so it is the same however the batch is shared out.
        noise = torch.randn(251, NEAR, landmarks.shape[1], generator=generator).to(landmarks)[rows % 251]
        slots = (torch.arange(NEAR) + torch.randint(10**6, (), generator=generator)).to(rows.device)
        spread = torch.linspace(0, 2.5, NEAR).to(noise)[:, None] / landmarks.shape[1] ** 0.5
        centres = points.states[rows[:, None], slots % points.counts[rows, None]]
        return points, rows, centres + points.widths[rows, None, None] * spread * noise, shared

    def batch(self, draw: Draw) -> tuple[Points, Tensor, Tensor, Tensor]:
        rows = self.rows["train"][draw.rows(len(self.rows["train"]))]
        return self._samples("train", rows, draw.generator(0 if draw.second_order else None))

    def loss(self, batch: tuple[Points, Tensor, Tensor, Tensor]) -> Loss:
        points, rows, near, shared = batch
        states, width = points.states[rows], points.widths[rows]

        def bumps(samples: Tensor) -> Tensor:
            """[points, samples, slots]. The floor keeps exp away from slow subnormal numbers."""
            distances = torch.cdist(samples, states, compute_mode="donot_use_mm_for_euclid_dist")
            return (-(distances / width[:, None, None]).square()).clamp(min=-40).exp()

        features, log_widths = self.network.parameter_features(points.parameters[rows])
        own, own_bumps = self.network.products(features, near), bumps(near)
        everywhere = features[:, 0] @ self.network.state_features(shared)[:, 0].T
        signs = (2 * points.stable[rows] - 1).nan_to_num()
        signed = (own_bumps * signs[:, None]).sum(2)
        terms = {
            "near": F.mse_loss(height(own[..., 0]), own_bumps.sum(2)),
            "far": 4 * F.mse_loss(height(everywhere), bumps(shared.expand(len(rows), -1, -1)).sum(2)),
            "stability": 0.2 * (signed.abs() * F.softplus(-signed.sign() * own[..., 1])).mean(),
            "width": 0.1 * F.smooth_l1_loss(log_widths, width.log(), beta=0.2),
        }
        return Loss(torch.stack(list(terms.values())).sum(), terms)

    def validate(self) -> dict[str, float]:
        if "validation" not in self.rows or not len(rows := self.rows["validation"][:VALIDATION_POINTS]):
            return {}
        samples = self._samples("validation", rows, torch.Generator().manual_seed(0))
        return {"loss": self.loss(samples).total.item()}
