"""What a supervised task needs from its kind of input, be it columns or images."""

import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnode.config.train import Train
from nnode.contract import Draw
from nnode.data import Table, read_table
from nnode.errors import DataError

log = logging.getLogger(__name__)

EXAMPLE_ROWS = 32


@dataclass(frozen=True)
class Examples:
    """The network's inputs, and the table in which each has a row."""

    table: Table
    x: np.ndarray


@dataclass(frozen=True)
class Prepared:
    config: Any
    """With the reading, the columns and the model's sizes filled in."""
    fitted: dict[str, Any]
    parts: dict[str, Examples]
    """Those of train, validation and test that have rows."""


@dataclass(frozen=True)
class Budget:
    """The default amount of training."""

    steps: int
    batch_size: int
    lr: float
    weight_decay: float


class Inputs(ABC):
    block_rows: int
    """How many rows go through the network at once outside training."""
    fixed_layers = 0
    """How many of the network's first layers are applied to a batch beforehand, so that the rest can fuse."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        self.config, self.fitted = config, fitted

    @abstractmethod
    def read(self, source: Any, *, labelled: bool) -> Examples:
        """Encode new data. `labelled` asks for its targets too."""

    @abstractmethod
    def network(self, outputs: int) -> nn.Sequential: ...

    @abstractmethod
    def budget(self, rows: int) -> Budget: ...

    @abstractmethod
    def portable(self, dtype: torch.dtype) -> tuple[nn.Module, Tensor, list[str]]:
        """The map from the user's values to the network's inputs, example rows, and what they hold."""

    def decay(self, rate: float) -> None:  # noqa: B027
        """Shrink the weights of the last `network` beyond what AdamW's decay, of `rate` a step, does."""

    def augment(self, x: Tensor, rows: Tensor, draw: Draw) -> Tensor:
        """The training inputs `x[rows]` as a step sees them."""
        return x[rows]


def read_training_table(config: Any) -> tuple[Any, Table]:
    """The config with the reading that was chosen, and the table."""
    table = read_table(config.data.file, config.data)
    return config.model_copy(update={"data": config.data.model_copy(update=table.reading)}), table


def is_second_order(train: Train) -> bool:
    return all(link.second_order for link in train.chain)


def labelled_rows(table: Table, targets: list[str], part: str) -> Table:
    """The rows that have a target. The others can be neither learned from nor scored."""
    labelled = np.any([table.present(name) for name in targets], axis=0)
    if labelled.all():
        return table
    names = " or ".join(targets)
    if not labelled.any():
        raise DataError(f"{table.source} has no value of {names} in any of the {part} rows.")
    log.warning(
        f"Left out {np.count_nonzero(~labelled):,} of the {part} rows for having no {names}; "
        f"the first is {table.where(int(labelled.argmin()))}."
    )
    return table.take(labelled)
