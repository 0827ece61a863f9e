"""The interface between a supervised task and its kind of input: columns or images."""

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
from nnode.tasks.supervised.ensemble import Ensemble
from nnode.tasks.supervised.identifiers import keeping_ids

log = logging.getLogger(__name__)

EXAMPLE_ROWS = 32
"""The rows on which an exported model is checked."""


@dataclass(frozen=True)
class Examples:
    """The network's inputs `x`, and the table that has a row for each."""

    table: Table
    x: np.ndarray


@dataclass(frozen=True)
class Prepared:
    """The split and encoded data, and what was learned from its training rows (`fitted`)."""

    config: Any
    """With the reading, the columns and the model's sizes filled in."""
    fitted: dict[str, Any]
    parts: dict[str, Examples]
    """Those of train, validation and test that have rows."""


@dataclass(frozen=True)
class TrainingDefaults:
    """The default values of these `train` settings."""

    steps: int
    batch_size: int
    lr: float
    weight_decay: float


class Inputs(ABC):
    """Encodes one kind of input, and builds the default network for it."""

    block_rows: int
    """How many rows go through the network at once outside training."""
    fixed_layers = 0
    """How many leading layers have no weights. They are applied outside the compiled training step."""

    def __init__(self, config: Any, fitted: dict[str, Any]) -> None:
        self.config, self.fitted = config, fitted

    @abstractmethod
    def read(self, source: Any, *, labelled: bool) -> Examples:
        """Read and encode a file or DataFrame. With `labelled`, only its rows that have a target."""

    @abstractmethod
    def network(self, outputs: int) -> nn.Sequential | Ensemble:
        """Build the network from encoded inputs to `outputs` numbers."""

    @abstractmethod
    def training_defaults(self, rows: int) -> TrainingDefaults:
        """Return the default training settings for this many training `rows`."""

    @abstractmethod
    def portable(self, dtype: torch.dtype) -> tuple[nn.Module, Tensor, list[str]]:
        """Return the module from the user's values to the network's inputs, example rows, and their names."""

    def columns(self) -> dict[str, slice]:
        """Return the place of each of the table's features in the encoded inputs. Images have none."""
        return {}

    def decay(self, rate: float) -> None:  # noqa: B027
        """Regularise the networks after a step in which AdamW scaled their weights by 1 − `rate`."""

    def augment(self, x: Tensor, rows: Tensor, draw: Draw) -> Tensor:
        """Return the training inputs `x[rows]`, with this step's data augmentation."""
        return x[rows]


def read_training_table(config: Any) -> tuple[Any, Table]:
    """Return the config with the detected reading settings filled in, and its table, with any IDs."""
    table = read_table(config.data.file, keeping_ids(config.data))
    return config.model_copy(update={"data": config.data.model_copy(update=table.reading)}), table


def is_second_order(train: Train) -> bool:
    """Return whether every optimiser is a second-order one."""
    return all(optimizer.second_order for optimizer in train.chain)


def labelled_rows(table: Table, targets: list[str], part: str) -> Table:
    """Return the rows that have a value of any of `targets`. `part` names the rows in the warning."""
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
