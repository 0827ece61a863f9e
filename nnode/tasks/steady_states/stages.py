"""The two training stages: the number of states, and then the solution function.

A point is one setting of the parameters θ. The solution function Φ(θ, U) is fitted to a sum of Gaussian
bumps, one at each steady state U. It is built on the inner product of two networks, P(θ) and S(U).
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from nnode.contract import Draw, Loss, Stage
from nnode.tasks.steady_states.network import SolutionNetwork, solution_function

NEAR_SAMPLES = 12
"""States drawn near a point's own steady states, at which the loss compares Φ with its bumps."""
SHARED_SAMPLES = 256
"""States drawn from all over the data for the whole batch. They teach Φ to vanish away from its bumps."""
VALIDATION_POINTS = 2048
"""The most points on which the validation loss is computed."""
NOISE_PATTERNS = 251
"""Random offsets are drawn for this many rows, and a row takes those at its index modulo this prime."""
LOSS_WEIGHTS = {"far": 4, "stability": 0.2, "width": 0.1}
"""Each term's weight in the loss, where that of the samples near the states is 1."""


@dataclass(frozen=True)
class StateTensors:
    """`StateSets` as scaled tensors. An unused slot holds a state so far away that its bump is zero."""

    parameters: Tensor
    states: Tensor
    stable: Tensor
    counts: Tensor
    bump_widths: Tensor


class CountStage(Stage):
    """Trains the classifier of the number of states by cross-entropy. `parts` holds the data by part."""

    name = "counts"
    share = 0.5

    def __init__(self, network: SolutionNetwork, parts: dict[str, StateTensors]) -> None:
        self.counter, self.parts = network.counter, parts

    def parameters(self) -> Iterable[Tensor]:
        return self.counter.parameters()

    def batch(self, draw: Draw) -> Tensor:
        """Return the indices of this step's training points."""
        # Only the few points near a bifurcation are informative, so take a batch large enough to hold some.
        return draw.rows(len(self.parts["train"].counts), draw.batch_size and 8 * draw.batch_size)

    def loss(self, batch: Tensor) -> Loss:
        train = self.parts["train"]
        return Loss(F.cross_entropy(self.counter(train.parameters[batch]), train.counts[batch]))

    def validate(self) -> dict[str, float]:
        """Return the accuracy of the count, for the log. The stage keeps its last weights."""
        if "validation" not in self.parts:
            return {}
        points = self.parts["validation"]
        right = self.counter(points.parameters).argmax(1) == points.counts
        return {"count_accuracy": right.double().mean().item()}


class SolutionStage(Stage):
    """Trains P and S to give the bumps, their width and the stability, on the points that have states."""

    name = "states"

    def __init__(self, network: SolutionNetwork, parts: dict[str, StateTensors]) -> None:
        self.network, self.parts = network, parts
        self.rows = {name: points.counts.nonzero()[:, 0] for name, points in parts.items()}

    def parameters(self) -> Iterable[Tensor]:
        return [*self.network.of_parameters.parameters(), *self.network.of_states.parameters()]

    def _samples(
        self, part: str, rows: Tensor, generator: torch.Generator
    ) -> tuple[StateTensors, Tensor, Tensor, Tensor]:
        """Return a batch: the part's tensors, `rows`, states near each row's own, and the shared states."""
        points, landmarks = self.parts[part], self.network.landmarks
        shared = landmarks[torch.randint(len(landmarks), (SHARED_SAMPLES,), generator=generator)]
        # Noise belongs to a row and a step, so it does not depend on the number of processes.
        noise = torch.randn(NOISE_PATTERNS, NEAR_SAMPLES, landmarks.shape[1], generator=generator).to(
            landmarks
        )[rows % NOISE_PATTERNS]
        # The samples go round a row's states from a random first one, each farther out than the one before.
        slots = (torch.arange(NEAR_SAMPLES) + torch.randint(10**6, (), generator=generator)).to(rows.device)
        spread = torch.linspace(0, 2.5, NEAR_SAMPLES).to(noise)[:, None] / landmarks.shape[1] ** 0.5
        centres = points.states[rows[:, None], slots % points.counts[rows, None]]
        return points, rows, centres + points.bump_widths[rows, None, None] * spread * noise, shared

    def batch(self, draw: Draw) -> tuple[StateTensors, Tensor, Tensor, Tensor]:
        """Return this step's points and sample states. A second-order optimiser always gets the same ones."""
        rows = self.rows["train"][draw.rows(len(self.rows["train"]))]
        return self._samples("train", rows, draw.generator(0 if draw.second_order else None))

    def loss(self, batch: tuple[StateTensors, Tensor, Tensor, Tensor]) -> Loss:
        """Return the errors of Φ near the states and elsewhere, of the stability, and of the bumps' width."""
        points, rows, near, shared = batch
        states, width = points.states[rows], points.bump_widths[rows]

        def bumps(samples: Tensor) -> Tensor:
            """Return each state's bump at `samples`, [points, samples, slots]."""
            # The floor keeps exp away from subnormal numbers, which are slow.
            distances = torch.cdist(samples, states, compute_mode="donot_use_mm_for_euclid_dist")
            return (-(distances / width[:, None, None]).square()).clamp(min=-40).exp()

        features, log_widths = self.network.parameter_features(points.parameters[rows])
        own, own_bumps = self.network.inner_products(features, near), bumps(near)
        everywhere = features[:, 0] @ self.network.state_features(shared)[:, 0].T
        # Near a stable state the second inner product should be positive, and near an unstable one negative.
        # A sample counts by the height of its bump, and not at all if the stability is unknown.
        signs = (2 * points.stable[rows] - 1).nan_to_num()
        signed = (own_bumps * signs[:, None]).sum(2)
        terms = {
            "near": F.mse_loss(solution_function(own[..., 0]), own_bumps.sum(2)),
            "far": LOSS_WEIGHTS["far"]
            * F.mse_loss(solution_function(everywhere), bumps(shared.expand(len(rows), -1, -1)).sum(2)),
            "stability": LOSS_WEIGHTS["stability"]
            * (signed.abs() * F.softplus(-signed.sign() * own[..., 1])).mean(),
            "width": LOSS_WEIGHTS["width"] * F.smooth_l1_loss(log_widths, width.log(), beta=0.2),
        }
        return Loss(torch.stack(list(terms.values())).sum(), terms)

    def validate(self) -> dict[str, float]:
        """Return the loss on the validation points, at fixed sample states."""
        if "validation" not in self.rows or not len(rows := self.rows["validation"][:VALIDATION_POINTS]):
            return {}
        samples = self._samples("validation", rows, torch.Generator().manual_seed(0))
        return {"loss": self.loss(samples).total.item()}
