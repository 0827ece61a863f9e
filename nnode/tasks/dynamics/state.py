"""All that a fit by multiple shooting changes, apart from the model, and its form in a checkpoint.

An *attempt* is a fit from one first guess of the weights. Records are cut into *windows* whose length is the
*horizon*, and a window's *node* is its initial state, which is an unknown of the fit. A fit by likelihood
has *blocks* in place of windows, and their *locals* are their random effects and any fitted initial state.
"""

import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

import torch
from torch import Tensor

EMPTY = torch.empty(0)


@dataclass(kw_only=True)
class Attempt:
    """What one stage of an attempt hands to the next.

    Attributes:
        row_states: [rows of the file, states], the latest estimate of the state at each row, before any dose
            there. New windows take the first guess of their nodes from it, however the records are cut.
        horizon: The horizon that has been reached. It is 0 before the first stage.
        chaotic: Whether the horizon stopped growing because the model is chaotic.
        prior_scale: The s in the loss term penalty·s²·‖network weights‖². It is the RMS residual times the
            square root of the residuals' autocorrelation time, and 0 until the attempt has measured those.
    """

    row_states: Tensor = EMPTY
    horizon: int = 0
    chaotic: bool = False
    prior_scale: float = 0.0


@dataclass(kw_only=True)
class Candidate:
    """A finished attempt.

    Attributes:
        attempt: Where it ended.
        weights: [weights], the system's parameters as one vector.
        noise: The RMS residual that training left.
        holds: Whether the inputs are held from row to row (zero-order hold), and not interpolated linearly.
        penalty: The penalty that it was fitted under.
        error: What candidates are compared by. Lower is better.
    """

    attempt: Attempt
    weights: Tensor
    noise: float
    holds: bool
    penalty: float
    error: float


@dataclass(kw_only=True)
class Maximum:
    """A finished attempt at maximising a likelihood.

    Attributes:
        shared: [shared], the unknowns that all records share.
        local: [blocks, locals], the effects and starts.
        value: −2 ln L, with any penalty.
        precisions: [parts], the value of `FitState.precisions` at this maximum.
    """

    shared: Tensor
    local: Tensor
    value: float
    precisions: Tensor = EMPTY


@dataclass(kw_only=True)
class NodeUpdate:
    """How the nodes follow the weights during a Levenberg-Marquardt step, from which they were eliminated.

    Attributes:
        weights: [weights], where the loss was linearised.
        sensitivity: [windows, states, weights], the derivative of the best nodes in the weights.
        step: [windows, states], the Gauss-Newton step of the nodes at fixed weights.
    """

    weights: Tensor
    sensitivity: Tensor
    step: Tensor


@dataclass(kw_only=True)
class FitState:
    """The state of the fit between two steps.

    Attributes:
        attempt: The current attempt.
        nodes: [windows, states], the local unknowns of the current windows. Under a likelihood, its locals.
        node_update: What the latest step leaves to do to the nodes, or None.
        recent_losses: The loss after each of the last few Levenberg-Marquardt steps on these windows.
        secants: [steps, 2, shared], the unknowns and the gradient before the last few steps on a likelihood.
        promise: The decrease of −2 ln L that its quadratic model predicted for an undamped step, at the
            latest linearisation. A stage ends once this is small.
        precisions: [parts], of the prior on each nonlinear part of a Neural SDE.
        best: The best candidate so far, or None.
        maximum: The best attempt at a likelihood so far, or None.
        agreements: How many attempts from other guesses have matched `best`, or `maximum` once a
            likelihood is being maximised.
        validation_outputs: [points, outputs], the free run over the validation records, kept from before
            the final stage fits those too. Empty if it does not.
        validation_states: [points, states], the states of that run.
    """

    attempt: Attempt = field(default_factory=Attempt)
    nodes: Tensor = EMPTY
    node_update: NodeUpdate | None = None
    recent_losses: Tensor = EMPTY
    secants: Tensor = EMPTY
    promise: float = math.inf
    precisions: Tensor = EMPTY
    best: Candidate | None = None
    maximum: Maximum | None = None
    agreements: int = 0
    validation_outputs: Tensor = EMPTY
    validation_states: Tensor = EMPTY

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the state as named tensors. Fields that have their default value are left out."""
        return _flatten(self, "")

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Read what `to_tensors` returned."""
        return _unflatten(cls, tensors, "") or cls()


# Format 1 of the checkpoint fixes these names. A field that is not listed is stored under its own name.
_NESTED = {
    "attempt": (Attempt, ""),
    "node_update": (NodeUpdate, ""),
    "best": (Candidate, "best/"),
    "maximum": (Maximum, "maximum/"),
}
"""For each field that is a record itself, its type and the prefix of its fields."""
_STORED_NAMES = {
    (Attempt, "row_states"): "track",
    (Attempt, "prior_scale"): "firmness",
    (NodeUpdate, "weights"): "anchor",
    (NodeUpdate, "sensitivity"): "follow",
    (NodeUpdate, "step"): "move",
    (FitState, "recent_losses"): "recent",
    (FitState, "validation_outputs"): "held/outputs",
    (FitState, "validation_states"): "held/states",
}


def _flatten(record: Any, prefix: str) -> dict[str, Tensor]:
    """Return a dataclass's non-default fields as tensors, under `prefix` and their stored names."""
    tensors: dict[str, Tensor] = {}
    for one in fields(record):
        value = getattr(record, one.name)
        if is_dataclass(value):
            tensors |= _flatten(value, prefix + _NESTED[one.name][1])
        elif value is not one.default:
            name = prefix + _STORED_NAMES.get((type(record), one.name), one.name)
            tensors[name] = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return tensors


def _unflatten(kind: Any, tensors: dict[str, Tensor], prefix: str) -> Any:
    """Return the record of type `kind`, or None if none of its fields is among the tensors."""
    values = {}
    for one in fields(kind):
        if one.name in _NESTED:
            values[one.name] = _unflatten(_NESTED[one.name][0], tensors, prefix + _NESTED[one.name][1])
        elif (tensor := tensors.get(prefix + _STORED_NAMES.get((kind, one.name), one.name))) is not None:
            values[one.name] = tensor if tensor.ndim else tensor.item()
    found = {name: value for name, value in values.items() if value is not None}
    return kind(**found) if found else None
