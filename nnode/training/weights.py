"""A stage's parameters as one vector, so that an optimiser updates them all in one tensor operation."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nnode.errors import ModelError


class FlatWeights:
    """Those of `parameters` that require a gradient, as the vectors `values` and `gradient`, each [weights].

    Until `release`, each parameter is a view of `values`, and its `.grad` is a view of `gradient`.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._all = list(dict.fromkeys(parameters))
        self.parameters = [parameter for parameter in self._all if parameter.requires_grad]
        if not self.parameters:
            raise ModelError("The model has no weights to train.")
        kinds = {(parameter.dtype, parameter.device) for parameter in self.parameters}
        if len(kinds) > 1 or self.parameters[0].is_complex():
            found = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
            raise ModelError(f"The weights must share one real dtype and one device, but they are {found}.")
        self.values = torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])
        self.gradient = torch.zeros_like(self.values)
        sizes = [parameter.numel() for parameter in self.parameters]
        parts = zip(self.parameters, self.values.split(sizes), self.gradient.split(sizes), strict=True)
        for parameter, values, gradient in parts:
            parameter.data = values.view(parameter.shape)
            parameter.grad = gradient.view(parameter.shape)

    def check_frozen(self) -> None:
        """Raise a `ModelError` if a parameter was frozen or unfrozen, which the optimiser cannot follow."""
        if [id(x) for x in self._all if x.requires_grad] != list(map(id, self.parameters)):
            raise ModelError(
                "A callback changed requires_grad of a weight. Change it between two calls of fit instead."
            )

    def matrix_mask(self) -> Tensor:
        """Return [weights]: 1 for entries of matrices, and 0 for biases, gains and physical constants."""
        parts = [self.values.new_full((p.numel(),), float(p.ndim > 1)) for p in self.parameters]
        return torch.cat(parts)

    def release(self) -> None:
        """Give each parameter its own memory again, and no gradient."""
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
            parameter.grad = None
