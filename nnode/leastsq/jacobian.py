"""Jacobians in the weights, by reverse-mode autograd. Columns follow the parameters, each flattened.

`jacobian_rows` serves any residuals, at one backward pass for each. Where every row of a batch depends on
its own inputs alone, `RowCopies` needs only one pass for each column of the result.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nnode.errors import SolverError

MAX_COTANGENT_CELLS = 2**16
"""Entries of the identity matrix that one batched backward pass starts from."""


def flat_gradients(output: Tensor, parameters: Sequence[Tensor], cotangents: Tensor | None = None) -> Tensor:
    """Return the gradient [weights] of a scalar `output`, or `cotangents` [k, n] @ J of an `output` [n].

    The graph is kept. A parameter that the output does not depend on gets zeros.
    """
    batched, leading = cotangents is not None, () if cotangents is None else cotangents.shape[:1]
    parts = torch.autograd.grad(
        output, parameters, cotangents, retain_graph=True, allow_unused=True, is_grads_batched=batched
    )
    columns = [
        parameter.new_zeros(*leading, parameter.numel()) if part is None else part.reshape(*leading, -1)
        for parameter, part in zip(parameters, parts, strict=True)
    ]
    return torch.cat(columns, dim=-1)


def jacobian_rows(residuals: Tensor, parameters: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield `residuals` [n] a few at a time, as (residuals [k], Jacobian [k, weights]), both detached."""
    places = torch.arange(len(residuals), device=residuals.device)
    for chunk in places.split(max(1, MAX_COTANGENT_CELLS // len(residuals))) if len(residuals) else ():
        try:
            rows = flat_gradients(residuals, parameters, (chunk[:, None] == places).to(residuals.dtype))
        except SolverError:
            raise
        except RuntimeError:
            # A custom autograd function, such as a solve, takes one cotangent at a time.
            rows = torch.stack([flat_gradients(residuals[place], parameters) for place in chunk])
        yield residuals.detach()[chunk], rows


class RowCopies:
    """A copy of the parameters for each row of a batch, so that a backward pass keeps the rows apart.

    Compute the result from `inputs` and, in place of each parameter p, from `copies(p)`. Then call
    `jacobian`. The copies are views, and take no memory.

    Args:
        parameters: The parameters to differentiate by.
        inputs: [rows, features], to differentiate by as well. It may have no features.
    """

    def __init__(self, parameters: Sequence[Tensor], inputs: Tensor) -> None:
        self.inputs = inputs.detach().requires_grad_()
        self._copies = {
            id(parameter): parameter.detach().expand(len(inputs), *parameter.shape).requires_grad_()
            for parameter in parameters
        }

    def __call__(self, parameter: Tensor) -> Tensor:
        """Return the copies [rows, *shape] of one of the parameters. Any other tensor comes back detached."""
        return self._copies.get(id(parameter), parameter.detach())

    def jacobian(self, result: Tensor) -> Tensor:
        """Return [rows, columns, features + weights] for a `result` [rows, columns].

        A derivative that is not finite, as that of √x at 0, counts as zero.
        """
        leaves = [self.inputs, *self._copies.values()]
        sizes = [leaf.shape[1:].numel() for leaf in leaves]
        jacobian = result.new_zeros(*result.shape, sum(sizes))
        for column in range(result.shape[1] if result.requires_grad else 0):
            # Given a cotangent instead of a scalar, autograd would import sympy, which takes 0.3 s.
            parts = torch.autograd.grad(result[:, column].sum(), leaves, retain_graph=True, allow_unused=True)
            for place, part in zip(jacobian[:, column].split(sizes, 1), parts, strict=True):
                if part is not None:
                    place.copy_(part.flatten(1))
        return jacobian.nan_to_num_(0.0, 0.0, 0.0)
