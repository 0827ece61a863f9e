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
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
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
        self._views = [(values.view(x.shape), gradient.view(x.shape)) for x, values, gradient in parts]
        self.attach()

    def attach(self) -> None:
        """Make the parameters views again, as after `zero_grad`. Values that were put in `.data` stay."""
        for parameter, (values, gradient) in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != values.data_ptr():
                parameter.data = values.copy_(parameter.detach())
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def check_unchanged(self, parameters: Iterable[Tensor]) -> None:
        """Raise a `ModelError` unless the same ones are to be trained now, since no optimiser can follow."""
        trained = {id(x): (x.shape, x.dtype, x.device) for x in parameters if x.requires_grad}
        pairs = zip(self.parameters, self._views, strict=True)
        if trained != {id(x): (view.shape, view.dtype, view.device) for x, (view, _) in pairs}:
            raise ModelError(
                "A callback replaced a weight, or changed its requires_grad. Do that between two fits."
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
