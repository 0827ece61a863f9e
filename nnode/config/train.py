"""The `train.*` settings. A key that is left out takes the task's default, or else the one here."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnode.config.base import Count, Fraction, NonNegative, OneOrMore, Positive, Settings, Whole
from nnode.config.code import Code

OptimizerName = Literal["sgd", "adam", "adamw", "lbfgs", "lm"]
SECOND_ORDER = ("lbfgs", "lm")


class OptimizerSpec(Settings):
    """One entry of a list of optimisers."""

    name: OptimizerName
    """The optimiser."""
    steps: Count | None = None
    """Its share of `train.steps`. Entries without one divide the rest, of which `lbfgs` or `lm` gets 1 in 20.
    If every entry has one and `train.steps` is set too, they are scaled to that total.
    """
    lr: Positive | None = None
    """Its learning rate, in place of `train.lr`."""

    @property
    def second_order(self) -> bool:
        """Whether it is `lbfgs` or `lm`, which see every row in each step."""
        return self.name in SECOND_ORDER


class Train(Settings):
    """How the weights are optimised. Each task replaces these defaults with its own."""

    steps: Count | None = None
    """Optimiser steps, in total over all stages and optimisers."""
    epochs: Count | None = None
    """Passes over the training rows, in place of `steps`."""
    batch_size: Count | Literal["all"] = 64
    """Rows in a step of a first-order optimiser. `lbfgs` and `lm` always see every row."""
    sampling: Literal["shuffle", "replacement"] = "shuffle"
    """`shuffle` visits every row once per epoch; `replacement` draws each batch uniformly and afresh."""
    optimizer: OptimizerName | Annotated[list[OptimizerName | OptimizerSpec], Field(min_length=1)] = "adam"
    """An optimiser (`lm` is Levenberg-Marquardt), or a list of them that run one after another."""
    lr: Positive = 3e-3
    """The peak learning rate of `sgd`, `adam` and `adamw`."""
    schedule: Literal["cosine", "constant", "linear", "exponential", "inverse"] = "cosine"
    """How the learning rate falls within a stage. `inverse` falls as 1/k."""
    warmup: Fraction = 0.0
    """The fraction of each stage over which the learning rate rises from zero."""
    momentum: Fraction = 0.0
    """The momentum of `sgd`."""
    weight_decay: NonNegative = 0.0
    """Decay of weight matrices: decoupled for `adamw`, added to the gradient for `sgd` and `adam`."""
    clip: NonNegative = 0.0
    """The largest gradient norm of a first-order step. 0 turns clipping off."""
    average: Fraction = 0.0
    """Validate and keep a moving average of the weights, with this decay per step. 0 turns it off."""
    loss: Code | str | None = Field(default=None, union_mode="left_to_right")
    """The name of a loss, or the import path of a function of (prediction, target)."""
    patience: Whole = 0
    """Validations without improvement that end a stage. 0 turns early stopping off."""
    validate_every: Count | None = None
    """Steps between validations. By default each optimiser of each stage is validated 20 times."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default one is written every 30 seconds."""
    device: str = "auto"
    """A torch device such as `cpu` or `cuda:0`. `auto` takes CUDA where there is one."""
    dtype: Literal["float32", "float64"] = "float32"
    """The precision of the weights."""
    mixed_precision: bool = False
    """Compute the loss of first-order steps under bfloat16 autocast."""
    executor: Literal["auto", "torch"] = "auto"
    """`auto` runs the first-order steps of a small network that solves nothing on the fused kernels."""
    callbacks: OneOrMore[Code] = Field(default_factory=list)
    """Import paths of functions that receive each logged `nnode.Progress`."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("takes steps or epochs, not both")
        return self

    @property
    def chain(self) -> list[OptimizerSpec]:
        """The optimisers in their order."""
        entries = self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]
        return [entry if isinstance(entry, OptimizerSpec) else OptimizerSpec(name=entry) for entry in entries]

    def given(self, key: str) -> bool:
        """Whether the user set `key`."""
        return key in self.model_fields_set and getattr(self, key) is not None
