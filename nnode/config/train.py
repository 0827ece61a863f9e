"""The `train.*` settings. A key that is left out takes the task's default, or else the one here."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from nnode.config.base import Count, Fraction, NonNegative, OneOrMore, Positive, Settings, Whole
from nnode.config.code import Code

OptimizerName = Literal["sgd", "adam", "adamw", "lbfgs", "lm"]
SECOND_ORDER = ("lbfgs", "lm")


def _task_chooses(fallback: Any) -> Any:
    """Return a field whose default each task may choose, and for which the schema therefore shows none.

    `fallback` is the default for `nnode.Trainer`, and for a task that does not choose.
    """
    return Field(fallback, json_schema_extra=lambda schema: schema.pop("default", None))  # type: ignore[arg-type]


class OptimizerSpec(Settings):
    """One entry of a list of optimisers."""

    name: OptimizerName
    """The optimiser."""
    steps: Count | None = None
    """The steps that this optimiser takes. Entries that leave it out share what remains of `train.steps`, and
    `lbfgs` or `lm` then takes 1 step for every 19 of a first-order optimiser. If every entry sets it and
    `train.steps` is set too, they are scaled to that total.
    """
    lr: Positive | None = None
    """Its learning rate, in place of `train.lr`."""

    @property
    def second_order(self) -> bool:
        """Whether it is `lbfgs` or `lm`, which see every row in each step."""
        return self.name in SECOND_ORDER

    def scaled(self, factor: float) -> Self:
        """Return a copy whose `lr`, which must be set, is multiplied by `factor`."""
        assert self.lr is not None
        return self.model_copy(update={"lr": self.lr * factor})


class Train(Settings):
    """How the weights are optimised.

    Where no default is shown or described, the task chooses one from the data and the model. A run's
    `config.yaml` shows the value that it got.
    """

    steps: Count | None = None
    """Optimiser steps, in total over all stages and optimisers."""
    epochs: Count | None = None
    """Passes over the training rows, in place of `steps`."""
    batch_size: Count | Literal["all"] = _task_chooses(64)
    """Rows in a step of a first-order optimiser. `lbfgs` and `lm` always see every row."""
    sampling: Literal["shuffle", "replacement"] = "shuffle"
    """`shuffle` visits every row once per epoch; `replacement` draws each batch uniformly and afresh."""
    optimizer: OptimizerName | Annotated[list[OptimizerName | OptimizerSpec], Field(min_length=1)] = (
        _task_chooses("adam")
    )
    """An optimiser (`lm` is Levenberg-Marquardt), or a list of them that run one after another."""
    lr: Positive = _task_chooses(3e-3)
    """The peak learning rate of `sgd`, `adam` and `adamw`."""
    schedule: Literal["cosine", "constant", "linear", "exponential", "inverse"] = "cosine"
    """How the learning rate falls within a stage. `inverse` falls as 1/(1 + 99p), for p from 0 to 1."""
    warmup: Fraction = _task_chooses(0.0)
    """The fraction of each stage over which the learning rate rises from zero."""
    momentum: Fraction = 0.0
    """The momentum of `sgd`."""
    weight_decay: NonNegative = _task_chooses(0.0)
    """Decay of weight matrices: decoupled for `adamw`, added to the gradient for `sgd` and `adam`."""
    clip: NonNegative = _task_chooses(0.0)
    """The largest gradient norm of a first-order step. 0 turns clipping off."""
    average: Fraction = _task_chooses(0.0)
    """Validate and keep a moving average of the weights, with this decay per step. 0 turns it off."""
    loss: Code | str | None = Field(default=None, union_mode="left_to_right")
    """The name of a loss, or the import path of a function of (prediction, target)."""
    patience: Whole = _task_chooses(0)
    """Validations without improvement that end a stage. 0 turns early stopping off."""
    validate_every: Count | None = None
    """Steps between validations, each of which scores the model on the validation rows."""
    checkpoint_every: Count | None = None
    """Steps between checkpoints. By default one is written every 30 seconds."""
    device: str = "auto"
    """A torch device such as `cpu` or `cuda:0`. `auto` takes CUDA if there is one and the model has
    convolutions or more than 80,000 weights, and otherwise the CPU.
    """
    dtype: Literal["float32", "float64"] = _task_chooses("float32")
    """The precision of the weights."""
    mixed_precision: bool = False
    """Compute the loss of first-order steps under bfloat16 autocast."""
    executor: Literal["auto", "torch"] = "auto"
    """With `auto`, the `sgd`, `adam` and `adamw` steps of a small feedforward or residual network run as
    compiled code, which is faster. Set `torch` to run them as ordinary PyTorch, for example to debug. ODE
    solves are not affected.
    """
    callbacks: OneOrMore[Code] = Field(default_factory=list)
    """Import paths of functions that receive each logged `nnode.Progress`. By default there are none."""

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

    @property
    def only_second_order(self) -> bool:
        """Whether every optimiser is `lbfgs` or `lm`, so that no step takes a mini-batch."""
        return all(entry.second_order for entry in self.chain)

    def given(self, key: str) -> bool:
        """Whether the user set `key`."""
        return key in self.model_fields_set and getattr(self, key) is not None
