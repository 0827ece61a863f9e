"""The variances that a likelihood fits beside the equations: of the measurement noise and random effects."""

import torch
from torch import Tensor, nn

from nnode.tasks.dynamics.settings import Equations, NeuralSDE, NoiseKind

COMPONENTS = {"combined": ("additive", "proportional"), "none": ()}
"""The standard deviations of each kind of noise. Any other kind has one, under its own name."""


class Variability(nn.Module):
    """The noise of each of the `outputs`, and the spread of each parameter that varies between records.

    `model` sets the kinds of noise, and an output that it does not name gets the `default` kind.

    Attributes:
        kinds: Each output's kind of noise.
        components: The output and the kind of each entry of `log_noise`.
        varying: The positions, among the system's parameters, of those with a random effect.
        log_noise: [components], the logarithm of each standard deviation, in the user's units.
        log_spread: [effects], the same for each effect, on the scale of the parameter's `raw`.
    """

    def __init__(self, model: Equations | NeuralSDE, outputs: list[str], default: NoiseKind) -> None:
        super().__init__()
        parameters = model.parameters if isinstance(model, Equations) else {}
        self.kinds = [model.noise.get(name, default) for name in outputs]
        self.components = [
            (output, part) for output, kind in enumerate(self.kinds) for part in COMPONENTS.get(kind, (kind,))
        ]
        self.varying = [place for place, one in enumerate(parameters.values()) if one.varies]
        self.log_noise = nn.Parameter(torch.zeros(len(self.components)))
        self.log_spread = nn.Parameter(torch.zeros(len(self.varying)))

    def _logarithmic(self, like: Tensor) -> Tensor:
        return torch.tensor([kind == "log" for kind in self.kinds], device=like.device)

    def transform(self, outputs: Tensor) -> Tensor:
        """Return `outputs` [..., outputs] on the scale where their noise is Gaussian."""
        return (
            torch.where(self._logarithmic(outputs), outputs.log(), outputs)
            if "log" in self.kinds
            else outputs
        )

    def variance(self, predicted: Tensor, log_noise: Tensor) -> Tensor:
        """Return the noise's variance around the transformed `predicted` [points, rows, outputs].

        `log_noise` is [rows, components].
        """
        variance, sizes = torch.zeros_like(predicted), (2 * log_noise).exp()
        for size, (output, kind) in zip(sizes.T, self.components, strict=True):
            variance[..., output] += (
                size * predicted[..., output].square() if kind == "proportional" else size
            )
        return variance

    def log_jacobian(self, observed: Tensor) -> float:
        """Return what `transform` adds to −2 ln L of `observed` [..., outputs]."""
        return 2 * float(observed[..., self._logarithmic(observed)].log().nansum())
