"""Losses by name. Each maps a prediction and a target, [samples, ...], to a scalar.

A target of shape [n] may be given for a prediction of shape [n, 1], and the reverse.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from nnode.errors import ConfigError, ModelError, not_one_of

Loss = Callable[[Tensor, Tensor], Tensor]


def _matched(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the target in the prediction's shape. Broadcasting [n] with [n, 1] would compare all pairs."""
    if target.shape != prediction.shape:
        if (*target.shape, 1) != prediction.shape and target.shape != (*prediction.shape, 1):
            raise ModelError(
                f"The model predicts shape {list(prediction.shape)}, but the target has {list(target.shape)}."
            )
        target = target.reshape(prediction.shape)
    return target.to(prediction.dtype)


def mse(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of the squared errors, over samples and outputs."""
    return F.mse_loss(prediction, _matched(prediction, target))


def sse(prediction: Tensor, target: Tensor) -> Tensor:
    """The sum of the squared errors."""
    return F.mse_loss(prediction, _matched(prediction, target), reduction="sum")


def quadratic(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean over samples of ½‖y − F(x)‖²."""
    return sse(prediction, target) / (2 * len(prediction))


DIVISORS: dict[Loss, Callable[[Tensor], float]] = {
    mse: lambda target: target.numel(),
    sse: lambda target: 1,
    quadratic: lambda target: 2 * len(target),
}
"""The least-squares losses, each with what it divides the summed squares by."""


def mae(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean absolute error."""
    return F.l1_loss(prediction, _matched(prediction, target))


def huber(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean of e²/2 for errors up to 1, and of |e| − ½ beyond."""
    return F.huber_loss(prediction, _matched(prediction, target))


def sup(prediction: Tensor, target: Tensor) -> Tensor:
    """The largest absolute error."""
    return (prediction - _matched(prediction, target)).abs().max()


def log_mse(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean squared error of the logarithms, for positive targets.

    Below a thousandth of the target, the logarithm is continued by its tangent, so that a zero or negative
    prediction has a finite loss and a gradient.
    """
    target = _matched(prediction, target)
    if (target <= 0).any():
        raise ModelError("The log_mse loss needs positive targets. Use mse.")
    ratio = prediction / target
    floored = ratio.clamp(min=1e-3)
    return (floored.log() + (ratio - floored) / 1e-3).square().mean()


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """The mean of −Σ p·ln softmax(logits), for `logits` [samples, classes].

    `target` holds class indices, [samples], or probabilities p, [samples, classes]. With one output, the
    logit is the log-odds of class 1.
    """
    if logits.ndim == 1 or logits.shape[1] == 1:
        return F.binary_cross_entropy_with_logits(logits, _matched(logits, target))
    if target.shape == logits.shape:
        return F.cross_entropy(logits, target.to(logits.dtype))
    classes = _matched(logits[:, 0], target)
    numbers = classes.long()
    if ((numbers != classes) | (numbers < 0) | (numbers >= logits.shape[1])).any():
        raise ModelError(f"Each class must be the number of an output, from 0 to {logits.shape[1] - 1}.")
    return F.cross_entropy(logits, numbers)


def kl(logits: Tensor, target: Tensor) -> Tensor:
    """The mean Kullback-Leibler divergence Σ p·ln(p/q), where q = softmax(logits).

    The arguments are those of `cross_entropy`.
    """
    if logits.ndim == 1 or logits.shape[1] == 1:
        p = _matched(logits, target)
        entropy = (torch.special.entr(p) + torch.special.entr(1 - p)).mean()
    elif target.shape == logits.shape:
        entropy = torch.special.entr(target.to(logits.dtype)).sum(1).mean()
    else:
        entropy = logits.new_zeros(())
    return cross_entropy(logits, target) - entropy


LOSSES: dict[str, Loss] = {
    loss.__name__: loss for loss in (mse, sse, quadratic, mae, huber, sup, log_mse, cross_entropy, kl)
}


def get_loss(name: str | Loss) -> Loss:
    """Return a loss as a function of (prediction, target).

    `name` is one of "mse", "sse", "quadratic", "mae", "huber", "sup", "log_mse", "cross_entropy" and "kl".
    A function is returned as it is.
    """
    if callable(name):
        return name
    if name not in LOSSES:
        raise ModelError(not_one_of(name, "a loss", LOSSES))
    return LOSSES[name]


def requiring_gradient(loss: Loss) -> Loss:
    """Return `loss`, a config's `train.loss`, so that it raises a `ConfigError` if it cannot train a model.

    Only the first training batch is checked: a later one may have no gradient, as when all of its targets
    are masked. A built-in loss is returned as it is.
    """
    if loss in LOSSES.values():
        return loss
    has_had_gradient = False

    def checked(prediction: Tensor, target: Tensor) -> Tensor:
        nonlocal has_had_gradient
        value = loss(prediction, target)
        if not has_had_gradient and prediction.requires_grad and torch.is_grad_enabled():
            if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
                raise ConfigError(
                    "train.loss has no gradient, so it cannot train the model. Compute one number from the "
                    "prediction by torch operations, without detach, item, NumPy, argmax or no_grad.",
                    "train.loss",
                )
            has_had_gradient = True
        return value

    return checked
