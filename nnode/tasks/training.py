"""What the tasks that fit a network to a table share in reading the `train` settings."""

from nnode.config.train import Train
from nnode.errors import ConfigError, ModelError
from nnode.nn import losses

DIFFERENCE_LOSSES = (losses.mse, losses.sse, losses.quadratic, losses.mae, losses.huber, losses.sup)
"""The losses that depend on prediction − target alone, and so may be computed on standardised values."""


def chosen_loss(train: Train, default: str) -> losses.Loss:
    """Return the function that `train.loss` names or imports, or the loss named `default` if it is unset."""
    choice = train.loss or default
    try:
        loss = losses.get_loss(choice if isinstance(choice, str) else choice.load())
    except ModelError as error:
        raise ConfigError(f"train.loss: {error}", "train.loss") from None
    return losses.requiring_gradient(loss)


def optimizer_names(train: Train) -> set[str]:
    """Return the names of the optimisers that will run. These tasks default to AdamW."""
    return {optimizer.name for optimizer in train.chain} if train.given("optimizer") else {"adamw"}


def default_weight_decay(train: Train, decoupled: float) -> float:
    """Return `decoupled`, a weight decay for AdamW, or 0 if SGD or Adam runs.

    Those two add the decay to the gradient, which a decay of this size would dominate.
    """
    return 0.0 if optimizer_names(train) & {"sgd", "adam"} else decoupled
